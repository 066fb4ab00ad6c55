"""What `output_trace=True` returns: every candidate and its fate, what the call cost, and why it stopped."""

import itertools
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers.generation import stopping_criteria

from .grow import Grower

_FATES = ("finished", "kept", "dropped", "skipped")
_REASONS = {stopping_criteria.StopStringCriteria: "stop_string", stopping_criteria.MaxTimeCriteria: "max_time"}
_SHOWN_CHARACTERS = 60  # of a candidate's committed text


@dataclass
class Trace:
    """
    The record of one search.

    Args:
        candidates (`list[dict]`):
            Each has `prompt`, `step`, `ids`, `committed`, `logp`, `score` and `fate`.
        passes (`int`):
            The generator's forward passes, without its encoder's and any that the scorer makes.
        tokens (`int`):
            The tokens that those passes ran, padding included.
        scored (`int`):
            The rows that reached the scorer.
        stop_reasons (`list[str]`):
            For each returned sequence: "eos", "stop_string", "length", "max_time", "criterion", "no_token" or
            "veto".
    """

    candidates: list[dict[str, Any]] = field(default_factory=list, repr=False)
    passes: int = 0
    tokens: int = 0
    scored: int = 0
    stop_reasons: list[str] = field(default_factory=list)

    def table(self, tokenizer: Any) -> str:
        """The steps as text: each scored candidate's end, then `+` and the rollout that only the scorer saw."""

        def step_of(candidate: dict[str, Any]) -> tuple[int, int]:
            return candidate["prompt"], candidate["step"]

        lines = []
        for (prompt, step), group in itertools.groupby(sorted(self.candidates, key=step_of), step_of):
            candidates = sorted(group, key=lambda candidate: _FATES.index(candidate["fate"]))
            scored = [candidate for candidate in candidates if candidate["score"] is not None]
            lines.append(
                f"prompt {prompt}, step {step}: {len(scored)} scored, {len(candidates) - len(scored)} skipped"
            )
            lines += [_line(candidate, tokenizer) for candidate in scored]
        totals = f"{self.passes} passes, {self.tokens} tokens, {self.scored} scored"
        return "\n".join([*lines, f"{totals}; stopped by {', '.join(self.stop_reasons)}"])


def _line(candidate: dict[str, Any], tokenizer: Any) -> str:
    ids, count = candidate["ids"], candidate["committed"]
    whole, committed = (tokenizer.decode(part, clean_up_tokenization_spaces=False) for part in (ids, ids[:count]))
    committed = committed if whole.startswith(committed) else committed.rstrip("\ufffd")  # half a character
    text = "..." * (len(committed) > _SHOWN_CHARACTERS) + repr(committed[-_SHOWN_CHARACTERS:])
    rollout = f" + {whole[len(committed) :]!r}" if len(ids) > count else ""
    return f"  {candidate['fate']:8} logp {candidate['logp']:7.2f}  score {candidate['score']:8.3f}  {text}{rollout}"


class Tracer:
    """Fills a `Trace` while a search runs."""

    def __init__(self, model: Any):
        self.model = model
        self.thread = threading.get_ident()
        self.trace = Trace()
        self.step = 0
        self.stopped_by: dict[tuple[int, ...], str] = {}  # by prompt and continuation

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Inside, this thread's passes of the model are counted."""
        self.hook = self.model.register_forward_pre_hook(self._count, with_kwargs=True)
        try:
            yield
        finally:
            self.hook.remove()

    @contextmanager
    def not_counting(self) -> Iterator[None]:
        self.hook.remove()
        yield
        self.hook = self.model.register_forward_pre_hook(self._count, with_kwargs=True)

    def counted(self, compiled: Any) -> Any:
        """The compiled call, counted from outside. The hook would be compiled into it."""

        def call(**inputs: Any) -> Any:
            self._count(self.model, (), inputs)
            with self.not_counting():
                return compiled(**inputs)

        return call

    def _count(self, model: Any, args: Any, kwargs: Any = None) -> None:
        if threading.get_ident() == self.thread:
            inputs = [*map(kwargs.get, ("decoder_input_ids", "input_ids", "inputs_embeds")), *args]
            self.trace.passes += 1
            self.trace.tokens += next(each for each in inputs if each is not None).shape[:2].numel()

    def watched(self, criterion: Any) -> Any:
        """A stopping criterion that does the same, and notes the texts that it stops."""
        alone = stopping_criteria.StoppingCriteriaList([criterion])

        def stops(input_ids: torch.Tensor, scores: Any) -> torch.Tensor:
            is_stopped = alone(input_ids, scores)
            for ids in input_ids[is_stopped].tolist():
                self.stopped_by.setdefault(tuple(ids), _REASONS.get(type(criterion), "criterion"))
            return is_stopped

        return stops

    def add(self, prompt: int, ids: list[int], committed: int, logp: float, score: float, fate: str) -> None:
        """One candidate of this step. A `score` of NaN means that it was skipped."""
        is_skipped = math.isnan(score)
        candidate = {"prompt": int(prompt), "step": self.step, "ids": ids, "committed": int(committed)}
        candidate |= {"logp": float(logp), "score": None if is_skipped else float(score)}
        self.trace.candidates.append(candidate | {"fate": "skipped" if is_skipped else fate})

    def end_step(self) -> None:
        self.step += 1

    def finish(self, nodes: np.ndarray, scores: np.ndarray, grower: Grower, scored: int) -> Trace:
        """The trace of a search that returns these nodes."""
        self.trace.scored = scored
        for prompt, ids, score in zip(grower.tree.prompt[nodes], grower.tree.token_lists(nodes), scores):
            reason = self.stopped_by.get((*grower.endings.prompt_ids[prompt].tolist(), *ids), "no_token")
            if score == -math.inf:
                reason = "veto"
            elif ids[-1] in grower.endings.eos:
                reason = "eos"
            elif reason != "stop_string" and len(ids) >= grower.runner.deepest[prompt]:
                reason = "length"
            self.trace.stop_reasons.append(reason)
        return self.trace
