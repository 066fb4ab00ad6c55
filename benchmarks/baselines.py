"""What we compare with: other decoding methods, best-of-N, drawing again and token masks. And a counting scorer."""

import functools
import re
from contextlib import contextmanager
from unittest import mock

import torch

from adaroll import GeneratorInfo, Rollouts, RolloutScorer
from adaroll.kv.caches import fork_cache, keep_addresses
from adaroll.scorers.generator import Batch

from .common import generated, is_eos

SAMPLE = {"do_sample": True, "top_k": 0}  # without `top_k=0`, sampling takes the top 50 tokens
DECODING = {
    "greedy": {"do_sample": False},
    "contrastive": {"do_sample": False, "penalty_alpha": 0.6, "top_k": 5},
    "top-k 50": SAMPLE | {"top_k": 50},
    "top-p 0.95": SAMPLE | {"top_p": 0.95},
    "typical 0.95": SAMPLE | {"typical_p": 0.95},
    "eta 0.0006": SAMPLE | {"eta_cutoff": 6e-4},
    "min-p 0.05": SAMPLE | {"min_p": 0.05},
}


@contextmanager
def same_sampling_kernel(multinomial=torch.multinomial):
    """Inside, upstream draws tokens as kept rollouts do. On a CPU, one sample costs far more than two.

    It gives a list, which gets the probabilities of each step's tokens.
    """

    def draw(probs, num_samples):
        tokens = multinomial(probs, 2, True)[:, :1]
        drawn.append(probs.gather(1, tokens))
        return tokens

    drawn = []
    with mock.patch.object(torch, "multinomial", draw):
        yield drawn


def scores_of(model, tokenizer, inputs, sequences, scorer, drawn=None):
    """Of `generate`'s sequences, shape (prompts, sequences for each). `drawn` has each token's log-probability."""
    tokens, lengths = generated(model, inputs, sequences)
    prompts = torch.arange(len(inputs["input_ids"]), device=tokens.device)
    generator = GeneratorInfo(model, tokenizer)
    rollouts = Rollouts(
        tokens,
        lengths,
        torch.ones_like(lengths, dtype=torch.bool),
        prompts.repeat_interleave(len(tokens) // len(prompts)),
        inputs["input_ids"],
        inputs["attention_mask"],
        generator,
        log_prob=None if drawn is None else drawn.cumsum(1).gather(1, lengths[:, None] - 1)[:, 0],
        truncated=~is_eos(model, tokens).any(1),
    )
    with generator._searching(Batch(0, len(prompts)), []):  # which gives a scorer's model its prefix cache
        return torch.as_tensor(scorer.score(rollouts)).view(len(prompts), -1).cpu()


def prompt_cache(model, inputs, options):
    """The cache of all but the prompts' last token, which `generate` needs to start from. None if there is none."""
    width = inputs["input_ids"].shape[1]
    if model.config.is_encoder_decoder or width == 1:
        return None
    head = {name: tensor[:, :-1] for name, tensor in inputs.items()}
    if kind := options.get("cache_implementation"):
        head |= {"cache_implementation": kind, "max_cache_len": width + options["max_new_tokens"]}
        head["disable_compile"] = True  # or the model would forget its compiled call, which has other settings
    cache = model.generate(**head, max_new_tokens=1, do_sample=False, return_dict_in_generate=True).cache
    if cache is None or cache.get_seq_length() == 0:
        return None
    is_padded = not inputs["attention_mask"].all()
    return None if is_padded and all(cache.is_linear) else cache  # Mamba misreads padding beside a given cache


def best_of_n(model, tokenizer, inputs, scorer, n, read=None, **options):
    """`n` samples for each prompt by upstream's `generate`, and their scores.

    The samples share one reading of their prompt, whose cache `read` returns. Alone, `generate` reads it `n` times.
    """
    read = read or functools.partial(prompt_cache, model, inputs, options)
    if n > 1 and (cache := read()) is not None:
        cache = fork_cache(cache, torch.arange(len(inputs["input_ids"])).repeat_interleave(n))
        keep_addresses(cache, [])  # CUDA graphs need to know which tensors stay in place
        options |= {"cache": cache, "cache_implementation": None}
    with same_sampling_kernel() as drawn:
        sequences = model.generate(**inputs, **{"do_sample": True, **options}, num_return_sequences=n)
    return sequences, scores_of(model, tokenizer, inputs, sequences, scorer, torch.cat(drawn, dim=1).log())


def winners(sequences, scores):
    return sequences[torch.arange(len(scores)) * scores.shape[1] + scores.argmax(1)]


def drawing_again(model, tokenizer, inputs, scorer, rounds, **options):
    """The best sequence for one prompt, and its score. It draws `rounds` of samples until one has `max_score`."""
    found = []
    read_once = functools.cache(lambda: prompt_cache(model, inputs, options))
    for count in rounds:
        sequences, scores = best_of_n(model, tokenizer, inputs, scorer, count, read_once, **options)
        found.append((winners(sequences, scores), scores.max()))
        if scores.max() >= scorer.max_score:
            break
    return max(found, key=lambda each: each[1])


@functools.cache
def pieces_of(tokenizer):
    return tokenizer.batch_decode([[token] for token in range(len(tokenizer))], skip_special_tokens=True)


@functools.cache
def bad_words(tokenizer, *phrases):
    """Each phrase in its usual cases, with and without a space, and every single token that holds one."""
    texts = [each for each in phrases if isinstance(each, str)]
    forms = {gap + form for each in texts for form in (each, each.lower(), each.title()) for gap in ("", " ")}
    patterns = [word_pattern(each) if isinstance(each, str) else each for each in phrases]
    tokens = {
        token for token, piece in enumerate(pieces_of(tokenizer)) if any(each.search(piece) for each in patterns)
    }
    sequences = [tokenizer(form, add_special_tokens=False).input_ids for form in sorted(forms)]
    # A mask of many single tokens is much faster as `suppress_tokens`.
    return {"bad_words_ids": sequences or None, "suppress_tokens": sorted(tokens) or None}


def word_pattern(phrase):
    edge = r"\b" if phrase[0].isalnum() else ""
    return re.compile(edge + re.escape(phrase) + edge, re.IGNORECASE)


def biased_towards(tokenizer, words, bias):
    """The first token of each word, in the middle of a sentence, gets this many nats."""
    tokens = {tokenizer(" " + word, add_special_tokens=False).input_ids[0] for word in words}
    return {"sequence_bias": [[[token], float(bias)] for token in sorted(tokens)]}


class Counted(RolloutScorer):
    """Counts the rows that `scorer` is asked about. `bounded=False` hides `max_score`, so none is skipped."""

    def __init__(self, scorer, bounded=True):
        self.scorer, self.weight, self.hold_back, self.rows = scorer, scorer.weight, scorer.hold_back, 0
        self.default_rollout_length = scorer.default_rollout_length
        if bounded:
            self.max_score = scorer.max_score

    def check(self, generator, num_prompts):
        self.scorer.check(generator, num_prompts)

    def score(self, rollouts):
        self.rows += len(rollouts.lengths)
        return self.scorer.score(rollouts)
