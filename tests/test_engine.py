"""Fixed rows and fixed slots: exact, compiled where upstream's sampling is, and in few shapes."""

import math

import numpy as np
import pytest
import torch
import transformers as hf

from . import oracles
from .subject import choose, devices, fixed, grow
from .tiny import DEVICE, SEARCH, HashScorer, assert_matches_oracle, batch, build, random_prompts

KEPT = {"keep_rollouts": True, "num_beams": 2, "branching_factor": 4, "rollout_length": 3, "top_k": 0}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
MODELS = {
    "llama": {},
    "gemma2": {"sliding_window": 4},
    "qwen3_5_text": {**HYBRID, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
    "mamba": {},
    "t5": {},
}


class Graphs:
    """A compiler that notes the shapes of each call, and spoils its last outputs as a CUDA graph does."""

    def __init__(self):
        self.shapes, self.calls, self.last = set(), 0, ()

    def __deepcopy__(self, memo):
        return self

    def __call__(self, graph, examples):
        def run(*inputs):
            for output in self.last:
                output.fill_(math.nan)
            self.calls += 1
            self.shapes.add((id(graph), *(tuple(each.shape) for each in inputs if torch.is_tensor(each))))
            outputs = graph(*inputs)
            storages = {each.untyped_storage().data_ptr() for each in inputs if torch.is_tensor(each)}
            floats = [each for each in outputs if torch.is_tensor(each) and each.is_floating_point()]
            self.last = [each for each in floats if each.untyped_storage().data_ptr() not in storages]
            return outputs

        return run

    def options(self):
        config = hf.CompileConfig(fullgraph=True, backend=self, mode=None)
        config._compile_all_devices = True
        return {"cache_implementation": "static", "compile_config": config}


@pytest.fixture
def graphs():
    torch.compiler.reset()
    return Graphs()


@pytest.fixture
def copies(monkeypatch):
    """The cache and the tokens of each copy between rows."""
    seen, copy_rows = [], fixed.copy_rows
    monkeypatch.setattr(fixed, "copy_rows", lambda *args: seen.append((args[0], args[3])) or copy_rows(*args))
    return seen


def assert_scores_are_the_models_own(model, prompts, scorer, **options):
    """Each row has been copied often, so the returned log-probability shows any token that a copy has missed."""
    options = {**KEPT, "temperature": 3.0, "max_new_tokens": 14, "num_return_sequences": 2, **options}
    inputs = batch(prompts, left=not model.config.is_encoder_decoder)
    output = model.generate(
        **inputs, roll_out_scorer=scorer, return_dict_in_generate=True, output_trace=True, **options
    )
    for candidate in output.trace.candidates[-40:]:
        logits, tokens = oracles.next_logits(model, prompts[candidate["prompt"]]), candidate["ids"]
        expected = sum((logits(tokens[:n]) / 3).log_softmax(0)[token].item() for n, token in enumerate(tokens))
        assert candidate["logp"] == pytest.approx(expected, abs=5e-3)
    return output


@pytest.mark.parametrize("model_type", MODELS)
@pytest.mark.parametrize("max_score", [0.0, math.inf])
@pytest.mark.parametrize("mode", ["eager", "static", "compiled"])
def test_rows_are_exact(model_type, max_score, mode, graphs, copies, monkeypatch):
    if mode != "compiled":
        monkeypatch.setattr(devices, "CPU", devices.ACCELERATOR)
        monkeypatch.setattr(choose, "can_share", lambda *_: False)
    static = {"cache_implementation": "static", "disable_compile": True}
    options = {"eager": {}, "static": static, "compiled": graphs.options()}[mode]
    model, scorer = build(model_type, **MODELS[model_type]), HashScorer(1, max_score, levels=4)
    trace = assert_scores_are_the_models_own(model, random_prompts(6, 3), scorer, eos_token_id=3, **options).trace
    assert copies and trace.passes <= 14 + 1
    assert graphs.calls == (trace.passes - 2 if mode == "compiled" else 0)  # all but the prompt's and the last


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "qwen3_5_text"])
@pytest.mark.parametrize("max_score", [0.0, math.inf])
def test_further_prompts_compile_at_most_two_shapes_and_the_cache_stays_in_place(
    model_type, max_score, graphs, copies
):
    model = build(model_type, **MODELS[model_type], max_position_embeddings=1024)
    options = {**KEPT, **graphs.options(), "roll_out_scorer": HashScorer(1, max_score), "max_new_tokens": 10}
    model.generate(**batch(random_prompts(5)), **options)
    assert len(graphs.shapes) == 1
    for length in 9, 30, 17, 120, 64, 250, 300, 410:
        model.generate(**batch(random_prompts(length)), **options, return_dict_in_generate=True, output_trace=True)
    assert len(graphs.shapes) == 3
    keys = copies[-1][0].layers[-1].keys
    assert keys.shape[2] == 512 and keys._dynamo_static_input_type


def test_an_encoders_input_is_rounded_too(graphs):
    model, options = build("t5"), {**KEPT, **graphs.options(), "roll_out_scorer": HashScorer(), "max_new_tokens": 5}
    for length in 5, 9, 30, 17, 120, 64, 250, 300, 410:
        model.generate(**batch(random_prompts(length)), **options)
    assert len(graphs.shapes) == 3


@pytest.mark.parametrize("model_type", MODELS)
@pytest.mark.parametrize("mode", ["shared or forked", "forked", "fixed", "compiled"])
def test_one_search_of_a_batch_can_go_back(model_type, mode, graphs, monkeypatch):
    if mode in ("forked", "fixed"):
        monkeypatch.setattr(choose, "can_share", lambda *_: False)
    monkeypatch.setattr(devices, "CPU", devices.ACCELERATOR if mode == "fixed" else devices.CPU)
    steps_back, real = [0, 2, 0, 1, 9, 0, 4], grow.Grower.grow

    def going_back(self, nodes, length):
        depth = max(self.tree.depth[nodes[0]] - (steps_back.pop(0) if steps_back else 0), 0)
        return real(self, np.where(self.tree.prompt[nodes] == 0, self.tree.ancestors(nodes, depth), nodes), length)

    monkeypatch.setattr(grow.Grower, "grow", going_back)
    model, options = build(model_type, **MODELS[model_type]), graphs.options() if mode == "compiled" else {}
    assert_scores_are_the_models_own(model, random_prompts(6, 3), HashScorer(1, levels=4), **options)
    assert not steps_back and len(graphs.shapes) <= 1


@pytest.mark.skipif(DEVICE != "cuda" or not torch.cuda.get_arch_list(), reason="needs a real GPU")
@pytest.mark.parametrize("keeps", [True, False])
def test_under_cuda_graphs(keeps):
    torch.compiler.reset()
    model, prompts = build("llama"), random_prompts(6, 3)
    for _ in range(3):  # warm-up, capture and replay
        if keeps:
            assert_scores_are_the_models_own(model, prompts, HashScorer(1, levels=4), cache_implementation="static")
        else:
            assert_matches_oracle(model, prompts, cache_implementation="static")


@pytest.mark.parametrize("model_type", MODELS)
@pytest.mark.parametrize("max_score", [0.0, math.inf])
def test_compiled_greedy_rollouts_are_exact(model_type, max_score, graphs):
    model, settings = build(model_type, **MODELS[model_type]), SEARCH | {"eos_token_id": [3, 4, 5]}
    assert_matches_oracle(model, random_prompts(6, 3), HashScorer(3, max_score), settings=settings, **graphs.options())
    assert graphs.calls > 5


@pytest.mark.parametrize("pace", ["CPU", "ACCELERATOR"])
@pytest.mark.parametrize("max_score", [0.0, math.inf])
def test_further_prompts_compile_at_most_two_shapes_of_greedy_rollouts(pace, max_score, graphs, monkeypatch):
    monkeypatch.setattr(devices, "CPU", getattr(devices, pace))
    model = build("llama", max_position_embeddings=1024)
    options = {"num_beams": 5, "roll_out_scorer": HashScorer(3, max_score), "max_new_tokens": 10}
    model.generate(**batch(random_prompts(5)), **options, **graphs.options())
    assert len(graphs.shapes) == 1
    for length in 9, 30, 17, 120, 64, 250, 300, 410:
        inputs = batch(random_prompts(length))
        assert torch.equal(
            model.generate(**inputs, **options, **graphs.options()), model.generate(**inputs, **options)
        )
    assert len(graphs.shapes) <= 3


def test_max_cache_len_is_honoured_and_only_recent_tokens_are_copied(graphs, copies):
    options = {**KEPT, **graphs.options(), "num_beams": 1, "max_cache_len": 70, "max_new_tokens": 60}
    build("llama").generate(**batch(random_prompts(5)), roll_out_scorer=HashScorer(levels=10**9), **options)
    assert {cache.layers[0].keys.shape[2] for cache, _ in copies} == {70}
    assert max(tokens.stop - tokens.start for _, tokens in copies) <= 2 * KEPT["rollout_length"]


@pytest.mark.parametrize("model_type", ["llama", "bloom"])
def test_on_an_accelerator_eight_prompts_take_one_pass_a_token_and_score_only_what_they_need(model_type, monkeypatch):
    monkeypatch.setattr(devices, "CPU", devices.ACCELERATOR)
    model, passes, scorer = build(model_type), [], HashScorer(1, 0.0, levels=2)
    with model.register_forward_pre_hook(lambda *_: passes.append(1)):
        options = {**KEPT, "branching_factor": 8, "max_new_tokens": 30, "temperature": 9.0}
        model.generate(**batch(random_prompts(*[5] * 8)), roll_out_scorer=scorer, **options)
    assert len(passes) == 30 and scorer.rows < 8 * 16 * 10


def test_the_prompts_logits_outlast_later_passes():
    model, last = build("gpt2"), []

    def overwrite(module, args, output):
        for logits in last:
            logits.fill_(math.nan)
        last[:] = [output.logits]

    with model.register_forward_hook(overwrite):  # later waves of the first step draw from the prompt's logits again
        options = {**KEPT, "branching_factor": 40, "max_new_tokens": 6}
        model.generate(**batch(random_prompts(4)), roll_out_scorer=HashScorer(1, 0.0), **options)
    assert last[0].isfinite().all()
