"""Whether a call samples, which depends on what the user chose and not on what was filled in for them.

Pipelines, Whisper and draft models pass `generate` a config that it has prepared before. So that the choices can still
be told from the defaults then, a config's `_chosen` records, for each name in `LIBRARY_DEFAULTS`, if it was chosen.
"""

from typing import Any

from transformers.generation.configuration_utils import logger

from .._compat import is_filled

LIBRARY_DEFAULTS = {"do_sample": False, "top_k": 50}


def ada_is_on(config: Any) -> bool:
    return getattr(config, "ada", None) not in (None, 0, 1)


def choice(config: Any, name: str) -> Any:
    """The value that the user chose for `do_sample` or `top_k` in this config, or `None`."""
    value = getattr(config, name, None)
    if name in (chosen := getattr(config, "_chosen", {})):
        return value if chosen[name] else None
    return None if value == LIBRARY_DEFAULTS[name] and is_filled(config) else value


def settle_sampling(config: Any, stored: Any, passed: Any, kwargs: dict[str, Any], has_scorer: bool) -> None:
    """Set `do_sample` on a call's `config`, which upstream made from the model's, the passed one and the keywords."""
    chosen = {name: choice(passed, name) if kwargs.get(name) is None else kwargs[name] for name in LIBRARY_DEFAULTS}
    if kwargs.get("top_k") is None and _is_copy(passed, stored) and passed.top_k == stored.top_k:
        chosen["top_k"] = None
    is_models_ada = ada_is_on(config) and kwargs.get("ada") is None and getattr(passed, "ada", None) is None
    if is_models_ada and not has_scorer and chosen["do_sample"] is None and choice(stored, "do_sample") is False:
        chosen["do_sample"] = False
    config._chosen = {name: value is not None for name, value in chosen.items()}

    if has_scorer or ada_is_on(config):
        config.do_sample = not has_scorer if chosen["do_sample"] is None else bool(chosen["do_sample"])
        if not config.do_sample:  # have upstream check the keywords again, now for a call that does not sample
            config.update(**{name: getattr(config, name) for name in (*kwargs, "do_sample") if name in vars(config)})
        if not config.do_sample and not has_scorer:
            logger.warning_once("The following generation flags are not valid and may be ignored: ['ada'].")
    elif ada_is_on(passed) and chosen["do_sample"] is None:  # `ada` turned it on earlier, and is off for this call
        config.do_sample = bool(stored.do_sample)


def _is_copy(config: Any, stored: Any) -> bool:
    """Whether `config` is an unprepared copy of the checkpoint's, which is what some pipelines start from."""
    origins = [getattr(each, "_original_object_hash", None) for each in (config, stored)]
    return origins[0] is not None and origins[0] == origins[1] and not hasattr(config, "_chosen")
