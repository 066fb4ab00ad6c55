"""Asks the scorer about nodes."""

import torch

from ..scorers.contract import Rollouts, RolloutScorer, checked_scores
from ..scorers.generator import GeneratorInfo
from .node import Node


class Judge:
    """Scores each node once. `ceiling` is the highest score that the scorer can return."""

    def __init__(
        self,
        scorer: RolloutScorer,
        generator: GeneratorInfo,
        prompt_ids: torch.Tensor,
        prompt_mask: torch.Tensor | None,
        prompt_of: list[int],
        pad: int,
    ):
        self.scorer, self.generator, self.prompt_of, self.pad = scorer, generator, prompt_of, pad
        self.ceiling = float(scorer.max_score)
        self.device = prompt_ids.device
        self.prompts: tuple[torch.Tensor | None, torch.Tensor | None] = None, None
        # `generate` stands in for a prompt that is not token ids with no columns, or with negative ids.
        if prompt_ids.ndim == 2 and prompt_ids.numel() and prompt_ids.min() >= 0:
            if prompt_mask is None:
                prompt_mask = torch.ones_like(prompt_ids)
            prompt_mask = prompt_mask[:: len(prompt_mask) // len(prompt_ids), -prompt_ids.shape[1] :]
            self.prompts = prompt_ids.clone(), prompt_mask.clone()

    def __call__(self, nodes: list[Node]) -> list[float]:
        if new := [node for node in nodes if node.score is None]:
            scores = checked_scores(self.scorer, self._rollouts(new))
            self.ceiling = max(self.ceiling, scores.new_tensor(self.scorer.max_score).item())  # its dtype may round up
            for node, score in zip(new, scores.tolist()):
                node.score = score
        return [node.score for node in nodes if node.score is not None]

    def _rollouts(self, nodes: list[Node]) -> Rollouts:
        lengths = [len(node.tokens) for node in nodes]
        longest = max(lengths)
        ids = [node.tokens + (self.pad,) * (longest - length) for node, length in zip(nodes, lengths)]
        columns = ids, lengths, [node.ended for node in nodes], [self.prompt_of[node.search] for node in nodes]
        continuation_ids, *rest = (torch.tensor(column, device=self.device) for column in columns)
        return Rollouts(continuation_ids, rest[0], rest[1], rest[2], *self.prompts, self.generator)
