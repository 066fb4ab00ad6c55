"""Our fields on `GenerationConfig`."""

import copy
from typing import Any

from ..adaptive_cpu import AdaptiveLogitsWarper
from ..search.sampling import LIBRARY_DEFAULTS, choice
from ..search.settings import DEFAULTS, check_spelling, search_fields
from .sampling import ada_is_on
from .switch import Method

FIELDS = ("ada", *DEFAULTS)

# Never saved: what the user chose (see search/sampling.py), and the mark of a call with a scorer (see generation.py).
_PRIVATE = ("_chosen", "_rollout_call")


def _init(original: Method, self: Any, *args: Any, **kwargs: Any) -> None:
    check_spelling(kwargs)
    # Unset fields stay on the class, so that a config which outlives the patch holds no trace of it.
    fields = {name: value for name in (*FIELDS, "roll_out_scorer") if (value := kwargs.pop(name, None)) is not None}
    vars(self).update(fields)
    if fields and "transformers_version" not in kwargs:  # written by hand, not loaded from a file
        self._chosen = {name: True for name, default in LIBRARY_DEFAULTS.items() if kwargs.get(name) == default}
    original(self, *args, **kwargs, **fields)


def _validate(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
    if getattr(self, "roll_out_scorer", None) is not None:
        raise ValueError("`roll_out_scorer` cannot be part of a GenerationConfig. Pass it to `generate()` directly.")
    if search_fields(self)["keep_rollouts"]:  # kept rollouts sample, and each returned sequence is a search of its own
        self = copy.copy(self)
        self.do_sample, self.num_return_sequences = True, 1
    if getattr(self, "ada", None) is not None:
        AdaptiveLogitsWarper(self.ada)
    return original(_sampling_spelled_out(self), *args, **kwargs)


def _to_json_file(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
    config = _sampling_spelled_out(self)
    if search_fields(config)["keep_rollouts"]:  # without the patch, the file has to load as it stands
        config = copy.copy(config)
        config.keep_rollouts = None
        try:
            config.validate()
        except ValueError as error:
            raise ValueError(
                f"Without adaroll this config would not load. Pass that option to `generate`. {error}"
            ) from None
        config.keep_rollouts = True
    return original(config, *args, **kwargs)


def _sampling_spelled_out(config: Any) -> Any:
    """The config as transformers without the patch has to see it: with the `do_sample=True` that `ada` implies."""
    if ada_is_on(config) and choice(config, "do_sample") is None:
        config = copy.copy(config)
        config.do_sample = True
    return config


def _to_dict(original: Method, self: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    output = original(self, *args, **kwargs)
    for name in _PRIVATE:
        output.pop(name, None)
    for name in FIELDS:
        if (value := output.get(name)) is None:
            output.pop(name, None)
        elif hasattr(value, "item"):  # a NumPy number, which JSON cannot hold
            output[name] = value.item()
    return output


WRAPPERS: dict[str, Method] = {
    "__init__": _init,
    "validate": _validate,
    "to_dict": _to_dict,
    "to_json_file": _to_json_file,
}
ADDITIONS = dict.fromkeys(FIELDS)
