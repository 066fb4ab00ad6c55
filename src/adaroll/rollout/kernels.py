"""Faster matrix products on AMD processors, where torch's default library, MKL, has half the speed of oneDNN."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

_LARGE = 1 << 17  # weights; below this oneDNN's set-up costs more than it saves


@cache
def _mkl_on_amd() -> bool:
    name = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
    return "AMD" in name and torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def fast_products(model: Any) -> AbstractContextManager[Any]:
    """In this context and thread, the model's large float32 linear layers use oneDNN, if that is faster."""
    applies = model.device.type == "cpu" and model.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return _OneDnnLinear() if applies and torch.backends.mkldnn.enabled and _mkl_on_amd() else nullcontext()


class _OneDnnLinear(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (func is linear or func is torch.addmm) and len(args) == 3 and not kwargs and not types:
            inputs, weight, bias = args if func is linear else (args[1], args[2].T, args[0])
            plain = weight.is_cpu and weight.dtype == inputs.dtype == torch.float32 and weight.layout == torch.strided
            fits = (
                weight.ndim == 2 and weight.numel() >= _LARGE and inputs.numel() and (bias is None or bias.ndim == 1)
            )
            if plain and fits and not torch.compiler.is_compiling():
                return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
        return func(*args, **(kwargs or {}))
