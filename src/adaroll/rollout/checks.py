"""What a call with a scorer must satisfy before the first forward pass."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from transformers import GenerationMixin

from ..scorers.contract import RolloutScorer, check_integer, check_settings
from ..scorers.generator import GeneratorInfo
from .rows import TEXT_INPUTS

DEFAULTS = {"branching_factor": 20, "rollout_length": 5}
MAX_BRANCHES = 65_536
_SPELLINGS = {name.replace("_", ""): name for name in ("roll_out_scorer", *DEFAULTS)}

# Options that ask for another decoding method, each with the value at which it does not.
_OTHER_METHODS = {
    "assistant_early_exit": None,
    "assistant_model": None,
    "constraints": None,
    "dola_layers": None,
    "force_words_ids": None,
    "low_memory": False,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "prompt_lookup_num_tokens": None,
    "use_mtp": False,
}


def search_sizes(config: Any) -> tuple[int, int]:
    """`branching_factor` and `rollout_length` of a config: checked, and defaulted where unset."""
    sizes = []
    for (name, default), least in zip(DEFAULTS.items(), (1, 0)):
        value = getattr(config, name, None)
        sizes.append(default if value is None else value)
        check_integer(name, sizes[-1], least)
    return int(sizes[0]), int(sizes[1])


def check_spelling(names: Iterable[str]) -> None:
    """Raise on one of our keywords with its underscores misplaced, which configs and pipelines would swallow."""
    for name in names:
        if (right := _SPELLINGS.get(name.replace("_", ""), name)) != name:
            raise ValueError(f"There is no option `{name}`. Did you mean `{right}`?")


def check_keywords(kwargs: dict[str, Any], custom_generate: Any = None) -> None:
    """Raise if the keywords of a call size a search without a scorer, or send the scorer where it would be lost."""
    check_spelling(kwargs)
    if kwargs.get("roll_out_scorer") is None:
        for name in DEFAULTS:
            if kwargs.get(name) is not None:
                raise ValueError(
                    f"`{name}` does nothing without a scorer. Pass `roll_out_scorer`, or remove `{name}`."
                )
    elif custom_generate is not None:
        raise conflict("`custom_generate`")
    elif kwargs.get("cache_implementation") == "paged":
        raise conflict('`cache_implementation="paged"`')


def conflict(what: str, fix: str = "Remove one of the two.", option: str = "roll_out_scorer") -> ValueError:
    return ValueError(f"`{option}` cannot be used with {what}. {fix}")


def check_forkable(model: Any, options: dict[str, Any], option: str = "roll_out_scorer") -> None:
    """Raise unless the model, given the call's `options`, decodes text in rows that can be copied and dropped."""
    refusal, name = partial(conflict, option=option), type(model).__name__
    own_loop = any(getattr(type(model), m) is not getattr(GenerationMixin, m) for m in ("_sample", "_beam_search"))
    if own_loop or model.main_input_name != "input_ids":
        raise refusal(f"{name}, which does not decode plainly from text", "Use a text model.")
    if options.get("synced_gpus"):
        raise refusal("`synced_gpus`, which FSDP and DeepSpeed ZeRO-3 turn on", "Generate with an unsharded model.")
    for key, value in options.items():
        if key not in (*TEXT_INPUTS, "labels") and (torch.is_tensor(value) or key == "mm_encoder_outputs" and value):
            raise refusal(f"`{key}`", "It takes text inputs only.")

    # PEFT swaps in a method of its own wrapper, and passes per-row adapter options through hooks.
    peft = getattr(getattr(model.prepare_inputs_for_generation, "__self__", None), "active_peft_config", None)
    if getattr(peft, "is_prompt_learning", False):
        raise refusal("prompt tuning or prefix tuning", "LoRA adapters work.")
    for module in model.modules():
        if "recurrent_states" in vars(module):
            raise refusal(f"{name}, which keeps its state outside the cache", "Use another model.")
        for hook in module._forward_pre_hooks.values():
            if keys := {"adapter_names", "alora_offsets"} & getattr(hook, "keywords", {}).keys():
                raise refusal(f"PEFT's `{keys.pop()}`", "Use one plain adapter for the whole batch.")


def check_call(model: Any, scorer: Any, config: Any, options: dict[str, Any]) -> None:
    """Raise unless the search can honour the call. `options` are those of its arguments that `config` lacks."""
    if not isinstance(scorer, RolloutScorer):
        raise TypeError(
            f"`roll_out_scorer` has to be an instance of RolloutScorer, but is {scorer!r}. "
            "Subclass RolloutScorer, or wrap a function in TextScorer."
        )
    check_settings(scorer)
    check_forkable(model, options)
    check_integer("num_beams", config.num_beams, least=1)
    check_integer("num_return_sequences", config.num_return_sequences, least=1)
    if config.num_beams * search_sizes(config)[0] > MAX_BRANCHES:
        raise ValueError(f"`num_beams` * `branching_factor` has to be at most {MAX_BRANCHES:,}. Lower one of them.")
    if config.num_return_sequences > config.num_beams and not config.do_sample:
        raise ValueError("`num_return_sequences` is more than `num_beams`. Raise that, or pass `do_sample=True`.")

    for name, off in _OTHER_METHODS.items():
        if options.get(name, getattr(config, name, None)) not in (None, off):
            raise conflict(f"`{name}`, which asks for another decoding method")
    check_keywords({"roll_out_scorer": scorer, "cache_implementation": config.cache_implementation})
    if options.get("streamer") is not None and config.num_beams > 1:
        raise conflict("a `streamer` and more than one beam", "Pass `num_beams=1`.")
    scorer.check(GeneratorInfo(model, options.get("tokenizer")), None)
