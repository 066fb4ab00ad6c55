"""The warper against a float64 full sort, and `ada` in `generate`."""

import copy
import doctest
import math
from functools import cache

import pytest
import torch
import transformers as hf

from .oracles import adaptive_set
from .subject import AdaptiveLogitsWarper
from .tiny import DEVICE, GPT2, assert_refused, batch, build, random_prompts, real

TEXT = (
    "The river rose for three days, and on the fourth the mayor of the town ordered everyone to leave. Nobody knew "
    "where to go. In the United States of America, def main(): return 1, 2, 3, 4, 5, 6. Once upon a time there was a"
)


@cache
def real_logits():
    model, tokenizer = real(GPT2)
    with torch.no_grad():
        return model(**tokenizer(TEXT, return_tensors="pt").to(DEVICE)).logits[0]


@pytest.fixture(params=["counted head", "fixed head"])
def _both_heads(request, monkeypatch):
    """A CPU takes the accelerators' path while it compiles."""
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: request.param == "fixed head")


def assert_keeps_the_oracles_set(logits, ada, keep=1):
    logits = logits.to(DEVICE)
    before, warper = logits.clone(), AdaptiveLogitsWarper(ada, min_tokens_to_keep=keep)
    kept = torch.stack([adaptive_set(row, ada, keep) for row in logits.cpu()]).to(DEVICE)
    expected = logits.masked_fill(~kept, -math.inf)
    assert torch.equal(warper(None, logits), expected)
    assert torch.equal(torch.cat([warper(None, row[None]) for row in logits]), expected)
    assert warper(None, logits).dtype == logits.dtype
    assert torch.equal(logits, before)
    return (expected > -math.inf).sum(1).tolist()


@pytest.mark.usefixtures("_both_heads")
class TestWarper:
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
    @pytest.mark.parametrize("ada", [1e-5, 5e-4, 2e-2])
    def test_real_logits(self, dtype, ada):
        assert_keeps_the_oracles_set(real_logits().to(dtype), ada)

    def test_log_probabilities(self):
        assert_keeps_the_oracles_set(real_logits().log_softmax(-1) - 7, 5e-4)

    @pytest.mark.parametrize("left", [1, 2, 5, 40])
    def test_mostly_masked_rows(self, left):
        logits = real_logits()[:12]
        assert_keeps_the_oracles_set(logits.masked_fill(logits < logits.topk(left).values[:, -1:], -math.inf), 5e-4, 3)

    @pytest.mark.parametrize("probabilities", [[0.5, 0.5], [0.4, 0.3, 0.2, 0.1]])
    def test_a_few_likely_tokens_are_all_kept(self, probabilities):
        logits = torch.full((1, 50257), -math.inf)
        logits[0, -len(probabilities) :] = torch.tensor(probabilities).log()
        assert assert_keeps_the_oracles_set(logits, 5e-4) == [len(probabilities)]

    def test_a_flat_row_keeps_the_top_token_and_its_ties(self):
        logits = torch.zeros(2, 9000)
        logits[0, [5, 8999]] = 0.01
        assert assert_keeps_the_oracles_set(logits, 5e-4) == [2, 9000]

    @pytest.mark.parametrize("seed", range(40))
    def test_random_shapes_and_ties(self, seed):
        torch.manual_seed(seed)
        logits = torch.randn(5, [1, 2, 3, 17, 300, 4099, 20000][seed % 7]) * [0.2, 2, 6][seed % 3]
        logits = logits.round() if seed % 2 else logits
        assert_keeps_the_oracles_set(logits, [1e-7, 1e-3, 0.03, 0.6][seed % 4], keep=[1, 1, 2, 5, 700][seed % 5])

    def test_rows_with_nothing_to_choose_from_pass_through(self):
        logits = real_logits()[:3].clone()
        logits[0], logits[1] = -math.inf, math.nan
        output = AdaptiveLogitsWarper(5e-4)(None, logits)
        assert output[0].isneginf().all() and output[1].isnan().all()
        assert torch.equal(output[2:], AdaptiveLogitsWarper(5e-4)(None, logits[2:]))

    def test_filter_value(self):
        logits = torch.tensor([[9.0, 0.0, 0.0, 8.5]])
        assert AdaptiveLogitsWarper(0.01, filter_value=-3.0)(None, logits).tolist() == [[9.0, -3.0, -3.0, 8.5]]


def test_an_accelerator_needs_no_values_on_the_host():
    assert AdaptiveLogitsWarper(5e-4)(None, torch.empty(4, 50257, device="meta")).shape == (4, 50257)


def test_the_warper_compiles_to_one_graph():
    warper = AdaptiveLogitsWarper(5e-4)
    compiled = torch.compile(warper.__call__, backend="eager", fullgraph=True)
    assert torch.equal(compiled(None, real_logits()), warper(None, real_logits()))


@pytest.fixture
def model():
    return build("gpt2", vocab_size=400)


def sampled(model, **options):
    """The tokens and processed scores of a seeded call."""
    torch.manual_seed(1)
    extras = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_scores": True}
    if "generation_config" in options:
        options["generation_config"].update(**extras)
        extras = {}
    output = model.generate(**batch(random_prompts(4, 2)), **options, **extras)
    return output.sequences.tolist(), torch.stack(output.scores).tolist()


def by_hand(model, *processors, **options):
    return sampled(model, do_sample=True, top_k=0, logits_processor=hf.LogitsProcessorList(processors), **options)


ADA = AdaptiveLogitsWarper(1e-4)


def test_order_among_the_warpers(model):
    options = {"temperature": 0.8, "top_k": 30, "top_p": 0.95, "renormalize_logits": True}
    warpers = (
        hf.TemperatureLogitsWarper(0.8),
        AdaptiveLogitsWarper(5e-3),
        hf.TopKLogitsWarper(30),
        hf.TopPLogitsWarper(0.95),
    )
    assert sampled(model, ada=5e-3, do_sample=True, **options) == by_hand(model, *warpers, renormalize_logits=True)


def test_the_callers_own_warpers_come_first(model):
    own = hf.TopKLogitsWarper(9)
    assert sampled(model, ada=1e-4, do_sample=True, top_k=0, logits_processor=[own]) == by_hand(model, own, ADA)


def test_beam_sampling_keeps_enough_tokens(model):
    expected = by_hand(model, AdaptiveLogitsWarper(0.9, min_tokens_to_keep=3), num_beams=2, eos_token_id=[1, 2])
    assert sampled(model, ada=0.9, do_sample=True, top_k=0, num_beams=2, eos_token_id=[1, 2]) == expected


@pytest.mark.parametrize("off", [None, 0, 0.0, 1, 1.0])
@pytest.mark.parametrize("do_sample", [False, True])
def test_off_values(model, off, do_sample):
    sampling = {"do_sample": True} if do_sample else {}
    assert sampled(model, ada=off, **sampling) == sampled(model, **sampling)


@pytest.mark.parametrize("bad", [-0.1, 1.5, math.nan])
def test_values_out_of_range(model, bad):
    assert_refused(model, "`ada`", do_sample=True, ada=bad)


def test_the_docstrings_example():
    example = doctest.DocTestParser().get_doctest(AdaptiveLogitsWarper.__doc__, {}, "the warper", None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@pytest.mark.addon
@pytest.mark.parametrize("bad", [-0.1, 1.5, math.nan, True, False, "5e-4", [0.1]])
def test_bad_values(model, bad):
    assert_refused(model, "`ada`", ada=bad)
    with pytest.raises(ValueError, match="`ada`"):
        hf.GenerationConfig(ada=bad)


@pytest.mark.addon
@pytest.mark.parametrize("bad", [0, 1.5, True])
def test_bad_min_tokens_to_keep(bad):
    with pytest.raises(ValueError, match="`min_tokens_to_keep`"):
        AdaptiveLogitsWarper(5e-4, min_tokens_to_keep=bad)


@pytest.mark.addon
class TestConveniences:
    def test_ada_samples_without_the_default_top_k(self, model):
        expected = by_hand(model, ADA)
        assert expected != by_hand(model, ADA, hf.TopKLogitsWarper(50))
        assert sampled(model, ada=1e-4) == expected
        assert sampled(model, generation_config=hf.GenerationConfig(ada=1e-4)) == expected
        model.generation_config.ada = 1e-4
        assert sampled(model) == expected

    def test_sampling_options_need_no_do_sample(self, model):
        expected = by_hand(model, hf.TemperatureLogitsWarper(0.7), ADA, num_return_sequences=2)
        assert sampled(model, ada=1e-4, temperature=0.7, num_return_sequences=2) == expected

    def test_a_chosen_top_k_applies(self, model):
        expected = by_hand(model, ADA, hf.TopKLogitsWarper(50))
        assert sampled(model, ada=1e-4, top_k=50) == expected
        assert sampled(model, generation_config=hf.GenerationConfig(ada=1e-4, top_k=50)) == expected
        model.generation_config.top_k = 7
        assert sampled(model, ada=1e-4) == by_hand(model, ADA, hf.TopKLogitsWarper(7))

    def test_a_checkpoints_defaults_are_no_choice(self, model):
        expected = by_hand(model, ADA)
        model.generation_config.top_k, model.generation_config.do_sample = 50, False
        stored = copy.deepcopy(model.generation_config)
        assert sampled(model, ada=1e-4) == expected
        assert model.generation_config == stored

    def test_do_sample_false_is_greedy_with_a_warning(self, model, monkeypatch):
        warnings = []
        monkeypatch.setattr(hf.generation.configuration_utils.logger, "warning_once", warnings.append)
        greedy = sampled(model)
        assert sampled(model, ada=1e-4) != greedy and not warnings
        assert sampled(model, ada=1e-4, do_sample=False) == greedy
        assert "['ada']" in warnings[-1]
        assert sampled(model, generation_config=hf.GenerationConfig(ada=1e-4, do_sample=False)) == greedy
        model.generation_config = hf.GenerationConfig(ada=1e-4, do_sample=False, pad_token_id=0)
        assert sampled(model) == greedy
