import unittest

from transformers import is_torch_available
from transformers.testing_utils import require_torch, torch_device

from tests import oracles

if is_torch_available():
    import torch
    from transformers import AdaptiveLogitsWarper, GPT2Config, GPT2LMHeadModel


@require_torch
class AdaptiveDecodingTest(unittest.TestCase):
    def test_keeps_the_set_of_a_full_sort(self):
        torch.manual_seed(0)
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            for min_tokens_to_keep in (1, 30):
                scores = (4 * torch.randn(8, 5000)).to(dtype)
                warper = AdaptiveLogitsWarper(1e-3, min_tokens_to_keep=min_tokens_to_keep)
                expected = torch.stack([oracles.adaptive_set(row, 1e-3, min_tokens_to_keep) for row in scores])
                self.assertTrue(torch.equal(warper(None, scores.to(torch_device)).isfinite().cpu(), expected))

    def test_keeps_the_last_of_a_few_likely_tokens(self):
        scores = torch.zeros(1, 50257, device=torch_device)
        scores[0, :4] = torch.tensor([0.4, 0.3, 0.2, 0.1])
        self.assertEqual(AdaptiveLogitsWarper(5e-4)(None, scores.log()).isfinite().sum(), 4)

    def test_generate_applies_it(self):
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(n_embd=16, n_layer=1, n_head=2, initializer_range=1.0)).eval()
        options = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
        output = model.generate(torch.tensor([[5]]), do_sample=True, top_k=0, ada=1e-3, max_new_tokens=1, **options)
        self.assertTrue(torch.equal(output.scores[0][0].isfinite(), oracles.adaptive_set(output.logits[0][0], 1e-3)))

    def test_rejects_values_out_of_range(self):
        for ada in (-0.1, 1.5, float("nan")):
            with self.assertRaisesRegex(ValueError, "`ada`"):
                AdaptiveLogitsWarper(ada)
