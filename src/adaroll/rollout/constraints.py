"""Which of a call's logits processors and stopping criteria also hold inside rollouts, and how."""

import copy
import math
from typing import Any

import torch
from transformers.generation import logits_process, stopping_criteria

# Upstream's processors that keep no state between calls. Types match exactly, because a subclass may keep some.
_STATELESS = (
    logits_process.EncoderNoRepeatNGramLogitsProcessor,
    logits_process.EncoderRepetitionPenaltyLogitsProcessor,
    logits_process.ExponentialDecayLengthPenalty,
    logits_process.ForcedBOSTokenLogitsProcessor,
    logits_process.ForcedEOSTokenLogitsProcessor,
    logits_process.InfNanRemoveLogitsProcessor,
    logits_process.MinLengthLogitsProcessor,
    logits_process.MinNewTokensLengthLogitsProcessor,
    logits_process.NoBadWordsLogitsProcessor,
    logits_process.NoRepeatNGramLogitsProcessor,
    logits_process.PrefixConstrainedLogitsProcessor,
    logits_process.RepetitionPenaltyLogitsProcessor,
    logits_process.SequenceBiasLogitsProcessor,
    logits_process.SuppressTokensAtBeginLogitsProcessor,
    logits_process.SuppressTokensLogitsProcessor,
)

BANNED = -1e8  # a log-probability below this stands for -inf, which `remove_invalid_values` and others make finite


class Constraints:
    """The call's processors, for real steps in upstream's row layout and for rollouts on any rows."""

    def __init__(self, processors: Any, num_beams: int, copies: int):
        self.on_logits, self.copies = num_beams == 1, copies
        self.processors = processors
        self.stateless = [p for p in self.processors if getattr(p, "stateless", type(p) in _STATELESS)]

    def real_step(self, ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """Log-probabilities after every processor. `ids` has `copies` rows for each prompt."""
        prompts = [row // self.copies for row in range(len(ids))]
        # Laid out anew for these rows too, because some releases give repeated rows the wrong prompt.
        return self._log_probs([self._for_rows(p, prompts, real=True) for p in self.processors], ids, logits)

    def in_rollout(self, ids: torch.Tensor, logits: torch.Tensor, prompts: list[int]) -> torch.Tensor:
        """Log-probabilities after the stateless processors. Row i of `ids` continues prompt `prompts[i]`."""
        return self._log_probs([self._for_rows(p, prompts, real=False) for p in self.stateless], ids, logits)

    def _log_probs(self, processors: Any, ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        processors = logits_process.LogitsProcessorList(processors)
        if not self.on_logits:
            return processors(ids, logits.log_softmax(-1))
        scores = processors(ids, logits.clone())
        return scores.log_softmax(-1).masked_fill_(scores.amax(-1, keepdim=True) <= BANNED, -math.inf)

    def _for_rows(self, processor: Any, prompts: list[int], real: bool) -> Any:
        """A processor like this one, with what it holds for each prompt laid out for the given rows."""
        kind = type(processor)
        if kind is logits_process.PrefixConstrainedLogitsProcessor:
            allowed = processor._prefix_allowed_tokens_fn
            return kind(allowed, self.copies) if real else _AllowedTokens(allowed, prompts)
        if kind is logits_process.EncoderRepetitionPenaltyLogitsProcessor:
            return _replace(processor, encoder_input_ids=processor.encoder_input_ids[prompts])
        if kind is logits_process.EncoderNoRepeatNGramLogitsProcessor:
            ngrams = [processor.generated_ngrams[prompt] for prompt in prompts]
            return _replace(processor, generated_ngrams=ngrams, batch_size=len(prompts))
        if kind is logits_process.RepetitionPenaltyLogitsProcessor and torch.is_tensor(processor.prompt_ignore_length):
            return _replace(processor, prompt_ignore_length=processor.prompt_ignore_length[:: self.copies][prompts])
        return processor


def _replace(processor: Any, **attributes: Any) -> Any:
    processor = copy.copy(processor)
    vars(processor).update(attributes)
    return processor


class _AllowedTokens:
    """`prefix_allowed_tokens_fn` on any rows. Unlike upstream's processor, it lets a row have no allowed token."""

    def __init__(self, allowed: Any, prompts: list[int]):
        self.allowed, self.prompts = allowed, prompts

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        mask = torch.full_like(scores, -math.inf)
        for row, prompt in enumerate(self.prompts):
            mask[row, self.allowed(prompt, input_ids[row])] = 0
        return scores + mask


class Endings:
    """The call's stopping criteria: EOS, stop strings and length, which end rollouts too, and the `others`."""

    def __init__(self, criteria: Any, prompt_length: int):
        self.eos: set[int] = set()
        self.max_new_tokens = int(criteria.max_length) - prompt_length
        self.stop_strings = stopping_criteria.StoppingCriteriaList()
        self.others = stopping_criteria.StoppingCriteriaList()
        for criterion in criteria:
            if type(criterion) is stopping_criteria.EosTokenCriteria:
                self.eos.update(criterion.eos_token_id.flatten().tolist())
            elif type(criterion) is stopping_criteria.StopStringCriteria:
                self.stop_strings.append(criterion)
            elif type(criterion) is stopping_criteria.MaxLengthCriteria:
                self.max_new_tokens = min(self.max_new_tokens, int(criterion.max_length) - prompt_length)
            else:
                self.others.append(criterion)
