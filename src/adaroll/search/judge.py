"""Asks the scorer about nodes."""

from itertools import repeat

import numpy as np
import torch

from ..scorers.contract import Rollouts, RolloutScorer, checked_scores
from ..scorers.generator import GeneratorInfo
from .devices import upload
from .tree import Tree


class Judge:
    """Scores each node once. `ceiling` is the highest score that the scorer can return."""

    def __init__(
        self,
        scorer: RolloutScorer,
        generator: GeneratorInfo,
        tree: Tree,
        prompt_ids: torch.Tensor,
        prompt_mask: torch.Tensor | None,
        pad: int,
    ):
        self.scorer = scorer
        self.generator = generator
        self.tree = tree
        self.pad = pad
        self.ceiling = self._least_best = float(scorer.max_score)
        self.device = prompt_ids.device
        self.known: dict[int, float] = {}
        self.scored = 0  # rows that have reached the scorer
        self.prompts: tuple[torch.Tensor | None, torch.Tensor | None] = None, None
        # `generate` stands in for a prompt that is not token ids with no columns, or with negative ids.
        if prompt_ids.ndim == 2 and prompt_ids.numel() and prompt_ids.min() >= 0:
            if prompt_mask is None:
                prompt_mask = torch.ones_like(prompt_ids)
            prompt_mask = prompt_mask[:: len(prompt_mask) // len(prompt_ids), -prompt_ids.shape[1] :]
            self.prompts = prompt_ids.clone(), prompt_mask.clone()

    def __call__(self, nodes: np.ndarray, ending: bool | np.ndarray = False) -> np.ndarray:
        """The score of each node's text. With `ending`, the texts end there even if the tree would let them go on."""
        finished = self.tree.ended[nodes] | ending
        keys = 2 * self.tree.serial[nodes] + finished
        is_new = np.isnan(self._look_up(keys))
        place_of = dict(zip(keys[is_new].tolist(), is_new.nonzero()[0].tolist()))  # each new text once
        if place_of:
            places = np.fromiter(place_of.values(), np.int64)
            scores = checked_scores(self.scorer, self._rollouts(nodes[places], finished[places]))
            rounded = scores.new_tensor(self.scorer.max_score).item()  # the scores' dtype may round it either way
            self.ceiling = max(self.ceiling, rounded)
            self._least_best = min(self._least_best, rounded)
            self.scored += len(places)
            self.known.update(zip(place_of, scores.tolist()))
        return self._look_up(keys)

    def is_best(self, scores: np.ndarray) -> np.ndarray:
        """Which scores have reached the scorer's `max_score`."""
        return scores >= self._least_best

    def _look_up(self, keys: np.ndarray) -> np.ndarray:
        return np.fromiter(map(self.known.get, keys.tolist(), repeat(np.nan)), np.float64, len(keys))

    def _rollouts(self, nodes: np.ndarray, finished: np.ndarray) -> Rollouts:
        return Rollouts(
            upload(self.tree.continuations(nodes, fill=self.pad), self.device),
            upload(self.tree.depth[nodes], self.device),
            upload(finished, self.device),
            upload(self.tree.prompt[nodes], self.device),
            *self.prompts,
            self.generator,
        )
