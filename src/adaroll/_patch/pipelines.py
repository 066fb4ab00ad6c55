"""Wrappers of `Pipeline`. Each pipeline sorts its keywords in its own way, and some drop those that they do not know.

So ours go around that sorting, straight into the parameters of the step that calls `generate`.
"""

import copy
from typing import Any

from ..calls import takes
from ..search.settings import check_spelling
from .config import FIELDS
from .switch import Method

_OPTIONS = (*FIELDS, "roll_out_scorer")


def _pop_options(pipeline: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    if not pipeline._pipeline_calls_generate:
        return {}
    check_spelling(kwargs)
    return {name: kwargs.pop(name) for name in _OPTIONS if name in kwargs}


def _init(original: Method, self: Any, *args: Any, **kwargs: Any) -> None:
    options = _pop_options(self, kwargs)
    original(self, *args, **kwargs)
    self._forward_params.update(options)


def _call(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
    if options := _pop_options(self, kwargs):
        self = copy.copy(self)
        self._forward_params = self._forward_params | options
    return original(self, *args, **kwargs)


def _forward(original: Method, self: Any, model_inputs: Any, **params: Any) -> Any:
    options = _pop_options(self, params)
    is_nested = "generate_kwargs" in params or takes(self._forward, "generate_kwargs")
    generate_kwargs = options | ((params.get("generate_kwargs") or {}) if is_nested else params)
    if generate_kwargs.get("output_trace"):
        raise ValueError("A pipeline would drop the trace. Pass `output_trace` to `model.generate`.")
    has_scorer = generate_kwargs.get("roll_out_scorer") is not None
    if not options and not has_scorer:
        return original(self, model_inputs, **params)
    if not self.model.can_generate():
        raise ValueError(f"{sorted(options)} are options of `generate`, which {type(self.model).__name__} lacks.")
    if has_scorer:  # the pipeline's tokenizer may differ from the one stored with the model
        generate_kwargs.setdefault("tokenizer", self.tokenizer)
    return original(
        self, model_inputs, **(params | {"generate_kwargs": generate_kwargs} if is_nested else generate_kwargs)
    )


WRAPPERS: dict[str, Method] = {"__init__": _init, "__call__": _call, "forward": _forward}
