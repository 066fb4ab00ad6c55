"""The benchmarks' arithmetic and files, and the examples' input. Nothing here is timed."""

import argparse
import json
import shutil
from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure
from transformers import GenerationMixin, PreTrainedModel

from benchmarks import bans, common, gpu, metrics, report, sampling, steering, throughput
from benchmarks.baselines import best_of_n, same_sampling_kernel, winners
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


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "jamba", "mamba", "t5", "openai-gpt"])
@pytest.mark.parametrize("lengths", [[1], [5], [5, 1, 3]])
@pytest.mark.parametrize("cache", [None, "static"])
def test_reading_the_prompt_once_changes_no_sample(model_type, lengths, cache):
    model, inputs = build(model_type), batch(random_prompts(*lengths))
    options = {"do_sample": True, "max_new_tokens": 5, "cache_implementation": cache, "disable_compile": True}
    torch.manual_seed(0)
    with same_sampling_kernel():
        expected = model.generate(**inputs, **options, num_return_sequences=4)
    torch.manual_seed(0)
    assert torch.equal(best_of_n(model, None, inputs, HashScorer(), 4, **options)[0], expected)


@pytest.mark.parametrize("name, text", [("a.txt", "Dog, run\n"), ("a.jsonl", '{"words": ["dog", ["Run"]]}')])
def test_files_of_words(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert common.read_concepts(tmp_path / name) == [[["dog"], ["run"]]]


@pytest.mark.parametrize("length", [2, 7, 300, 3000])
def test_a_lengthened_prompt_stands_once_and_last(length):
    tokenizer, prompts = real(SMOL)[1], ["Red fox", "A blue whale", "Green frog"]
    texts = common.lengthened(tokenizer, prompts, length)
    assert len(texts) == len(prompts)
    for text, prompt in zip(texts, prompts):
        assert len(tokenizer(text).input_ids) == pytest.approx(length, rel=0.02)
        assert text.endswith(prompt[-8:]) and all(text.count(each) <= 1 for each in prompts)


@pytest.fixture
def own_setup(tmp_path, monkeypatch):
    """The options for a user's chat model, whose checkpoint has sampling defaults, and for their prompts."""
    model, tokenizer = build("llama", vocab_size=49152), real(SMOL)[1]
    model.generation_config.update(do_sample=True, temperature=0.7, top_k=20, top_p=0.8, repetition_penalty=1.1)
    for part in model, tokenizer:
        part.save_pretrained(tmp_path)
    (tmp_path / "prompts.txt").write_text("Hi\nWhy is that?")
    (tmp_path / "own_scorer.py").write_text(OWN_SCORER)
    monkeypatch.syspath_prepend(tmp_path)
    paths = {"model": tmp_path, "prompts": tmp_path / "prompts.txt", "output": tmp_path / "out.json"}
    return ["--chat", *(f"--{name}={path}" for name, path in paths.items())]


@pytest.fixture
def processors_run(monkeypatch):
    """For each call of `generate`, the names of its processors."""
    runs, original = [], GenerationMixin._merge_criteria_processor_list

    def merged(self, default, custom):
        found = original(self, default, custom)
        runs.extend([found] if "Logits" in type(default).__name__ else [])  # the warpers are added to this very list
        return found

    monkeypatch.setattr(GenerationMixin, "_merge_criteria_processor_list", merged)
    return lambda: [
        " ".join(name for each in run if not (name := type(each).__name__.split("Logits")[0]).endswith("Length"))
        for run in runs
    ]


def saved_rows(folder):
    return {row["arm"]: row for row in json.loads((folder / "out.json").read_text())["rows"]}


@pytest.mark.unpatched
def test_throughput_on_a_users_own_setup(own_setup, processors_run, tmp_path, monkeypatch):
    loaded, load = [], common.load
    monkeypatch.setattr(common, "load", lambda *args, **options: loaded.append(load(*args, **options)) or loaded[0])
    options = "--scorer own_scorer:longest --num-beams 2 --branching-factor 3 --rollout-length 2 --attention eager"
    shapes = "--batch-sizes 2 8 --num-prompts 2 --prompt-lengths --new-tokens 4 --repeats 1 --best-of 5"
    throughput.main([*own_setup, *options.split(), *shapes.split()])
    rows = saved_rows(tmp_path)
    warpers = {"top-k": "TopK", "top-p": "TopP", "min-p": "MinP"}
    warpers |= dict.fromkeys(["ada", "best-of-N", "kept rollouts"], "Adaptive")
    expected = [warpers.get(arm, "") for arm in throughput.DEFAULT_ARMS]
    expected.insert(throughput.DEFAULT_ARMS.index("best-of-N"), "")  # which reads the prompt first
    assert processors_run() == expected * 2  # one shape, and its warm-up
    assert loaded[0][0].config._attn_implementation == "eager"

    width = common.encode(*loaded[0], ["Why is that?"], chat=True)["input_ids"].shape[1]
    assert all((row["batch_size"], row["prompt_length"], row["tokens"]) == (2, width, [8]) for row in rows.values())
    assert all(0 < row["outside_seconds"][0] < row["seconds"][0] for row in rows.values())
    assert [rows[arm]["passes"] for arm in ("greedy", "best-of-N", "kept rollouts")] == [[4], [1 + 4], [4]]
    assert rows["best-of-N"]["scored"] == [2 * 5]
    assert 0 < rows["kept rollouts"]["scored"][0] <= 2 * 2 * 3 * 2 < rows["rollouts"]["scored"][0] <= 2 * 2 * 3 * 4


@pytest.mark.parametrize(
    "option, idle_arm, served_arm",
    [
        ("--scorer=a:b", "ada", "best-of-N"),
        ("--label=1", "greedy", "rollouts"),
        ("--num-beams=2", "ada", "contrastive"),  # whose baseline is beam search
        ("--branching-factor=2", "best-of-N", "kept rollouts"),
        ("--rollout-length=0", "beam search", "rollouts"),
        ("--best-of=2", "rollouts", "kept rollouts"),
        ("--ada=0.1", "rollouts", "best-of-N"),
    ],
)
def test_throughput_refuses_an_option_that_no_arm_uses(option, idle_arm, served_arm, capsys):
    throughput.parse_arguments([option, "--arms", served_arm])
    with pytest.raises(SystemExit):
        throughput.parse_arguments([option, "--arms", idle_arm])
    assert f"{option.split('=')[0]} does nothing" in capsys.readouterr().err


def test_sampling_on_a_users_own_setup(own_setup, processors_run, tmp_path):
    sampling.main([*own_setup, *"--ada 1e-3 0.01 --new-tokens 4".split()])
    assert processors_run() == ["", "", "TopK", "TopP", "Typical", "Eta", "MinP", "Adaptive", "Adaptive"]
    rows = saved_rows(tmp_path)
    assert list(rows)[-2:] == ["ada 0.001", "ada 0.01"]
    model, tokenizer = common.load(tmp_path)
    inputs = common.encode(model, tokenizer, ["Hi", "Why is that?"], chat=True)
    answers = model.generate(**inputs, max_new_tokens=4)[:, -4:]
    assert rows["greedy"]["texts"] == tokenizer.batch_decode(answers, skip_special_tokens=True)


def test_the_gpu_benchmarks_models_are_peaked_and_opinionated():
    tokenizer = gpu.made_up_tokenizer(gpu.TOY["vocab_size"] - 1)
    texts = [" ".join(f"w{token}" for token in row) for row in torch.randint(1999, (128, 16)).tolist()]
    model = gpu.peaked_generator(gpu.TOY, tokenizer, texts[:64], "float32")
    logits = model(**common.encode(model, tokenizer, texts[64:])).logits
    assert gpu.mean_entropy(logits) == pytest.approx(gpu.ENTROPY, rel=0.2)
    probabilities = gpu.opinionated_scorer(gpu.TOY_SCORER, tokenizer, texts[:64]).classifier.get_scores(texts[64:])
    assert min(probabilities) < 0.05 and max(probabilities) > 0.95


def test_a_long_name_fits_in_the_chart():
    data = json.loads((ROOT / "tests/results/throughput.json").read_text())
    data["settings"]["model"] = "an-organisation/" + "A_Very_Long_Name_" * 8
    report.throughput(data, figure := Figure(layout="constrained"))
    figure.draw_without_rendering()
    box = figure.texts[0].get_window_extent()
    assert box.x0 >= 0 and box.x1 <= figure.bbox.x1


def test_the_comparison_on_a_users_own_setup(own_setup, processors_run, tmp_path):
    sizes = "--texts 3 --new-tokens 4 --rollout-length 2 --best-of 1 8 65 --rows 16 --ada 1e-7"
    steering.main([*own_setup, "--scorer", "own_scorer:longest", "--reader", str(tmp_path), *sizes.split()])
    assert set(processors_run()) == {"Adaptive", ""}
    assert processors_run().count("") == 3 + 3  # greedy rollouts, and best-of-N's reading of the prompt
    rows = {arm: row["texts"] for arm, row in saved_rows(tmp_path).items()}
    counts = {"best-of-1": 3, "best-of-8": 3, "best-of-65": 1, "kept, 16 rows": 3, "greedy rollouts": 3}
    counts["kept, default sizes"] = 3
    assert {arm: len(texts) for arm, texts in rows.items()} == counts
    assert all(text["score"] == len(text["text"]) for texts in rows.values() for text in texts)
    totals = {arm: sum(text["score"] for text in texts) for arm, texts in rows.items()}
    assert totals["best-of-1"] < min(totals["best-of-8"], totals["kept, 16 rows"])
    assert (tmp_path / "out.png").exists()
    width = common.encode(*common.load(tmp_path), ["Hi"], chat=True)["input_ids"].shape[1]
    assert (rows["best-of-65"][0]["passes"], rows["best-of-65"][0]["tokens"]) == (1 + 4, width - 1 + 65 * 4)


def test_a_resumed_comparison_equals_one_in_one_go(own_setup, tmp_path):
    def run(*more):
        options = "--scorer own_scorer:longest --new-tokens 3 --best-of 2 --arms of-2|default --reader"
        steering.main([*own_setup, *options.split(), str(tmp_path), *more])
        return {arm: [text["text"] for text in row["texts"]] for arm, row in saved_rows(tmp_path).items()}

    whole = run("--texts=3")
    assert list(whole) == ["best-of-2", "kept, default sizes"]
    run("--texts=1")
    first = saved_rows(tmp_path)["best-of-2"]["texts"][0]
    assert run("--texts=3", "--resume") == whole and saved_rows(tmp_path)["best-of-2"]["texts"][0] == first
    with pytest.raises(SystemExit, match="its ada is 0.001"):
        run("--resume", "--ada=0.1")
    assert len(saved_rows(tmp_path)["best-of-2"]["texts"]) == 3


@pytest.mark.unpatched
def test_compiled_arms_and_a_seed_for_each_repeat(own_setup, tmp_path, monkeypatch):
    seeds, seed, compiled_calls = [], torch.manual_seed, []
    monkeypatch.setattr(torch, "manual_seed", lambda value: seeds.append(value) or seed(value))
    monkeypatch.setattr(PreTrainedModel, "get_compiled_call", lambda model, _: compiled_calls.append(1) or model)
    shapes = "--scorer own_scorer:longest --batch-sizes 1 --prompt-lengths --new-tokens 2 --repeats 2"
    throughput.main([*own_setup, *shapes.split(), "--arms", "best-of-64, compiled", "kept rollouts, compiled"])
    methods = "top-k", "best-of-N", "best-of-64", "kept rollouts"
    assert list(saved_rows(tmp_path)) == [f"{method}, compiled" for method in methods]
    assert seeds[-8:] == [0] * 4 + [1] * 4 and len(compiled_calls) == 4 * 4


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
        ("a.json", '[\n"one",\ntwo]', "line 3"),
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
def test_stored_results_open_and_are_linked_or_give_the_published_tables(tmp_path, path):
    rows = [line for line in report.render(Path(shutil.copy(path, tmp_path))).split("\n") if line.startswith("|")]
    published = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/**/*.md"))
    assert rows
    assert f"(results/{path.name})" in published or all(row in published for row in rows)


@pytest.mark.parametrize(
    "name, cell",
    [
        ("steering", "| sentiment | best-of-52 | 40 |"),
        ("targets", "| 2.25 (2.22 to"),
        ("throughput", "| 1,146 | 9% |"),
        ("throughput", "| 32,000 | 1 | 0.118 |"),
    ],
)
def test_results_that_earlier_releases_wrote_still_render(tmp_path, name, cell):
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


def test_the_bans_benchmark_counts_leaks(own_setup, tmp_path):
    (tmp_path / "answers.jsonl").write_text('{"prompt": "Hi", "phrase": "Hello"}')
    paths = {"model": "", "reader": "", "answers": "answers.jsonl", "questions": "prompts.txt", "output": "out.json"}
    bans.main([*(f"--{name}={tmp_path / path}" for name, path in paths.items()), "--only=letter e", "--texts=1"])
    rows = {arm: row["texts"][0] for arm, row in saved_rows(tmp_path).items()}
    assert {arm for arm, text in rows.items() if text["leaks"]} == {"no ban", "drawing again"}
    assert all(text["leaks"] == ("e" in text["text"].lower()) and text["is_whole"] for text in rows.values())
    assert rows["token mask"]["passes"] == 128
    assert rows["drawing again"]["passes"] == 3 * 128 + 1  # the later rounds share a reading of the prompt
    assert bans.is_near_miss("a Play Station 5", "PlayStation") and not bans.is_near_miss("a console", "PlayStation")
