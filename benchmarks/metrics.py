"""Measures of generated text, and intervals for them."""

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from .common import DEVICE


def ngram_counts(sequences, sizes=(2, 3, 4)):
    """For each sequence and size, its distinct n-grams and all its n-grams. Shape (sequences, sizes, 2)."""
    grams = [[list(zip(*(items[i:] for i in range(n)))) for n in sizes] for items in sequences]
    return np.array([[(len(set(found)), len(found)) for found in row] for row in grams])


def _distinct_shares(counts):
    distinct, total = counts.sum(0).T
    return np.divide(distinct, total, out=np.ones(len(total)), where=total > 0)


def diversity(counts):
    """Su and Xu's (arXiv 2211.10797): the product, over the n-gram sizes, of the share that is distinct, in %."""
    return float(100 * _distinct_shares(counts).prod())


def repetition(counts):
    """The share of the largest n-grams that repeat an earlier one of their text, in %."""
    return float(100 * (1 - _distinct_shares(counts)[-1]))


def bootstrap(statistic, items, draws=1000):
    """The statistic and its 95% interval under resampling of the items."""
    items, generator = np.asarray(items), np.random.default_rng(0)
    resampled = [statistic(items[generator.integers(len(items), size=len(items))]) for _ in range(draws)]
    return [float(statistic(items)), *np.percentile(resampled, [2.5, 97.5]).tolist()]


@torch.no_grad()
def surprise(model, tokenizer, prompt, continuation):
    """The nats and the number of tokens that the continuation takes after the prompt."""
    context = [tokenizer.eos_token_id, *tokenizer(prompt, add_special_tokens=False).input_ids]
    ids = torch.tensor(context + tokenizer(continuation, add_special_tokens=False).input_ids, device=model.device)
    logits = model(ids[None]).logits[0, len(context) - 1 : -1].float()
    return torch.nn.functional.cross_entropy(logits, ids[len(context) :], reduction="sum").item(), len(logits)


def perplexity(surprises):
    nats, tokens = surprises.sum(0)
    return np.exp(nats / max(tokens, 1))


class Embedder:
    """One vector for each text: the mean of a model's last hidden states, or the last of them."""

    def __init__(self, name, last_token=False):
        self.model, self.tokenizer = AutoModel.from_pretrained(name).to(DEVICE), AutoTokenizer.from_pretrained(name)
        self.last_token = last_token

    @torch.no_grad()
    def __call__(self, texts):
        vectors = []
        for text in texts:
            inputs = self.tokenizer(text or " ", return_tensors="pt", truncation=True).to(DEVICE)
            states = self.model(**inputs).last_hidden_state[0]
            vectors.append(states[-1] if self.last_token else states.mean(0))
        return torch.stack(vectors).float().cpu()


def mauve(real, generated, seeds=10):
    """MAUVE (Pillutla et al., 2021) of two sets of vectors: the mean, least and most over clustering seeds."""
    from mauve import compute_mauve

    values = [compute_mauve(p_features=real.numpy(), q_features=generated.numpy(), seed=s).mauve for s in range(seeds)]
    return [float(f(values)) for f in (np.mean, np.min, np.max)]
