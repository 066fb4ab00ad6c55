"""Runs a sequence-classification model on encoded texts."""

import math
import os
import threading
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch

from ..calls import takes
from ..search.runners.positions import fixed_rotary_length
from .checkpoint import load_model, load_tokenizer, window_of
from .contract import Rollouts, check_integer
from .encoding import Encoded, Encoder
from .generator import GeneratorInfo
from .prefixes import PrefixCache, can_cache_prefixes

_CPU_PADDING = 48  # tokens in one batch. On a CPU, more of them cost more than another pass
_moving_lock = threading.Lock()


class TextModel:
    """A sequence-classification model and its `encoder`. `options` go to `from_pretrained`."""

    def __init__(self, model: Any, tokenizer: Any, device: Any, dtype: Any, batch_size: int, options: dict[str, Any]):
        check_integer("batch_size", batch_size, least=1)
        by_name = isinstance(model, str | os.PathLike)
        dtype = dtype or options.pop("torch_dtype", None)
        if by_name:
            model = load_model(model, {**options, "dtype": dtype or "auto"})
        elif not isinstance(model, torch.nn.Module):
            raise TypeError(f"The scorer's model has to be a name or a loaded model, but is {model!r}.")
        elif options:
            raise TypeError(f"{sorted(options)} would go to `from_pretrained`, but the model is already loaded.")
        elif dtype is not None:
            model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
        self.model: Any = model.eval() if device is None else model.eval().to(device)

        is_ours = by_name and not {"device_map", "quantization_config"} & options.keys()
        self.follows_generator = is_ours and device is None
        # Half precision is slow on most CPUs. Such parameters are widened there, and keep their dtype elsewhere.
        self.half_dtypes = {
            name: parameter.dtype
            for name, parameter in model.named_parameters()
            if is_ours and dtype is None and parameter.dtype in (torch.bfloat16, torch.float16)
        }
        self.placed_on: torch.device | None = None

        self.tokenizer = load_tokenizer(tokenizer, model, options)
        self.encoder = Encoder(self.tokenizer, window_of(model, self.tokenizer))
        self.pad = getattr(model.config.get_text_config(), "pad_token_id", None)
        self.batch_size = 1 if self.pad is None else batch_size  # a decoder needs the pad id to take a batch
        self.unwrapped: Any = self.model.get_base_model() if hasattr(model, "peft_type") else model
        self.forward_options = {"use_cache": False} if takes(self.unwrapped.forward, "use_cache") else {}

    @torch.no_grad()
    def logits(self, rows: Sequence[Encoded], rollouts: Rollouts | None = None) -> torch.Tensor:
        """Shape (len(rows), labels), on the CPU. Each distinct row runs once, beside rows of similar length."""
        if not rows:
            return torch.empty(0, self.model.config.num_labels, device="cpu")
        generator = rollouts.generator if rollouts else None
        if self.follows_generator and generator is not None and generator.device.type != "meta":
            self._place(generator.device)
        else:
            self._place(self.model.device)

        if rollouts and (prefixes := self._prefix_cache(rollouts.generator)) and self._suit_prefixes(rows):
            return prefixes.logits([ids for ids, _ in rows], rollouts.prompt_index.tolist())

        logits: dict[Encoded, torch.Tensor] = {}
        for batch in self._batches(sorted(dict.fromkeys(rows), key=_length)):
            logits.update(zip(batch, self._forward(batch)))
        return torch.stack([logits[row] for row in rows])

    def _prefix_cache(self, generator: GeneratorInfo | None) -> PrefixCache | None:
        """That of the search which is running, if the model can use one."""
        if generator is None or generator._scratch is None:
            return None
        if self not in generator._scratch:
            is_prompt_tuned = getattr(getattr(self.model, "active_peft_config", None), "is_prompt_learning", False)
            can_cache = can_cache_prefixes(self.unwrapped) and not is_prompt_tuned
            generator._scratch[self] = PrefixCache(self.unwrapped) if can_cache else None
        return generator._scratch[self]

    def _suit_prefixes(self, rows: Sequence[Encoded]) -> bool:
        has_token_types = any(any(types) for _, types in rows)
        return not has_token_types and max(map(_length, rows)) <= fixed_rotary_length(self.model.config)

    def _batches(self, rows: list[Encoded]) -> Iterator[list[Encoded]]:
        """Of rows in rising order of length."""
        most_padding = _CPU_PADDING if self.model.device.type == "cpu" else math.inf
        if _length(rows[0]) < _length(rows[-1]) and not self._ignores_padding:
            most_padding = 0
        batch: list[Encoded] = []
        tokens = 0
        for row in rows:
            if len(batch) == self.batch_size or len(batch) * _length(row) - tokens > most_padding:
                yield batch
                batch, tokens = [], 0
            batch.append(row)
            tokens += _length(row)
        yield batch

    def _place(self, device: Any) -> None:
        with _moving_lock:
            if device == self.placed_on:
                return
            # Parameter by parameter, because `Module.to` would also round buffers such as rotary frequencies.
            for name, dtype in self.half_dtypes.items():
                parameter = self.model.get_parameter(name)
                parameter.data = parameter.data.to(torch.float32 if device.type == "cpu" else dtype)
            if device != self.model.device:
                self.model.to(device)
            self.placed_on = device

    @cached_property
    def _ignores_padding(self) -> bool:
        """Whether padding leaves the logits as they are. In MobileBERT, FNet and XLNet it does not."""
        if self.pad is None:
            return False
        rows = self.encoder.texts(["Yes", "No, not", "A longer text, which the other two are padded to fit"])
        alone, padded = torch.cat([self._forward([row]) for row in rows]), self._forward(rows)
        rounding = max(3e-5, 4 * torch.finfo(self.model.dtype).eps)
        return bool((alone - padded).abs().max() <= rounding * alone.abs().max())

    def _forward(self, batch: list[Encoded]) -> torch.Tensor:
        width = max(map(_length, batch))

        def padded(rows: Sequence[tuple[int, ...]], fill: Any) -> torch.Tensor:
            return torch.tensor([row + (fill,) * (width - len(row)) for row in rows], device=self.model.device)

        ids, types = zip(*batch)
        inputs = {"input_ids": padded(ids, self.pad), "attention_mask": padded([(1,) * len(row) for row in ids], 0)}
        if any(map(any, types)):
            inputs["token_type_ids"] = padded(types, 0)
        logits = self.model(**inputs, **self.forward_options).logits
        if logits.ndim != 2:
            raise ValueError(f"The scorer needs a sequence classifier, and {type(self.model).__name__} is none.")
        return logits.float().cpu()


def _length(row: Encoded) -> int:
    return len(row[0])
