"""The settings of a search, and every check before its first forward pass."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import GenerationMixin, cache_utils

from ..kv.caches import decoder_layers
from ..kv.media import media_in
from ..kv.positions import fixed_rotary_length
from ..scorers.contract import RolloutScorer, check_flags, check_integer, check_settings
from ..scorers.generator import GeneratorInfo
from .sampling import choice, search_samples

DEFAULTS = {"branching_factor": 20, "rollout_length": 5, "keep_rollouts": False, "output_trace": False}
KEPT_ROWS, KEPT_BRANCHING_FACTOR = 16, 4  # see `_kept_sizes`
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


@dataclass(frozen=True)
class Settings:
    scorer: RolloutScorer
    num_beams: int
    fewest_beams: int  # that kept rollouts make do with, while the scorer is content
    branching_factor: int
    rollout_length: int
    keep_rollouts: bool
    output_trace: bool
    num_return_sequences: int
    do_sample: bool
    length_penalty: float
    early_stopping: bool | str

    @classmethod
    def of(cls, scorer: RolloutScorer, config: Any, num_beams: Any) -> "Settings":
        """From a prepared `GenerationConfig`. Raises unless the search can run with them.

        For kept rollouts, `num_beams` is `None` unless the user chose it.
        """
        if num_beams is not None:
            check_integer("num_beams", num_beams, least=1)
        check_integer("num_return_sequences", config.num_return_sequences, least=1)
        fields, fewest_beams = search_fields(config), num_beams or 1
        if fields["keep_rollouts"]:
            if getattr(config, "rollout_length", None) is None:
                fields["rollout_length"] = int(scorer.default_rollout_length)
            num_beams, fields["branching_factor"] = _kept_sizes(num_beams, getattr(config, "branching_factor", None))
        if fields["output_trace"] and not config.return_dict_in_generate:
            raise ValueError("`output_trace` adds a field to the output. Pass `return_dict_in_generate=True` with it.")
        if fields["keep_rollouts"] and fields["rollout_length"] == 0:
            raise conflict("`rollout_length=0`, which leaves nothing to keep", option="keep_rollouts")
        if num_beams * fields["branching_factor"] > MAX_BRANCHES:
            raise ValueError(
                f"`num_beams` * `branching_factor` has to be at most {MAX_BRANCHES:,}. Lower one of them."
            )
        if config.num_return_sequences > config.num_beams and not config.do_sample:
            raise ValueError("`num_return_sequences` is more than `num_beams`. Raise that, or pass `do_sample=True`.")
        return cls(
            scorer=scorer,
            num_beams=int(num_beams),
            fewest_beams=int(fewest_beams),
            **fields,
            num_return_sequences=int(config.num_return_sequences),
            do_sample=bool(config.do_sample),
            length_penalty=float(config.length_penalty),
            early_stopping=config.early_stopping,
        )

    @property
    def prepared_beams(self) -> int:
        """The `num_beams` that `generate` prepared for. See `prepare_search`."""
        return 1 if self.keep_rollouts else self.num_beams

    @property
    def rows_per_prompt(self) -> int:
        """How often `generate` has repeated each prompt."""
        return max(self.prepared_beams, self.num_return_sequences)

    @property
    def branches_per_prompt(self) -> int:
        return self.searches_per_prompt * self.num_beams * self.branching_factor

    @property
    def searches_per_prompt(self) -> int:
        return self.rows_per_prompt // self.prepared_beams


def _kept_sizes(num_beams: int | None, branching_factor: int | None) -> tuple[int, int]:
    """B and G for kept rollouts. One that is not given makes up `KEPT_ROWS` rows, with G at least its default."""
    if num_beams is None:
        branching_factor = branching_factor or KEPT_BRANCHING_FACTOR
        num_beams = max(KEPT_ROWS // branching_factor, 1)
    elif branching_factor is None:
        branching_factor = max(KEPT_ROWS // num_beams, KEPT_BRANCHING_FACTOR)
    return int(num_beams), int(branching_factor)


def search_fields(config: Any) -> dict[str, Any]:
    """The config's value for each of `DEFAULTS`: checked, and defaulted where unset."""
    fields = DEFAULTS | {name: value for name in DEFAULTS if (value := getattr(config, name, None)) is not None}
    check_integer("branching_factor", fields["branching_factor"], least=1)
    check_integer("rollout_length", fields["rollout_length"], least=0)
    check_flags(keep_rollouts=fields["keep_rollouts"], output_trace=fields["output_trace"])
    return {name: type(DEFAULTS[name])(value) for name, value in fields.items()}


def prepare_search(
    model: Any,
    scorer: Any,
    passed: Any,
    keywords: dict[str, Any],
    options: Mapping[str, Any],
    prepare: Callable[..., Any],
) -> tuple[Any, dict[str, Any], Settings]:
    """The config, the model's inputs and the settings of a call with a scorer. Raises unless they can be honoured.

    `prepare` is the model's `_prepare_generation_config`, for the config that was `passed` and the call's `keywords`.
    `options` are the call's other arguments, such as its streamer.
    """

    def first_given(name: str, default: Any) -> Any:
        values = keywords.get(name), getattr(passed, name, None), getattr(model.generation_config, name, None)
        return next((value for value in values if value is not None), default)

    check_flags(keep_rollouts=(keeps := first_given("keep_rollouts", False)))
    num_beams = first_given("num_beams", None)
    if num_beams == 1 and not (choice(passed, "num_beams", keywords) or choice(model.generation_config, "num_beams")):
        num_beams = None  # a pipeline or a trainer has filled it in
    if keeps and choice(passed, "do_sample", keywords) is False:
        raise conflict("`do_sample=False`, since it samples its rollouts", option="keep_rollouts")
    if keeps:  # then `generate` has to prepare for sampling with one beam
        keywords.update(num_beams=1, do_sample=True)
    config, model_kwargs = prepare(passed, **keywords)
    vars(config).update({name: model_kwargs.pop(name) for name in DEFAULTS if name in model_kwargs})
    config.keep_rollouts, config.do_sample = keeps, search_samples(passed, keywords)
    _check_call(model, scorer, config, {**model_kwargs, **options})
    settings = Settings.of(scorer, config, num_beams if keeps else config.num_beams)
    if options.get("streamer") is not None:
        check_streaming(settings, num_prompts=1)
    with ended_on_error(options.get("streamer")):
        scorer.check(GeneratorInfo(model, options.get("tokenizer")), None)
    return config, model_kwargs, settings


def check_spelling(names: Iterable[str]) -> None:
    """Raise on a keyword of the search with its underscores misplaced, which configs and pipelines would swallow."""
    for name in names:
        if (right := _SPELLINGS.get(name.replace("_", ""), name)) != name:
            raise ValueError(f"There is no option `{name}`. Did you mean `{right}`?")


def check_keywords(kwargs: dict[str, Any], custom_generate: Any = None) -> None:
    """Raise if the keywords of a call size a search without a scorer, or send the scorer where it would be lost."""
    check_spelling(kwargs)
    if kwargs.get("roll_out_scorer") is None:
        for name in DEFAULTS:
            if kwargs.get(name) is not None and kwargs[name] is not False:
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
    if "image" not in model.input_modalities and (media := media_in(options)):
        raise refusal(f"`{media[0]}`", "It takes text and images only.")

    # PEFT swaps in a method of its own wrapper, and passes per-row adapter options through hooks.
    peft = getattr(getattr(model.prepare_inputs_for_generation, "__self__", None), "active_peft_config", None)
    if getattr(peft, "is_prompt_learning", False):
        raise refusal("prompt tuning or prefix tuning", "LoRA adapters work.")
    for module in model.modules():
        if "recurrent_states" in vars(module):
            raise refusal(f"{name}, which keeps its state outside the cache", "Use another model.")
        for hook in list(module._forward_pre_hooks.values()):  # a trace in another thread may add one
            if keys := {"adapter_names", "alora_offsets"} & getattr(hook, "keywords", {}).keys():
                raise refusal(f"PEFT's `{keys.pop()}`", "Use one plain adapter for the whole batch.")


def _check_call(model: Any, scorer: Any, config: Any, options: dict[str, Any]) -> None:
    if not isinstance(scorer, RolloutScorer):
        raise TypeError(
            f"`roll_out_scorer` has to be an instance of RolloutScorer, but is {scorer!r}. "
            "Subclass RolloutScorer, or wrap a function in TextScorer."
        )
    check_settings(scorer)
    check_forkable(model, options)
    if config.use_cache is False and media_in(options):
        raise conflict("images and `use_cache=False`", "Use the cache.")
    for name, off in _OTHER_METHODS.items():
        if options.get(name, getattr(config, name, None)) not in (None, off):
            raise conflict(f"`{name}`, which asks for another decoding method")
    check_keywords({"roll_out_scorer": scorer, "cache_implementation": config.cache_implementation})


@contextmanager
def ended_on_error(streamer: Any) -> Iterator[None]:
    """If the block raises, the streamer is ended, so that a thread which reads from it does not wait for ever."""
    try:
        yield
    except BaseException:
        if streamer is not None:
            streamer.end()
        raise


def check_streaming(settings: Settings, num_prompts: int) -> None:
    """Raise unless a streamer can follow the call: its texts grow in step, or there is only one."""
    if (settings.keep_rollouts or settings.num_beams > 1) and num_prompts * settings.num_return_sequences > 1:
        raise conflict("a `streamer` and several prompts or sequences", "Stream one at a time.")


def check_length(model: Any, input_ids: torch.Tensor, model_kwargs: dict[str, Any], max_new_tokens: int) -> None:
    """Raise if the text could outgrow dynamic rotary embeddings, whose module would remember the longest rollout."""
    limit = fixed_rotary_length(model.config.get_text_config(decoder=True), kinds=("dynamic",))
    inputs = [input_ids, model_kwargs.get("inputs_embeds"), model_kwargs.get("attention_mask")]
    length = max(each.shape[1] for each in inputs[: 1 if model.config.is_encoder_decoder else 3] if each is not None)
    if length + max_new_tokens - 1 > limit:
        raise conflict(f"dynamic RoPE beyond {limit:,} positions", "Shorten the prompt or lower `max_new_tokens`.")


def check_cache(model: Any, config: Any, model_kwargs: dict[str, Any], option: str = "roll_out_scorer") -> None:
    """Raise if the cache cannot be widened, or leaves none of the prompt to read: that would be read a second time."""
    cache, mask = model_kwargs.get("cache"), model_kwargs.get("attention_mask")
    if any(isinstance(layer, cache_utils.StaticCompressedLayer) for layer in decoder_layers(cache)):
        raise conflict("a static cache of compressed layers", "Use the default cache.", option)
    length = getattr(config, "_mask_length", math.inf) if mask is None else mask.shape[1]
    if cache is not None and not model.config.is_encoder_decoder and cache.get_seq_length() >= length:
        raise conflict(
            f"a cache that holds {int(cache.get_seq_length())} tokens, for a prompt of {length}",
            "Crop it to fewer than the prompt has, or pass an attention mask that covers both.",
            option,
        )


def check_media(model: Any, ids: torch.Tensor, model_kwargs: dict[str, Any], option: str = "roll_out_scorer") -> None:
    """Raise unless the prompts' pass is the only one that reads their images, since later ones have other rows."""
    if not media_in(model_kwargs):
        return
    if needed := media_in(model.prepare_inputs_for_generation(ids, next_sequence_length=1, **model_kwargs)):
        raise conflict(f"`{needed[0]}`, which {type(model).__name__} reads in every pass", "Pass text alone.", option)


def check_contrastive(model: Any, config: Any, options: dict[str, Any]) -> None:
    if config.penalty_alpha > 1:
        raise ValueError(f"`penalty_alpha` has to be a float in the [0, 1] interval, but is {config.penalty_alpha!r}.")
    check_forkable(model, options, option="penalty_alpha")
    if (passed := options.get("cache")) is not None and passed.get_seq_length():
        raise conflict("a filled cache, which holds no hidden states", "Pass the whole text.", option="penalty_alpha")
    check_cache(model, config, options, option="penalty_alpha")
    layers = decoder_layers(passed)
    if any(type(layer) is cache_utils.StaticLayer and layer.max_cache_len < config.max_length for layer in layers):
        raise conflict("a static cache that has no room for the last token", "Enlarge it.", option="penalty_alpha")
