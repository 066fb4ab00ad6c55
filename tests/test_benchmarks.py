"""The benchmarks' arithmetic and files, and the examples' input. Nothing here is timed."""

import argparse
import json
import shutil
from pathlib import Path

import pytest
import torch

from benchmarks import common, metrics, report, steering
from benchmarks.baselines import best_of_n, winners
from examples.jokes import read_jokes

from .tiny import SMOL, HashScorer, batch, build, random_prompts, real

ROOT = Path(__file__).parent.parent
OWN_SCORER = """
import adaroll

def longest():
    def length(prompts, texts):
        assert all("assistant" in prompt for prompt in prompts)
        return [len(text) for text in texts]

    return adaroll.TextScorer(length)
"""


def test_diversity_and_repetition():
    counts = metrics.ngram_counts([["a", "b", "a", "b", "a", "b"], ["a", "b", "c", "d"], []])
    assert metrics.diversity(counts) == pytest.approx(100 * 5 / 8 * 4 / 6 * 3 / 4)
    assert metrics.repetition(counts) == pytest.approx(25)


@pytest.mark.parametrize("field, published", [("reference", 92.98), ("published", 89.35)])
def test_diversity_reproduces_su_and_xu(field, published):
    if not (path := ROOT.parent / "shared/data/wikitext.jsonl").exists():
        pytest.skip("needs Su and Xu's WikiText continuations")
    counts = metrics.ngram_counts(record[field].split() for record in common.read_records(path))
    assert metrics.diversity(counts) == pytest.approx(published, abs=0.1)


def test_best_of_n_picks_the_best_sample_and_counts_real_tokens():
    model, inputs, scorer = build("gpt2"), batch(random_prompts(3, 2)), HashScorer()
    model.generation_config.eos_token_id = list(range(1, 12))
    samples, scores = best_of_n(model, None, inputs, scorer, 6, max_new_tokens=5)
    texts = [next((row[: i + 1] for i, t in enumerate(row) if 1 <= t < 12), row) for row in samples[:, 3:].tolist()]
    assert common.generated(model, inputs, samples)[1].tolist() == list(map(len, texts))
    rows = [max(range(6 * p, 6 * p + 6), key=lambda row, p=p: scorer.one(p, texts[row], True)) for p in (0, 1)]
    assert torch.equal(winners(samples, scores), samples[rows])


@pytest.mark.parametrize("name, text", [("a.txt", "Dog, run\n"), ("a.jsonl", '{"words": ["dog", ["Run"]]}')])
def test_files_of_words(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert common.read_concepts(tmp_path / name) == [[["dog"], ["run"]]]


def test_the_comparison_on_a_users_own_model_prompts_and_scorer(tmp_path, monkeypatch):
    model, tokenizer = build("llama", vocab_size=49152), real(SMOL)[1]
    model.generation_config.update(do_sample=True, top_k=1)  # which would make every sample the same
    for part in model, tokenizer:
        part.save_pretrained(tmp_path)
    (tmp_path / "prompts.txt").write_text("Hi\nWhy?")
    (tmp_path / "own_scorer.py").write_text(OWN_SCORER)
    monkeypatch.syspath_prepend(tmp_path)
    steering.main(
        ["--scorer", "own_scorer:longest", "--chat", "--model", str(tmp_path), "--reader", str(tmp_path)]
        + ["--prompts", str(tmp_path / "prompts.txt"), "--output", str(tmp_path / "out.json"), "--ada", "0"]
        + "--texts 3 --new-tokens 4 --rollout-length 2 --best-of 1 8 16 --rows 16".split()
    )
    rows = {row["arm"]: row["texts"] for row in json.loads((tmp_path / "out.json").read_text())["rows"]}
    counts = {"best-of-1": 3, "best-of-8": 3, "best-of-16": 1, "kept, 16 rows": 3, "greedy rollouts": 3}
    assert {arm: len(texts) for arm, texts in rows.items()} == counts
    assert all(text["score"] == len(text["text"]) for texts in rows.values() for text in texts)
    totals = {arm: sum(text["score"] for text in texts) for arm, texts in rows.items()}
    assert totals["best-of-1"] < min(totals["best-of-8"], totals["kept, 16 rows"])
    assert (tmp_path / "out.png").exists()


@pytest.mark.parametrize("arguments", ["--scorer json:loads", "--scorer nowhere", "--scorer time:time", "--chat"])
def test_the_comparison_refuses_a_bad_task(arguments, capsys):
    with pytest.raises(SystemExit) as refusal:
        steering.main(arguments.split())
    assert "corer" in f"{refusal.value} {capsys.readouterr().err.split('error:')[-1]}"


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.txt", "\ufeffone\r\n\r\ntwo, é\r\n"),
        ("a.json", '[\n "one",\n {"prompt": "two, é"}\n]'),
        ("a.txt", '[{"prompt": "one"}, {"prompt": "two, é"}]'),
        ("a.JSONL", '{"Prompt": "one"}\n\n{"prompt": "two, \\u00e9", "id": 2}'),
    ],
)
def test_prompt_files(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert common.read_prompts(tmp_path / name) == ["one", "two, é"]


@pytest.mark.parametrize("data, cause", [(b"", "no prompts"), (b"\xff", "UTF-8"), (b'\n{"text": "a"}', "line 2")])
def test_bad_prompt_files(tmp_path, data, cause):
    (tmp_path / "a.jsonl").write_bytes(data)
    with pytest.raises(SystemExit, match=cause):
        common.read_prompts(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    "name, text, cause",
    [
        ("a.CSV", "text\none", "CSV"),
        ("a.txt", "id;Prompt\n1;one", "CSV"),
        ("a.json", '[\n"one",\n]', "line 3"),
        ("a.json", '["one", 2]', "item 2"),
        ("a.json", '{\n"prompts": ["one"]\n}', "a JSON list"),
    ],
)
def test_other_formats_of_prompts_are_refused_by_name(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(SystemExit, match=cause):
        common.read_prompts(tmp_path / name)


@pytest.mark.parametrize("name, text", [("a.JSON", "[]"), ("a.txt", '[\n "one"\n]'), ("a", '{"joke": "one"}\n')])
def test_jokes_in_json_are_refused_by_name(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(SystemExit, match="is JSON"):
        read_jokes(tmp_path / name)


def test_a_new_run_keeps_the_earlier_results(tmp_path):
    for run in range(3):
        common.Results(tmp_path / "r.json", "targets", argparse.Namespace()).add({"run": run})
    saved = {path.name: json.loads(path.read_text())["rows"] for path in tmp_path.iterdir()}
    assert saved == {"r.1.json": [{"run": 0}], "r.2.json": [{"run": 1}], "r.json": [{"run": 2}]}


def test_names_stay_text_in_a_table():
    assert report.table(["a|b"], [["<i>*x*\ny_z"]]) == "| a\\|b |\n|---|\n| \\<i\\>\\*x\\* y_z |\n"


@pytest.mark.parametrize("path", sorted(ROOT.glob("docs/results/*.json")), ids=lambda path: path.name)
def test_stored_results_open_and_give_the_published_tables(tmp_path, path):
    rows = [line for line in report.render(Path(shutil.copy(path, tmp_path))).split("\n") if line.startswith("|")]
    published = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/**/*.md"))
    assert rows and all(row in published for row in rows)


@pytest.mark.parametrize(
    "name, cell", [("steering", "| sentiment | best-of-52 | 40 |"), ("targets", "| 2.25 (2.22 to")]
)
def test_results_that_the_first_release_wrote_still_render(tmp_path, name, cell):
    assert cell in report.render(Path(shutil.copy(ROOT / f"tests/results/{name}.json", tmp_path)))


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.csv", 'ID,Joke\n1,"One, ""two"""\n2,Three\n'),
        ("a.CSV", '\ufeffMy jokes;\r\n;\r\nid;JOKE\r\n1;"One,\r\n""two"""\r\n;\r\n2;Three\r\n'),
        ("a.txt", 'Joke\tID\r"One, ""two"""\t1\rThree\t2'),
        ("a.csv", 'Joke\n"One, ""two"""\n\nThree'),
        ("a.txt", 'One, "two"\n\nThree\n'),
    ],
)
def test_joke_files(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_jokes(tmp_path / name) == ['One, "two"', "Three"]


@pytest.mark.parametrize(
    "data, cause",
    [(b"ID,Text\n1,a", "no column"), (b"ID,Joke\n1,a, b", "line 2"), (b'ID,Joke\n1,"a', "line 2"), (b"\xff", "UTF-8")],
)
def test_bad_joke_files(tmp_path, data, cause):
    (tmp_path / "a.csv").write_bytes(data)
    with pytest.raises(SystemExit, match=cause):
        read_jokes(tmp_path / "a.csv")
