"""What a scorer may know about the model that generates."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers

# By model and not by name, since a folder can be saved again with another tokenizer.
_stored_tokenizers: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class GeneratorInfo:
    """What a scorer may know about the model that generates: `device`, `is_encoder_decoder` and `tokenizer`."""

    def __init__(self, model: Any, tokenizer: Any = None):
        self.device: torch.device = model.device
        self.is_encoder_decoder: bool = model.config.is_encoder_decoder
        self._scratch: dict[Any, Any] | None = None  # during a search, what each scorer keeps until its end
        self._model, self._given_tokenizer = model, tokenizer

    @contextmanager
    def _searching(self) -> Iterator[None]:
        self._scratch = {}
        try:
            yield
        finally:
            self._scratch = None

    @cached_property
    def tokenizer(self) -> Any:
        """The call's `tokenizer=`, or else the one stored with the generator's checkpoint."""
        if self._given_tokenizer is not None:
            return self._given_tokenizer
        if self._model not in _stored_tokenizers:
            _stored_tokenizers[self._model] = _load_tokenizer(self._model)
        return _stored_tokenizers[self._model]

    def check_known(self, token: int) -> None:
        """Raise if the stored tokenizer lacks this token, which the caller's own tokenizer may have added."""
        if self._given_tokenizer is None and self.tokenizer.convert_ids_to_tokens(token) is None:
            raise ValueError(f"The tokenizer stored with the generator has no token {token}. Pass `tokenizer=`.")


def _load_tokenizer(model: Any) -> Any:
    missing = ValueError("The scorer needs the generator's tokenizer and none is stored with it. Pass `tokenizer=`.")
    if not model.name_or_path:
        raise missing
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    except (ImportError, OSError, TypeError, ValueError) as error:
        raise missing from error
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # what AutoTokenizer builds from a config alone
        raise missing
    if tokenizer.vocab_size > model.config.get_text_config(decoder=True).vocab_size:
        raise ValueError(f"The tokenizer in {model.name_or_path} has more tokens than the model. Pass `tokenizer=`.")
    return tokenizer
