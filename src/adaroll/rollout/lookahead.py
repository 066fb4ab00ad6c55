"""Greedy rollouts on the tree of generated tokens."""

import math
from collections.abc import Callable
from typing import Any

import torch

from .. import _compat
from .constraints import BANNED, Constraints, Endings
from .forked import ForkedCache
from .node import Node
from .rows import Rows, internals
from .shared import SharedCache, can_share


class Lookahead:
    """Grows each search's tree, computing nothing that its cache still holds. Search i continues `prompt_of[i]`."""

    def __init__(
        self,
        prompts: Rows,
        prompt_of: list[int],
        constraints: Constraints,
        endings: Endings,
        rollout_length: int,
        num_beams: int,
    ):
        self.prompts, self.prompt_of, self.constraints, self.endings = prompts, prompt_of, constraints, endings
        self.rollout_length = rollout_length
        self.breadth = num_beams + 2  # how many branches of each coming step are guessed at
        self.room = _positions_left(prompts)
        # Up to `free_width` rows, a pass costs about as much for its fixed work as for its rows.
        width, self.free_width = (128, 32) if prompts.model.device.type == "cpu" else (1024, 256)
        self.cache: SharedCache | ForkedCache
        if can_share(prompts, endings.max_new_tokens) and not prompts.kwargs.get("output_hidden_states"):
            slots = endings.max_new_tokens + 2 * num_beams * (rollout_length + 1)  # about what one search holds
            self.cache = SharedCache(prompts, prompt_of, width, slots * len(prompt_of) // len(prompts.ids))
        else:
            self.cache = ForkedCache(prompts, prompt_of, width)

    def sequences(self, nodes: list[Node], length: int = 0, fill: int = 0) -> torch.Tensor:
        """Prompt and generated tokens of each node, with the latter filled up to `length`."""
        ids = self.prompts.ids
        generated = ids.new_tensor([node.tokens + (fill,) * (length - len(node.tokens)) for node in nodes])
        return torch.cat([ids[[self.prompt_of[node.search] for node in nodes]], generated], dim=1)

    def branch(self, parents: list[Node], log_probs: torch.Tensor, count: int) -> list[list[tuple[float, Node]]]:
        """Each parent's `count` likeliest allowed children with their log-probabilities, the likeliest first."""
        # A few extra, so that ties at the cut, which half precision makes common, go to the lowest token id.
        values, tokens = log_probs.topk(min(count + 8, log_probs.shape[-1]))
        families, born = [], []
        for parent, row_values, row_tokens in zip(parents, values.tolist(), tokens.tolist()):
            if math.isnan(row_values[0]):
                raise ValueError("The model's logits hold NaN or +inf. Try another dtype or `remove_invalid_values`.")
            allowed = sorted((-value, token) for value, token in zip(row_values, row_tokens) if value > BANNED)[:count]
            for _, token in allowed:
                if token not in parent.children:
                    ended = token in self.endings.eos or len(parent.tokens) + 1 >= self.endings.max_new_tokens
                    born.append(parent.child(token, ended))
            families.append([(-cost, parent.children[token]) for cost, token in allowed])
        for indices in _by_depth(born) if self.endings.stop_strings else ():
            nodes = [born[index] for index in indices]
            for node, stops in zip(nodes, self.endings.stop_strings(self.sequences(nodes), None).tolist()):
                node.ended |= stops
        return families

    def roll_out(self, branches: list[Node], guesses: Callable[[], list[Node]]) -> list[Node]:
        """The last node of each branch's rollout.

        A pass costs much the same for a few more rows, so where the cache can remember them, each pass also advances
        the rollouts of `guesses()`: the branches that later waves and steps will probably ask for.
        """
        if self.cache.remembers:
            while tips := self._tips(branches):
                self._run(list(dict.fromkeys(tips + self._tips(guesses())))[: max(len(tips), self.free_width)])
        else:
            growing = [(branch, branch) for branch in branches if self._tips([branch])]
            while growing:
                self._run([node for _, node in growing])
                growing = [(branch, node.likeliest[0][1]) for branch, node in growing if node.likeliest]
                growing = [(branch, node) for branch, node in growing if self._goes_on(branch, node)]
        return [self.follow(branch) for branch in branches]

    def follow(self, branch: Node) -> Node:
        """The furthest node of the branch's rollout that is known."""
        node = branch
        while node.likeliest and self._goes_on(branch, node):
            node = node.likeliest[0][1]
        return node

    def _goes_on(self, branch: Node, node: Node) -> bool:
        depth, room = len(node.tokens), self.room[self.prompt_of[node.search]]
        return not node.ended and depth - len(branch.tokens) < self.rollout_length and depth != room + 1

    def _tips(self, branches: list[Node]) -> list[Node]:
        """The nodes that have to run next for these rollouts to go on."""
        ends = ((branch, self.follow(branch)) for branch in branches)
        return [node for branch, node in ends if node.likeliest is None and self._goes_on(branch, node)]

    def advance(self, beams: list[Node]) -> tuple[torch.Tensor, dict[str, Any]]:
        """Make these nodes the beams. Returns their logits, and their attentions and hidden states if requested."""
        if not beams[0].tokens:
            index = [self.prompt_of[beam.search] for beam in beams]
            return self.prompts.logits[index], internals(self.prompts.outputs, index)
        return self.cache.advance(beams)

    def forget(self, node: Node) -> None:
        """Free what was computed from this node on."""
        self.cache.release(node)
        node.children, node.logits, node.likeliest = {}, None, None

    def _run(self, nodes: list[Node]) -> None:
        logits = self.cache.run(nodes)
        if self.constraints.stateless:  # processors take rows of one length
            for rows in _by_depth(nodes):
                group = [nodes[row] for row in rows]
                prompts = [self.prompt_of[node.search] for node in group]
                self._remember(group, self.constraints.in_rollout(self.sequences(group), logits[rows], prompts))
        else:
            self._remember(nodes, logits.log_softmax(-1))

    def _remember(self, nodes: list[Node], log_probs: torch.Tensor) -> None:
        for node, family in zip(nodes, self.branch(nodes, log_probs, self.breadth)):
            node.likeliest = family


def _by_depth(nodes: list[Node]) -> list[list[int]]:
    """The indices of the nodes, in groups of equal depth."""
    groups: dict[int, list[int]] = {}
    for index, node in enumerate(nodes):
        groups.setdefault(len(node.tokens), []).append(index)
    return list(groups.values())


def _positions_left(prompts: Rows) -> list[Any]:
    """For each prompt, how many more tokens a table of position embeddings has room for. Rollouts stop at its end."""
    config = prompts.model.config.get_text_config(decoder=True)
    limit = getattr(config, "max_position_embeddings", None)
    if not limit or _compat.rope_settings(config):
        return [math.inf] * len(prompts.ids)
    # Padding takes no positions where the model is told them.
    length = prompts.ids.shape[1] if prompts.cache is None else int(prompts.cache.get_seq_length())
    mask = prompts.kwargs.get("attention_mask")
    has_positions = _compat.takes(prompts.model.forward, "position_ids")
    if mask is None or prompts.model.config.is_encoder_decoder or not has_positions:
        return [limit - length] * len(prompts.ids)
    return (limit - mask[:, :length].sum(1)).tolist()
