"""Turns the patch on and off. This is the only code that assigns to transformers."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import transformers

from .._compat import SUPPORTED
from . import batching, config, generation

_ABSENT = object()
_lock = threading.RLock()
_changes: list[tuple[type, str, Any, Any]] = []  # class, attribute, what it held, what it holds now


def patch() -> None:
    """Give every model's `generate` the options `ada` and `roll_out_scorer`. Calling it again does nothing."""
    with _lock:
        if _changes:
            return
        configs, models = transformers.GenerationConfig, transformers.GenerationMixin
        changes = []
        for owner, module in (configs, config), (models, generation), (models, batching):
            for name, wrapper in module.WRAPPERS.items():
                if not callable(original := getattr(owner, name, None)):
                    raise RuntimeError(
                        f"transformers {transformers.__version__} has no {owner.__name__}.{name}. "
                        f"adaroll supports {SUPPORTED}; install one of those releases."
                    )
                changes.append((owner, name, _wrap(original, wrapper)))
            changes += [(owner, name, value) for name, value in module.ADDITIONS.items() if not hasattr(owner, name)]
        for owner, name, value in changes:
            _changes.append((owner, name, vars(owner).get(name, _ABSENT), value))
            setattr(owner, name, value)


def unpatch() -> None:
    """Restore transformers. A method that another library has wrapped since keeps that wrapper, without our effect."""
    with _lock:
        while _changes:
            owner, name, before, ours = _changes.pop()
            if hasattr(ours, "retire"):
                ours.retire()
            if vars(owner).get(name, _ABSENT) is not ours:
                continue
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)


@contextmanager
def patched() -> Iterator[None]:
    """Turn the patch on for the whole process inside a `with` block, and leave it afterwards as it was before."""
    was_on = bool(_changes)
    patch()
    try:
        yield
    finally:
        patch() if was_on else unpatch()


def _wrap(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """A method that calls `wrapper(original, ...)` until it is retired, and `original(...)` from then on."""
    target: list[Callable[..., Any]] = [functools.partial(wrapper, original), original]

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return target[0](*args, **kwargs)

    vars(method)["retire"] = target.reverse
    return method
