"""Tiny random models, a token-level scorer, and the comparison of `generate` with the oracle."""

import math
import random
from functools import cache

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, GenerationConfig

from . import oracles
from .subject import RolloutScorer

DEVICE = torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else "cpu"
VOCAB, PAD = 48, 0
GPT2, DISTILGPT2 = "openai-community/gpt2", "distilbert/distilgpt2"
SMOL, FLAN = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"
SENTIMENT, TOXICITY = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "unitary/toxic-bert"

_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input",
    32: "hidden_size d_model n_embd word_embed_proj_dim",
    64: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size ffn_hidden_size "
    "shared_expert_intermediate_size dff",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers "
    "num_experts_per_tok num_key_value_heads",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads num_experts "
    "num_local_experts n_routed_experts rotary_dim",
    8: "head_dim d_kv",
    128: "max_position_embeddings n_positions",
}


_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
_GROUPS = {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
# The last two layers read the keys and values of the first two.
_SHARED_LAYERS = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "hidden_size_per_layer_input": 8,
}
_SPECIAL = {
    "deepseek_v3": {**_LATENT, **_GROUPS, "num_key_value_heads": 4},
    "gemma3n_text": {**_SHARED_LAYERS, "activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": _SHARED_LAYERS,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
}


def sizes_for(config):
    known = config.to_dict()
    sizes = {name: size for size, names in _SIZES.items() for name in names.split() if name in known}
    return sizes | _SPECIAL.get(config.model_type, {})


def build(model_type, attention=None, **overrides):
    """A random model with peaked logits, no EOS, and padding token 0."""
    return sharpened(unsharpened(model_type, attention, **overrides))


def unsharpened(model_type, attention=None, **overrides):
    sizes = sizes_for(AutoConfig.for_model(model_type))
    tokens = {"pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = AutoConfig.for_model(model_type, **{**sizes, **tokens, **overrides})
    auto = AutoModelForSeq2SeqLM if model_type in ("t5", "bart") else AutoModelForCausalLM
    torch.manual_seed(0)
    return auto.from_config(config, attn_implementation=attention)


def sharpened(model):
    for parameter in model.parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=0.25)
    model.generation_config = GenerationConfig(pad_token_id=PAD, decoder_start_token_id=1)
    if DEVICE == "cuda":  # where a static cache means CUDA graphs, which the default cannot join in float32
        model.set_experts_implementation("batched_mm")
    return model.eval().to(DEVICE)


shared_model = cache(build)


@cache
def real(name):
    """A pretrained model and its tokenizer, set up for padded batches."""
    auto = AutoModelForSeq2SeqLM if name == FLAN else AutoModelForCausalLM
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right" if name == FLAN else "left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return auto.from_pretrained(name, dtype=torch.float32).to(DEVICE), tokenizer


def random_prompts(*lengths, seed=0):
    generator = random.Random(seed)
    return [[generator.randrange(3, VOCAB) for _ in range(length)] for length in lengths]


def batch(prompts, left=True):
    width = max(map(len, prompts))

    def padded(rows):
        rows = [[PAD] * (width - len(row)) + row if left else row + [PAD] * (width - len(row)) for row in rows]
        return torch.tensor(rows, device=DEVICE)

    return {"input_ids": padded(prompts), "attention_mask": padded([[1] * len(prompt) for prompt in prompts])}


class HashScorer(RolloutScorer):
    """An arbitrary score in (-1, 0] that changes with every token, the prompt and `finished`."""

    def __init__(self, weight=3.0, max_score=math.inf, veto=0.0, levels=1000):
        self.weight, self.max_score, self.veto, self.levels = weight, max_score, veto, levels
        self.rows = 0

    def one(self, prompt_index, tokens, finished):
        generator = random.Random(hash((prompt_index, *tokens, finished)))
        return -math.inf if generator.random() < self.veto else -generator.randrange(self.levels) / self.levels

    def score(self, rollouts):
        columns = rollouts.prompt_index, rollouts.continuation_ids, rollouts.lengths, rollouts.finished
        scores = [self.one(i, ids[:length], end) for i, ids, length, end in zip(*(c.tolist() for c in columns))]
        self.rows += len(scores)
        return torch.tensor(scores, dtype=torch.float64)


class Constant(RolloutScorer):
    def __init__(self, value=0.0, max_score=math.inf):
        self.value, self.max_score = value, max_score

    def score(self, rollouts):
        return torch.full(rollouts.lengths.shape, self.value)


SEARCH = {"num_beams": 3, "num_return_sequences": 3, "branching_factor": 4, "rollout_length": 3, "max_new_tokens": 6}


def assert_matches_oracle(model, prompts, scorer=None, *, settings=SEARCH, inputs=None, oracle=None, **options):
    """`settings` go to both sides, `options` to `generate`, and `oracle(prompt number)` gives the oracle's extras."""
    scorer = scorer or HashScorer(max_score=0.0)
    inputs = inputs or batch(prompts, left=not model.config.is_encoder_decoder)
    output = model.generate(
        **inputs, roll_out_scorer=scorer, return_dict_in_generate=True, output_scores=True, **settings, **options
    )
    # Without `output_scores`, the search may take its real steps from the tree and not from whole logits.
    keeps_state = {"logits_processor", "encoder_outputs", "cache"}
    if not keeps_state & {*inputs, *options}:
        assert torch.equal(model.generate(**inputs, roll_out_scorer=scorer, **settings, **options), output.sequences)
    expected = []
    for index, prompt in enumerate(prompts):
        expected += oracles.search(
            oracles.next_logits(model, prompt),
            lambda tokens, finished, index=index: scorer.one(index, tokens, finished),
            weight=scorer.weight,
            **settings,
            **(oracle(index) if oracle else {}),
        )
    generated = output.sequences[:, output.sequences.shape[1] - output.beam_indices.shape[1] :]
    assert [row[rows >= 0].tolist() for row, rows in zip(generated, output.beam_indices)] == [
        r.tokens for r in expected
    ]
    assert output.rollout_scores.tolist() == pytest.approx([result.score for result in expected], abs=1e-5)
    normalised = [
        result.logp / max(len(result.tokens), 1) ** settings.get("length_penalty", 1.0) for result in expected
    ]
    assert output.sequences_scores.tolist() == pytest.approx(normalised, rel=1e-3, abs=1e-3)
    return output


class ForwardCounter:
    """Counts the forward passes of a model's modules inside a `with` block."""

    def __init__(self, model):
        self.model, self.count = model, 0

    def __enter__(self):
        self.hooks = [module.register_forward_pre_hook(self._add) for module in self.model.modules()]
        return self

    def __exit__(self, *error):
        for hook in self.hooks:
            hook.remove()

    def _add(self, *args):
        self.count += 1


def assert_refused(model, match, **options):
    """The call raises before any forward pass."""
    with ForwardCounter(model) as passes, pytest.raises((ValueError, TypeError), match=match):
        model.generate(**{**batch(random_prompts(3)), "max_new_tokens": 3, **options})
    assert passes.count == 0
