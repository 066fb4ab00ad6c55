"""Grows and scores only those rows of kept rollouts that can count. The width of a wave never changes the law."""

import math

import numpy as np

from ..grow import Grower
from ..judge import Judge
from ..rules import NO_FIRST_TOKEN
from ..settings import Settings

_PROBES = 4  # a classifier often misjudges a lone token, so one would raise false alarms
# Where rows fall short, a lone one soon runs into a dead end. So all B beams stay for so many tokens after one has.
_WARY_TOKENS = 16
_GROWTH = 4  # the most rows in a wave, for each one before it. A guard's lone alarm is seldom worth all the rows


class Waves:
    """For the `rows` of `KeptRolloutSearch`, which it changes in place."""

    def __init__(self, rows: np.ndarray, settings: Settings, grower: Grower, judge: Judge):
        self.rows, self.settings, self.length = rows, settings, settings.rollout_length
        self.grower = grower
        self.judge = judge
        self.enough = np.full(len(rows), settings.fewest_beams)  # rows at `max_score` that end each search's step
        self.calm = np.full(len(rows), _WARY_TOKENS)  # tokens since a row fell short
        self.spare = np.zeros(len(rows), np.int64)  # rows beyond `enough` in each search's next first wave
        # The scores of a few first tokens, which take no pass, size the first wave. A guard is content from the start,
        # so `enough` rows will probably do. A goal has yet to be met, and needs them all.
        if judge.ceiling < math.inf and rows.shape[1] > settings.fewest_beams:
            nodes = self._grown(rows["node"][:, :_PROBES].flatten(), length=1)
            is_content = judge.is_best(judge(nodes)).reshape(len(rows), -1).any(1)
            self.spare[~is_content] = max(grower.runner.pace.free_rows // len(rows) - settings.fewest_beams, 0)

    def draw(self, is_open: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Add a rollout to open rows, and score them. Returns which were scored, and which count."""
        rows, pace = self.rows, self.grower.runner.pace
        self.enough = np.where(self.calm < _WARY_TOKENS, self.settings.num_beams, self.settings.fewest_beams)
        # While rows are free, all grow at once, and only their scoring comes in waves.
        are_rows_free = is_open.sum() <= pace.idle_rows
        nodes = rows["node"].copy()
        if are_rows_free:
            nodes[is_open] = self._grown(nodes[is_open], self.length)

        scored, counted = np.zeros_like(is_open), is_open
        size = self.enough + self.spare if self.judge.ceiling < math.inf else is_open.sum(1)
        while (waiting := counted & ~scored).any():
            wave = waiting & (waiting.cumsum(1) <= size[:, None])
            rows["node"][wave] = grown = nodes[wave] if are_rows_free else self._grown(nodes[wave], self.length)
            rows["finished"][wave] = finished = self.grower.is_over(grown)
            rows["score"][wave] = self.judge(grown, ending=finished)
            scored |= wave
            counted = is_open & self._before_the_cut(scored)
            cheap = pace.free_rows // waiting.any(1).sum()
            size = np.clip(cheap, scored.sum(1), None if are_rows_free else _GROWTH * scored.sum(1))
        is_short = scored & ~self.judge.is_best(rows["score"])
        self.spare = 2 * is_short.sum(1)
        # A veto needs no beams, since the search can go back from a dead end.
        self.calm = np.where((is_short & counted & (rows["score"] > -np.inf)).any(1), 0, self.calm + self.length)
        rows["finished"] &= ~is_open | counted  # what was drawn beyond the cut is ignored
        return scored, counted

    def _grown(self, nodes: np.ndarray, length: int) -> np.ndarray:
        nodes = self.grower.grow(nodes, length)
        if (self.grower.tree.depth[nodes] == 0).any():
            raise ValueError(NO_FIRST_TOKEN)
        return nodes

    def _before_the_cut(self, scored: np.ndarray) -> np.ndarray:
        """The places up to where `enough` unfinished rows have `max_score`, or one finished row has."""
        at_best = scored & self.judge.is_best(self.rows["score"])
        going_on, finished = at_best & ~self.rows["finished"], at_best & self.rows["finished"]
        return (going_on.cumsum(1) - going_on < self.enough[:, None]) & (finished.cumsum(1) - finished == 0)
