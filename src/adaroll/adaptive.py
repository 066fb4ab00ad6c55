"""Adaptive decoding as a logits warper, in torch alone. The first patch of the series adds this class."""

import math
from typing import Any

import torch
from transformers import LogitsProcessor


class AdaptiveLogitsWarper(LogitsProcessor):
    r"""
    [`LogitsProcessor`] that performs adaptive decoding (Zhu et al., https://huggingface.co/papers/2402.18223). Going
    from the most likely token down, it keeps every token up to the last one that raises the model's confidence by
    more than `ada`, and the tokens tied with that one. On a very flat distribution only the top token remains.

    Args:
        ada (`float`):
            The least gain in confidence that admits a token, between 0 and 1. Smaller values keep more tokens.
            Typical values are in the 0.0005-0.01 range.
        filter_value (`float`, *optional*, defaults to -inf):
            All filtered values will be set to this float value.
        min_tokens_to_keep (`int`, *optional*, defaults to 1):
            Minimum number of tokens that cannot be filtered.

    Examples:

    ```python
    >>> from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

    >>> model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    >>> inputs = tokenizer("The lighthouse keeper", return_tensors="pt")

    >>> # Plain sampling can draw any token of the vocabulary.
    >>> set_seed(0)
    >>> outputs = model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=12)
    >>> tokenizer.decode(outputs[0])
    'The lighthouse keeper along Logan Road died Saturday morning in southern Chicago after he was'

    >>> # With `ada`, there are many candidates where the model is unsure, and few where it is sure.
    >>> set_seed(0)
    >>> outputs = model.generate(**inputs, do_sample=True, top_k=0, ada=1e-3, max_new_tokens=12)
    >>> tokenizer.decode(outputs[0])
    'The lighthouse keeper, who helped with the investigation and is now serving as an'

    ```
    """

    supports_continuous_batching = True

    def __init__(self, ada: float, filter_value: float = -float("Inf"), min_tokens_to_keep: int = 1):
        if not 0 <= ada <= 1:
            raise ValueError(f"`ada` has to be a float in the [0, 1] interval, such as 5e-4, but is {ada!r}")
        if not isinstance(min_tokens_to_keep, int) or min_tokens_to_keep < 1:
            raise ValueError(f"`min_tokens_to_keep` has to be a positive integer, but is {min_tokens_to_keep!r}")

        self.ada = float(ada)
        self.filter_value = filter_value
        self.min_tokens_to_keep = min_tokens_to_keep

    def __call__(self, input_ids: torch.LongTensor, scores: torch.Tensor) -> torch.Tensor:
        if self.ada in (0, 1) or self.min_tokens_to_keep >= scores.shape[-1]:
            return scores

        # A token's gain is at most its probability, so only the likeliest 1 / ada tokens can pass.
        size = max(int(min(1 / self.ada, scores.shape[-1] - 1)), self.min_tokens_to_keep)
        head, tokens = scores.topk(size)
        probs = scores.detach().softmax(-1, dtype=torch.float32)
        p = probs.gather(-1, tokens).to(torch.float32 if scores.is_mps else torch.float64)
        tail = probs.scatter_(-1, tokens, 0).sum(-1, keepdim=True)
        ranks = torch.arange(1, size + 1, dtype=p.dtype, device=p.device)

        passes = self._passes(p, tail, ranks, scores.shape[-1])
        lowest_kept = torch.where(passes, head, math.inf).amin(-1, keepdim=True)
        return scores.masked_fill(scores < lowest_kept, self.filter_value)

    def _passes(self, p: Any, tail: Any, ranks: Any, vocab_size: int, library: Any = torch) -> Any:
        """Whether each of `ranks` is admitted. `p` holds their probabilities, and `tail` the sum of all others.

        The gain is a small difference of large entropies, so it is rearranged into terms of its own size. The mass
        after each rank has to be summed from `tail` up: softmax's rounding is too coarse to subtract from 1.
        """
        tiny = 1e-30  # stands in for 0, whose logarithm is undefined
        before = library.flip(library.flip(p, (-1,)).cumsum(-1), (-1,)) + tail  # the mass from each rank on
        total = before[..., :1]
        p, after = p / total + tiny, (before - p) / total + tiny
        left = vocab_size - ranks  # the tokens after each rank
        gain = p * library.log(p * (left + 1) / (after + p))
        gain += after * (library.log1p(1 / (left + tiny)) - library.log1p(p / after))
        return (gain > self.ada * math.log(vocab_size)) & (left > 0) | (ranks <= self.min_tokens_to_keep)
