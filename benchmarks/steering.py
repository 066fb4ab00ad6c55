"""Score against time: both strategies and their rivals, on our tasks or with your own scorer."""

import argparse
import functools
import itertools
import math
import re
from pathlib import Path
from unittest import mock

import torch
from tqdm import tqdm

import adaroll
from adaroll.search.output import Recorder

from . import common, metrics
from .baselines import SAMPLE, best_of_n, drawing_again, winners
from .report import publish
from .tasks import TASKS, adjusted, own_task

load = functools.cache(common.load)
DRAWS = (1, 4, 16, 43)  # samples in each round of drawing again, which add up to 64
LARGE, LARGE_EVERY, TIMED_EVERY = 64, 3, 6  # see `best_of_arms`
UNMEASURED = dict.fromkeys(["seconds", "passes", "tokens"])


class Writer:
    """Writes one case's text by each method. A method returns a sequence and its score."""

    def __init__(self, task, case, args):
        self.task, self.scorer = task, case.scorer
        self.model, self.tokenizer = load(task.model, args.dtype)
        self.inputs = common.encode(self.model, self.tokenizer, [case.prompt], task.chat)
        self.sampler = SAMPLE | {"ada": args.ada}

    def measured(self, method, *args):
        """What the method returns, and its cost: the time, the generator's passes, and the tokens in those."""
        sizes = []

        def count(model, args, kwargs):
            sizes.append(kwargs.get("decoder_input_ids", kwargs.get("input_ids")).numel())

        with self.model.register_forward_pre_hook(count, with_kwargs=True):
            start = common.clock()
            result = method(*args)
            return result, {"seconds": common.clock() - start, "passes": len(sizes), "tokens": sum(sizes)}

    def samples(self, n):
        """`n` sequences, and their scores."""
        options = self.sampler | self.task.lengths
        return best_of_n(self.model, self.tokenizer, self.inputs, self.scorer, n, **options)

    def again(self, **mask):
        options = self.sampler | self.task.lengths | mask
        return drawing_again(self.model, self.tokenizer, self.inputs, self.scorer, DRAWS, **options)

    def search(self, **options):
        options = {"roll_out_scorer": self.scorer, "tokenizer": self.tokenizer, **self.task.lengths, **options}
        # A dictionary as the output would cost a pass for its cache, so the score is taken on its way out.
        with mock.patch.object(Recorder, "beam_output", autospec=True, side_effect=Recorder.beam_output) as output:
            sequence = self.model.generate(**self.inputs, **options)
        return sequence, output.call_args.args[1].scores[0]

    def kept(self, rows=None, **options):
        """Without `rows`, at the default sizes."""
        if rows:
            num_beams = max(self.task.kept["num_beams"] * rows // 16, 1)
            options |= self.task.kept | {"num_beams": num_beams, "branching_factor": rows // num_beams}
        return self.search(keep_rollouts=True, **self.sampler, **options)

    def greedy(self):
        return self.search(**self.task.greedy | (self.sampler if self.task.greedy.get("do_sample") else {}))

    def text(self, sequence):
        tokens, _ = common.generated(self.model, self.inputs, sequence)
        return self.tokenizer.decode(tokens[0], skip_special_tokens=True)


def best_of_arms(writer, number, sizes):
    """Yields each N's name, result and cost. Smaller Ns take the first samples of one large draw.

    An N above 64 is drawn for every third text. The smaller Ns are timed by a draw of their own on every sixth.
    """
    sizes = [n for n in sizes if n <= LARGE or number % LARGE_EVERY == 0]
    if not sizes:
        return
    (sequences, scores), cost = writer.measured(writer.samples, sizes[-1])
    is_timed = number % TIMED_EVERY == 1 or writer.task.texts == 1
    for n in sizes[:-1]:
        own_cost = writer.measured(writer.samples, n)[1] if is_timed else UNMEASURED
        yield f"best-of-{n}", (winners(sequences, scores[:, :n]), scores[0, :n].max()), own_cost
    yield f"best-of-{sizes[-1]}", (winners(sequences, scores), scores.max()), cost


def methods(writer, case, args):
    """All but best-of-N, by name."""
    found = {}
    # Samples reach a `max_score` only where it is a goal, as on the tasks that have a mask. Else it is a mere bound.
    if any(each.mask for each in writer.task.cases) or args.scorer and case.scorer.max_score < math.inf:
        found["drawing again"] = writer.again
    if case.mask:
        found[f"{writer.task.mask_name}, drawing again"] = functools.partial(
            writer.again, **case.mask(writer.tokenizer)
        )
    for rows in args.rows:
        found[f"kept, {rows} rows"] = functools.partial(writer.kept, rows)
        for name, scorer in case.other_scorers.items():
            found[f"kept, {rows} rows, {name}"] = functools.partial(writer.kept, rows, roll_out_scorer=scorer)
    found["kept, default sizes"] = writer.kept
    return found if args.no_greedy else found | {"greedy rollouts": writer.greedy}


def arms(writer, case, number, args):
    """Yields the name, result and cost of each that the command asks for. No seed depends on what ran before."""
    torch.manual_seed(number)
    yield from best_of_arms(writer, number, sorted({n for n in args.best_of if re.search(args.arms, f"best-of-{n}")}))
    for name, method in methods(writer, case, args).items():
        if re.search(args.arms, name):
            torch.manual_seed(number)
            yield name, *writer.measured(method)


def run_task(task, args, results):
    """The methods take turns on each text, so that drift in the machine's speed hits them all."""
    rows = {row["arm"]: row for row in results.data["rows"] if row["task"] == task.name}
    done = max((row["texts"][-1]["case"] + 1 for row in rows.values()), default=0)
    cases = list(enumerate(itertools.islice(itertools.cycle(task.cases), task.texts)))
    Writer(task, task.cases[0], args).kept(min(args.rows), max_new_tokens=4, min_new_tokens=0)  # warm-up
    reader = load(args.reader or (common.GPT2 if "SmolLM" in task.model else common.SMOL), args.dtype)
    for number, case in tqdm(cases[done:], desc=task.name):
        writer, judge = Writer(task, case, args), case.judge and functools.cache(case.judge)
        for arm, (sequence, score), cost in arms(writer, case, number, args):
            text = writer.text(sequence)
            names = {"task": task.name, "arm": arm, "score_name": task.score_name, "judge_name": task.judge_name}
            row = rows.setdefault(arm, {**names, "model": task.model, "texts": []})
            row["texts"].append(
                {
                    "case": number,
                    "text": text,
                    "score": case.rate(text) if case.rate else task.shown(float(score)),
                    **cost,
                    "judge": judge and judge(text),
                    "surprise": metrics.surprise(*reader, "" if task.chat else case.prompt, text),
                }
            )
        results.add(*rows.values())


def parse_arguments(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add, numbers = parser.add_argument, {"type": common.positive, "nargs": "+"}
    add("--texts", type=common.positive, help="for each task, if not its own number; prompts may repeat")
    add("--best-of", default=[4, 16, 64, 256], metavar="N", help="samples", **numbers)
    add("--rows", default=[8, 16, 32], help="of kept rollouts", **numbers)
    add("--arms", default="", help="run the methods whose name matches this regular expression")
    add("--model", help="a name or a folder, if not the task's own")
    add("--new-tokens", type=common.positive, help="likewise")
    add("--num-beams", type=int, choices=[1, 2, 4, 8, 16], help="likewise, of kept rollouts with 16 rows")
    add("--rollout-length", type=common.positive, help="likewise, of kept rollouts")
    add("--no-greedy", action="store_true", help="leave out greedy rollouts")
    add("--ada", type=float, default=1e-3, help="the sampler of every method that samples")
    add("--dtype", default="bfloat16", choices=common.DTYPES, help="of the generator, and of our tasks' scorers")
    add("--reader", help="the model that measures perplexity; by default SmolLM2, or GPT-2 for SmolLM2's texts")
    add("--output", type=Path, default=Path("results/steering.json"), help="the table and chart go beside it")
    add("--resume", action="store_true", help="go on with the run that --output holds")

    add = parser.add_argument_group("our tasks").add_argument
    names = [task.__name__ for task in TASKS]
    add("--tasks", nargs="+", choices=names, help="what to run, if not all")
    for name, default in zip(names, TASKS.values()):
        add(f"--{name}", type=Path, default=default and common.HERE / default, metavar="FILE", help="its prompts")
    add("--tuning", action="store_true", help="run the third of IFEval that is for tuning, in place of the rest")
    add("--bias", type=float, default=2.0, help="the `sequence_bias` for each of the words")

    own = parser.add_argument_group("your own task")
    add = own.add_argument
    add("--scorer", metavar="MODULE:NAME", help="a scorer, or a function that returns one")
    add("--prompts", type=Path, default=common.HERE / "questions.txt", help='text lines, or JSON with "prompt"')
    add("--chat", action="store_true", help="put each prompt into the chat template, as the user's message")

    args = parser.parse_args(arguments)
    for option in own._group_actions:
        if not args.scorer and getattr(args, option.dest) != option.default:
            parser.error(f"{option.option_strings[0]} belongs to your own task, which needs --scorer")
    if args.scorer and args.tasks:
        parser.error("--scorer runs your own task, in place of --tasks")
    args.tasks = args.tasks or ([] if args.scorer else [name for name in names if getattr(args, name)])
    if ("ifeval" in args.tasks) != bool(args.ifeval) or args.tuning and not args.ifeval:
        parser.error("the task ifeval, --ifeval FILE and --tuning go together")
    if any(rows & (rows - 1) for rows in args.rows):
        parser.error("--rows takes powers of two")
    return args


def main(arguments=None):
    args = parse_arguments(arguments)
    results = common.Results(args.output, "comparison", args)
    if args.resume:
        results.resume(may_differ=("resume", "texts"))
    tasks = [own_task(args)] if args.scorer else [task(args) for task in TASKS if task.__name__ in args.tasks]
    adaroll.patch()
    for task in tasks:
        run_task(adjusted(task, args), args, results)
    publish(results)


if __name__ == "__main__":
    main()
