"""`patch()` on a transformers that has both features itself. `make check-patches` provides one."""

import pytest
import torch
import transformers

import adaroll

from .tiny import HashScorer, assert_matches_oracle, batch, build, random_prompts

pytestmark = pytest.mark.skipif(not hasattr(transformers, "RolloutScorer"), reason="needs the patch series applied")


def test_ada_is_applied_once_and_gives_the_native_result():
    model = build("gpt2")
    processors = model._get_logits_processor(model._prepare_generation_config(None, ada=0.02)[0], 1)
    assert [type(processor).__name__ for processor in processors] == ["AdaptiveLogitsWarper"]
    results = []
    for _ in "patched", "native":
        torch.manual_seed(0)
        results.append(model.generate(**batch([[5]]), do_sample=True, top_k=0, ada=0.02, max_new_tokens=9))
        adaroll.unpatch()
    assert torch.equal(*results)


def test_both_kinds_of_scorer_work():
    members = {name: vars(HashScorer)[name] for name in ("__init__", "one", "score")}
    for scorer in HashScorer(), type("Native", (transformers.RolloutScorer,), members)():
        assert_matches_oracle(build("gpt2"), random_prompts(4, 2), scorer)
