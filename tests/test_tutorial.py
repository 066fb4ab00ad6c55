"""Every strategy of Hugging Face's "How to generate" tutorial, against its published outputs or upstream."""

import pytest
import torch
from transformers import GenerationConfig

import adaroll

from .tiny import DEVICE, GPT2, real


def generate(**options):
    model, tokenizer = real(GPT2)
    torch.manual_seed(0)
    inputs = tokenizer("I enjoy walking with my cute dog", return_tensors="pt").to(DEVICE)
    length = {} if "generation_config" in options else {"max_length": 50}
    return tokenizer.batch_decode(model.generate(**inputs, **length, **options)[:, 7:])


def test_greedy():
    assert generate()[0].startswith(", but I'm not sure if I'll ever be able to walk with my dog.")


def test_beam_search():
    (text,) = generate(num_beams=5, no_repeat_ngram_size=2, early_stopping=True)
    assert text.endswith("I think it's time for me to take a break")


def test_contrastive_search():
    assert generate(penalty_alpha=0.6, top_k=4)[0].startswith(
        ", but I don't like to be alone.\n\nI'm going to be a little more adventurous with my dog, "
        "but I'm not going to be afraid to go out and play with him."
    )


def test_transition_scores():
    model, tokenizer = real(GPT2)
    inputs = tokenizer("Today is", return_tensors="pt").to(DEVICE)
    output = model.generate(**inputs, max_new_tokens=5, return_dict_in_generate=True, output_scores=True)
    scores = model.compute_transition_scores(output.sequences, output.scores, normalize_logits=True)
    assert scores[0].tolist() == pytest.approx([-1.414, -2.609, -2.010, -1.859, -2.508], abs=2e-3)


@pytest.mark.unpatched
@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 0, "temperature": 0.7},
        {"do_sample": True, "top_k": 50},
        {"do_sample": True, "top_k": 0, "top_p": 0.92},
        {"num_beams": 5, "no_repeat_ngram_size": 2, "num_return_sequences": 5, "early_stopping": True},
    ],
    ids=str,
)
def test_equals_unpatched_upstream(options):
    expected = generate(**options)
    with adaroll.patched():
        assert generate(**options) == expected


@pytest.mark.unpatched
def test_a_saved_config_equals_unpatched_upstream(tmp_path):
    def through_a_file():
        GenerationConfig(max_length=50, do_sample=True, top_k=50, eos_token_id=50256).save_pretrained(tmp_path)
        saved = (tmp_path / "generation_config.json").read_text()
        return saved, generate(generation_config=GenerationConfig.from_pretrained(tmp_path))

    expected = through_a_file()
    with adaroll.patched():
        assert through_a_file() == expected
