"""Scorers backed by a sequence-classification model."""

import copy
import math
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import logsigmoid
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from .checks import check_integer
from .kernels import fast_products
from .scorer import GeneratorInfo, Rollouts
from .text_scorers import TextReader, check_one_per_prompt


class TextModel:
    """A sequence-classification model and its tokenizer, as a function from texts to logits."""

    def __init__(self, model: Any, tokenizer: Any, device: Any, dtype: Any, batch_size: int):
        check_integer("batch_size", batch_size, least=1)
        by_name = isinstance(model, str | os.PathLike)
        if by_name:
            model = AutoModelForSequenceClassification.from_pretrained(model, dtype=dtype or torch.float32)
        elif not isinstance(model, torch.nn.Module):
            raise TypeError(f"The scorer's model has to be a name or a loaded model, but is {model!r}.")
        elif dtype is not None:
            model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
        self.model = model.eval() if device is None else model.eval().to(device)
        self.follows_generator = by_name and device is None

        if tokenizer is None and not model.name_or_path:
            raise ValueError("The scorer's model has no stored tokenizer. Pass its `tokenizer=`.")
        if tokenizer is None or isinstance(tokenizer, str | os.PathLike):
            self.tokenizer = AutoTokenizer.from_pretrained(tokenizer or model.name_or_path)
        else:
            self.tokenizer = copy.deepcopy(tokenizer)
        self.tokenizer.truncation_side = "left"

        config = model.config.get_text_config()
        limits = self.tokenizer.model_max_length, getattr(config, "max_position_embeddings", -1), 1 << 30
        self.window = min(limit for limit in limits if limit > 0)
        self.pad = getattr(config, "pad_token_id", None)
        can_pad = self.pad is not None and getattr(config, "summary_type", None) != "last"
        self.batch_size = batch_size if can_pad else 1

    def follow(self, generator: GeneratorInfo | None) -> None:
        if self.follows_generator and generator and generator.device not in (self.model.device, torch.device("meta")):
            self.model.to(generator.device)

    @torch.no_grad()
    def logits(self, texts: Sequence[str], add_special_tokens: bool = True) -> torch.Tensor:
        """Shape (len(texts), labels), on the CPU. Each distinct text runs once, beside texts of similar length."""
        if not texts:
            return torch.empty(0, self.model.config.num_labels)
        distinct = list(dict.fromkeys(texts))
        encoded = self.tokenizer(
            distinct, add_special_tokens=add_special_tokens, truncation=True, max_length=self.window
        )
        blank = [self.tokenizer.eos_token_id or 0]  # a model cannot run on no tokens
        ids = {text: torch.tensor(row or blank) for text, row in zip(distinct, encoded["input_ids"])}
        distinct.sort(key=lambda text: len(ids[text]))

        logits: dict[str, torch.Tensor] = {}
        for start in range(0, len(distinct), self.batch_size):
            batch = distinct[start : start + self.batch_size]
            input_ids = pad_sequence([ids[text] for text in batch], batch_first=True, padding_value=self.pad or 0)
            mask = pad_sequence([torch.ones_like(ids[text]) for text in batch], batch_first=True)
            with fast_products(self.model):
                output = self.model(
                    input_ids=input_ids.to(self.model.device), attention_mask=mask.to(self.model.device)
                )
            logits.update(zip(batch, output.logits.float().cpu()))
        return torch.stack([logits[text] for text in texts])


class Classifier(TextModel):
    """A `TextModel` that asks about one label."""

    def __init__(self, label: int | str | None, *args: Any):
        super().__init__(*args)
        config = self.model.config
        names = [str(config.id2label[index]) for index in range(config.num_labels)]
        if label is None and len(names) <= 2:
            label = len(names) - 1
        if isinstance(label, str):
            alike = [name for name in names if name.casefold() == label.casefold()]
            name = alike[0] if len(alike) == 1 else label
            label = names.index(name) if name in names else label
        if isinstance(label, bool) or not isinstance(label, int) or not 0 <= label < len(names):
            raise ValueError(f"`label` has to be one of {names} or its index, but is {label!r}.")
        self.label = label
        self.independent = config.problem_type == "multi_label_classification" or len(names) == 1

    def log_odds(self, texts: Sequence[str]) -> torch.Tensor:
        """ln(P / (1 - P)) of the label, from which both ln P and ln(1 - P) follow without rounding to 0."""
        logits = self.logits(texts).double()
        if self.independent:
            return logits[:, self.label]
        return logits[:, self.label] - logits.index_fill(1, torch.tensor(self.label), -math.inf).logsumexp(1)

    def get_scores(self, texts: Sequence[str]) -> list[float]:
        """P(label) for each text."""
        return self.log_odds([texts] if isinstance(texts, str) else texts).sigmoid().tolist()


def _joined(rollouts: Rollouts, tokenizer: Any) -> list[str]:
    gap = " " if rollouts.generator is not None and rollouts.generator.is_encoder_decoder else ""
    return [prompt + gap + continuation for prompt, continuation in zip(*rollouts.texts(tokenizer))]


class ClassifierRolloutScorer(TextReader):
    """Scores ln P(label) of the continuation under a text classifier.

    Args:
        clf_name: The classifier, by name or loaded.
        model_tokenizer_name: The generator's tokenizer, by name or loaded. By default the call's or the checkpoint's.
        label: A name or an index. A classifier with one or two labels defaults to its last.
        sharp: Score 0 where the probability is above one half, and veto the rest.
        avoid: Use 1 - P(label).
        include_prompt: Classify the prompt together with the continuation.
        weight: Nats of log-probability that one unit of score is worth.
        tokenizer: The classifier's tokenizer, if it is not stored with it.
        device, dtype: Where and how the classifier runs. One loaded by name follows the generator, in float32.
        batch_size: The most texts in one pass of the classifier.
    """

    def __init__(
        self,
        clf_name: Any,
        model_tokenizer_name: Any = None,
        label: int | str | None = None,
        sharp: bool = False,
        *,
        avoid: bool = False,
        include_prompt: bool = False,
        weight: float = 4.0,
        tokenizer: Any = None,
        device: Any = None,
        dtype: Any = None,
        batch_size: int = 32,
    ):
        for name, flag in ("sharp", sharp), ("avoid", avoid), ("include_prompt", include_prompt):
            if not isinstance(flag, bool):
                raise TypeError(f"`{name}` has to be True or False, but is {flag!r}.")
        super().__init__(model_tokenizer_name, weight, max_score=0.0)
        self.classifier = Classifier(label, clf_name, tokenizer, device, dtype, batch_size)
        self.sharp, self.avoid, self.include_prompt = sharp, avoid, include_prompt

    def score(self, rollouts: Rollouts) -> torch.Tensor:
        self.classifier.follow(rollouts.generator)
        tokenizer = self.model_tokenizer
        texts = _joined(rollouts, tokenizer) if self.include_prompt else rollouts.texts(tokenizer)[1]
        log_odds = self.classifier.log_odds(texts) * (-1 if self.avoid else 1)
        if self.sharp:
            return log_odds.masked_fill(log_odds <= 0, -math.inf).clamp(max=0)
        return logsigmoid(log_odds)


class RewardRolloutScorer(TextReader):
    """Scores the prompt and continuation with a reward model that has one logit.

    Args:
        model: The reward model, by name or loaded.
        model_tokenizer_name: The generator's tokenizer, by name or loaded. By default the call's or the checkpoint's.
        messages: One conversation for each prompt. The reward model then reads that conversation and the continuation
            as the assistant's answer, in its own chat template, in place of the decoded prompt.
        max_score: Scores are clamped to it. The lower it is, the more rollouts are skipped.
        weight, tokenizer, device, dtype, batch_size: As for `ClassifierRolloutScorer`.
    """

    def __init__(
        self,
        model: Any,
        model_tokenizer_name: Any = None,
        *,
        messages: Sequence[Sequence[dict[str, Any]]] | None = None,
        weight: float = 1.0,
        max_score: float = math.inf,
        tokenizer: Any = None,
        device: Any = None,
        dtype: Any = None,
        batch_size: int = 32,
    ):
        super().__init__(model_tokenizer_name, weight, max_score)
        if messages is not None and not all(isinstance(conversation, list | tuple) for conversation in messages):
            raise TypeError("`messages` has to hold one conversation, a list of messages, for each prompt.")
        self.messages = messages
        self.reward = TextModel(model, tokenizer, device, dtype, batch_size)
        if (labels := self.reward.model.config.num_labels) != 1:
            raise ValueError(f"A reward `model` has one logit, but this has {labels}. Use ClassifierRolloutScorer.")
        if messages is not None and not self.reward.tokenizer.chat_template:
            raise ValueError("`messages` needs a chat template, and the reward model's tokenizer has none.")

    def check(self, generator: GeneratorInfo, num_prompts: int | None) -> None:
        super().check(generator, num_prompts)
        check_one_per_prompt("messages", self.messages, num_prompts)

    def score(self, rollouts: Rollouts) -> torch.Tensor:
        self.reward.follow(rollouts.generator)
        if self.messages is None:
            texts = _joined(rollouts, self.model_tokenizer)
        else:
            answers = zip(rollouts.prompt_index.tolist(), rollouts.texts(self.model_tokenizer)[1])
            chats = [[*self.messages[index], {"role": "assistant", "content": text}] for index, text in answers]
            texts = self.reward.tokenizer.apply_chat_template(chats, tokenize=False)
        logits = self.reward.logits(texts, add_special_tokens=self.messages is None)
        return logits[:, 0].double().clamp(max=self.max_score)
