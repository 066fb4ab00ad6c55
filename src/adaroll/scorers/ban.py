"""The scorer for banned phrases."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import regex
import torch

from .contract import PHRASE_TOKENS, Rollouts
from .generator import GeneratorInfo
from .keywords import WORD_END, WORD_START, normalised
from .text import TextReader, check_one_per_prompt, prompt_numbers

_STARTS_A_WORD, _ENDS_A_WORD = (regex.compile(each, regex.WORD) for each in (WORD_START, WORD_END))
_INVISIBLE = regex.compile(r"\p{Default_Ignorable_Code_Point}")  # such as a soft hyphen
_SPACES = re.compile(r"\s{2,}|[^\S ]")
_PROMPT_CHARACTERS = 256  # read before the continuation, beyond the length of the longest phrase


class BanRolloutScorer(TextReader):
    """Vetoes a continuation that holds one of `phrases`, and scores any other 0.

    `phrases` is one list, or one list for each prompt. A string matches as a whole word or phrase, in any letter case,
    and may begin in the prompt. A compiled pattern is searched for in the continuation as it is.
    With `answer_only`, a reasoning model may think what it likes.
    """

    hold_back = PHRASE_TOKENS
    default_rollout_length = 5

    def __init__(self, phrases: Iterable[Any], tokenizer: Any = None, *, answer_only: bool = False):
        super().__init__(tokenizer, weight=1.0, max_score=0.0, answer_only=answer_only)
        if isinstance(phrases, str) or not isinstance(phrases, Iterable) or not (items := list(phrases)):
            raise ValueError(f"`phrases` has to be a list of phrases, or one for each prompt, but is {phrases!r}.")
        self._per_prompt = all(isinstance(item, list | tuple) for item in items)
        self._bans = [_Ban(each) for each in (items if self._per_prompt else [items])]

    def check(self, generator: GeneratorInfo, num_prompts: int | None) -> None:
        super().check(generator, num_prompts)
        if self._per_prompt:
            check_one_per_prompt("phrases", len(self._bans), generator, num_prompts)

    def score(self, rollouts: Rollouts) -> torch.Tensor:
        prompts, continuations, special = self._tagged_texts(rollouts)
        visible = continuations
        if any(ban.patterns for ban in self._bans):
            visible = rollouts.texts(self.model_tokenizer, answer_only=self.answer_only)[1]
        scores = []
        for index, prompt, continuation, shown in zip(prompt_numbers(rollouts), prompts, continuations, visible):
            ban = self._bans[index if self._per_prompt else 0]
            before = prompt[-ban.longest - _PROMPT_CHARACTERS :]
            # A special token may part two words, or be hidden from the reader inside one.
            readings = {(special.sub(gap, before), special.sub(gap, continuation)) for gap in ("", " ")}
            is_banned = any(each.search(shown) for each in ban.patterns) or any(map(ban.has_phrase, *zip(*readings)))
            scores.append(-math.inf if is_banned else 0.0)
        return torch.tensor(scores, dtype=torch.float64, device="cpu")


class _Ban:
    """Phrases are looked up by their first letters, so thousands take about as long as a few."""

    def __init__(self, items: Iterable[Any]):
        self.patterns, self.phrases = [], set()
        for item in items:
            if isinstance(item, re.Pattern | regex.Pattern) and isinstance(item.pattern, str):
                self.patterns.append(item)
            elif isinstance(item, str) and (phrase := _plain(item).strip()):
                self.phrases.add(phrase)
            else:
                raise ValueError(f"Each of `phrases` has to be some text or a compiled pattern, but one is {item!r}.")
        self.longest = max(map(len, self.phrases), default=0)
        self.head = min([4, *map(len, self.phrases)])
        self.lengths: dict[str, set[int]] = defaultdict(set)  # of the phrases, by their first `head` characters
        for phrase in self.phrases:
            self.lengths[phrase[: self.head]].add(len(phrase))

    def has_phrase(self, before: str, continuation: str) -> bool:
        """Whether a phrase ends in the continuation."""
        text, first_end = _plain(before + continuation), len(_plain(before)) + 1
        starts = range(max(first_end - self.longest, 0), len(text) if self.phrases else 0)
        return any(
            first_end <= (end := start + length) <= len(text)
            and text[start:end] in self.phrases
            and _STARTS_A_WORD.match(text, start)
            and _ENDS_A_WORD.match(text, end)
            for start in starts
            for length in self.lengths.get(text[start : start + self.head], ())
        )


def _plain(text: str) -> str:
    return _SPACES.sub(" ", normalised(_INVISIBLE.sub("", text)))
