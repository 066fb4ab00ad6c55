"""Contrastive search (Su et al., 2022, arXiv 2202.06417), which transformers now runs only as remote code."""

import math
from typing import Any

import torch
from torch.nn.functional import normalize, pad
from transformers.generation.utils import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from . import _compat
from .rollout.checks import check_forkable, conflict
from .rollout.forked import ForkedCache
from .rollout.node import Node
from .rollout.output import Recorder
from .rollout.rows import Rows
from .rollout.shared import SharedCache, can_share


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
    """Of the `top_k` likeliest tokens, pick the highest `(1 - alpha) * p - alpha * similarity to the context`."""
    config, alpha = generation_config, generation_config.penalty_alpha
    is_encoder_decoder = model.config.is_encoder_decoder
    if alpha > 1:
        raise ValueError(f"`penalty_alpha` has to be a float in the [0, 1] interval, but is {alpha!r}.")
    check_forkable(model, {**model_kwargs, "synced_gpus": synced_gpus}, option="penalty_alpha")
    if (passed := model_kwargs.get(_compat.cache_keyword())) is not None and passed.get_seq_length():
        raise conflict("a filled cache, which holds no hidden states", "Pass the whole text.", option="penalty_alpha")

    def directions(states: torch.Tensor) -> torch.Tensor:
        return normalize(states.to(input_ids.device, torch.float32), dim=-1)

    recorder = Recorder(model, config, model_kwargs)
    config.prefill_chunk_size = None  # chunks would return the last one's hidden states only
    prompts = Rows.prefill(model, input_ids, config, {**model_kwargs, "output_hidden_states": True}, copies=1)
    batch, steps = list(range(len(input_ids))), stopping_criteria.max_length - input_ids.shape[1]
    shares = can_share(prompts, steps) and not config.output_hidden_states
    cache = SharedCache(prompts, batch, config.top_k, steps) if shares else ForkedCache(prompts, batch, config.top_k)

    nodes, logits, outputs = [Node(row) for row in batch], prompts.logits, prompts.outputs
    context = directions(prompts.hidden_states)  # (batch, length, hidden)
    mask = model_kwargs.get("decoder_attention_mask" if is_encoder_decoder else "attention_mask")
    padding = torch.zeros_like(context[..., 0], dtype=torch.bool) if mask is None else mask == 0
    ended = torch.zeros_like(padding[:, 0])

    while not ended.all():
        scores = logits_processor(input_ids, logits.clone())
        recorder.record(scores, logits, outputs, batch)
        probs, tokens = scores.softmax(-1).topk(min(config.top_k, scores.shape[-1]))  # (batch, k)
        families = [[node.child(token) for token in row] for node, row in zip(nodes, tokens.tolist())]
        cache.run([child for family in families for child in family])

        candidates = directions(cache.hidden_states()).unflatten(0, tokens.shape)  # (batch, k, hidden)
        similarity = (candidates @ context.mT).masked_fill(padding[:, None], -math.inf).amax(-1)
        best = ((1 - alpha) * probs - alpha * similarity).masked_fill(probs == 0, -math.inf).argmax(-1)
        nodes = [family[place] for family, place in zip(families, best.tolist())]
        logits, outputs = cache.advance(nodes)
        context, padding = torch.cat([context, candidates[batch, best, None]], dim=1), pad(padding, (0, 1))

        input_ids = torch.cat([input_ids, tokens[batch, best].masked_fill(ended, recorder.pad)[:, None]], dim=1)
        ended |= stopping_criteria(input_ids, recorder.scores)
        if streamer is not None:
            streamer.put(input_ids[:, -1].cpu())
    if streamer is not None:
        streamer.end()
    output = GenerateEncoderDecoderOutput if is_encoder_decoder else GenerateDecoderOnlyOutput
    return output(sequences=input_ids, **recorder.fields) if config.return_dict_in_generate else input_ids
