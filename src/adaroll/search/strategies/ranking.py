"""How the candidates of a beam search with rollouts rank, and which of them need a rollout.

Candidates are NumPy records, in arrays of shape (searches, n). Each row is in falling order of likelihood, which
settles ties.
"""

import math

import numpy as np

# A beam with one more token. A selected candidate is a beam of the next step, or a finished sequence.
CANDIDATE = np.dtype(
    [
        ("exists", bool),  # rows are padded with records that do not
        ("ended", bool),
        ("row", np.int64),  # of its beam, in `generate`'s layout
        ("parent", np.int64),  # the beam's node
        ("token", np.int64),
        ("node", np.int64),  # its own, or NONE while it is not in the tree
        ("log_prob", np.float64),  # summed over its tokens
        ("likelihood", np.float64),  # what ranks: with noise when sampling, and by length once it has finished
        ("score", np.float64),  # with its rollout, or NaN
        ("bare_score", np.float64),  # without; -inf unless it is vetoed and has been looked at again
    ]
)

# Ranks start with a tier. A vetoed candidate is excused if the scorer accepts it without its rollout.
_ABSENT, _VETOED, _EXCUSED, _ACCEPTED = range(4)


def by_row(array: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """`array[i, columns[i]]` for each row i."""
    return array[np.arange(len(array))[:, None], columns]


def first_of(candidates: np.ndarray, wanted: np.ndarray, count: int) -> np.ndarray:
    """The first `count` wanted candidates of each row, in order, and padding."""
    columns = (~wanted).argsort(axis=1, kind="stable")[:, :count]
    first = np.zeros((len(candidates), count), CANDIDATE)
    first[:, : columns.shape[1]] = by_row(candidates, columns)
    first["exists"] = np.arange(count) < wanted.sum(1)[:, None]
    return first


def is_scored(candidates: np.ndarray) -> np.ndarray:
    return candidates["exists"] & ~np.isnan(candidates["score"])


class Ranking:
    """For searches of `num_beams` beams. With `shown`, only that many of the best candidates can be selected."""

    def __init__(self, weight: float, num_beams: int, shown: int):
        self.weight = weight
        self.num_beams = num_beams
        self.shown = shown

    def value(self, likelihood: np.ndarray, score: np.ndarray) -> np.ndarray:
        return score if self.weight == math.inf else likelihood + self.weight * score

    def order(self, candidates: np.ndarray, hope: float = math.inf) -> np.ndarray:
        """The columns of each row, best first. A candidate without a score counts as if it scored `hope`."""
        likelihood, bare_score = candidates["likelihood"], candidates["bare_score"]
        score = np.where(np.isnan(candidates["score"]), hope, candidates["score"])
        tier = np.where(score > -np.inf, _ACCEPTED, np.where(bare_score > -np.inf, _EXCUSED, _VETOED))
        points = np.where(tier == _ACCEPTED, score, np.where(tier == _EXCUSED, bare_score, 0))
        tier = np.where(candidates["exists"], tier, _ABSENT)
        return np.lexsort((-likelihood, -self.value(likelihood, points), -tier))

    def contenders(self, candidates: np.ndarray, ceiling: float, vetoes_are_final: bool = False) -> np.ndarray:
        """Which candidates, scored or not, could still be selected.

        The others have too many scored ones ahead of them. A vetoed one is not counted, since it may yet be excused.
        """
        order = self.order(candidates, ceiling)
        ranked = by_row(candidates, order)
        counts = is_scored(ranked) & ((ranked["score"] > -np.inf) | vetoes_are_final)
        ahead = counts.cumsum(1) - counts
        if self.shown:
            contends = ahead < self.shown
        else:  # one that ended has to be among the best of all, and any other among the best that go on
            goes_on = counts & ~ranked["ended"]
            contends = np.where(ranked["ended"], ahead, goes_on.cumsum(1) - goes_on) < self.num_beams
        return by_row(contends, order.argsort(axis=1)) & candidates["exists"]

    def next_wave(self, candidates: np.ndarray, ceiling: float) -> np.ndarray:
        """Which candidates to score next. Waves start small and double, since each may raise the bar for the rest."""
        scored = is_scored(candidates)
        if ceiling == math.inf:
            return candidates["exists"] & ~scored
        waiting = self.contenders(candidates, ceiling) & ~scored
        size = np.maximum(scored.sum(1), max(self.shown, self.num_beams + 1))

        # Take at once those that would contend even if all did as well as the best so far.
        likelihood = candidates["likelihood"]
        hope = np.where(scored, candidates["score"], -np.inf).max(1)[:, None]
        hoped = self.value(likelihood, np.where(scored, candidates["score"], hope))
        hoped[~candidates["exists"]] = -np.inf
        hoped.sort(axis=1)
        bar = hoped[:, -self.num_beams :][:, :1]
        certain = waiting & (self.value(likelihood, np.zeros_like(likelihood) + ceiling) > bar)
        size = np.maximum(size, certain.sum(1) * scored.any(1))
        return waiting & (waiting.cumsum(1) <= size[:, None])
