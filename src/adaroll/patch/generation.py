"""Wrappers of the methods that `generate` calls. Each takes the original method first."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import transformers
from transformers.generation import configuration_utils

from ..adaptive import AdaptiveLogitsWarper
from ..contrastive import contrastive_search
from ..rollout import checks
from ..rollout.search import rollout_search
from .config import LIBRARY_DEFAULTS, ada_is_on, choice

Method = Callable[..., Any]
_CONTRASTIVE = configuration_utils.GenerationMode.CONTRASTIVE_SEARCH

# What upstream appends after the temperature. Matched by name, since not every release has them all.
_AFTER_ADA = {f"{kind}LogitsWarper" for kind in ("TopH", "TopK", "TopP", "MinP", "Typical", "Epsilon", "Eta")}
_AFTER_ADA |= {"WatermarkLogitsProcessor", "SynthIDTextWatermarkLogitsProcessor", "LogitNormalization"}


@dataclass
class _RolloutCall:
    """Carries a scorer through one call of `generate`: first among its keywords, then on its own config."""

    scorer: Any
    mode_kwargs: dict[str, Any] = field(default_factory=dict)
    inputs: Any = None

    def __deepcopy__(self, memo: Any) -> "_RolloutCall":
        return self


def _extract_generation_mode_kwargs(
    original: Method, self: Any, custom_generate: Any, kwargs: dict[str, Any], *args: Any, **rest: Any
) -> Any:
    if "roll_out_scorer" in kwargs and isinstance(
        kwargs["roll_out_scorer"], getattr(transformers, "RolloutScorer", ())
    ):
        return original(self, custom_generate, kwargs, *args, **rest)  # this transformers has the search itself
    checks.check_keywords(kwargs, custom_generate)
    scorer = kwargs.pop("roll_out_scorer", None)
    mode_kwargs = original(self, custom_generate, kwargs, *args, **rest)
    if scorer is not None:
        kwargs["roll_out_scorer"] = _RolloutCall(scorer, mode_kwargs)
    return mode_kwargs


def _prepare_generation_config(original: Method, self: Any, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
    """Settle whether the call samples. Pipelines, Whisper and draft models bring configs that were here before."""
    call = kwargs.get("roll_out_scorer")
    if isinstance(call, _RolloutCall):
        del kwargs["roll_out_scorer"]
    elif call is not None:  # on its way to `generate`, which some models reach only after a forward pass
        checks.check_forkable(self, {})
        call = None
    if getattr(self.generation_config, "roll_out_scorer", None) is not None:
        self.generation_config.validate()
    config, model_kwargs = original(self, generation_config, *args, **kwargs)

    chosen = _choices(self.generation_config, generation_config, kwargs)
    config._chosen = {name: value is not None for name, value in chosen.items()}
    if call is not None:
        _set_sampling(config, bool(chosen["do_sample"]), kwargs)
        checks.check_call(self, call.scorer, config, {**model_kwargs, **call.mode_kwargs})
        config._rollout_call = call
    elif ada_is_on(config):
        stored = self.generation_config
        if (
            chosen["do_sample"] is None
            and kwargs.get("ada") is None
            and getattr(generation_config, "ada", None) is None
        ):
            chosen["do_sample"] = choice(stored, "do_sample")  # `ada` is the model's own, so its config has a say
            config._chosen["do_sample"] = chosen["do_sample"] is False
        _set_sampling(config, chosen["do_sample"] is None or bool(chosen["do_sample"]), kwargs)
        if not config.do_sample:
            configuration_utils.logger.warning_once(
                "The following generation flags are not valid and may be ignored: ['ada']. It needs sampling."
            )
    elif ada_is_on(generation_config) and chosen["do_sample"] is None:  # turned off for this call
        config.do_sample = bool(self.generation_config.do_sample)
    return config, model_kwargs


def _choices(stored: Any, passed: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """What the caller chose for `do_sample` and `top_k`, by keyword or in the `passed` config."""
    chosen = {name: choice(passed, name) for name in LIBRARY_DEFAULTS}
    origin = getattr(passed, "_original_object_hash", None)
    if (
        origin is not None
        and origin == getattr(stored, "_original_object_hash", None)
        and not hasattr(passed, "_chosen")
    ):
        chosen["top_k"] = None if passed.top_k == stored.top_k else chosen["top_k"]  # a copy of the checkpoint's
    return {name: chosen[name] if kwargs.get(name) is None else kwargs[name] for name in chosen}


def _set_sampling(config: Any, do_sample: bool, kwargs: dict[str, Any]) -> None:
    config.do_sample = do_sample
    if not do_sample and (keywords := {name: getattr(config, name) for name in kwargs if name in vars(config)}):
        config.update(**keywords, **({} if "do_sample" in keywords else {"do_sample": False}))  # upstream's warnings


def _get_logits_processor(original: Method, self: Any, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
    call = getattr(generation_config, "_rollout_call", None)
    if call is not None:
        call.inputs = kwargs.get("encoder_input_ids")
    if not ada_is_on(generation_config) or not (generation_config.do_sample or call):
        return original(self, generation_config, *args, **kwargs)

    config = copy.copy(generation_config)
    config.ada = None  # a transformers that knows `ada` must not apply it as well
    if config.top_k == LIBRARY_DEFAULTS["top_k"] and choice(config, "top_k") is None:
        config.top_k = 0
    processors = original(self, config, *args, **kwargs)
    if config.is_assistant and any(isinstance(processor, AdaptiveLogitsWarper) for processor in processors):
        return processors  # a draft model is handed the main model's processors

    place, callers = len(processors), kwargs.get("logits_processor") or ()
    while place and type(processors[place - 1]).__name__ in _AFTER_ADA and processors[place - 1] not in callers:
        place -= 1
    eos = getattr(config, "_eos_token_tensor", None)
    keep = 1 if (config.num_beams or 1) == 1 else 2 if eos is None else len(eos) + 1  # upstream's rule for its warpers
    processors.insert(place, AdaptiveLogitsWarper(generation_config.ada, min_tokens_to_keep=keep))
    return processors


def _decode(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
    call = getattr(kwargs.get("generation_config"), "_rollout_call", None)
    if call is None:
        return original(self, *args, **kwargs)
    return rollout_search(self, *args, **kwargs | {"roll_out_scorer": call.scorer, "inputs_tensor": call.inputs})


def _get_deprecated_gen_repo(
    original: Method, self: Any, generation_mode: Any, trust_remote_code: Any, custom_generate: Any = None
) -> Any:
    if generation_mode == _CONTRASTIVE and not trust_remote_code:
        return None  # where upstream would raise; `generate` then looks the method up under the repository's name
    return original(self, generation_mode, trust_remote_code, custom_generate)


def _load_custom_generate(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
    checks.check_keywords(kwargs, custom_generate=original)
    if kwargs.get("ada"):
        raise ValueError(
            "`ada` cannot reach the code of a `custom_generate` repository. "
            "Pass `logits_processor=[AdaptiveLogitsWarper(ada)]` and `do_sample=True` instead."
        )
    return original(self, *args, **kwargs)


def _generate_batch(
    original: Method, self: Any, inputs: Any, generation_config: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Continuous batching ignores keywords that it does not know, so ours go into its config."""
    if kwargs.get("roll_out_scorer") is not None:
        raise checks.conflict("`generate_batch` or the paged cache", "Call `generate` with the default cache.")
    checks.check_keywords(kwargs)
    config = generation_config or self.generation_config
    if "ada" in kwargs or ada_is_on(config):
        ours = {name: kwargs.pop(name) for name in ("ada", *LIBRARY_DEFAULTS) if name in kwargs}
        generation_config = _with_ada(self, generation_config, ours)
    return original(self, inputs, generation_config, *args, **kwargs)


def _init_continuous_batching(
    original: Method, self: Any, generation_config: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if ada_is_on(generation_config or self.generation_config):
        generation_config = _with_ada(self, generation_config, {})
    manager = original(self, generation_config, *args, **kwargs)
    wanted, kept = (
        c.ada if ada_is_on(c) else None
        for c in (generation_config or self.generation_config, manager.generation_config)
    )
    if wanted != kept:
        raise ValueError("A persistent manager keeps its `ada`. Call `destroy_cached_continuous_batching_manager()`.")
    return manager


def _with_ada(model: Any, passed: Any, kwargs: dict[str, Any]) -> Any:
    """The config for continuous batching, which takes one as it is, with what `generate` would make of `ada`."""
    prepared = model._prepare_generation_config(passed, **kwargs)[0]
    config = copy.deepcopy(passed or model.generation_config)
    config.ada = prepared.ada
    if ada_is_on(config):
        config.do_sample, config.top_k, config._chosen = prepared.do_sample, prepared.top_k, prepared._chosen
    return config


WRAPPERS = {
    "_extract_generation_mode_kwargs": _extract_generation_mode_kwargs,
    "_prepare_generation_config": _prepare_generation_config,
    "_get_logits_processor": _get_logits_processor,
    "_get_deprecated_gen_repo": _get_deprecated_gen_repo,
    "_sample": _decode,
    "_beam_search": _decode,
    "load_custom_generate": _load_custom_generate,
    "generate_batch": _generate_batch,
    "init_continuous_batching": _init_continuous_batching,
}
ADDITIONS = {"transformers-community/contrastive-search": contrastive_search}
