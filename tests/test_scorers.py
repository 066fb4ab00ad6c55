"""The built-in scorers, and the contract that every scorer is held to."""

import math
from functools import cache
from types import SimpleNamespace

import pytest
import tokenizers
import torch
import transformers as hf

from adaroll import (
    BaseRolloutScorer,
    ClassifierRolloutScorer,
    GeneratorInfo,
    KeywordRolloutScorer,
    RewardRolloutScorer,
    Rollouts,
    RolloutScorer,
    TextScorer,
)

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


def rollouts_of(rows, prompts=([464],), prompt_index=None, generator=None):
    """`rows` and `prompts` are token ids, or text for GPT-2's tokenizer."""
    rows, prompts = (
        [tokenizer_of(GPT2)(x).input_ids if isinstance(x, str) else x for x in xs] for xs in (rows, prompts)
    )
    continuations, prompt = batch(rows, left=False), batch(prompts)
    return Rollouts(
        continuations["input_ids"].long(),
        continuations["attention_mask"].sum(1).long(),
        torch.zeros(len(rows), dtype=torch.bool),
        torch.tensor(prompt_index or [0] * len(rows)),
        prompt["input_ids"],
        prompt["attention_mask"],
        generator,
    )


def byte_fallback_tokenizer():
    """Decodes as Llama 2's does: it strips the first space and spells unknown characters in bytes."""
    pieces = ["▁", "▁the", "▁cat", "s", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([("<unk>", 0.0), *((p, -1.0) for p in pieces)], 0, True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("name", [GPT2, FLAN, "byte fallback"])
def test_prompt_plus_continuation_is_the_decoded_whole_at_every_split(name):
    tokenizer = byte_fallback_tokenizer() if name == "byte fallback" else tokenizer_of(name)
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
        SimpleNamespace(device=torch.device("xpu"), is_encoder_decoder=False, tokenizer=tokenizer_of(GPT2)),
    )
    pinned, loaded = sentiment(device="cpu"), ClassifierRolloutScorer(sentiment().classifier.model)
    for scorer in sentiment(), pinned, loaded:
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


@pytest.mark.parametrize("pad", [None, 2])
def test_reward_model(pad):
    tokenizer = tokenizer_of(SMOL)
    config = build("llama", vocab_size=len(tokenizer), num_labels=1, pad_token_id=pad).config
    reward = hf.AutoModelForSequenceClassification.from_config(config)
    chats = [[{"role": "user", "content": "Hi"}], [{"role": "user", "content": "Well?"}]]
    rollouts = rollouts_of(TEXTS[:3], ["One", "Two words"], [0, 1, 1])

    def alone(texts):
        return [reward(**tokenizer(text, return_tensors="pt")).logits.item() for text in texts]

    plain = alone(["One" + TEXTS[0], "Two words", "Two words" + TEXTS[2]])
    assert RewardRolloutScorer(reward, GPT2, tokenizer=tokenizer).score(rollouts).tolist() == pytest.approx(
        plain, abs=1e-5
    )
    clamped = RewardRolloutScorer(reward, GPT2, tokenizer=tokenizer, max_score=min(plain) - 1)
    assert clamped.score(rollouts).tolist() == [min(plain) - 1] * 3

    answered = [[*chats[i], {"role": "assistant", "content": text}] for i, text in zip([0, 1, 1], TEXTS)]
    scorer = RewardRolloutScorer(reward, GPT2, tokenizer=tokenizer, messages=chats)
    expected = alone(tokenizer.apply_chat_template(answered, tokenize=False))
    assert scorer.score(rollouts).tolist() == pytest.approx(expected, abs=1e-5)
    assert_refused(shared_model("gpt2"), "`messages` has 2 entries for 1 prompts", roll_out_scorer=scorer)
    assert tokenizer.truncation_side == "right"


def test_a_reward_model_has_one_logit():
    with pytest.raises(ValueError, match="one logit"):
        RewardRolloutScorer(sentiment().classifier.model)


def test_keywords_count_as_whole_words_in_the_continuation():
    scorer = KeywordRolloutScorer([["cat", "C++", "ice cream", "猫"], ["dog"]], GPT2)
    rows = [" a Cat, c++ and ice cream", " cats scatter", "我的猫很好", " dog", " cat"]
    assert scorer.score(rollouts_of(rows, ["A cat", "A dog"], [0, 0, 0, 1, 1])).tolist() == [0.75, 0, 0.25, 1, 0]
    assert KeywordRolloutScorer(["cat"], GPT2).score(rollouts_of(rows)).tolist() == [1, 0, 0, 0, 1]
    assert_refused(shared_model("gpt2"), "`keywords` has 2 entries", roll_out_scorer=scorer)


@pytest.mark.parametrize("keywords", ["cat", [], [[]], [""], ["cat", ["dog"]], [3], None])
def test_bad_keywords(keywords):
    with pytest.raises(ValueError, match="`keywords`"):
        KeywordRolloutScorer(keywords)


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
