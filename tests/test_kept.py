"""Kept rollouts: their law against a scalar oracle's and against closed forms, and their place in `generate`."""

import math
import random
from collections import Counter
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from scipy.stats import chi2_contingency

from . import oracles
from .subject import RolloutScorer, devices
from .test_constraints import CASES, EOS, Only
from .tiny import Constant, HashScorer, assert_refused, batch, build, random_prompts, shared_model

KEPT = {"keep_rollouts": True, "num_beams": 2, "branching_factor": 3, "rollout_length": 2}
FULL = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}

# Three tokens are allowed, of which the last is EOS, so that there are few enough texts to count.
PROMPT, TOKENS, NEW_TOKENS, DRAWS, TEMPERATURE = [5, 9], (10, 11, 12), 8, 2000, 5.0
EOS_BIAS = -10.0


class ByText(RolloutScorer):
    def __init__(self, function, max_score=math.inf):
        self.function, self.max_score = function, max_score

    def score(self, rollouts):
        columns = rollouts.continuation_ids.tolist(), rollouts.lengths.tolist(), rollouts.finished.tolist()
        return [self.function(tuple(ids[:length]), finished) for ids, length, finished in zip(*columns)]


@cache
def arbitrary(tokens, finished):
    """A loss that grows along the text, so that pruning matters, and a penalty for ending early."""
    losses = [random.Random(hash(tokens[: end + 1])).choice([0, 0, 1]) for end in range(len(tokens))]
    return -sum(losses) - 2 * (finished and len(tokens) < 4)


def constant(tokens, finished):
    return 0


def only_at_the_end(tokens, finished):
    return arbitrary(tokens, finished) if finished else -1


def ended(tokens):
    return len(tokens) == NEW_TOKENS or TOKENS[-1] in tokens


@cache
def next_probabilities(model_type, tokens):
    logits = oracles.next_logits(shared_model(model_type), PROMPT)(list(tokens))
    logits[TOKENS[-1]] += EOS_BIAS
    return (logits[list(TOKENS)] / TEMPERATURE).softmax(0).tolist()


def oracle_counts(model_type, search):
    """Of `search(draw)`, where `draw(tokens)` samples the next token."""
    generator = random.Random(0)

    def draw(tokens):
        return generator.choices(TOKENS, next_probabilities(model_type, tokens))[0]

    return Counter(search(draw) for _ in range(4 * DRAWS))


def best_of(n, function):
    def sample(draw, tokens=()):
        return tokens if ended(tokens) else sample(draw, (*tokens, draw(tokens)))

    return lambda draw: max((sample(draw) for _ in range(n)), key=lambda tokens: function(tokens, True))


def our_counts(model_type, scorer, **options):
    banned = [token for token in range(48) if token not in TOKENS]
    options = {"suppress_tokens": banned, "eos_token_id": TOKENS[-1], "temperature": TEMPERATURE, **KEPT, **options}
    options["sequence_bias"] = {(TOKENS[-1],): EOS_BIAS}
    output = shared_model(model_type).generate(
        **batch([PROMPT] * (DRAWS // 10)),
        roll_out_scorer=scorer,
        max_new_tokens=NEW_TOKENS,
        num_return_sequences=10,
        **options,
    )
    return Counter(tuple(token for token in row if token) for row in output[:, len(PROMPT) :].tolist())


def p_value(first, second):
    """That two counts of texts come from one law. Rare texts are counted together."""
    common = [text for text in first | second if first[text] + second[text] >= 40]
    table = [
        [*(counts[t] for t in common), 1 + counts.total() - sum(counts[t] for t in common)]
        for counts in (first, second)
    ]
    return chi2_contingency(table).pvalue


PACES = {"cpu": devices.CPU, "accelerator": devices.Pace(1024, 1024, 32, 256), "narrow": devices.Pace(300, 1, 1)}
PACES["no waves"] = devices.Pace(20_000, 20_000, 32, 20_000)


@pytest.mark.parametrize("model_type", ["gpt2", "bloom"])
@pytest.mark.parametrize("pace", PACES)
@pytest.mark.parametrize("max_score", [0, math.inf])
def test_the_law_is_the_oracles(model_type, pace, max_score, monkeypatch):
    monkeypatch.setattr(devices, "CPU", PACES[pace])

    def expected(**changes):
        sizes = {"num_beams": 2, "branching_factor": 3, "rollout_length": 2, "max_score": max_score, **changes}
        return oracle_counts(model_type, lambda draw: oracles.kept(draw, ended, arbitrary, **sizes))

    ours = our_counts(model_type, ByText(arbitrary, max_score))
    assert p_value(ours, expected()) > 0.002
    assert p_value(ours, expected(num_beams=3, branching_factor=2)) < 1e-6


@pytest.mark.parametrize("pace", PACES)
def test_without_num_beams_one_row_is_enough_until_one_falls_short(pace, monkeypatch):
    monkeypatch.setattr(devices, "CPU", PACES[pace])

    def expected(**changes):
        sizes = {"num_beams": 4, "branching_factor": 4, "rollout_length": 2, "max_score": 0, **changes}
        return oracle_counts("gpt2", lambda draw: oracles.kept(draw, ended, arbitrary, **sizes))

    ours = our_counts("gpt2", ByText(arbitrary, 0), num_beams=None, branching_factor=None)
    assert p_value(ours, expected(fewest=1)) > 0.002
    assert p_value(ours, expected()) < 1e-6 and p_value(ours, expected(num_beams=1, branching_factor=16)) < 1e-6


@pytest.mark.parametrize("alarm, wary_steps", [(-1, 8), (-math.inf, 0)], ids=["a penalty", "a veto"])
def test_the_default_beams_last_for_16_tokens_after_a_penalty(alarm, wary_steps):
    alarms = [alarm]
    scorer = ByText(lambda tokens, finished: alarms.pop() if len(tokens) == 4 and alarms else 0, max_score=0)
    options = {"keep_rollouts": True, "max_new_tokens": 26, "return_dict_in_generate": True, "output_trace": True}
    trace = shared_model("gpt2").generate(**batch([[5]]), **options, temperature=99.0, roll_out_scorer=scorer).trace
    kept = Counter(each["step"] for each in trace.candidates if each["fate"] == "kept")
    assert list(kept.values()) == [1, 1] + [4] * wary_steps + [1] * (10 - wary_steps)


NO_TIES = ByText(lambda tokens, finished: random.Random(hash(tokens)).random())


def first_step(scorer, config=None, **options):
    """Its rows, how many of them go on, and its tokens."""
    options |= {"max_new_tokens": 8, "temperature": 99.0, "return_dict_in_generate": True, "output_trace": True}
    options |= {"roll_out_scorer": scorer, "keep_rollouts": True, "generation_config": config}
    torch.manual_seed(0)
    trace = shared_model("gpt2").generate(**batch([[5]]), **options).trace
    rows = [each for each in trace.candidates if each["step"] == 0]
    return len(rows), sum(each["fate"] == "kept" for each in rows), len(rows[0]["ids"])


@pytest.mark.parametrize(
    "sizes, rows, beams, enough",
    [
        ({}, 16, 4, 1),
        ({"num_beams": 1}, 16, 1, 1),
        ({"num_beams": 2}, 16, 2, 2),
        ({"num_beams": 8}, 32, 8, 8),
        ({"branching_factor": 8}, 16, 2, 1),
        ({"branching_factor": 20}, 20, 1, 1),
    ],
    ids=str,
)
def test_default_sizes(sizes, rows, beams, enough):
    assert first_step(NO_TIES, **sizes) == (rows, beams, 2)
    assert first_step(Constant(0, 0), **sizes)[:2] == (rows, enough)


def test_the_scorer_sets_the_default_length_and_a_sum_takes_the_shortest():
    slow, slower = Constant(), Constant()
    slow.default_rollout_length, slower.default_rollout_length = 5, 7
    assert [first_step(each)[2] for each in (slower, slower + slow)] == [7, 5]
    assert first_step(slow, rollout_length=3)[2] == 3
    slow.default_rollout_length = 0
    assert_refused(shared_model("gpt2"), "default_rollout_length", roll_out_scorer=slow, keep_rollouts=True)


def test_one_beam_in_a_config_counts_unless_it_was_filled_in():
    filled, _ = shared_model("gpt2")._prepare_generation_config(None)  # as a pipeline holds it
    assert filled.num_beams == 1 and first_step(NO_TIES, filled)[:2] == (16, 4)
    assert first_step(NO_TIES, hf.GenerationConfig(num_beams=1))[:2] == (16, 1)
    filled.num_beams = 2
    assert first_step(NO_TIES, filled)[:2] == (16, 2)


@pytest.mark.parametrize("max_score", [0, math.inf])
def test_a_vetoed_row_becomes_a_copy_of_one_that_passes(max_score):
    def with_vetoes(tokens, finished):
        is_vetoed = any(random.Random(hash(tokens[: end + 1]) + 1).random() < 0.12 for end in range(1, len(tokens)))
        return -math.inf if is_vetoed else arbitrary(tokens, finished)

    def expected(function):
        sizes = {"num_beams": 4, "branching_factor": 3, "rollout_length": 2, "max_score": max_score}
        return oracle_counts("gpt2", lambda draw: oracles.kept(draw, ended, function, **sizes))

    ours, oracle = our_counts("gpt2", ByText(with_vetoes, max_score), num_beams=4), expected(with_vetoes)
    assert oracle.pop(None, 0) < DRAWS / 10  # the rare searches that have to be mended
    assert p_value(ours, oracle) > 0.002 and p_value(ours, expected(arbitrary)) < 1e-6


@pytest.mark.parametrize("max_score", [0, math.inf])
@pytest.mark.parametrize(
    "function, rollout_length, n",
    [(constant, 2, 1), (arbitrary, NEW_TOKENS, 6), (only_at_the_end, 2, 6)],
    ids=["a constant is plain sampling", "one long rollout is best-of-N", "ties until the end are best-of-N"],
)
def test_the_three_consequences(function, rollout_length, n, max_score):
    ours = our_counts("gpt2", ByText(function, max_score), rollout_length=rollout_length)
    assert p_value(ours, oracle_counts("gpt2", best_of(n, function))) > 0.002
    assert p_value(ours, oracle_counts("gpt2", best_of(2, arbitrary))) < 1e-6


@pytest.mark.parametrize("scores, kept", [([0, -1, -1, -1, -1, -1], 1), ([0, -1, -1, -1, -2, -2], 4), ([-1] * 6, 6)])
def test_too_many_rows_at_the_bar_give_way_to_one_above_it(scores, kept):
    class InTurn(RolloutScorer):
        def score(self, rollouts):
            return [*scores, -9, -9][: len(rollouts.lengths)]

    options = {"keep_rollouts": True, "num_beams": 4, "branching_factor": 2, "rollout_length": 3, "max_new_tokens": 4}
    options |= {"temperature": 99.0, "return_dict_in_generate": True, "output_trace": True}
    trace = shared_model("gpt2").generate(**batch([[5]]), **options, roll_out_scorer=InTurn()).trace
    assert sum(each["fate"] == "kept" for each in trace.candidates) == kept


def tokens_run(model, **options):
    tokens = []
    with model.register_forward_pre_hook(lambda *call: tokens.append(call[2]["input_ids"].numel()), with_kwargs=True):
        model.generate(**batch([[5, 6, 7]]), max_new_tokens=10, **KEPT | options)
    return tokens


@pytest.mark.usefixtures("cpu_pace")
@pytest.mark.parametrize("model_type", ["gpt2", "bloom"])
def test_what_a_search_costs(model_type):
    model = shared_model(model_type)
    at_max_score = tokens_run(model, roll_out_scorer=Constant(0, 0), branching_factor=20, temperature=9.0)
    assert at_max_score[0] == 3 and len(at_max_score) == 10 and max(at_max_score[1:]) == 2
    assert tokens_run(model, roll_out_scorer=Constant(), top_k=1) == [3] + [1] * 9  # identical rows run once


@pytest.mark.usefixtures("cpu_pace")
def test_a_guards_false_alarms_cost_one_wide_step_at_most():
    def widths(is_misjudged):
        scorer = ByText(lambda tokens, finished: -(len(tokens) == 1 and is_misjudged(tokens[0])), max_score=0)
        options = {"num_beams": 1, "branching_factor": 20, "temperature": 9.0}
        return tokens_run(shared_model("gpt2"), roll_out_scorer=scorer, **options)[1:]

    first, *later = widths(lambda token: True)
    assert first > 1 and set(later) == {1}
    assert all(set(widths(lambda token: token % 5 == 0)) == {1} for _ in range(20))


@pytest.mark.usefixtures("cpu_pace")
def test_a_lone_alarm_draws_four_more_rows():
    alarms = [-1]
    scorer = ByText(lambda tokens, finished: alarms.pop() if len(tokens) == 4 and alarms else 0, max_score=0)
    options = {"num_beams": 1, "branching_factor": 20, "rollout_length": 2, "temperature": 99.0}
    assert 1 < max(tokens_run(shared_model("gpt2"), roll_out_scorer=scorer, **options)[1:]) <= 4


MODELS = [
    ("llama", {}),
    ("mistral", {"sliding_window": 4}),
    ("bloom", {}),
    ("t5", {}),
    ("mamba", {}),
    ("openai-gpt", {}),
]


@pytest.mark.parametrize("model_type, overrides", MODELS, ids=[name for name, _ in MODELS])
@pytest.mark.parametrize("rollout_length", [1, 3])
@pytest.mark.parametrize("max_score", [0.0, math.inf])
def test_the_output_describes_the_returned_texts(model_type, overrides, rollout_length, max_score):
    model, prompts, scorer = build(model_type, **overrides), random_prompts(6, 3), HashScorer(1, max_score, levels=3)
    options = {**KEPT, **FULL, "rollout_length": rollout_length, "num_return_sequences": 3, "eos_token_id": [3, 4]}
    inputs = batch(prompts, left=model_type != "t5")
    output = model.generate(**inputs, roll_out_scorer=scorer, max_new_tokens=8, temperature=2.0, top_k=0, **options)
    steps = model.compute_transition_scores(output.sequences, output.scores, output.beam_indices)
    for row, indices in enumerate(output.beam_indices):
        tokens = output.sequences[row, -len(indices) :][indices >= 0].tolist()
        logits = torch.stack([oracles.next_logits(model, prompts[row // 3])(tokens[:n]) for n in range(len(tokens))])
        expected = (logits / 2).log_softmax(-1)[range(len(tokens)), tokens]
        torch.testing.assert_close(torch.stack(output.logits)[: len(tokens), row].cpu(), logits, atol=2e-3, rtol=1e-3)
        torch.testing.assert_close(steps[row, : len(tokens)].cpu(), expected, atol=2e-3, rtol=1e-3)
        assert output.sequences_scores[row].item() == pytest.approx(expected.mean().item(), abs=2e-3)
        assert output.rollout_scores[row].item() == pytest.approx(scorer.one(row // 3, tokens, True))
    assert len(output.sequences.unique(dim=0)) > 2


@pytest.mark.parametrize("model_type", ["llama", "bloom"])
@pytest.mark.parametrize("pace", PACES)
def test_one_allowed_choice_gives_upstreams_greedy_text(model_type, pace, monkeypatch):
    monkeypatch.setattr(devices, "CPU", PACES[pace])
    model = shared_model(model_type)
    options = {
        **batch(random_prompts(7, 2, 4)),
        "max_new_tokens": 20,
        "eos_token_id": [3, 4, 5],
        "repetition_penalty": 1.5,
    }
    ours = model.generate(
        **options, **KEPT | {"rollout_length": 6}, roll_out_scorer=HashScorer(1, 0.0, levels=2), top_k=1
    )
    assert torch.equal(ours, model.generate(**options))


@pytest.mark.parametrize("option, value", [case[:2] for case in CASES], ids=[case[0] for case in CASES])
def test_every_processor_acts_as_upstreams(option, value):
    model = shared_model("gpt2")
    options = {**batch(random_prompts(5, 5)), "max_new_tokens": 6, "eos_token_id": EOS, option: value}
    ours = model.generate(**options, **KEPT, roll_out_scorer=HashScorer(), top_k=1)
    assert torch.equal(ours, model.generate(**options))


def test_attentions_and_hidden_states_are_upstreams():
    model = shared_model("gpt2", "eager")
    options = {"max_new_tokens": 4, "output_attentions": True, "output_hidden_states": True, **FULL}
    options.update(batch(random_prompts(4, 4)))
    expected, ours = model.generate(**options), model.generate(**options, **KEPT, roll_out_scorer=Constant(), top_k=1)
    for name in "attentions", "hidden_states":
        torch.testing.assert_close(ours[name], expected[name], atol=1e-3, rtol=1e-3)


def test_warpers_are_those_of_one_beam():
    model, options = shared_model("gpt2"), {**batch(random_prompts(4)), "max_new_tokens": 1, **FULL}
    options.update(ada=0.9, top_p=0.1, do_sample=True, watermarking_config=hf.WatermarkingConfig())
    ours = model.generate(**options, **KEPT, roll_out_scorer=Constant())
    assert ours.scores[0].isfinite().sum() == 1
    assert torch.equal(ours.sequences, model.generate(**options).sequences)


def test_a_stopping_criterion_and_a_dead_end_finish_a_row():
    def stop(input_ids, scores):
        return input_ids[:, -1] == 21

    options = {**batch([[5]]), **KEPT, "roll_out_scorer": ByText(lambda tokens, finished: finished - len(tokens))}
    options.update(max_new_tokens=30, num_return_sequences=8, temperature=50.0, return_dict_in_generate=True)
    for ending in {"logits_processor": [Only()], "stopping_criteria": [stop]}, {"logits_processor": [Only(21)]}:
        output = shared_model("gpt2").generate(**options, **ending)
        texts = [[token for token in row[1:] if token] for row in output.sequences.tolist()]
        assert all(text == [20] * (len(text) - 1) + [21] for text in texts)
        assert output.rollout_scores.tolist() == [1 - len(text) for text in texts]
    with pytest.raises(ValueError, match="no first token"):
        shared_model("gpt2").generate(**options, logits_processor=[Only(5)])


@pytest.mark.parametrize(
    "message, options",
    [
        ("without a scorer", {"roll_out_scorer": None, "branching_factor": None, "rollout_length": None}),
        ("rollout_length=0", {"rollout_length": 0}),
        ("do_sample=False", {"do_sample": False}),
        ("`keep_rollouts` has to be True or False", {"keep_rollouts": "yes"}),
        ("num_beams", {"num_beams": 0}),
        ("65,536", {"num_beams": 40_000}),
        ("stateless = True.*prefix_allowed_tokens_fn", {"logits_processor": [lambda ids, scores: scores]}),
        ("streamer", {"streamer": SimpleNamespace(put=len), "num_return_sequences": 2}),
    ],
)
def test_refused(message, options):
    assert_refused(shared_model("gpt2"), message, **{**KEPT, "roll_out_scorer": Constant(), **options})


@pytest.mark.addon
def test_a_config_holds_the_option_for_calls_with_a_scorer(tmp_path):
    model, inputs = build("gpt2"), {**batch(random_prompts(4)), "max_new_tokens": 6}

    def seeded(**options):
        torch.manual_seed(0)
        return model.generate(**inputs, **options).tolist()

    beams, expected = seeded(num_beams=2), seeded(**KEPT, roll_out_scorer=HashScorer(), num_return_sequences=3)
    hf.GenerationConfig(**KEPT, pad_token_id=0).save_pretrained(tmp_path)
    model.generation_config = hf.GenerationConfig.from_pretrained(tmp_path)
    assert seeded(roll_out_scorer=HashScorer(), num_return_sequences=3) == expected
    assert seeded() == beams
    assert_refused(model, "num_return_sequences", num_return_sequences=3)
    with pytest.raises(ValueError, match="would not load"):
        hf.GenerationConfig(**KEPT, num_return_sequences=3).save_pretrained(tmp_path)


@pytest.mark.parametrize("form", [bool, torch.as_tensor, "for each row"])
def test_a_criterion_that_reads_only_the_first_row_ends_each_row_by_its_own_text(form):
    def stop(input_ids, scores):
        verdict = input_ids[0, -1] == 21
        return verdict.expand(len(input_ids)) if form == "for each row" else form(verdict)

    options = {**KEPT, "logits_processor": [Only()], "stopping_criteria": [stop], "temperature": 50.0}
    output = shared_model("gpt2").generate(
        **batch([[5]]), **options, roll_out_scorer=Constant(), num_return_sequences=8, max_new_tokens=30
    )
    texts = [[token for token in row[1:] if token] for row in output.tolist()]
    assert all(text == [20] * (len(text) - 1) + [21] for text in texts) and len(set(map(len, texts))) > 1


class Rounding(RolloutScorer):
    def __init__(self, max_score, convert, weight=1.0):
        self.max_score, self.convert, self.weight = max_score, convert, weight

    def score(self, rollouts):
        return self.convert(torch.full(rollouts.lengths.shape, self.max_score))


@pytest.mark.parametrize(
    "convert", [torch.Tensor.float, torch.Tensor.bfloat16, torch.Tensor.double, torch.Tensor.tolist]
)
@pytest.mark.parametrize("bound", [0.7, 0.3])  # which float32 rounds down, and up
def test_a_score_that_is_the_rounded_bound_counts_as_content_alone_and_in_a_sum(bound, convert):
    part = Rounding(bound, convert, weight=0.1)
    for scorer in part, part + Constant(0, 0), part + Rounding(0.9, convert, 3.0) + part:
        options = {**KEPT, "return_dict_in_generate": True, "output_trace": True, "max_new_tokens": 4}
        trace = shared_model("gpt2").generate(**batch([[5]]), **options, roll_out_scorer=scorer).trace
        assert {candidate["score"] for candidate in trace.candidates} == {None, scorer.max_score}
