"""Keys and values in numbered slots, and the masks that show each token of a pass its own past among them."""

from typing import Any

import torch
from torch.nn.functional import pad
from transformers.cache_utils import Cache, DynamicLayer

from ..calls import input_device

UNSEEN = 1 << 30  # the place in a text of a slot that is not part of it


class Placement:
    """Where the current pass writes and reads. Every layer follows it."""

    lanes = slice(1)
    used = 0  # the slots from this one on are empty
    targets: torch.Tensor  # (lanes, 1, tokens, 1): the slot for each token of the pass
    visible: torch.Tensor | None = None  # the slots that the pass attends to, if not all the used ones


class SlotLayer(DynamicLayer):
    """Keys and values of shape (lanes, heads, slots, head size)."""

    keys: Any
    values: Any

    def __init__(self, placement: Placement):
        super().__init__()
        self.is_initialized = True
        self.placement = placement

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
        if self.keys is None:
            self.keys, self.values = keys[:, :, :0], values[:, :, :0]
        if (used := self.placement.used) > self.keys.shape[2]:
            self.grow(used + max(used // 8, 64))
        return self._write(self.keys, keys), self._write(self.values, values)

    def _write(self, slots: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        placement = self.placement
        slots = slots[placement.lanes, :, : placement.used]
        slots.scatter_(2, placement.targets.to(slots.device).expand_as(states), states.to(slots.dtype))
        return slots if placement.visible is None else slots[:, :, placement.visible.to(slots.device)]

    def grow(self, slots: int) -> None:
        more = slots - self.keys.shape[2]
        self.keys, self.values = pad(self.keys, (0, 0, 0, more)), pad(self.values, (0, 0, 0, more))

    def get_seq_length(self) -> int:
        return self.placement.used - self.placement.targets.shape[2]


class SlotCache:
    """A model's cache for texts of up to `longest` tokens that share slots. A lane is a row of it."""

    def __init__(self, model: Any, longest: float):
        config = model.config.get_text_config()
        self.device = input_device(model)
        self.placement = Placement()
        self.cache = Cache(layers=[SlotLayer(self.placement) for _ in range(config.num_hidden_layers)])
        self.shown, self.hidden = torch.tensor([0, torch.finfo(model.dtype).min], dtype=model.dtype).to(self.device)
        self.layer_types = set(getattr(config, "layer_types", None) or ["sliding_attention"])
        window = getattr(config, "sliding_window", None) if "sliding_attention" in self.layer_types else None
        self.window = window if window and longest > window else None

    def inputs(self, ids: Any, positions: Any, targets: Any, places: Any, seen: Any) -> dict[str, Any]:
        """The model's inputs for one pass. `seen` has shape (lanes, tokens, slots), and the others (lanes, tokens).

        Each token goes into one of the slots `targets`. `places` says how far into its text it is, padding included,
        and `seen` says the same of each slot.
        """
        self.placement.targets = targets[:, None, :, None]
        places, seen = places[:, None, :, None], seen[:, None]
        mask: Any = torch.where(seen <= places, self.shown, self.hidden)
        if self.window:
            sliding = torch.where(seen > places - self.window, mask, self.hidden)
            mask = sliding if len(self.layer_types) == 1 else {"full_attention": mask, "sliding_attention": sliding}
        options = {"cache": self.cache, "use_cache": True, "return_dict": True}
        return {"input_ids": ids, "position_ids": positions, "attention_mask": mask, **options}

    def take(self, prompt_cache: Any, lanes: int, per_lane: int) -> None:
        """Move the keys and values of prompts into the first slots, `per_lane` to a lane, until `give_back`."""
        self.per_lane, self.length = per_lane, prompt_cache.get_seq_length()
        self.taken: list[tuple[Any, SlotLayer, torch.Size]] = []  # a layer of the prompts', ours, and its shape
        for number, source in enumerate(prompt_cache.layers):
            if source.keys is None:  # a layer that reads the keys and values of another
                self.cache.layers[number] = source
                continue
            layer = self.cache.layers[number]
            layer.keys, layer.values = self._in_lanes(source.keys, lanes), self._in_lanes(source.values, lanes)
            self.taken.append((source, layer, source.keys.shape))
            source.keys = source.values = None

    def reserve(self) -> None:
        """Have exactly the slots in use, at addresses that the compiler can count on."""
        for _, layer, _ in self.taken:
            if layer.keys.shape[2] != self.placement.used:
                layer.grow(self.placement.used)
                torch._dynamo.mark_static_address(layer.keys)
                torch._dynamo.mark_static_address(layer.values)

    def give_back(self) -> None:
        for source, layer, (rows, _, tokens, _) in self.taken:
            source.keys = self._by_prompt(layer.keys, tokens).flatten(0, 1)[:rows].clone()
            source.values = self._by_prompt(layer.values, tokens).flatten(0, 1)[:rows].clone()
            layer.keys = layer.values = None

    def _in_lanes(self, states: torch.Tensor, lanes: int) -> torch.Tensor:
        rows, heads, tokens, size = states.shape
        slots = states.new_zeros(lanes, heads, self.per_lane * self.length, size)
        filled = pad(states, (0, 0, 0, 0, 0, 0, 0, lanes * self.per_lane - rows))
        self._by_prompt(slots, tokens).copy_(filled.unflatten(0, (lanes, self.per_lane)))
        return slots

    def _by_prompt(self, slots: torch.Tensor, tokens: int) -> torch.Tensor:
        """A view of each prompt's last `tokens` slots, which are all that a sliding layer has kept of it.

        Its shape is (lanes, per lane, heads, tokens, head size).
        """
        prompts = slots[:, :, : self.per_lane * self.length].unflatten(2, (self.per_lane, self.length))
        return prompts.transpose(1, 2)[:, :, :, self.length - tokens :]
