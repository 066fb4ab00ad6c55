"""What a search asks of whatever runs the model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .devices import Pace, upload
from .positions import deepest_nodes
from .rows import Rows
from .tree import Tree


@dataclass(frozen=True)
class Needs:
    """What a search will ask of its runner."""

    max_new_tokens: int
    texts: int  # that it keeps for each prompt
    branches: int  # that it tries for each prompt, at most, in one step
    internals: bool  # attentions, or the hidden states of every layer
    lookahead: int = 0  # tokens that it runs beyond a branch
    fan_out: int = 0  # next tokens that the tree keeps for a node
    in_lockstep: bool = False  # it grows all its texts together, and seldom goes back


class Runner(ABC):
    """Runs nodes through the model, and owns its cache.

    A run is `start`, one `step` for each pass, and `finish`. Each row begins at a node and grows by a token in each
    pass, so the host need not know those tokens before the run is over.
    """

    resumes = False  # any node that has run is cheap to go on from, and a run may mix depths
    is_fixed = False  # a pass has all its rows, however few are asked for

    def __init__(self, prompts: Rows, needs: Needs, pace: Pace, compiled: Any):
        self.prompts = prompts
        self.needs = needs
        self.pace = pace
        self.compiled = compiled  # the model's compiled call, or `None`
        self.device = prompts.ids.device
        self.tree = Tree(len(prompts.ids), min(needs.fan_out, prompts.logits.shape[1]))
        self.deepest = deepest_nodes(prompts, needs.max_new_tokens)  # by prompt

    @abstractmethod
    def start(self, nodes: np.ndarray, passes: int) -> None:
        """Begin a row at each node. Their parents have run at some time."""

    @abstractmethod
    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        """Run each row's next token, at first its node's own. Returns float32 logits, shape (rows, vocabulary)."""

    @abstractmethod
    def finish(self, nodes: np.ndarray) -> None:
        """Learn which node each row stood for in each pass, or `NONE`. The shape is (passes, rows)."""

    @abstractmethod
    def internals(self, rows: np.ndarray) -> dict[str, Any]:
        """The attentions and hidden states that the prompts asked for, at these rows of the last pass."""

    def expect(self, nodes: np.ndarray) -> None:  # noqa: B027
        """A hint, which only saves time: the next runs will start below these distinct nodes of one depth."""

    def run(self, nodes: np.ndarray) -> torch.Tensor:
        """The logits after these nodes."""
        self.start(nodes, passes=1)
        logits = self.step(upload(self.tree.token[nodes], self.device))
        self.finish(nodes[None])
        return logits

    def cache_after(self, prompts: np.ndarray, tokens: torch.Tensor) -> Any:
        """The model's own kind of cache, for these prompts and their `tokens`. No run can follow."""
        return self.prompts.cache_after(upload(prompts, self.device), tokens)
