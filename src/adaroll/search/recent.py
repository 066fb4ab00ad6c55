"""A bounded memory of whole rows of logits."""

import numpy as np
import torch

from ..kv.devices import upload

_BYTES = 1 << 26


class RecentLogits:
    """A ring of the latest rows. It saves a real step its own pass, if that needs more than the tree's few tokens."""

    def __init__(self, like: torch.Tensor):
        self.rows = like.new_empty(min(max(_BYTES // like[0].nbytes, 1), 1024), like.shape[1])
        self.serials = np.zeros(len(self.rows), np.int64)
        self.end = 0

    def put(self, logits: torch.Tensor) -> slice:
        """Keep as many of the first rows as fit. Returns their places, which `label` has to be told next."""
        count = min(len(logits), len(self.rows))
        start = self.end if self.end + count <= len(self.rows) else 0
        self.end = start + count
        self.rows[start : self.end] = logits[:count]
        return slice(start, self.end)

    def label(self, places: slice, serials: np.ndarray) -> None:
        self.serials[places] = serials[: places.stop - places.start]

    def get(self, serials: np.ndarray) -> torch.Tensor | None:
        """The rows of the nodes with these serials, unless one is gone."""
        matches = serials[:, None] == self.serials
        return self.rows[upload(matches.argmax(1), self.rows.device)] if matches.any(1).all() else None
