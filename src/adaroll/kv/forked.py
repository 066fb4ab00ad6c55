"""The general runner: each row gets its own copy of its parent's cache."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from .devices import free_bytes, upload
from .rows import Rows
from .runner import Runner
from .tree import NONE


class ForkedRunner(Runner):
    """Goes on from its last pass if it can. Else it reads on from the nodes that it expected, or from the prompts."""

    def __init__(self, *args: Any):
        super().__init__(*args)
        self.widest = self.pace.max_rows
        self.rows, self.held = self.prompts, self.tree.serial[[NONE]]  # the last pass, and the serial of each row
        # Rows that are only ever copied, by their depth: the rows, and their serials.
        self.bases = {0: (self.prompts, self.tree.serial[self.tree.roots])}
        self._fit_memory(self.prompts)

    def start(self, nodes: np.ndarray, passes: int) -> None:
        self.rows = self._rows_at(self.tree.parent[nodes])

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        self.rows.step(tokens)
        return self.rows.logits

    def finish(self, nodes: np.ndarray) -> None:
        self.held = self.tree.serial[nodes[-1]]

    def internals(self, rows: np.ndarray) -> dict[str, Any]:
        return self.rows.internals(rows)

    def expect(self, nodes: np.ndarray) -> None:
        self.rows, self.held = self._rows_at(nodes), self.tree.serial[[NONE]]
        self._set_base(self.rows, nodes)
        self._fit_memory(self.rows)

    def _set_base(self, rows: Rows, nodes: np.ndarray) -> None:
        self.bases = {0: self.bases[0], int(self.tree.depth[nodes[0]]): (rows, self.tree.serial[nodes])}

    def _fit_memory(self, rows: Rows) -> None:
        """Allow as many rows as fit in half of what each device has free, and at least as many as these."""
        fitting = [free_bytes(device, rows.model) // 2 // size for device, size in rows.bytes_per_row().items()]
        # A power of two, so that small changes in free memory change neither the passes nor their rounding.
        affordable = 1 << max(min(fitting, default=self.widest).bit_length() - 1, 0)
        self.pace = replace(self.pace, max_rows=min(max(affordable, len(rows.ids)), self.widest))

    def _rows_at(self, nodes: np.ndarray) -> Rows:
        """Rows that have read up to these nodes, and that may be changed."""
        if np.array_equal(self.tree.serial[nodes], self.held):
            return self.rows
        if (index := self._find(nodes, self.held)) is not None:
            return self.rows.select(index)
        self.rows = self.prompts  # frees the last pass first

        distinct, spread = np.unique(nodes, return_inverse=True)
        for depth, (base, serials) in reversed(self.bases.items()):
            if (index := self._find(self.tree.ancestors(distinct, depth), serials)) is None:
                continue
            if depth == self.tree.depth[nodes[0]]:
                return base.select(index[spread])
            rows = base.select(index)
            rows.read(upload(self.tree.continuations(distinct)[:, depth:], self.device), may_start_over=depth == 0)
            return rows if np.array_equal(nodes, distinct) else rows.select(spread)
        raise AssertionError("Every node descends from a prompt.")

    def _find(self, nodes: np.ndarray, serials: np.ndarray) -> np.ndarray | None:
        """A place in `serials` for each node, unless one is missing."""
        place_of = dict(zip(serials.tolist(), range(len(serials))))
        places = list(map(place_of.get, self.tree.serial[nodes].tolist()))
        return None if None in places else np.array(places)
