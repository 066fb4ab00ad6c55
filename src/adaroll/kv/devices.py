"""How much work suits a device at one time."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True)
class Pace:
    max_rows: int  # a wider pass is no faster for each row
    free_rows: int  # up to this width, a pass costs mostly its fixed work
    passes_per_read: int  # the most passes in a row before the host reads their results
    idle_rows: int = 0  # up to this width, leaving rows out of a pass saves nothing


CPU = Pace(max_rows=128, free_rows=32, passes_per_read=1)
ACCELERATOR = Pace(max_rows=1024, free_rows=256, passes_per_read=32, idle_rows=256)


def pace_of(device: torch.device) -> Pace:
    return CPU if device.type == "cpu" else ACCELERATOR


def rounded_up(size: int, least: int) -> int:
    """To one of 1, 2, 3, 4, 6, 8, 12 and so on, since each new size is a shape to compile."""
    step = 1 << max(size.bit_length() - 2, 0)
    return max(-(-size // step) * step, least)


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(array).to(device)


def free_bytes(device: torch.device, model: Any) -> int:
    """The memory that the search can count on, for this model on this device."""
    backend = torch.cpu if device.type in ("cpu", "meta") else torch.get_device_module(device)
    if hasattr(backend, "mem_get_info"):
        free, total = backend.mem_get_info(device)
        free += backend.memory_reserved(device) - backend.memory_allocated(device)
    elif "SC_AVPHYS_PAGES" in getattr(os, "sysconf_names", ()):
        free, total = (os.sysconf(name) * os.sysconf("SC_PAGE_SIZE") for name in ("SC_AVPHYS_PAGES", "SC_PHYS_PAGES"))
        free = max(free, total // 16)  # the system's file cache does not count as free, but gives way
    else:
        free, total = 2 << 30, 16 << 30
    # The ranks of a tensor-parallel model must all make the same passes, whatever each has free.
    return int(total // 8 if (getattr(model, "tp_size", None) or 1) > 1 else free)
