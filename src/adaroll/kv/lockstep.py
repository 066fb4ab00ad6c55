"""The runner for kept rollouts: fixed rows in the model's own cache, decoded as its sampling decodes them."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch

from .caches import copy_rows, mark_addresses
from .devices import upload
from .rows import Rows
from .tree import Tree


class LockstepRunner:
    """Each prompt has `per_prompt` rows, and every pass runs them all, so `forward` sees one shape and one cache.

    A run's nodes are children of those in the last pass. A row that no node needs runs on with junk.
    """

    remembers = False
    runs_all_rows = True

    def __init__(self, prompts: Rows, tree: Tree, per_prompt: int, max_new_tokens: int, forward: Any):
        self.tree = tree
        self.forward = forward
        self.device = prompts.ids.device
        self.prompt = np.arange(len(prompts.ids)).repeat(per_prompt)  # of each row
        self.max_rows = len(self.prompt)
        self.rows = prompts.select(upload(self.prompt, self.device))
        mark_addresses(self.rows.cache)
        self.prompt_length = int(prompts.cache.get_seq_length())

        # (depth, rows): the serial of the node that each row has run, or 0 for junk. It is filled up to `self.depth`.
        self.history = np.zeros((max_new_tokens + 1, self.max_rows), np.int64)
        self.history[0] = tree.serial[tree.roots][self.prompt]
        self.depth = 0

    def holds(self, nodes: np.ndarray) -> np.ndarray:
        return np.isin(self.tree.serial[nodes], self.history[self.depth])

    def start(self, nodes: np.ndarray, sizes: list[int]) -> None:
        # A node takes over a row that holds its parent. If those are all taken, it gets a copy of one.
        holders = defaultdict(list)
        for row, serial in enumerate(self.history[self.depth].tolist()):
            holders[serial].append(row)
        parents = self.tree.serial[self.tree.parent[nodes]].tolist()
        sources = np.array([holders[parent][0] for parent in parents])
        self.places = np.array([holders[parent].pop() if holders[parent] else -1 for parent in parents])

        if (is_copy := self.places < 0).any():
            is_free = np.ones(self.max_rows, bool)
            is_free[self.places[~is_copy]] = False
            for copy in is_copy.nonzero()[0]:  # of the same prompt, whose mask and positions the row already has
                self.places[copy] = (is_free & (self.prompt == self.prompt[sources[copy]])).argmax()
                is_free[self.places[copy]] = False
            self._copy(sources[is_copy], self.places[is_copy])
        self.places_on_device = upload(self.places, self.device)

    def _copy(self, sources: np.ndarray, targets: np.ndarray) -> None:
        """Only the tokens since the rows last agreed."""
        history = self.history[: self.depth + 1]
        agreed = int((history[:, sources] != history[:, targets]).any(1).argmax()) - 1
        history[:, targets] = history[:, sources]
        from_rows, to_rows = upload(np.array([sources, targets]), self.device)
        self.rows.ids[to_rows] = self.rows.ids[from_rows]
        tokens = slice(self.prompt_length + agreed, self.prompt_length + self.depth)
        copy_rows(self.rows.cache, from_rows, to_rows, tokens)

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        self.rows.step(tokens.new_zeros(self.max_rows).index_copy_(0, self.places_on_device, tokens), self.forward)
        return self.rows.logits[self.places_on_device]  # a copy, since a CUDA graph overwrites its outputs

    def finish(self, nodes: list[np.ndarray]) -> None:
        for ran in nodes:
            self.depth += 1
            self.history[self.depth, self.places] = self.tree.serial[ran]

    def commit(self, nodes: np.ndarray) -> None:
        pass

    def hidden_states(self) -> torch.Tensor:
        return self.rows.hidden_states[self.places, -1]

    def internals(self, rows: np.ndarray) -> dict[str, Any]:
        return self.rows.internals(self.places[rows])

    def close(self) -> None:
        pass
