"""One prompt's search: how candidates rank, which need a rollout, which survive, and when to stop."""

import heapq
import math
from dataclasses import dataclass
from typing import Any

from .node import Node

Rank = tuple[float, ...]  # higher is better

# Ranks start with a tier. A vetoed candidate is excused if the scorer accepts it without its rollout.
_VETOED, _EXCUSED, _ACCEPTED = range(3)


@dataclass(eq=False)
class Candidate:
    """A beam with one more token. A selected candidate is the next step's beam, or a finished sequence."""

    node: Node
    logp: float = 0.0
    noise: float = 0.0
    rows: tuple[int, ...] = ()  # for each token, the row of `scores` that it came from
    ended: bool = False
    score: float | None = None  # with its rollout
    bare_score: float = -math.inf  # without; known only for some vetoed candidates
    order: int = 0  # its place by likelihood, which settles exact ties


class Beams:
    """The running beams of one search, their current `candidates`, and the `finished` pool, best first."""

    def __init__(self, root: Node, config: Any, weight: float, max_new_tokens: int, shown: int):
        self.size, self.config, self.weight, self.max_new_tokens = config.num_beams, config, weight, max_new_tokens
        self.shown = shown  # how many of the best candidates the caller's stopping criteria see, or 0
        self.running = [Candidate(root)]
        self.candidates: list[Candidate] = []
        self.finished: list[Candidate] = []
        self.done = False

    def _combine(self, likelihood: float, score: float) -> Rank:
        if score == -math.inf:
            return (_VETOED, likelihood, likelihood)
        return (_ACCEPTED, score if self.weight == math.inf else likelihood + self.weight * score, likelihood)

    def rank(self, candidate: Candidate, ceiling: float = math.inf) -> Rank:
        """The candidate's rank or, if it has no score yet, the best that a score of `ceiling` could give it."""
        likelihood = candidate.logp + candidate.noise
        if candidate.score == -math.inf and candidate.bare_score > -math.inf:
            return (_EXCUSED, *self._combine(likelihood, candidate.bare_score)[1:], -candidate.order)
        return (*self._combine(likelihood, ceiling if candidate.score is None else candidate.score), -candidate.order)

    def normalised(self, candidate: Candidate) -> float:
        return candidate.logp / len(candidate.node.tokens) ** self.config.length_penalty

    def _final_rank(self, candidate: Candidate) -> Rank:
        assert candidate.score is not None
        return self._combine(self.normalised(candidate), candidate.score)

    def open(self, candidates: list[Candidate]) -> None:
        """Start a step."""
        self.candidates = sorted(candidates, key=lambda candidate: -candidate.logp - candidate.noise)
        for order, candidate in enumerate(self.candidates):
            candidate.order = order

    def best(self) -> list[Candidate]:
        """The scored candidates, best first."""
        return sorted((c for c in self.candidates if c.score is not None), key=self.rank, reverse=True)

    def favourites(self, count: int, ceiling: float) -> list[Candidate]:
        """The `count` best candidates, if those without a score get the highest."""
        return heapq.nlargest(count, self.candidates, key=lambda candidate: self.rank(candidate, ceiling))

    def contenders(self, ceiling: float) -> list[Candidate]:
        """The candidates, scored or not, that could still be selected, in falling order of likelihood."""
        best = self.best()
        if self.shown:
            bars = [self._bar(best, self.shown)] * 2
        else:
            bars = [self._bar([c for c in best if not c.ended], self.size), self._bar(best, self.size)]
        return [c for c in self.candidates if self.rank(c, ceiling) >= bars[c.ended]]

    def _bar(self, best: list[Candidate], places: int) -> Rank:
        """The rank that it takes to be among the first `places`. A veto sets none: the vetoed may yet be excused."""
        return self.rank(best[places - 1]) if len(best) >= places and best[places - 1].score != -math.inf else ()

    def next_wave(self, ceiling: float) -> list[Candidate]:
        """The candidates to score next. Waves start small and double, since each may raise the bar for the rest."""
        waiting = [c for c in self.contenders(ceiling) if c.score is None]
        scores = [c.score for c in self.candidates if c.score is not None]
        size = max(self.shown, self.size + 1, len(scores))
        if scores and waiting:  # take at once those that would contend even if all did as well as the best so far
            hope = max(scores)
            bar = self.rank(self.favourites(self.size, hope)[-1], hope)
            size = max(size, sum(self.rank(candidate, ceiling) > bar for candidate in waiting))
        return waiting if ceiling == math.inf else waiting[:size]

    def select(self, best: list[Candidate]) -> None:
        """End a step, given the candidates to choose from, best first."""
        self.finished += [candidate for candidate in best[: self.size] if candidate.ended]
        self.finished = heapq.nlargest(self.size, self.finished, key=self._final_rank)
        running = [candidate for candidate in best if not candidate.ended][: self.size]
        self.done = not running or (bool(self.finished) if self.size == 1 else self._cannot_improve(running))
        self.running, self.candidates = running or self.running, []

    def _cannot_improve(self, running: list[Candidate]) -> bool:
        if len(self.finished) < self.size or self.finished[-1].score == -math.inf:
            return False
        if self.config.early_stopping is True:
            return True
        penalty = self.config.length_penalty
        patient = self.config.early_stopping == "never" and penalty > 0
        length = self.max_new_tokens if patient else len(running[0].node.tokens)
        logp = max(beam.logp for beam in running)
        score = max(beam.score for beam in running if beam.score is not None)
        return self._combine(logp / length**penalty, score) <= self._final_rank(self.finished[-1])
