"""The warper that adaroll exports: the plain one, with stricter checks and a faster path on a CPU."""

import math
from numbers import Real

import numpy as np
import torch
from transformers import TopKLogitsWarper

from . import adaptive
from .scorers.contract import check_integer


class AdaptiveLogitsWarper(adaptive.AdaptiveLogitsWarper):
    __doc__ = adaptive.AdaptiveLogitsWarper.__doc__

    def __init__(self, ada: float, filter_value: float = -math.inf, min_tokens_to_keep: int = 1):
        if isinstance(ada, bool) or not isinstance(ada, (float, Real)):
            raise ValueError(f"`ada` has to be a float, such as 5e-4, but is {ada!r}")
        check_integer("min_tokens_to_keep", min_tokens_to_keep, least=1)
        super().__init__(ada, filter_value, min_tokens_to_keep)

    def __call__(self, input_ids: torch.LongTensor, scores: torch.Tensor) -> torch.Tensor:
        filters = 0 < self.ada < 1 and self.min_tokens_to_keep < scores.shape[-1]
        fits_numpy = scores.is_cpu and scores.ndim == 2 and scores.dtype.itemsize <= 4 and not scores.requires_grad
        # The plain warper's shapes do not depend on the data, so it needs no host sync and compiles to one graph.
        if filters and fits_numpy and not torch.compiler.is_compiling():
            return self._filter_likely_tokens(input_ids, scores.float().contiguous()).to(scores.dtype)
        return super().__call__(input_ids, scores)

    def _filter_likely_tokens(self, input_ids: torch.LongTensor, scores: torch.Tensor) -> torch.Tensor:
        """Works on just the tokens with p > ada. They are so few that NumPy's cheaper calls decide the time."""
        batch_size, vocab_size = scores.shape
        probs = scores.softmax(-1)
        flat = probs.numpy().ravel()
        (likely,) = (flat > self.ada).nonzero()
        logits, rows = scores.numpy().take(likely), likely // vocab_size
        counts = np.bincount(rows, minlength=batch_size)
        ranks = np.arange(1.0, max([1, *counts.tolist()]) + 1)

        # Each row's likeliest token comes first, and its padding last.
        is_real = ranks <= counts[:, None]
        p, head = np.zeros(is_real.shape), np.full(is_real.shape, -math.inf)
        p[is_real], head[is_real] = flat[likely], logits
        p.sort()
        head.sort()
        flat[likely] = 0
        tail = probs.numpy().sum(1, keepdims=True)
        passes = self._passes(p[:, ::-1], tail, ranks, vocab_size, np)
        lowest_kept = np.minimum.reduce(head[:, ::-1], axis=1, where=passes, initial=math.inf)

        flat.fill(self.filter_value)  # from here on, `probs` is the output
        flat[likely] = np.where(logits < lowest_kept[rows], self.filter_value, logits)
        if short := (counts < self.min_tokens_to_keep).nonzero()[0].tolist():
            probs[short] = TopKLogitsWarper(self.min_tokens_to_keep, self.filter_value)(input_ids, scores[short])
        return probs
