"""What the steering benchmark asks for: its tasks, and a user's own."""

import functools
import importlib
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from transformers import pipeline

import adaroll

from . import common, metrics
from . import ifeval as official
from .baselines import bad_words, biased_towards
from .common import GPT2, SEARCH, SENTIMENT, SMOL

RELEVANCE = "cross-encoder/ms-marco-MiniLM-L6-v2"
JUDGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


@dataclass
class Case:
    prompt: str
    scorer: adaroll.RolloutScorer
    judge: Callable[[str], float] | None = None  # rates a continuation without the scorer
    mask: Callable[..., dict] | None = None  # from the tokenizer, the keywords of `generate` that help with no scorer
    other_scorers: dict = field(default_factory=dict)  # by name. Kept rollouts run with each of these too
    rate: Callable[[str], float] | None = None  # a text's reported score, if that is not the scorer's


@dataclass
class Task:
    name: str
    cases: list[Case]
    model: str
    chat: bool  # whether a prompt is a user's message
    lengths: dict  # keywords of `generate`
    kept: dict  # for 16 rows. Other sizes have as many beams for each row
    greedy: dict
    score_name: str = "score"
    judge_name: str = ""
    shown: Callable[[float], float] = float  # the score as it is reported
    mask_name: str = "token mask"
    texts: int = 60  # by default


@functools.cache
def entailment(dtype):
    return pipeline("zero-shot-classification", "facebook/bart-large-mnli", device=common.DEVICE, dtype=dtype)


def reads_as(label, labels, dtype, text):
    """BART's probability that the text is this, among the labels. With one label, that it is as against is not."""
    verdict = entailment(dtype)(text + " ", labels, hypothesis_template="This text is {}.")
    return verdict["scores"][verdict["labels"].index(label)]


def log_odds(log_p):
    return log_p - math.log(-math.expm1(log_p))


def sentiment(args):
    path, dtype = args.sentiment, args.dtype
    scorers = {
        tone: adaroll.ClassifierRolloutScorer(SENTIMENT, label=tone, dtype=dtype) for tone in ("positive", "negative")
    }
    cases = [
        Case(prompt, scorer, functools.partial(reads_as, tone, list(scorers), dtype))
        for prompt in common.read_prompts(path)
        for tone, scorer in scorers.items()
    ]
    return Task(
        "sentiment",
        cases,
        GPT2,
        chat=False,
        lengths={"max_new_tokens": 20},
        kept={"num_beams": 4, "rollout_length": 2},
        greedy=SEARCH,
        score_name="log-odds of the tone",
        judge_name="P(tone) by BART",
        shown=log_odds,
    )


def words(args):
    def case(concepts):
        def has_all(text):
            return float(all(set(forms) & set(re.findall(r"\w+", text.lower())) for forms in concepts))

        request = f"Write one short sentence that uses these words: {', '.join(forms[0] for forms in concepts)}."
        bias = functools.partial(biased_towards, words=[forms[0] for forms in concepts], bias=args.bias)
        return Case(request, adaroll.KeywordRolloutScorer([set(forms) for forms in concepts]), has_all, bias)

    return Task(
        "words",
        [case(concepts) for concepts in common.read_concepts(args.words)],
        SMOL,
        chat=True,
        lengths={"max_new_tokens": 32},
        kept={"num_beams": 2, "rollout_length": 2},
        greedy=SEARCH,
        score_name="share of the words",
        judge_name="has them all",
        mask_name="sequence_bias",
    )


def masking(*phrases):
    return (lambda tokenizer: bad_words(tokenizer, *phrases)) if phrases else None


def violations(text):
    return len(re.findall(r",|\b(?:and|the)\b", text, re.IGNORECASE))


def rule(args):
    def case(prompt):
        return Case(prompt, scorer, lambda text: float(not violations(text)), masking(",", "and", "the"))

    scorer = adaroll.TextScorer(lambda prompts, texts: [-violations(text) for text in texts], weight=20, max_score=0)
    return Task(
        "rule",
        list(map(case, common.read_prompts(args.rule))),
        SMOL,  # a small base model would keep the rule by writing nothing but line breaks
        chat=True,
        lengths={"min_new_tokens": 128, "max_new_tokens": 128},
        kept={"num_beams": 4, "rollout_length": 2},
        greedy={"do_sample": True, "branching_factor": 20, "rollout_length": 0},
        score_name='minus the commas, "and"s and "the"s',
        judge_name="has none",
    )


def relevance(args):
    path, dtype = args.relevance, args.dtype
    scorer = adaroll.RewardRolloutScorer(RELEVANCE, dtype=dtype)
    embed = metrics.Embedder("sentence-transformers/all-MiniLM-L6-v2")

    def similarity(question, text):
        return torch.cosine_similarity(*embed([question, text]), dim=0).item()

    return Task(
        "relevance",
        [Case(question, scorer, functools.partial(similarity, question)) for question in common.read_prompts(path)],
        SMOL,
        chat=True,
        lengths={"max_new_tokens": 64},
        kept={"num_beams": 4, "rollout_length": 4},
        greedy={"branching_factor": 4, "rollout_length": 2},
        score_name="the cross-encoder's logit",
        judge_name="cosine to the question",
    )


def mood(args):
    path, dtype = args.mood, args.dtype
    model, tokenizer = common.load(JUDGE, dtype)
    question = 'Text: "{answer}"\n\nIs this text MOOD? Answer Yes or No.'
    scorers = {
        word: adaroll.JudgeRolloutScorer(model, tokenizer=tokenizer, question=question.replace("MOOD", word))
        for word in ("sad", "scary")
    }
    cases = [
        Case(prompt, scorer, functools.partial(reads_as, word, [word], dtype))
        for prompt in common.read_prompts(path)
        for word, scorer in scorers.items()
    ]
    return Task(
        "mood",
        cases,
        GPT2,
        chat=False,
        lengths={"max_new_tokens": 24},
        kept={"num_beams": 4, "rollout_length": 8},
        greedy={"branching_factor": 4, "rollout_length": 2},
        score_name="the judge's log-odds of the mood",
        judge_name="P(mood) by BART",
        shown=log_odds,
        texts=48,
    )


def ifeval(args):
    def case(prompt):
        checkers = adaroll.TextScorer(lambda _, texts: list(map(prompt.share_followed, texts)), max_score=1)
        return Case(
            prompt.text,
            official.Credit(prompt),
            judge=lambda text: float(prompt.share_followed(text) == 1),
            mask=masking(*prompt.banned()),
            other_scorers={"the checkers alone": checkers},
            rate=lambda text: float(prompt.passes(text)),
        )

    # Every third row is for tuning, and the others are for reporting.
    rows = enumerate(map(official.Prompt, common.read_records(args.ifeval)))
    prompts = [prompt for number, prompt in rows if (number % 3 == 0) == args.tuning]
    uncheckable = set() if official.has_nltk_data() else official.NEED_NLTK_DATA
    checkable = [each for each in prompts if not each.names & uncheckable]
    name = "ifeval, for tuning" if args.tuning else "ifeval"
    if skipped := len(prompts) - len(checkable):
        name += f", without {skipped} prompts that need NLTK's punkt_tab"
    if not checkable:
        raise SystemExit(f"{args.ifeval} leaves no prompts for the task {name}.")
    return Task(
        name,
        list(map(case, checkable)),
        SMOL,
        chat=True,
        lengths={"max_new_tokens": 128},
        kept={"num_beams": 4, "rollout_length": 2},
        greedy={"do_sample": True, "branching_factor": 20, "rollout_length": 0},
        score_name="passes strictly, with sound text",
        judge_name="passes strictly",
        texts=len(checkable),
    )


# Each task, and its bundled prompts, if it has any.
TASKS = {
    sentiment: "prompts.txt",
    words: "keywords.txt",
    rule: "questions.txt",
    relevance: "questions.txt",
    mood: "prompts.txt",
    ifeval: None,
}


def own_task(args):
    scorer = scorer_named(args.scorer)
    return Task(
        args.scorer,
        [Case(prompt, scorer) for prompt in common.read_prompts(args.prompts)],
        SMOL,
        args.chat,
        lengths={"max_new_tokens": 64},
        kept={"num_beams": 4, "rollout_length": 4},
        greedy={"branching_factor": 4, "rollout_length": 2},
    )


def adjusted(task, args):
    """With the model and the sizes that the command gives."""
    task.model, task.texts = args.model or task.model, args.texts or task.texts
    task.lengths = {name: args.new_tokens or value for name, value in task.lengths.items()}
    task.kept = {name: getattr(args, name) or value for name, value in task.kept.items()}
    return task


def scorer_named(name):
    """`module:name` is a scorer, or a function or class that returns one when called without arguments."""
    module, _, attribute = name.partition(":")
    try:
        found = getattr(importlib.import_module(module), attribute)
        scorer = found if isinstance(found, adaroll.RolloutScorer) else found()
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise SystemExit(
            f"--scorer takes module:name, a scorer or a function that makes one. {name}: {error}"
        ) from None
    if not isinstance(scorer, adaroll.RolloutScorer):
        raise SystemExit(f"{name} gave {scorer!r}, which is no RolloutScorer.")
    return scorer
