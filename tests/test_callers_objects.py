"""What a caller lends to `generate` or gets back, a cache or a streamer, is left as upstream leaves it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf

from .test_constraints import Only
from .test_trace import Streamer, strategies
from .tiny import DISTILGPT2, Constant, HashScorer, assert_refused, batch, build, random_prompts, real

SIZES = {"num_beams": 2, "branching_factor": 3, "rollout_length": 2, "max_new_tokens": 6}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "bloom": {},
    "mamba": {},
    "jamba": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


def two_prompts(model_type):
    """With padding, but for Mamba: there, upstream's next turn is wrong under a mask, with its own cache too."""
    return batch(random_prompts(5, 5 if model_type == "mamba" else 3))


def assert_holds_all_but_the_last_token(cache, model, sequences, prompt_mask):
    """A next turn of upstream's that gets only the last token sees the logits of one that reads everything."""
    mask = torch.nn.functional.pad(prompt_mask, (0, sequences.shape[1] - prompt_mask.shape[1]), value=1)
    options = {"attention_mask": mask, "max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    assert cache.get_seq_length() == sequences.shape[1] - 1
    ours, expected = model.generate(sequences[:, -1:], cache=cache, **options), model.generate(sequences, **options)
    torch.testing.assert_close(ours.logits, expected.logits, atol=1e-3, rtol=1e-3)


@strategies
@pytest.mark.parametrize("model_type", MODELS)
@pytest.mark.parametrize("count", [1, 2])
def test_the_returned_cache_serves_a_turn_that_passes_only_what_it_lacks(model_type, count, keep_rollouts):
    model, inputs = build(model_type, **MODELS[model_type]), two_prompts(model_type)
    options = {**SIZES, "keep_rollouts": keep_rollouts, "num_return_sequences": count, "return_dict_in_generate": True}
    output = model.generate(**inputs, roll_out_scorer=HashScorer(), **options)
    mask = inputs["attention_mask"].repeat_interleave(count, 0)
    assert_holds_all_but_the_last_token(output.cache, model, output.sequences, mask)


@pytest.mark.parametrize("model_type", ["llama", "mamba"])
@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("method", ["rollouts", pytest.param("contrastive", marks=pytest.mark.addon)])
def test_a_passed_cache_is_brought_up_to_date_in_place(model_type, kind, method):
    model, inputs = build(model_type), two_prompts(model_type)
    cache = hf.DynamicCache(config=model.config) if kind == "dynamic" else hf.StaticCache(model.config, 20)
    options = {**SIZES, "roll_out_scorer": HashScorer()}
    if method == "contrastive":
        options = {"penalty_alpha": 0.5, "top_k": 3, "max_new_tokens": 6}
    sequences = model.generate(**inputs, cache=cache, **options)
    assert_holds_all_but_the_last_token(cache, model, sequences, inputs["attention_mask"])


@pytest.mark.parametrize("model_type", ["llama", "mamba"])
def test_a_steered_turn_that_passes_only_what_the_cache_lacks(model_type):
    model, options = build(model_type), {**SIZES, "roll_out_scorer": HashScorer(), "return_dict_in_generate": True}
    first = model.generate(**batch(random_prompts(5)), **options)
    mask = torch.ones_like(first.sequences)
    second = model.generate(first.sequences[:, -1:], attention_mask=mask, cache=first.cache, **options)
    whole = model.generate(first.sequences, **options).sequences
    assert torch.equal(second.sequences[:, 1:], whole[:, 11:])
    assert_holds_all_but_the_last_token(second.cache, model, whole, mask)


def test_an_encoder_decoders_cache():
    model, inputs = build("t5"), batch(random_prompts(5, 3), left=False)
    output = model.generate(**inputs, **SIZES, roll_out_scorer=HashScorer(), return_dict_in_generate=True)
    ours = model(**inputs, decoder_input_ids=output.sequences[:, -1:], cache=output.cache).logits[:, -1]
    expected = model(**inputs, decoder_input_ids=output.sequences).logits[:, -1]
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-3)


def test_a_cache_with_a_row_for_each_beam_keeps_its_rows():
    model, inputs, cache = build("llama"), batch(random_prompts(5, 5)), hf.DynamicCache()
    model(inputs["input_ids"][:, :3].repeat_interleave(2, 0), cache=cache)
    output = model.generate(**inputs, **SIZES, roll_out_scorer=HashScorer(), cache=cache, return_dict_in_generate=True)
    assert_holds_all_but_the_last_token(output.cache, model, output.sequences, inputs["attention_mask"])
    repeated = (each.repeat_interleave(2, 0) for each in (output.sequences, inputs["attention_mask"]))
    assert_holds_all_but_the_last_token(cache, model, *repeated)


class Failing(HashScorer):
    def score(self, rollouts):
        if rollouts.lengths.max() > 3:
            raise KeyboardInterrupt
        return super().score(rollouts)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "jamba"])
@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("known", [0, 4])
def test_the_same_call_again_after_the_scorer_raised(model_type, kind, known):
    model, inputs = build(model_type, **MODELS[model_type]), batch(random_prompts(5, 5))
    cache = hf.DynamicCache(config=model.config) if kind == "dynamic" else hf.StaticCache(model.config, 20)
    if known:
        with torch.no_grad():
            model(inputs["input_ids"][:, :known], cache=cache, use_cache=True)
    with pytest.raises(KeyboardInterrupt):
        model.generate(**inputs, **SIZES, roll_out_scorer=Failing(), cache=cache)
    assert cache.get_seq_length() == known
    options = {**inputs, **SIZES, "roll_out_scorer": HashScorer()}
    assert torch.equal(model.generate(**options, cache=cache), model.generate(**options))
    assert_refused(model, "a cache that holds 10 tokens, for a prompt of 5", **options, cache=cache)


class Unfit(Constant):
    def check(self, generator, num_prompts):
        raise KeyboardInterrupt


@strategies
@pytest.mark.parametrize("scorer", [Failing(), Unfit()], ids=["in the search", "in its check"])
def test_a_streamer_is_ended_when_the_scorer_raises(scorer, keep_rollouts):
    model, tokenizer = real(DISTILGPT2)
    streamer = hf.TextIteratorStreamer(tokenizer, timeout=60)
    options = {**batch([[464]]), **SIZES, "keep_rollouts": keep_rollouts, "roll_out_scorer": scorer}
    with ThreadPoolExecutor() as pool:
        call = pool.submit(model.generate, **options, streamer=streamer)
        list(streamer)  # raises at the timeout
        assert isinstance(call.exception(), KeyboardInterrupt)


@strategies
@pytest.mark.parametrize("num_beams", [1, 3])
@pytest.mark.parametrize("seed", range(12))
def test_what_is_streamed_is_what_is_returned_however_the_text_ends(seed, num_beams, keep_rollouts):
    ending = [
        {"logits_processor": [Only(20, 21)]},
        {"logits_processor": [Only(21)]},
        {"eos_token_id": list(range(3, 15))},
        {"stopping_criteria": [lambda ids, scores: ids[:, -1] % 3 == 0]},
    ][seed % 4]
    options = {**SIZES, "num_beams": num_beams, "keep_rollouts": keep_rollouts, "streamer": Streamer(), **ending}
    output = build("gpt2").generate(**batch([[3 + seed]]), roll_out_scorer=HashScorer(veto=0.2), **options)
    assert options["streamer"] == [*output[0].tolist(), "end"]
