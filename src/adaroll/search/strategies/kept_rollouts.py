"""Sample rollouts and keep the winners whole.

After chunk-level beam search (Zhou et al., "Weak-to-Strong Search", 2024) and blockwise controlled decoding (Mudgal et
al., 2024).
"""

import numpy as np

from ...kv.tree import NONE
from ..grow import Grower
from ..judge import Judge
from ..output import Recorder, Results
from ..rules import RolloutTexts
from ..settings import Settings
from ..trace import Tracer
from .ranking import by_row
from .vetoes import Mender
from .waves import Waves

ROW = np.dtype(
    [
        ("node", np.int64),
        ("score", np.float64),
        ("finished", bool),
        ("out", bool),  # it cannot win, and is not replaced
    ]
)


class KeptRolloutSearch:
    """The searches of one call, in lockstep. `rows` has shape (searches, N), and a row's column is its place."""

    def __init__(self, settings: Settings, grower: Grower, judge: Judge, recorder: Recorder):
        self.settings = settings
        self.judge = judge
        self.recorder = recorder
        self.grower = grower
        self.tree = grower.tree

        roots = self.tree.roots.repeat(settings.searches_per_prompt)
        self.rows = np.zeros((len(roots), settings.num_beams * settings.branching_factor), ROW)
        self.rows["node"] = roots[:, None]
        self.waves = Waves(self.rows, settings, grower, judge)

        self.depth = 0  # of the open rows
        self.hold_back = max(settings.rollout_length, int(judge.scorer.hold_back))
        self.mender = Mender(len(roots), settings.rollout_length, self.hold_back, grower, judge)
        self.passed = self.rows["node"].copy()  # the rows that could win, when the open ones last passed

    def run(self) -> Results:
        rows = self.rows
        while (is_open := self._is_open()).any():
            had_passed = self._open_rows_pass()
            scored, counted = self.waves.draw(is_open)
            self._mend(counted, had_passed)
            going_on = self._choose(counted)
            if self.recorder.tracer is not None:
                self._trace(self.recorder.tracer, is_open, scored, going_on)
            self._copy(going_on)
            self.depth += self.settings.rollout_length

            rows["node"][~self._can_win()] = NONE
            self.passed = np.where(self._open_rows_pass()[:, None], rows["node"], self.passed)
            self.grower.keep(rows["node"][self._is_open()], others=np.append(rows["node"], self.passed))
            if self.recorder.streamer is not None:
                committed = self._committed(search=0)
                self.recorder.stream(committed, self.tree.depth[committed[0]])
        return self._results()

    def _is_open(self) -> np.ndarray:
        return ~self.rows["finished"] & ~self.rows["out"]

    def _open_rows_pass(self) -> np.ndarray:
        return (self._is_open() & (self.rows["score"] > -np.inf)).any(1)

    def _has_won(self) -> np.ndarray:
        return (self.rows["finished"] & self.judge.is_best(self.rows["score"])).any(1)

    def _mend(self, counted: np.ndarray, had_passed: np.ndarray) -> None:
        """Where the step has left no row to go on from, replace the vetoed ones with a text that passes."""
        rows = self.rows
        if not (vetoed := counted & (rows["score"] == -np.inf)).any():
            return
        passes = counted & ~vetoed
        is_stuck = had_passed & ~self._has_won() & ~(passes & ~rows["finished"]).any(1)
        is_stuck &= (vetoed & ~rows["finished"]).any(1) | ~passes.any(1)
        stuck = {int(search): rows["node"][search, vetoed[search]] for search in is_stuck.nonzero()[0]}
        for search, (node, finished) in self.mender.mend(stuck, self.depth).items():
            if self.recorder.tracer is not None:
                self._add_to_trace(
                    self.recorder.tracer, rows[search, vetoed[search]], ["dropped"] * len(stuck[search])
                )
            rows["node"][search, vetoed[search]] = node
            rows["finished"][search, vetoed[search]] = finished
            rows["score"][search, vetoed[search]] = self.judge(np.array([node]), ending=finished)

    def _choose(self, counted: np.ndarray) -> np.ndarray:
        """Which rows go on."""
        rows = self.rows
        at_best = counted & self.judge.is_best(rows["score"])
        won = at_best & rows["finished"]
        rows["out"] |= won.cumsum(1) - won > 0
        running, vetoed = counted & ~rows["finished"], rows["score"] == -np.inf
        # Vetoed rows go on, unseen, only for want of anything better. Some scorers pass only longer texts.
        running &= ~(vetoed & ((running & ~vetoed).any(1) | self._has_won())[:, None])
        rows["finished"] &= ~vetoed
        rows["out"] |= self._is_open() & ~running.any(1)[:, None]

        has_enough_at_best = (at_best & running).sum(1) == self.waves.enough
        return np.where(has_enough_at_best[:, None], at_best & running, self._over_the_bar(running))

    def _over_the_bar(self, running: np.ndarray) -> np.ndarray:
        """The rows that score as well as the B-th best text. Too many at that bar give way to any row above it."""
        rows, size = self.rows, self.settings.num_beams
        # A text is distinct where its node stands for the first time.
        by_text = by_row(rows, np.lexsort((rows["node"], -rows["score"], ~running)))
        is_distinct = np.arange(rows.shape[1]) < running.sum(1)[:, None]
        is_distinct[:, 1:] &= by_text["node"][:, 1:] != by_text["node"][:, :-1]
        bar = np.where(is_distinct & (is_distinct.cumsum(1) <= size), by_text["score"], np.inf).min(1, keepdims=True)
        above, at_least = running & (rows["score"] > bar), running & (rows["score"] >= bar)
        is_crowded = (is_distinct & (by_text["score"] >= bar)).sum(1) > size
        return np.where((is_crowded & above.any(1))[:, None], above, at_least)

    def _copy(self, goes_on: np.ndarray) -> None:
        """Turn the other open rows into copies of those that go on, dealt in turn: best first, and then by place."""
        rows = self.rows
        order = np.lexsort((-rows["score"], ~goes_on))
        is_copy = self._is_open() & ~goes_on
        turn = (is_copy.cumsum(1) - 1) % np.maximum(goes_on.sum(1), 1)[:, None]
        rows[is_copy] = by_row(rows, by_row(order, turn))[is_copy]

    def _can_win(self) -> np.ndarray:
        """The open rows, and each search's best finished one."""
        is_done = self.rows["finished"] & ~self.rows["out"]
        best = np.lexsort((-self.rows["score"], ~is_done))[:, :1]
        return self._is_open() | is_done & (np.arange(self.rows.shape[1]) == best)

    def _committed(self, search: int) -> np.ndarray:
        """The one node that no later step takes back."""
        nodes = self.passed[search][self.passed[search] != NONE]
        depth = min(self.tree.shared_depth(nodes), max(self.tree.depth[nodes].max() - self.hold_back, 0))
        return self.tree.ancestors(nodes[:1], depth)

    def _trace(self, tracer: Tracer, was_open: np.ndarray, scored: np.ndarray, goes_on: np.ndarray) -> None:
        fates = np.where(self.rows["finished"], "finished", np.where(goes_on, "kept", "dropped"))[was_open]
        rows = self.rows[was_open]
        rows["score"][~scored[was_open]] = np.nan
        self._add_to_trace(tracer, rows, fates.tolist())
        tracer.end_step()

    def _add_to_trace(self, tracer: Tracer, rows: np.ndarray, fates: list[str]) -> None:
        nodes = rows["node"]
        for row, ids, log_prob, fate in zip(rows, self.tree.token_lists(nodes), self.tree.log_probs(nodes), fates):
            tracer.add(self.tree.prompt[row["node"]], ids, len(ids), log_prob, row["score"], fate)

    def _results(self) -> Results:
        tree, can_win = self.tree, self._can_win()
        best = by_row(self.rows, can_win.argmax(1)[:, None])[:, 0]
        for search in (~can_win.any(1)).nonzero()[0]:
            best["node"][search], best["score"][search] = self._committed(search)[0], -np.inf
        nodes, lengths = best["node"], tree.depth[best["node"]]
        if self.recorder.wants_steps:  # which are known only now. A text that has ended borrows those of the longest
            paths = tree.paths(nodes)
            for children in np.where(paths == NONE, paths[lengths.argmax()], paths).T:
                self._record(children)
        rows = np.where(np.arange(lengths.max()) < lengths[:, None], np.arange(len(best))[:, None], -1)
        likelihoods = tree.log_probs(nodes) / np.maximum(lengths, 1) ** self.settings.length_penalty
        return Results(nodes, rows, likelihoods, best["score"])

    def _record(self, children: np.ndarray) -> None:
        parents, tokens = self.tree.parent[children], self.tree.token[children]
        logits, internals = self.grower.outputs(parents)
        prediction = RolloutTexts(self.grower.processors, self.tree, parents).predict(logits)
        prediction.allow(np.arange(len(tokens)), tokens)
        self.recorder.record(prediction.log_probs, logits, internals)
