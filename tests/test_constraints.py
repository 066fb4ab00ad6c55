"""Logits processors and stop strings hold inside rollouts."""

import math

import pytest
import torch
import transformers as hf

from . import oracles
from .subject import devices
from .tiny import (
    DEVICE,
    DISTILGPT2,
    GPT2,
    SEARCH,
    VOCAB,
    Constant,
    HashScorer,
    assert_matches_oracle,
    assert_refused,
    batch,
    build,
    random_prompts,
    real,
    shared_model,
)

EOS = list(range(3, 15))
BIAS = [[[20], 4.0], [[20, 21], 9.0]]
HALF = list(range(1, VOCAB, 2))


def allowed(prompt_index, ids):
    return [token for token in range(1, VOCAB) if (token + prompt_index + int(ids[-1])) % 3]


def allowed_for(prompt_index):
    return hf.PrefixConstrainedLogitsProcessor(lambda _, ids: allowed(prompt_index, ids), 1)


class NoNeighbours(hf.LogitsProcessor):
    stateless = True

    def __call__(self, input_ids, scores):
        near = (torch.arange(VOCAB, device=scores.device) - input_ids[:, -1:]).abs() < 9
        return scores.masked_fill(near, -math.inf)


# The option, its value, and the same processor for one prompt alone: its number, its ids, and the decoder's length.
CASES = [
    ("no_repeat_ngram_size", 1, lambda *_: hf.NoRepeatNGramLogitsProcessor(1)),
    ("repetition_penalty", 3.0, lambda *_: hf.RepetitionPenaltyLogitsProcessor(3.0)),
    ("bad_words_ids", [[t] for t in HALF[8:]], lambda *_: hf.NoBadWordsLogitsProcessor([[t] for t in HALF[8:]])),
    ("sequence_bias", BIAS, lambda *_: hf.SequenceBiasLogitsProcessor(BIAS)),
    ("suppress_tokens", HALF, lambda *_: hf.SuppressTokensLogitsProcessor(HALF)),
    ("min_new_tokens", 4, lambda i, ids, n: hf.MinNewTokensLengthLogitsProcessor(n, 4, EOS)),
    ("min_length", 7, lambda *_: hf.MinLengthLogitsProcessor(7, EOS)),
    ("forced_eos_token_id", 3, lambda i, ids, n: hf.ForcedEOSTokenLogitsProcessor(n + 6, 3)),
    ("encoder_no_repeat_ngram_size", 1, lambda i, ids, n: hf.EncoderNoRepeatNGramLogitsProcessor(1, ids)),
    ("encoder_repetition_penalty", 2.0, lambda i, ids, n: hf.EncoderRepetitionPenaltyLogitsProcessor(2.0, ids)),
    ("prefix_allowed_tokens_fn", allowed, lambda i, *_: allowed_for(i)),
    ("logits_processor", [NoNeighbours()], lambda *_: NoNeighbours()),
]  # fmt: skip


@pytest.mark.parametrize("model_type", ["gpt2", "t5"])
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("pace", ["CPU", "ACCELERATOR"])
@pytest.mark.parametrize("option, value, processor_for", CASES, ids=[case[0] for case in CASES])
def test_constraint(model_type, beams, pace, option, value, processor_for, monkeypatch):
    monkeypatch.setattr(devices, "CPU", getattr(devices, pace))
    prompts = random_prompts(5, 5)

    def oracle(index):
        start = [1] if model_type == "t5" else prompts[index]
        processor = processor_for(index, torch.tensor([prompts[index]]), len(start))
        return {"constrain": lambda tokens, scores: processor(torch.tensor([start + tokens]), scores[None])[0]}

    settings = {**SEARCH, "num_beams": beams, "num_return_sequences": beams, "eos_token_id": EOS}
    assert_matches_oracle(shared_model(model_type), prompts, settings=settings, oracle=oracle, **{option: value})


def test_repetition_penalty_on_a_padded_batch():
    prompts, penalty = random_prompts(2, 6, 4), hf.RepetitionPenaltyLogitsProcessor(3.0)

    def oracle(index):
        def constrain(tokens, scores):
            scores = penalty(torch.tensor([prompts[index] + tokens]), scores[None])[0]
            return scores.index_fill(0, torch.tensor(0), -math.inf)

        return {"constrain": constrain}

    assert_matches_oracle(shared_model("gpt2"), prompts, oracle=oracle, repetition_penalty=3.0, suppress_tokens=[0])


def test_sampled_sequences_keep_their_prompts_batch_id():
    output = shared_model("gpt2").generate(
        **batch(random_prompts(3, 3)),
        roll_out_scorer=HashScorer(),
        prefix_allowed_tokens_fn=lambda index, ids: [10 + index],
        do_sample=True,
        num_return_sequences=2,
        max_new_tokens=2,
    )
    assert output[:, 3:].tolist() == [[10, 10], [10, 10], [11, 11], [11, 11]]


def test_other_processors_see_real_steps_in_upstreams_layout():
    shapes = []

    def stateful(input_ids, scores):
        shapes.append(tuple(input_ids.shape))
        return scores

    assert_matches_oracle(shared_model("gpt2"), random_prompts(4, 2), logits_processor=[stateful])
    assert shapes == [(6, length) for length in range(4, 10)]


class Only(hf.LogitsProcessor):
    """Allows tokens 20 and 21, and nothing after `dead_end`."""

    stateless = True

    def __init__(self, *dead_ends):
        self.dead_ends = torch.tensor(dead_ends)

    def __call__(self, input_ids, scores):
        kept = torch.full_like(scores, -math.inf)
        kept[:, 20:22] = scores[:, 20:22]
        return kept.masked_fill(torch.isin(input_ids[:, -1:], self.dead_ends.to(scores.device)), -math.inf)


@pytest.mark.parametrize("model_type", ["gpt2", "bloom"])
def test_few_allowed_tokens_and_dead_ends_give_repeats_not_filler(model_type):
    only = Only(21)
    oracle = {"constrain": lambda tokens, scores: only(torch.tensor([[0, *tokens]]), scores[None])[0]}
    output = assert_matches_oracle(
        shared_model(model_type), [[5, 6]], oracle=lambda _: oracle, logits_processor=[only]
    )
    assert len(output.sequences.unique(dim=0)) == 2
    assert torch.equal(output.sequences[1], output.sequences[2])


@pytest.mark.parametrize("beams", [1, 2])
def test_beams_with_no_allowed_token_end_where_they_are(beams):
    options = {"roll_out_scorer": HashScorer(), "logits_processor": [Only(20, 21)], "num_beams": beams}
    assert shared_model("gpt2").generate(**batch([[5]]), max_new_tokens=5, **options).tolist() in (
        [[5, 20]],
        [[5, 21]],
    )
    with pytest.raises(ValueError, match="no first token"):
        shared_model("gpt2").generate(**batch([[20]]), max_new_tokens=5, **options)


def test_remove_invalid_values_does_not_unban_tokens():
    options = {"bad_words_ids": [[token] for token in range(3, VOCAB)], "remove_invalid_values": True}
    output = shared_model("gpt2").generate(**batch([[5]]), roll_out_scorer=HashScorer(math.inf), **SEARCH, **options)
    assert output[:, 1:].max() < 3


@pytest.mark.addon
@pytest.mark.parametrize("beams", [1, 3])
def test_ada_narrows_the_branches_without_sampling(beams):
    def narrow(scores):
        return scores.masked_fill(~oracles.adaptive_set(scores, 0.05, min(beams, 2)), -math.inf)

    model, prompts = shared_model("gpt2"), random_prompts(4, 2)
    settings = {**SEARCH, "num_beams": beams, "num_return_sequences": beams}
    narrowed = assert_matches_oracle(model, prompts, settings=settings, oracle=lambda _: {"narrow": narrow}, ada=0.05)
    assert not torch.equal(narrowed.sequences, assert_matches_oracle(model, prompts, settings=settings).sequences)


@pytest.mark.parametrize("beams", [1, 2])
def test_stop_strings_end_branches_and_rollouts(beams):
    model, tokenizer = real(DISTILGPT2)
    prompt = tokenizer("One of").input_ids
    criterion = hf.StopStringCriteria(tokenizer, ["the most", "."])
    oracle = {"stops": lambda tokens: bool(criterion(torch.tensor([prompt + tokens]), None))}
    settings = {"num_beams": beams, "branching_factor": 2, "rollout_length": 2, "max_new_tokens": 4}
    options = {"stop_strings": ["the most", "."], "tokenizer": tokenizer}
    scorer = HashScorer(weight=0.3)
    output = assert_matches_oracle(model, [prompt], scorer, settings=settings, oracle=lambda _: oracle, **options)
    assert beams > 1 or tokenizer.decode(output.sequences[0]) == "One of the most"


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_generation_up_to_the_position_limit(attention):
    assert_matches_oracle(build("gpt2", attention, n_positions=16), random_prompts(10, 3))


@pytest.mark.parametrize("use_cache", [True, False])
def test_rollouts_stop_at_the_position_limit_where_the_length_limit_is_beyond_it(use_cache):
    model, inputs, lengths = build("gpt2", n_positions=16), batch(random_prompts(13)), []

    class Recording(HashScorer):
        def score(self, rollouts):
            lengths.extend(rollouts.lengths.tolist())
            return super().score(rollouts)

    def stop(input_ids, scores):
        return torch.full((1,), input_ids.shape[1] >= 15, device=DEVICE)

    options = {"max_new_tokens": 50, "stopping_criteria": [stop], "use_cache": use_cache}
    assert model.generate(**inputs, roll_out_scorer=Recording(), **options).shape == (1, 15)
    assert max(lengths) == 4


def test_stop_strings_need_a_tokenizer():
    assert_refused(shared_model("gpt2"), "tokenizer", roll_out_scorer=HashScorer(), stop_strings=["."])


STRATEGIES = {
    "greedy": {"do_sample": True},
    "greedy, 2 beams": {"do_sample": True, "num_beams": 2},
    "kept": {"keep_rollouts": True, "num_beams": 2},
}
strategies = pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)


@strategies
def test_a_grammar_overrules_a_processor_that_leaves_none_of_its_tokens(strategy):
    model, sentence = shared_model("gpt2"), [10, 11, 10, 11, 12]
    options = {**batch([[5]]), "no_repeat_ngram_size": 2, "max_new_tokens": 5}
    options["prefix_allowed_tokens_fn"] = lambda _, ids: [sentence[len(ids) - 1]]
    assert model.generate(**options, roll_out_scorer=HashScorer(), **strategy).tolist() == [[5, *sentence]]
    assert model.generate(**options).tolist() == [[5, *sentence]]


WARPERS = {
    "renormalize_logits": True,
    "top_p": 0.5,
    "top_h": 0.5,
    "min_p": 0.1,
    "typical_p": 0.5,
    "epsilon_cutoff": 0.01,
    "eta_cutoff": 0.01,
    "ada": 0.01,
    "watermarking_config": hf.WatermarkingConfig(),
    "remove_invalid_values": True,
}


@strategies
@pytest.mark.parametrize("option", WARPERS)
@pytest.mark.parametrize(
    "dead_end",
    [
        {"prefix_allowed_tokens_fn": lambda _, ids: [20] if len(ids) < 3 else []},
        {"suppress_tokens": [token for token in range(VOCAB) if token != 20], "no_repeat_ngram_size": 2},
        {"logits_processor": [hf.TopKLogitsWarper(VOCAB), Only(20, 21)]},
    ],
    ids=["function", "built in", "after a warper"],
)
def test_a_row_with_no_allowed_token_finishes_under_any_warper(dead_end, option, strategy):
    options = {**batch([[5], [6]]), **dead_end, **strategy, option: WARPERS[option], "temperature": 0.7}
    output = shared_model("gpt2").generate(**options, roll_out_scorer=HashScorer(), max_new_tokens=6)
    assert output.shape[1] == (2 if "logits_processor" in dead_end else 3) and output[:, 1:].min() >= 20


@strategies
@pytest.mark.parametrize("temperature", [1e-6, 1e-12])
def test_a_tiny_temperature_is_no_constraint(temperature, strategy):
    model, options = real(GPT2)[0], {**batch([[464, 3797]]), "max_new_tokens": 4}
    ours = model.generate(
        **options, **strategy, roll_out_scorer=Constant(), temperature=temperature, branching_factor=3
    )
    assert torch.equal(
        ours, model.generate(**options, num_beams=2 if strategy == STRATEGIES["greedy, 2 beams"] else 1)
    )
