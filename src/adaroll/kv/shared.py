"""The fast runner: one cache holds each token once, and a tree mask shows each row its own past."""

from typing import Any

import numpy as np
import torch

from .. import calls
from .devices import pace_of, rounded_up, upload
from .masks import TreeMask
from .protocol import Needs
from .rows import Rows
from .slots import SlotCache
from .tree import NONE, Tree

_LANE_SLOTS = 1024  # short prompts share a lane up to about this length


class SharedRunner:
    """Runs nodes of any depth in one pass, and keeps their keys and values for as long as they are in the tree.

    A pass is a grid with one row for each lane of the cache, padded to the busiest lane. Prompts that share a lane
    save padding, at the price of attending to each other's masked slots.
    """

    remembers = True
    runs_all_rows = False

    def __init__(self, prompts: Rows, tree: Tree, max_rows: int, needs: Needs):
        self.model = prompts.model
        self.tree = tree
        self.max_rows = max_rows
        self.output_device = prompts.ids.device
        self.device = self.output_device if self.model.device.type == "meta" else self.model.device

        count, length = len(prompts.ids), prompts.cache.get_seq_length()
        lookahead_slots = 2 * needs.texts * (needs.lookahead + 1)
        fitting = 1 if needs.compiled else max(_LANE_SLOTS // (length + needs.max_new_tokens + lookahead_slots), 1)
        self.lanes = lanes = -(-count // fitting)
        self.per_lane = -(-count // lanes)
        self.length = length
        self.scratch_slot = self.per_lane * length  # follows the prompts' slots. Padding writes to it

        mask, positions = prompts.kwargs.get("attention_mask"), prompts.kwargs.get("position_ids")
        mask = prompts.ids.new_ones(count, length) if mask is None else mask[:, :length].long()
        self.first_position = (mask.sum(1) if positions is None else positions[:, -1].expand(count)).cpu().numpy()
        is_own = np.arange(self.per_lane).repeat(length) == np.arange(count)[:, None] % self.per_lane
        # (prompts, the prompt slots of a lane)
        self.sees_prompt = upload(is_own, self.device) & mask.to(self.device).bool().repeat(1, self.per_lane)

        self.mask = TreeMask(self.model, longest=length + needs.max_new_tokens)

        # By node. A slot is free again as soon as its node has left the tree, which the serial shows.
        self.slot = np.zeros(1, np.int64)
        self.serial = np.zeros(1, np.int64)
        self.wants_hidden_states = bool(prompts.kwargs.get("output_hidden_states"))
        self.options = calls.without_router_loss(self.model, {})
        # A compiled pass has all the lanes, and at least this many columns and slots.
        self.compiled = needs.compiled
        if self.compiled:
            widest = min(max(count * needs.branches, pace_of(self.device).free_rows), max_rows)
            self.columns = rounded_up(-(-widest // count), least=1)
            longest = self.model._previous_max_cache_length + needs.texts * needs.max_new_tokens
            self.slots = rounded_up(longest + 2 * self.columns * (needs.lookahead + 1), least=512)
        spare_slots = 0 if self.compiled else self.per_lane * min(lookahead_slots, 256)
        self.storage = SlotCache(prompts.cache, lanes, self.per_lane, spare_slots)

    def holds(self, nodes: np.ndarray) -> np.ndarray:
        if (missing := self.tree.capacity - len(self.slot)) > 0:
            self.slot = np.pad(self.slot, (0, missing))
            self.serial = np.pad(self.serial, (0, missing))
        return (self.serial[nodes] == self.tree.serial[nodes]) & (self.serial[nodes] > 0)

    def start(self, nodes: np.ndarray, sizes: list[int]) -> None:
        # Each row gets a column in its prompt's lane.
        prompts = self.tree.prompt[nodes]
        lane = prompts // self.per_lane
        lanes = slice(int(lane.min()), int(lane.max()) + 1)  # the others sit this run out
        if self.compiled:
            lanes = slice(0, self.lanes)
        lane -= lanes.start
        so_far = (lane[:, None] == np.arange(lanes.stop - lanes.start)).cumsum(0)  # (rows, lanes)
        column = so_far[np.arange(len(nodes)), lane] - 1
        counts = so_far[np.array(sizes) - 1]  # (passes, lanes): the rows of each lane in each pass
        widths = counts.max(1).tolist()
        if self.compiled:
            widths = [rounded_up(widths[0], least=self.columns)] * len(sizes)
        grid = len(sizes), counts.shape[1], widths[0]  # (passes, lanes, columns)

        # Each token of the run, by its pass and row, gets a free slot and a position.
        held, held_lane = self._held_in(lanes)
        free = self._free_slots(held, held_lane, grid[1], counts.sum(0).max())
        step, row = (np.arange(len(nodes)) < np.array(sizes)[:, None]).nonzero()
        cell = step, lane[row], column[row]
        targets, positions = np.full(grid, self.scratch_slot, np.int64), np.zeros(grid, np.int64)
        targets[cell] = free[lane[row], (counts.cumsum(0) - counts)[step, lane[row]] + column[row]]
        offsets = self.tree.depth[nodes][row] - 1 + step  # from the end of the prompt
        positions[cell] = self.first_position[prompts[row]] + offsets

        used = self._show_pasts(nodes, lane, column, targets)
        if self.mask.window:  # which needs to know how far into its text each slot is
            places = np.zeros((grid[1], max(used, self.slot[held].max(initial=0) + 1)), np.int64)
            places[:, : self.scratch_slot] = np.arange(self.scratch_slot) % self.length
            places[held_lane, self.slot[held]] = self.length + self.tree.depth[held] - 1
            places[lane[row], targets[cell]] = self.length + offsets
            self.places = upload(places[:, :used], self.device)

        self.new_slots = targets[:, lane, column]  # (passes, rows)
        self.passes = zip(*upload(np.array([targets, positions]), self.device), widths)
        self.storage.placement.lanes = lanes
        self.storage.placement.used = used

    def _held_in(self, lanes: slice) -> tuple[np.ndarray, np.ndarray]:
        """The nodes that have a slot in these lanes, and in which of them."""
        held = self.holds(np.arange(self.tree.capacity)).nonzero()[0]
        lane = self.tree.prompt[held] // self.per_lane
        is_inside = (lanes.start <= lane) & (lane < lanes.stop)
        return held[is_inside], lane[is_inside] - lanes.start

    def _show_pasts(self, nodes: np.ndarray, lane: np.ndarray, column: np.ndarray, targets: np.ndarray) -> int:
        """Let each row see its prompt and its ancestors; `step` adds what it writes. Returns the slots in use."""
        ancestors = self.tree.paths(self.tree.parent[nodes])
        slots = np.where(ancestors == NONE, targets[0, lane, column][:, None], self.slot[ancestors])
        used = int(slots.max(initial=targets.max())) + 1
        if self.compiled:
            self.slots = used = rounded_up(used, least=self.slots)
            self.storage.reserve(used)
        rows = upload(np.column_stack([lane, column, self.tree.prompt[nodes], slots]), self.device)
        self.lane, self.column = rows[:, 0], rows[:, 1]
        sees = torch.nn.functional.pad(self.sees_prompt[rows[:, 2]], (0, used - self.scratch_slot))
        self.sees = sees.new_zeros(*targets.shape[1:], used)  # (lanes, columns, slots)
        self.sees[self.lane, self.column] = sees.scatter_(1, rows[:, 3:], True)
        return used

    def _free_slots(self, held: np.ndarray, held_lane: np.ndarray, lanes: int, count: int) -> np.ndarray:
        """The lowest `count` free slots of each lane."""
        first = self.scratch_slot + 1
        taken = np.zeros((lanes, self.slot[held].max(initial=first) + 1 - first + count), bool)
        taken[held_lane, self.slot[held] - first] = True
        return first + taken.argsort(axis=1, kind="stable")[:, :count]

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        targets, positions, width = next(self.passes)
        targets = self.storage.placement.targets = targets[:, :width]
        cells = self.lane[: len(tokens)], self.column[: len(tokens)]
        input_ids = torch.zeros_like(targets)
        input_ids[cells] = tokens.to(self.device)
        sees = self.sees[:, :width].scatter_(2, targets[..., None], True)
        distances = self.places.gather(1, targets)[..., None] - self.places[:, None] if self.mask.window else None
        outputs = (self.compiled or self.model)(
            input_ids=input_ids,
            position_ids=positions[:, :width],
            attention_mask=self.mask(sees, distances),
            output_hidden_states=self.wants_hidden_states,
            use_cache=True,
            return_dict=True,
            cache=self.storage.cache,
            **self.options,
        )

        def by_row(grid: torch.Tensor) -> torch.Tensor:
            grid = grid.to(self.device)
            return grid[0, : len(tokens)] if len(grid) == 1 else grid[cells]

        if self.wants_hidden_states:
            self.last_hidden_states = by_row(outputs.hidden_states[-1])
        return by_row(outputs.logits).to(self.output_device, torch.float32)

    def finish(self, nodes: list[np.ndarray]) -> None:
        for ran, slots in zip(nodes, self.new_slots):
            is_new = ~self.holds(ran)  # a node that ran again keeps its first slot
            self.slot[ran[is_new]] = slots[: len(ran)][is_new]
            self.serial[ran] = self.tree.serial[ran]

    def commit(self, nodes: np.ndarray) -> None:
        pass

    def hidden_states(self) -> torch.Tensor:
        return self.last_hidden_states

    def internals(self, rows: np.ndarray) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        self.storage.give_back()
