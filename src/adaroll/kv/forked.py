"""The general runner: each row gets its own copy of its parent's cache."""

from typing import Any

import numpy as np
import torch

from .devices import free_bytes, upload
from .rows import Rows
from .tree import Tree


class _Level:
    """Rows of one length, and which node each stands for."""

    def __init__(self, rows: Rows, nodes: np.ndarray, tree: Tree):
        self.rows = rows
        self.tree = tree
        self._order = tree.serial[nodes].argsort()
        self._serials = tree.serial[nodes][self._order]

    def find(self, nodes: np.ndarray) -> np.ndarray:
        """The row of each node, or -1."""
        serials = self.tree.serial[nodes]
        places = np.minimum(self._serials.searchsorted(serials), len(self._serials) - 1)
        return np.where(self._serials[places] == serials, self._order[places], -1)

    def select(self, index: np.ndarray, in_place: bool) -> Rows:
        if in_place and len(index) == len(self._order) and (index == np.arange(len(index))).all():
            return self.rows
        return self.rows.select(upload(index, self.rows.ids.device))


class ForkedRunner:
    """Holds the committed nodes and those of the last pass. A run's nodes are all children of the one or the other."""

    remembers = False
    runs_all_rows = False

    def __init__(self, prompts: Rows, tree: Tree, max_rows: int):
        self.tree = tree
        self.widest = max_rows
        self.committed = self.last = _Level(prompts, tree.roots, tree)
        self.rows = prompts  # of the current run
        self.affordable: int | None = None

    @property
    def max_rows(self) -> int:
        """As many as fit in half of what each device has free, and at least as many as are committed."""
        if self.affordable is None:
            rows = self.committed.rows
            fitting = [free_bytes(device, rows.model) // 2 // size for device, size in rows.bytes_per_row().items()]
            # A power of two, so that small changes in free memory change neither the passes nor their rounding.
            self.affordable = max(1 << max(min(fitting, default=self.widest).bit_length() - 1, 0), len(rows.ids))
        return min(self.affordable, self.widest)

    def holds(self, nodes: np.ndarray) -> np.ndarray:
        return np.full(len(nodes), (self.last.find(nodes) >= 0).all())

    def start(self, nodes: np.ndarray, sizes: list[int]) -> None:
        parents = self.tree.parent[nodes]
        index = self.committed.find(parents)
        if index[0] >= 0:
            self.last, self.rows = self.committed, self.committed.rows  # frees the last run first
        else:
            index = self.last.find(parents)
        self.rows = self.last.select(index, in_place=self.last is not self.committed)
        self.last = self.committed

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        if len(tokens) < len(self.rows.ids):
            self.rows = self.rows.select(torch.arange(len(tokens), device=tokens.device))
        self.rows.step(tokens)
        return self.rows.logits

    def finish(self, nodes: list[np.ndarray]) -> None:
        self.last = _Level(self.rows, nodes[-1], self.tree)

    def commit(self, nodes: np.ndarray) -> None:
        self.rows = self.last.select(self.last.find(nodes), in_place=True)
        self.committed = self.last = _Level(self.rows, nodes, self.tree)
        self.affordable = None

    def hidden_states(self) -> torch.Tensor:
        return self.rows.hidden_states[:, -1]

    def internals(self, rows: np.ndarray) -> dict[str, Any]:
        return self.rows.internals(rows)

    def close(self) -> None:
        pass
