"""Whether a call samples. The first case that fits decides:

    the call has                    `do_sample` chosen in the call    it samples
    a scorer and `keep_rollouts`    True, or none                     yes; `prepare_search` has chosen it
    a scorer                        any                               as `search_samples` says
    `ada` on                        True or False                     as chosen
    `ada` on from the model alone   no                                unless the model's own config chose False
    `ada` on                        no                                yes
    `ada` off, but on in its config no                                as the model's own config says
    neither                         any                               as upstream says

The last but one is a pipeline that was built with `ada`, which turned sampling on, and is then called with `ada=0`.
"""

from typing import Any

from transformers.generation.configuration_utils import logger

from ..search.sampling import LIBRARY_DEFAULTS, choice


def ada_is_on(config: Any) -> bool:
    return getattr(config, "ada", None) not in (None, 0, 1)


def settle_sampling(config: Any, stored: Any, passed: Any, kwargs: dict[str, Any], has_scorer: bool) -> None:
    """Set `do_sample` on a call's `config`, which upstream made from the model's, the passed one and the keywords."""
    chosen = {name: choice(passed, name, kwargs) for name in LIBRARY_DEFAULTS}
    if kwargs.get("top_k") is None and _is_copy(passed, stored) and passed.top_k == stored.top_k:
        chosen["top_k"] = None
    is_models_ada = kwargs.get("ada") is None and getattr(passed, "ada", None) is None

    if has_scorer:
        pass  # `prepare_search` has decided
    elif ada_is_on(config) and chosen["do_sample"] is not None:
        config.do_sample = bool(chosen["do_sample"])
    elif ada_is_on(config) and is_models_ada and choice(stored, "do_sample") is False:
        config.do_sample = chosen["do_sample"] = False
    elif ada_is_on(config):
        config.do_sample = True
    elif ada_is_on(passed) and chosen["do_sample"] is None:
        config.do_sample = bool(stored.do_sample)
    config._chosen = {name: value is not None for name, value in chosen.items()}

    if (has_scorer or ada_is_on(config)) and not config.do_sample:
        # Have upstream check the keywords again, now for a call that does not sample.
        config.update(**{name: getattr(config, name) for name in (*kwargs, "do_sample") if name in vars(config)})
        if not has_scorer:
            logger.warning_once("The following generation flags are not valid and may be ignored: ['ada'].")


def _is_copy(config: Any, stored: Any) -> bool:
    """Whether `config` is an unprepared copy of the checkpoint's, which is what some pipelines start from."""
    origins = [getattr(each, "_original_object_hash", None) for each in (config, stored)]
    return origins[0] is not None and origins[0] == origins[1] and not hasattr(config, "_chosen")
