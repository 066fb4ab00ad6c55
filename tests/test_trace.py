"""Seeing the search: the trace, and streaming."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch
import transformers as hf

from . import oracles
from .test_constraints import Only
from .tiny import DEVICE, DISTILGPT2, Constant, HashScorer, batch, build, random_prompts, real, shared_model

SIZES = {"num_beams": 2, "branching_factor": 4, "rollout_length": 2, "max_new_tokens": 7}
TRACED = {**SIZES, "return_dict_in_generate": True, "output_trace": True}
strategies = pytest.mark.parametrize("keep_rollouts", [False, True], ids=["greedy", "kept"])


class Streamer(list):
    def put(self, tokens):
        assert len(tokens) == 1
        self.extend(tokens.flatten().tolist())

    def end(self):
        self.append("end")


class Remembering(HashScorer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.seen = {}

    def one(self, prompt_index, tokens, finished):
        return self.seen.setdefault((prompt_index, *tokens), super().one(prompt_index, tokens, finished))


def seeded(model, **options):
    torch.manual_seed(0)
    return model.generate(**options)


@strategies
@pytest.mark.parametrize("model_type", ["llama", "bloom", "t5"])
@pytest.mark.parametrize("max_score", [0.0, math.inf])
@pytest.mark.usefixtures("cpu_pace")
def test_the_trace_agrees_with_hooks_the_scorer_and_the_output(model_type, max_score, keep_rollouts):
    model, prompts = shared_model(model_type), random_prompts(5, 2)
    options = {**batch(prompts, left=model_type != "t5"), **TRACED, "keep_rollouts": keep_rollouts}
    options.update(eos_token_id=list(range(3, 9)), top_k=0 if keep_rollouts else None, branching_factor=12)
    scorer, passes = Remembering(0.5, max_score, levels=2), []
    name = "decoder_input_ids" if model_type == "t5" else "input_ids"
    with model.register_forward_pre_hook(lambda *call: passes.append(call[2][name].numel()), with_kwargs=True):
        output = seeded(model, **options, roll_out_scorer=scorer)
    trace = output.trace
    assert (trace.passes, trace.tokens, trace.scored) == (len(passes), sum(passes), scorer.rows)
    assert not model._forward_pre_hooks

    plain = seeded(model, **options | {"output_trace": False}, roll_out_scorer=scorer)
    assert plain.trace is None and torch.equal(plain.sequences, output.sequences)

    for candidate in trace.candidates:
        prompt, text = candidate["prompt"], candidate["ids"][: candidate["committed"]]
        assert (candidate["fate"] == "skipped") == (candidate["score"] is None)
        assert candidate["score"] in (None, scorer.seen.get((prompt, *candidate["ids"])))
        logits = oracles.next_logits(model, prompts[prompt])
        logp = sum(logits(text[:n]).log_softmax(0)[token].item() for n, token in enumerate(text))
        assert candidate["logp"] == pytest.approx(logp, abs=1e-2)
    assert any(candidate["fate"] == "skipped" for candidate in trace.candidates) == (max_score == 0)

    # Each returned text was kept at every step, and then finished.
    for prompt, rows in enumerate(output.beam_indices):
        text = output.sequences[prompt, -len(rows) :][rows >= 0].tolist()
        own = [each for each in trace.candidates if each["prompt"] == prompt]
        fates = {(tuple(each["ids"][: each["committed"]]), each["fate"]) for each in own}
        stride = SIZES["rollout_length"] if keep_rollouts else 1
        assert all((tuple(text[:n]), "kept") in fates for n in range(stride, len(text), stride))
        assert (tuple(text), "finished") in fates
    assert {"kept", "dropped"} <= {candidate["fate"] for candidate in trace.candidates}


@strategies
@pytest.mark.parametrize("num_beams", [1, 2])
@pytest.mark.parametrize(
    "reason, options",
    [
        ("length", {}),
        ("length", {"max_new_tokens": 1, "max_time": 1e-9}),
        ("eos", {"eos_token_id": 3, "forced_eos_token_id": 3}),
        ("max_time", {"max_time": 1e-9}),
        ("criterion", {"max_time": 1e9, "stopping_criteria": [lambda ids, scores: ids.shape[1] > 3]}),
        ("no_token", {"logits_processor": [Only(20, 21)]}),
    ],
)
def test_stop_reasons(reason, options, num_beams, keep_rollouts):
    options = {**TRACED, "num_beams": num_beams, "keep_rollouts": keep_rollouts, **options}
    output = shared_model("gpt2").generate(**batch([[5], [6]]), **options, roll_out_scorer=HashScorer())
    assert output.trace.stop_reasons == [reason] * 2


@strategies
def test_a_stop_string_and_the_table(keep_rollouts):
    model, tokenizer = real(DISTILGPT2)
    options = {**TRACED, "num_beams": 1, "branching_factor": 1, "keep_rollouts": keep_rollouts, "top_k": 1}
    options.update(tokenizer("One of", return_tensors="pt").to(DEVICE), tokenizer=tokenizer, stop_strings="the most")
    trace = model.generate(**options, roll_out_scorer=Constant(0.25)).trace
    lines = trace.table(tokenizer).split("\n")
    assert lines[0] == "prompt 0, step 0: 1 scored, 0 skipped"
    assert lines[1].endswith("0.250  ' the most'" if keep_rollouts else "0.250  ' the' + ' most'")
    assert lines[-2].split()[0] == "finished" and lines[-1].endswith("stopped by stop_string")

    trace.candidates[0]["ids"] = tokenizer("a\n\x1b[2J").input_ids
    assert len(trace.table(tokenizer).split("\n")) == len(lines) and "\x1b" not in trace.table(tokenizer)


@strategies
@pytest.mark.parametrize("model_type", ["gpt2", "bloom", "t5"])
@pytest.mark.parametrize("num_beams", [1, 3])
@pytest.mark.parametrize("extra", [{}, {"eos_token_id": [3, 4, 5]}, {"do_sample": True, "top_p": 0.5}], ids=str)
def test_a_streamer_gets_the_result_and_changes_nothing(model_type, num_beams, extra, keep_rollouts):
    model, streamer = shared_model(model_type), Streamer()
    options = {**batch(random_prompts(4)), **SIZES, "num_beams": num_beams, "keep_rollouts": keep_rollouts, **extra}
    options.update(roll_out_scorer=HashScorer(), repetition_penalty=1.2, max_new_tokens=12)
    output = seeded(model, **options, streamer=streamer)
    assert streamer == [*output[0].tolist(), "end"]
    assert torch.equal(output, seeded(model, **options))


@strategies
def test_a_token_is_streamed_in_the_step_that_settles_it(keep_rollouts):
    streamer, sent = Streamer(), []  # how many tokens had been sent at each call of the scorer

    class Watching(HashScorer):
        def score(self, rollouts):
            sent.append(len(streamer) - 1)
            return super().score(rollouts)

    options = {**TRACED, "keep_rollouts": keep_rollouts, "max_new_tokens": 30, "rollout_length": 1}
    options.update(roll_out_scorer=Watching(100.0), temperature=5.0 if keep_rollouts else None)
    trace = shared_model("gpt2").generate(**batch([[5]]), **options, streamer=streamer).trace
    settled = [0]
    for step in range(29):
        kept = [c["ids"][: c["committed"]] for c in trace.candidates if (c["step"], c["fate"]) == (step, "kept")]
        shared = len(list(itertools.takewhile(lambda column: len(set(column)) == 1, zip(*kept))))
        settled.append(min(shared, step + 1 - keep_rollouts))  # kept rollouts hold back their last rollout
    assert sorted(set(sent)) == sorted(set(settled)) and len(set(settled)) > 3


def test_one_beam_streams_a_batch():
    pieces = []
    streamer = SimpleNamespace(put=lambda tokens: pieces.append(tokens.reshape(2, -1)), end=list)
    options = {**SIZES, "num_beams": 1, "roll_out_scorer": HashScorer(), "streamer": streamer}
    output = shared_model("gpt2").generate(**batch([[5], [6]]), **options)
    assert torch.equal(torch.cat(pieces, dim=1), output.cpu())
    with pytest.raises(ValueError, match="several prompts"):
        shared_model("gpt2").generate(**batch([[5], [6]]), **options | {"num_beams": 2})


@pytest.mark.addon
def test_a_pipeline_refuses_the_trace():
    pipe = hf.pipeline("text-generation", build("gpt2", vocab_size=50257), tokenizer=real(DISTILGPT2)[1])
    with pytest.raises(ValueError, match="would drop the trace"):
        pipe("Hi", roll_out_scorer=Constant(), **TRACED)


@strategies
def test_a_scorers_own_calls_of_the_generator_are_not_counted(keep_rollouts):
    model = shared_model("gpt2")

    class Asking(Constant):
        def score(self, rollouts):
            model(rollouts.continuation_ids)
            return super().score(rollouts)

    options = {**batch([[5]]), **TRACED, "keep_rollouts": keep_rollouts}
    assert (
        seeded(model, **options, roll_out_scorer=Asking()).trace
        == seeded(model, **options, roll_out_scorer=Constant()).trace
    )


def test_the_passes_of_guidance_are_counted():
    model, passes = shared_model("gpt2"), []
    with model.register_forward_pre_hook(lambda *_: passes.append(1)):
        output = model.generate(
            **batch([[5, 6]]), **TRACED | {"num_beams": 1}, roll_out_scorer=Constant(), guidance_scale=2.0
        )
    assert output.trace.passes == len(passes) > 2 * SIZES["max_new_tokens"]
