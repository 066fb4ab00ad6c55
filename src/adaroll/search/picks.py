"""Picks next tokens from log-probabilities of shape (rows, vocabulary)."""

from typing import NamedTuple

import numpy as np
import torch

_TIES = 8  # tokens read beyond a cut, so that ties there, which half precision makes common, go to the lowest id


class Picks(NamedTuple):
    values: torch.Tensor  # (rows, picks): the log-probabilities
    tokens: torch.Tensor
    first: torch.Tensor  # (rows,): the token to go on with


def drawn_tokens(log_probs: torch.Tensor, count: int) -> Picks:
    """At least `count` independent tokens for each row. A row with nothing to draw from gets token 0."""
    probs = log_probs.exp().nan_to_num_(0)
    probs[:, 0] += probs.amax(-1) == 0
    # For a single sample torch makes a random number for every token of the vocabulary, which is far slower.
    tokens = torch.multinomial(probs, max(count, 2), replacement=True)
    return Picks(log_probs.gather(1, tokens), tokens, tokens[:, 0])


def top_tokens(log_probs: torch.Tensor, count: int) -> Picks:
    """The device's half of finding each row's `count` likeliest tokens."""
    values, tokens = log_probs.topk(min(count + _TIES, log_probs.shape[-1]))
    return Picks(values, tokens, tokens.masked_fill(values < values[:, :1], log_probs.shape[-1]).amin(1))


def ranked_tokens(values: np.ndarray, tokens: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The host's half: the tokens, likeliest first, and their log-probabilities, which are -inf if they are banned."""
    order = np.arange(len(values))[:, None], np.lexsort((tokens, -values))[:, :count]
    return tokens[order], values[order]


def check_numbers(log_probs: np.ndarray) -> None:
    if np.isnan(log_probs).any():
        raise ValueError("The model's logits hold NaN or +inf. Try another dtype or `remove_invalid_values`.")
