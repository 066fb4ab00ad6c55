"""Whatever is returned or streamed is a text that passed the scorer, or the beginning of one."""

import logging
import math
import random
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from . import oracles
from .subject import choose, devices
from .test_engine import MODELS, Graphs
from .test_kept import ByText
from .test_trace import strategies
from .tiny import VOCAB, Constant, HashScorer, assert_refused, batch, build, random_prompts, shared_model

FULL = {"return_dict_in_generate": True, "output_trace": True}


class Columns(list):
    """A streamer, for a batch too. It leaves out the prompt."""

    has_prompt = False

    def put(self, tokens):
        if self.has_prompt:
            self.append(tokens.tolist())
        self.has_prompt = True

    def end(self):
        pass


class Vetoing(HashScorer):
    """Vetoes by the `last` few tokens of the text or of any beginning of it, and notes the texts that pass."""

    def __init__(self, rate, last=2, is_final=True, hold_back=0, **options):
        super().__init__(**options)
        self.rate, self.last, self.is_final, self.hold_back = rate, last, is_final, hold_back
        self.passed = {}

    def one(self, prompt_index, tokens, finished):
        ends = range(1, len(tokens) + 1) if self.is_final else [len(tokens)]
        pieces = [(*tokens[:end][-self.last :], finished and end == len(tokens)) for end in ends]
        if any(random.Random(hash(piece)).random() < self.rate for piece in pieces):
            return -math.inf
        return self.passed.setdefault((prompt_index, *tokens, finished), super().one(prompt_index, tokens, finished))


def texts_of(output):
    start = output.sequences.shape[1] - output.beam_indices.shape[1]
    return [row[start:][rows >= 0].tolist() for row, rows in zip(output.sequences, output.beam_indices)]


def vetoing(is_vetoed, max_score=0.0, hold_back=0):
    scorer = ByText(lambda tokens, finished: -math.inf if is_vetoed(tokens) else 0.0, max_score)
    scorer.hold_back = hold_back
    return scorer


@strategies
@pytest.mark.parametrize("seed", range(120))
def test_no_vetoed_text_is_returned_or_streamed(seed, keep_rollouts, monkeypatch):
    pick = random.Random(seed)
    monkeypatch.setattr(devices, "CPU", pick.choice([devices.CPU, devices.ACCELERATOR, devices.Pace(5, 4, 3)]))
    model_type = pick.choice(["gpt2", "llama", "bloom", "t5", "mamba"])
    model, streams = shared_model(model_type), pick.random() < 0.6
    beams, samples = pick.choice([1, 1, 2, 4]), keep_rollouts or pick.random() < 0.4
    is_alone = streams and (keep_rollouts or beams > 1)
    prompts = random_prompts(*[pick.randint(1, 6) for _ in range(1 if is_alone else pick.randint(1, 3))], seed=seed)
    count = 1 if streams else pick.randint(1, 3 if samples and (keep_rollouts or beams == 1) else beams)
    options = {"num_beams": beams, "branching_factor": pick.choice([1, 2, 5]), "num_return_sequences": count}
    options |= {"rollout_length": pick.choice([1, 2, 5]), "max_new_tokens": pick.choice([1, 4, 14])}
    options |= {"eos_token_id": pick.sample(range(1, VOCAB), pick.choice([1, 6])), "keep_rollouts": keep_rollouts}
    options |= {"do_sample": True, "top_k": pick.choice([0, 2])} if samples else {}
    options |= pick.choice([{}, {"output_scores": True}, {"no_repeat_ngram_size": 2}, {"suppress_tokens": range(40)}])
    if pick.random() < 0.2:
        options["stopping_criteria"] = [lambda ids, scores: ids[:, -1] % 11 == 0]
    vetoes = pick.choice([0.1, 0.5, 0.8, 0.97]), pick.choice([1, 2, 9]), pick.random() < 0.6, pick.choice([0, 3, 16])
    scorer = Vetoing(*vetoes, max_score=pick.choice([0.0, math.inf]), levels=pick.choice([1, 3, 1000]))

    def run(**more):
        torch.manual_seed(seed)
        return model.generate(**batch(prompts, model_type != "t5"), **options, **FULL, roll_out_scorer=scorer, **more)

    output = run(streamer=(streamer := Columns()) if streams else None)
    for row, text in enumerate(texts_of(output)):
        prompt, score = row // count, output.rollout_scores[row].item()
        assert (score == -math.inf) == (output.trace.stop_reasons[row] == "veto")
        if score > -math.inf:
            assert score == pytest.approx(scorer.passed[prompt, *text, True])
        elif text:
            assert any(list(each[:-1][: 1 + len(text)]) == [prompt, *text] for each in scorer.passed)
        assert "suppress_tokens" not in options or min(text, default=40) >= 40
    if streams:
        width = output.beam_indices.shape[1]
        assert streamer == output.sequences[:, output.sequences.shape[1] - width :].T.tolist()
        assert torch.equal(run().sequences, output.sequences)


@pytest.mark.parametrize("model_type", MODELS)
@pytest.mark.parametrize("mode", ["eager", "fixed", "compiled"])
def test_mended_texts_have_the_models_own_scores_and_compile_no_shape(model_type, mode, monkeypatch):
    torch.compiler.reset()
    if mode == "fixed":
        monkeypatch.setattr(devices, "CPU", devices.ACCELERATOR)
        monkeypatch.setattr(choose, "can_share", lambda *_: False)
    model, prompts, graphs = build(model_type, **MODELS[model_type]), random_prompts(6, 3), Graphs()
    options = {**FULL, "keep_rollouts": True, "branching_factor": 2, "rollout_length": 3, "max_new_tokens": 15}
    options |= {"top_k": 0, "num_return_sequences": 2, "output_scores": True}
    options |= graphs.options() if mode == "compiled" else {}
    scorer = Vetoing(0.7, hold_back=5, max_score=0.0, levels=1)
    output = model.generate(**batch(prompts, model_type != "t5"), **options, roll_out_scorer=scorer)
    assert output.trace.stop_reasons == ["length"] * 4 and len(graphs.shapes) == (mode == "compiled")
    steps = model.compute_transition_scores(output.sequences, output.scores, output.beam_indices)
    for row, text in enumerate(texts_of(output)):
        logits = oracles.next_logits(model, prompts[row // 2])
        expected = [logits(text[:n]).log_softmax(0)[token].item() for n, token in enumerate(text)]
        assert steps[row].tolist() == pytest.approx(expected, abs=5e-3)
        assert output.sequences_scores[row].item() == pytest.approx(sum(expected) / 15, abs=5e-3)


@strategies
def test_a_scorer_that_vetoes_everything(keep_rollouts, caplog):
    caplog.set_level(logging.WARNING, "transformers")
    logging.getLogger("transformers").addHandler(caplog.handler)
    options = {**batch([[5, 6]]), **FULL, "keep_rollouts": keep_rollouts, "max_new_tokens": 40, "output_scores": True}
    output = shared_model("gpt2").generate(
        **options, roll_out_scorer=Constant(-math.inf, 0), streamer=(s := Columns())
    )
    logging.getLogger("transformers").removeHandler(caplog.handler)
    assert output.sequences.tolist() == [[5, 6]] and not s
    assert output.rollout_scores.tolist() == [-math.inf] and output.trace.stop_reasons == ["veto"]
    assert "vetoed every finished text for 1 of 1" in caplog.text
    assert output.trace.passes <= 1.5 * 40 or not keep_rollouts


@strategies
def test_a_scorer_that_vetoes_only_short_texts_gets_its_text_and_the_streamer_waits(keep_rollouts):
    streamer, sent = Columns(), set()
    scorer = vetoing(lambda tokens: len(tokens) < 17 and not sent.add(len(streamer)))
    options = {**batch([[5]]), **FULL, "keep_rollouts": keep_rollouts, "max_new_tokens": 30, "streamer": streamer}
    output = shared_model("gpt2").generate(**options, roll_out_scorer=scorer)
    assert output.trace.stop_reasons == ["length"] and len(streamer) == 30 and sent == {0}


@pytest.mark.parametrize("hold_back, committed", [(0, 8), (5, 5), (16, 0)])
def test_a_search_that_fails_returns_all_but_the_provisional_tokens(hold_back, committed):
    options = {**batch([[5]]), **FULL, "keep_rollouts": True, "rollout_length": 2, "max_new_tokens": 30}
    scorer = vetoing(lambda tokens: len(tokens) > 10, hold_back=hold_back)
    output = shared_model("gpt2").generate(**options, roll_out_scorer=scorer)
    assert len(texts_of(output)[0]) == committed and output.trace.stop_reasons == ["veto"]


@strategies
def test_tokens_are_tried_past_the_warpers_cut_but_no_constraint_and_eos_last(keep_rollouts):
    model, (prompt,) = shared_model("gpt2"), random_prompts(4)
    log_probs = oracles.next_logits(model, prompt)([])
    first, eos, suppressed, fourth = log_probs.topk(4).indices.tolist()
    log_probs = log_probs.index_fill(0, torch.tensor(suppressed), -math.inf).log_softmax(0)
    options = {**batch([prompt]), **FULL, "keep_rollouts": keep_rollouts, "do_sample": True, "output_scores": True}
    options |= {"top_k": 1, "temperature": 0.5, "eos_token_id": eos, "suppress_tokens": [suppressed]}
    for allowed, expected in ({eos, suppressed, fourth}, fourth), ({eos, suppressed}, eos):
        scorer = vetoing(lambda tokens, allowed=allowed: tokens[0] not in allowed)
        output = model.generate(**options, roll_out_scorer=scorer, max_new_tokens=1)
        assert texts_of(output) == [[expected]]
        for found in output.sequences_scores[0], output.scores[0][0, expected]:
            assert found.item() == pytest.approx(log_probs[expected].item(), abs=1e-4)


def test_a_mended_token_follows_the_law_of_a_mask():
    model, (prompt,), draws = shared_model("gpt2"), random_prompts(4), 1500
    top = oracles.next_logits(model, prompt)([]).topk(8)
    allowed = top.indices[4:].tolist()
    options = {"keep_rollouts": True, "branching_factor": 1, "num_return_sequences": draws, "max_new_tokens": 1}
    scorer = vetoing(lambda tokens: tokens[0] not in allowed)
    counts = Counter(model.generate(**batch([prompt]), **options, top_k=0, roll_out_scorer=scorer)[:, -1].tolist())
    assert chisquare([counts[token] for token in allowed], draws * top.values[4:].double().softmax(0)).pvalue > 0.01


class Word:
    """After 20 the model is sure of 21, and after that of 22. It likes 20."""

    stateless = True

    def __call__(self, input_ids, scores):
        scores = torch.zeros_like(scores)
        last = input_ids[:, -1]
        scores[:, 20], scores[:, 21], scores[:, 22] = 4, 30 * (last == 20), 30 * (last == 21)
        return scores


@pytest.mark.parametrize("hold_back, misspells", [(4, False), (0, True)])
def test_a_search_that_is_stopped_inside_a_word_goes_back_to_before_it(hold_back, misspells):
    scorer = vetoing(lambda tokens: (21, 22) in zip(tokens, tokens[1:]), hold_back=hold_back)
    options = {"keep_rollouts": True, "rollout_length": 1, "max_new_tokens": 6, "num_return_sequences": 20}
    output = shared_model("gpt2").generate(
        **batch([[5]]), **options, roll_out_scorer=scorer, logits_processor=[Word()]
    )
    assert (output[:, :-2] == 20).any() == misspells


def test_a_scorer_that_allows_one_unlikely_text_gets_it():
    wanted = tuple(random_prompts(30, seed=1)[0])
    scorer = vetoing(lambda tokens: tokens != wanted[: len(tokens)], hold_back=16)
    output = shared_model("gpt2").generate(
        **batch([[5]]), keep_rollouts=True, roll_out_scorer=scorer, max_new_tokens=30
    )
    assert tuple(output[0, 1:].tolist()) == wanted


@pytest.mark.usefixtures("cpu_pace")
@pytest.mark.parametrize("banned, most", [(0, 1.15), (VOCAB // 2, 2)])
def test_passes_a_token(banned, most):
    scorer = vetoing(lambda tokens: min(tokens) < banned, hold_back=16)
    options = {**batch([[5]]), **FULL, "keep_rollouts": True, "max_new_tokens": 120, "roll_out_scorer": scorer}
    trace = shared_model("gpt2").generate(**options).trace
    assert trace.stop_reasons == ["length"] and trace.passes <= most * 120


def test_a_sum_holds_back_as_much_as_any_part_and_shows_later_parts_no_vetoed_row():
    first, seen = vetoing(lambda tokens: tokens[-1] % 2, hold_back=7), []
    scorer = first + ByText(lambda tokens, finished: seen.append(tokens[-1] % 2) or 0.5)
    output = shared_model("gpt2").generate(**batch([[5]]), **FULL, roll_out_scorer=scorer, max_new_tokens=3)
    assert scorer.hold_back == 7 and set(seen) == {0} and output.rollout_scores.tolist() == [0.5]


@pytest.mark.parametrize("value", [-1, 1.5, None, True])
def test_a_bad_hold_back_is_refused(value):
    assert_refused(shared_model("gpt2"), "hold_back", roll_out_scorer=vetoing(bool, hold_back=value))
