"""The runner with fixed rows in the model's own cache, which are decoded as its sampling decodes them."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from .caches import copy_rows, keep_addresses
from .devices import upload
from .forked import ForkedRunner
from .tree import ranks


class FixedRunner(ForkedRunner):
    """Each prompt has a block of rows, and every pass runs them all, so that the model sees one shape and one cache.

    A row that no node needs runs on with junk.
    """

    is_fixed = True

    def __init__(self, *args: Any):
        super().__init__(*args)
        self.block = self.needs.branches
        self.size = len(self.tree.roots) * self.block
        self.pace = replace(self.pace, max_rows=self.size, idle_rows=self.size)
        self.addresses: list[torch.Tensor] = []
        if self.compiled and not self.needs.internals:
            self.bases[0] = self.prompts.with_rounded_source(), self.bases[0][1]

    def start(self, nodes: np.ndarray, passes: int) -> None:
        parents, prompts = self.tree.parent[nodes], self.tree.prompt[nodes]
        sources = self._find(parents, self.held)
        self.places = self._load(parents, prompts) if sources is None else self._deal(sources, prompts)
        self.places_on_device = upload(self.places, self.device)

    def _load(self, parents: np.ndarray, prompts: np.ndarray) -> np.ndarray:
        """Fill all rows anew. Returns the row of each parent."""
        places = prompts * self.block + ranks(prompts)
        layout = np.full(self.size, parents[0])
        layout.reshape(-1, self.block)[prompts] = parents[:, None]  # so that a spare row has its block's prompt
        layout[places] = parents
        self.rows = self._rows_at(layout)
        self.addresses = keep_addresses(self.rows.cache, self.addresses)
        # (rows, rows): for so many new tokens at least, two rows of a block hold the same.
        self.agreed = np.zeros((self.size, self.size), np.int64)
        return places

    def _deal(self, sources: np.ndarray, prompts: np.ndarray) -> np.ndarray:
        """The first node to ask for a row takes it over. Any other gets a copy, in a free row of its block."""
        places, is_copy = sources.copy(), ranks(sources) > 0
        if is_copy.any():
            free, prompts = np.setdiff1d(np.arange(self.size), sources), prompts[is_copy]
            places[is_copy] = free[free.searchsorted(prompts * self.block) + ranks(prompts)]
            self._copy(sources[is_copy], places[is_copy])
        return places

    def _copy(self, sources: np.ndarray, targets: np.ndarray) -> None:
        """Only the tokens since the rows last agreed."""
        depth = self.rows.ids.shape[1] - self.prompts.ids.shape[1]
        from_rows, to_rows = upload(np.array([sources, targets]), self.device)
        self.rows.ids[to_rows] = self.rows.ids[from_rows]
        tokens = slice(self.prompts.length + int(self.agreed[sources, targets].min()), self.prompts.length + depth)
        copy_rows(self.rows.cache, from_rows, to_rows, tokens)
        np.fill_diagonal(self.agreed, depth)
        self.agreed[targets] = self.agreed[sources]
        self.agreed[:, targets] = self.agreed[:, sources]

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        self.rows.step(tokens.new_zeros(self.size).index_copy_(0, self.places_on_device, tokens), self.compiled)
        return self.rows.logits[self.places_on_device]  # a copy, since a CUDA graph overwrites its outputs

    def finish(self, nodes: np.ndarray) -> None:
        self.held = np.zeros(self.size, np.int64)
        self.held[self.places] = self.tree.serial[nodes[-1]]

    def internals(self, rows: np.ndarray) -> dict[str, Any]:
        return self.rows.internals(self.places[rows])

    def expect(self, nodes: np.ndarray) -> None:
        if not self.needs.in_lockstep:  # then the rows will run on beyond these nodes, and come back
            if self._find(nodes, self.held) is None:
                self.run(nodes)
            self._set_base(self.rows.select(self._find(nodes, self.held)), nodes)
