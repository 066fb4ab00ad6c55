"""The search's result, in the form of upstream's beam search."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.generation.utils import GenerateBeamDecoderOnlyOutput, GenerateBeamEncoderDecoderOutput

from .. import _compat
from .beams import Beams
from .lookahead import Lookahead
from .rows import fork_cache, internals


@dataclass
class RolloutDecoderOnlyOutput(GenerateBeamDecoderOnlyOutput):
    """Upstream's beam output, and `rollout_scores`: the unweighted score of each sequence."""

    rollout_scores: torch.Tensor | None = None


@dataclass
class RolloutEncoderDecoderOutput(GenerateBeamEncoderDecoderOutput):
    """Upstream's beam output, and `rollout_scores`: the unweighted score of each sequence."""

    rollout_scores: torch.Tensor | None = None


class Recorder:
    """Collects what the call asked to see of each real step, and builds the result."""

    def __init__(self, model: Any, config: Any, model_kwargs: dict[str, Any]):
        self.config, self.is_encoder_decoder = config, model.config.is_encoder_decoder
        self.fields: dict[str, Any] = {}
        for name in ("attentions", "hidden_states") if self.is_encoder_decoder else ():
            if getattr(config, f"output_{name}"):
                self.fields[f"encoder_{name}"] = model_kwargs["encoder_outputs"].get(name)

        pad, eos = config._pad_token_tensor, config._eos_token_tensor
        self.pad = self.fill = 0 if pad is None else int(pad)
        if config.num_beams > 1 and eos is not None and not self.pad:  # upstream's beam search takes 0 for no pad
            self.fill = int(eos[0])

    @property
    def scores(self) -> tuple[torch.Tensor, ...] | None:
        return self.fields.get("scores")

    def record(self, log_probs: torch.Tensor, logits: torch.Tensor, outputs: Any, source: list[int]) -> None:
        """Keep one step. Row i of the first two belongs with row `source[i]` of the model's `outputs`."""
        if self.config.return_dict_in_generate:
            for name, value in {"scores": log_probs, "logits": logits, **internals(outputs, source)}.items():
                if getattr(self.config, "output_" + name.removeprefix("decoder_").removeprefix("cross_")):
                    self.fields[name] = (*self.fields.get(name, ()), value)

    def output(self, searches: list[Beams], lookahead: Lookahead) -> Any:
        count = min(self.config.num_return_sequences, self.config.num_beams)
        best = [(s, s.finished[min(place, len(s.finished) - 1)]) for s in searches for place in range(count)]
        nodes = [sequence.node for _, sequence in best]
        length = max(len(node.tokens) for node in nodes)
        sequences = lookahead.sequences(nodes, length, self.fill)
        if not self.config.return_dict_in_generate:
            return sequences

        def floats(values: list[Any]) -> torch.Tensor:
            return sequences.new_tensor(values, dtype=torch.float32)

        if self.config.output_scores:
            self.fields["sequences_scores"] = floats([search.normalised(sequence) for search, sequence in best])
        if (cache := lookahead.prompts.cache) is not None:
            prompts = sequences.new_tensor([lookahead.prompt_of[node.search] for node in nodes])
            self.fields[_compat.cache_keyword()] = fork_cache(cache, prompts)
        rows = [sequence.rows + (-1,) * (length - len(sequence.rows)) for _, sequence in best]
        return (RolloutEncoderDecoderOutput if self.is_encoder_decoder else RolloutDecoderOnlyOutput)(
            sequences=sequences,
            beam_indices=sequences.new_tensor(rows, dtype=torch.int32),
            rollout_scores=floats([sequence.score for _, sequence in best]),
            **self.fields,
        )
