"""The cache of a decoder-only scorer model, with which each text runs only from its longest known prefix."""

import bisect
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import Cache

from ..calls import input_device
from ..kv.choose import MODEL_TYPES, takes_tree_mask
from ..kv.devices import upload
from ..kv.masks import TreeMask
from ..kv.slots import Placement, SlotLayer

Tokens = tuple[int, ...]

_PASS_TOKENS = 512  # a pass's mask grows with the square of this
_RECENT_TEXTS = 32  # kept for each prompt, or as many as its last batch had


class _Piece(NamedTuple):
    """New tokens at the end of a text, and the slots of that whole text."""

    tokens: Tokens
    slots: np.ndarray


def can_cache_prefixes(model: Any) -> bool:
    """Whether the model is a causal decoder that scores one token's last hidden state with its `score` layer."""
    config = model.config
    return (
        config.model_type in MODEL_TYPES
        and takes_tree_mask(model)
        and type(model).__name__.endswith("ForSequenceClassification")
        and hasattr(model, "score")
        and getattr(config, "is_causal", True)
        and not getattr(config, "use_bidirectional_attention", False)
    )


class PrefixCache:
    """Holds the keys and values of recent texts in numbered slots. Texts that begin alike share those slots."""

    def __init__(self, model: Any):
        self.model = model
        self.device = input_device(model)
        self.mask = TreeMask(model, longest=math.inf)
        self.placement = Placement()
        self.placement.lanes = slice(1)
        self.placement.used = 0
        self.cache = Cache(layers=[SlotLayer(self.placement) for _ in range(model.config.num_hidden_layers)])
        self.recent: dict[int, list[tuple[Tokens, np.ndarray]]] = {}  # by prompt: texts and their slots, latest last

    def logits(self, texts: Sequence[Tokens], prompts: Sequence[int]) -> torch.Tensor:
        """Shape (len(texts), labels). `prompts` says which texts are likely to begin alike."""
        rows = [(prompt, self._up_to_pooled_token(text)) for prompt, text in zip(prompts, texts)]
        place = {row: number for number, row in enumerate(sorted(set(rows)))}  # the order in which they run
        batches: dict[int, list[Tokens]] = {}
        for prompt, text in place:
            batches.setdefault(prompt, []).append(text)

        free = self._free_slots(sum(len(text) for batch in batches.values() for text in batch))
        pieces: list[_Piece] = []
        recent = dict(self.recent)
        for prompt, batch in batches.items():
            slots_of = dict(recent.get(prompt, []))
            known = sorted(slots_of)
            for text in batch:
                shared = _known_slots(text[:-1], known, slots_of)  # the last token always runs, for its hidden state
                new, free = np.split(free, [len(text) - len(shared)])
                slots_of[text] = np.concatenate([shared, new])
                bisect.insort(known, text)
                pieces.append(_Piece(text[len(shared) :], slots_of[text]))
            latest = recent.get(prompt, []) + [(text, slots_of[text]) for text in batch]
            recent[prompt] = latest[-max(len(batch), _RECENT_TEXTS) :]

        states = torch.cat([self._run(chunk, is_last) for chunk, is_last in _passes(pieces)])
        self.recent = recent
        return self.model.score(states[None])[0].float().cpu()[[place[row] for row in rows]]

    def _up_to_pooled_token(self, text: Tokens) -> Tokens:
        """The model scores the last token that is not padding."""
        end = len(text)
        while end > 1 and text[end - 1] == getattr(self.model.config, "pad_token_id", None):
            end -= 1
        return text[:end]

    def _free_slots(self, count: int) -> np.ndarray:
        is_free = np.ones(self.placement.used + count, bool)
        for texts in self.recent.values():
            for _, slots in texts:
                is_free[slots] = False
        return is_free.nonzero()[0]

    def _run(self, pieces: list[_Piece], is_last: list[bool]) -> torch.Tensor:
        """One pass, with the pieces side by side in one row. Returns the hidden state at the end of each text."""
        visible = np.unique(np.concatenate([piece.slots for piece in pieces]))
        places = np.zeros(len(visible), np.int64)  # how far into its text each visible slot is
        belongs = np.zeros((len(pieces), len(visible)), bool)
        for number, piece in enumerate(pieces):
            columns = visible.searchsorted(piece.slots)
            places[columns] = np.arange(len(columns))
            belongs[number, columns] = True
        lengths = np.array([len(piece.tokens) for piece in pieces])
        targets = np.concatenate([piece.slots[-len(piece.tokens) :] for piece in pieces])
        positions = upload(places[visible.searchsorted(targets)], self.device)

        distances = positions[:, None] - upload(places, self.device)  # (tokens, visible slots)
        sees = upload(belongs.repeat(lengths, axis=0), self.device) & (distances >= 0)
        self.placement.targets = upload(targets[None], self.device)
        self.placement.used = max(self.placement.used, int(targets.max()) + 1)
        self.placement.visible = upload(visible, self.device)
        states = self.model.base_model(
            input_ids=upload(np.concatenate([piece.tokens for piece in pieces])[None], self.device),
            position_ids=positions[None],
            attention_mask=self.mask(sees[None], distances[None]),
            use_cache=True,
            return_dict=True,
            cache=self.cache,
        ).last_hidden_state
        return states[0, upload(lengths.cumsum()[is_last] - 1, states.device)]


def _known_slots(text: Tokens, known: list[Tokens], slots_of: dict[Tokens, np.ndarray]) -> np.ndarray:
    """The slots of the longest prefix that `text` shares with one of the sorted texts `known`."""
    place = bisect.bisect(known, text)
    best = np.zeros(0, np.int64)
    for neighbour in known[max(place - 1, 0) : place + 1]:
        length = min(len(text), len(neighbour))
        differs = np.append(np.not_equal(text[:length], neighbour[:length]), True)
        best = max(best, slots_of[neighbour][: differs.argmax()], key=len)
    return best


def _passes(pieces: list[_Piece]) -> Iterator[tuple[list[_Piece], list[bool]]]:
    """The pieces, cut and packed into passes, and whether each one reaches the end of its text."""
    chunk, is_last, room = [], [], _PASS_TOKENS
    for tokens, slots in pieces:
        while tokens:
            head, tokens = tokens[:room], tokens[room:]
            chunk.append(_Piece(head, slots[: len(slots) - len(tokens)]))
            is_last.append(not tokens)
            room -= len(head)
            if not room:
                yield chunk, is_last
                chunk, is_last, room = [], [], _PASS_TOKENS
    if chunk:
        yield chunk, is_last
