import unittest
from collections import namedtuple

from transformers import is_torch_available
from transformers.testing_utils import require_torch

from tests import oracles

if is_torch_available():
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel, RolloutScorer

    class FewOddTokens(RolloutScorer):
        weight = 2.0

        def score(self, rollouts):
            return -(rollouts.continuation_ids % 2).sum(1).float()


Result = namedtuple("Result", "tokens logp score")


@require_torch
class RolloutSearchTest(unittest.TestCase):
    def test_equals_a_search_without_cache_or_skipping(self):
        torch.manual_seed(0)
        tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
        config = GPT2Config(vocab_size=40, n_embd=16, n_layer=2, n_head=2, initializer_range=0.4, **tokens)
        model, prompt, scorer = GPT2LMHeadModel(config).eval(), [5, 6, 7], FewOddTokens()
        settings = {"num_beams": 3, "num_return_sequences": 3, "branching_factor": 4, "rollout_length": 2}
        expected = oracles.search(
            lambda tokens: model(torch.tensor([prompt + tokens])).logits[0, -1],
            lambda tokens, finished: -sum(token % 2 for token in tokens),
            weight=scorer.weight,
            max_new_tokens=6,
            **settings,
        )
        for max_score in (0.0, float("inf")):
            scorer.max_score = max_score
            output = model.generate(torch.tensor([prompt]), roll_out_scorer=scorer, max_new_tokens=6, **settings)
            self.assertEqual(output[:, 3:].tolist(), [result.tokens for result in expected])
