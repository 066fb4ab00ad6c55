"""Contrastive search (Su et al., 2022, arXiv 2202.06417), which transformers now runs only as remote code."""

import math
from typing import Any

import torch
from torch.nn.functional import normalize, pad
from transformers.generation.utils import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from . import _compat
from .rollout.checks import check_forkable, conflict
from .rollout.output import Recorder
from .rollout.rows import Rows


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
    config, alpha, is_encoder_decoder = (
        generation_config,
        generation_config.penalty_alpha,
        model.config.is_encoder_decoder,
    )
    if alpha > 1:
        raise ValueError(f"`penalty_alpha` has to be a float in the [0, 1] interval, but is {alpha!r}.")
    check_forkable(model, {**model_kwargs, "synced_gpus": synced_gpus}, option="penalty_alpha")
    if (cache := model_kwargs.get(_compat.cache_keyword())) is not None and cache.get_seq_length():
        raise conflict("a filled cache, which holds no hidden states", "Pass the whole text.", option="penalty_alpha")

    def directions(rows: Rows) -> torch.Tensor:
        states = rows.outputs.decoder_hidden_states if is_encoder_decoder else rows.outputs.hidden_states
        return normalize(states[-1].to(input_ids.device, torch.float32), dim=-1)

    recorder = Recorder(model, config, model_kwargs)
    config.prefill_chunk_size = None  # chunks would return the last one's hidden states only
    rows = Rows.prefill(model, input_ids, config, {**model_kwargs, "output_hidden_states": True}, copies=1)
    context = directions(rows)  # (batch, length, hidden)
    mask = model_kwargs.get("decoder_attention_mask" if is_encoder_decoder else "attention_mask")
    padding = torch.zeros_like(context[..., 0], dtype=torch.bool) if mask is None else mask == 0
    batch = torch.arange(len(input_ids), device=input_ids.device)
    ended = torch.zeros_like(batch, dtype=torch.bool)

    while not ended.all():
        scores = logits_processor(input_ids, rows.logits.clone())
        recorder.record(scores, rows.logits, rows.outputs, batch.tolist())
        probs, tokens = scores.softmax(-1).topk(min(config.top_k, scores.shape[-1]))  # (batch, k)
        rows = rows.select(batch.repeat_interleave(tokens.shape[1]).tolist())
        rows.step(tokens.flatten().tolist())

        candidates = directions(rows)[:, -1].unflatten(0, tokens.shape)  # (batch, k, hidden)
        similarity = (candidates @ context.mT).masked_fill(padding[:, None], -math.inf).amax(-1)
        best = ((1 - alpha) * probs - alpha * similarity).masked_fill(probs == 0, -math.inf).argmax(-1)
        rows = rows.select((batch * tokens.shape[1] + best).tolist(), with_outputs=True)
        context, padding = torch.cat([context, candidates[batch, best, None]], dim=1), pad(padding, (0, 1))

        input_ids = torch.cat([input_ids, tokens[batch, best].masked_fill(ended, recorder.pad)[:, None]], dim=1)
        ended |= stopping_criteria(input_ids, recorder.scores)
        if streamer is not None:
            streamer.put(input_ids[:, -1].cpu())
    if streamer is not None:
        streamer.end()
    output = GenerateEncoderDecoderOutput if is_encoder_decoder else GenerateDecoderOnlyOutput
    return output(sequences=input_ids, **recorder.fields) if config.return_dict_in_generate else input_ids
