"""Sample rollouts and keep the winners whole.

After chunk-level beam search (Zhou et al., "Weak-to-Strong Search", 2024) and blockwise controlled decoding (Mudgal et
al., 2024).
"""

import math

import numpy as np

from ...kv.tree import NONE
from ..draw import Sampler
from ..extend import Extender
from ..judge import Judge
from ..output import DrawnSteps, Recorder, Results
from ..rules import NO_FIRST_TOKEN
from ..settings import Settings
from ..trace import Tracer
from .ranking import by_row

_PROBES = 4  # a classifier often misjudges a lone token, so one would raise false alarms

ROW = np.dtype(
    [
        ("node", np.int64),
        ("log_prob", np.float64),
        ("score", np.float64),
        ("finished", bool),
        ("out", bool),  # an earlier row has finished at `max_score`, so this one cannot win
    ]
)


class KeptRolloutSearch:
    """The searches of one call, in lockstep. `rows` has shape (searches, N), and a row's column is its place."""

    def __init__(self, settings: Settings, extender: Extender, judge: Judge, recorder: Recorder):
        self.settings = settings
        self.judge = judge
        self.recorder = recorder
        self.tree = extender.tree
        self.free_rows, self.idle_rows = extender.free_rows, extender.idle_rows
        self.steps = DrawnSteps(recorder) if recorder.wants_steps else None
        self.sampler = Sampler(extender, recorder.prompts, self.steps.add if self.steps else None)

        roots = self.tree.roots.repeat(settings.searches_per_prompt)
        self.rows = np.zeros((len(roots), settings.num_beams * settings.branching_factor), ROW)
        self.rows["node"] = roots[:, None]
        self.spare = np.zeros(len(roots), np.int64)  # rows beyond B in each search's next first wave

    def run(self) -> Results:
        self._probe()
        while (is_open := self._is_open()).any():
            drawn, counted = self._draw(is_open)
            going_on = self._choose(is_open, counted)
            if self.recorder.tracer is not None:
                self._trace(self.recorder.tracer, is_open, drawn, going_on)
            self._copy(going_on)
            self._free_losers()
            if self.recorder.streamer is not None:
                self.recorder.stream_shared(self.rows["node"][self._can_win()])
        return self._results()

    def _probe(self) -> None:
        """Size the first wave by the scores of a few first tokens, which take no pass.

        A guard is content from the start, so B rows will probably do. A goal has yet to be met, and needs them all.
        """
        if self.judge.ceiling < math.inf and self.settings.branching_factor > 1:
            nodes, _, stuck = self.sampler.draw(self.rows["node"][:, :_PROBES].flatten(), 1)
            if not stuck.any():
                is_content = self.judge.is_best(self.judge(nodes)).reshape(len(self.rows), -1).any(1)
                self.spare[~is_content] = max(self.free_rows // len(self.rows) - self.settings.num_beams, 0)

    def _is_open(self) -> np.ndarray:
        return ~self.rows["finished"] & ~self.rows["out"]

    def _draw(self, is_open: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Draw and score, in waves if the scorer has a bound. Returns which rows were drawn, and which count."""
        # While rows are free, all grow at once, and only their scoring comes in waves.
        are_rows_free = is_open.sum() <= self.idle_rows
        grown = self.rows.copy()
        if are_rows_free:
            grown[is_open] = self._grown(grown[is_open])

        drawn = np.zeros_like(is_open)
        counted = is_open
        size = self.settings.num_beams + self.spare if self.judge.ceiling < math.inf else is_open.sum(1)
        while (waiting := counted & ~drawn).any():
            wave = waiting & (waiting.cumsum(1) <= size[:, None])
            rows = grown[wave] if are_rows_free else self._grown(grown[wave])
            rows["score"] = self.judge(rows["node"], ending=rows["finished"])
            self.rows[wave] = rows
            drawn |= wave
            counted = is_open & self._before_the_cut(drawn)
            size = np.maximum(drawn.sum(1), self.free_rows // waiting.any(1).sum())
        self.spare = 2 * (drawn & ~self.judge.is_best(self.rows["score"])).sum(1)  # twice the rows that fell short
        return drawn, counted

    def _grown(self, rows: np.ndarray) -> np.ndarray:
        """These rows, each with a rollout added in place."""
        chunks = math.ceil(len(rows) / self.sampler.runner.max_rows)
        for chunk in np.array_split(rows, chunks):  # views of `rows`
            nodes, log_probs, stuck = self.sampler.draw(chunk["node"], self.settings.rollout_length)
            if (self.tree.depth[nodes] == 0).any():
                raise ValueError(NO_FIRST_TOKEN)
            chunk["node"] = nodes
            chunk["log_prob"] += log_probs
            chunk["finished"] = self.tree.ended[nodes] | stuck
        return rows

    def _before_the_cut(self, drawn: np.ndarray) -> np.ndarray:
        """The places up to the B-th unfinished row at `max_score`, or to the first finished one."""
        at_best = drawn & self.judge.is_best(self.rows["score"])
        going_on, finished = at_best & ~self.rows["finished"], at_best & self.rows["finished"]
        return (going_on.cumsum(1) - going_on < self.settings.num_beams) & (finished.cumsum(1) - finished == 0)

    def _choose(self, was_open: np.ndarray, counted: np.ndarray) -> np.ndarray:
        """Which rows go on."""
        rows, size = self.rows, self.settings.num_beams
        rows["finished"] &= ~was_open | counted  # what was drawn beyond the cut is ignored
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

    def _free_losers(self) -> None:
        can_win = self._can_win()
        self.rows["node"][~can_win] = NONE
        self.tree.keep(subtrees=np.zeros(0, np.int64), others=self.rows["node"][can_win])
        if self.steps:
            self.steps.forget_freed()
        if (is_open := self._is_open()).any():
            self.sampler.commit(self.rows["node"][is_open], self.settings.rollout_length)

    def _trace(self, tracer: Tracer, was_open: np.ndarray, drawn: np.ndarray, goes_on: np.ndarray) -> None:
        fates = np.where(self.rows["finished"], "finished", np.where(goes_on, "kept", "dropped"))[was_open]
        rows, scores = self.rows[was_open], np.where(drawn, self.rows["score"], np.nan)[was_open]
        for row, ids, score, fate in zip(rows, self.tree.token_lists(rows["node"]), scores, fates.tolist()):
            tracer.add(self.tree.prompt[row["node"]], ids, len(ids), row["log_prob"], score, fate)
        tracer.end_step()

    def _results(self) -> Results:
        best = self.rows[self._can_win()]
        lengths = self.tree.depth[best["node"]]
        if self.steps:
            self.steps.record(best["node"])
        rows = np.where(np.arange(lengths.max()) < lengths[:, None], np.arange(len(best))[:, None], -1)
        return Results(best["node"], rows, best["log_prob"] / lengths**self.settings.length_penalty, best["score"])
