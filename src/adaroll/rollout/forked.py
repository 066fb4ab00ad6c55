"""The general way to run nodes through a model: each gets its own copy of its parent's cache."""

from collections.abc import Iterable
from typing import Any

import torch

from .node import Node
from .rows import Rows

_FORK_BYTES = 1 << 28  # rollouts run in chunks whose caches take about this much


class _Level:
    """Rows of one length, and which node each stands for."""

    def __init__(self, rows: Rows, nodes: Iterable[Node], index: Iterable[int]):
        self.rows = rows
        self.index = {(node.search, node.tokens): row for node, row in zip(nodes, index)}

    def extended(self, children: list[Node], in_place: bool) -> "_Level":
        parents = [self.index[child.search, child.tokens[:-1]] for child in children]
        same = parents == list(range(len(self.rows.ids)))
        rows = self.rows if in_place and same else self.rows.select(parents)
        rows.step([child.tokens[-1] for child in children])
        return _Level(rows, children, range(len(children)))


class ForkedCache:
    """Holds the beams and the tips of one chunk of rollouts, which therefore advance in lockstep from the beams."""

    remembers = False

    def __init__(self, prompts: Rows, prompt_of: list[int], width: int):
        self.prompts, self.max_width = prompts, width
        self.beams = self.tips = _Level(prompts, map(Node, range(len(prompt_of))), prompt_of)
        self.depth = 0

    @property
    def width(self) -> int:
        """How many rollouts may run at once."""
        affordable = _FORK_BYTES // max(self.beams.rows.bytes_per_row, 1)
        return min(max(affordable, len(self.beams.index)), self.max_width)

    def run(self, nodes: list[Node]) -> torch.Tensor:
        """Next-token logits of children of the beams, or of children of the nodes that ran last."""
        if len(nodes[0].tokens) == self.depth + 1:
            self.tips = self.beams  # frees the last chunk first
        self.tips = self.tips.extended(nodes, in_place=self.tips is not self.beams)
        return self.tips.rows.logits

    def hidden_states(self) -> torch.Tensor:
        """The last hidden states of the nodes that ran last, if the prompts asked for hidden states."""
        return self.tips.rows.hidden_states[:, -1]

    def advance(self, beams: list[Node]) -> tuple[torch.Tensor, Any]:
        """Make these children of the beams the new beams. Returns their next-token logits and the model's output."""
        known = [self.tips.index.get((beam.search, beam.tokens), -1) for beam in beams]
        if min(known) >= 0:
            self.beams = _Level(self.tips.rows.select(known, with_outputs=True), beams, range(len(beams)))
        else:
            self.tips = self.beams  # frees the last chunk first
            self.beams = self.beams.extended(beams, in_place=self.beams.rows is not self.prompts)
        self.tips, self.depth = self.beams, self.depth + 1
        return self.beams.rows.logits, self.beams.rows.outputs

    def release(self, node: Node) -> None:
        pass
