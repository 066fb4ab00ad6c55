"""Adaptive decoding as a logits warper."""

import math
from numbers import Real
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessor, TopKLogitsWarper


class AdaptiveLogitsWarper(LogitsProcessor):
    r"""
    [`LogitsProcessor`] that performs adaptive decoding (Zhu et al., https://huggingface.co/papers/2402.18223). Going
    from the most likely token down, it keeps every token up to the last one that raises the model's confidence by
    more than `ada`, and the tokens tied with that one. On a very flat distribution only the top token remains.

    Args:
        ada (`float`):
            The least gain in confidence that admits a token, between 0 and 1. Smaller values keep more tokens.
            Typical values are in the 0.0005-0.01 range.
        filter_value (`float`, *optional*, defaults to -inf):
            All filtered values will be set to this float value.
        min_tokens_to_keep (`int`, *optional*, defaults to 1):
            Minimum number of tokens that cannot be filtered.

    Examples:

    ```python
    >>> import torch
    >>> from adaroll import AdaptiveLogitsWarper

    >>> scores = torch.full((1, 1000), -10.0)
    >>> scores[0, :3] = torch.tensor([4.0, 3.0, 2.0])
    >>> AdaptiveLogitsWarper(5e-4)(None, scores)[0, :5]
    tensor([4., 3., 2., -inf, -inf])

    ```
    """

    supports_continuous_batching = True

    def __init__(self, ada: float, filter_value: float = -float("Inf"), min_tokens_to_keep: int = 1):
        if isinstance(ada, bool) or not isinstance(ada, (float, Real)) or not 0 <= ada <= 1:
            raise ValueError(f"`ada` has to be a float in the [0, 1] interval, such as 5e-4, but is {ada!r}")
        if isinstance(min_tokens_to_keep, bool) or not isinstance(min_tokens_to_keep, int) or min_tokens_to_keep < 1:
            raise ValueError(f"`min_tokens_to_keep` has to be a positive integer, but is {min_tokens_to_keep!r}")

        self.ada = float(ada)
        self.filter_value = filter_value
        self.min_tokens_to_keep = min_tokens_to_keep

    def __call__(self, input_ids: torch.LongTensor, scores: torch.Tensor) -> torch.Tensor:
        if self.ada in (0, 1) or self.min_tokens_to_keep >= scores.shape[-1]:
            return scores
        # A token's gain is at most its probability, so only the fewer than 1 / ada tokens with p > ada can pass.
        probs = scores.detach().softmax(-1, dtype=torch.float32)
        if scores.is_cpu and scores.ndim == 2 and not torch.compiler.is_compiling():
            return self._filter_likely_tokens(input_ids, scores, probs)

        # A head of fixed size needs no host sync, and no shape depends on the data.
        size = max(int(min(1 / self.ada, scores.shape[-1] - 1)), self.min_tokens_to_keep)
        head, tokens = scores.topk(size)
        p = probs.gather(-1, tokens).to(torch.float32 if scores.is_mps else torch.float64)
        tail = probs.scatter_(-1, tokens, 0).sum(-1, keepdim=True)
        ranks = torch.arange(1, size + 1, dtype=p.dtype, device=p.device)
        passes = self._passes(p, tail, ranks, scores.shape[-1], torch.log)
        return torch.where(scores < torch.where(passes, head, math.inf).amin(-1, True), self.filter_value, scores)

    def _filter_likely_tokens(
        self, input_ids: torch.LongTensor, scores: torch.Tensor, probs: torch.Tensor
    ) -> torch.Tensor:
        """Works on just the tokens with p > ada. They are so few that NumPy's cheaper calls decide the time."""
        batch_size, vocab_size = scores.shape
        all_p = probs.numpy().ravel()
        (likely,) = (all_p > self.ada).nonzero()
        index, rows = torch.from_numpy(likely), likely // vocab_size
        logits = scores.take(index)
        values = logits.detach().double().numpy()
        counts = np.bincount(rows, minlength=batch_size)
        ranks = np.arange(1.0, counts.max(initial=1) + 1)

        # Negated, so that an ascending sort puts each row's likeliest token first and its padding last.
        real = ranks <= counts[:, None]
        p, head = np.zeros(real.shape), np.full(real.shape, math.inf)
        p[real], head[real], all_p[likely] = -all_p[likely], -values, 0
        p.sort()
        head.sort()
        passes = self._passes(-p, probs.sum(-1, keepdim=True).numpy(), ranks, vocab_size, np.log)
        dropped = -values > head.max(-1, where=passes, initial=-math.inf)[rows]

        output = probs.to(scores.dtype).fill_(self.filter_value)
        output.view(-1)[index] = logits.masked_fill(torch.from_numpy(dropped), self.filter_value)
        if short := (counts < self.min_tokens_to_keep).nonzero()[0].tolist():
            output[short] = TopKLogitsWarper(self.min_tokens_to_keep, self.filter_value)(input_ids, scores[short])
        return output

    def _passes(self, p: Any, tail: Any, ranks: Any, vocab_size: int, log: Any) -> Any:
        """Whether each of `ranks` is admitted. `p` holds their probabilities, and `tail` the sum of all others.

        Takes tensors or arrays. The gain is a small difference of large terms, so it needs float64, and the mass
        after each rank has to come from `tail`: softmax's rounding is too coarse to subtract from 1.
        """
        tiny = 1e-30  # stands in for 0, whose logarithm is undefined
        mass = p.cumsum(-1)
        total = mass[..., -1:] + tail
        p, after = p / total + tiny, (total - mass) / total + tiny
        before, left = after + p, vocab_size - ranks
        gain = p * log(p) + after * log(after / (left + tiny)) - before * log(before / (left + 1))
        return (gain > self.ada * math.log(vocab_size)) & (left > 0) | (ranks <= self.min_tokens_to_keep)
