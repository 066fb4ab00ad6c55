"""Decides when the patch is on."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers
import wrapt

from . import batching, config, generation, pipelines, switch

_PIPELINES = "transformers.pipelines.base"  # slow to import, so it is patched when somebody else imports it

_lock = threading.RLock()
_blocks: list[int] = []  # the thread of each open `with patched()` block
_on_outside_blocks = False
_awaits_pipelines = False


def patch() -> None:
    """Give every model's `generate` the options `ada` and `roll_out_scorer`. Calling it again does nothing."""
    global _on_outside_blocks
    with _lock:
        _turn(on=True)
        if threading.get_ident() not in _blocks:
            _on_outside_blocks = True


def unpatch() -> None:
    """Restore transformers, as soon as no other thread is inside a `with patched()` block."""
    global _on_outside_blocks
    with _lock:
        if threading.get_ident() not in _blocks:
            _on_outside_blocks = False
        _turn(on=any(thread != threading.get_ident() for thread in _blocks))


@contextmanager
def patched() -> Iterator[None]:
    """Turn the patch on for the whole process inside a `with` block. The last block to end leaves it as it was."""
    thread = threading.get_ident()
    with _lock:
        _turn(on=True)
        _blocks.append(thread)
    try:
        yield
    finally:
        with _lock:
            _blocks.remove(thread)
            _turn(on=_on_outside_blocks or bool(_blocks))


def _turn(on: bool) -> None:
    global _awaits_pipelines
    changes = switch.current()
    if changes is not None and not on:
        changes.undo()
    if changes is not None or not on:
        return
    changes = switch.Changes()
    try:
        changes.add(transformers.GenerationConfig, config.WRAPPERS, config.ADDITIONS)
        changes.add(transformers.GenerationMixin, generation.WRAPPERS | batching.WRAPPERS, generation.ADDITIONS)
    except RuntimeError:
        changes.undo()
        raise
    changes.turn_on()
    if not _awaits_pipelines:
        _awaits_pipelines = True
        wrapt.register_post_import_hook(_patch_pipelines, _PIPELINES)  # which runs at once if they are imported


def _patch_pipelines(module: Any) -> None:
    global _awaits_pipelines
    with _lock:
        _awaits_pipelines = False
        if (changes := switch.current()) is not None:
            changes.add(module.Pipeline, pipelines.WRAPPERS, {})
