"""Grows the token tree by running the model. Nothing else adds to the tree."""

from collections.abc import Callable

import numpy as np
import torch

from ..kv.devices import Pace, upload
from ..kv.protocol import Runner
from ..kv.tree import NONE, Tree
from .recent import RecentLogits
from .rules import BANNED, Endings, Processors, RolloutTexts

_TIES = 8  # tokens read beyond a cut, so that ties there, which half precision makes common, go to the lowest id


class Extender:
    """Adds children and greedy rollouts. `deepest` holds, for each prompt, the depth at which rollouts stop."""

    def __init__(
        self, tree: Tree, runner: Runner, processors: Processors, endings: Endings, deepest: np.ndarray, pace: Pace
    ):
        self.tree = tree
        self.runner = runner
        self.processors = processors
        self.endings = endings
        self.deepest = deepest
        self.device = processors.prompt_ids.device
        self.free_rows = pace.free_rows
        self.idle_rows = runner.max_rows if runner.runs_all_rows else pace.idle_rows
        self.recent: RecentLogits | None = None
        # Between two reads, rows that have ended run on. A user's code must not see those, and only the host can tell.
        self.passes_per_read = 1 if processors.has_callback or endings.by_text else pace.passes_per_read

    def children(self, parents: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Each parent's child by this token, made if need be."""
        nodes = self.tree.find(parents, tokens)
        is_new = nodes == NONE
        if is_new.any():
            parents, tokens = parents[is_new], tokens[is_new]
            nodes[is_new] = self.tree.add(parents, tokens, self.endings.ends(self.tree, parents, tokens))
        return nodes

    def keep_recent_logits(self, like: torch.Tensor) -> None:
        if self.runner.remembers:
            self.recent = RecentLogits(like)

    def logits(self, nodes: np.ndarray) -> torch.Tensor:
        """The next-token logits of distinct nodes, from one pass at most."""
        if self.recent is not None and (logits := self.recent.get(self.tree.serial[nodes])) is not None:
            return logits
        self.runner.start(nodes, [len(nodes)])
        logits = self.runner.step(upload(self.tree.token[nodes], self.device))
        self.runner.finish([nodes])
        return logits

    def expand(self, nodes: np.ndarray) -> None:
        """See to it that these distinct nodes are expanded, and that the runner holds them."""
        missing = nodes[~self.runner.holds(nodes) | ~self.tree.expanded[nodes]]
        if len(missing):
            missing = missing if self.runner.remembers else nodes
            self._run(missing, np.ones_like(missing))

    def roll_out(self, branches: np.ndarray, length: int, guess: Callable[[int], np.ndarray]) -> np.ndarray:
        """The last node of each branch's greedy rollout of `length` tokens.

        A few more rows add little to the cost of a pass. So where the runner can remember them, spare rows advance
        the rollouts of `guess(rows)`: the branches that will probably be asked for later, soonest first.
        """
        goals = self._goals(branches, length)
        tips, is_open = self._follow(branches, goals)
        if not self.runner.remembers:
            tips[is_open] = branches[is_open]
        while is_open.any():
            nodes, passes = tips[is_open], goals[is_open] - self.tree.depth[tips[is_open]]
            most = min(passes.max(), self.passes_per_read)
            rows = max(len(nodes), min(self.free_rows, self.runner.max_rows))
            if self.runner.remembers and len(nodes) < rows:
                guesses = guess(rows)
                guess_goals = self._goals(guesses, length)
                guess_tips, guess_is_open = self._follow(guesses, guess_goals)
                nodes = np.concatenate([nodes, guess_tips[guess_is_open]])
                passes = np.concatenate([passes, (guess_goals - self.tree.depth[guess_tips])[guess_is_open]])
            nodes, passes = _merged(nodes, np.minimum(passes, most))
            self._run(nodes[:rows], passes[:rows])

            reach = goals if self.runner.remembers else np.minimum(goals, self.tree.depth[tips] + most)
            tips = self._follow(tips, reach)[0]
            is_open &= self._can_grow(tips, goals)
        return tips

    def _goals(self, branches: np.ndarray, length: int) -> np.ndarray:
        """The depth at which each branch's rollout is complete."""
        return np.minimum(self.tree.depth[branches] + length, self.deepest[self.tree.prompt[branches]])

    def _follow(self, nodes: np.ndarray, goals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The furthest known node of each rollout, and whether the rollout goes on from there."""
        tree = self.tree
        while True:
            children = tree.greedy_child[nodes]
            moves = (children != NONE) & (tree.depth[nodes] < goals)
            if not len(moves.nonzero()[0]):
                return nodes.copy(), self._can_grow(nodes, goals)
            nodes = np.where(moves, children, nodes)

    def _can_grow(self, nodes: np.ndarray, goals: np.ndarray) -> np.ndarray:
        tree = self.tree
        is_dead_end = tree.expanded[nodes] & (tree.greedy_child[nodes] == NONE)
        return (tree.depth[nodes] < goals) & ~tree.ended[nodes] & ~is_dead_end

    def _run(self, nodes: np.ndarray, passes: np.ndarray) -> None:
        """Expand distinct nodes and their greedy descendants, `passes[i]` deep. The host reads once, at the end."""
        tree = self.tree
        order = np.lexsort((tree.depth[nodes], -passes))  # so that each pass has the first rows of the one before
        nodes, passes = nodes[order], passes[order]
        sizes = (passes > np.arange(passes[0])[:, None]).sum(1).tolist()
        fan_out = tree.next_tokens.shape[1]

        self.runner.start(nodes, sizes)
        texts = RolloutTexts(self.processors, tree, nodes, passes)
        tokens = upload(tree.token[nodes], self.device)
        found: list[tuple[torch.Tensor, torch.Tensor]] = []
        recent_places = []
        for size in sizes:
            if found:
                tokens = tokens[:size]
                texts.append(tokens)
            logits = self.runner.step(tokens)
            if self.recent is not None:
                recent_places.append(self.recent.put(logits))
            pieces = [top_tokens(piece, fan_out) for piece in texts.log_probs(logits)]
            del logits  # before the next pass makes its own
            values, candidates = (torch.cat(column) for column in zip(*pieces))
            tokens = candidates.masked_fill(values < values[:, :1], torch.iinfo(torch.long).max).amin(1)
            found.append((values, candidates))
        all_values, all_candidates = (torch.cat(column).cpu().numpy() for column in zip(*found))
        all_values[all_values <= BANNED] = -np.inf  # by the model itself, where no processor has run

        ran, start = [], 0
        for size in sizes:
            ran.append(nodes[:size])
            rows = ran[-1].nonzero()[0]  # the others ended in an earlier pass
            next_tokens, log_probs = ranked_tokens(all_values[start + rows], all_candidates[start + rows], fan_out)
            children = np.zeros(len(rows), np.int64)
            goes_on = log_probs[:, 0] > -np.inf
            children[goes_on] = self.children(nodes[rows][goes_on], next_tokens[goes_on, 0])
            tree.expand(nodes[rows], next_tokens, log_probs, children)
            nodes = np.zeros(size, np.int64)
            nodes[rows] = np.where(tree.ended[children], NONE, children)
            start += size
        self.runner.finish(ran)
        if self.recent is not None:
            for places, pass_nodes in zip(recent_places, ran):
                self.recent.label(places, tree.serial[pass_nodes])


def top_tokens(log_probs: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The device's half of finding each row's `count` likeliest tokens: their log-probabilities and their ids."""
    values, tokens = log_probs.topk(min(count + _TIES, log_probs.shape[-1]))
    return values, tokens


def ranked_tokens(values: np.ndarray, tokens: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The host's half: the tokens, likeliest first, and their log-probabilities, which are -inf if they are banned."""
    check_numbers(values)
    order = np.arange(len(values))[:, None], np.lexsort((tokens, -values))[:, :count]
    return tokens[order], values[order]


def check_numbers(log_probs: np.ndarray) -> None:
    if np.isnan(log_probs).any():
        raise ValueError("The model's logits hold NaN or +inf. Try another dtype or `remove_invalid_values`.")


def _merged(nodes: np.ndarray, passes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each node once, in the order of first mention, with the most passes that any mention asks for."""
    distinct = np.fromiter(dict.fromkeys(nodes.tolist()), np.int64)
    order = passes.argsort()
    most = dict(zip(nodes[order].tolist(), passes[order].tolist()))
    return distinct, np.fromiter(map(most.get, distinct.tolist()), np.int64)
