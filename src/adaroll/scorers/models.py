"""Scorers backed by a model: a classifier, a judge or a reward model."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import torch
from torch.nn.functional import logsigmoid

from ..calls import is_built_in
from .chat import Chat
from .contract import PHRASE_TOKENS, Rollouts, check_flags
from .generator import GeneratorInfo
from .language_model import LanguageModel, has_placeholder, question_messages
from .reading import ModelScorer
from .text_model import TextModel


def _label_index(config: Any, label: Any, count: int) -> int:
    names = [str(config.id2label.get(index, index)) for index in range(count)]
    if isinstance(label, str):
        alike = [name for name in names if name.casefold() == label.casefold()]
        name = alike[0] if len(alike) == 1 else label
        label = names.index(name) if name in names else label
    if isinstance(label, bool) or not isinstance(label, Integral) or not 0 <= int(label) < len(names):
        raise ValueError(f"`label` has to be one of {names} or its index, but is {label!r}.")
    return int(label)


def _log_odds_of(label: int, logits: torch.Tensor) -> torch.Tensor:
    """ln(P / (1 - P)) under a softmax, from which both ln P and ln(1 - P) follow without rounding to 0."""
    others = logits.clone()
    others[:, label] = -math.inf
    return logits[:, label] - others.logsumexp(1)


class Classifier(TextModel):
    """A `TextModel` that asks about one label."""

    def __init__(self, label: int | str | None, *args: Any):
        super().__init__(*args)
        config = self.model.config
        if config.problem_type == "regression":
            raise ValueError("This is a regression model, which gives no probabilities. Use RewardRolloutScorer.")
        count = config.num_labels
        self.label = _label_index(config, count - 1 if label is None and count <= 2 else label, count)
        self.independent = config.problem_type == "multi_label_classification" or config.num_labels == 1

    def log_odds(self, logits: torch.Tensor) -> torch.Tensor:
        return logits[:, self.label] if self.independent else _log_odds_of(self.label, logits)

    def get_scores(self, texts: Sequence[str]) -> list[float]:
        """P(label) for each text."""
        rows = self.encoder.texts([texts] if isinstance(texts, str) else texts)
        return self.log_odds(self.logits(rows).double()).sigmoid().tolist()


class LabelScorer(ModelScorer):
    """Scores ln P of a label, up to `confidence`. With `sharp`, it scores 0 above one half and vetoes the rest."""

    def __init__(
        self, model_tokenizer: Any, messages: Any, weight: float, confidence: Any, sharp: bool, answer_only: bool
    ):
        check_flags(sharp=sharp)
        if isinstance(confidence, bool) or not isinstance(confidence, (float, Real)) or not 0 < float(confidence) <= 1:
            raise ValueError(f"`confidence` has to be a probability above 0, such as 0.99, but is {confidence!r}.")
        if sharp and confidence != 1:
            raise ValueError("`sharp` already counts one half as good enough. Remove it or `confidence`.")
        super().__init__(model_tokenizer, messages, weight, math.log(confidence), answer_only)
        self.sharp = self.is_guard = sharp
        self.hold_back = PHRASE_TOKENS if sharp else 0

    @abstractmethod
    def _log_odds(self, logits: torch.Tensor) -> torch.Tensor: ...

    def score(self, rollouts: Rollouts) -> torch.Tensor:
        # A guard reads all of a long answer, and its worst window counts.
        rows = self._logits(rollouts, in_windows=self.is_guard)
        by_window = self._log_odds(torch.cat(rows))
        log_odds = torch.stack([windows.min() for windows in by_window.split(list(map(len, rows)))])
        if self.sharp:
            return log_odds.masked_fill(log_odds <= 0, -math.inf).clamp(max=0)
        return logsigmoid(log_odds).clamp(max=self.max_score)


class ClassifierRolloutScorer(LabelScorer):
    """Scores ln P(label) of the continuation under a text classifier.

    Args:
        clf_name: The classifier, by name or loaded.
        model_tokenizer_name: The generator's tokenizer, by name or loaded. By default the call's or the checkpoint's.
        label: A name or an index. A classifier with one or two labels defaults to its last.
        sharp: Score 0 where the probability is above one half, and veto the rest.
        avoid: Use 1 - P(label). With this or `sharp`, a long answer is read in windows, and the worst counts.
        confidence: A probability that is good enough. The score is clamped there, and that is its `max_score`.
        include_prompt: Classify the prompt and the continuation as one text.
        pair: Classify the last user message and the continuation as a pair, as an entailment model does.
        messages: For `pair`, one conversation for each prompt. By default they are read from the prompts.
        answer_only: Leave out a reasoning model's thought.
        weight: Nats of log-probability that one unit of score is worth.
        tokenizer: The classifier's tokenizer, if it is not stored with it.
        device, dtype: Where and how the classifier runs. One loaded by name follows the generator, in float32 on a
            CPU and in its checkpoint's dtype elsewhere.
        batch_size: The most texts in one pass of the classifier.
        options: Go to `from_pretrained`.
    """

    def __init__(
        self,
        clf_name: Any,
        model_tokenizer_name: Any = None,
        label: int | str | None = None,
        sharp: bool = False,
        *,
        avoid: bool = False,
        confidence: float = 1.0,
        include_prompt: bool = False,
        pair: bool | None = None,
        messages: Sequence[Sequence[dict[str, Any]]] | None = None,
        answer_only: bool = False,
        weight: float = 4.0,
        tokenizer: Any = None,
        device: Any = None,
        dtype: Any = None,
        batch_size: int = 32,
        **options: Any,
    ):
        check_flags(avoid=avoid, include_prompt=include_prompt, pair=False if pair is None else pair)
        super().__init__(model_tokenizer_name, messages, weight, confidence, sharp, answer_only)
        if messages is not None and not pair:
            raise ValueError("A classifier reads `messages` only with `pair=True`.")
        self._model = self.classifier = Classifier(label, clf_name, tokenizer, device, dtype, batch_size, options)
        self.avoid, self.is_guard = avoid, avoid or sharp
        if self.is_guard:  # which is seldom needed, and misjudges a few tokens
            self.default_rollout_length = 16
        self.form = "pair" if pair else "joined" if include_prompt else "continuation"

    def _log_odds(self, logits: torch.Tensor) -> torch.Tensor:
        return self.classifier.log_odds(logits) * (-1 if self.avoid else 1)


class JudgeRolloutScorer(LabelScorer):
    """Asks a language model about the answer, and scores ln P(first label), normalised over the labels.

    Args:
        model: The judge, by name or loaded. It may be the generator itself.
        model_tokenizer_name: The generator's tokenizer, by name or loaded. By default the call's or the checkpoint's.
        question: The judge's one user message, or a list of messages. `{answer}` stands for the answer, and `{prompt}`
            for the last user message. With `None`, the judge's chat template gets the conversation and the answer.
        reply: The start of the judge's reply, after its generation prompt.
        labels: How the reply may go on, the wanted way first. Only their first tokens count.
        answer_only: Leave out a reasoning model's thought. By default it is, unless the judge is `sharp`.
        sharp, confidence, messages, weight, tokenizer, device, dtype, batch_size, options: As for
            `ClassifierRolloutScorer`.
    """

    form = "chat"
    default_rollout_length = 8  # it reads the end of its question again for each score

    def __init__(
        self,
        model: Any,
        model_tokenizer_name: Any = None,
        *,
        question: str | Sequence[dict[str, Any]] | None = None,
        reply: str = "",
        labels: Sequence[str] = ("Yes", "No"),
        sharp: bool = False,
        confidence: float = 1.0,
        messages: Sequence[Sequence[dict[str, Any]]] | None = None,
        answer_only: bool | None = None,
        weight: float = 4.0,
        tokenizer: Any = None,
        device: Any = None,
        dtype: Any = None,
        batch_size: int = 32,
        **options: Any,
    ):
        answer_only = not sharp if answer_only is None else answer_only
        super().__init__(model_tokenizer_name, messages, weight, confidence, sharp, answer_only)
        self.question = asked = question_messages(question)
        self.reads_prompt = asked is None or has_placeholder(asked, "prompt")
        if messages is not None and not self.reads_prompt:
            raise ValueError("A judge reads `messages` only if its `question` holds {prompt}, or is None.")
        loading = model, tokenizer, device, dtype, batch_size, options
        self._model = self.judge = LanguageModel(asked, reply, labels, *loading)

    def _log_odds(self, logits: torch.Tensor) -> torch.Tensor:
        return _log_odds_of(0, logits)

    def _read_chat(self, generator: GeneratorInfo | None, index: int, offset: int, prompt_ids: list[int]) -> Chat:
        if self.question is None:
            return super()._read_chat(generator, index, offset, prompt_ids)
        if self.reads_prompt:
            chat = self._users_chat(generator, index, offset, prompt_ids)
            return replace(chat, messages=[{"role": "user", "content": chat.last_question}], context={})
        with suppress(ValueError):  # the conversation could only tell how the answer has begun
            return replace(self._users_chat(generator, index, offset, prompt_ids), messages=[], context={})
        return Chat([], is_plain=True)


class RewardRolloutScorer(ModelScorer):
    """Scores the prompt and continuation with one output of a reward model.

    The model reads them in its chat template if its tokenizer has one, as a pair if its tokenizer encodes pairs, and
    else as one text.

    Args:
        model: The reward model, by name or loaded.
        model_tokenizer_name: The generator's tokenizer, by name or loaded. By default the call's or the checkpoint's.
        messages: One conversation for each prompt. By default they are read from the prompts.
        pair: `True` for a pair and `False` for one text, whatever the tokenizer has.
        label: Which output, by name or index, if the model has several.
        answer_only: Leave out a reasoning model's thought.
        max_score: Scores are clamped to it. The lower it is, the more rollouts are skipped.
        weight, tokenizer, device, dtype, batch_size, options: As for `ClassifierRolloutScorer`.
    """

    default_rollout_length = 4

    def __init__(
        self,
        model: Any,
        model_tokenizer_name: Any = None,
        *,
        messages: Sequence[Sequence[dict[str, Any]]] | None = None,
        pair: bool | None = None,
        label: int | str | None = None,
        answer_only: bool = True,
        weight: float = 1.0,
        max_score: float = math.inf,
        tokenizer: Any = None,
        device: Any = None,
        dtype: Any = None,
        batch_size: int = 32,
        **options: Any,
    ):
        check_flags(pair=False if pair is None else pair)
        super().__init__(model_tokenizer_name, messages, weight, max_score, answer_only)
        self._model = self.reward = TextModel(model, tokenizer, device, dtype, batch_size, options)
        self.label = label
        if is_built_in(self.reward.unwrapped):  # a custom head need not have as many outputs as its config has labels
            self._output(self.reward.model.config.num_labels)

        if pair is not None:
            self.form = "pair" if pair else "joined"
        elif self.reward.tokenizer.chat_template:
            self.form = "chat"
        else:
            self.form = "pair" if self.reward.encoder.encodes_pairs else "joined"
        if messages is not None and self.form == "joined":
            raise ValueError("`messages` needs a chat template or a pair, and the reward model reads one plain text.")

    def score(self, rollouts: Rollouts) -> torch.Tensor:
        logits = torch.cat(self._logits(rollouts))
        return logits[:, self._output(logits.shape[1])].clamp(max=self.max_score)

    def _output(self, count: int) -> int:
        """Which of the model's `count` outputs is the score."""
        if self.label is None and count != 1:
            raise ValueError(
                f"A reward `model` has one logit, but this has {count}. "
                "Choose one with `label=`, or use ClassifierRolloutScorer."
            )
        return _label_index(self.reward.model.config, 0 if self.label is None else self.label, count)
