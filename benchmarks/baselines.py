"""Best-of-N, the rival of steered search, and a scorer wrapper that counts."""

import torch

from adaroll import GeneratorInfo, Rollouts, RolloutScorer

from .common import generated


def best_of_n(model, tokenizer, inputs, scorer, n, **options):
    """For each prompt, the one of `n` samples that the scorer likes best. Sampling is upstream's default."""
    sequences = model.generate(**inputs, do_sample=True, num_return_sequences=n, **options)
    tokens, lengths = generated(model, inputs, sequences)
    prompts = torch.arange(len(inputs["input_ids"]), device=tokens.device)
    rollouts = Rollouts(
        tokens,
        lengths,
        torch.ones_like(lengths, dtype=torch.bool),
        prompts.repeat_interleave(n),
        inputs["input_ids"],
        inputs["attention_mask"],
        GeneratorInfo(model, tokenizer),
    )
    return sequences[prompts * n + scorer.score(rollouts).view(-1, n).argmax(1).to(prompts.device)]


class Counted(RolloutScorer):
    """Counts the rows that `scorer` is asked about. `bounded=False` hides `max_score`, so none is skipped."""

    def __init__(self, scorer, bounded=True):
        self.scorer, self.weight, self.rows = scorer, scorer.weight, 0
        if bounded:
            self.max_score = scorer.max_score

    def score(self, rollouts):
        self.rows += len(rollouts.lengths)
        return self.scorer.score(rollouts)
