"""Turns what a scorer's model reads into its input: a text, a pair of texts, or a conversation."""

import copy
import threading
from collections.abc import Sequence
from typing import Any

from .chat import Conversation
from .text import special_tokens_pattern

Encoded = tuple[tuple[int, ...], tuple[int, ...]]  # token ids, and their token types

_ESCAPE = "\ue001"  # a private-use character, put inside text that spells a special token so that it spells none
_settings_lock = threading.Lock()  # a call to a tokenizer first writes its settings into the tokenizer


class Encoder:
    """Encodes within the model's `window`, keeping the end of a long text. Text never becomes a special token."""

    def __init__(self, tokenizer: Any, window: int):
        self.tokenizer, self.window = copy.deepcopy(tokenizer), window
        self.tokenizer.truncation_side = "left"
        self.special = special_tokens_pattern(tokenizer)
        # Unigram vocabularies hold their special tokens as ordinary pieces too, which `split_special_tokens` misses.
        separator = tokenizer.sep_token or tokenizer.eos_token
        self.splits_special_tokens = not separator or tokenizer.convert_tokens_to_ids(separator) not in self._ids(
            separator
        )

    @property
    def encodes_pairs(self) -> bool:
        """Whether the tokenizer marks where one text ends and a second begins, as those of cross-encoders do."""
        return self.tokenizer.sep_token_id in self.texts(["a"], ["b"])[0][0][:-1]

    def texts(self, texts: Sequence[str], second_texts: Sequence[str] | None = None) -> list[Encoded]:
        if len(texts) == 0:
            return []
        columns = [[self._defused(text) for text in column] for column in (texts, second_texts) if column is not None]
        with _settings_lock:
            encoded = self.tokenizer(*columns, split_special_tokens=True, truncation=True, max_length=self.window)
        blank = [self.tokenizer.eos_token_id or 0]  # a model cannot run on no tokens
        rows = [ids or blank for ids in encoded["input_ids"]]
        types = encoded.get("token_type_ids", [[]] * len(rows))
        return [(tuple(ids), tuple(row_types or [0] * len(ids))) for ids, row_types in zip(rows, types)]

    def conversation(self, messages: Conversation) -> Encoded:
        """In the chat template, which stays whole: what does not fit is cut from the oldest messages."""
        while (excess := len(ids := self._templated(messages)) - self.window) > 0:
            messages = self._shortened(messages, excess)
        return tuple(ids), (0,) * len(ids)

    def _ids(self, text: str, literal: bool = True) -> list[int]:
        with _settings_lock:
            encoded = self.tokenizer(text, add_special_tokens=False, split_special_tokens=literal, verbose=False)
        return list(encoded["input_ids"])

    def _broken_up(self, text: str, filler: str) -> str:
        return self.special.sub(lambda match: match[0][0] + filler + match[0][1:], text)

    def _defused(self, text: str) -> str:
        return text if self.splits_special_tokens else self._broken_up(text, " ")

    def _templated(self, messages: Conversation) -> list[int]:
        text = self.tokenizer.apply_chat_template(self._escaped(messages), tokenize=False)
        if _ESCAPE not in text:
            return self._ids(text, literal=False)
        ids = []  # the special tokens left in the text are the template's own
        for between, token in zip(self.special.split(text), [*self.special.findall(text), ""]):
            ids += self._ids(self._defused(between.replace(_ESCAPE, ""))) + self._ids(token, literal=False)
        return ids

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escaped(item) for item in value]
        return self._broken_up(value, _ESCAPE) if isinstance(value, str) else value

    def _shortened(self, messages: Conversation, excess: int) -> Conversation:
        """Without the oldest exchange or, if only one is left, without `excess` tokens of its first text."""
        questions = [place for place, message in enumerate(messages) if message["role"] == "user"]
        if len(questions) > 1:
            return messages[: questions[0]] + messages[questions[1] :]
        for place, message in enumerate(messages):
            if isinstance(content := message.get("content"), str) and content:
                cut = max(len(self.tokenizer.decode(self._ids(content)[:excess])), 1)
                return [*messages[:place], {**message, "content": content[cut:]}, *messages[place + 1 :]]
        raise ValueError(f"The scorer's chat template alone is longer than its window of {self.window} tokens.")
