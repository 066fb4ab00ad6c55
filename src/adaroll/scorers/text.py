"""Scorers that read the generated text."""

import math
import os
import re
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch
import transformers

from ..calls import takes
from .contract import Rollouts, RolloutScorer, as_scores, check_flags, check_settings
from .generator import GeneratorInfo


class TextReader(RolloutScorer):
    """Base of the scorers that decode rollouts. `tokenizer` is the generator's: loaded, a name, or `None`."""

    def __init__(self, tokenizer: Any, weight: float, max_score: float):
        self.weight, self.max_score = weight, max_score
        check_settings(self)
        by_name = isinstance(tokenizer, str | os.PathLike)
        self.model_tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer) if by_name else tokenizer
        self.has_loaded_tokenizer = tokenizer is not None and not by_name
        if tokenizer is not None and not hasattr(self.model_tokenizer, "decode"):
            raise TypeError(f"The generator's tokenizer has to be a tokenizer or its name, but is {tokenizer!r}.")

    def check(self, generator: GeneratorInfo, num_prompts: int | None) -> None:
        if self.model_tokenizer is None:
            _ = generator.tokenizer  # raises if there is none
            generator.check_known(max(chain([0], *generator._prompts)), is_drawn=False)

    def _special_tokens(self, rollouts: Rollouts) -> re.Pattern[str]:
        """The generator's, which a search looks up once."""
        tokenizer = rollouts._tokenizer(self.model_tokenizer)
        make = partial(special_tokens_pattern, tokenizer)
        return rollouts.generator._once(("special tokens", tokenizer), make) if rollouts.generator else make()


def is_mistral_common(tokenizer: Any) -> bool:
    """Such a tokenizer has no added tokens, and writes chats without a template."""
    return getattr(tokenizer, "backend", None) == "mistral_common"


def special_tokens_pattern(tokenizer: Any) -> re.Pattern[str]:
    """Matches the text of any of the tokenizer's special tokens."""
    added = () if is_mistral_common(tokenizer) else tokenizer.added_tokens_decoder.values()
    special = {*(token.content for token in added if token.special), *tokenizer.all_special_tokens}
    longest_first = sorted(special, key=lambda token: (-len(token), token))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def check_one_per_prompt(name: str, count: int, generator: GeneratorInfo, num_prompts: int | None) -> None:
    """Raise unless `count` entries fit the whole input or, if its length is unknown, what has come of it so far."""
    so_far = generator._batch.offset + len(generator._prompts)
    if count < so_far or num_prompts not in (None, count):
        raise ValueError(
            f"`{name}` has {count} entries for {num_prompts or so_far} prompts. Give one for each prompt."
        )


def prompt_numbers(rollouts: Rollouts) -> list[int]:
    """Each row's prompt, counted over the whole input."""
    return [rollouts.prompt_offset + index for index in rollouts.prompt_index.tolist()]


class TextScorer(TextReader):
    """Scores with `fn(prompts, continuations)`, which takes two lists of strings and returns one number for each.

    If `fn` has a parameter called `prompt_index` or `finished`, it also gets that field of `Rollouts`, as a list.
    In a pipeline, `prompt_index` counts over the whole input.
    `skip_special_tokens=False` keeps tags such as `<think>` in the strings.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        tokenizer: Any = None,
        weight: float = 1.0,
        max_score: float = math.inf,
        *,
        skip_special_tokens: bool = True,
    ):
        if not callable(fn):
            raise TypeError(f"`fn` has to be a function of (prompts, continuations), but is {fn!r}.")
        super().__init__(tokenizer, weight, max_score)
        check_flags(skip_special_tokens=skip_special_tokens)
        self.fn, self.skip_special_tokens = fn, skip_special_tokens

    def score(self, rollouts: Rollouts) -> torch.Tensor:
        fields = {"prompt_index": prompt_numbers(rollouts), "finished": rollouts.finished.tolist()}
        extra = {name: values for name, values in fields.items() if takes(self.fn, name)}
        scores = self.fn(*rollouts.texts(self.model_tokenizer, self.skip_special_tokens), **extra)
        return as_scores(scores, f"TextScorer's `fn` ({getattr(self.fn, '__name__', self.fn)})")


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
