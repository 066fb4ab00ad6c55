"""The one place that chooses a runner."""

from typing import Any

from transformers import cache_utils

from ..devices import free_bytes, pace_of
from ..tree import Tree
from .forked import ForkedRunner
from .positions import fixed_rotary_length
from .protocol import Runner
from .rows import Rows
from .shared import SharedRunner

# Models that place tokens by `position_ids` alone and apply a 4-D mask as given. Others can be silently wrong under
# such a mask, so this lists only those that the tests compare with a cache-free search.
MODEL_TYPES = frozenset(
    "cohere cohere2 deepseek_v3 exaone4 falcon gemma gemma2 gemma3_text gemma3n_text gemma4_text glm glm4 glm4_moe "
    "gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite granitemoe llama ministral ministral3 mistral mixtral olmo olmo2 "
    "olmo3 olmoe opt phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe seed_oss smollm3 stablelm starcoder2".split()
)
# Multimodal models that hand text to one of those unchanged.
WRAPPER_TYPES = frozenset({"gemma3", "gemma4", "mistral3"})

_PLAIN_INPUTS = set("attention_mask inputs_embeds logits_to_keep output_hidden_states position_ids use_cache".split())
_PLAIN_INPUTS |= {"output_router_logits"}
_MAX_SHARED_TEXTS = 64  # for one prompt. Each row attends to the slots of all, which for more costs more than it saves
_CPU_LOGITS_BYTES = 64 << 20  # for one pass. Processors make several copies


def choose_runner(
    prompts: Rows, tree: Tree, max_new_tokens: int, texts: int, lookahead: int, needs_internals: bool
) -> Runner:
    """For a search that keeps `texts` texts for each prompt, and looks `lookahead` tokens beyond them."""
    device = prompts.model.device
    logits_bytes = _CPU_LOGITS_BYTES if device.type == "cpu" else free_bytes(device, prompts.model) // 16
    max_rows = max(min(pace_of(device).max_rows, logits_bytes // prompts.logits[0].nbytes), 1)
    if texts <= _MAX_SHARED_TEXTS and not needs_internals and can_share(prompts, max_new_tokens):
        return SharedRunner(prompts, tree, max_rows, max_new_tokens, 2 * texts * (lookahead + 1))
    return ForkedRunner(prompts, tree, max_rows)


def takes_tree_mask(model: Any) -> bool:
    """Whether the model gives the same results under a `TreeMask`."""
    config = model.config.get_text_config()
    return (
        type(model).__module__.startswith("transformers.")
        and model.config.model_type in MODEL_TYPES | WRAPPER_TYPES
        and config.model_type in MODEL_TYPES
        and not getattr(config, "alibi", False)
        and model.config._attn_implementation in ("eager", "sdpa")
    )


def can_share(prompts: Rows, max_new_tokens: int) -> bool:
    """Whether a `SharedRunner` is exact for this model and call."""
    model, cache = prompts.model, prompts.cache
    config = model.config.get_text_config()
    return (
        takes_tree_mask(model)
        and type(cache) is cache_utils.DynamicCache
        and not cache.offloading
        and all(map(_is_plain_layer, cache.layers))
        and all(value is cache or _is_plain(name, value, model) for name, value in prompts.kwargs.items())
        and cache.get_seq_length() + max_new_tokens - 1 <= fixed_rotary_length(config)
    )


def _is_plain_layer(layer: Any) -> bool:
    """Whether a layer of the cache holds keys and values and nothing else, or stands for one that shares another's."""
    return type(layer) in (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer, cache_utils.DummyLayer)


def _is_plain(name: str, value: Any, model: Any) -> bool:
    """Whether the shared runner accounts for this input of the model, or can leave it out."""
    if name in ("token_type_ids", "mm_token_type_ids") and value is not None:
        return model.config.model_type in WRAPPER_TYPES and not value.any()  # there, type 0 is text
    return name in _PLAIN_INPUTS or value is None or (name == "mm_encoder_outputs" and not value)
