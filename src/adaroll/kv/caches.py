"""Copies of transformers' caches, of any kind."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


def is_callers(cache: Any) -> bool:
    """Whether the cache was passed to `generate`, and so outlives the call."""
    return bool(getattr(cache, "_is_user_defined", False))


def is_recurrent(cache: Any) -> bool:
    return any(hasattr(layer, "recurrent_states") for layer in decoder_layers(cache))


@contextmanager
def restored_on_error(cache: Any) -> Iterator[None]:
    """If the block raises, a caller's cache is left as it was passed, so that the call can be made again."""
    before = mapped(cache, torch.clone) if is_callers(cache) else None
    try:
        yield
    except BaseException:
        if before is not None:
            vars(cache).update(vars(before))
        raise


def fork_cache(cache: Any, index: torch.Tensor) -> Any:
    """A copy of the cache's rows at `index` that shares no tensor with it, so either may be updated in place."""
    shared = {id(tensor) for tensor in tensors_of(cache)}
    forked = mapped(cache, lambda tensor: tensor)
    forked.reorder_cache(index)
    return mapped(forked, lambda tensor: tensor.clone() if id(tensor) in shared else tensor)


def decoder_cache(cache: Any) -> Any:
    """Without an encoder-decoder's cross-attention."""
    return getattr(cache, "self_attention_cache", cache)


def decoder_layers(cache: Any) -> list[Any]:
    return getattr(decoder_cache(cache), "layers", [])


def copy_rows(cache: Any, sources: torch.Tensor, targets: torch.Tensor, tokens: slice) -> None:
    """In place. A layer that holds each token at its position copies only `tokens`, and any other its whole state."""
    for layer in decoder_layers(cache):
        states = tensors_of([getattr(layer, name, None) for name in ("conv_states", "recurrent_states")])
        if getattr(layer, "keys", None) is not None:
            states += [each if layer.is_sliding else each[:, :, tokens] for each in (layer.keys, layer.values)]
        for state in states:
            state[targets.to(state.device)] = state[sources.to(state.device)]


def keep_addresses(cache: Any, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Move a static cache into the `tensors` that an earlier call returned, so that compiled code finds it there."""
    if not cache.is_compileable:
        return []
    if tensors:
        homes = iter(tensors)
        vars(cache).update(mapped(vars(cache), lambda tensor: next(homes).copy_(tensor)))
        return tensors
    for tensor in tensors_of(cache):
        torch._dynamo.mark_static_address(tensor)
    return tensors_of(cache)


def tensors_of(cache: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    mapped(cache, found.append)
    return found


def mapped(value: Any, function: Callable[[torch.Tensor], Any]) -> Any:
    """A copy of the containers in `value`, caches and their layers included, with `function` applied to tensors."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(mapped(item, function) for item in value)
    if type(value) is dict:
        return {key: mapped(item, function) for key, item in value.items()}
    if hasattr(value, "reorder_cache") and not isinstance(value, type):
        value = copy.copy(value)
        vars(value).update(mapped(vars(value), function))
    return value
