"""Wrappers of the methods that `generate` calls. Each takes the original method first."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import transformers
from transformers.generation import configuration_utils

from ..adaptive import AdaptiveLogitsWarper
from ..contrastive import contrastive_search
from ..rollout import checks
from ..rollout.search import rollout_search
from .sampling import LIBRARY_DEFAULTS, ada_is_on, choice, settle_sampling

Method = Callable[..., Any]
_CONTRASTIVE = configuration_utils.GenerationMode.CONTRASTIVE_SEARCH

# What upstream appends after the temperature. Matched by name, since not every release has them all.
_AFTER_ADA = {f"{kind}LogitsWarper" for kind in ("TopH", "TopK", "TopP", "MinP", "Typical", "Epsilon", "Eta")}
_AFTER_ADA |= {"WatermarkLogitsProcessor", "SynthIDTextWatermarkLogitsProcessor", "LogitNormalization"}


@dataclass
class _RolloutCall:
    """Carries a scorer through one call of `generate`: first among its keywords, then on its own config."""

    scorer: Any
    mode_kwargs: dict[str, Any]
    inputs: Any = None

    def __deepcopy__(self, memo: Any) -> "_RolloutCall":
        return self


def _extract_generation_mode_kwargs(
    original: Method, self: Any, custom_generate: Any, kwargs: dict[str, Any], *args: Any, **rest: Any
) -> Any:
    scorer = kwargs.get("roll_out_scorer")
    if scorer is not None and isinstance(scorer, getattr(transformers, "RolloutScorer", ())):
        return original(self, custom_generate, kwargs, *args, **rest)  # this transformers has the search itself
    checks.check_keywords(kwargs, custom_generate)
    kwargs.pop("roll_out_scorer", None)
    mode_kwargs = original(self, custom_generate, kwargs, *args, **rest)
    if scorer is not None:
        kwargs["roll_out_scorer"] = _RolloutCall(scorer, mode_kwargs)
    return mode_kwargs


def _prepare_generation_config(original: Method, self: Any, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
    call = kwargs.get("roll_out_scorer")
    if isinstance(call, _RolloutCall):
        del kwargs["roll_out_scorer"]
    elif call is not None:  # on its way to `generate`, which some models reach only after a forward pass
        checks.check_forkable(self, {})
        call = None
    if getattr(self.generation_config, "roll_out_scorer", None) is not None:
        self.generation_config.validate()
    config, model_kwargs = original(self, generation_config, *args, **kwargs)

    settle_sampling(config, self.generation_config, generation_config, kwargs, has_scorer=call is not None)
    if call is not None:
        checks.check_call(self, call.scorer, config, {**model_kwargs, **call.mode_kwargs})
        config._rollout_call = call
    return config, model_kwargs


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


WRAPPERS = {
    "_extract_generation_mode_kwargs": _extract_generation_mode_kwargs,
    "_prepare_generation_config": _prepare_generation_config,
    "_get_logits_processor": _get_logits_processor,
    "_get_deprecated_gen_repo": _get_deprecated_gen_repo,
    "_sample": _decode,
    "_beam_search": _decode,
    "load_custom_generate": _load_custom_generate,
}
ADDITIONS = {"transformers-community/contrastive-search": contrastive_search}
