"""Grows and scores only those rows of kept rollouts that can count. The width of a wave never changes the law."""

import math

import numpy as np

from ..grow import Grower
from ..judge import Judge
from ..rules import NO_FIRST_TOKEN

_PROBES = 4  # a classifier often misjudges a lone token, so one would raise false alarms


class Waves:
    """For the `rows` of `KeptRolloutSearch`, which it changes in place."""

    def __init__(self, rows: np.ndarray, num_beams: int, length: int, grower: Grower, judge: Judge):
        self.rows, self.num_beams, self.length = rows, num_beams, length
        self.grower = grower
        self.judge = judge
        self.spare = np.zeros(len(rows), np.int64)  # rows beyond B in each search's next first wave
        # The scores of a few first tokens, which take no pass, size the first wave. A guard is content from the start,
        # so B rows will probably do. A goal has yet to be met, and needs them all.
        if judge.ceiling < math.inf and rows.shape[1] > num_beams:
            nodes = self._grown(rows["node"][:, :_PROBES].flatten(), length=1)
            is_content = judge.is_best(judge(nodes)).reshape(len(rows), -1).any(1)
            self.spare[~is_content] = max(grower.runner.pace.free_rows // len(rows) - num_beams, 0)

    def draw(self, is_open: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Add a rollout to open rows, and score them. Returns which were scored, and which count."""
        rows, pace = self.rows, self.grower.runner.pace
        # While rows are free, all grow at once, and only their scoring comes in waves.
        are_rows_free = is_open.sum() <= pace.idle_rows
        nodes = rows["node"].copy()
        if are_rows_free:
            nodes[is_open] = self._grown(nodes[is_open], self.length)

        scored, counted = np.zeros_like(is_open), is_open
        size = self.num_beams + self.spare if self.judge.ceiling < math.inf else is_open.sum(1)
        while (waiting := counted & ~scored).any():
            wave = waiting & (waiting.cumsum(1) <= size[:, None])
            rows["node"][wave] = grown = nodes[wave] if are_rows_free else self._grown(nodes[wave], self.length)
            rows["finished"][wave] = finished = self.grower.is_over(grown)
            rows["score"][wave] = self.judge(grown, ending=finished)
            scored |= wave
            counted = is_open & self._before_the_cut(scored)
            size = np.maximum(scored.sum(1), pace.free_rows // waiting.any(1).sum())
        self.spare = 2 * (scored & ~self.judge.is_best(rows["score"])).sum(1)  # twice the rows that fell short
        rows["finished"] &= ~is_open | counted  # what was drawn beyond the cut is ignored
        return scored, counted

    def _grown(self, nodes: np.ndarray, length: int) -> np.ndarray:
        nodes = self.grower.grow(nodes, length)
        if (self.grower.tree.depth[nodes] == 0).any():
            raise ValueError(NO_FIRST_TOKEN)
        return nodes

    def _before_the_cut(self, scored: np.ndarray) -> np.ndarray:
        """The places up to the B-th unfinished row at `max_score`, or to the first finished one."""
        at_best = scored & self.judge.is_best(self.rows["score"])
        going_on, finished = at_best & ~self.rows["finished"], at_best & self.rows["finished"]
        return (going_on.cumsum(1) - going_on < self.num_beams) & (finished.cumsum(1) - finished == 0)
