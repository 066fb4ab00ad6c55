"""Calls into `generate` and the models."""

import copy
import inspect
from typing import Any

import torch

# From Python 3.14 a signature evaluates its annotations, which may name something that only a type checker imports.
try:
    from annotationlib import Format

    _UNEVALUATED: dict[str, Any] = {"annotation_format": Format.FORWARDREF}
except ImportError:
    _UNEVALUATED = {}


def takes(function: Any, parameter: str) -> bool:
    """Whether the function has a parameter of this name. `**parameter` is none."""
    found = inspect.signature(function, **_UNEVALUATED).parameters.get(parameter)
    return found is not None and found.kind is not found.VAR_KEYWORD


def decode(model: Any, input_ids: torch.Tensor, kwargs: dict[str, Any], new_tokens: int, forward: Any = None) -> Any:
    """Run the last `new_tokens` of `input_ids` through the model as `generate` does."""
    length = new_tokens if kwargs["use_cache"] else None
    inputs = model.prepare_inputs_for_generation(input_ids, next_sequence_length=length, **kwargs)
    return (forward or model)(**inputs, return_dict=True)


def without_router_loss(model: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keyword that stops a mixture of experts from computing its training loss, which fails on a cache's mask."""
    name = "output_router_logits"
    return {name: False} if name in kwargs or getattr(model.config.get_text_config(), name, False) else {}


def copy_with(processor: Any, **attributes: Any) -> Any:
    processor = copy.copy(processor)
    vars(processor).update(attributes)
    return processor


def input_device(model: Any) -> torch.device:
    """Where the model takes its inputs. If its first layers are offloaded, it moves them from the CPU itself."""
    return torch.device("cpu") if model.device.type == "meta" else model.device


def is_built_in(model: Any) -> bool:
    """Whether the model's class is transformers' own, and neither remote code nor a user's."""
    return type(model).__module__.startswith("transformers.")
