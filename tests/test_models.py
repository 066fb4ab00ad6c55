"""Kinds of model and cache, each against the cache-free oracle on a padded batch."""

import copy

import peft
import pytest
import torch
import transformers as hf

from .subject import AdaptiveLogitsWarper, choose
from .sweep import shrunk
from .tiny import (
    DEVICE,
    FLAN,
    SEARCH,
    SMOL,
    VOCAB,
    ForwardCounter,
    HashScorer,
    assert_matches_oracle,
    assert_refused,
    batch,
    build,
    random_prompts,
    real,
    sharpened,
)

PROMPTS = random_prompts(9, 3, 6)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("model_type", sorted(choose.MODEL_TYPES))
def test_every_model_that_shares_one_cache(model_type, attention, shared_passes):
    if attention == "sdpa" and model_type in ("gemma2", "gpt_oss", "gptj"):
        pytest.skip("this model needs eager attention")
    model = build(model_type, attention)
    assert_matches_oracle(model, PROMPTS[:2])
    assert shared_passes


def has(model_type, setting):
    return setting in hf.AutoConfig.for_model(model_type).to_dict()


@pytest.mark.parametrize("window", [4, 12])  # outgrown by the prompt, and while generating
@pytest.mark.parametrize("model_type", sorted(each for each in choose.MODEL_TYPES if has(each, "sliding_window")))
def test_a_sliding_window_is_written_into_the_mask(model_type, window, shared_passes):
    options = {"sliding_window": window}
    if has(model_type, "use_sliding_window"):
        options["use_sliding_window"] = True
    if has(model_type, "layer_types") and model_type not in ("gemma3n_text", "gemma4_text"):
        options["layer_types"] = ["sliding_attention", "full_attention"]
    assert_matches_oracle(build(model_type, "eager", **options), PROMPTS)
    assert shared_passes


def with_rope(kind, **settings):
    return build("llama", max_position_embeddings=16, rope_parameters={"rope_type": kind, "factor": 4.0, **settings})


def test_dynamic_rope_is_exact_up_to_its_limit_and_refused_beyond(shared_passes):
    model = with_rope("dynamic")
    model(batch(random_prompts(40))["input_ids"])  # leaves grown frequencies in the module
    assert_matches_oracle(model, PROMPTS, settings=SEARCH | {"max_new_tokens": 8})
    assert shared_passes
    assert_refused(model, "dynamic RoPE beyond 16", roll_out_scorer=HashScorer(), max_new_tokens=15)


@pytest.mark.parametrize("length, shares", [(3, True), (12, False)])
def test_longrope_on_either_side_of_its_switch(length, shares, shared_passes):
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "original_max_position_embeddings": 10}
    model = with_rope("longrope", **factors)
    model.config.original_max_position_embeddings = 10
    assert_matches_oracle(model, random_prompts(length))
    assert bool(shared_passes) == shares


FORKED = {
    "alibi in a model that shares without it": ("falcon", {"alibi": True}),
    "positions by cache length": ("llama4_text", {"attention_chunk_size": 64, "intermediate_size_mlp": 64}),
    "alibi": ("bloom", {}),
    "alibi by cache position": ("mpt", {}),
    "state space": ("mamba", {}),
    "convolution hybrid": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "state space hybrid": ("jamba", {}),
    "no cache": ("openai-gpt", {}),
    "t5": ("t5", {}),
    "bart": ("bart", {}),
}


@pytest.mark.parametrize("model_type, overrides", FORKED.values(), ids=FORKED)
def test_models_that_fork_their_cache(model_type, overrides, shared_passes):
    assert_matches_oracle(build(model_type, **overrides), PROMPTS)
    assert not shared_passes


@pytest.mark.parametrize("window", [4, 12])
def test_a_sliding_window_in_forked_caches(window, monkeypatch):
    monkeypatch.setattr(choose, "can_share", lambda *_: False)
    layer_types = ["sliding_attention", "full_attention"]
    assert_matches_oracle(build("gemma3_text", sliding_window=window, layer_types=layer_types), PROMPTS)


@pytest.mark.parametrize("model_type", ["bloom", "rwkv"])
def test_a_one_token_rollout_serves_as_the_next_step(model_type):
    settings = {**SEARCH, "rollout_length": 1}
    assert_matches_oracle(build(model_type, attention_hidden_size=32), PROMPTS, HashScorer(), settings=settings)


def test_a_model_with_state_in_its_modules_is_refused():
    assert_refused(build("recurrent_gemma", lru_width=32), "outside the cache", roll_out_scorer=HashScorer())


@pytest.mark.parametrize("model_type", ["llama", "t5"])
@pytest.mark.parametrize("options", [{"use_cache": False}, {"cache_implementation": "static"}], ids=str)
def test_cache_options(model_type, options):
    assert_matches_oracle(build(model_type), PROMPTS, **options)


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"use_cache": False}], ids=str)
@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe"])
def test_a_mixture_of_experts_whose_config_asks_for_router_logits(model_type, options):
    assert_matches_oracle(build(model_type, output_router_logits=True), PROMPTS, **options)
    assert_matches_oracle(build(model_type), PROMPTS, output_router_logits=True, **options)


def test_a_static_cache_of_compressed_layers_is_refused():
    model = build("deepseek_v32", **shrunk(hf.AutoConfig.for_model("deepseek_v32")) | {"num_key_value_heads": 4})
    assert_refused(model, "compressed layers", roll_out_scorer=HashScorer(), cache_implementation="static")


def test_chunked_prefill():
    assert_matches_oracle(build("llama"), random_prompts(9, 9), prefill_chunk_size=4)


@pytest.mark.parametrize("model_type", ["llama", "bloom", "t5"])
def test_inputs_embeds(model_type):
    class Checking(HashScorer):
        def score(self, rollouts):
            assert rollouts.prompt_ids is None and rollouts.prompt_mask is None
            return super().score(rollouts)

    model, inputs = build(model_type), batch(PROMPTS, left=model_type != "t5")
    inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids"))
    assert_matches_oracle(model, PROMPTS, Checking(), inputs=inputs)


def test_encoder_outputs_passed_in():
    model, inputs = build("t5"), batch(PROMPTS, left=False)
    inputs = {"encoder_outputs": model.get_encoder()(**inputs), "attention_mask": inputs["attention_mask"]}
    assert_matches_oracle(model, PROMPTS, inputs=inputs)


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("repeats", [1, 3])
def test_a_cache_from_an_earlier_turn(window, repeats):
    model, prompts = build("mistral", sliding_window=window), random_prompts(9, 9)
    cache = hf.DynamicCache(config=model.config)
    model(batch(prompts)["input_ids"][:, :5].repeat_interleave(repeats, 0), cache=cache)
    assert_matches_oracle(model, prompts, cache=cache)
    assert cache.get_seq_length() == 9 + SEARCH["max_new_tokens"] - 1


@pytest.mark.parametrize("model_type", ["llama", "bloom"])
def test_the_returned_cache_serves_the_next_turn(model_type):
    model, settings = build(model_type), {**SEARCH, "num_return_sequences": 1}
    first = assert_matches_oracle(model, random_prompts(5), settings=settings)
    assert_matches_oracle(model, [first.sequences[0].tolist() + [7, 8]], cache=first.cache)


@pytest.mark.parametrize("model_type", ["llama", "bloom"])
def test_bfloat16_scores_are_the_models_own(model_type):
    """Rounding can reorder near ties, so this checks the results' scores and not the oracle's sequences."""
    model, scorer = build(model_type).bfloat16(), HashScorer(max_score=0.0)
    options = {"return_dict_in_generate": True, "output_scores": True}
    output = model.generate(**batch(PROMPTS), roll_out_scorer=scorer, **SEARCH, **options)
    for row, tokens in enumerate(output.sequences[:, 9:]):
        ids = torch.tensor([PROMPTS[row // 3] + tokens.tolist()], device=DEVICE)
        logp = model(ids).logits[0, -7:-1].float().log_softmax(-1).gather(1, tokens[:, None]).mean()
        assert output.sequences_scores[row].item() == pytest.approx(logp.item(), abs=0.05)
        assert output.rollout_scores[row].item() == pytest.approx(scorer.one(row // 3, tokens.tolist(), True))


@pytest.mark.parametrize("model_type", ["llama", "bloom"])
def test_device_map_with_offloading(model_type, tmp_path):
    model = build(model_type, tie_word_embeddings=False)
    model.save_pretrained(tmp_path)
    blocks = [name for name, _ in model.named_modules() if name.endswith((".0", ".1")) and name.count(".") == 2]
    parts = [
        f"{model.base_model_prefix}.{name}"
        for name, part in model.base_model.named_children()
        if not isinstance(part, torch.nn.ModuleList)
    ]
    device_map = dict.fromkeys([*parts, "lm_head"], DEVICE) | dict.fromkeys(blocks, "disk")
    offloaded = type(model).from_pretrained(tmp_path, device_map=device_map, offload_folder=tmp_path / "offload")
    assert any(parameter.is_meta for parameter in offloaded.parameters())
    assert_matches_oracle(offloaded, PROMPTS[:2])


def test_compiled_forward():
    model = build("llama")
    compiled = copy.deepcopy(model)
    graphs = []
    torch.compiler.reset()
    compiled.forward = torch.compile(
        compiled.forward, backend=lambda graph, _: graphs.append(1) or graph, dynamic=True
    )
    options = {**batch(PROMPTS), **SEARCH, "roll_out_scorer": HashScorer(max_score=0.0)}
    assert torch.equal(compiled.generate(**options), model.generate(**options))
    count = len(graphs)
    compiled.generate(**options)
    assert 0 < count == len(graphs) < torch._dynamo.config.recompile_limit
    assert torch.equal(torch.compile(model, backend="eager").generate(**options), model.generate(**options))


def with_adapter(kind, **options):
    return peft.get_peft_model(build("llama"), getattr(peft, kind)(task_type="CAUSAL_LM", **options)).eval()


def test_lora():
    model = with_adapter("LoraConfig", init_lora_weights=False)
    assert_matches_oracle(model, PROMPTS)
    assert_refused(model, "adapter_names", roll_out_scorer=HashScorer(), adapter_names=["default"])


@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_prompt_learning_takes_ada_and_refuses_rollouts(kind):
    model = with_adapter(kind, num_virtual_tokens=3)
    assert_refused(model, "prompt tuning or prefix tuning", roll_out_scorer=HashScorer())
    assert_ada_applies(model, **batch(PROMPTS))


def assert_ada_applies(model, **inputs):
    options = {"max_new_tokens": 6, "do_sample": True, "top_k": 0, **inputs}
    torch.manual_seed(1)
    actual = model.generate(**options, ada=0.03)
    torch.manual_seed(1)
    assert torch.equal(actual, model.generate(**options, logits_processor=[AdaptiveLogitsWarper(0.03)]))
    torch.manual_seed(1)
    assert not torch.equal(actual, model.generate(**options))


@pytest.mark.addon
def test_whisper_takes_ada_and_refuses_rollouts():
    sizes = {
        "d_model": 16,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_attention_heads": 2,
        "decoder_attention_heads": 2,
    }
    tokens = {
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "decoder_start_token_id": 1,
        "begin_suppress_tokens": None,
    }
    config = hf.WhisperConfig(vocab_size=VOCAB, num_mel_bins=4, max_source_positions=5, **sizes, **tokens)
    model = sharpened(hf.WhisperForConditionalGeneration(config))
    model.generation_config.eos_token_id = 2
    features = torch.randn(4, 4, 10, device=DEVICE)
    with ForwardCounter(model) as passes, pytest.raises(ValueError, match="Whisper"):
        model.generate(features, roll_out_scorer=HashScorer())
    assert passes.count == 0
    torch.manual_seed(1)
    actual = model.generate(features, ada=0.01, max_new_tokens=6)
    torch.manual_seed(1)
    by_hand = {
        "temperature": 1.0,
        "top_k": 0,
        "logits_processor": hf.LogitsProcessorList([AdaptiveLogitsWarper(0.01)]),
    }
    assert torch.equal(actual, model.generate(features, max_new_tokens=6, **by_hand))
    assert not torch.equal(actual, model.generate(features, max_new_tokens=6))


@pytest.mark.parametrize("name", [SMOL, FLAN])
def test_real_models(name):
    model, tokenizer = real(name)
    texts = ["Translate to German: the house is small.", "A cat"]
    eos = model.generation_config.eos_token_id
    settings = {"num_beams": 2, "branching_factor": 2, "rollout_length": 2, "max_new_tokens": 4, "eos_token_id": [eos]}
    inputs = dict(tokenizer(texts, return_tensors="pt", padding=True).to(DEVICE))
    assert_matches_oracle(model, tokenizer(texts).input_ids, settings=settings, inputs=inputs)
