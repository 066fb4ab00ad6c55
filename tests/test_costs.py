"""What a search costs, in counts that hold on any hardware."""

import math
from collections import namedtuple

import pytest

from .tiny import DEVICE, Constant, HashScorer, assert_matches_oracle, batch, build, random_prompts, shared_model

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="an accelerator takes wider passes")

USUAL = {"num_beams": 5, "branching_factor": 20, "rollout_length": 5}
Pass = namedtuple("Pass", "cache_rows tokens slots")


def recording(model, passes):
    """Inside this context, each pass under a tree mask is appended to `passes`."""

    def record(_, args, kwargs):
        if (mask := kwargs.get("attention_mask")) is not None and mask.ndim == 4:
            passes.append(Pass(len(mask), kwargs["input_ids"].numel(), mask.shape[-1]))

    return model.register_forward_pre_hook(record, with_kwargs=True)


def passes_of(scorer, new_tokens=40, **options):
    model = shared_model("llama")
    with recording(model, passes := []):
        model.generate(
            **batch(random_prompts(6)), roll_out_scorer=scorer, max_new_tokens=new_tokens, **USUAL | options
        )
    return passes


@pytest.mark.parametrize("max_score", [0.0, math.inf])
def test_a_batch_that_needs_several_rows_of_the_shared_cache(max_score):
    model, prompts = build("llama", max_position_embeddings=1024), random_prompts(700, 3, 350, 40, 9, 120, 5)
    settings = {"num_beams": 2, "branching_factor": 3, "rollout_length": 2, "max_new_tokens": 5}
    settings["eos_token_id"] = list(range(3, 11))  # so that the searches end at different times
    with recording(model, passes := []):
        assert_matches_oracle(model, prompts, HashScorer(max_score=max_score), settings=settings)
    assert max(each.cache_rows for each in passes) > 2


def test_a_rollout_carries_over_to_the_next_step():
    passes = passes_of(Constant(), num_beams=1, branching_factor=1)
    assert sum(each.tokens for each in passes) == 39


def test_a_bound_skips_rollouts_and_scores():
    bounded, unbounded = HashScorer(0.5, max_score=0.0), HashScorer(0.5)
    tokens = [sum(each.tokens for each in passes_of(scorer)) for scorer in (bounded, unbounded)]
    assert tokens[0] < tokens[1] / 5
    assert bounded.rows < unbounded.rows / 10


def test_rollouts_run_ahead_in_the_spare_rows_of_a_pass():
    assert len(passes_of(Constant(0, 0))) < 2 * 40  # one rollout after another takes 5 passes for each token


@pytest.mark.parametrize("max_score, most", [(0.0, 700), (math.inf, 900)])
def test_the_slots_of_dropped_rollouts_are_used_again(max_score, most):
    passes = passes_of(HashScorer(max_score=max_score), new_tokens=100)
    assert max(each.slots for each in passes) < most < sum(each.tokens for each in passes) / 8
