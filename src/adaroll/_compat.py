"""Every difference between the supported releases of transformers, found by feature detection."""

import inspect
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.generation import utils as generation

SUPPORTED = "transformers>=4.57.6,<6"


def cache_keyword() -> str:
    """The name under which models take their cache, and `generate` returns it."""
    return str(generation.ALL_CACHE_NAMES[0])


def is_filled(config: Any) -> bool:
    """Whether `config` holds the library's defaults, so that a default in it need not be anybody's choice.

    In 4.x every config does. In 5.x fields are `None` until a pipeline or a trainer fills them in.
    """
    defaults: dict[str, Any] = getattr(GenerationConfig, "_get_default_generation_params", dict)()
    return all(getattr(config, name, value) is not None for name, value in defaults.items() if value is not None)


def prefill(model: Any, input_ids: torch.Tensor, config: Any, kwargs: dict[str, Any]) -> Any:
    """Run the prompt through the model as `generate` does. Updates `kwargs`."""
    if hasattr(model, "_prefill"):
        return model._prefill(input_ids, config, kwargs)
    kwargs.update(model._get_initial_cache_position(input_ids.shape[1], input_ids.device, kwargs))
    if config.prefill_chunk_size is not None:
        kwargs.update(model._prefill_chunking(input_ids, config, **kwargs))
    return model(**model.prepare_inputs_for_generation(input_ids, **kwargs), return_dict=True)


def decode(model: Any, input_ids: torch.Tensor, kwargs: dict[str, Any]) -> Any:
    """Run the last token of `input_ids` through the model as `generate` does."""
    if "cache_position" not in kwargs and kwargs["use_cache"]:
        kwargs = {**kwargs, "next_sequence_length": 1}
    return model(**model.prepare_inputs_for_generation(input_ids, **kwargs), return_dict=True)


def takes(function: Any, parameter: str) -> bool:
    """Whether the function has a parameter of this name. `**parameter` is none."""
    found = inspect.signature(function).parameters.get(parameter)
    return found is not None and found.kind is not found.VAR_KEYWORD


def reads_cache(model: Any) -> bool:
    """Whether the model takes a cache at all. `generate` makes one for some that do not."""
    return any(takes(model.forward, name) for name in ("cache", "past_key_values", "cache_params"))


def rope_settings(config: Any) -> Any:
    """Something true that names the kind of rotary embedding, or `None` if the model has none."""
    return next(filter(None, (getattr(config, f"rope_{n}", None) for n in ("parameters", "scaling", "theta"))), None)


def obeys_custom_mask(model: Any) -> bool:
    """Whether attention applies a 4-D additive mask and no other. Older GPT-2's eager attention adds a triangle."""
    if model.config._attn_implementation == "eager":
        return not any(name.endswith("attn.bias") for name, _ in model.named_buffers())
    return bool(model.config._attn_implementation == "sdpa")
