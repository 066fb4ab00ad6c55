"""Generated tokens per second, against upstream. Run it with `accelerate launch -m benchmarks.throughput`."""

import argparse
import contextlib
import itertools
from pathlib import Path

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from tqdm import tqdm
from transformers import GenerationConfig, GenerationMixin

import adaroll

from . import common
from .baselines import Counted, best_of_n, winners
from .report import publish
from .warper import time_warpers

UPSTREAM = {
    "greedy": {"do_sample": False},
    "sampling": {"do_sample": True},
    "top-p": {"do_sample": True, "top_p": 0.95, "top_k": 0},
    "min-p": {"do_sample": True, "min_p": 0.05, "top_k": 0},
    "beam search": {"do_sample": False, "num_beams": 5},
}
# Each arm's options, and the upstream arm that it is compared with.
ARMS = {name: (options, name) for name, options in UPSTREAM.items()}
ARMS |= {f"{name}, patched": (options, name) for name, options in UPSTREAM.items()}
ARMS |= {
    "ada": ({"ada": 5e-4}, "sampling"),
    "contrastive": ({"do_sample": False, "penalty_alpha": 0.6, "top_k": 5}, "beam search"),
    "rollouts": (common.SEARCH, "beam search"),
    "rollouts, no skipping": (common.SEARCH, "beam search"),
    "best-of-N": ({}, "beam search"),
}


def assert_unpatched():
    methods = (*vars(GenerationMixin).values(), *vars(GenerationConfig).values())
    files = {method.__code__.co_filename for method in methods if hasattr(method, "__code__")}
    assert not hasattr(GenerationConfig, "ada") and not any(file.startswith(adaroll.__path__[0]) for file in files)


def run_arm(name, model, tokenizer, batches, scorer, args):
    """This process's share of one arm: its tokens, seconds, peak memory and scored rollouts."""
    options = {**ARMS[name][0], "min_new_tokens": args.new_tokens, "max_new_tokens": args.new_tokens}
    counted = Counted(scorer, bounded=name != "rollouts, no skipping") if scorer else None
    if name.startswith("rollouts"):
        options.update(roll_out_scorer=counted, tokenizer=tokenizer)
    assert_unpatched()
    with contextlib.nullcontext() if name in UPSTREAM else adaroll.patched():
        common.reset_peak_memory()
        PartialState().wait_for_everyone()
        start = common.clock()
        if name == "best-of-N":
            outputs = [
                winners(*best_of_n(model, tokenizer, inputs, scorer, args.best_of, **options)) for inputs in batches
            ]
        else:
            outputs = [model.generate(**inputs, **options) for inputs in batches]
        seconds = common.clock() - start
    tokens = sum(int(common.generated(model, *pair)[1].sum()) for pair in zip(batches, outputs))
    return tokens, seconds, common.peak_memory(), counted.rows if counted else 0


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add, numbers = parser.add_argument, {"type": common.positive, "nargs": "+"}
    add("--model", default=common.DISTILGPT2, help="a name or a folder")
    add("--dtype", default="float32", choices=common.DTYPES, help="the generator's")
    add("--device-map", help='such as "auto", for a model too large for one GPU; needs a single process')
    add("--random-weights", action="store_true", help="build the model from its config alone")
    add("--tokenizer", help="if not the model's own")
    add("--scorer", default=common.SENTIMENT, help="a text classifier")
    add("--label", help="the scorer's label; a classifier with two defaults to the second")
    add("--prompts", type=Path, default=common.HERE / "prompts.txt", help='text lines, or JSON Lines with "prompt"')
    add("--num-prompts", type=common.positive, help="over all processes; by default one batch for each")
    add("--batch-sizes", default=[1, 8], help="for each process", **numbers)
    add("--prompt-lengths", default=[16, 256], help="in tokens", **numbers)
    add("--new-tokens", type=common.positive, default=20, help="for each prompt")
    add("--best-of", type=common.positive, default=16, help="N of best-of-N")
    add("--arms", nargs="+", default=list(ARMS), choices=list(ARMS), metavar="ARM", help="what to time")
    add("--repeats", type=common.positive, default=3, help="timed rounds")
    add("--warper-rows", default=[1, 16, 256], help="for the warper alone", **numbers)
    add("--warper-vocabularies", default=[32_000, 128_000, 256_000], help="likewise", **numbers)
    add("--output", type=Path, default=Path("results/throughput.json"), help="the table and chart go beside it")
    args = parser.parse_args()
    if args.device_map and (args.random_weights or PartialState().num_processes > 1):
        parser.error("--device-map needs a single process and real weights")
    return args


def main():
    state = PartialState(cpu=common.DEVICE == "cpu")
    args = parse_arguments()
    args.processes = state.num_processes
    texts = common.read_prompts(args.prompts)
    model, tokenizer = common.load(
        args.model, args.dtype, state.device, args.device_map, args.random_weights, args.tokenizer
    )
    scorer = None
    if any(name.startswith(("rollouts", "best-of")) for name in args.arms):
        label = int(args.label) if args.label and args.label.isdigit() else args.label
        scorer = adaroll.ClassifierRolloutScorer(args.scorer, label=label)
    results = common.Results(args.output, "throughput", args) if state.is_main_process else None

    arms = [name for name in ARMS if name in args.arms or name in (ARMS[arm][1] for arm in args.arms)]
    shapes = list(itertools.product(args.prompt_lengths, args.batch_sizes))
    progress = tqdm(total=len(shapes) * len(arms) * args.repeats, disable=not state.is_main_process)
    for length, size in shapes:
        count = args.num_prompts or size * state.num_processes
        prompts = list(itertools.islice(itertools.cycle(common.lengthened(tokenizer, texts, length)), count))
        mine = prompts[state.process_index :: state.num_processes]
        batches = [common.encode(model, tokenizer, mine[i : i + size]) for i in range(0, len(mine), size)]
        shape = {"batch_size": size, "prompt_length": length, "prompts": count, "random_weights": args.random_weights}
        rows = {name: {"arm": name, "baseline": ARMS[name][1], **shape, "tokens": [], "seconds": []} for name in arms}
        for name in arms:
            run_arm(name, model, tokenizer, batches[:1], scorer, argparse.Namespace(**{**vars(args), "new_tokens": 2}))
        for _, name in itertools.product(range(args.repeats), arms):  # rounds interleave the arms, so drift hits all
            progress.set_description(f"{name}, batch {size}, {length} tokens")
            torch.manual_seed(state.process_index)
            tokens, seconds, memory, scored = zip(
                *gather_object([run_arm(name, model, tokenizer, batches, scorer, args)])
            )
            row = rows[name]
            row["tokens"].append(sum(tokens))
            row["seconds"].append(max(seconds))
            row["peak_mib"] = memory[0] and max(memory)
            if name.startswith("rollouts"):
                branches = common.SEARCH["branching_factor"] * (1 + common.SEARCH["num_beams"] * (args.new_tokens - 1))
                row["scored_share"] = sum(scored) / (count * branches)
            if results:
                results.add(row)
            progress.update()
    progress.close()
    state.destroy_process_group()

    if results:
        for row in time_warpers(model, tokenizer, texts, args.warper_rows, args.warper_vocabularies, args.repeats):
            results.add(row)
        publish(results)


if __name__ == "__main__":
    main()
