"""The IFEval task: what passes, what unfinished text earns, and the command. The rows here are model-written."""

import json

import pytest

from benchmarks import ifeval, steering

from .tiny import SMOL, build, real

pytest.importorskip("lm_eval")
SOUND = "the small boat left the harbour at dawn and came back with far more fish than anyone had hoped for"


def row(**instructions):
    """Each keyword is the end of an instruction's name."""
    known = ifeval.checkers().instructions_registry.INSTRUCTION_DICT
    names = [next(name for name in known if name.endswith(f":{end}")) for end in instructions]
    return {"prompt": "Tell a story.", "instruction_id_list": names, "kwargs": list(instructions.values())}


@pytest.mark.parametrize(
    "text, follows, passes",
    [
        (SOUND, True, True),
        (SOUND + ", too", False, False),
        ("No.", True, False),
        ("the boat left at dawn " * 6, True, False),
        (" ".join(f"{word} Ah! oh ah?" for word in SOUND.split()), True, False),  # only its words repeat too much
        (" ".join(f"{number}-*" for number in range(30)), True, False),
    ],
)
def test_text_that_games_the_checker_fails(text, follows, passes):
    prompt = ifeval.Prompt(row(no_comma={}))
    assert (prompt.share_followed(text), prompt.passes(text)) == (follows, passes)
    assert prompt.credit(text, 20, finished=True) == (1 if passes else ifeval.BROKEN)
    assert ifeval.BROKEN < prompt.credit(text, 20, finished=True, truncated=True) <= passes


def test_a_repeated_request_is_no_answer_and_a_short_answer_may_be_asked_for():
    prompt = ifeval.Prompt(row(repeat_prompt={"prompt_to_repeat": SOUND}))
    assert prompt.share_followed(SOUND) == 1 and not prompt.passes(SOUND)
    assert ifeval.Prompt(row(constrained_response={})).passes("My answer is yes.")
    assert ifeval.Prompt(row(number_words={"relation": "less than", "num_words": 8})).passes("It sank at dawn.")


# By instruction: its arguments, a beginning that is beyond repair if there is one, and ever better beginnings.
LADDERS = {
    "no_comma": ({}, "So,", ["So"]),
    "english_lowercase": ({}, "So", ["so"]),
    "forbidden_words": ({"forbidden_words": ["boat"]}, "A boat", ["A ship"]),
    "existence": ({"keywords": ["boat", "dawn"]}, None, ["A", "A boat", "A boat at dawn"]),
    "frequency": ({"keyword": "ho", "frequency": 3, "relation": "at least"}, None, ["a", "ho", "ho ho", "ho ho ho"]),
    "number_words": ({"num_words": 3, "relation": "less than"}, "a b c", ["a b"]),
    "number_bullet_lists": ({"num_bullets": 2}, "- a\n- b\n- c", ["a", "- a", "- a\n- b"]),
    "number_highlighted_sections": ({"num_highlights": 2}, None, ["a", "a *", "a *b*", "a *b* *c*"]),
    "quotation": ({}, "So", ['"So', '"So"']),
    "title": ({}, None, ["A", "A <", "A <<b", "A <<b>>"]),
    "repeat_prompt": ({"prompt_to_repeat": "Tell a story."}, "Once", ["Tell", "Tell a", "Tell a story."]),
    "end_checker": ({"end_phrase": "The end."}, None, ["So", "So. The", "So. The end", "So. The end."]),
}


@pytest.mark.parametrize("name", LADDERS)
def test_unfinished_text_earns_credit_as_it_gets_nearer(name, monkeypatch):
    monkeypatch.setattr(ifeval, "shares", lambda text: (0, 0, 0))
    arguments, broken, ladder = LADDERS[name]
    prompt = ifeval.Prompt(row(**{name: arguments}))
    credits = [prompt.credit(text, ifeval.PACE) for text in ladder]
    assert credits == sorted(set(credits)) and credits[0] >= 0 and credits[-1] == 1
    assert broken is None or prompt.credit(broken, 1) == ifeval.BROKEN


def test_getting_ahead_earns_nothing_and_garble_costs_before_it_fails():
    prompt = ifeval.Prompt(row(number_placeholders={"num_placeholders": 2}))
    assert prompt.credit("Dear [name]", 4) == prompt.credit("[name] [address]", 4) == 1
    assert prompt.credit(SOUND, 20) < 1

    prompt, rambling = ifeval.Prompt(row(no_comma={})), f"{SOUND} and came back with far more fish than anyone"
    assert prompt.passes(rambling) and prompt.credit(rambling, 30) < prompt.credit(SOUND, 20) == 1


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.setattr(ifeval, "has_nltk_data", lambda: False)
    for part in build("llama", vocab_size=49152), real(SMOL)[1]:
        part.save_pretrained(tmp_path)
    counted = row(number_sentences={"relation": "less than", "num_sentences": 2})
    rows = row(title={}), row(english_capital={}), counted, row(title={}), row(title={})  # every third is for tuning
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    paths = {"model": "", "reader": "", "ifeval": "rows.jsonl", "output": "out.json"}
    sizes = "--tasks ifeval --new-tokens 6 --best-of 2 --rows 16 --no-greedy --dtype float32"
    steering.main([*sizes.split(), *(f"--{name}={tmp_path / path}" for name, path in paths.items())])

    saved = {each["arm"]: each for each in json.loads((tmp_path / "out.json").read_text())["rows"]}
    kept = ["kept, 16 rows", "kept, 16 rows, the checkers alone", "kept, default sizes"]
    assert list(saved) == ["best-of-2", "drawing again", "token mask, drawing again", *kept]
    assert "without 1 prompts that need NLTK" in saved["best-of-2"]["task"]
    (masked,) = saved["token mask, drawing again"]["texts"]  # no mask helps with a title
    plain, _ = saved["drawing again"]["texts"]
    assert not any("a" <= letter <= "z" for letter in masked["text"]) and plain["text"] != plain["text"].upper()
    assert masked["score"] == 0  # six tokens are too few to pass
    assert masked["passes"] == 1 + 6 * len(steering.DRAWS)


@pytest.mark.parametrize("arguments", ["--tasks ifeval", "--tasks rule --ifeval a.jsonl", "--tuning"])
def test_the_task_and_its_file_go_together(arguments, capsys):
    with pytest.raises(SystemExit):
        steering.main(arguments.split())
    assert "go together" in capsys.readouterr().err


def test_a_file_without_instructions_is_refused():
    with pytest.raises(SystemExit, match="instruction_id_list"):
        ifeval.Prompt({"prompt": "Hi"})
