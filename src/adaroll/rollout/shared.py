"""The fast way to run nodes through a model: one cache holds each token once, and a mask shows each node its past."""

from typing import Any

import torch
from torch.nn.functional import pad
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from .. import _compat
from .kernels import fast_products
from .node import Node, subtrees
from .rows import Rows

# Models that place tokens by `position_ids` alone and apply a 4-D mask as given. Others can be silently wrong under
# such a mask, so this lists only those that the tests compare with a cache-free search.
MODEL_TYPES = frozenset(
    "cohere gemma gemma2 gemma3_text glm glm4 gpt2 gpt_neox granite llama mistral mixtral olmo olmo2 olmo3 opt "
    "phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe smollm3 stablelm starcoder2".split()
)
_PLAIN_INPUTS = (
    "attention_mask cache_position inputs_embeds logits_to_keep output_hidden_states position_ids use_cache"
)
_LANE_TOKENS = 1024  # short prompts share a row of the cache up to about this length


def can_share(prompts: Rows, max_new_tokens: int) -> bool:
    """Whether a `SharedCache` is exact for this model and call."""
    model, cache = prompts.model, prompts.cache
    config = model.config
    if config.model_type not in MODEL_TYPES or not type(model).__module__.startswith("transformers."):
        return False
    if type(cache) is not DynamicCache or cache.offloading or not _compat.obeys_custom_mask(model):
        return False
    window = getattr(config, "sliding_window", None)
    return (
        all(name in _PLAIN_INPUTS.split() or value is cache or value is None for name, value in prompts.kwargs.items())
        and all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers)
        and (not window or cache.get_seq_length() + max_new_tokens <= window)
        and not any(kind in str(_compat.rope_settings(config)) for kind in ("dynamic", "longrope"))  # vary by length
    )


class _SlotLayer(DynamicLayer):
    """Keys and values of shape (lanes, heads, slots, head size). A pass writes into the slots that it was given."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor):
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True
        self.target, self.used = torch.empty(0), keys.shape[2]

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
        if (missing := self.used - self.keys.shape[2]) > 0:
            self.keys, self.values = (pad(old, (0, 0, 0, missing + 128)) for old in (self.keys, self.values))
        target = self.target.to(keys.device)[:, None, :, None]
        self.keys.scatter_(2, target.expand_as(keys), keys.to(self.keys.dtype))
        self.values.scatter_(2, target.expand_as(values), values.to(self.values.dtype))
        return self.keys[:, :, : self.used], self.values[:, :, : self.used]

    def get_seq_length(self) -> int:
        return self.used - self.target.shape[-1]


class SharedCache:
    """Runs nodes of any depth in one pass, and keeps their keys and values for as long as they are in the tree.

    The cache has one row, or lane, for a few prompts. A pass pads each lane to the busiest one, so sharing a lane
    saves padding, at the price of attending to the neighbours' masked slots.
    """

    remembers = True

    def __init__(self, prompts: Rows, prompt_of: list[int], width: int, generated_slots: int):
        self.model, self.width, self.device = prompts.model, width, prompts.ids.device
        count, length = len(prompts.ids), prompts.cache.get_seq_length()
        lanes = -(-count // max(_LANE_TOKENS // (length + generated_slots), 1))
        per_lane = -(-count // lanes)
        self.prompt_of, self.lane_of = prompt_of, [prompt // per_lane for prompt in prompt_of]

        def in_lanes(states: torch.Tensor) -> torch.Tensor:
            states = pad(states, (0, 0, 0, 0, 0, 0, 0, lanes * per_lane - count))
            return states.unflatten(0, (lanes, per_lane)).transpose(1, 2).flatten(2, 3)

        self.layers = [_SlotLayer(in_lanes(layer.keys), in_lanes(layer.values)) for layer in prompts.cache.layers]
        self.kwargs = {_compat.cache_keyword(): Cache(layers=self.layers), "use_cache": True, "return_dict": True}
        self.kwargs["output_hidden_states"] = prompts.kwargs.get("output_hidden_states", False)

        mask, positions = prompts.kwargs.get("attention_mask"), prompts.kwargs.get("position_ids")
        mask = prompts.ids.new_ones(count, length) if mask is None else mask[:, :length]
        self.start = (mask.sum(1) if positions is None else positions[:, -1].expand(count)).tolist()
        place = torch.arange(count, device=self.device)[:, None] % per_lane
        own = torch.arange(per_lane, device=self.device).repeat_interleave(length) == place
        self.sees_prompt = own & mask.to(self.device).bool().repeat(1, per_lane)  # (prompts, prompt slots)
        self.prompt_slots = per_lane * length
        self.taken: list[set[int]] = [set() for _ in range(lanes)]

    def run(self, nodes: list[Node]) -> torch.Tensor:
        """Next-token logits of nodes whose parents have run."""
        lanes: list[list[Node]] = [[] for _ in self.taken]
        where = []
        for node in nodes:
            lane = lanes[self.lane_of[node.search]]
            where.append((self.lane_of[node.search], len(lane)))
            lane.append(node)
        width = max(map(len, lanes))

        # Padding repeats a lane's first node, or any node, and writes to free slots that stay free.
        targets, grid = [], []
        for lane, taken in zip(lanes, self.taken):
            slots = range(self.prompt_slots, self.prompt_slots + len(taken) + width)
            targets.append([slot for slot in slots if slot not in taken][:width])
            for node, slot in zip(lane, targets[-1]):
                node.slots += (slot,)
                taken.add(slot)
            grid += lane + (lane or nodes)[:1] * (width - len(lane))
        used = 1 + max(max(taken | {free[-1]}) for taken, free in zip(self.taken, targets))
        target = torch.tensor(targets, device=self.device)
        for layer in self.layers:
            layer.target, layer.used = target, used

        prompts = [self.prompt_of[node.search] for node in grid]
        positions = [self.start[prompt] + len(node.tokens) - 1 for prompt, node in zip(prompts, grid)]
        deepest = max(len(node.slots) for node in nodes)
        paths = [node.slots + node.slots[-1:] * (deepest - len(node.slots)) for node in grid]
        sees = pad(self.sees_prompt[prompts], (0, used - self.prompt_slots)).scatter_(
            1, target.new_tensor(paths), True
        )
        mask = torch.zeros_like(sees, dtype=self.model.dtype).masked_fill_(~sees, torch.finfo(self.model.dtype).min)

        device = self.device if self.model.device.type == "meta" else self.model.device
        with fast_products(self.model):
            outputs = self.model(
                input_ids=torch.tensor([node.tokens[-1] for node in grid], device=device).view(-1, width),
                position_ids=torch.tensor(positions, device=device).view(-1, width),
                attention_mask=mask.view(-1, 1, width, used).to(device),
                **self.kwargs,
            )
        index = [lane * width + column for lane, column in where]
        self.states = [states.flatten(0, 1)[index] for states in (outputs.hidden_states or ())[-1:]]
        logits = outputs.logits.flatten(0, 1)[index].to(self.device, torch.float32)
        for node, row in zip(nodes, logits):
            node.logits = row.clone()
        return logits

    def hidden_states(self) -> torch.Tensor:
        """The last hidden states of the nodes that ran last, if the prompts asked for hidden states."""
        return self.states[0]

    def advance(self, beams: list[Node]) -> tuple[torch.Tensor, Any]:
        """Make these children of the beams the new beams. Returns their next-token logits, and no other output."""
        self.taken = [set() for _ in self.taken]
        for beam in beams:
            self.taken[self.lane_of[beam.search]].update(beam.slots, *(node.slots[-1:] for node in subtrees([beam])))
        if missing := [beam for beam in beams if beam.logits is None]:
            self.run(missing)
        return torch.stack([beam.logits for beam in beams if beam.logits is not None]), {}

    def release(self, node: Node) -> None:
        """Free the slots of the node and of all that follow it."""
        ran = [follower.slots[-1] for follower in subtrees([node]) if follower.logits is not None]
        self.taken[self.lane_of[node.search]].difference_update(ran)
        node.slots = node.slots[: len(node.tokens) - 1]
