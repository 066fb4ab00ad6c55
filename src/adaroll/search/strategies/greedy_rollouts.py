"""Simulation-guided beam search (Choo et al., NeurIPS 2022) for text: branch, roll out, score, rank, select."""

import math

import numpy as np
import torch

from ...kv.devices import upload
from ...kv.tree import NONE
from ..extend import Extender, ranked_tokens, top_tokens
from ..judge import Judge
from ..output import Recorder, Results
from ..rules import NO_FIRST_TOKEN
from ..settings import Settings
from ..trace import Tracer
from .ranking import CANDIDATE, Ranking, by_row, first_of, is_scored

_GUESSED_STEPS = 6  # how many steps ahead spare rows start rollouts


class GreedyRolloutSearch:
    """The searches of one call, in lockstep: one for each prompt or, with one beam, for each returned sequence.

    `beams`, `finished` and `candidates` hold records, one row for each search. See ranking.py.
    """

    def __init__(self, settings: Settings, extender: Extender, judge: Judge, recorder: Recorder):
        self.settings = settings
        self.extender = extender
        self.judge = judge
        self.recorder = recorder
        self.tree = extender.tree
        self.endings = extender.endings

        # Beam search shows the caller's stopping criteria this many of the best candidates, and selects among those.
        shown = max(2, 1 + len(self.endings.eos)) * settings.num_beams
        shown = shown if self.endings.others and settings.num_beams > 1 else 0
        self.ranking = Ranking(float(judge.scorer.weight), settings.num_beams, shown)
        # The tree keeps a few tokens for each node, under the rollouts' processors. Some calls need more.
        self.needs_logits = (
            recorder.wants_steps
            or not extender.processors.same_in_rollouts
            or self.tree.next_tokens.shape[1] < min(settings.branching_factor, recorder.vocab_size)
        )
        if self.needs_logits:
            extender.keep_recent_logits(like=recorder.prompts.logits)

        roots = self.tree.roots.repeat(settings.searches_per_prompt)
        self.beams = np.zeros((len(roots), settings.num_beams), CANDIDATE)
        self.beams["exists"][:, 0] = True
        self.beams["node"][:, 0] = roots
        self.finished = np.zeros_like(self.beams)
        self.candidates = np.zeros_like(self.beams)
        self.done = np.zeros(len(roots), bool)
        self.beam_rows: list[np.ndarray] = []  # for each step and each row of it, the row that its beam came from
        self.kept_nodes = 0  # in the tree, when it was last pruned
        self.scored_ids: dict[tuple[int, int], list[int]] = {}  # for the trace: this step's, by `_names`

    @property
    def length(self) -> int:
        return len(self.beam_rows)

    def run(self) -> Results:
        while not self.done.all():
            self._branch()
            self._score()
            self._select()
            if self.recorder.streamer is not None:
                self._stream()
        return self._results()

    def _stream(self) -> None:
        if self.settings.num_beams == 1:
            layout = self._layout()
            if self.tree.depth[layout["node"]].max() == self.length:  # else this step found no allowed token
                self.recorder.streamer.put(self._sequences(layout)[:, -1].cpu())
        else:
            can_win = np.concatenate([self.finished[0, :1], self.beams[~self.done].ravel()])
            self.recorder.stream_shared(can_win["node"][can_win["exists"]])

    def _layout(self) -> np.ndarray:
        """The sequences as `generate` lays them out: `num_beams` for each search, finished or not."""
        return _filled(np.where(self.done[:, None], self.finished, self.beams), self.settings.num_beams)

    def _sequences(self, candidates: np.ndarray) -> torch.Tensor:
        return self.recorder.sequences(candidates["node"].ravel(), self.length, self.recorder.pad)

    def _branch(self) -> None:
        """Branch every beam into its likeliest allowed tokens."""
        beams = self.beams.ravel()
        rows = (self.beams["exists"] & ~self.done[:, None]).ravel().nonzero()[0]
        tokens, log_probs = self._likeliest(rows)
        allowed = log_probs > -np.inf
        width = max(allowed.sum(1).max(), 1)

        candidates = np.zeros((len(beams), width), CANDIDATE)
        candidates["exists"][rows] = allowed[:, :width]
        candidates["token"][rows] = tokens[:, :width]
        candidates["log_prob"][rows] = beams["log_prob"][rows, None] + np.where(allowed, log_probs, 0)[:, :width]
        candidates["likelihood"] = candidates["log_prob"]
        if self.settings.do_sample:  # Gumbel noise
            candidates["likelihood"] -= torch.empty(candidates.shape, device="cpu").exponential_().log().numpy()
        candidates["row"] = np.arange(len(beams))[:, None]
        candidates["parent"] = beams["node"][:, None]
        candidates["score"] = np.nan
        candidates["bare_score"] = -np.inf
        exists = candidates["exists"]
        parents, tokens = candidates["parent"][exists], candidates["token"][exists]
        candidates["node"][exists] = self.tree.find(parents, tokens)
        candidates["ended"][exists] = self.endings.ends(self.tree, parents, tokens)

        candidates = candidates.reshape(len(self.beams), -1)
        self.candidates = by_row(candidates, np.lexsort((-candidates["likelihood"], ~candidates["exists"])))
        self.beam_rows.append(beams["row"].copy())

    def _likeliest(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The branch tokens of the beams in these rows, and their log-probabilities."""
        count, runner = self.settings.branching_factor, self.extender.runner
        nodes = self.beams["node"].ravel()[rows]
        distinct, place = np.unique(nodes, return_inverse=True)
        if self.length and not self.needs_logits:
            self.extender.expand(distinct)
            runner.commit(distinct)
            return self.tree.next_tokens[nodes, :count], self.tree.next_log_probs[nodes, :count]

        # A row of the layout that has no beam borrows the logits of its search's first.
        places = np.zeros(self.beams.shape, np.int64)
        places.flat[rows] = place
        source = np.where(self.beams["exists"], places, places[:, :1]).ravel()
        if self.length:
            logits, internals = self.extender.logits(distinct), runner.internals(source)
            runner.commit(distinct)
        else:
            logits, internals = self.recorder.prompts.logits, self.recorder.prompts.internals(source)
        logits = logits[upload(source, logits.device)]
        log_probs = self.extender.processors.real_step(self._sequences(self._layout()), logits)
        self.recorder.record(log_probs, logits, internals)
        values, tokens = top_tokens(log_probs, count)
        return ranked_tokens(values.cpu().numpy()[rows], tokens.cpu().numpy()[rows], count)

    def _score(self) -> None:
        """Roll out and score, wave by wave, the candidates that could still be selected."""
        candidates = self.candidates
        while (wave := self.ranking.next_wave(candidates, self.judge.ceiling)).any():
            columns, searches = wave.T.nonzero()  # in this order each chunk draws evenly on the searches
            chunks = math.ceil(len(columns) / self.extender.runner.max_rows)
            for number in range(chunks):
                part = slice(number * len(columns) // chunks, (number + 1) * len(columns) // chunks)
                chunk = searches[part], columns[part]
                leaves = self.extender.roll_out(
                    self._nodes(candidates, chunk), self.settings.rollout_length, self._guess
                )
                candidates["score"][chunk] = self.judge(leaves)
                if self.recorder.tracer is not None:
                    self.scored_ids.update(zip(_names(candidates[chunk]), self.tree.token_lists(leaves)))
                if len(self.tree) > 1.5 * self.kept_nodes + 64:
                    self._forget_losers()

        if (vetoed := candidates["score"] == -np.inf).any():
            vetoed &= self.ranking.contenders(candidates, self.judge.ceiling)
            candidates["bare_score"][vetoed] = self.judge(self._nodes(candidates, vetoed))

    def _nodes(self, candidates: np.ndarray, index: np.ndarray | tuple[np.ndarray, ...]) -> np.ndarray:
        """The nodes of `candidates[index]`, which are put into the tree."""
        nodes = self.extender.children(candidates["parent"][index], candidates["token"][index])
        candidates["node"][index] = nodes
        return nodes

    def _guess(self, rows: int) -> np.ndarray:
        """Branches that will probably need a rollout, soonest first: those of a plain beam search that runs ahead."""
        if self.judge.ceiling == math.inf:  # then a search asks for every branch at once
            return np.zeros(0, np.int64)
        # The more rows each search can have, the further beyond its beams it guesses. The shares are tuned on a CPU.
        tree, size = self.tree, self.settings.num_beams
        rows = min(rows // int((~self.done).sum()), 64)
        if self.settings.do_sample:  # the noise of later steps is unknown, so wide guesses rarely come true
            rows = 0
        first_breadth, breadth, num_parents = size + max(rows // 4, 2), size + max(rows // 8, 2), size + rows // 16

        columns = self.ranking.order(self.candidates, self.judge.ceiling)[:, :first_breadth]
        favourites = by_row(self.candidates, columns)
        exists = favourites["exists"]
        nodes = np.zeros(exists.shape, np.int64)
        nodes[exists] = self._nodes(self.candidates, (exists.nonzero()[0], columns[exists]))
        log_probs = favourites["log_prob"]

        guesses = [nodes[exists]]
        for _ in range(min(self.settings.rollout_length + 1, _GUESSED_STEPS) - 1):
            parents = nodes[:, :num_parents]
            totals = log_probs[:, : parents.shape[1], None] + tree.next_log_probs[parents, :breadth]
            totals[~tree.expanded[parents]] = -np.inf
            per_parent = totals.shape[2]
            totals = totals.reshape(len(totals), -1)
            columns = (-totals).argsort(axis=1, kind="stable")[:, :breadth]
            log_probs = by_row(totals, columns)
            exists = log_probs > -np.inf
            parents = by_row(parents, columns // per_parent)[exists]
            nodes = np.zeros(exists.shape, np.int64)
            nodes[exists] = self.extender.children(parents, tree.next_tokens[parents, columns[exists] % per_parent])
            guesses += [nodes[exists]]
        return np.concatenate(guesses)

    def _forget_losers(self) -> None:
        """Free the rollouts of the candidates that have been beaten."""
        columns = (self.candidates["node"] != NONE).any(0).nonzero()[0]
        in_tree = self.candidates[:, columns]
        nodes = np.where(
            self.ranking.contenders(in_tree, self.judge.ceiling, vetoes_are_final=True), in_tree["node"], NONE
        )
        self.candidates["node"][:, columns] = nodes
        self._prune(subtrees=nodes[nodes != NONE])

    def _prune(self, subtrees: np.ndarray) -> None:
        sequences = np.concatenate([self.beams, self.finished], axis=1)
        self.tree.keep(subtrees, others=sequences["node"][sequences["exists"]])
        self.kept_nodes = len(self.tree)

    def _select(self) -> None:
        """Commit the best candidates, and close the searches that are over."""
        size = self.settings.num_beams
        ranked = by_row(self.candidates, self.ranking.order(self.candidates))
        scored = is_scored(ranked)
        best = first_of(
            ranked, scored, (self.ranking.shown or 1) if self.endings.others else max(scored.sum(1).max(), 1)
        )
        if self.endings.others:
            self._apply_criteria(best)

        ending = first_of(best, best["exists"] & best["ended"] & (np.arange(best.shape[1]) < size), size)
        going_on = first_of(best, best["exists"] & ~best["ended"], size)
        self._nodes(ending, ending["exists"])
        self._nodes(going_on, going_on["exists"])
        # Where no token was allowed and nothing has finished, the beams end where they are.
        if (stuck := ~best["exists"][:, 0] & ~self.finished["exists"][:, 0]).any():
            if self.length == 1:
                raise ValueError(NO_FIRST_TOKEN)
            ending[stuck] = self.beams[stuck]
            self._end(ending, stuck[:, None] & ending["exists"])
        self._finish(ending)

        self.beams = going_on
        self.done |= ~going_on["exists"][:, 0] | (
            self.finished["exists"][:, 0] if size == 1 else self._cannot_improve()
        )
        going_on = going_on[going_on["exists"] & ~self.done[:, None]]
        if self.recorder.tracer is not None:
            self._trace(self.recorder.tracer, ranked[ranked["exists"]], going_on, ending[ending["exists"]])
        self._prune(subtrees=going_on["node"])

    def _trace(self, tracer: Tracer, candidates: np.ndarray, going_on: np.ndarray, ending: np.ndarray) -> None:
        kept, final_scores = set(_names(going_on)), dict(zip(_names(ending), ending["score"]))
        for candidate, name, beam in zip(candidates, _names(candidates), self.tree.token_lists(candidates["parent"])):
            ids, score, fate = [*beam, name[1]], final_scores.get(name), "finished"
            if score is None:
                ids, score, fate = (
                    self.scored_ids.get(name, ids),
                    candidate["score"],
                    "kept" if name in kept else "dropped",
                )
            tracer.add(self.tree.prompt[candidate["parent"]], ids, self.length, candidate["log_prob"], score, fate)
        self.scored_ids.clear()
        tracer.end_step()

    def _apply_criteria(self, best: np.ndarray) -> None:
        """Show the caller's stopping criteria the best candidates, as beam search does, and end those they stop."""
        count = best.shape[1]
        self._nodes(best, best["exists"])
        idle = np.where(self.finished["exists"][:, :1], self.finished, self.beams)
        shown = np.where(best["exists"][:, :1], _filled(best, count), _filled(idle, count))
        stops = self.endings.others(self._sequences(shown), self.recorder.scores).cpu().numpy()
        self._end(best, stops.reshape(best.shape) & best["exists"] & ~best["ended"])

    def _end(self, candidates: np.ndarray, which: np.ndarray) -> None:
        """End these candidates where they are, with the score of their text alone."""
        candidates["ended"][which] = True
        candidates["score"][which] = self.judge(candidates["node"][which], ending=True)

    def _finish(self, ending: np.ndarray) -> None:
        """Add to the finished sequences, of which each search keeps its best."""
        if ending["exists"].any():
            lengths = np.maximum(self.tree.depth[ending["node"]], 1)
            ending["likelihood"] = ending["log_prob"] / lengths**self.settings.length_penalty
            ending["bare_score"] = -np.inf
            pool = np.concatenate([self.finished, ending], axis=1)
            self.finished = by_row(pool, self.ranking.order(pool)[:, : self.settings.num_beams])

    def _cannot_improve(self) -> np.ndarray:
        """Beam search's `early_stopping` rules, crediting the beams with their highest log-probability and score."""
        settings, beams, worst = self.settings, self.beams, self.finished[:, -1]
        is_full = worst["exists"] & (worst["score"] > -np.inf)
        if settings.early_stopping is True or not is_full.any():
            return is_full
        is_patient = settings.early_stopping == "never" and settings.length_penalty > 0
        length = self.endings.max_new_tokens if is_patient else self.length
        likelihood = np.where(beams["exists"], beams["log_prob"], -np.inf).max(1) / length**settings.length_penalty
        hope = self.ranking.value(likelihood, np.where(beams["exists"], beams["score"], -np.inf).max(1))
        bar = self.ranking.value(worst["likelihood"], worst["score"])
        return is_full & ((hope < bar) | (hope == bar) & (likelihood <= worst["likelihood"]))

    def _results(self) -> Results:
        count = min(self.settings.num_return_sequences, self.settings.num_beams)
        last = self.finished["exists"].sum(1)[:, None] - 1
        best = by_row(self.finished, np.minimum(np.arange(count), last)).ravel()
        lengths, row = self.tree.depth[best["node"]], best["row"]
        rows = np.full((len(best), lengths.max()), -1)
        for step in reversed(range(lengths.max())):
            rows[:, step] = np.where(step < lengths, row, -1)
            row = np.where(step < lengths, self.beam_rows[step][row], row)
        return Results(best["node"], rows, best["likelihood"], best["score"])


def _names(candidates: np.ndarray) -> list[tuple[int, int]]:
    """What tells the candidates of one step apart: the row of the beam, and the token."""
    return list(zip(candidates["row"].tolist(), candidates["token"].tolist()))


def _filled(candidates: np.ndarray, count: int) -> np.ndarray:
    """`count` columns of each row, with the first candidate in place of those that do not exist."""
    columns = np.arange(count)
    return by_row(candidates, np.where(columns < candidates["exists"].sum(1)[:, None], columns, 0))
