"""Slow, plain versions of both methods. They share no code with the package."""

import math
from collections import namedtuple

import torch

Result = namedtuple("Result", "tokens logp score")


def adaptive_set(logits, ada, min_tokens_to_keep=1):
    """The mask of kept tokens for one row, by a full sort in float64."""
    ordered = logits.double().sort(descending=True).values
    p, size = ordered.softmax(0), len(logits)
    k = torch.arange(1, size + 1)
    after = (1 - p.cumsum(0)).clamp(min=0)
    before = torch.cat([torch.ones(1).double(), after[:-1]])
    gain = p.xlogy(p) + after.xlogy(after / (size - k)) - before.xlogy(before / (size - k + 1))
    gain[-1] = 0
    last = max([min(min_tokens_to_keep, size), *k[gain / math.log(size) > ada].tolist()])
    return logits.double() >= ordered[last - 1]


def next_logits(model, prompt):
    """A function from generated tokens to the next token's logits, which reads the whole sequence each time.

    A prompt may have a method `images(ids)`, which gives the model's other inputs.
    """

    @torch.no_grad()
    def logits(tokens):
        if model.config.is_encoder_decoder:
            start = model.generation_config.decoder_start_token_id
            inputs = {"input_ids": [prompt], "decoder_input_ids": [[start, *tokens]]}
        else:
            inputs = {"input_ids": [[*prompt, *tokens]]}
        inputs = {name: torch.tensor(ids, device=model.device) for name, ids in inputs.items()}
        inputs |= prompt.images(inputs["input_ids"]) if hasattr(prompt, "images") else {}
        return model(**inputs, use_cache=False).logits[0, -1].float().cpu()

    return logits


def search(
    logits,
    score,
    *,
    max_new_tokens,
    num_beams=1,
    branching_factor=20,
    rollout_length=5,
    weight=1.0,
    eos_token_id=(),
    length_penalty=1.0,
    early_stopping=False,
    num_return_sequences=1,
    constrain=lambda tokens, scores: scores,
    narrow=lambda scores: scores,
    stops=lambda tokens: False,
):
    """One prompt's results, best first. Every branch is rolled out, one at a time.

    `score(tokens, finished)` is the scorer. `constrain` acts everywhere, and `narrow` on real steps only.
    """

    def ended(tokens):
        return tokens[-1] in eos_token_id or len(tokens) == max_new_tokens or stops(tokens)

    def log_probs(tokens, last=lambda scores: scores):
        if num_beams > 1:
            return last(constrain(tokens, logits(tokens).log_softmax(0)))
        scores = last(constrain(tokens, logits(tokens)))
        return scores.log_softmax(0) if scores.max() > -math.inf else scores

    def rolled_out(tokens):
        for _ in range(rollout_length):
            if ended(tokens) or (scores := log_probs(tokens)).max() == -math.inf:
                break
            tokens = [*tokens, int(scores.argmax())]
        return tokens

    def value(likelihood, points):
        return (points if weight == math.inf else likelihood + weight * points, likelihood)

    def rank(branch):
        if branch.score > -math.inf:
            return (3, *value(branch.logp, branch.score))
        if (bare := score(branch.tokens, ended(branch.tokens))) > -math.inf:
            return (2, *value(branch.logp, bare))
        return (int(not ended(branch.tokens)), branch.logp)

    def passes(branch):
        return rank(branch)[0] >= 2

    def further(beam):
        """The first branch beyond the likeliest that passes without a rollout, if there is one. EOS comes last."""
        scores = log_probs(beam.tokens, narrow)
        tokens = scores.argsort(descending=True, stable=True)[branching_factor:].tolist()
        for token in sorted(tokens, key=lambda token: token in eos_token_id):
            text = [*beam.tokens, token]
            if scores[token] > -math.inf and score(text, ended(text)) > -math.inf:
                return [Result(text, beam.logp + scores[token].item(), score(text, ended(text)))]
        return []

    def final(result):
        return value(result.logp / len(result.tokens) ** length_penalty, result.score)

    running, pool = [Result([], 0.0, 0.0)], []
    passed = running[0]
    while running:
        branches = []
        for beam in running:
            scores = log_probs(beam.tokens, narrow)
            for token in scores.argsort(descending=True, stable=True)[:branching_factor].tolist():
                if scores[token] > -math.inf:
                    whole = rolled_out([*beam.tokens, token])
                    logp = beam.logp + scores[token].item()
                    branches.append(Result([*beam.tokens, token], logp, score(whole, ended(whole))))
        if not any(map(passes, branches)):
            branches += [branch for beam in running if passes(beam) for branch in further(beam)]
        branches.sort(key=rank, reverse=True)
        pool += [branch for branch in branches[:num_beams] if ended(branch.tokens) and passes(branch)]
        pool = sorted(pool, key=final, reverse=True)[:num_beams]
        running = [branch for branch in branches if not ended(branch.tokens)][:num_beams]
        passed = next(filter(passes, running), passed)

        if num_beams == 1 and pool:
            break
        if running and len(pool) == num_beams:
            length = max_new_tokens if early_stopping == "never" and length_penalty > 0 else len(running[0].tokens)
            hope = value(max(b.logp for b in running) / length**length_penalty, max(b.score for b in running))
            if early_stopping is True or hope <= final(pool[-1]):
                break
    pool = pool or [passed._replace(score=-math.inf)]
    return (pool + pool[-1:] * num_return_sequences)[:num_return_sequences]


def kept(draw, ended, score, *, num_beams, branching_factor, rollout_length, max_score=math.inf, fewest=None):
    """The winner of one search with kept rollouts, one row at a time. `draw(tokens)` samples the next token.

    It gives `None` if a step vetoes every open row.
    """
    texts = [()] * (num_beams * branching_factor)
    scores, finished, calm = {}, set(), 16
    while places := [place for place in range(len(texts)) if place not in finished]:
        running, at_best = [], []
        enough = fewest if fewest and calm >= 16 else num_beams
        calm += rollout_length
        for place in places:
            for _ in range(rollout_length):
                if not ended(texts[place]):
                    texts[place] += (draw(texts[place]),)
            scores[place] = score(texts[place], ended(texts[place]))
            if scores[place] == -math.inf:
                continue
            if scores[place] < max_score:
                calm = 0
            if ended(texts[place]):
                finished.add(place)
                if scores[place] == max_score:
                    del texts[place + 1 :]
                    break
            else:
                running.append(place)
                at_best += [place] * (scores[place] == max_score)
                if len(at_best) == enough:
                    break

        if not running:
            is_over = all(ended(text) for text in texts) and finished & set(places)
            if not is_over and max_score not in map(scores.get, finished):
                return None
            break
        distinct = sorted({texts[place]: scores[place] for place in running}.values(), reverse=True)
        bar = distinct[:num_beams][-1]
        going_on = [place for place in running if scores[place] >= bar]
        if bar in distinct[num_beams:] and distinct[0] > bar:
            going_on = [place for place in running if scores[place] > bar]
        if len(at_best) == enough:
            going_on = at_best
        going_on.sort(key=lambda place: -scores[place])
        others = [place for place in range(len(texts)) if place not in finished and place not in going_on]
        for turn, place in enumerate(others):
            texts[place] = texts[going_on[turn % len(going_on)]]
    return texts[max(sorted(finished & set(range(len(texts)))), key=scores.get)]
