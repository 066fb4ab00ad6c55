"""Calls into `generate` and the models, and every difference between the supported releases of transformers.

The series and the Hub folder serve the newest release alone, and leave out each statement marked "add-on only".
"""

import copy
import inspect
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.generation import logits_process
from transformers.generation import utils as generation

SUPPORTED = "transformers>=4.57.6,<6"  # add-on only
OLD_INPUTS = {"cache_position"}  # add-on only


def cache_keyword() -> str:
    """The name under which models take their cache, and `generate` returns it."""
    return str(generation.ALL_CACHE_NAMES[0])


def is_filled(config: Any) -> bool:
    """Whether a pipeline or a trainer has filled in the library's defaults, so that those are nobody's choice."""
    if not hasattr(GenerationConfig, "_get_default_generation_params"):  # add-on only
        return True  # in 4.x every config holds them
    defaults = GenerationConfig._get_default_generation_params()
    return all(getattr(config, name, value) is not None for name, value in defaults.items() if value is not None)


def prefill(model: Any, input_ids: torch.Tensor, config: Any, kwargs: dict[str, Any]) -> Any:
    """Run the prompt through the model as `generate` does. Updates `kwargs`."""
    if not hasattr(model, "_prefill"):  # add-on only
        kwargs.update(model._get_initial_cache_position(input_ids.shape[1], input_ids.device, kwargs))
        if config.prefill_chunk_size is not None:
            kwargs.update(model._prefill_chunking(input_ids, config, **kwargs))
        return model(**model.prepare_inputs_for_generation(input_ids, **kwargs), return_dict=True)
    return model._prefill(input_ids, config, kwargs)


def decode(model: Any, input_ids: torch.Tensor, kwargs: dict[str, Any]) -> Any:
    """Run the last token of `input_ids` through the model as `generate` does."""
    new_tokens = {"next_sequence_length": 1} if kwargs["use_cache"] else {}
    if "cache_position" in kwargs:  # add-on only
        new_tokens = {}
    return model(**model.prepare_inputs_for_generation(input_ids, **kwargs | new_tokens), return_dict=True)


def takes(function: Any, parameter: str) -> bool:
    """Whether the function has a parameter of this name. `**parameter` is none."""
    found = inspect.signature(function).parameters.get(parameter)
    return found is not None and found.kind is not found.VAR_KEYWORD


def reads_cache(model: Any) -> bool:
    """Whether the model takes a cache at all. `generate` makes one for some that do not."""
    return any(takes(model.forward, name) for name in ("cache", "past_key_values", "cache_params"))


def rope_settings(config: Any) -> Any:
    """Something true that names the kind of rotary embedding, or `None` if the model has none."""
    if not getattr(config, "rope_parameters", None):  # add-on only
        return getattr(config, "rope_scaling", None) or getattr(config, "rope_theta", None)
    return getattr(config, "rope_parameters", None)


def obeys_custom_mask(model: Any) -> bool:
    """Whether attention applies a 4-D additive mask and no other."""
    if model.config._attn_implementation == "eager":  # add-on only
        return not any(name.endswith("attn.bias") for name, _ in model.named_buffers())  # older GPT-2's triangle
    return model.config._attn_implementation in ("eager", "sdpa")


def copy_with(processor: Any, **attributes: Any) -> Any:
    processor = copy.copy(processor)
    vars(processor).update(attributes)
    return processor


def for_repeated_rows(processor: Any, rows_per_prompt: int) -> Any:  # add-on only
    """In older releases these two processors give repeated rows the wrong prompt."""
    if type(processor) is logits_process.PrefixConstrainedLogitsProcessor:
        return copy_with(processor, _num_beams=rows_per_prompt)
    if type(processor) is logits_process.EncoderRepetitionPenaltyLogitsProcessor:
        return copy_with(
            processor, encoder_input_ids=processor.encoder_input_ids.repeat_interleave(rows_per_prompt, 0)
        )
    return processor
