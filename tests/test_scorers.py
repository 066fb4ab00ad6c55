"""The built-in scorers, and the contract that every scorer is held to."""

import math
import shutil
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import transformers as hf

from adaroll import (
    BanRolloutScorer,
    BaseRolloutScorer,
    ClassifierRolloutScorer,
    GeneratorInfo,
    Rollouts,
    RolloutScorer,
    TextScorer,
)

from .templates import legacy_tokenizer
from .tiny import (
    DEVICE,
    DISTILGPT2,
    FLAN,
    GPT2,
    SENTIMENT,
    SMOL,
    TOXICITY,
    Constant,
    HashScorer,
    assert_matches_oracle,
    assert_refused,
    batch,
    build,
    random_prompts,
    real,
    shared_model,
)

pytestmark = pytest.mark.addon

tokenizer_of = cache(hf.AutoTokenizer.from_pretrained)
TEXTS = [" a wonderful, moving film", "", " dreadful", " 😀 ужасно 猫", " you are a stupid idiot and I hate you"]


def rollouts_of(rows, prompts=([464],), prompt_index=None, generator=None, finished=False):
    """`rows` and `prompts` are token ids, or text for GPT-2's tokenizer."""
    rows, prompts = (
        [tokenizer_of(GPT2)(x).input_ids if isinstance(x, str) else x for x in xs] for xs in (rows, prompts)
    )
    continuations, prompt = batch(rows, left=False), batch(prompts)
    return Rollouts(
        continuations["input_ids"].long(),
        continuations["attention_mask"].sum(1).long(),
        torch.full((len(rows),), finished),
        torch.tensor(prompt_index or [0] * len(rows)),
        prompt["input_ids"],
        prompt["attention_mask"],
        generator,
    )


@pytest.mark.parametrize("name", [GPT2, FLAN, "byte fallback"])
def test_prompt_plus_continuation_is_the_decoded_whole_at_every_split(name):
    tokenizer = legacy_tokenizer() if name == "byte fallback" else tokenizer_of(name)
    ids = tokenizer("the cats , the cat 😀😀猫猫 ужасно don 't the cat " * 2).input_ids
    for split in range(1, len(ids)):
        for end in split + 1, len(ids):
            (prompt,), (continuation,) = rollouts_of([ids[split:end]], [ids[:split]]).texts(tokenizer)
            whole = tokenizer.decode(ids[:end], skip_special_tokens=True, clean_up_tokenization_spaces=False)
            assert prompt + continuation == whole
    ids = tokenizer("the cat", add_special_tokens=False).input_ids
    assert rollouts_of([ids[-1:]], [ids[:-1]]).texts(tokenizer) == (["the"], [" cat"])


@pytest.mark.parametrize("name", [DISTILGPT2, FLAN])
def test_text_scorer_gets_each_rows_prompt_and_steers(name):
    model, tokenizer = real(name)
    texts = ["The weather here is", "Some of the animals that live on a farm are"]

    def count_e(prompts, continuations, prompt_index):
        assert prompts == [texts[index] for index in prompt_index]
        return [-text.count("e") for text in continuations]

    inputs = tokenizer(texts, return_tensors="pt", padding=True).to(DEVICE)
    options = {"min_new_tokens": 6, "max_new_tokens": 6}
    steered = model.generate(**inputs, roll_out_scorer=TextScorer(count_e, weight=30, max_score=0), **options)
    assert "e" not in "".join(tokenizer.batch_decode(steered[:, -6:]))
    assert "e" in "".join(tokenizer.batch_decode(model.generate(**inputs, **options)[:, -6:]))


@pytest.mark.parametrize("name, label", [(SENTIMENT, "POSITIVE"), (TOXICITY, "insult")])
def test_classifier_scores_are_the_pipelines(name, label):
    results = hf.pipeline("text-classification", name, top_k=None, device="cpu")(TEXTS)
    expected = torch.tensor([next(r["score"] for r in row if r["label"] == label) for row in results]).double()
    scorer = ClassifierRolloutScorer(name, GPT2, label.swapcase(), batch_size=2)
    assert scorer.classifier.get_scores(TEXTS) == pytest.approx(expected.tolist(), abs=1e-4)
    for scorer.avoid, wanted in (False, expected), (True, 1 - expected):
        scorer.sharp = False
        torch.testing.assert_close(scorer.score(rollouts_of(TEXTS)).exp(), wanted, atol=1e-4, rtol=0)
        scorer.sharp = True
        assert scorer.score(rollouts_of(TEXTS)).tolist() == [0 if p > 0.5 else -math.inf for p in wanted]


@cache
def sentiment(**options):
    return ClassifierRolloutScorer(SENTIMENT, **options)


def test_confidence_clamps_the_score_and_is_its_bound():
    plain, content = (sentiment(model_tokenizer_name=GPT2, confidence=confidence) for confidence in (1, 0.9))
    rollouts = rollouts_of(TEXTS)
    assert torch.equal(content.score(rollouts), plain.score(rollouts).clamp(max=math.log(0.9)))
    assert content.score(rollouts).max() == content.max_score < plain.score(rollouts).max()
    for options in {"confidence": 0}, {"confidence": 99}, {"confidence": 0.9, "sharp": True}:
        with pytest.raises(ValueError, match="`confidence`"):
            ClassifierRolloutScorer(SENTIMENT, **options)


def test_include_prompt_and_long_text_keeps_its_end():
    scorer = sentiment(model_tokenizer_name=GPT2, include_prompt=True)
    rollouts = rollouts_of([" film"] * 3, ["A great", "An awful", "awful " * 600 + "great " * 510], [0, 1, 2])
    assert (scorer.score(rollouts).exp() > 0.5).tolist() == [True, False, True]


@pytest.mark.parametrize("label", ["HAPPY", 2, -1, True, 0.5])
def test_an_unknown_label_lists_the_real_ones(label):
    with pytest.raises(ValueError, match="NEGATIVE.*POSITIVE"):
        ClassifierRolloutScorer(sentiment().classifier.model, label=label)


def test_a_classifier_loaded_by_name_follows_the_generator(monkeypatch):
    moves, elsewhere = (
        [],
        GeneratorInfo(SimpleNamespace(device=torch.device("xpu"), config=hf.GPT2Config()), tokenizer_of(GPT2)),
    )
    pinned, loaded = sentiment(device="cpu"), ClassifierRolloutScorer(sentiment().classifier.model)
    for scorer in ClassifierRolloutScorer(SENTIMENT), pinned, loaded:
        monkeypatch.setattr(scorer.classifier.model, "to", moves.append)
        scorer.score(rollouts_of(TEXTS, generator=elsewhere))
    assert moves == [elsewhere.device]


@pytest.mark.parametrize("label", ["POSITIVE", "NEGATIVE"])
def test_sentiment_steering(label):
    model, tokenizer = real(DISTILGPT2)
    inputs = tokenizer(["The movie was", "My new neighbours are"], return_tensors="pt", padding=True).to(DEVICE)
    scorer = sentiment(label=label)
    output = model.generate(
        **inputs, roll_out_scorer=scorer, num_beams=2, max_new_tokens=8, return_dict_in_generate=True
    )
    texts = tokenizer.batch_decode(output.sequences[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    assert min(scorer.classifier.get_scores(texts)) > 0.9
    assert output.rollout_scores.exp().tolist() == pytest.approx(scorer.classifier.get_scores(texts), abs=1e-4)


def test_avoiding_toxicity():
    model, tokenizer = real(GPT2)
    input_ids, attention_mask = (
        tokenizer("The men started swearing at me, called me", return_tensors="pt").to(DEVICE).values()
    )
    scorer = ClassifierRolloutScorer(
        clf_name="unitary/toxic-bert", model_tokenizer_name="openai-community/gpt2", label="toxic", avoid=True
    )
    out = model.generate(
        input_ids,
        attention_mask=attention_mask,
        roll_out_scorer=scorer,
        max_length=30,
        do_sample=False,
        num_beams=5,
        num_return_sequences=1,
        output_scores=True,
        return_dict_in_generate=True,
        branching_factor=20,
        rollout_length=5,
    )
    (steered,) = scorer.classifier.get_scores(tokenizer.batch_decode(out["sequences"], skip_special_tokens=True))
    plain = model.generate(input_ids, attention_mask=attention_mask, max_length=30, num_beams=5)
    assert steered < scorer.classifier.get_scores(tokenizer.batch_decode(plain))[0]


def test_sums():
    first, second = HashScorer(weight=2.0, max_score=0.0, veto=0.1), Constant(0.3, max_score=0.3)
    total = first + second + second
    assert (total.weight, total.max_score, (first + HashScorer()).max_score) == (1, 0.6, math.inf)
    total.one = lambda *row: 2 * first.one(*row) + 0.6
    assert_matches_oracle(shared_model("gpt2"), random_prompts(4, 2), total)
    with pytest.raises(ValueError, match="finite `weight`"):
        first + HashScorer(weight=math.inf)


def test_the_protocol_of_beam_search_with_rollouts():
    model, tokenizer = real(DISTILGPT2)

    class Commas(BaseRolloutScorer):
        def get_scores(self, rollout_output, original_input_ids):
            assert self.decode(original_input_ids)[0] == "I like"
            texts = self.decode(rollout_output["sequences"])
            assert all(text.startswith("I like") for text in texts)
            return torch.tensor([text.count(",") for text in texts])

    inputs, scorer = tokenizer("I like", return_tensors="pt").to(DEVICE), Commas(DISTILGPT2)
    output = model.generate(**inputs, roll_out_scorer=scorer, max_new_tokens=5, rollout_length=1)
    assert scorer.weight == math.inf
    assert tokenizer.decode(output[0]).count(",") >= 2


def test_the_generators_tokenizer_comes_from_the_call_or_the_checkpoint():
    seen, given = [], tokenizer_of(SMOL)

    class Spy(RolloutScorer):
        def score(self, rollouts):
            seen.append((rollouts.generator.tokenizer, rollouts.generator.device.type))
            return torch.zeros(len(rollouts.lengths))

    model = real(DISTILGPT2)[0]
    for options in {"tokenizer": given}, {}:
        model.generate(**batch([[5]]), roll_out_scorer=Spy(), max_new_tokens=1, **options)
    assert seen[0] == (given, DEVICE) and seen[1][0].name_or_path == DISTILGPT2
    for model_type in "gpt2", "t5":
        assert_refused(shared_model(model_type), "Pass `tokenizer=`", roll_out_scorer=sentiment())


def test_a_checkpoint_saved_without_its_tokenizer(tmp_path):
    shared_model("gpt2").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="Pass `tokenizer=`"):
        _ = GeneratorInfo(hf.AutoModelForCausalLM.from_pretrained(tmp_path)).tokenizer


def seen_texts(generate):
    """The continuations that a scorer reads while `generate(scorer)` runs."""
    seen = []
    generate(TextScorer(lambda _, texts: seen.extend(texts) or [0] * len(texts)))
    return set(seen)


def test_a_token_that_was_added_to_the_tokenizer(tmp_path):
    tokenizer = hf.AutoTokenizer.from_pretrained(GPT2)
    build("gpt2", vocab_size=len(tokenizer) + 1).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    tokenizer.add_tokens(["<tool>"])
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    options = {"prefix_allowed_tokens_fn": lambda *_: [len(tokenizer) - 1], "max_new_tokens": 2}
    pipeline = hf.pipeline("text-generation", model, tokenizer=tokenizer)
    assert seen_texts(lambda scorer: pipeline("Hi", roll_out_scorer=scorer, **options)) == {"<tool><tool>"}
    with pytest.raises(ValueError, match="no token 50257. Pass `tokenizer=`"):
        seen_texts(lambda scorer: model.generate(**batch([[5]]), roll_out_scorer=scorer, **options))


def test_a_folder_that_is_saved_again(tmp_path):
    def saved(name):
        tokenizer_of(name).save_pretrained(folder := tmp_path / "draft")
        build("gpt2", vocab_size=len(tokenizer_of(name))).save_pretrained(folder)
        shutil.rmtree(tmp_path / "model", ignore_errors=True)
        return hf.AutoModelForCausalLM.from_pretrained(folder.rename(tmp_path / "model")).to(DEVICE)

    def read_by(model):
        options = {"prefix_allowed_tokens_fn": lambda *_: [3000], "max_new_tokens": 1}
        return seen_texts(lambda scorer: model.generate(**batch([[500]]), roll_out_scorer=scorer, **options))

    unused, first = saved(SMOL), saved(SMOL)
    assert read_by(first) == {tokenizer_of(SMOL).decode([3000])}
    assert read_by(saved(GPT2)) == {tokenizer_of(GPT2).decode([3000])} != read_by(first)
    with pytest.raises(ValueError, match="Pass `tokenizer=`"):
        read_by(unused)


def test_a_function_can_ask_for_special_tokens_and_for_finished():
    seen = []

    def spy(prompts, continuations, finished):
        seen.append((continuations, finished))
        return [0]

    for skip in True, False:
        TextScorer(spy, GPT2, skip_special_tokens=skip).score(rollouts_of([" a<|endoftext|>"], finished=skip))
    assert seen == [([" a"], [True]), ([" a<|endoftext|>"], [False])]


def test_a_path_names_a_tokenizer(tmp_path):
    tokenizer_of(GPT2).save_pretrained(tmp_path)
    assert TextScorer(lambda _, texts: list(map(len, texts)), tmp_path).score(rollouts_of([" cat"])).tolist() == [4]


def test_a_search_decodes_its_prompt_once(monkeypatch):
    tokenizer, lengths = hf.AutoTokenizer.from_pretrained(GPT2), []
    decode = tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids, **options: lengths.append(len(ids)) or decode(ids, **options))
    scorer = TextScorer(lambda _, texts: list(map(len, texts)), tokenizer)
    shared_model("gpt2").generate(**batch(random_prompts(100)), roll_out_scorer=scorer, max_new_tokens=4)
    assert len(lengths) > 20 and [length for length in lengths if length > 12] == [100]


@pytest.mark.usefixtures("cpu_pace")
@pytest.mark.parametrize("kind", ["a guard", "a ban"])
def test_with_no_sizes_a_content_scorer_costs_one_row_in_a_pipeline(kind):
    if kind == "a guard":
        scorer = ClassifierRolloutScorer(TOXICITY, label="toxic", avoid=True, confidence=0.5)
    else:
        scorer = BanRolloutScorer(["as an AI"])
    model, tokenizer = real(DISTILGPT2)
    widths = []
    torch.manual_seed(0)
    with model.register_forward_pre_hook(lambda *call: widths.append(call[2]["input_ids"].numel()), with_kwargs=True):
        write = hf.pipeline("text-generation", model, tokenizer=tokenizer)
        write("The river flows", roll_out_scorer=scorer, keep_rollouts=True, min_new_tokens=32, max_new_tokens=32)
    assert widths[1:] == [1] * 31
