"""The ways in which people reach `generate`."""

import copy
import functools
import inspect
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers as hf

from adaroll import AdaptiveLogitsWarper, TextScorer

from .tiny import DEVICE, DISTILGPT2, SEARCH, HashScorer, assert_refused, batch, build, random_prompts, real, sharpened

pytestmark = pytest.mark.addon


@pytest.fixture
def applied(monkeypatch):
    """The names of the truncating warpers as they run."""
    names = []
    for kind in AdaptiveLogitsWarper, hf.TopKLogitsWarper:

        def spy(self, input_ids, scores, call=kind.__call__):
            names.append(type(self).__name__)
            return call(self, input_ids, scores)

        spy.__signature__ = inspect.signature(kind.__call__)
        monkeypatch.setattr(kind, "__call__", spy)
    return names


ADA, TOP_K = "AdaptiveLogitsWarper", "TopKLogitsWarper"


@pytest.fixture
def pipeline():
    model, tokenizer = real(DISTILGPT2)
    stored = copy.deepcopy(model.generation_config)

    def run(where, options, **call):
        if where == "model":
            model.generation_config.update(**options)
        pipe = hf.pipeline(
            "text-generation", model, tokenizer=tokenizer, **(options if where == "construction" else {})
        )
        return pipe("The cat", max_new_tokens=3, **(options if where == "call" else {}), **call)[0]["generated_text"]

    yield run
    model.generation_config = stored


@pytest.mark.parametrize("where", ["model", "construction", "call"])
def test_pipeline_with_ada(pipeline, applied, where):
    pipeline(where, {"ada": 5e-4})
    assert applied == [ADA] * 3


@pytest.mark.parametrize("where", ["construction", "call"])
def test_pipeline_keeps_what_the_user_chose(pipeline, applied, where):
    pipeline(where, {"do_sample": False}, ada=5e-4)
    pipeline(where, {"do_sample": False, "ada": 5e-4})
    assert applied == []
    pipeline(where, {"top_k": 50}, ada=5e-4)
    assert applied == [ADA, TOP_K] * 3


def test_pipeline_ignores_a_checkpoints_top_k_of_50(pipeline, applied):
    pipeline("model", {"top_k": 50}, ada=5e-4)
    assert applied == [ADA] * 3


def test_pipeline_with_ada_turned_off_for_one_call(pipeline, applied):
    pipeline("construction", {"ada": 5e-4}, ada=0)
    assert applied == [TOP_K] * 3


@pytest.mark.parametrize("where", ["model", "construction", "call"])
def test_pipeline_with_a_scorer(pipeline, where):
    model, tokenizer = real(DISTILGPT2)
    scorer, sizes = {"roll_out_scorer": HashScorer(50.0)}, {"num_beams": 2, "branching_factor": 3, "rollout_length": 1}
    expected = model.generate(
        **tokenizer("The cat", return_tensors="pt").to(DEVICE), max_new_tokens=3, **scorer, **sizes
    )
    options, call = (sizes, scorer) if where == "model" else (sizes | scorer, {})
    assert pipeline(where, options, do_sample=False, **call) == tokenizer.decode(expected[0])


@pytest.mark.parametrize("where", ["construction", "call"])
def test_pipeline_with_kept_rollouts(pipeline, applied, where):
    scorer = HashScorer()
    options = {"roll_out_scorer": scorer, "keep_rollouts": True, "num_beams": 2, "branching_factor": 3, "ada": 5e-4}
    pipeline(where, options | {"rollout_length": 5})
    assert applied == [ADA] * 3 and 3 < scorer.rows <= 6


def test_a_saved_model_keeps_ada(tmp_path, applied):
    model = build("gpt2")
    model.generation_config = hf.GenerationConfig.from_model_config(model.config)
    model.generation_config.ada = 0.01
    model.save_pretrained(tmp_path)
    type(model).from_pretrained(tmp_path).generate(torch.tensor([[5]]), max_new_tokens=1)
    assert applied == [ADA]


def trainer_for(model, tmp_path):
    arguments = hf.Seq2SeqTrainingArguments(
        tmp_path, predict_with_generate=True, per_device_eval_batch_size=2, report_to=[]
    )
    data = [{"input_ids": ids, "attention_mask": [1] * 4, "labels": ids} for ids in random_prompts(4, 4, 4, 4)]
    return hf.Seq2SeqTrainer(model, arguments), data


@pytest.mark.parametrize("stored", [False, True])
def test_seq2seq_trainer_with_ada(tmp_path, applied, stored):
    model = build("t5")
    model.generation_config.ada = 0.01 if stored else None
    trainer, data = trainer_for(model, tmp_path)
    trainer.predict(data, max_new_tokens=3, **({} if stored else {"ada": 0.01}))
    assert applied == [ADA] * 6
    model.save_pretrained(tmp_path)
    type(model).from_pretrained(tmp_path).generate(torch.tensor([[5]]), max_new_tokens=1)
    assert applied == [ADA] * (6 + stored)


def test_seq2seq_trainer_with_a_scorer(tmp_path):
    model, options = build("t5"), {"roll_out_scorer": HashScorer(30.0), "num_beams": 2, "max_new_tokens": 3}
    trainer, data = trainer_for(model, tmp_path)
    predictions = trainer.predict(data, **options).predictions[:, :4].tolist()
    halves = [model.generate(**batch([row["input_ids"] for row in half]), **options) for half in (data[:2], data[2:])]
    assert predictions == torch.cat(halves).tolist()


@pytest.mark.parametrize("options", [{"ada": 5e-4}, {"roll_out_scorer": HashScorer(max_score=0.0)}])
def test_streaming_from_a_thread(options):
    model, tokenizer = real(DISTILGPT2)
    streamer = hf.TextIteratorStreamer(tokenizer, timeout=60)
    with ThreadPoolExecutor() as pool:
        output = pool.submit(model.generate, **batch([[464]]), streamer=streamer, max_new_tokens=4, **options)
        assert "".join(streamer) == tokenizer.decode(output.result()[0])


@pytest.mark.parametrize("drafting", ["model", "lookup"])
def test_assisted_generation_samples_from_adas_set(drafting):
    model, prompt = build("llama"), [5, 6, 7, 5, 6, 7, 5, 6]
    options = {"assistant_model": build("gpt2")} if drafting == "model" else {"prompt_lookup_num_tokens": 3}
    outputs = [
        model.generate(**batch([prompt]), ada=0.03, max_new_tokens=12, suppress_tokens=[2], eos_token_id=2, **options)
        for _ in range(4)
    ]
    assert len(torch.cat(outputs).unique(dim=0)) > 1
    for output in outputs:
        kept = AdaptiveLogitsWarper(0.03)(
            None, model(output).logits[0, 7:-1].index_fill(1, output.new_tensor(2), -torch.inf)
        )
        assert kept.gather(1, output[0, 8:, None]).isfinite().all()


def test_a_draft_model_gets_the_warper_once(monkeypatch):
    counts, call = [], hf.LogitsProcessorList.__call__

    def spy(self, *args):
        counts.append([type(processor).__name__ for processor in self if "Warper" in type(processor).__name__])
        return call(self, *args)

    monkeypatch.setattr(hf.LogitsProcessorList, "__call__", spy)
    build("llama").generate(**batch([[5, 6]]), ada=0.03, max_new_tokens=6, assistant_model=build("gpt2"))
    assert counts and all(names == [ADA] for names in counts)


@pytest.mark.parametrize("where", ["keyword", "config"])
def test_generate_batch(where):
    model, prompts = build("llama"), random_prompts(4, 4) * 4
    config = hf.GenerationConfig(max_new_tokens=6, eos_token_id=-1, ada=0.03 if where == "config" else None)
    batching = hf.ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=64)
    results = model.generate_batch(prompts, config, batching, **({"ada": 0.03} if where == "keyword" else {}))
    outputs = torch.tensor([r.prompt_ids + r.generated_tokens for r in results.values()], device=DEVICE)
    assert len(outputs) == 8 and len(outputs.unique(dim=0)) > 2
    kept = AdaptiveLogitsWarper(0.03)(None, model(outputs).logits[:, 3:-1].flatten(0, 1))
    assert kept.gather(1, outputs[:, 4:].reshape(-1, 1)).isfinite().all()


def test_what_cannot_honour_an_option_refuses_it():
    with pytest.raises(ValueError, match="generate_batch"):
        build("llama").generate_batch([[5]], roll_out_scorer=HashScorer())
    assert_refused(build("llama"), "`ada` cannot reach", ada=0.01, custom_generate="some/folder")


def test_threads_with_different_options():
    model, barrier = build("llama"), threading.Barrier(4, timeout=60)
    calls = [
        {"roll_out_scorer": HashScorer(9.0, 0.0), "num_beams": 2},
        {"roll_out_scorer": HashScorer(2.0), "rollout_length": 1},
        {"ada": 0.999},
        {"num_beams": 3},
    ]

    def run(options, wait=barrier.wait):
        def in_step(input_ids, scores):
            wait()
            return scores

        return model.generate(**batch([[5, 6]]), max_new_tokens=8, logits_processor=[in_step], **options).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, calls)) == [run(options, wait=int) for options in calls]


@pytest.fixture(scope="module")
def image_pipeline():
    """A function that builds an image-text-to-text pipeline, which sorts its keywords unlike text-generation's."""
    tokenizer = hf.AutoTokenizer.from_pretrained(DISTILGPT2, pad_token="<|endoftext|>")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = build("llama", vocab_size=len(tokenizer) + 1).config
    config = hf.LlavaConfig(vision_config=hf.CLIPVisionConfig(**sizes), text_config=text)
    processor = hf.LlavaProcessor(hf.CLIPImageProcessor(), tokenizer, patch_size=32)
    model = sharpened(hf.LlavaForConditionalGeneration(config))
    return functools.partial(hf.pipeline, "image-text-to-text", model, processor=processor)


def test_a_pipeline_with_nested_keywords_gets_ada(image_pipeline, applied):
    call = {"text": "The cat", "max_new_tokens": 2}
    image_pipeline(ada=5e-4)(**call)
    image_pipeline()(**call, ada=5e-4)
    image_pipeline()(**call, generate_kwargs={"ada": 5e-4})
    assert applied == [ADA] * 6
    image_pipeline(ada=5e-4)(**call, ada=0)
    image_pipeline(ada=5e-4)(**call, generate_kwargs={"ada": 0})
    assert applied.count(ADA) == 6


def test_a_pipeline_with_nested_keywords_gets_a_scorer_for_one_call(image_pipeline):
    pipeline, scorer = image_pipeline(), HashScorer()
    pipeline(text="The cat", max_new_tokens=1, roll_out_scorer=scorer, branching_factor=3)
    pipeline(text="The cat", max_new_tokens=1)
    assert scorer.rows == 3


def test_a_misspelled_option_is_named_wherever_it_is_given(image_pipeline):
    assert_refused(build("gpt2"), "Did you mean `roll_out_scorer`", rollout_scorer=HashScorer())
    for receiver in hf.GenerationConfig, image_pipeline, functools.partial(image_pipeline(), text="The cat"):
        with pytest.raises(ValueError, match="Did you mean `rollout_length`"):
            receiver(roll_out_length=3)


def test_a_custom_decoding_method_keeps_its_own_parameters():
    def decode(model, input_ids, branching_factor, roll_out_scorer, **kwargs):
        return branching_factor, roll_out_scorer

    options = {"custom_generate": decode, "branching_factor": 3, "roll_out_scorer": "mine"}
    assert build("gpt2").generate(**batch([[5]]), max_new_tokens=1, **options) == (3, "mine")


def test_ada_under_deterministic_algorithms(applied):
    torch.use_deterministic_algorithms(True)
    try:
        build("gpt2").generate(**batch([[5]]), ada=0.01, max_new_tokens=2)
    finally:
        torch.use_deterministic_algorithms(False)
    assert applied == [ADA] * 2


def test_numpy_numbers():
    model, options = build("gpt2"), {**SEARCH, "eos_token_id": 7, "length_penalty": 0.5}
    call = functools.partial(model.generate, **batch([[5, 6]]), roll_out_scorer=HashScorer(max_score=0.0))
    assert torch.equal(call(**{name: np.array(value)[()] for name, value in options.items()}), call(**options))


needs_lazy_annotations = pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")


@needs_lazy_annotations
def test_a_scoring_function_may_be_annotated_with_a_name_for_type_checkers_only():
    def is_finished(prompts: Unimported, texts: Unimported, finished: Unimported):  # noqa: F821
        return finished

    model = real(DISTILGPT2)[0]
    options = {"max_new_tokens": 2, "return_dict_in_generate": True}
    assert model.generate(**batch([[5]]), roll_out_scorer=TextScorer(is_finished), **options).rollout_scores == 1


@needs_lazy_annotations
def test_a_custom_pipeline_may_be_annotated_with_a_name_for_type_checkers_only(applied):
    class Custom(hf.TextGenerationPipeline):
        def _forward(self, model_inputs: Unimported, **options):  # noqa: F821
            return super()._forward(model_inputs, **options)

    Custom(*real(DISTILGPT2))("The cat", max_new_tokens=1)
    Custom(*real(DISTILGPT2))("The cat", max_new_tokens=1, ada=5e-4)
    assert applied == [TOP_K, ADA]
