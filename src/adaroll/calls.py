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


def decode(model: Any, input_ids: torch.Tensor, kwargs: dict[str, Any]) -> Any:
    """Run the last token of `input_ids` through the model as `generate` does."""
    new_tokens = 1 if kwargs["use_cache"] else None
    inputs = model.prepare_inputs_for_generation(input_ids, next_sequence_length=new_tokens, **kwargs)
    return model(**inputs, return_dict=True)


def copy_with(processor: Any, **attributes: Any) -> Any:
    processor = copy.copy(processor)
    vars(processor).update(attributes)
    return processor
