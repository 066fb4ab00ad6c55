"""The entry point that `generate(custom_generate=...)` calls."""

from transformers import StoppingCriteriaList, StopStringCriteria

from adaroll import (
    BanRolloutScorer,
    ClassifierRolloutScorer,
    JudgeRolloutScorer,
    KeywordRolloutScorer,
    RewardRolloutScorer,
    RolloutScorer,
    TextScorer,
)
from adaroll.search.generate import rollout_search
from adaroll.search.settings import DEFAULTS, check_keywords, prepare_search


def _adopted(scorer):
    """Any object with a `score` method will do, since this module's base class is awkward to import."""
    if isinstance(scorer, RolloutScorer | type) or not callable(getattr(scorer, "score", None)):
        return scorer
    members = {name: staticmethod(getattr(scorer, name)) for name in ("score", "check") if hasattr(scorer, name)}
    members |= {name: getattr(scorer, name) for name in RolloutScorer.__annotations__ if hasattr(scorer, name)}
    return type(type(scorer).__name__, (RolloutScorer,), members)()


def generate(model, generation_config=None, stopping_criteria=None, assistant_model=None, streamer=None, **kwargs):
    """Check the call, let `model.generate` prepare the inputs, and decode with rollouts."""
    check_keywords(kwargs)
    scorer = _adopted(kwargs.pop("roll_out_scorer", None))
    arguments = "inputs logits_processor prefix_allowed_tokens_fn negative_prompt_ids negative_prompt_attention_mask"
    forwarded = {name: kwargs.pop(name, None) for name in arguments.split()}
    mode = model._extract_generation_mode_kwargs(
        None, kwargs, kwargs.pop("synced_gpus", None), assistant_model, streamer
    )

    prepare = model._prepare_generation_config
    config, _, settings = prepare_search(model, scorer, generation_config, kwargs, mode, prepare)
    kwargs = {name: value for name, value in kwargs.items() if name not in DEFAULTS} | {"do_sample": config.do_sample}

    # `generate` hands a callable neither the tokenizer nor the streamer, and cannot build stop strings for it.
    criteria = StoppingCriteriaList(stopping_criteria or [])
    if config.stop_strings is not None and "tokenizer" in mode:
        criteria.append(StopStringCriteria(mode["tokenizer"], config.stop_strings))
        kwargs["stop_strings"] = None

    def search(model, input_ids, inputs_tensor, **rest):
        if streamer is not None:
            streamer.put(input_ids[:: rest["generation_config"].num_beams].cpu())
        return rollout_search(model, input_ids, search_settings=settings, inputs_tensor=inputs_tensor, **mode, **rest)

    forwarded.update(generation_config=generation_config, stopping_criteria=criteria)
    return model.generate(custom_generate=search, **forwarded, **kwargs)


# `model.load_custom_generate` returns only this function, so the scorers ride on it.
_WITH_A_MODEL = ClassifierRolloutScorer, JudgeRolloutScorer, RewardRolloutScorer
for _scorer in RolloutScorer, BanRolloutScorer, KeywordRolloutScorer, TextScorer, *_WITH_A_MODEL:
    setattr(generate, _scorer.__name__, _scorer)
