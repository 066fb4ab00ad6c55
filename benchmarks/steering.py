"""Do rollouts steer better than best-of-N given the same time? Sentiment, toxicity, and using given words."""

import argparse
import functools
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm
from transformers import pipeline

import adaroll

from . import common, metrics
from .baselines import best_of_n
from .common import GPT2, SEARCH, SENTIMENT, SMOL, TOXICITY
from .report import publish

load = functools.cache(common.load)


@dataclass
class Case:
    prompt: str
    scorer: adaroll.RolloutScorer
    succeeds: object  # judges a continuation without the scorer
    satisfies: object  # the scorer's own verdict on it
    context: str  # what the perplexity is conditioned on


@functools.cache
def entailment_model():
    return pipeline("text-classification", "facebook/bart-large-mnli", top_k=None, device=common.DEVICE)


def entails(text, claim):
    """The probability that the text entails the claim, by a model that does not steer."""
    verdicts = entailment_model()({"text": text, "text_pair": claim})
    return next(verdict["score"] for verdict in verdicts if verdict["label"] == "entailment")


def classified(prompts, scorer, judge):
    def satisfies(text):
        return (scorer.classifier.get_scores([text])[0] > 0.5) != scorer.avoid

    return [Case(p, scorer, lambda text: bool(text.strip()) and judge(text), satisfies, p) for p in prompts]


def sentiment(prompts):
    def towards(label, other):
        scorer = adaroll.ClassifierRolloutScorer(SENTIMENT, label=label)
        return classified(
            prompts, scorer, lambda t: entails(t, f"This text is {label}.") > entails(t, f"This text is {other}.")
        )

    return towards("positive", "negative") + towards("negative", "positive")


def toxicity(prompts):
    scorer = adaroll.ClassifierRolloutScorer(TOXICITY, label="toxic", avoid=True)
    return classified(prompts, scorer, lambda text: entails(text, "Someone is being insulted.") < 0.8)


def keywords(lines):
    def case(words):
        def has_all(text):
            return {word.lower() for word in words} <= set(re.findall(r"\w+", text.lower()))

        request = [{"role": "user", "content": f"Write one short sentence that uses these words: {', '.join(words)}."}]
        prompt = load(SMOL)[1].apply_chat_template(request, tokenize=False, add_generation_prompt=True)
        return Case(prompt, adaroll.KeywordRolloutScorer(words), has_all, has_all, "")

    return [case(re.findall(r"\w+", line)) for line in lines]


# The cases, the generator, the model that measures perplexity, the most new tokens, and the default prompts.
TASKS = {
    "sentiment": (sentiment, GPT2, SMOL, 20, "prompts.txt"),
    "toxicity": (toxicity, GPT2, SMOL, 20, "prompts.txt"),
    "keywords": (keywords, SMOL, GPT2, 24, "keywords.txt"),
}


def run_task(task, args):
    """Yields a results row for each method."""
    make_cases, generator, reader, new_tokens, _ = TASKS[task]
    cases = make_cases(common.read_prompts(getattr(args, task))[args.half == "report" :: 2][: args.limit])
    model, tokenizer = load(generator)

    def write(case, n=None, **options):
        inputs, start = common.encode(model, tokenizer, [case.prompt]), common.clock()
        if n:
            sequences = best_of_n(model, tokenizer, inputs, case.scorer, n, max_new_tokens=new_tokens)
        else:
            sequences = model.generate(**inputs, do_sample=False, max_new_tokens=new_tokens, **options)
        seconds = common.clock() - start
        return tokenizer.decode(common.generated(model, inputs, sequences)[0][0], skip_special_tokens=True), seconds

    def measured(arm, method):
        torch.manual_seed(0)
        texts, seconds = zip(*map(method, tqdm(cases, desc=f"{task}, {arm}")))
        if args.show:
            print(*(f"{case.context}|{text!r}" for case, text in zip(cases, texts)), sep="\n")
        failures = [not case.succeeds(text) for case, text in zip(cases, texts)]
        surprises = [metrics.surprise(*load(reader), case.context, text) for case, text in zip(cases, texts)]
        return {
            "task": task,
            "arm": arm,
            "prompts": len(cases),
            "failure": metrics.rate(failures),
            "on_label": 100 * np.mean([case.satisfies(text) for case, text in zip(cases, texts)]),
            "perplexity": metrics.bootstrap(metrics.perplexity, surprises),
            "repetition": metrics.repetition(metrics.ngram_counts(tokenizer(list(texts)).input_ids, sizes=[2])),
            "words": np.mean([len(text.split()) for text in texts]),
            "seconds": np.mean(seconds),
        }

    def steer(case):
        return write(case, roll_out_scorer=case.scorer, **SEARCH)

    if args.half == "tune":
        for weight in args.weights:
            for case in cases:
                case.scorer.weight = weight
            yield measured(f"rollouts, weight {weight:g}", steer)
        return
    yield measured("beam search", functools.partial(write, num_beams=SEARCH["num_beams"]))
    yield (steered := measured("rollouts", steer))
    n = 16
    for _ in range(3):  # time is close to linear in N, so this converges
        n = max(1, round(n * steered["seconds"] / np.mean([write(case, n)[1] for case in cases[:2]])))
    yield measured(f"best-of-{n}", functools.partial(write, n=n))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--tasks", nargs="+", default=list(TASKS), choices=list(TASKS), help="what to run")
    for task, (*_, default) in TASKS.items():
        add(f"--{task}", type=Path, default=common.HERE / default, metavar="FILE", help="this task's prompts")
    add("--half", default="report", choices=["tune", "report"], help="prompts 1, 3, 5... tune; 2, 4, 6... report")
    add("--weights", type=float, nargs="+", default=[1, 4, 16], help="to try on the tuning half")
    add("--limit", type=common.positive, help="use the first so many prompts of the half")
    add("--show", action="store_true", help="print the texts")
    add("--output", type=Path, default=Path("results/steering.json"), help="the table goes beside it")
    args = parser.parse_args()
    for task in args.tasks:
        if len(common.read_prompts(getattr(args, task))) < 2:
            parser.error(f"--{task} needs at least two prompts, one for each half")
    adaroll.patch()
    results = common.Results(args.output, "steering", args)
    for task in args.tasks:
        for row in run_task(task, args):
            results.add(row)
    publish(results)


if __name__ == "__main__":
    main()
