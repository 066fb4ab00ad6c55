"""Draws one picture of each strategy from a real trace: `python examples/draw_search.py FOLDER`."""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer

import adaroll

PROMPT = "The soup was"
COLOURS = {"kept": "#bfe3c0", "finished": "#bcd7f2", "dropped": "#f3d1cd", "skipped": "#eeeeee"}
STRATEGIES = {
    "greedy": {"num_beams": 2, "branching_factor": 4, "rollout_length": 3, "max_new_tokens": 4},
    "kept": {"keep_rollouts": True, "num_beams": 2, "branching_factor": 3, "rollout_length": 3, "max_new_tokens": 12},
}


def label(candidate, known, tokenizer):
    """The tokens after the first `known`, the rollout that is thrown away in brackets, and the score."""
    ids, committed = candidate["ids"], candidate["committed"]
    text = tokenizer.decode(ids[known:committed])
    if ids[committed:]:
        text += f" [{tokenizer.decode(ids[committed:]).strip()}]"
    score = "not scored" if candidate["score"] is None else f"score {candidate['score']:.2g}"
    return f"{text.strip()}".replace("\n", "\\n") + f"\nlogp {candidate['logp']:.1f}, {score}"


def draw(trace, tokenizer, title):
    """One column for each step, and a line from each candidate to the text that it continues."""
    figure = Figure((11, 4.8), layout="constrained")
    axes = figure.subplots()
    style = {"ha": "center", "va": "center", "fontsize": 9, "parse_math": False}
    axes.text(-0.8, 0, PROMPT, **style, bbox={"boxstyle": "round", "facecolor": "white"})
    kept = {(): (-0.8, 0)}  # where each text that goes on is drawn
    for step in range(trace.candidates[-1]["step"] + 1):
        known, parents, kept = len(next(iter(kept))), kept, {}
        column = [candidate for candidate in trace.candidates if candidate["step"] == step]
        column.sort(key=lambda candidate: -parents[tuple(candidate["ids"][:known])][1])
        for row, candidate in enumerate(column):
            x, y = parents[tuple(candidate["ids"][:known])]
            place = step, (len(column) - 1) / 2 - row
            axes.plot([x, x + 0.35, step - 0.35, step], [y, y, place[1], place[1]], color="0.6", linewidth=0.8)
            box = {"boxstyle": "round", "facecolor": COLOURS[candidate["fate"]], "edgecolor": "none"}
            axes.text(*place, label(candidate, known, tokenizer), **style, bbox=box)
            if candidate["fate"] == "kept":
                kept[tuple(candidate["ids"][: candidate["committed"]])] = place
    for fate, colour in COLOURS.items():
        axes.scatter([], [], s=120, marker="s", color=colour, label=fate)
    axes.legend(loc="lower left", frameon=False)
    axes.set(title=title, xlim=(-1.1, step + 0.45))
    axes.margins(y=0.08)
    axes.axis("off")
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)

    adaroll.patch()
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    sentiment = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    scorer = adaroll.ClassifierRolloutScorer(sentiment, label="POSITIVE")
    inputs = tokenizer(PROMPT, return_tensors="pt")
    for name, sizes in STRATEGIES.items():
        torch.manual_seed(0)
        output = model.generate(
            **inputs, **sizes, roll_out_scorer=scorer, return_dict_in_generate=True, output_trace=True
        )
        title = f"{name.capitalize()} rollouts, steered to a positive tone: “{tokenizer.decode(output.sequences[0])}”"
        draw(output.trace, tokenizer, " ".join(title.split())).savefig(folder / f"{name}.png", dpi=100)


if __name__ == "__main__":
    main()
