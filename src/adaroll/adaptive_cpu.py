"""The warper that adaroll exports: the plain one, with stricter checks and a faster path on a CPU."""

import math
from numbers import Real
from typing import Any

import numpy as np
import torch
from transformers import TopKLogitsWarper

from . import adaptive
from .scorers.contract import check_integer


class _Array(np.ndarray):
    """An array with the one method of a tensor that the gain needs and NumPy lacks."""

    def log(self) -> Any:
        return np.log(self)


class AdaptiveLogitsWarper(adaptive.AdaptiveLogitsWarper):
    __doc__ = adaptive.AdaptiveLogitsWarper.__doc__

    def __init__(self, ada: float, filter_value: float = -math.inf, min_tokens_to_keep: int = 1):
        if isinstance(ada, bool) or not isinstance(ada, (float, Real)):
            raise ValueError(f"`ada` has to be a float, such as 5e-4, but is {ada!r}")
        check_integer("min_tokens_to_keep", min_tokens_to_keep, least=1)
        super().__init__(ada, filter_value, min_tokens_to_keep)

    def __call__(self, input_ids: torch.LongTensor, scores: torch.Tensor) -> torch.Tensor:
        filters = 0 < self.ada < 1 and self.min_tokens_to_keep < scores.shape[-1]
        # The plain warper's shapes do not depend on the data, so it needs no host sync and compiles to one graph.
        if filters and scores.is_cpu and scores.ndim == 2 and not torch.compiler.is_compiling():
            return self._filter_likely_tokens(input_ids, scores)
        return super().__call__(input_ids, scores)

    def _filter_likely_tokens(self, input_ids: torch.LongTensor, scores: torch.Tensor) -> torch.Tensor:
        """Works on just the tokens with p > ada. They are so few that NumPy's cheaper calls decide the time."""
        batch_size, vocab_size = scores.shape
        probs = scores.detach().softmax(-1, dtype=torch.float32)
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
        passes = np.asarray(self._passes((-p).view(_Array), probs.sum(-1, keepdim=True).numpy(), ranks, vocab_size))
        dropped = -values > head.max(-1, where=passes, initial=-math.inf)[rows]

        output = probs.to(scores.dtype).fill_(self.filter_value)
        output.view(-1)[index] = logits.masked_fill(torch.from_numpy(dropped), self.filter_value)
        if short := (counts < self.min_tokens_to_keep).nonzero()[0].tolist():
            output[short] = TopKLogitsWarper(self.min_tokens_to_keep, self.filter_value)(input_ids, scores[short])
        return output
