"""The warper alone beside upstream's, as workloads for `targets.run`."""

import functools

import torch
import transformers as hf

import adaroll

from . import common


@torch.no_grad()
def real_logits(model, tokenizer, prompts, rows, vocabulary):
    """The model's logits along its own samples, cut to `vocabulary` or widened with their least likely half."""
    torch.manual_seed(0)
    options = {"do_sample": True, "min_new_tokens": 8, "max_new_tokens": 8, "return_dict_in_generate": True}
    logits = torch.cat(
        model.generate(**common.encode(model, tokenizer, prompts[:8]), output_logits=True, **options).logits
    )
    unlikely = logits.minimum(logits.median(-1, keepdim=True).values)
    logits = torch.cat([logits] + [unlikely] * (vocabulary // logits.shape[1]), dim=1)
    return logits[torch.arange(rows) % len(logits), :vocabulary].contiguous()


def warper_workloads(model, tokenizer, prompts, vocabularies):
    def warp(warper, batches):
        for logits in batches:
            warper(None, logits)

    ada = adaroll.AdaptiveLogitsWarper(5e-4)
    for vocabulary in vocabularies:
        logits = real_logits(model, tokenizer, prompts, 64, vocabulary)
        for rows in 1, 32:
            top_k = "top-k", hf.TopKLogitsWarper(50), 0.9 if (rows, vocabulary) == (1, 50_257) else 1
            for name, other, limit in top_k, ("top-p", hf.TopPLogitsWarper(0.95), 0.1):
                pair = ([functools.partial(warp, warper, logits.split(rows))] for warper in (ada, other))
                yield f"Warper, {rows} x {vocabulary:,} / {name}", limit, *pair
