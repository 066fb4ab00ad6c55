"""The project's speed targets, and every interface on small and large inputs, as ratios from interleaved runs."""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import random
import re
from pathlib import Path
from unittest import mock

import torch
import transformers as hf
from tqdm import tqdm

import adaroll
from adaroll.kv import choose, devices

from . import common
from .baselines import DECODING, Counted, same_sampling_kernel
from .common import DISTILGPT2, FLAN, GPT2, SEARCH, SENTIMENT, SMOL, TOXICITY
from .engine import engine_workloads
from .features import feature_workloads
from .report import publish
from .warper import warper_workloads

load = functools.cache(common.load)
BEAMS = {"num_beams": 5}
MEDIAN = "median prompt"  # a row with this in its name counts the call whose ratio is the median, not all its calls


def calls(name, prompts, new_tokens=20, batch_size=1, inside=contextlib.nullcontext, dtype=None, **options):
    """One function for each batch of prompts, which generates exactly `new_tokens`."""
    model, tokenizer = load(name, dtype) if dtype else load(name)

    def call(batch):
        with inside():
            inputs = common.encode(model, tokenizer, batch)
            model.generate(**inputs, min_new_tokens=new_tokens, max_new_tokens=new_tokens, **options)

    return [functools.partial(call, prompts[i : i + batch_size]) for i in range(0, len(prompts), batch_size)]


@contextlib.contextmanager
def unpatched():
    adaroll.unpatch()
    yield
    adaroll.patch()


def workloads(prompts):
    """Yields a name, the highest ratio that meets the target (or `None`), and our calls beside the baseline's."""
    sentiment = adaroll.ClassifierRolloutScorer(SENTIMENT, label="POSITIVE")
    steer, unbounded = (
        {**SEARCH, "roll_out_scorer": sentiment},
        {**SEARCH, "roll_out_scorer": Counted(sentiment, False)},
    )
    few, long = prompts[:8], common.lengthened(load(GPT2)[1], prompts, 900)[:2]

    def against_beams(name, texts, options, **shared):
        return calls(name, texts, **options, **shared), calls(name, texts, **BEAMS, **shared)

    for name in DISTILGPT2, SMOL:
        short = name.split("/")[1]
        yield f"Sentiment, {short} / beam search, {MEDIAN}", 4, *against_beams(name, prompts[:16], steer)
        yield f"Sentiment, {short}, 900-token prompt / beam search", 2, *against_beams(name, long, steer)
    yield (
        "Peak memory, no max_score, 900-token prompt / beam search",
        1.25,
        *against_beams(DISTILGPT2, long[:1], unbounded),
    )
    forking = functools.partial(mock.patch.object, choose, "can_share", lambda *args: False)
    yield (
        "No max_score / the same on forked caches",
        None,
        calls(DISTILGPT2, few[:1], **unbounded),
        calls(DISTILGPT2, few[:1], inside=forking, **unbounded),
    )

    no_spare_rows = functools.partial(mock.patch.object, devices, "CPU", dataclasses.replace(devices.CPU, free_rows=1))
    yield (
        "Running rollouts ahead / not",
        None,
        calls(DISTILGPT2, few[:4], **steer),
        calls(DISTILGPT2, few[:4], inside=no_spare_rows, **steer),
    )
    in_bfloat16 = adaroll.ClassifierRolloutScorer(SENTIMENT, label="POSITIVE", dtype="bfloat16")
    yield (
        "Sentiment in bfloat16 / float32",
        None,
        calls(DISTILGPT2, few[:4], dtype="bfloat16", **steer | {"roll_out_scorer": in_bfloat16}),
        calls(DISTILGPT2, few[:4], **steer),
    )

    no_e = adaroll.TextScorer(lambda _, texts: [-text.count("e") / (1 + len(text)) for text in texts], max_score=0)
    cheap = {**SEARCH, "roll_out_scorer": no_e}
    yield (
        "200 new tokens / 20, cheap scorer",
        12,
        calls(DISTILGPT2, few[:2], 200, **cheap),
        calls(DISTILGPT2, few[:2], **cheap),
    )
    yield (
        "Eight prompts in one call / one at a time",
        0.5,
        calls(DISTILGPT2, few, batch_size=8, **steer),
        calls(DISTILGPT2, few, **steer),
    )

    yield from warper_workloads(*load(GPT2), prompts, vocabularies=(32_000, 50_257, 151_936))
    many = (prompts * 32)[:32]
    for size, name, limit, options in (
        (1, "default sampling", 1, {}),
        (32, "default sampling", 1, {}),
        (32, "top-p", 1 / 1.2, DECODING["top-p 0.95"]),
    ):
        texts = many[: max(size, 4)]
        ours, theirs = (
            calls(DISTILGPT2, texts, batch_size=size, **o) for o in ({"ada": 5e-4}, {"do_sample": True, **options})
        )
        yield f"generate(ada=5e-4), batch {size} / {name}", limit, ours, theirs
    yield "Patch on, options unused / upstream", 1.01, calls(DISTILGPT2, few), calls(DISTILGPT2, few, inside=unpatched)

    pipe = hf.pipeline("text-generation", load(DISTILGPT2)[0], tokenizer=load(DISTILGPT2)[1], do_sample=False)
    options = {"min_new_tokens": 20, "max_new_tokens": 20, "do_sample": False}
    yield (
        "pipeline() / beam search",
        None,
        *([functools.partial(pipe, p, **options, **o) for p in few[:4]] for o in (steer, BEAMS)),
    )
    yield "Encoder-decoder / beam search", None, *against_beams(FLAN, few[:4], steer)
    yield "Encoder-decoder, 400-token input / beam search", None, *against_beams(FLAN, [long[0][-2000:]], steer)
    yield (
        "Sampling, one beam / default sampling",
        None,
        calls(DISTILGPT2, few[:4], do_sample=True, roll_out_scorer=sentiment),
        calls(DISTILGPT2, few[:4], do_sample=True),
    )
    yield (
        "Sentiment with no_repeat_ngram_size / beam search",
        None,
        *against_beams(DISTILGPT2, few[:4], steer, no_repeat_ngram_size=3),
    )
    reward = adaroll.RewardRolloutScorer("cross-encoder/ms-marco-MiniLM-L6-v2")
    scorers = {
        "TextScorer": no_e,
        "KeywordRolloutScorer": adaroll.KeywordRolloutScorer(["river", "bread"]),
        "RewardRolloutScorer": reward,
    }
    for name, scorer in scorers.items():
        for size, texts in ("short prompt", few[:1]), ("200-token prompt", [long[0][-1000:]]):
            yield (
                f"{name}, {size} / beam search",
                None,
                *against_beams(DISTILGPT2, texts, {**SEARCH, "roll_out_scorer": scorer}),
            )
    yield (
        "Contrastive search, top_k=5 / beam search",
        None,
        *against_beams(DISTILGPT2, few[:4], DECODING["contrastive"]),
    )
    yield from kept_workloads(prompts, sentiment)


def kept_workloads(prompts, sentiment):
    civil = adaroll.ClassifierRolloutScorer(TOXICITY, label="toxic", avoid=True, confidence=0.99)
    sampling = {"do_sample": True, "inside": same_sampling_kernel}
    for name, length in itertools.product((GPT2, SMOL), (5, None)):
        guard = {"roll_out_scorer": civil, "keep_rollouts": True, "rollout_length": length}
        yield (
            f"Kept: a guard, {name.split('/')[1]}, {f'L={length}' if length else 'default sizes'} / sampling",
            1.5,
            calls(name, prompts[:4], 48, **guard),
            calls(name, prompts[:4], 48, **sampling),
        )

    # Phrases of the model's own commonest words, so that many begin as its text does, though few are ever met.
    words = re.findall(r"\b[a-z]{3,}\b", load(SMOL)[1].decode(range(3000)))
    phrases = [" ".join(random.Random(seed).choices(words, k=2 + seed % 2)) for seed in range(8000)]
    bans = (
        {"roll_out_scorer": adaroll.BanRolloutScorer(phrases[:count]), "keep_rollouts": True} for count in (8000, 8)
    )
    yield "Kept: a ban on 8,000 phrases, 512 new tokens / 8", 1.2, *(calls(SMOL, prompts[:1], 512, **b) for b in bans)

    long = common.lengthened(load(GPT2)[1], prompts, 500)[:1]
    best_of_16 = {"roll_out_scorer": sentiment, "keep_rollouts": True, "branching_factor": 16, "rollout_length": 20}
    pair = calls(DISTILGPT2, long, **best_of_16), calls(DISTILGPT2, long, num_return_sequences=16, **sampling)
    yield "Kept: best-of-16, 500-token prompt / 16 samples, unscored", 0.5, *pair
    yield "Peak memory, kept: the same", 1, *pair


def measure(pair, memory, median):
    """The seconds of both lists of calls, which take turns, or the MiB of the generator and the calls' peak."""
    samples = [[] for _ in pair]
    for turn in itertools.zip_longest(*pair):
        for side, call in zip(samples, turn):
            if call and memory:
                common.reset_peak_memory()
                others = common.peak_memory() - load(DISTILGPT2)[0].get_memory_footprint() / 2**20
                call()
                side.append(common.peak_memory() - others)
            elif call:
                start = common.clock()
                result = call()  # one that measures itself returns that figure
                side.append(result if isinstance(result, float) else common.clock() - start)
    if median:
        turns = sorted(zip(*samples), key=lambda turn: turn[0] / turn[1])
        return turns[len(turns) // 2]
    return [max(side) if memory else sum(side) for side in samples]


def run(workloads, repeats, results):
    for name, limit, *pair in tqdm(workloads, unit=" rows"):
        torch.manual_seed(0)
        memory = name.startswith("Peak memory")
        brief = name.startswith(("Warper", "generate", "Patch"))  # cheap to repeat, and close to their limits
        ours, baseline = zip(*[measure(pair, memory, MEDIAN in name) for _ in range(repeats * (3 if brief else 1))])
        unit = "MiB" if memory else "tokens" if name.startswith("Tokens") else "s"
        results.add({"name": name, "limit": limit, "unit": unit, "ours": ours, "baseline": baseline})
    publish(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, default=common.HERE / "prompts.txt")
    parser.add_argument("--repeats", type=common.positive, default=5)
    parser.add_argument("--only", default="", help="run the rows whose name matches this regular expression")
    parser.add_argument("--output", type=Path, default=Path("results/targets.json"))
    args = parser.parse_args()
    adaroll.patch()
    prompts, is_wanted = common.read_prompts(args.prompts), re.compile(args.only).search
    chosen = itertools.chain(
        engine_workloads(prompts, is_wanted),
        feature_workloads(prompts, is_wanted),
        (each for each in workloads(prompts) if is_wanted(each[0])),
    )
    run(chosen, args.repeats, common.Results(args.output, "targets", args))


if __name__ == "__main__":
    main()
