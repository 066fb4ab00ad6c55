"""Contrastive search against a cache-free oracle."""

import pytest
import torch
from transformers import DynamicCache, GenerationMixin, StaticCache

from .tiny import DEVICE, assert_refused, batch, build, random_prompts


@torch.no_grad()
def oracle(model, prompt, alpha, k, steps, eos):
    def run(tokens):
        if model.config.is_encoder_decoder:
            inputs = {"input_ids": [prompt], "decoder_input_ids": [[1, *tokens]]}
        else:
            inputs = {"input_ids": [prompt + tokens]}
        output = model(**{n: torch.tensor(ids, device=DEVICE) for n, ids in inputs.items()}, output_hidden_states=True)
        return output.logits[0, -1].softmax(0), (output.get("decoder_hidden_states") or output.hidden_states)[-1][0]

    def value(probability, token):
        states = run([*tokens, token])[1]
        return (1 - alpha) * probability - alpha * torch.cosine_similarity(states[:-1], states[-1:]).max()

    tokens = []
    while len(tokens) < steps and not set(tokens) & set(eos):
        top = run(tokens)[0].topk(k)
        tokens.append(max(zip(top.values.tolist(), top.indices.tolist()), key=lambda pair: value(*pair))[1])
    return tokens


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "bloom", "t5"])
@pytest.mark.parametrize("options", [{}, {"use_cache": False}], ids=str)
def test_a_padded_batch_equals_the_oracle(model_type, options):
    model, prompts, eos = build(model_type), random_prompts(7, 2, 4), [3, 4, 5, 6]
    inputs = batch(prompts, left=model_type != "t5")
    output = model.generate(**inputs, penalty_alpha=0.6, top_k=4, max_new_tokens=8, eos_token_id=eos, **options)
    expected = batch([oracle(model, prompt, 0.6, 4, 8, eos) for prompt in prompts], left=False)["input_ids"]
    assert torch.equal(output[:, 1 if model_type == "t5" else 7 :], expected)


def test_processors_apply_and_the_dict_has_what_was_asked_for():
    options = {"return_dict_in_generate": True, "output_scores": True, "suppress_tokens": list(range(46))}
    output = build("gpt2").generate(**batch([[5]]), penalty_alpha=1.0, top_k=4, max_new_tokens=6, **options)
    assert list(output) == ["sequences", "scores"] and len(output.scores) == 6
    assert output.sequences[0, 1:].min() >= 46


def test_trusted_remote_code_is_left_to_upstream(monkeypatch):
    monkeypatch.setattr(GenerationMixin, "load_custom_generate", lambda self, name, **_: lambda **_: name)
    output = build("gpt2").generate(**batch([[5]]), penalty_alpha=0.6, top_k=4, trust_remote_code=True)
    assert output == "transformers-community/contrastive-search"


def test_refusals():
    model = build("gpt2")
    assert_refused(model, "penalty_alpha", penalty_alpha=1.5, top_k=4)
    model(batch([[5]])["input_ids"], cache=(cache := DynamicCache()))
    assert_refused(model, "filled cache", penalty_alpha=0.6, top_k=4, cache=cache)


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "t5"])
def test_a_static_cache_gives_the_same_text(model_type):
    model, options = build(model_type), {"penalty_alpha": 0.6, "top_k": 4, "max_new_tokens": 6}
    options.update(batch(random_prompts(5, 3), left=model_type != "t5"))
    assert torch.equal(model.generate(**options, cache_implementation="static"), model.generate(**options))


def test_a_mixture_of_experts_whose_config_asks_for_router_logits():
    options = {**batch(random_prompts(5, 3)), "penalty_alpha": 0.6, "top_k": 4, "max_new_tokens": 6}
    assert torch.equal(
        build("mixtral", output_router_logits=True).generate(**options), build("mixtral").generate(**options)
    )


def test_a_passed_static_cache_needs_room_for_the_last_token():
    model = build("llama")
    assert_refused(model, "no room for the last token", penalty_alpha=0.6, top_k=4, cache=StaticCache(model.config, 5))
