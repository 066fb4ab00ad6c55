"""Wrappers of the methods that `generate` calls. Each takes the original method first."""

import copy
import threading
from collections import UserDict
from functools import partial
from typing import Any

import transformers
from transformers.generation import configuration_utils

from ..adaptive_cpu import AdaptiveLogitsWarper
from ..calls import takes
from ..scorers.generator import Batch
from ..search.generate import contrastive_search, rollout_search
from ..search.sampling import LIBRARY_DEFAULTS, choice
from ..search.settings import Settings, check_forkable, check_keywords, conflict, prepare_search
from . import switch
from .sampling import ada_is_on, settle_sampling
from .switch import Method

_CONTRASTIVE = configuration_utils.GenerationMode.CONTRASTIVE_SEARCH

# What upstream appends after the temperature.
_AFTER_ADA = {f"{kind}LogitsWarper" for kind in ("TopH", "TopK", "TopP", "MinP", "Typical", "Epsilon", "Eta")}
_AFTER_ADA |= {"WatermarkLogitsProcessor", "SynthIDTextWatermarkLogitsProcessor", "LogitNormalization"}


class _Call(UserDict[str, Any]):
    """One call of `generate`. It stands in for the keywords that `generate` holds for its decoding method."""

    def __init__(self, mode_kwargs: dict[str, Any], scorer: Any, batch: Batch | None):
        super().__init__(mode_kwargs)
        self.scorer = scorer
        self.batch = batch
        self.inputs: Any = None
        self.settings: Settings | None = None
        self.hidden_beams = 0  # `num_beams`, while `generate` is told that there is one
        self.needs_patch = scorer is not None
        self.changes = switch.current()

    def keys(self) -> Any:
        """`generate` unpacks the keywords just before it decodes. The patch has to last until then."""
        if self.needs_patch and self.changes is not switch.current():
            raise RuntimeError("adaroll.unpatch() ran while this call, which needs the patch, was starting.")
        return super().keys()

    def __deepcopy__(self, memo: Any) -> "_Call":
        return self


_starting = threading.local()  # hands the `call` from the first wrapper that `generate` reaches to the second


def _extract_generation_mode_kwargs(
    original: Method, self: Any, custom_generate: Any, kwargs: dict[str, Any], *args: Any, **rest: Any
) -> Any:
    batch = kwargs.pop("pipeline_batch", None)
    if isinstance(kwargs.get("roll_out_scorer"), getattr(transformers, "RolloutScorer", ())):
        return original(self, custom_generate, kwargs, *args, **rest)  # this transformers has the search itself
    # A callable's own parameters are its own, even if they have our names.
    ours = {name: kwargs[name] for name in kwargs if not (callable(custom_generate) and takes(custom_generate, name))}
    check_keywords(ours, custom_generate)
    scorer = kwargs.pop("roll_out_scorer") if "roll_out_scorer" in ours else None
    _starting.call = call = _Call(original(self, custom_generate, kwargs, *args, **rest), scorer, batch)
    return call


def _prepare_generation_config(original: Method, self: Any, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
    call = vars(_starting).pop("call", None)
    if call is not None and call.changes is not switch.current():  # left by a call that lost the patch
        call = None
    if kwargs.get("roll_out_scorer") is not None:  # on its way to `generate`, which some models reach after a pass
        check_forkable(self, {})
    if getattr(self.generation_config, "roll_out_scorer", None) is not None:
        self.generation_config.validate()
    has_scorer = call is not None and call.scorer is not None
    if call is not None and has_scorer:
        prepare = partial(original, self)
        config, model_kwargs, call.settings = prepare_search(
            self, call.scorer, generation_config, kwargs, call, prepare
        )
    else:
        config, model_kwargs = original(self, generation_config, *args, **kwargs)

    settle_sampling(config, self.generation_config, generation_config, kwargs, has_scorer)
    if call is not None and not has_scorer and config.keep_rollouts:  # which let it pass as a config for kept rollouts
        config.update(keep_rollouts=None)
    if call is not None and ada_is_on(config):
        call.needs_patch = True
    if call is not None and has_scorer:
        config._rollout_call = call
    return config, model_kwargs


def _validate_generation_mode(
    original: Method, self: Any, generation_mode: Any, generation_config: Any, *args: Any, **kwargs: Any
) -> Any:
    config = generation_config
    call = getattr(config, "_rollout_call", None)
    if call is not None and "streamer" in call and config.num_beams > 1:
        # `generate` would refuse the streamer, and send it the prompt once for each beam. The search needs one copy.
        call.hidden_beams, config.num_beams = config.num_beams, 1
        generation_mode = config.get_generation_mode()
    return original(self, generation_mode, config, *args, **kwargs)


def _get_logits_processor(original: Method, self: Any, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
    call = getattr(generation_config, "_rollout_call", None)
    if call is not None:
        call.inputs = kwargs.get("encoder_input_ids")
        generation_config.num_beams = call.hidden_beams or generation_config.num_beams
    if not ada_is_on(generation_config) or not (generation_config.do_sample or call is not None):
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


@switch.never_retired  # it acts only on a call that has accepted a scorer
def _decode(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
    call = getattr(kwargs.get("generation_config"), "_rollout_call", None)
    if call is None:
        return original(self, *args, **kwargs)
    kwargs.update(search_settings=call.settings, inputs_tensor=call.inputs, pipeline_batch=call.batch)
    return rollout_search(self, *args, **kwargs)


def _prepare_cache_for_generation(
    original: Method,
    self: Any,
    generation_config: Any,
    model_kwargs: Any,
    generation_mode: Any,
    batch_size: int,
    max_cache_length: int,
) -> Any:
    if generation_mode == _CONTRASTIVE:  # unlike the other methods, it runs the last token too
        max_cache_length += 1
    return original(self, generation_config, model_kwargs, generation_mode, batch_size, max_cache_length)


def _get_deprecated_gen_repo(
    original: Method, self: Any, generation_mode: Any, trust_remote_code: Any, custom_generate: Any = None
) -> Any:
    if generation_mode == _CONTRASTIVE and not trust_remote_code:
        return None  # where upstream would raise; `generate` then looks the method up under the repository's name
    return original(self, generation_mode, trust_remote_code, custom_generate)


def _load_custom_generate(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("roll_out_scorer") is not None:
        raise conflict("`custom_generate`")
    if kwargs.get("ada"):
        raise ValueError(
            "`ada` cannot reach the code of a `custom_generate` repository. "
            "Pass `logits_processor=[AdaptiveLogitsWarper(ada)]` and `do_sample=True` instead."
        )
    return original(self, *args, **kwargs)


WRAPPERS: dict[str, Method] = {
    "_extract_generation_mode_kwargs": _extract_generation_mode_kwargs,
    "_prepare_generation_config": _prepare_generation_config,
    "_validate_generation_mode": _validate_generation_mode,
    "_prepare_cache_for_generation": _prepare_cache_for_generation,
    "_get_logits_processor": _get_logits_processor,
    "_get_deprecated_gen_repo": _get_deprecated_gen_repo,
    "_sample": _decode,
    "_beam_search": _decode,
    "load_custom_generate": _load_custom_generate,
}
ADDITIONS = {"transformers-community/contrastive-search": contrastive_search}
