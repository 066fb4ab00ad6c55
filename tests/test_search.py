"""The search against the oracle and against upstream."""

import math
import random

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import StoppingCriteria

from . import oracles
from .subject import RolloutScorer, devices, recent
from .tiny import (
    DEVICE,
    SEARCH,
    VOCAB,
    Constant,
    HashScorer,
    assert_matches_oracle,
    batch,
    random_prompts,
    shared_model,
)

# GPT-2 runs on the shared cache and Bloom on forked ones.
both_caches = pytest.mark.parametrize("model_type", ["gpt2", "bloom"])


def random_case(seed):
    pick = random.Random(seed)
    beams = pick.choice([1, 1, 2, 3, 4])
    settings = {
        "num_beams": beams,
        "num_return_sequences": pick.randint(1, beams),
        "max_new_tokens": pick.randint(1, 8),
        "eos_token_id": pick.sample(range(1, VOCAB), pick.choice([1, 3, 12])),
    }
    if beams > 1:
        settings["length_penalty"] = pick.choice([1.0, 0.0, 2.0, -0.5])
        settings["early_stopping"] = pick.choice([False, True, "never"])
    return pick, random_prompts(*(pick.randint(1, 7) for _ in range(pick.randint(1, 3))), seed=seed), settings


@pytest.fixture(params=["a read after each pass", "a read after each rollout", "narrow passes"])
def _each_pace(request, monkeypatch):
    paces = {"a read after each rollout": devices.ACCELERATOR, "narrow passes": devices.Pace(5, 4, 3)}
    monkeypatch.setattr(devices, "CPU", paces.get(request.param, devices.CPU))


@both_caches
@pytest.mark.usefixtures("_each_pace")
@pytest.mark.parametrize("seed", range(50))
def test_equals_the_oracle_with_and_without_skipping(model_type, seed):
    pick, prompts, settings = random_case(seed)
    settings.update(branching_factor=pick.choice([1, 2, 4, 7]), rollout_length=pick.choice([0, 1, 2, 4]))
    style = {"weight": pick.choice([0.3, 3.0, 30.0, math.inf]), "veto": pick.choice([0, 0, 0.3, 0.9, 1])}
    scorer = HashScorer(max_score=0.0, levels=pick.choice([2, 1000]), **style)
    model = shared_model(model_type)
    bounded = assert_matches_oracle(model, prompts, scorer, settings=settings)
    scorer.max_score = math.inf
    assert torch.equal(model.generate(**batch(prompts), roll_out_scorer=scorer, **settings), bounded.sequences)


@both_caches
@pytest.mark.parametrize("seed", range(25))
def test_a_constant_scorer_is_upstreams_search(model_type, seed):
    pick, prompts, settings = random_case(seed)
    settings.update(batch(prompts), pad_token_id=pick.choice([0, 5]))
    settings.update(return_dict_in_generate=True, output_scores=True, output_logits=True)
    model, branches = shared_model(model_type), settings["num_beams"] + len(settings["eos_token_id"])
    expected = model.generate(**settings)
    scorer = Constant(2.5, max_score=pick.choice([2.5, math.inf]))
    actual = model.generate(**settings, roll_out_scorer=scorer, branching_factor=branches, rollout_length=2)
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits[0], expected.logits[0], atol=1e-4, rtol=1e-4)
    if settings["num_beams"] > 1:
        assert torch.equal(actual.beam_indices, expected.beam_indices)
        torch.testing.assert_close(actual.sequences_scores, expected.sequences_scores, atol=1e-4, rtol=1e-4)


@both_caches
@pytest.mark.usefixtures("_each_pace")
def test_a_long_search_of_many_prompts(model_type):
    prompts = random_prompts(60, 2, 31, 9, 17, 5, 44, 3, 3, 12, 25)
    settings = {"num_beams": 2, "branching_factor": 3, "rollout_length": 2, "max_new_tokens": 14}
    assert_matches_oracle(shared_model(model_type), prompts, settings=settings)


@both_caches
def test_more_branches_than_one_wave_or_the_vocabulary_holds(model_type):
    settings = {"num_beams": 4, "branching_factor": 100, "rollout_length": 1, "max_new_tokens": 3}
    assert_matches_oracle(shared_model(model_type), random_prompts(4), HashScorer(), settings=settings)


@both_caches
def test_a_rollout_length_beyond_the_length_limit(model_type):
    assert_matches_oracle(shared_model(model_type), random_prompts(4), settings=SEARCH | {"rollout_length": 10**9})


@pytest.mark.parametrize("beams", [1, 3])
def test_real_steps_run_again_when_their_logits_are_gone(beams, monkeypatch):
    monkeypatch.setattr(recent, "_PASSES", 0.1)
    settings = SEARCH | {"num_beams": beams, "num_return_sequences": beams, "max_new_tokens": 12}
    assert_matches_oracle(shared_model("gpt2"), random_prompts(4, 2), settings=settings)


def test_a_bound_skips_most_rollouts():
    scorers = HashScorer(weight=0.5), HashScorer(weight=0.5, max_score=0.0)
    for scorer in scorers:
        shared_model("gpt2").generate(
            **batch(random_prompts(5)), roll_out_scorer=scorer, num_beams=3, max_new_tokens=9
        )
    assert scorers[1].rows < scorers[0].rows / 3


@pytest.mark.parametrize("beams", [1, 3])
def test_transition_scores_add_up_to_the_sequence_scores(beams):
    model = shared_model("gpt2")
    settings = {**SEARCH, "num_beams": beams, "num_return_sequences": beams, "eos_token_id": list(range(1, 9))}
    output = assert_matches_oracle(model, random_prompts(4, 2), settings=settings)
    steps = model.compute_transition_scores(output.sequences, output.scores, output.beam_indices)
    torch.testing.assert_close(steps.sum(1) / (output.beam_indices >= 0).sum(1), output.sequences_scores)


@pytest.mark.parametrize("model_type", ["gpt2", "t5"])
def test_attentions_and_hidden_states_are_upstreams(model_type):
    model = shared_model(model_type, "eager")
    options = {"num_beams": 2, "max_new_tokens": 3, "output_attentions": True, "output_hidden_states": True}
    options.update(batch(random_prompts(4, 4)), return_dict_in_generate=True)
    expected, actual = model.generate(**options), model.generate(**options, roll_out_scorer=Constant())
    names = [name for name in expected if name.endswith(("attentions", "hidden_states"))]
    assert len(names) == (5 if model_type == "t5" else 2)
    for name in names:
        torch.testing.assert_close(actual[name], expected[name], atol=1e-3, rtol=1e-3)


def test_a_veto_is_lifted_from_a_branch_whose_rollout_alone_is_bad():
    model, (prompt,) = shared_model("gpt2"), random_prompts(4)
    first, second = oracles.next_logits(model, prompt)([]).topk(2).indices.tolist()

    class Strict(RolloutScorer):
        def score(self, rollouts):
            bad = (rollouts.continuation_ids[:, 0] == first) | (rollouts.lengths > 1)
            return torch.where(bad, -math.inf, 0.0)

    assert model.generate(**batch([prompt]), roll_out_scorer=Strict(), max_new_tokens=3)[0, 4] == second


def test_sampling_follows_the_tilted_law():
    model, (prompt,), draws = shared_model("gpt2"), random_prompts(4), 4000
    scorer, logits = HashScorer(weight=2.0, max_score=0.0), oracles.next_logits(model, prompt)
    options = {"branching_factor": 6, "rollout_length": 1, "max_new_tokens": 2, "temperature": 1.5}
    output = model.generate(
        **batch([prompt]), roll_out_scorer=scorer, do_sample=True, num_return_sequences=draws, **options
    )
    top = (logits([]) / 1.5).topk(6)
    scores = [scorer.one(0, [token, int(logits([token]).argmax())], True) for token in top.indices.tolist()]
    counts = output[:, 4].bincount(minlength=VOCAB).cpu()[top.indices]

    def p_value(weight):
        return chisquare(counts, draws * (top.values.double() + weight * torch.tensor(scores)).softmax(0)).pvalue

    assert counts.sum() == draws
    assert p_value(2.0) > 0.01
    assert p_value(0.0) < 1e-6


@both_caches
@pytest.mark.parametrize("beams", [1, 3])
def test_skipping_does_not_change_a_seeded_sample(model_type, beams):
    def sample(seed, max_score):
        torch.manual_seed(seed)
        scorer, options = HashScorer(max_score=max_score), {**SEARCH, "num_beams": beams, "do_sample": True}
        return model.generate(**batch(random_prompts(4, 2)), roll_out_scorer=scorer, **options)

    model = shared_model(model_type)
    assert torch.equal(sample(1, 0.0), sample(1, math.inf))
    assert not torch.equal(sample(1, 0.0), sample(2, 0.0))


class EndsOnMultiplesOfFive(StoppingCriteria):
    def __init__(self):
        self.seen = []

    def __call__(self, input_ids, scores, **kwargs):
        self.seen.append(input_ids.tolist())
        return input_ids[:, -1] % 5 == 0


@pytest.mark.parametrize("beams", [1, 3])
def test_stopping_criteria_see_what_upstream_shows_them(beams):
    model, ours, theirs = shared_model("gpt2"), EndsOnMultiplesOfFive(), EndsOnMultiplesOfFive()
    options = {**batch(random_prompts(4)), "num_beams": beams, "max_new_tokens": 8, "eos_token_id": 7}
    expected = model.generate(**options, stopping_criteria=[theirs])
    assert torch.equal(model.generate(**options, stopping_criteria=[ours], roll_out_scorer=Constant(0, 0)), expected)
    # On an Apple GPU, upstream's greedy search learns of a stop one step late.
    assert ours.seen == theirs.seen[: -1 if DEVICE == "mps" and beams == 1 else None]


@pytest.mark.parametrize("beams", [1, 3])
def test_a_sequence_that_a_criterion_ends_has_the_score_of_its_own_text(beams):
    options = {**batch(random_prompts(4, 3)), **SEARCH, "num_beams": beams, "num_return_sequences": beams}
    options.update(stopping_criteria=[EndsOnMultiplesOfFive()], return_dict_in_generate=True, max_new_tokens=20)
    scorer = HashScorer(max_score=0.0)
    output = shared_model("gpt2").generate(**options, roll_out_scorer=scorer)
    texts = [row[4:][rows >= 0].tolist() for row, rows in zip(output.sequences, output.beam_indices)]
    assert any(len(text) < 20 for text in texts)
    assert output.rollout_scores.tolist() == pytest.approx(
        [scorer.one(i // beams, t, True) for i, t in enumerate(texts)]
    )
    assert torch.equal(
        shared_model("gpt2").generate(**options, roll_out_scorer=HashScorer()).sequences, output.sequences
    )


@pytest.mark.addon
@pytest.mark.parametrize("seed", range(10))
def test_the_trees_paths_are_those_of_a_plain_walk(seed):
    from adaroll.kv.tree import NONE, Tree

    pick, tree = np.random.default_rng(seed), Tree(num_prompts=3, fan_out=0)
    texts = dict.fromkeys(tree.roots.tolist(), ())
    for _ in range(40):
        for _ in range(pick.integers(12)):
            parents, tokens = pick.choice(list(texts)[-8:], 3), pick.integers(1, 9, 3)
            is_new = tree.find(parents, tokens) == NONE
            nodes = tree.add(parents[is_new], tokens[is_new], np.zeros(is_new.sum(), bool))
            texts |= {node: (*texts[tree.parent[node]], tree.token[node]) for node in nodes.tolist()}
        assert tree.token_lists(np.array(list(texts))) == [list(text) for text in texts.values()]
        tree.keep(subtrees=pick.choice(list(texts), 1), others=pick.choice(list(texts)[-9:], 4))
        texts = {node: text for node, text in texts.items() if tree.serial[node]}
        assert len(tree) == len(texts)
