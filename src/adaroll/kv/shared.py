"""The fast runner: one cache holds each token once, and a tree mask shows each row its own past."""

from typing import Any

import numpy as np
import torch

from .. import calls
from .devices import rounded_up, upload
from .runner import Runner
from .slots import UNSEEN, SlotCache
from .tree import NONE, ranks


class SharedRunner(Runner):
    """Keeps the keys and values of a node for as long as it is in the tree.

    A pass is a grid with one line for each lane of the cache, padded to the busiest lane with copies of the first row.
    Prompts that share a lane save padding, at the price of attending to each other's masked slots.
    """

    resumes = True
    lane_slots = 1024  # short prompts share a lane up to about this length

    def __init__(self, *args: Any):
        super().__init__(*args)
        prompts, needs, model = self.prompts, self.needs, self.prompts.model
        count, length = len(prompts.ids), prompts.length
        lookahead_slots = 2 * needs.texts * (needs.lookahead + 1)
        self.lanes = -(-count // max(self.lane_slots // (length + needs.max_new_tokens + lookahead_slots), 1))
        self.per_lane = -(-count // self.lanes)
        self.first_slot = self.per_lane * length  # the prompts' slots come before it
        self.storage = SlotCache(model, longest=length + needs.max_new_tokens)
        self.storage.take(prompts.cache, self.lanes, self.per_lane)

        mask, positions = prompts.kwargs.get("attention_mask"), prompts.kwargs.get("position_ids")
        mask = prompts.ids.new_ones(count, length) if mask is None else mask[:, :length].long()
        # After an image, the rotary axes may be far behind the count of tokens. They come last.
        first = mask.sum(1) if positions is None else positions.reshape(-1, *positions.shape[-2:])[-1, :, -1]
        self.first_position = first.expand(count).cpu().numpy()
        owner, place = np.divmod(np.arange(self.first_slot), length)
        is_seen = (owner == np.arange(count)[:, None] % self.per_lane) & (mask.cpu().numpy()[:, place] > 0)
        # (prompts, the prompts' slots of a lane): the place of each slot in the prompt's text
        self.prompt_places = np.where(is_seen, place, UNSEEN).astype(np.int32)
        self.options = calls.without_router_loss(model, {})
        self.options["output_hidden_states"] = bool(prompts.kwargs.get("output_hidden_states"))

    def start(self, nodes: np.ndarray, passes: int) -> None:
        tree, device, rows = self.tree, self.storage.device, np.arange(len(nodes))
        prompts = tree.prompt[nodes]
        lane = prompts // self.per_lane
        column = ranks(lane)
        lanes, columns = self._grid(slice(int(lane.min()), int(lane.max()) + 1), int(column.max()) + 1)
        lane -= lanes.start
        grid = np.zeros((lanes.stop - lanes.start, columns), np.int64)  # the row in each cell
        grid[lane, column] = rows

        # Each cell of each pass gets a free slot.
        targets = self._free_slots(lanes, passes * columns).reshape(len(grid), passes, columns).swapaxes(0, 1)
        self.new_slots = targets[:, lane, column]  # (passes, rows)
        offsets = tree.depth[nodes] - 1 + np.arange(passes)[:, None]  # (passes, rows), from the prompt's end
        places = self.prompts.length + offsets
        paths = tree.paths(tree.parent[nodes])
        shared = (paths == paths[0]).all(0).sum()  # most of a long text, which is then worked out once
        shared_slots, own_slots = tree.slot[paths[0, :shared]], tree.slot[paths[:, shared:]]
        self._show(lanes, int(max(each.max(initial=0) for each in (shared_slots, own_slots, targets))) + 1)

        # For each row, the place of each slot in its text. Padding has slot 0, which the prompts then overwrite.
        seen = np.full(self.storage.placement.used, UNSEEN, np.int32)
        seen[shared_slots] = self.prompts.length + np.arange(shared)
        seen = np.tile(seen, (len(nodes), 1))
        seen[rows[:, None], own_slots] = self.prompts.length + np.arange(shared, paths.shape[1])
        seen[rows, self.new_slots] = places
        seen[:, : self.first_slot] = self.prompt_places[prompts]

        by_row = np.broadcast_arrays(rows, places, self.first_position[prompts] + offsets)
        self.plan = iter(upload(np.stack([targets, *(each[:, grid] for each in by_row)], axis=1), device))
        self.cells, self.seen = upload(lane * columns + column, device), upload(seen[grid], device)

    def _grid(self, lanes: slice, columns: int) -> tuple[slice, int]:
        """The lanes and columns of a run that needs these."""
        return lanes, columns

    def _show(self, lanes: slice, used: int) -> None:
        self.storage.placement.lanes, self.storage.placement.used = lanes, used

    def _free_slots(self, lanes: slice, count: int) -> np.ndarray:
        """The lowest `count` free slots of each lane."""
        (held,) = self.tree.slot.nonzero()
        slots = self.tree.slot[held] - self.first_slot
        is_taken = np.zeros((self.lanes, slots.max(initial=0) + 1 + count), bool)
        is_taken[self.tree.prompt[held] // self.per_lane, slots] = True
        return self.first_slot + is_taken[lanes].argsort(axis=1, kind="stable")[:, :count]

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        targets, grid, places, positions = next(self.plan)  # each of shape (lanes, columns)
        inputs = self.storage.inputs(tokens.to(grid.device)[grid], positions, targets, places.int(), self.seen)
        outputs = (self.compiled or self.prompts.model)(**inputs, **self.options)
        self.hidden_states = [self._by_row(each)[:, None] for each in outputs.get("hidden_states", ())[-1:]]
        return self._by_row(outputs.logits).to(self.device, torch.float32)

    def _by_row(self, grid: torch.Tensor) -> torch.Tensor:
        return grid.flatten(0, 1).index_select(0, self.cells.to(grid.device))

    def finish(self, nodes: np.ndarray) -> None:
        self.tree.slot[nodes] = np.where(nodes == NONE, 0, self.new_slots)

    def internals(self, rows: np.ndarray) -> dict[str, Any]:
        """The last layer's hidden states at most."""
        return {"hidden_states": (self.hidden_states[0][rows],)} if self.hidden_states else {}

    def cache_after(self, prompts: np.ndarray, tokens: torch.Tensor) -> Any:
        self.storage.give_back()
        return super().cache_after(prompts, tokens)


class CompiledSharedRunner(SharedRunner):
    """Every pass has all the lanes, and as many columns and slots as any has had or is likely to need."""

    lane_slots = 0

    def __init__(self, *args: Any):
        super().__init__(*args)
        needs, pace = self.needs, self.pace
        widest = min(max(self.lanes * needs.branches, pace.free_rows), pace.max_rows)
        self.columns = rounded_up(-(-widest // self.lanes), least=1)
        longest = self.prompts.model._previous_max_cache_length + needs.texts * needs.max_new_tokens
        self.storage.placement.used = rounded_up(longest + 2 * self.columns * (needs.lookahead + 1), least=512)

    def _grid(self, lanes: slice, columns: int) -> tuple[slice, int]:
        return slice(0, self.lanes), rounded_up(columns, least=self.columns)

    def _show(self, lanes: slice, used: int) -> None:
        super()._show(lanes, rounded_up(used, least=self.storage.placement.used))
        self.storage.reserve()
