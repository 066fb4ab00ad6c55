"""The warper alone, beside upstream's."""

import itertools

import torch
import transformers as hf

import adaroll

from . import common

WARPERS = {
    "ada": adaroll.AdaptiveLogitsWarper(5e-4),
    "top-k": hf.TopKLogitsWarper(50),
    "top-p": hf.TopPLogitsWarper(0.95),
    "min-p": hf.MinPLogitsWarper(0.05),
}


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


def time_warpers(model, tokenizer, prompts, row_counts, vocabularies, repeats):
    """Yields a results row for each shape and warper."""
    for vocabulary in vocabularies:
        logits = real_logits(model, tokenizer, prompts, max(*row_counts, 16), vocabulary)
        for rows in row_counts:
            batches = logits[: max(rows, 16 // rows * rows)].split(rows)
            seconds = {name: [] for name in WARPERS}
            for _, (name, warper) in itertools.product(range(repeats + 1), WARPERS.items()):
                start = common.clock()
                for batch in batches:
                    warper(None, batch)
                seconds[name].append((common.clock() - start) / len(batches))
            for name, samples in seconds.items():
                yield {"warper": name, "rows": rows, "vocabulary": vocabulary, "seconds": samples[1:]}
