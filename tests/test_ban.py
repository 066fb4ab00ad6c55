"""`BanRolloutScorer`: what it matches, and that real models keep to it."""

import math
import random
import re

import pytest
import regex
import torch
import transformers as hf

from adaroll import BanRolloutScorer, ClassifierRolloutScorer, KeywordRolloutScorer, Rollouts

from .test_scorers import tokenizer_of
from .tiny import DEVICE, DISTILGPT2, GPT2, SENTIMENT, SMOL, assert_refused, real

pytestmark = pytest.mark.addon
END = "<|endoftext|>"


def rollouts(prompt, continuation, finished=False):
    prompt, ids = (torch.tensor([tokenizer_of(GPT2)(text).input_ids]).long() for text in (prompt, continuation))
    return Rollouts(ids, torch.tensor([ids.shape[1]]), torch.tensor([finished]), torch.tensor([0]), prompt, None)


def is_banned(phrases, prompt, continuation):
    (score,) = BanRolloutScorer(phrases, tokenizer_of(GPT2)).score(rollouts(prompt, continuation)).tolist()
    assert score in (0, -math.inf)
    return score < 0


@pytest.mark.parametrize(
    "phrase, prompt, continuation, expected",
    [
        ("delve", "Let us", " DELVE in", True),
        ("delve", "Let us", " delve", True),
        ("delve", "She", " delves in", False),
        ("delve", "Let us", " ｄｅｌｖｅ.", True),
        ("delve", "Let us", " del\u00adv\u200be in", True),
        ("delve", "Let us", f" del{END}ve in", True),
        ("delve", "Let us", f" go{END}delve{END}r", True),
        ("delve", "Let us del", "ve in", True),
        ("delve", "Let us re", "delve in", False),
        ("delve", "Let us delve", " in", False),
        ("delve", "Let us delve", "", False),
        ("as an AI", "Speaking as", "\n an  AI, I", True),
        ("as an AI", "He has", " an AI", False),
        ("I'm sorry", "Well,", " i’m sorry", True),
        ("Shakespeare", "It is", " Shakespeare's", True),
        ("a.b (c)", "See", " a.b (c) here", True),
        ("a.b", "See", " axb", False),
        (",", "One", " two, three", True),
        ("—", "One", " two—three", True),
        ("東京", "私は", "東京に行く", True),
        ("word " * 200 + "end", "word " * 200, "end", True),
        (re.compile(r"\d{3}-\d{4}"), "Call", " 555-0100.", True),
        (re.compile(r"\d{3}-\d{4}"), "Call", f" 555-{END}0100.", True),
        (re.compile(r"\d{3}-\d{4}"), "Call 555-0100", " now", False),
        (re.compile("E"), "See", " me", False),
        (regex.compile(r"^ \p{Lu}"), "See", " Me", True),
    ],
)
def test_what_matches(phrase, prompt, continuation, expected):
    assert is_banned(["unrelated", phrase], prompt, continuation) == expected


@pytest.mark.parametrize("seed", range(20))
def test_a_finished_text_is_banned_where_a_keyword_is_found(seed):
    pick, pieces = (
        random.Random(seed),
        ["a", "b", "ab", " ", " ", "'", "s", ".", "-", "l'", "é", "1", "말", "ア", "\n"],
    )
    for _ in range(40):
        phrases = [pick.choice("ab말ア") + "".join(pick.choices(pieces, k=pick.randrange(3))) for _ in range(3)]
        text = " " + "".join(pick.choices(pieces, k=12))
        found = KeywordRolloutScorer(phrases, tokenizer_of(GPT2)).score(rollouts("So", text, finished=True)) > 0
        assert is_banned(phrases, "So", text) == found.item()


@pytest.mark.parametrize("phrases", ["delve", [], None, [""], [" \u200b"], [3], [re.compile(b"a")], ["a", ["b"]]])
def test_bad_phrases_are_refused(phrases):
    with pytest.raises(ValueError, match="phrases"):
        BanRolloutScorer(phrases)


@pytest.mark.parametrize("keep_rollouts", [False, True])
def test_each_prompt_keeps_to_its_own_list(keep_rollouts):
    model, tokenizer = real(DISTILGPT2)
    scorer = BanRolloutScorer([["States", "Kingdom"], [re.compile("(?i)york")]])
    inputs = tokenizer(["The president of the United", "The mayor of New"], return_tensors="pt", padding=True)
    options = {"roll_out_scorer": scorer, "keep_rollouts": keep_rollouts, "max_new_tokens": 8}
    first, second = tokenizer.batch_decode(model.generate(**inputs.to(DEVICE), **options))
    assert not re.search(r"\b(States|Kingdom)\b", first) and "york" not in second.lower()
    assert_refused(model, "2 entries for 1 prompts", roll_out_scorer=scorer)


def test_a_chat_model_streams_a_whole_answer_without_its_favourite_word():
    model, tokenizer = real(SMOL)
    streamer = hf.TextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    chat = hf.pipeline("text-generation", model, tokenizer=tokenizer)
    options = {"roll_out_scorer": BanRolloutScorer(["Shakespeare"]), "keep_rollouts": True, "max_new_tokens": 32}
    (result,) = chat([{"role": "user", "content": "Who wrote Hamlet?"}], **options, streamer=streamer)
    answer = result["generated_text"][-1]["content"]
    assert "".join(streamer) == answer and len(answer.split()) > 4 and "shakespeare" not in answer.lower()


@pytest.mark.parametrize("keep_rollouts", [False, True])
def test_a_sharp_classifier_gets_its_text(keep_rollouts):
    model, tokenizer = real(DISTILGPT2)
    scorer = ClassifierRolloutScorer(SENTIMENT, label="POSITIVE", sharp=True)
    inputs = tokenizer("The awful, boring film was", return_tensors="pt").to(DEVICE)
    output = model.generate(**inputs, roll_out_scorer=scorer, keep_rollouts=keep_rollouts, max_new_tokens=12)
    text = tokenizer.decode(new := output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    assert scorer.hold_back == 16 and len(new) > 5 and scorer.classifier.get_scores(text)[0] > 0.5
