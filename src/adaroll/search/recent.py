"""A memory of what the model said in rollouts, which saves a real step its own pass."""

import math
from itertools import islice
from typing import Any

import numpy as np
import torch

from ..kv.runner import Runner

_PASSES = 2  # it has room for the logits of so many passes of the greatest width


class RecentOutputs:
    """Holds the latest rows of logits. With `keeps_all`, it holds the logits and internals of the whole tree."""

    def __init__(self, runner: Runner, keeps_all: bool, is_on: bool):
        self.runner = runner
        self.keeps_all = keeps_all
        self.room = is_on and (math.inf if keeps_all else _PASSES * runner.pace.max_rows * runner.resumes)
        self.unlabelled: list[torch.Tensor] = []
        self.by_serial: dict[int, tuple[torch.Tensor, dict[str, Any]]] = {}

    def put(self, logits: torch.Tensor) -> torch.Tensor:
        if (len(self.unlabelled) + 1) * len(logits) <= self.room:
            self.unlabelled.append(logits)
        return logits

    def label(self, ran: list[np.ndarray]) -> None:
        """Learn the nodes of each pass that was `put` since the last time."""
        for nodes, logits in zip(ran, self.unlabelled):
            for row, (serial, view) in enumerate(zip(self.runner.tree.serial[nodes].tolist(), logits.split(1))):
                outputs = (view.clone(), self.runner.internals(np.array([row]))) if self.keeps_all else (view, {})
                self.by_serial[serial] = outputs
        self.unlabelled.clear()
        for serial in list(islice(self.by_serial, int(max(len(self.by_serial) - self.room, 0)))):
            del self.by_serial[serial]

    def forget_freed(self) -> None:
        if self.keeps_all and self.by_serial:
            alive = set(self.runner.tree.serial.tolist())
            self.by_serial = {serial: outputs for serial, outputs in self.by_serial.items() if serial in alive}

    def get(self, nodes: np.ndarray) -> Any:
        """The logits and internals of these nodes, or `None` if one is missing."""
        found = list(map(self.by_serial.get, self.runner.tree.serial[nodes].tolist()))
        return _joined(found) if all(found) else None


def _joined(items: list[Any]) -> Any:
    """Equally nested containers of tensors, as one whose tensors are concatenated."""
    if isinstance(items[0], dict):
        return {name: _joined([item[name] for item in items]) for name in items[0]}
    if isinstance(items[0], tuple):
        return tuple(_joined(list(parts)) for parts in zip(*items))
    return None if items[0] is None else torch.cat(items)
