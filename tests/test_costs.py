"""What a search costs, in counts that hold on any hardware."""

import gc
import math
import sys
from collections import Counter, namedtuple

import pytest
import torch
from torch.overrides import TorchFunctionMode

from adaroll import RolloutScorer
from adaroll.kv import devices, forked
from adaroll.search import grow, recent

from .tiny import DEVICE, Constant, HashScorer, assert_matches_oracle, batch, build, random_prompts, shared_model

pytestmark = pytest.mark.usefixtures("cpu_pace")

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


def test_recent_logits_save_real_steps_their_own_pass(monkeypatch):
    options = {"num_beams": 1, "output_scores": True, "return_dict_in_generate": True}
    with_ring = len(passes_of(Constant(0, 0), **options))
    monkeypatch.setattr(recent, "_PASSES", 0)
    assert 1.3 * with_ring < len(passes_of(Constant(0, 0), **options))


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


class Arbitrary(RolloutScorer):
    """Scores a batch in a few calls, so that the counts are the search's."""

    weight = 4.0

    def __init__(self, max_score=0.0):
        self.max_score = max_score

    def score(self, rollouts):
        return -((rollouts.continuation_ids * 7919).sum(1) % 101) / 101


class Meter(TorchFunctionMode):
    """Counts a model's passes and tokens and, outside it, the tensors that cross to or from the host."""

    READS = {"item", "tolist", "numpy", "nonzero", "unique", "__bool__", "__int__", "__float__", "__index__"}

    def __init__(self, model):
        super().__init__()
        self.counts, self.is_inside, self.log = Counter(), False, []
        model.register_forward_pre_hook(self.enter_model, with_kwargs=True)
        model.register_forward_hook(lambda *_: setattr(self, "is_inside", False))

    def enter_model(self, _, args, kwargs):
        self.is_inside = True
        self.log.append("pass")
        self.counts.update(passes=1, tokens=kwargs["input_ids"].numel())

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        by_mask = name == "__getitem__" and getattr(args[1], "dtype", None) == torch.bool
        is_upload = name in ("tensor", "as_tensor", "new_tensor") or sys._getframe(1).f_code.co_name == "upload"
        if not self.is_inside and (name in self.READS or by_mask or is_upload):
            self.log.append("upload" if is_upload else "read")
            self.counts["transfers"] += 1
        return function(*args, **(kwargs or {}))

    def count_call(self, frame, event, argument):
        self.counts["calls"] += event in ("call", "c_call") and not self.is_inside


def one_layer(model_type="gpt2"):
    return build(model_type, vocab_size=1000, n_layer=1)


def calls_for_each_pass(model_type, size, **options):
    meter = Meter(model := one_layer(model_type))
    inputs = batch(random_prompts(*[8] * size))
    sys.setprofile(meter.count_call)
    try:
        model.generate(**inputs, max_new_tokens=20, **options)
    finally:
        sys.setprofile(None)
    return meter.counts["calls"] / meter.counts["passes"]


@pytest.mark.parametrize("model_type", ["gpt2", "bloom"])
@pytest.mark.parametrize("size", [1, 16])
@pytest.mark.parametrize("max_score", [0.0, math.inf])
def test_host_work_is_at_most_twice_that_of_beam_search(model_type, size, max_score):
    ours = calls_for_each_pass(model_type, size, roll_out_scorer=Arbitrary(max_score), **USUAL)
    assert ours <= 2 * calls_for_each_pass(model_type, size, num_beams=5)


PENALTIES = {"repetition_penalty": 1.2, "min_new_tokens": 20, "eos_token_id": 2}


@pytest.mark.parametrize("model_type", ["gpt2", "bloom"])
@pytest.mark.parametrize("options", [{}, PENALTIES], ids=["plain", "penalties"])
def test_on_an_accelerator_nothing_crosses_between_a_rollouts_passes(model_type, options, monkeypatch):
    monkeypatch.setattr(devices, "CPU", devices.ACCELERATOR)
    meter, runs, roll_out = Meter(model := one_layer(model_type)), [], grow.Grower.grow

    def logged(*args):
        meter.log.clear()
        leaves = roll_out(*args)
        runs.append(" ".join(meter.log))
        return leaves

    monkeypatch.setattr(grow.Grower, "grow", logged)
    with meter:
        model.generate(
            **batch(random_prompts(8, 5)), max_new_tokens=20, roll_out_scorer=Arbitrary(), **USUAL, **options
        )
    assert max(run.count("pass") for run in runs) == 5
    # In the last steps, a run also ends where one of its rows meets the length limit.
    assert all(" ".join(["pass"] * run.count("pass")) in run for run in runs[:20])


@pytest.mark.parametrize("pace", ["CPU", "ACCELERATOR"])
def test_penalties_do_not_multiply_the_transfers(pace, monkeypatch):
    monkeypatch.setattr(devices, "CPU", getattr(devices, pace))

    def transfers_for_each_pass(**options):
        with Meter(model := one_layer()) as meter:
            model.generate(
                **batch(random_prompts(8)), max_new_tokens=20, roll_out_scorer=Arbitrary(), **USUAL, **options
            )
        return meter.counts["transfers"] / meter.counts["passes"]

    assert transfers_for_each_pass(**PENALTIES) <= transfers_for_each_pass() + 1.5 < 12


def live_bytes():
    if DEVICE != "cpu":  # a device that is emulated in Python leaves tensors in cycles
        gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor and torch._C._has_storage(each)]
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())


def bytes_while_scoring(model, prompt, **options):
    """The most that tensors take, beyond those that were there before, whenever the scorer is asked."""
    seen = []

    class Measuring(Arbitrary):
        def score(self, rollouts):
            seen.append(live_bytes())
            return super().score(rollouts)

    gc.collect()
    before = live_bytes()
    model.generate(**batch([prompt]), roll_out_scorer=Measuring(math.inf), **options)
    return max(seen) - before


def test_nodes_keep_no_rows_of_logits():
    model = build("gpt2", vocab_size=50_000)
    assert bytes_while_scoring(model, [5, 6], max_new_tokens=6, **USUAL) < 20 * 4 * 50_000


def test_the_prompts_keys_and_values_are_held_once():
    model = build("llama", num_hidden_layers=8, max_position_embeddings=4096)
    prompt_bytes = 4000 * 8 * 2 * 2 * 8 * 4  # tokens, layers, keys and values, heads, head size, float32
    held = bytes_while_scoring(model, random_prompts(4000)[0], max_new_tokens=3, branching_factor=4)
    assert prompt_bytes < held < 1.25 * prompt_bytes


@pytest.mark.parametrize("free, widest", [(1 << 30, 100), (100_000, 8)])
def test_forked_chunks_fit_the_free_memory(free, widest, monkeypatch):
    monkeypatch.setattr(forked, "free_bytes", lambda *_: free)
    model, widths = build("bloom"), []
    model.register_forward_pre_hook(lambda _, args, kwargs: widths.append(len(kwargs["input_ids"])), with_kwargs=True)
    model.generate(**batch(random_prompts(8)), roll_out_scorer=Arbitrary(math.inf), max_new_tokens=3, **USUAL)
    assert widest // 2 < max(widths) <= widest


def test_the_most_branches_cost_no_more_for_each_than_a_sixteenth_of_them():
    def tokens(beams):
        meter = Meter(model := one_layer())
        options = {"num_beams": beams, "branching_factor": 256, "rollout_length": 1, "max_new_tokens": 3}
        model.generate(**batch([[5]]), roll_out_scorer=Arbitrary(math.inf), **options)
        return meter.counts["tokens"]

    assert tokens(256) <= 16 * tokens(16)


def test_host_work_does_not_grow_with_the_text():
    def lines_for_each_token(count):
        meter = Meter(model := build("gpt2", n_layer=1, n_positions=1024))
        options = {"keep_rollouts": True, "num_beams": 4, "branching_factor": 4, "max_new_tokens": count}

        def count_line(frame, event, _):
            meter.counts["lines"] += not meter.is_inside
            return count_line

        sys.settrace(count_line)
        try:
            model.generate(**batch([[5]]), roll_out_scorer=Arbitrary(math.inf), **options)
        finally:
            sys.settrace(None)
        return meter.counts["lines"] / count

    assert lines_for_each_token(600) < 1.2 * lines_for_each_token(60)


@pytest.mark.parametrize("prompt_length, shares", [(1000, True), (5, False)])
def test_eighty_rows_share_a_long_prompt(prompt_length, shares):
    model = build("llama", max_position_embeddings=2048)
    with recording(model, passes := []):
        options = {"keep_rollouts": True, "num_beams": 4, "branching_factor": 20, "max_new_tokens": 32}
        model.generate(**batch(random_prompts(prompt_length)), roll_out_scorer=Arbitrary(math.inf), **options)
    assert bool(passes) == shares
