"""The storage of the shared runner: keys and values in numbered slots."""

from typing import Any

import torch
from torch.nn.functional import pad
from transformers.cache_utils import Cache, DynamicLayer


class Placement:
    """Where the current pass writes and reads. The runner sets it, and every layer follows it."""

    lanes: slice
    targets: torch.Tensor  # (lanes, tokens): the slot for each token of the pass
    used: int  # the slots from this one on are empty
    visible: torch.Tensor | None = None  # the slots that the pass attends to, if not all the used ones


class SlotLayer(DynamicLayer):
    """Keys and values of shape (lanes, heads, slots, head size)."""

    def __init__(self, placement: Placement, keys: Any = None, values: Any = None):
        super().__init__()
        self.keys = keys
        self.values = values
        self.is_initialized = True
        self.placement = placement

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
        lanes, used = self.placement.lanes, self.placement.used
        if self.keys is None:
            self.keys, self.values = keys[:, :, :0], values[:, :, :0]
        if used > self.keys.shape[2]:
            self.grow(used + max(used // 8, 64))
        targets = self.placement.targets.to(keys.device)[:, None, :, None]
        self.keys[lanes].scatter_(2, targets.expand_as(keys), keys.to(self.keys.dtype))
        self.values[lanes].scatter_(2, targets.expand_as(values), values.to(self.values.dtype))
        visible = slice(used) if self.placement.visible is None else self.placement.visible.to(keys.device)
        return self.keys[lanes, :, visible], self.values[lanes, :, visible]

    def grow(self, slots: int) -> None:
        more = slots - self.keys.shape[2]
        self.keys, self.values = pad(self.keys, (0, 0, 0, more)), pad(self.values, (0, 0, 0, more))

    def get_seq_length(self) -> int:
        return self.placement.used - self.placement.targets.shape[1]


class SlotCache:
    """Takes over the keys and values of the prompts' cache, so that they exist once, until `give_back`.

    A lane is a row of the cache. It starts with `per_lane` prompts of `length` slots each, and free slots follow.
    """

    def __init__(self, prompt_cache: Any, lanes: int, per_lane: int, spare_slots: int):
        self.per_lane = per_lane
        self.length = prompt_cache.get_seq_length()
        self.placement = Placement()
        self._taken: list[tuple[Any, SlotLayer, int, int]] = []  # a prompts' layer, ours, its rows and its tokens
        self.cache = Cache(layers=[])
        for source in prompt_cache.layers:
            if source.keys is None:  # a layer that reads the keys and values of another
                self.cache.layers.append(source)
                continue
            keys, values = (self._in_lanes(states, lanes, spare_slots) for states in (source.keys, source.values))
            self.cache.layers.append(layer := SlotLayer(self.placement, keys, values))
            self._taken.append((source, layer, source.keys.shape[0], source.keys.shape[2]))
            source.keys = source.values = None

    def reserve(self, slots: int) -> None:
        """Have exactly this many slots, at addresses that the compiler can count on."""
        for _, layer, _, _ in self._taken:
            if layer.keys.shape[2] != slots:
                layer.grow(slots)
                torch._dynamo.mark_static_address(layer.keys)
                torch._dynamo.mark_static_address(layer.values)

    def give_back(self) -> None:
        self.cache.layers.clear()
        while self._taken:
            source, layer, rows, tokens = self._taken.pop()
            source.keys = self._by_prompt(layer.keys, tokens).flatten(0, 1)[:rows].clone()
            source.values = self._by_prompt(layer.values, tokens).flatten(0, 1)[:rows].clone()

    def _in_lanes(self, states: torch.Tensor, lanes: int, spare_slots: int) -> torch.Tensor:
        rows, heads, tokens, size = states.shape
        slots = states.new_zeros(lanes, heads, self.per_lane * self.length + spare_slots, size)
        filled = pad(states, (0, 0, 0, 0, 0, 0, 0, lanes * self.per_lane - rows))
        self._by_prompt(slots, tokens).copy_(filled.unflatten(0, (lanes, self.per_lane)))
        return slots

    def _by_prompt(self, slots: torch.Tensor, tokens: int) -> torch.Tensor:
        """A view of each prompt's last `tokens` slots, which are all that a sliding layer has kept of it.

        Its shape is (lanes, per lane, heads, tokens, head size).
        """
        prompts = slots[:, :, : self.per_lane * self.length].unflatten(2, (self.per_lane, self.length))
        return prompts.transpose(1, 2)[:, :, :, self.length - tokens :]
