"""Loads a scorer's model and tokenizer, and refuses a checkpoint that would not score as it was trained to."""

import os
from typing import Any

import transformers

# The options of `from_pretrained` that say how to fetch files, and those that say which.
_ACCESS = ("cache_dir", "force_download", "local_files_only", "proxies", "token", "trust_remote_code")
_LOCATION = ("revision", "subfolder")


def load_model(name: Any, options: dict[str, Any]) -> Any:
    auto = transformers.AutoModelForSequenceClassification
    model, report = auto.from_pretrained(name, output_loading_info=True, **options)
    kind, saved_as = type(model).__name__, model.config.architectures or []
    is_remote = not type(model).__module__.startswith("transformers.")
    unused = [
        key for key in report["unexpected_keys"] if not key.startswith((model.base_model_prefix, "lm_head", "cls."))
    ]

    if untrained := [*report["missing_keys"], *report["mismatched_keys"]]:
        cause = f"has no trained weights for {sorted(untrained, key=str)[:4]}"
    elif is_remote:
        return model
    elif unused:
        cause = f"has a head of its own, with {sorted(unused)[:4]}"
    elif auto.__name__ in getattr(model.config, "auto_map", {}):
        cause = "has a head of its own"
    elif saved_as and not any(each.endswith("SequenceClassification") for each in saved_as):
        cause = f"was saved as {saved_as[0]}"
    else:
        return model
    raise ValueError(
        f"{name} {cause}, so {kind} would not give its scores. "
        "Use a trained sequence classifier, pass `trust_remote_code=True` for a custom one, or pass the loaded model."
    )


def load_tokenizer(tokenizer: Any, model: Any, options: dict[str, Any]) -> Any:
    """`tokenizer` is loaded, a name, or `None` for the one stored with the model."""
    if tokenizer is None and not model.name_or_path:
        raise ValueError("The scorer's model has no stored tokenizer. Pass its `tokenizer=`.")
    if tokenizer is not None and not isinstance(tokenizer, str | os.PathLike):
        return tokenizer
    passed = _ACCESS + _LOCATION if tokenizer is None else _ACCESS
    options = {name: value for name, value in options.items() if name in passed}
    loaded = transformers.AutoTokenizer.from_pretrained(tokenizer or model.name_or_path, **options)
    if len(loaded) <= len(loaded.all_special_tokens):  # what AutoTokenizer builds from a config alone
        raise ValueError(f"{loaded.name_or_path} has no tokenizer files. Pass the scorer's `tokenizer=`.")
    return loaded


def window_of(model: Any, tokenizer: Any) -> int:
    """The most tokens that the model can read."""
    limits = [tokenizer.model_max_length, getattr(model.config.get_text_config(), "max_position_embeddings", -1)]
    for name, module in model.named_modules():
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            limits.append(len(module.weight) - module.padding_idx - 1)  # as RoBERTa, which counts on from the padding
    return min(limit for limit in (*limits, 1 << 30) if limit > 0)
