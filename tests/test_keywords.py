"""What counts as using a keyword."""

import pytest
import transformers as hf

from adaroll import KeywordRolloutScorer

from .test_scorers import rollouts_of, tokenizer_of
from .tiny import DEVICE, DISTILGPT2, GPT2, assert_refused, real, shared_model

pytestmark = pytest.mark.addon


def score(keyword, continuation, prompt="Text:\n", finished=True):
    scorer = KeywordRolloutScorer([keyword], tokenizer_of(GPT2))
    return scorer.score(rollouts_of([continuation], [prompt], finished=finished)).item()


@pytest.mark.parametrize(
    "keyword, text",
    [
        ("राम", "श्री राम ने"),
        ("Python", "我用Python写代码"),
        ("Python", "Python을 쓴다"),
        ("猫", "我的猫很好"),
        ("학교", "학교에 간다"),
        ("コーヒー", "アイスコーヒーを"),
        ("แมว", "ฉันรักแมวมาก"),
        ("don't", "I don’t"),
        ("don’t", "I DON'T"),
        ("café", "a cafe\u0301."),
        ("straße", "STRASSE"),
        ("cat", "the ＣＡＴ's bowl"),
        ("homme", "l’homme"),
        ("acqua", "dell'acqua"),
        ("il", "jusqu'il"),
        ("apple", "an 'apple'"),
        ("말", "그 말을"),
        ("개", "3개"),
        ("Python", "나는Python"),
        ("C++", "in c++, yes"),
        ("ice cream", "ice\n cream"),
        ({"run", "ran"}, "she ran"),
        ("river", "hmm<|endoftext|>river"),
    ],
)
def test_found(keyword, text):
    assert score(keyword, text) == 1


@pytest.mark.parametrize(
    "keyword, text",
    [
        ("राम", "रामायण"),
        ("cat", "cats scatter"),
        ("cafe", "cafe\u0301"),
        ("won", "I won't"),
        ("am", "Yes, ma'am."),
        ("clock", "ten o’clock"),
        ("all", "y'all"),
        ("mon", "c'mon"),
        ("re", "they're"),
        ("s", "the cat's"),
        ("말", "정말 좋다."),
        ("イス", "アイスを"),
        ("パン", "パンダ"),
        ("C++", "ccc"),
        ({"run", "ran"}, "a rant"),
        ("endoftext", "a <|endoftext|>"),
    ],
)
def test_not_found(keyword, text):
    assert score(keyword, text) == 0


def test_the_prompt_holds_no_keywords_but_may_begin_a_word():
    assert score("man", "man", "He got a job as a fire") == score("fire", " man", "He got a job as a fire") == 0
    assert score("man", " man", "He got a job as a fire") == score("man", "man", "a fire<|endoftext|>") == 1


def test_a_special_tag_parts_words():
    tokenizer = hf.AutoTokenizer.from_pretrained(GPT2)
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    rollouts = rollouts_of([tokenizer("<think>hmm</think>river").input_ids], finished=True)
    assert [KeywordRolloutScorer([w], tokenizer).score(rollouts).item() for w in ("river", "think")] == [1, 0]


def test_a_match_at_the_end_of_an_unfinished_text_counts_half():
    assert [score("river", text, finished=False) for text in ("a river", "a river.", "river or river")] == [0.5, 1, 1]
    assert score("river", tokenizer_of(GPT2)("a riverŕ").input_ids[:-1], finished=False) == 0.5
    assert score("猫", "我的猫", finished=False) == 1
    assert score("pizza", "a pizz", finished=False) == 0


def test_keywords_steer_without_rollouts():
    model, tokenizer = real(DISTILGPT2)
    inputs = tokenizer("We walked down to the", return_tensors="pt").to(DEVICE)
    options = {"rollout_length": 0, "branching_factor": 100, "max_new_tokens": 3, "return_dict_in_generate": True}
    assert model.generate(**inputs, roll_out_scorer=KeywordRolloutScorer(["lake"]), **options).rollout_scores == 1


def test_the_share_and_a_list_for_each_prompt():
    scorer = KeywordRolloutScorer([["cat", "C++", {"ice", "snow"}, "猫"], ["dog"]], GPT2)
    rows = [" a Cat, c++, snow and ice.", "我的猫很好", " dog.", " cat."]
    assert scorer.score(rollouts_of(rows, ["A cat", "A dog"], [0, 0, 1, 1])).tolist() == [0.75, 0.25, 1, 0]
    assert_refused(shared_model("gpt2"), "`keywords` has 2 entries", roll_out_scorer=scorer)


@pytest.mark.parametrize("keywords", ["cat", {"cat"}, [], [[]], [""], [set()], [{3}], ["cat", ["dog"]], [3], None])
def test_bad_keywords(keywords):
    with pytest.raises(ValueError, match="`keywords`"):
        KeywordRolloutScorer(keywords)
