"""Prints what each of transformers' own decoding modes returns. `make check-patches` compares it across the series."""

import tempfile
from pathlib import Path

import torch
import transformers as hf


def tiny(seed):
    torch.manual_seed(seed)
    config = hf.GPT2Config(
        vocab_size=50, n_embd=16, n_layer=1, n_head=2, initializer_range=0.4, bos_token_id=1, eos_token_id=2
    )
    return hf.GPT2LMHeadModel(config).eval()


with tempfile.TemporaryDirectory() as folder:
    hf.dynamic_module_utils.HF_MODULES_CACHE = f"{folder}/modules"
    (code := Path(folder, "repository/custom_generate")).mkdir(parents=True)
    (code / "generate.py").write_text("def generate(model, **kwargs):\n    return model.generate(**kwargs)\n")
    modes = {
        "greedy": {},
        "sampling": {"do_sample": True, "top_p": 0.9},
        "beam": {"num_beams": 3},
        "assisted": {"assistant_model": tiny(1)},
        "prompt lookup": {"prompt_lookup_num_tokens": 2},
        "callable": {"custom_generate": hf.GenerationMixin._sample},
        "repository": {"custom_generate": str(code.parent), "trust_remote_code": True},
    }
    for name, options in modes.items():
        print(
            name, tiny(0).generate(torch.tensor([[5, 6, 5, 6]]), max_new_tokens=8, pad_token_id=0, **options).tolist()
        )
