"""The tree of generated tokens, in which the search remembers what it has computed."""

from collections.abc import Iterable, Iterator

import torch


class Node:
    """One continuation of one prompt. Nodes point only downwards, so dropping one frees its subtree at once."""

    __slots__ = ("search", "tokens", "slots", "ended", "children", "logits", "likeliest", "score")

    def __init__(self, search: int, tokens: tuple[int, ...] = (), slots: tuple[int, ...] = (), ended: bool = False):
        self.search = search  # the number of the search that it belongs to
        self.tokens = tokens
        self.slots = slots  # where a shared cache holds each of `tokens`; the last is missing until it has run
        self.ended = ended
        self.children: dict[int, Node] = {}
        self.logits: torch.Tensor | None = None  # for the next token, kept only beside a shared cache
        self.likeliest: list[tuple[float, Node]] | None = None  # a few allowed children and their log-probabilities
        self.score: float | None = None

    def child(self, token: int, ended: bool = False) -> "Node":
        self.children[token] = Node(self.search, (*self.tokens, token), self.slots, ended)
        return self.children[token]


def subtrees(roots: Iterable[Node]) -> Iterator[Node]:
    stack = list(roots)
    while stack:
        yield (node := stack.pop())
        stack += node.children.values()
