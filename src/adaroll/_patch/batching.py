"""Wrappers of continuous batching, which takes its config as it is and does not go through `generate`."""

import copy
from typing import Any

from ..search.settings import check_keywords, conflict
from .sampling import ada_is_on
from .switch import Method


def _generate_batch(
    original: Method, self: Any, inputs: Any, generation_config: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Continuous batching ignores keywords that it does not know, so ours go into its config."""
    if kwargs.get("roll_out_scorer") is not None:
        raise conflict("`generate_batch` or the paged cache", "Call `generate` with the default cache.")
    check_keywords(kwargs)
    config = generation_config or self.generation_config
    if "ada" in kwargs or ada_is_on(config):
        ours: dict[str, Any] = {name: kwargs.pop(name) for name in ("ada", "do_sample", "top_k") if name in kwargs}
        generation_config = _with_ada(self, generation_config, ours)
    return original(self, inputs, generation_config, *args, **kwargs)


def _init_continuous_batching(
    original: Method, self: Any, generation_config: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if ada_is_on(generation_config or self.generation_config):
        generation_config = _with_ada(self, generation_config, {})
    manager = original(self, generation_config, *args, **kwargs)
    wanted, kept = generation_config or self.generation_config, manager.generation_config
    if (ada_is_on(wanted) or ada_is_on(kept)) and wanted.ada != kept.ada:
        raise ValueError("A persistent manager keeps its `ada`. Call `destroy_cached_continuous_batching_manager()`.")
    return manager


def _with_ada(model: Any, passed: Any, kwargs: dict[str, Any]) -> Any:
    """A copy of the config in use, with what `generate` would make of `ada`."""
    prepared = model._prepare_generation_config(passed, **kwargs)[0]
    config = copy.deepcopy(passed or model.generation_config)
    config.ada = prepared.ada
    if ada_is_on(config):
        config.do_sample, config.top_k, config._chosen = prepared.do_sample, prepared.top_k, prepared._chosen
    return config


WRAPPERS: dict[str, Method] = {
    "generate_batch": _generate_batch,
    "init_continuous_batching": _init_continuous_batching,
}
