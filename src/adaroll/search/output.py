"""What a call returns and streams, in the forms of `generate`'s other decoding methods."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers.generation.utils import (
    GenerateBeamDecoderOnlyOutput,
    GenerateBeamEncoderDecoderOutput,
    GenerateDecoderOnlyOutput,
    GenerateEncoderDecoderOutput,
)
from transformers.utils import logging

from ..kv.caches import is_callers
from ..kv.devices import upload
from ..kv.runner import Runner
from .trace import Trace, Tracer

logger = logging.get_logger("transformers.generation.rollout")


@dataclass
class RolloutDecoderOnlyOutput(GenerateBeamDecoderOnlyOutput):
    """Beam search's output, the unweighted score of each sequence, and the trace if the call asked for it."""

    rollout_scores: torch.Tensor | None = None
    trace: Trace | None = None


@dataclass
class RolloutEncoderDecoderOutput(GenerateBeamEncoderDecoderOutput):
    """Beam search's output, the unweighted score of each sequence, and the trace if the call asked for it."""

    rollout_scores: torch.Tensor | None = None
    trace: Trace | None = None


@dataclass(frozen=True)
class Results:
    """What a strategy found: one entry for each returned sequence."""

    nodes: np.ndarray
    rows: np.ndarray  # (n, longest): the row of `scores` that each token came from, or -1
    normalised_log_probs: np.ndarray
    scores: np.ndarray


class Recorder:
    """Collects what the call asked to see of each real step, and builds the output."""

    def __init__(
        self, runner: Runner, config: Any, model_kwargs: dict[str, Any], streamer: Any, tracer: Tracer | None
    ):
        self.runner = runner
        self.prompts = runner.prompts
        self.tree = runner.tree
        self.config = config
        self.streamer = streamer
        self.streamed = 0
        self.tracer = tracer
        self.is_encoder_decoder = self.prompts.model.config.is_encoder_decoder
        wants_any = runner.needs.internals or config.output_scores or config.output_logits
        self.wants_steps = bool(config.return_dict_in_generate and wants_any)

        self.fields: dict[str, Any] = {}
        for name in ("attentions", "hidden_states") if self.is_encoder_decoder else ():
            if getattr(config, f"output_{name}"):
                self.fields[f"encoder_{name}"] = model_kwargs["encoder_outputs"].get(name)

        pad, eos = config._pad_token_tensor, config._eos_token_tensor
        self.pad = self.fill = 0 if pad is None else int(pad)
        if config.num_beams > 1 and eos is not None and not self.pad:  # beam search takes 0 for no pad
            self.fill = int(eos[0])

    @property
    def scores(self) -> tuple[torch.Tensor, ...] | None:
        return self.fields.get("scores")

    def sequences(self, nodes: np.ndarray, length: int, fill: int) -> torch.Tensor:
        """The prompt and continuation of each node, with the latter filled up to `length`."""
        ids = self.prompts.ids
        generated = upload(self.tree.continuations(nodes, length, fill), ids.device)
        return torch.cat([ids[upload(self.tree.prompt[nodes], ids.device)], generated], dim=1)

    def record(self, scores: torch.Tensor, logits: torch.Tensor, internals: dict[str, Any]) -> None:
        """Keep one step, in `generate`'s row layout."""
        if self.wants_steps:
            for name, value in {"scores": scores, "logits": logits, **internals}.items():
                if getattr(self.config, "output_" + name.removeprefix("decoder_").removeprefix("cross_")):
                    self.fields[name] = (*self.fields.get(name, ()), value)

    def stream(self, nodes: np.ndarray, length: int) -> None:
        """Send what has not been sent of the first `length` tokens of each result, for which these nodes stand."""
        tokens = torch.from_numpy(self.tree.continuations(nodes, length, self.pad))
        for column in tokens.T[self.streamed : length]:
            self.streamer.put(column)
        self.streamed = max(self.streamed, length)

    def plain_output(self, sequences: torch.Tensor) -> Any:
        if is_callers(self.prompts.cache):
            self._cache_after(np.arange(len(sequences)), sequences)
        kind = GenerateEncoderDecoderOutput if self.is_encoder_decoder else GenerateDecoderOnlyOutput
        return kind(sequences=sequences, **self.fields) if self.config.return_dict_in_generate else sequences

    def beam_output(self, results: Results, trace: Trace | None) -> Any:
        device, sequences = self.prompts.ids.device, self.sequences(results.nodes, 0, self.fill)
        if self.streamer is not None:
            self.stream(results.nodes, results.rows.shape[1])
        if failed := np.isneginf(results.scores).sum():
            logger.warning(
                f"The scorer vetoed every finished text for {failed} of {len(sequences)} sequences. Each of those is "
                "cut short to the beginning of a text that passed, and may be empty."
            )
        if is_callers(self.prompts.cache) or self.config.return_dict_in_generate and self.prompts.cache is not None:
            self.fields["cache"] = self._cache_after(self.tree.prompt[results.nodes], sequences)
        if not self.config.return_dict_in_generate:
            return sequences
        self.fields["beam_indices"] = upload(results.rows.astype(np.int32), device)
        self.fields["rollout_scores"] = upload(results.scores.astype(np.float32), device)
        if self.config.output_scores:
            self.fields["sequences_scores"] = upload(results.normalised_log_probs.astype(np.float32), device)
        kind = RolloutEncoderDecoderOutput if self.is_encoder_decoder else RolloutDecoderOnlyOutput
        return kind(sequences=sequences, trace=trace, **self.fields)

    def _cache_after(self, prompts: np.ndarray, sequences: torch.Tensor) -> Any:
        """A cache that the caller gets to see holds all but the last token, as after `generate`'s other methods."""
        return self.runner.cache_after(prompts, sequences[:, self.prompts.ids.shape[1] : -1])
