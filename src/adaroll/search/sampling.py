"""What the user chose for `do_sample`, `top_k` and `num_beams`, as opposed to what was filled in for them."""

from typing import Any

from transformers import GenerationConfig

LIBRARY_DEFAULTS = {"do_sample": False, "top_k": 50, "num_beams": 1}


def choice(config: Any, name: str, keywords: dict[str, Any] | None = None) -> Any:
    """The value that the user chose in the call's keywords or else in this config, or `None`."""
    if keywords and keywords.get(name) is not None:
        return keywords[name]
    value = getattr(config, name, None)
    if name in (chosen := getattr(config, "_chosen", {})):  # add-on only
        # Pipelines, Whisper and draft models pass on a config that `generate` has prepared before. The patch has noted
        # in its `_chosen` which of these values were chosen.
        return value if chosen[name] else None
    return None if value == LIBRARY_DEFAULTS[name] and _is_filled(config) else value


def search_samples(passed_config: Any, keywords: dict[str, Any]) -> bool:
    """Whether a call with a scorer samples: only if the call itself says so. A checkpoint's default does not count."""
    return bool(choice(passed_config, "do_sample", keywords))


def _is_filled(config: Any) -> bool:
    """Whether a pipeline or a trainer has filled in the library's defaults, so that those are nobody's choice."""
    defaults = GenerationConfig._get_default_generation_params()
    return all(getattr(config, name, value) is not None for name, value in defaults.items() if value is not None)
