"""Attention masks that show each token of a pass its own past, wherever that lies in the cache."""

from typing import Any

import torch


class TreeMask:
    """For texts of up to `longest` tokens. `window` is the model's sliding window if they can outgrow it."""

    def __init__(self, model: Any, longest: float):
        config = model.config.get_text_config()
        self.dtype = model.dtype
        self.layer_types = set(getattr(config, "layer_types", None) or ["sliding_attention"])
        window = getattr(config, "sliding_window", None) if "sliding_attention" in self.layer_types else None
        self.window = window if window and longest > window else None

    def __call__(self, sees: torch.Tensor, distances: torch.Tensor | None) -> Any:
        """Additive, shape (rows, 1, tokens, slots). A model with two kinds of layer takes one for each.

        Both arguments have shape (rows, tokens, slots). `distances` says how far back a slot is, if there is a window.
        """
        if not self.window or distances is None:
            return self._additive(sees)
        sliding = self._additive(sees & (distances < self.window))
        if len(self.layer_types) == 1:
            return sliding
        return {"full_attention": self._additive(sees), "sliding_attention": sliding}

    def _additive(self, sees: torch.Tensor) -> torch.Tensor:
        return torch.full_like(sees, torch.finfo(self.dtype).min, dtype=self.dtype).masked_fill_(sees, 0)[:, None]
