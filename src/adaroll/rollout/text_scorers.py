"""Scorers that read the generated text."""

import math
import re
import unicodedata
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import AutoTokenizer

from .._compat import takes
from .scorer import GeneratorInfo, Rollouts, RolloutScorer, as_scores, check_settings


class TextReader(RolloutScorer):
    """Base of the scorers that decode rollouts. `tokenizer` is the generator's: loaded, a name, or `None`."""

    def __init__(self, tokenizer: Any, weight: float, max_score: float):
        self.weight, self.max_score = weight, max_score
        check_settings(self)
        self.model_tokenizer = AutoTokenizer.from_pretrained(tokenizer) if isinstance(tokenizer, str) else tokenizer
        if tokenizer is not None and not hasattr(self.model_tokenizer, "decode"):
            raise TypeError(f"The generator's tokenizer has to be a tokenizer or its name, but is {tokenizer!r}.")

    def check(self, generator: GeneratorInfo, num_prompts: int | None) -> None:
        if self.model_tokenizer is None:
            _ = generator.tokenizer  # raises if there is none


def check_one_per_prompt(name: str, items: Sequence[Any] | None, num_prompts: int | None) -> None:
    if items is not None and num_prompts is not None and len(items) != num_prompts:
        raise ValueError(f"`{name}` has {len(items)} entries for {num_prompts} prompts. Give one for each prompt.")


class TextScorer(TextReader):
    """Scores with `fn(prompts, continuations)`, which takes two lists of strings and returns one number for each.

    If `fn` has a parameter called `prompt_index`, it also gets each row's prompt number, as a list.
    """

    def __init__(
        self, fn: Callable[..., Any], tokenizer: Any = None, weight: float = 1.0, max_score: float = math.inf
    ):
        if not callable(fn):
            raise TypeError(f"`fn` has to be a function of (prompts, continuations), but is {fn!r}.")
        super().__init__(tokenizer, weight, max_score)
        self.fn = fn

    def score(self, rollouts: Rollouts) -> torch.Tensor:
        extra = {"prompt_index": rollouts.prompt_index.tolist()} if takes(self.fn, "prompt_index") else {}
        scores = self.fn(*rollouts.texts(self.model_tokenizer), **extra)
        return as_scores(scores, f"TextScorer's `fn` ({getattr(self.fn, '__name__', self.fn)})")


class KeywordRolloutScorer(TextReader):
    """Scores the share of `keywords` that the continuation holds as whole words, in any letter case.

    `keywords` is one list of strings, or one list for each prompt. It is a preference, not a guarantee.
    """

    def __init__(self, keywords: Sequence[str] | Sequence[Sequence[str]], tokenizer: Any = None, weight: float = 10.0):
        super().__init__(tokenizer, weight, max_score=1.0)
        self._per_prompt = isinstance(keywords, list | tuple) and not any(isinstance(k, str) for k in keywords)
        lists: Any = keywords if self._per_prompt and keywords else [keywords]
        for words in lists:
            if not (
                isinstance(words, list | tuple) and words and all(isinstance(w, str) and w.strip() for w in words)
            ):
                raise ValueError(f"`keywords` has to be a list of words, or one for each prompt, but has {words!r}.")
        self._patterns = [[_whole_word(word.strip()) for word in words] for words in lists]

    def check(self, generator: GeneratorInfo, num_prompts: int | None) -> None:
        super().check(generator, num_prompts)
        check_one_per_prompt("keywords", self._patterns if self._per_prompt else None, num_prompts)

    def score(self, rollouts: Rollouts) -> torch.Tensor:
        shares = []
        for index, text in zip(rollouts.prompt_index.tolist(), rollouts.texts(self.model_tokenizer)[1]):
            patterns = self._patterns[index if self._per_prompt else 0]
            shares.append(sum(bool(pattern.search(text)) for pattern in patterns) / len(patterns))
        return torch.tensor(shares, dtype=torch.float64)


def _whole_word(word: str) -> re.Pattern[str]:
    # Chinese and Japanese put no spaces between words, so a wide character needs no boundary.
    starts, ends = (unicodedata.east_asian_width(edge) != "W" for edge in (word[0], word[-1]))
    return re.compile(r"(?<!\w)" * starts + re.escape(word) + r"(?!\w)" * ends, re.IGNORECASE)


class BaseRolloutScorer(TextReader):
    """The scorer protocol of mahdiabdollahpour/beam-search-with-rollouts. Subclasses write `get_scores`."""

    weight = math.inf
    model_tokenizer: Any = None

    def __init__(self, model_tokenizer_name: Any = "openai-community/gpt2"):
        super().__init__(model_tokenizer_name, self.weight, self.max_score)

    @abstractmethod
    def get_scores(self, rollout_output: dict[str, torch.Tensor], original_input_ids: torch.Tensor) -> Any:
        """One score for each row of `rollout_output["sequences"]`, which starts with `original_input_ids`' row."""

    def decode(self, input_ids: Any) -> list[str]:
        return list(self.model_tokenizer.batch_decode(input_ids, skip_special_tokens=True))

    def score(self, rollouts: Rollouts) -> torch.Tensor:
        ids = rollouts.continuation_ids
        prompts = ids[:, :0] if rollouts.prompt_ids is None else rollouts.prompt_ids[rollouts.prompt_index]
        scores = self.get_scores({"sequences": torch.cat([prompts, ids], dim=1)}, prompts)
        return as_scores(scores, type(self).__name__)
