"""Bad input raises early, and an exception leaves nothing changed."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch
from transformers import GenerationConfig

from .subject import RolloutScorer
from .tiny import SEARCH, Constant, HashScorer, assert_refused, batch, build, random_prompts, shared_model

both_shapes = pytest.mark.parametrize("model_type", ["gpt2", "t5"])

REFUSED = [
    ("branching_factor", {"branching_factor": 0}),
    ("branching_factor", {"branching_factor": 2.0}),
    ("branching_factor", {"branching_factor": True}),
    ("rollout_length", {"rollout_length": -1}),
    ("rollout_length", {"rollout_length": "5"}),
    ("num_beams", {"num_beams": 0}),
    ("65,536", {"num_beams": 4000}),
    ("num_return_sequences", {"num_return_sequences": 2}),
    ("without a scorer", {"roll_out_scorer": None, "branching_factor": 3}),
    ("without a scorer", {"roll_out_scorer": None, "rollout_length": 0}),
    ("instance of RolloutScorer", {"roll_out_scorer": len}),
    ("instance of RolloutScorer", {"roll_out_scorer": Constant}),
    ("`weight` of HashScorer", {"roll_out_scorer": HashScorer(weight=0)}),
    ("`weight` of HashScorer", {"roll_out_scorer": HashScorer(weight=math.nan)}),
    ("`max_score` of HashScorer", {"roll_out_scorer": HashScorer(max_score=None)}),
    ("prompt_lookup_num_tokens", {"prompt_lookup_num_tokens": 3}),
    ("penalty_alpha", {"penalty_alpha": 0.6, "top_k": 4}),
    ("dola_layers", {"dola_layers": "high"}),
    ("num_beam_groups", {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 1.0}),
    ("force_words_ids", {"num_beams": 2, "force_words_ids": [[3]]}),
    ("custom_generate", {"custom_generate": lambda *args, **kwargs: None}),
    pytest.param("custom_generate", {"custom_generate": "some/folder"}, marks=pytest.mark.addon),
    ("paged", {"cache_implementation": "paged"}),
    ("FSDP and DeepSpeed ZeRO-3", {"synced_gpus": True}),
    ("streamer", {"streamer": SimpleNamespace(put=len), "num_beams": 2, "num_return_sequences": 2}),
    ("return_dict_in_generate", {"output_trace": True}),
    ("output_trace", {"output_trace": "yes", "return_dict_in_generate": True}),
]


@both_shapes
@pytest.mark.parametrize("message, options", REFUSED)
def test_refused(model_type, message, options):
    assert_refused(shared_model(model_type), message, **{"roll_out_scorer": Constant(), **options})


def test_a_draft_model_is_refused():
    assert_refused(shared_model("gpt2"), "assistant_model", roll_out_scorer=Constant(), assistant_model=build("gpt2"))


def test_a_scorer_on_a_config_is_refused():
    with pytest.raises(ValueError, match="roll_out_scorer"):
        GenerationConfig(roll_out_scorer=Constant())
    model, config = build("gpt2"), GenerationConfig()
    config.roll_out_scorer = Constant()
    assert_refused(model, "roll_out_scorer", generation_config=config)
    model.generation_config.roll_out_scorer = Constant()
    assert_refused(model, "roll_out_scorer")


class Faulty(RolloutScorer):
    max_score = 0.3

    def __init__(self, result):
        self.result = result

    def score(self, rollouts):
        return self.result(len(rollouts.lengths))


@pytest.mark.parametrize(
    "result, message",
    [
        (lambda n: torch.full((n,), math.nan), "NaN"),
        (lambda n: torch.full((n,), math.inf), r"\+inf"),
        (lambda n: torch.zeros(n, 1), "shape"),
        (lambda n: 0.0, "shape"),
        (lambda n: None, "one number for each row"),
        (lambda n: torch.full((n,), 0.31), "max_score"),
    ],
)
def test_a_scorer_that_breaks_the_contract_is_named(result, message):
    with pytest.raises(ValueError, match=f"Faulty.*{message}"):
        shared_model("gpt2").generate(**batch([[5]]), roll_out_scorer=Faulty(result), max_new_tokens=2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_max_score_is_compared_in_the_returned_dtype(dtype):
    model, scorer = shared_model("gpt2"), Faulty(lambda n: torch.full((n,), 0.3, dtype=dtype))
    options = {**batch([[5]]), "max_new_tokens": 3}
    assert torch.equal(model.generate(**options, roll_out_scorer=scorer), model.generate(**options))


@both_shapes
def test_an_interrupt_leaves_everything_as_it_was(model_type):
    class Interrupting(HashScorer):
        def score(self, rollouts):
            rollouts.prompt_ids.zero_()
            if rollouts.lengths.max() > 4:
                raise KeyboardInterrupt
            return super().score(rollouts)

    model, inputs, config = build(model_type), batch(random_prompts(4, 2)), GenerationConfig(**SEARCH)
    expected = model.generate(**inputs, generation_config=config, roll_out_scorer=HashScorer())
    before = copy.deepcopy([vars(config), vars(model.generation_config), model.config.to_dict()])
    with pytest.raises(KeyboardInterrupt):
        model.generate(**inputs, generation_config=config, roll_out_scorer=Interrupting())
    assert before == [vars(config), vars(model.generation_config), model.config.to_dict()]
    torch.testing.assert_close(inputs, batch(random_prompts(4, 2)))
    assert torch.equal(model.generate(**inputs, generation_config=config, roll_out_scorer=HashScorer()), expected)


def test_stored_sizes_are_defaults_for_when_a_scorer_is_given():
    model, inputs = build("gpt2"), {**batch(random_prompts(4)), "max_new_tokens": 5}
    plain = model.generate(**inputs)
    expected = model.generate(**inputs, roll_out_scorer=HashScorer(30), branching_factor=3, rollout_length=1)
    assert not torch.equal(model.generate(**inputs, roll_out_scorer=HashScorer(30)), expected)
    model.generation_config.update(branching_factor=3, rollout_length=1)
    assert torch.equal(model.generate(**inputs), plain)
    assert torch.equal(model.generate(**inputs, roll_out_scorer=HashScorer(30)), expected)


def test_a_checkpoints_sampling_defaults_do_not_count():
    model, inputs = build("gpt2"), {**batch(random_prompts(4, 3)), "roll_out_scorer": HashScorer()}
    expected = model.generate(**inputs, max_new_tokens=8)
    model.generation_config.update(do_sample=True, temperature=5.0, top_k=2)
    assert torch.equal(model.generate(**inputs, max_new_tokens=8), expected)
    assert torch.equal(model.generate(**inputs, generation_config=GenerationConfig(max_new_tokens=8)), expected)
    asking = GenerationConfig(max_new_tokens=8, do_sample=True)
    assert not torch.equal(model.generate(**inputs, generation_config=asking), expected)
