"""The contract between the search and a scorer."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from .decoding import DecodedPrompt, decoded, special_tokens_pattern, tokenizer_in
from .generator import GeneratorInfo
from .thoughts import Thoughts

PHRASE_TOKENS = 16  # the `hold_back` of the built-in scorers that veto


@dataclass(frozen=True)
class Rollouts:
    """
    A batch of texts to score. Each row is what a beam has generated, a branch token and its rollout.

    Args:
        continuation_ids (`torch.Tensor` of shape `(n, T)`):
            Generated tokens without the prompt, EOS included, padded on the right.
        lengths (`torch.Tensor` of shape `(n,)`):
            The number of real tokens in each row.
        finished (`torch.Tensor` of shape `(n,)`):
            Whether the row has ended, by EOS, a stop string or the length limit.
        prompt_index (`torch.Tensor` of shape `(n,)`):
            The row of `prompt_ids` that the row continues.
        prompt_ids (`torch.Tensor` of shape `(prompts, P)`, *optional*):
            The call's input (the encoder's, for an encoder-decoder), if it was token ids.
        prompt_mask (`torch.Tensor` of shape `(prompts, P)`, *optional*):
            Its attention mask.
        generator (`GeneratorInfo`, *optional*):
            The generator's tokenizer and device. The search always sets it.
        prompt_offset (`int`, *optional*, defaults to 0):
            How many prompts of a pipeline's input came before these.
        log_prob (`torch.Tensor` of shape `(n,)`, *optional*):
            The summed log-probability of the row's tokens, as in `sequences_scores`. The search always sets it.
        truncated (`torch.Tensor` of shape `(n,)`, *optional*):
            Whether the length limit has ended the row. The search always sets it.
    """

    continuation_ids: torch.Tensor
    lengths: torch.Tensor
    finished: torch.Tensor
    prompt_index: torch.Tensor
    prompt_ids: torch.Tensor | None
    prompt_mask: torch.Tensor | None
    generator: GeneratorInfo | None = None
    prompt_offset: int = 0
    log_prob: torch.Tensor | None = None
    truncated: torch.Tensor | None = None

    @property
    def is_encoder_decoder(self) -> bool:
        return self.generator is not None and self.generator.is_encoder_decoder

    def texts(
        self, tokenizer: Any = None, skip_special_tokens: bool = True, answer_only: bool = False
    ) -> tuple[list[str], list[str]]:
        """Each row's prompt and continuation. Joined, the two are the decoded whole.

        `answer_only` leaves a reasoning model's thought out of the continuation, which is empty while it thinks.
        """
        indices, rows, tokenizer = self.prompt_index.tolist(), self._rows(), self._tokenizer(tokenizer)
        decode = partial(decoded, tokenizer, skip_special_tokens=skip_special_tokens)
        prompts = {index: self._decoded_prompt(index, decode) for index in set(indices)}
        if self.is_encoder_decoder:
            pairs = [(prompts[index].text, decode(row)) for index, row in zip(indices, rows)]
        else:
            pairs = [prompts[index].continued(row) for index, row in zip(indices, rows)]
        texts = [text for _, text in pairs]
        if answer_only:
            tagged = self.texts(tokenizer, skip_special_tokens=False)[1] if skip_special_tokens else texts
            answers = self._answers(tokenizer, tagged, skip_special_tokens)
            texts = [answer.get("content", text) for answer, text in zip(answers, texts)]
        return [prompt for prompt, _ in pairs], texts

    def prompt(self, index: int) -> list[int]:
        """The token ids of one prompt, without its padding."""
        if self.prompt_ids is None:
            return []
        ids = self.prompt_ids[index]
        return (ids if self.prompt_mask is None else ids[self.prompt_mask[index].bool()]).tolist()

    def _only(self, rows: torch.Tensor) -> "Rollouts":
        names = "continuation_ids", "lengths", "finished", "prompt_index", "log_prob", "truncated"
        return replace(self, **{name: field[rows] for name in names if (field := getattr(self, name)) is not None})

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        return self.generator._once(key, make) if self.generator else make()

    def _decoded_prompt(self, index: int, decode: "partial[str]") -> DecodedPrompt:
        """A search decodes each prompt once. It knows it again by its bytes, which are quicker to get than a list."""
        row = (each[index].cpu().numpy().tobytes() for each in (self.prompt_ids, self.prompt_mask) if each is not None)
        key = *decode.args, *decode.keywords.values(), *row
        return self._once(key, lambda: DecodedPrompt(self.prompt(index), decode))

    def _special_tokens(self, tokenizer: Any) -> re.Pattern[str]:
        return self._once(("special tokens", tokenizer), partial(special_tokens_pattern, tokenizer))

    def _thoughts(self, tokenizer: Any) -> list[Thoughts]:
        """For each row, those of its prompt."""
        indices, thoughts, special = self.prompt_index.tolist(), {}, self._special_tokens(tokenizer)
        for index in set(indices):
            prompt = self._decoded_prompt(index, partial(decoded, tokenizer, skip_special_tokens=False))
            text = "" if self.is_encoder_decoder else prompt.text
            thoughts[index] = self._once((Thoughts, prompt), partial(Thoughts, tokenizer, text, special))
        return [thoughts[index] for index in indices]

    def _answers(self, tokenizer: Any, texts: list[str], skip_special_tokens: bool) -> list[dict[str, Any]]:
        """What `Thoughts.answer` makes of the rows, whose `texts` have their special tokens."""
        rows = zip(self._thoughts(tokenizer), texts, self._rows())
        return [thoughts.answer(text, ids, skip_special_tokens) for thoughts, text, ids in rows]

    def _rows(self) -> list[list[int]]:
        return [row[:length] for row, length in zip(self.continuation_ids.tolist(), self.lengths.tolist())]

    def _tokenizer(self, given: Any) -> Any:
        """The tokenizer to decode these rollouts with."""
        if given is not None:
            return tokenizer_in(given)
        if self.generator is None:
            raise ValueError("These rollouts have no `generator`. Pass `tokenizer`.")
        if self.prompt_ids is not None:
            self.generator.check_known(int(self.prompt_ids.max()), is_drawn=False)
        self.generator.check_known(int(self.continuation_ids.max()) if self.continuation_ids.numel() else 0)
        return self.generator.tokenizer


class RolloutScorer(ABC):
    """
    Steers `generate(roll_out_scorer=...)`, which ranks branches by `log-probability + weight * score`.

    A subclass needs only `score`. It may set `weight`, the nats of log-probability that one unit of score is worth,
    `max_score`, an upper bound that lets the search skip most rollouts, and `hold_back`, the number of tokens at the
    end of a text that kept rollouts do not stream yet, so that they can take them back after a veto.
    `default_rollout_length` is how many tokens kept rollouts draw between scores, unless the call says.
    """

    weight: float = 1.0
    max_score: float = math.inf
    hold_back: int = 0
    default_rollout_length: int = 2

    @abstractmethod
    def score(self, rollouts: Rollouts) -> torch.Tensor:
        """One score for each row, shape `(n,)`, that depends on that row alone. Higher is better; -inf is a veto."""

    def check(self, generator: GeneratorInfo, num_prompts: int | None) -> None:  # noqa: B027
        """Raise if this scorer cannot serve the call. Runs before decoding, at first with no `num_prompts` yet."""

    def __add__(self, other: "RolloutScorer") -> "RolloutScorer":
        return _Sum(self, other) if isinstance(other, RolloutScorer) else NotImplemented


class _Sum(RolloutScorer):
    def __init__(self, *parts: RolloutScorer):
        for part in parts:
            check_settings(part)
            if part.weight == math.inf:
                raise ValueError(f"Adding scorers needs a finite `weight`, but {type(part).__name__}'s is inf.")
        self.parts = [(part.weight, part) for part in parts]
        self.max_score = sum(part.weight * part.max_score for part in parts)
        self.hold_back = max(part.hold_back for part in parts)
        self.default_rollout_length = min(part.default_rollout_length for part in parts)

    def check(self, generator: GeneratorInfo, num_prompts: int | None) -> None:
        for _, part in self.parts:
            part.check(generator, num_prompts)

    def score(self, rollouts: Rollouts) -> torch.Tensor:
        total = torch.zeros(len(rollouts.lengths), dtype=torch.float64, device="cpu")
        is_best = torch.ones_like(total, dtype=torch.bool)
        for weight, part in self.parts:
            rows = total.isfinite().nonzero()[:, 0]  # a vetoed row is not shown to later parts
            if len(rows):
                scores = checked_scores(part, rollouts if len(rows) == len(total) else rollouts._only(rows))
                total[rows] += weight * scores
                is_best[rows] &= scores == part.max_score
        # Rounding must neither pass the bound, nor fall short of it where every part has reached its own.
        return total.clamp(max=self.max_score).masked_fill(is_best, self.max_score)


def check_flags(**flags: Any) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool | np.bool_):
            raise TypeError(f"`{name}` has to be True or False, but is {flag!r}.")


def check_integer(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise ValueError(f"`{name}` has to be an integer of at least {least}, but is {value!r}.")


def check_settings(scorer: RolloutScorer) -> None:
    """Raise unless the scorer's settings are usable."""
    check_integer("default_rollout_length", scorer.default_rollout_length, least=1)
    check_integer("hold_back", scorer.hold_back, least=0)
    for name, floor, wanted in ("weight", 0, "a positive number"), ("max_score", -math.inf, "a number"):
        value = getattr(scorer, name)
        if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > floor:
            raise ValueError(f"`{name}` of {type(scorer).__name__} has to be {wanted} or math.inf, but is {value!r}.")


def as_scores(result: Any, source: str) -> torch.Tensor:
    """What `source` returned, as floats on the CPU."""
    try:
        dtype = None if hasattr(result, "dtype") else torch.float64
        scores = torch.as_tensor(result, dtype=dtype, device="cpu").detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{source} has to return one number for each row, but returned {result!r}.") from error
    return scores if scores.is_floating_point() else scores.double()


def checked_scores(scorer: RolloutScorer, rollouts: Rollouts) -> torch.Tensor:
    """Call the scorer and hold it to the contract. Returns `(n,)` scores on the CPU, in float64."""
    name, shape = type(scorer).__name__, rollouts.lengths.shape
    scores = as_scores(scorer.score(rollouts), name)
    if scores.shape != shape:
        raise ValueError(f"{name} has to return scores of shape {tuple(shape)}, but returned {tuple(scores.shape)}.")
    if not (scores < math.inf).all():
        raise ValueError(f"{name} returned NaN or +inf. A score has to be finite, or -inf for a veto.")
    # The bound itself may come rounded either way: by the scores' dtype, or by a float32 that they have been in.
    bound = torch.tensor(float(scorer.max_score), dtype=torch.float64, device="cpu")
    is_best = (scores == bound.to(scores.dtype)) | (scores.double() == bound.float().double())
    scores = torch.where(is_best, bound, scores.double())
    if scores.max() > bound:
        raise ValueError(f"{name} returned {scores.max()}, above its `max_score` of {scorer.max_score}. Raise that.")
    return scores
