"""The decoding methods that `generate` calls. They only wire its arguments to a strategy, and that to the output."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from ..kv.caches import restored_on_error
from ..kv.choose import cache_for_compiling, choose_runner
from ..kv.devices import pace_of
from ..kv.positions import deepest_nodes
from ..kv.protocol import Needs
from ..kv.rows import Rows
from ..kv.tree import Tree
from ..scorers.contract import RolloutScorer
from ..scorers.generator import Batch, GeneratorInfo
from .extend import Extender
from .judge import Judge, blank_rollouts
from .output import Recorder
from .rules import Endings, Processors
from .settings import Settings, check_cache, check_contrastive, check_length, check_streaming, ended_on_error
from .strategies.contrastive import contrastive_steps
from .strategies.greedy_rollouts import GreedyRolloutSearch
from .strategies.kept_rollouts import KeptRolloutSearch
from .trace import Tracer

_MAX_FAN_OUT = 64  # the most next tokens that the tree keeps for a node


def rollout_search(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    roll_out_scorer: RolloutScorer,
    inputs_tensor: torch.Tensor,
    tokenizer: Any = None,
    streamer: Any = None,
    synced_gpus: bool = False,
    pipeline_batch: Batch | None = None,
    **model_kwargs: Any,
) -> Any:
    """`inputs_tensor` is the call's input, before `generate` repeated each of its rows."""
    settings = Settings.of(generation_config)
    prompt_ids = input_ids[:: settings.rows_per_prompt]
    keeps = settings.keep_rollouts
    tracer = Tracer(model) if settings.output_trace else None
    endings = Endings(stopping_criteria, prompt_ids, keeps, tracer)
    settings = replace(settings, rollout_length=min(settings.rollout_length, endings.max_new_tokens))
    batch = pipeline_batch or Batch(offset=0, total=len(prompt_ids))
    generator = GeneratorInfo(model, tokenizer)
    scored_ids = inputs_tensor if model.config.is_encoder_decoder else prompt_ids
    blank = blank_rollouts(scored_ids, model_kwargs.get("attention_mask"), generator, batch.offset)

    with (
        _call(streamer, model_kwargs),
        generator._searching(batch, [blank.prompt(index) for index in range(len(prompt_ids))]),
        tracer.counting() if tracer else nullcontext(),
    ):
        processors = Processors(logits_processor, prompt_ids, settings.prepared_beams, settings.rows_per_prompt, keeps)
        if streamer is not None:
            check_streaming(settings, len(inputs_tensor))
        roll_out_scorer.check(generator, batch.total)
        check_length(model, input_ids, model_kwargs, endings.max_new_tokens)
        check_cache(model, generation_config, model_kwargs)

        compiled = _compiled_call(model, generation_config, model_kwargs, tracer)
        if compiled is not None:
            model_kwargs["cache"] = cache_for_compiling(model, model_kwargs["cache"], generation_config, keeps)
        prompts = Rows.prefill(model, input_ids, generation_config, model_kwargs, settings.rows_per_prompt)
        fan_out = 0 if keeps else min(settings.branching_factor, prompts.logits.shape[1], _MAX_FAN_OUT)
        tree = Tree(len(prompt_ids), fan_out)
        recorder = Recorder(prompts, tree, generation_config, model_kwargs, streamer, tracer)
        judge = Judge(roll_out_scorer, tree, blank, recorder.pad, tracer)
        needs = Needs(
            max_new_tokens=endings.max_new_tokens,
            texts=settings.texts_per_prompt,
            branches=settings.branches_per_prompt,
            lookahead=settings.rollout_length,
            internals=recorder.wants_internals,
            in_lockstep=keeps,
            compiled=compiled,
        )
        with _extender(recorder, processors, endings, needs) as extender:
            strategy = KeptRolloutSearch if keeps else GreedyRolloutSearch
            results = strategy(settings, extender, judge, recorder).run()
        trace = tracer.finish(tree, results.nodes, extender, judge.scored) if tracer else None
        return recorder.beam_output(results, trace)


def contrastive_search(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    tokenizer: Any = None,
    streamer: Any = None,
    synced_gpus: bool = False,
    **model_kwargs: Any,
) -> Any:
    config = generation_config
    check_contrastive(model, config, {**model_kwargs, "synced_gpus": synced_gpus})
    mask = model_kwargs.get("decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask")

    config.prefill_chunk_size = None  # chunks would return the last one's hidden states only
    with _call(streamer, model_kwargs):
        prompts = Rows.prefill(model, input_ids, config, {**model_kwargs, "output_hidden_states": True}, copies=1)
        recorder = Recorder(prompts, Tree(len(input_ids), fan_out=0), config, model_kwargs, streamer)
        processors = Processors(logits_processor, input_ids, num_beams=1, rows_per_prompt=1)
        endings = Endings(stopping_criteria, input_ids)
        needs = Needs(
            endings.max_new_tokens, config.top_k, config.top_k, lookahead=0, internals=recorder.wants_internals
        )
        with _extender(recorder, processors, endings, needs) as extender:
            padding = None if mask is None else mask == 0
            sequences = contrastive_steps(config.penalty_alpha, config.top_k, padding, extender, recorder)
        return recorder.plain_output(sequences)


@contextmanager
def _call(streamer: Any, model_kwargs: dict[str, Any]) -> Iterator[None]:
    """Looks after what the caller has lent, whether the search returns or raises."""
    with ended_on_error(streamer), restored_on_error(model_kwargs.get("cache")):
        yield
    if streamer is not None:
        streamer.end()


def _compiled_call(model: Any, config: Any, model_kwargs: dict[str, Any], tracer: Tracer | None) -> Any:
    """What `generate`'s own sampling would run each pass with, if that is compiled."""
    if not model._valid_auto_compile_criteria(model_kwargs, config):
        return None
    forward = model.get_compiled_call(config.compile_config)
    return tracer.counted(forward) if tracer else forward


@contextmanager
def _extender(recorder: Recorder, processors: Processors, endings: Endings, needs: Needs) -> Iterator[Extender]:
    prompts, tree = recorder.prompts, recorder.tree
    deepest = deepest_nodes(prompts, endings.max_new_tokens)
    runner = choose_runner(prompts, tree, needs)
    with closing(runner):
        yield Extender(tree, runner, processors, endings, deepest, pace_of(prompts.model.device))
