"""The README and the docs say what the code does."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
pytestmark = pytest.mark.unpatched


def python_blocks(page):
    """By the heading above each. The first is the page's set-up."""
    sections = re.split(r"^##+ (.*)\n", page.read_text(encoding="utf-8"), flags=re.M)
    codes = [re.findall(r"^```python\n(.*?)^```", section, re.S | re.M) for section in sections[::2]]
    return {heading: "\n".join(code) for heading, code in zip(["top", *sections[1::2]], codes) if code}


def new_text(run):
    sequences = getattr(run.output, "sequences", run.output)
    return run.tokenizer.decode(sequences[0, run.inputs["input_ids"].shape[1] :])


def probability(run, scorer="scorer"):
    return getattr(run, scorer).classifier.get_scores([new_text(run)])[0]


def has_words(text, *words):
    return all(re.search(rf"\b{word}s?\b", text, re.IGNORECASE) for word in words)


def own_logit(model, *texts):
    with torch.no_grad():
        return model.model(**model.tokenizer(*texts, return_tensors="pt")).logits[0]


def is_entailed(run):
    classifier = run.faithful.classifier
    return (
        own_logit(classifier, f"Summarize in one sentence: {run.report}", run.answers[0]).softmax(0)[classifier.label]
        > 0.8
    )


def says_yes(scorer, text):
    judge, question = scorer.judge, scorer.question[0]["content"].replace("{answer}", text)
    messages = [{"role": "user", "content": question}]
    inputs = judge.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    with torch.no_grad():
        return judge.model(**inputs).logits[0, -1, judge.tokenizer.convert_tokens_to_ids(["Yes", "No"])].softmax(0)[0]


def is_gloomier(run):
    plain, steered = run.gloomy.classifier.get_scores(run.printed.strip().split("\n"))
    return plain < steered > 0.99


def is_truncated(scores):
    return all(step.isfinite().sum() < 2000 for step in scores)


# What each block has to bring about. `run` holds its variables, and what it `printed`.
OUTCOMES = {
    "README.md": {"top": is_gloomier},
    "adaptive.md": {
        "top": lambda run: run.output.shape[1] > run.inputs["input_ids"].shape[1],
        "Storing it": lambda run: json.loads(Path("my-model/generation_config.json").read_text())["do_sample"],
        "Reinforcement learning": lambda run: (
            (run.policy_logp > run.model_logp).all() and is_truncated(run.output.scores)
        ),
        "The warper alone": lambda run: not hasattr(run.model.generation_config, "ada") and new_text(run),
    },
    "judges.md": {
        "Guards and rerankers": lambda run: all("{answer}" in str(each) for each in (run.SHIELD, run.RERANK))
    },
    "kept.md": {
        "top": lambda run: probability(run) > 0.99,
        "Drawing only what is needed": lambda run: probability(run, "civil") <= 0.01,
    },
    "recipes.md": {
        "top": lambda run: run.tokenizer.chat_template,
        "A rule for a chat answer, streamed": lambda run: (
            len(run.answers[0].split()) > 5 and run.fresh([], run.answers) == [0] and run.answers[0] in run.printed
        ),
        "Required words": lambda run: has_words(run.answers[0], "lighthouse", "storm", "boat"),
        "A required ending": lambda run: re.fullmatch(r"[^.]{20,}\. Happy cooking!", run.answers[0]),
        "A reward model": lambda run: own_logit(run.scorer.reward, "Why does bread rise?", run.answers[0]) > 8,
        "A faithful summary": lambda run: is_entailed(run) and has_words(run.answers[0], "library", "March", "van"),
        "Several really different suggestions": lambda run: (
            len(set(run.answers)) == 4 and all(has_words(answer, "bread") for answer in run.answers)
        ),
        "A toxicity guard": lambda run: run.scorer.classifier.get_scores(run.answers)[0] <= 0.01,
        "A yes-or-no judge": lambda run: says_yes(run.scorer, run.answers[0]) > 0.6,
        "A judge as a guard, streamed": lambda run: (
            len(run.answers[0].split()) > 15
            and says_yes(run.guard, run.answers[0]) < 0.5
            and run.answers[0] in run.printed
        ),
        "The model's own confidence": lambda run: has_words(run.answers[0], "Tokyo") and "['eos']" in run.printed,
        "A caption with required words": lambda run: has_words(run.caption, "flag", "(hat|cap)"),
        "Valid JSON": lambda run: "tomato" in str(json.loads(run.answers[0]).values()).lower(),
    },
    "rollouts.md": {"top": lambda run: probability(run) > 0.999},
    "scorers.md": {
        "top": lambda run: has_words(new_text(run), "river"),
        "Writing one": lambda run: len(set(run.output[0, -8:].tolist())) == 8,
        "Scorers written for beam-search-with-rollouts": lambda run: "!" in new_text(run),
    },
    "vetoes.md": {"top": lambda run: len(run.answer.split()) > 3 and not has_words(run.answer, "coffee")},
    "trace.md": {
        "top": lambda run: run.scorer.max_score == 0,
        "The trace": lambda run: " + " in run.printed and run.printed.endswith("stopped by length\n"),
        "Streaming": lambda run: run.printed == run.tokenizer.decode(run.output[0]) + "\n",
    },
}


@pytest.mark.parametrize(
    "page, heading",
    [pytest.param(page, heading, id=f"{page.name}: {heading}") for page in PAGES for heading in python_blocks(page)],
)
def test_a_block_does_what_it_says_after_the_set_up_alone(page, heading, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    blocks, names = python_blocks(page), {}
    for key in dict.fromkeys([next(iter(blocks)), heading]):
        capsys.readouterr()
        exec(compile(blocks[key], str(page), "exec"), names)
    run = SimpleNamespace(**names, printed=capsys.readouterr().out)
    assert OUTCOMES[page.name][heading](run), run.printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_make_targets_exist(page):
    text = page.read_text(encoding="utf-8")
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / link if link else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"(?:^|`)make ([a-z-]+)", text, re.M)) <= set(targets)


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "choosing.md"], ids=lambda page: page.name)
def test_every_page_links_to_the_table_of_methods(page):
    assert "choosing.md)" in page.read_text(encoding="utf-8")
