"""Wrappers of `Pipeline`. Each pipeline sorts its keywords in its own way, and some drop those that they do not know.

So ours go around that sorting, straight into the parameters of the step that calls `generate`.
"""

import copy
from collections.abc import Sized
from typing import Any

from ..calls import takes
from ..scorers.chat import CONTEXT, Chat
from ..scorers.generator import Batch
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


class _Input:
    """The whole input of one call of a pipeline, which reaches `generate` batch by batch."""

    def __init__(self, total: int | None, preprocess_params: dict[str, Any]):
        self.total, self.preprocess_params = total, preprocess_params
        self.offset = 0

    def next_batch(self, model_inputs: Any) -> Batch:
        prompts = model_inputs.get("prompt_text", model_inputs.get("text"))
        chats = [self._chat(prompt) for prompt in (prompts if isinstance(prompts, list) else [prompts])]
        size = len(model_inputs.get("input_ids", chats))
        offset = self.offset % self.total if self.total else self.offset  # the results of a dataset can be read twice
        self.offset += size
        return Batch(offset, self.total, chats if len(chats) == size else ())

    def _chat(self, prompt: Any) -> Chat | None:
        continues = self.preprocess_params.get("continue_final_message")
        if not hasattr(prompt, "messages") or isinstance(continues, str):  # which continues a thought, not an answer
            return None
        context = {name: self.preprocess_params[name] for name in CONTEXT if name in self.preprocess_params}
        return Chat.of(prompt.messages, continues is not False, context)


def _scorer_in(params: dict[str, Any]) -> Any:
    return (params.get("generate_kwargs") or {}).get("roll_out_scorer", params.get("roll_out_scorer"))


def _run_single(
    original: Method, self: Any, inputs: Any, preprocess_params: Any, forward_params: Any, postprocess_params: Any
) -> Any:
    if _scorer_in(forward_params) is not None:
        total = len(inputs) if isinstance(inputs, tuple) else 1
        forward_params = forward_params | {"_input": _Input(total, preprocess_params)}
    return original(self, inputs, preprocess_params, forward_params, postprocess_params)


def _get_iterator(
    original: Method,
    self: Any,
    inputs: Any,
    num_workers: int,
    batch_size: int,
    preprocess_params: Any,
    forward_params: Any,
    postprocess_params: Any,
) -> Any:
    if _scorer_in(forward_params) is not None:
        total = len(inputs) if isinstance(inputs, Sized) else None
        forward_params = forward_params | {"_input": _Input(total, preprocess_params)}
    return original(self, inputs, num_workers, batch_size, preprocess_params, forward_params, postprocess_params)


def _forward(original: Method, self: Any, model_inputs: Any, **params: Any) -> Any:
    whole_input = params.pop("_input", None)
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
        if whole_input is not None:
            generate_kwargs["pipeline_batch"] = whole_input.next_batch(model_inputs)
    return original(
        self, model_inputs, **(params | {"generate_kwargs": generate_kwargs} if is_nested else generate_kwargs)
    )


WRAPPERS: dict[str, Method] = {
    "__init__": _init,
    "__call__": _call,
    "run_single": _run_single,
    "get_iterator": _get_iterator,
    "forward": _forward,
}
