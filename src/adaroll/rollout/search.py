"""Simulation-guided beam search (Choo et al., NeurIPS 2022) for text: expand, roll out, score, rank, select."""

import heapq
import math
from typing import Any

import torch

from ..scorers.contract import RolloutScorer
from ..scorers.generator import GeneratorInfo
from .beams import Beams, Candidate
from .checks import search_sizes
from .constraints import Constraints, Endings
from .judge import Judge
from .lookahead import Lookahead
from .node import Node
from .output import Recorder
from .rows import Rows


def rollout_search(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    roll_out_scorer: RolloutScorer,
    inputs_tensor: torch.Tensor,
    tokenizer: Any = None,
    streamer: Any = None,
    synced_gpus: bool = False,
    **model_kwargs: Any,
) -> Any:
    """A decoding method for `generate`. `inputs_tensor` is the call's input, before `generate` repeated its rows."""
    config = generation_config
    copies = max(config.num_beams, config.num_return_sequences)
    generator = GeneratorInfo(model, tokenizer)
    roll_out_scorer.check(generator, len(input_ids) // copies)

    recorder = Recorder(model, config, model_kwargs)
    prompt_ids = inputs_tensor if model.config.is_encoder_decoder else input_ids[::copies]
    prompt_mask = model_kwargs.get("attention_mask")
    prompt_of = [row // copies for row in range(0, len(input_ids), config.num_beams)]
    judge = Judge(roll_out_scorer, generator, prompt_ids, prompt_mask, prompt_of, recorder.pad)
    prompts = Rows.prefill(model, input_ids, config, model_kwargs, copies)
    constraints = Constraints(logits_processor, config.num_beams, copies)
    endings = Endings(stopping_criteria, input_ids.shape[1])
    lookahead = Lookahead(prompts, prompt_of, constraints, endings, search_sizes(config)[1], config.num_beams)

    search = _Search(config, lookahead, judge, recorder)
    while search.active:
        search.expand()
        search.score()
        search.select()
        if streamer is not None:
            streamer.put(search.layout()[:, -1].cpu())
    if streamer is not None:
        streamer.end()
    return recorder.output(search.searches, lookahead)


class _Search:
    """The searches of one call, in lockstep: one for each prompt or, with one beam, for each returned sequence."""

    def __init__(self, config: Any, lookahead: Lookahead, judge: Judge, recorder: Recorder):
        self.config, self.lookahead, self.judge, self.recorder = config, lookahead, judge, recorder
        self.size, self.branching = config.num_beams, search_sizes(config)[0]
        endings = lookahead.endings
        shown = max(2, 1 + len(endings.eos)) * self.size if endings.others and self.size > 1 else 0
        roots = map(Node, range(len(lookahead.prompt_of)))
        self.searches = [Beams(root, config, judge.scorer.weight, endings.max_new_tokens, shown) for root in roots]
        self.active = self.searches
        self.length = 0

    def layout(self) -> torch.Tensor:
        """The sequences so far as upstream lays them out: `num_beams` rows for each search, finished or not."""
        groups = [search.finished if search.done else search.running for search in self.searches]
        nodes = [beam.node for beams in groups for beam in _filled(beams, self.size)]
        return self.lookahead.sequences(nodes, self.length, self.recorder.pad)

    def expand(self) -> None:
        """Branch every running beam into its likeliest allowed tokens."""
        beams = [beam for search in self.active for beam in search.running]
        nodes = [beam.node for beam in beams]
        rows = [b.node.search * self.size + place for s in self.active for place, b in enumerate(s.running)]
        logits, outputs = self.lookahead.advance(nodes)

        # Rows of the layout that have no beam borrow the logits of their search's first.
        position = {row: index for index, row in enumerate(rows)}
        everyone = range(len(self.searches) * self.size)
        source = [position.get(row, position.get(row - row % self.size, 0)) for row in everyone]
        logits = logits[source]
        log_probs = self.lookahead.constraints.real_step(self.layout(), logits)
        self.recorder.record(log_probs, logits, outputs, source)

        families = self.lookahead.branch(nodes, log_probs[rows], self.branching)
        shape = len(everyone), max(map(len, families))
        noise = (
            -torch.empty(shape, device="cpu").exponential_().log()
            if self.config.do_sample
            else torch.zeros(shape, device="cpu")
        ).tolist()
        candidates: list[list[Candidate]] = [[] for _ in self.searches]
        for beam, row, family in zip(beams, rows, families):
            history = (*beam.rows, row)
            for (logp, node), gumbel in zip(family, noise[row]):
                candidates[node.search].append(Candidate(node, beam.logp + logp, gumbel, history, node.ended))
        for search, offspring in zip(self.searches, candidates):
            search.open(offspring)
        self.length += 1

    def score(self) -> None:
        """Roll out and score, wave by wave, the candidates that could still be selected."""
        asking = self.active
        while wave := [candidate for search in asking for candidate in search.next_wave(self.judge.ceiling)]:
            wave.sort(key=lambda candidate: candidate.order)  # so that each chunk draws evenly on the searches
            asking = [self.searches[number] for number in {candidate.node.search for candidate in wave}]
            chunks = math.ceil(len(wave) / self.lookahead.cache.width)
            for number in range(chunks):
                self._score(wave[number * len(wave) // chunks : (number + 1) * len(wave) // chunks])

        vetoed = [c for s in self.active for c in s.contenders(self.judge.ceiling) if c.score == -math.inf]
        for candidate, score in zip(vetoed, self.judge([candidate.node for candidate in vetoed])):
            candidate.bare_score = score

    def _score(self, chunk: list[Candidate]) -> None:
        searches = [self.searches[number] for number in {candidate.node.search for candidate in chunk}]
        leaves = self.lookahead.roll_out([candidate.node for candidate in chunk], lambda: self._guesses(searches))
        for candidate, score in zip(chunk, self.judge(leaves)):
            candidate.score = score
        for search in searches:
            for loser in set(search.candidates).difference(search.contenders(self.judge.ceiling)):
                self.lookahead.forget(loser.node)

    def _guesses(self, searches: list[Beams]) -> list[Node]:
        """Branches that will probably need a rollout, soonest first: those of a plain beam search that runs ahead."""
        if self.judge.ceiling == math.inf:  # every branch needs one, so the passes are full
            return []
        steps: list[list[Node]] = [[] for _ in range(self.lookahead.rollout_length + 1)]
        for search in searches:
            level = [(c.logp, c.node) for c in search.favourites(self.lookahead.breadth, self.judge.ceiling)]
            for nodes in steps:
                nodes += [node for _, node in level]
                children = [
                    (base + logp, child) for base, node in level[: self.size] for logp, child in node.likeliest or ()
                ]
                level = heapq.nlargest(self.lookahead.breadth, children, key=lambda pair: pair[0])
        return [node for nodes in steps for node in nodes]

    def select(self) -> None:
        """Commit the best branches, and close the searches that are over."""
        best = {search: search.best() for search in self.active}
        if self.lookahead.endings.others:
            self._apply_other_criteria(best)
        for search, candidates in best.items():
            search.select(candidates)
            if search.done and not search.finished:  # no token was allowed, so the beams end where they are
                if self.length == 1:
                    raise ValueError("The logits processors allow no first token. Loosen the call's constraints.")
                self._end(search.running)
                search.select(search.running)
            for sequence in search.finished + (search.running if search.done else []):
                sequence.node = Node(sequence.node.search, sequence.node.tokens)  # frees its rollout
        self.active = [search for search in self.active if not search.done]

    def _apply_other_criteria(self, best: dict[Beams, list[Candidate]]) -> None:
        """Show the caller's criteria the best candidates, as upstream does. Only those can then be selected."""
        count = self.searches[0].shown or 1
        best.update({search: candidates[:count] for search, candidates in best.items()})
        shown = [c for s in self.searches for c in _filled(best.get(s) or s.finished or s.running, count)]
        ids = self.lookahead.sequences([candidate.node for candidate in shown], self.length, self.recorder.pad)
        stops = self.lookahead.endings.others(ids, self.recorder.scores).tolist()
        current = {candidate for candidates in best.values() for candidate in candidates}
        self._end([c for c, stop in zip(shown, stops) if stop and c in current and not c.ended])

    def _end(self, candidates: list[Candidate]) -> None:
        """End these candidates where they are, with the score of their text alone."""
        leaves = [Node(candidate.node.search, candidate.node.tokens, ended=True) for candidate in candidates]
        for candidate, score in zip(candidates, self.judge(leaves)):
            candidate.ended, candidate.score = True, score


def _filled(items: list[Candidate], size: int) -> list[Candidate]:
    return items + items[:1] * (size - len(items))
