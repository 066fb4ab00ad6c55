"""Grows the token tree by sampling."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..kv.devices import upload
from ..kv.rows import Rows
from ..kv.tree import NONE
from .extend import Extender, check_numbers
from .rules import RolloutTexts

# Gets the nodes that a pass drew, the row of the pass that each came from, and its scores, logits and internals.
Observer = Callable[[np.ndarray, np.ndarray, torch.Tensor, torch.Tensor, Callable[[np.ndarray], Any]], None]


class Sampler:
    """Samples as `generate` does with one beam: every processor acts on the logits, and then a token is drawn."""

    def __init__(self, extender: Extender, prompts: Rows, observer: Observer | None):
        self.extender = extender
        self.tree = extender.tree
        self.runner = extender.runner
        self.prompts = prompts
        self.observer = observer

    def draw(self, nodes: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Add up to `length` tokens to each of these nodes, which have one depth and may repeat.

        Returns the last nodes, the log-probability of what was added, and which rows are stuck: not ended, but with
        no token allowed or no position left.
        """
        tree, extender = self.tree, self.extender
        nodes, log_probs, stuck = nodes.copy(), np.zeros(len(nodes)), np.zeros(len(nodes), bool)
        depth, goal = tree.depth[nodes[0]], tree.depth[nodes[0]] + length
        deepest = extender.deepest[tree.prompt[nodes]]
        while depth < goal and len(rows := (~tree.ended[nodes] & ~stuck).nonzero()[0]):
            # Identical rows can be merged only between runs, which is worth a host read if rows are not free.
            is_short = (
                depth == 0 or len(rows) > max(extender.free_rows, extender.idle_rows) or self.observer is not None
            )
            passes = 1 if is_short else min(extender.passes_per_read, goal - depth, deepest[rows].min() - depth)
            nodes[rows], added, stuck[rows] = self._run(nodes[rows], passes)
            log_probs[rows] += added
            depth += passes
            stuck |= ~tree.ended[nodes] & (tree.depth[nodes] >= deepest)
        return nodes, log_probs, stuck

    def _run(self, nodes: np.ndarray, passes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`passes` tokens for each row. The host reads once, at the end."""
        tree, device = self.tree, self.extender.device
        is_first_token = tree.depth[nodes[0]] == 0
        merges = is_first_token or passes == 1 and not self.runner.runs_all_rows
        starts, source = np.unique(nodes, return_inverse=True) if merges else (nodes, np.arange(len(nodes)))
        copy = _count_of_earlier_equals(source)
        cells, copies = tuple(upload(np.array([source, copy]), device)), int(copy.max()) + 1

        if not is_first_token:
            self.runner.start(starts, [len(starts)] * passes)
        texts = RolloutTexts(self.extender.processors, tree, starts, np.zeros_like(starts))
        tokens = upload(tree.token[starts], device)
        drawn: list[tuple[torch.Tensor, torch.Tensor]] = []
        for _ in range(passes):
            if drawn:
                texts.append(tokens)
            logits = self.prompts.logits[tree.prompt[starts]] if is_first_token else self.runner.step(tokens)
            (log_probs,) = texts.log_probs(logits)
            tokens = _sample(log_probs, copies)[cells]
            drawn.append((tokens, log_probs[cells[0], tokens]))
        all_tokens, all_log_probs = (torch.stack(column).cpu().numpy() for column in zip(*drawn))

        nodes, added, stuck = nodes.copy(), np.zeros(len(nodes)), np.zeros(len(nodes), bool)
        ran = []
        for step_tokens, step_log_probs in zip(all_tokens, all_log_probs):
            is_real = ~tree.ended[nodes] & ~stuck  # the other rows ran on after they were over
            ran.append(starts if passes == 1 else np.where(is_real, nodes, NONE))
            check_numbers(step_log_probs[is_real])
            stuck |= is_real & (step_log_probs == -np.inf)
            moves = is_real & ~stuck
            nodes[moves] = self.extender.children(nodes[moves], step_tokens[moves])
            added[moves] += step_log_probs[moves]
        if not is_first_token:
            self.runner.finish(ran)
        if self.observer is not None:

            def internals(rows: np.ndarray) -> Any:
                return (
                    self.prompts.internals(tree.prompt[starts[rows]])
                    if is_first_token
                    else self.runner.internals(rows)
                )

            self.observer(nodes[~stuck], source[~stuck], log_probs, logits, internals)
        return nodes, added, stuck

    def commit(self, nodes: np.ndarray, length: int) -> None:
        """Make ready to draw on from these nodes, which the last step made by adding `length` tokens."""
        parents = np.unique(self.tree.parent[nodes])  # a node that was drawn last has not run yet
        if not self.runner.holds(parents).all() and self.tree.depth[parents[0]] > 0:  # it has since run other rows
            for level in self.tree.paths(parents).T[-length:]:
                self.extender.logits(np.unique(level))
        self.runner.commit(parents)


def _sample(log_probs: torch.Tensor, count: int) -> torch.Tensor:
    """At least `count` independent tokens for each row. A row with nothing to draw from gets token 0."""
    probs = log_probs.exp().nan_to_num_(0)
    probs[:, 0] += probs.amax(-1) == 0
    # For a single sample torch makes a random number for every token of the vocabulary, which is far slower.
    return torch.multinomial(probs, max(count, 2), replacement=True)


def _count_of_earlier_equals(values: np.ndarray) -> np.ndarray:
    order = values.argsort(kind="stable")
    counts = np.empty_like(values)
    counts[order] = np.arange(len(values)) - values[order].searchsorted(values[order])
    return counts
