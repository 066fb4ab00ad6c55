"""The rival: genlm-control's sequential Monte Carlo, with one of our scorers as its critic."""

import asyncio
import functools

import torch
from genlm.backend.llm import AsyncTransformer
from genlm.control import Potential, PromptedLLM, direct_token_sampler

from adaroll import GeneratorInfo, Rollouts

PARTICLES = 16
NATS = 20  # for a score of 1


class Critic(Potential):
    def __init__(self, llm, score):
        super().__init__(llm.vocab, tables=llm.tables)
        self.score = score

    async def prefix(self, context):
        return NATS * self.score(context, False) if context else 0.0

    async def complete(self, context):
        return NATS * self.score(context, True)


class Sampler:
    """Returns the particle that the scorer likes best."""

    def __init__(self, model, tokenizer):
        self.generator = GeneratorInfo(model, tokenizer)
        # A short timeout, or each pass of fewer than 16 rows would first wait 20 ms for more.
        self.llm = PromptedLLM(AsyncTransformer(model, tokenizer, batch_size=PARTICLES, timeout=0.001))
        self.tokens = direct_token_sampler(self.llm)

    @classmethod
    @functools.cache
    def of(cls, model, tokenizer):
        return cls(model, tokenizer)

    def __call__(self, inputs, scorer, max_new_tokens):
        prompt, eos = inputs["input_ids"], self.generator.tokenizer.eos_token_id

        def ids_of(context):
            return torch.tensor(
                [[getattr(token, "token_id", eos) for token in context] or [eos]], device=prompt.device
            )

        def score(context, finished):
            ids = ids_of(context)
            row = ids, torch.tensor([ids.shape[1]]), torch.tensor([finished]), torch.tensor([0])
            return scorer.score(Rollouts(*row, prompt, None, self.generator)).item()

        self.llm.model.clear_cache()
        self.llm.prompt_ids = prompt[0].tolist()
        self.llm.model.cache_kv(self.llm.prompt_ids)
        # Its last token is always EOS, so it gets one more.
        run = self.tokens.smc(
            PARTICLES, ess_threshold=0.5, max_tokens=max_new_tokens + 1, critic=Critic(self.llm, score)
        )
        best = max(asyncio.run(run).contexts, key=lambda context: score(context, True))
        return torch.cat([prompt, ids_of(best)], dim=1)
