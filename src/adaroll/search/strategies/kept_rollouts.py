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
from .waves import Waves

ROW = np.dtype(
    [
        ("node", np.int64),
        ("score", np.float64),
        ("finished", bool),
        ("out", bool),  # an earlier row has finished at `max_score`, so this one cannot win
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
        self.waves = Waves(self.rows, settings.num_beams, settings.rollout_length, grower, judge)

    def run(self) -> Results:
        while (is_open := self._is_open()).any():
            scored, counted = self.waves.draw(is_open)
            going_on = self._choose(counted)
            if self.recorder.tracer is not None:
                self._trace(self.recorder.tracer, is_open, scored, going_on)
            self._copy(going_on)
            can_win = self._can_win()
            self.rows["node"][~can_win] = NONE
            self.grower.keep(self.rows["node"][self._is_open()], others=self.rows["node"][can_win])
            if self.recorder.streamer is not None:
                self.recorder.stream_shared(self.rows["node"][can_win])
        return self._results()

    def _is_open(self) -> np.ndarray:
        return ~self.rows["finished"] & ~self.rows["out"]

    def _choose(self, counted: np.ndarray) -> np.ndarray:
        """Which rows go on."""
        rows, size = self.rows, self.settings.num_beams
        at_best = counted & self.judge.is_best(rows["score"])
        won = at_best & rows["finished"]
        rows["out"] |= won.cumsum(1) - won > 0
        running = counted & ~rows["finished"]

        # A text is distinct where its node stands for the first time.
        by_text = by_row(rows, np.lexsort((rows["node"], -rows["score"], ~running)))
        is_distinct = np.arange(rows.shape[1]) < running.sum(1)[:, None]
        is_distinct[:, 1:] &= by_text["node"][:, 1:] != by_text["node"][:, :-1]
        bar = np.where(is_distinct & (is_distinct.cumsum(1) <= size), by_text["score"], np.inf).min(1)
        has_enough_at_best = (at_best & running).sum(1) == size
        return running & np.where(has_enough_at_best[:, None], at_best, rows["score"] >= bar[:, None])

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

    def _trace(self, tracer: Tracer, was_open: np.ndarray, scored: np.ndarray, goes_on: np.ndarray) -> None:
        fates = np.where(self.rows["finished"], "finished", np.where(goes_on, "kept", "dropped"))[was_open]
        nodes, scores = self.rows["node"][was_open], np.where(scored, self.rows["score"], np.nan)[was_open]
        for node, ids, score, fate in zip(nodes, self.tree.token_lists(nodes), scores, fates.tolist()):
            tracer.add(self.tree.prompt[node], ids, len(ids), self.tree.log_prob[node], score, fate)
        tracer.end_step()

    def _results(self) -> Results:
        best = self.rows[self._can_win()]
        nodes, lengths = best["node"], self.tree.depth[best["node"]]
        if self.recorder.wants_steps:  # which are known only now. A text that has ended borrows those of the longest
            paths = self.tree.paths(nodes)
            for parents in self.tree.parent[np.where(paths == NONE, paths[lengths.argmax()], paths).T]:
                logits, internals = self.grower.predict(parents)
                scores = RolloutTexts(self.grower.processors, self.tree, parents).log_probs(logits)
                self.recorder.record(scores, logits, internals)
        rows = np.where(np.arange(lengths.max()) < lengths[:, None], np.arange(len(best))[:, None], -1)
        return Results(nodes, rows, self.tree.log_prob[nodes] / lengths**self.settings.length_penalty, best["score"])
