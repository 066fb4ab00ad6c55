"""What a search asks of whatever runs the model."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch


@dataclass(frozen=True)
class Needs:
    """What a search will ask of its runner."""

    max_new_tokens: int
    texts: int  # that it keeps for each prompt
    branches: int  # that it tries for each prompt, at most, in one step
    lookahead: int  # tokens that it runs beyond them
    internals: bool
    in_lockstep: bool = False  # it can grow all its texts together, and never goes back
    compiled: Any = None  # the model's compiled call, if it should use that


class Runner(Protocol):
    """Runs nodes through the model. It owns the model's cache, and only reads the tree.

    A run is `start`, one `step` for each pass, and `finish`. Each row begins at a node and grows by a token in each
    pass, so the host need not know those tokens before the run is over.
    """

    remembers: bool  # whether it can go on from any node that has run, or only from its last pass and `commit`
    runs_all_rows: bool  # whether a pass has `max_rows` rows, however few are asked for

    @property
    def max_rows(self) -> int:
        """How many rows one run should have at most."""

    def start(self, nodes: np.ndarray, sizes: list[int]) -> None:
        """Begin at nodes whose parents it holds. Pass j will have the first `sizes[j]` rows."""

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        """Run each row's next token, at first its node's own. Returns float32 logits, shape (rows, vocabulary)."""

    def finish(self, nodes: list[np.ndarray]) -> None:
        """Learn which node each row stood for in each pass, or `NONE`."""

    def holds(self, nodes: np.ndarray) -> np.ndarray:
        """For each node, whether it can be committed without another run."""

    def commit(self, nodes: np.ndarray) -> None:
        """Learn that all later runs will descend from these nodes, which it holds."""

    def hidden_states(self) -> torch.Tensor:
        """Of the last layer, for each row of the last pass, if the prompts asked for hidden states."""

    def internals(self, rows: np.ndarray) -> dict[str, Any]:
        """The attentions and hidden states that the call asked for, at these rows of the last pass."""

    def close(self) -> None:
        """Leave the prompts' cache as it was given."""
