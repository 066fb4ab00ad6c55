"""IFEval (Zhou et al., 2023): the official checkers, a rule against gaming them, and credit for unfinished text."""

import bisect
import functools
import math
import random
import re
from statistics import fmean

import regex

from adaroll import RolloutScorer

from . import metrics

NEED_NLTK_DATA = {"length_constraints:number_sentences", "change_case:capital_word_frequency"}
LEAST_WORDS = 15  # different ones
# A text is garbled above any of these shares: of 4-grams that repeat, of words that repeat, and of non-letters.
LIMITS = 0.3, 2 / 3, 0.5
# A text should follow its instructions within so many tokens. Counted in characters, short tokens would buy time.
PACE = 48
BROKEN = -math.inf  # a veto, for an instruction that no further text can follow

# The arguments that hold an instruction's number. That is a least, unless it is exact or a relation says otherwise.
_NUMBERS = "num_words num_sentences num_highlights num_placeholders num_sections frequency let_frequency".split()
_NUMBERS += ["capital_frequency", *(_EXACT := ["num_bullets", "num_paragraphs"])]
# What a text has to write next to get further.
_MARKS = {
    "title": "<<",
    "number_highlighted_sections": " *",
    "number_placeholders": "[",
    "number_paragraphs": "***",
    "two_responses": "******",
    "constrained_response": "My answer is ",
}
_OPENINGS = {"quotation": ('"',), "json_format": ("{", "[", "`")}


@functools.cache
def checkers():
    try:
        import langdetect
        from lm_eval.tasks.ifeval import utils
    except ImportError as error:
        raise SystemExit(f"IFEval needs its checkers: pip install -e '.[ifeval]'. {error}") from None
    langdetect.DetectorFactory.seed = 0
    return utils


def has_nltk_data():
    try:
        checkers().instructions_registry.instructions.instructions_util.count_sentences("One. Two.")
    except LookupError:
        return False
    return True


class Prompt:
    """One row of IFEval."""

    def __init__(self, record):
        self.text = record["prompt"]
        names, arguments = record.get("instruction_id_list"), record.get("kwargs")
        known = checkers().instructions_registry.INSTRUCTION_DICT
        if not (names and arguments and len(names) == len(arguments) and set(names) <= known.keys()):
            raise SystemExit(f"Expected IFEval's instruction_id_list and kwargs with the prompt {self.text[:60]!r}.")
        self.instructions = [
            (name, {key: value for key, value in each.items() if value is not None})
            for name, each in zip(names, arguments)
        ]
        self.names = set(names)
        self.arguments = {key: value for _, each in self.instructions for key, value in each.items()}

    def follows(self, name, arguments, text):
        """The official strict verdict on one instruction."""
        random.seed(0)  # a checker replaces an argument that it dislikes with a random one
        example = checkers().InputExample(0, [name], self.text, [arguments])
        return checkers().test_instruction_following_strict(example, text).follow_all_instructions

    def share_followed(self, text):
        return fmean(self.follows(*each, text) for each in self.instructions)

    def passes(self, text):
        return self.share_followed(text) == 1 and not is_garbled(text) and not self.is_too_short(text)

    def is_too_short(self, text):
        """A repeated request is no part of the answer. Some instructions ask for few words."""
        words = len(set(words_of(text)[len(words_of(self.arguments.get("prompt_to_repeat", ""))) :]))
        limits = [each.get("num_words") for _, each in self.instructions if each.get("relation") == "less than"]
        least = min([LEAST_WORDS, *(limit // 2 for limit in limits if limit)])
        return words < least and "detectable_format:constrained_response" not in self.names

    def credit(self, text, tokens, finished=False, truncated=False):
        """1 for a finished text that passes, or an unfinished one that is sound and on schedule.

        Getting ahead earns nothing, or the search would open with a row of marks. A text that stops without passing is
        vetoed, so that its row goes on with another.
        """
        if finished and self.passes(text):
            return 1.0
        if finished:
            return self.share_followed(text) / 2 - 1 if truncated else BROKEN
        due = min(tokens / PACE, 1)
        behind = fmean(max(due - self._progress(*each, text), 0) for each in self.instructions)
        # From two thirds of a limit on, so that the text does not hover just inside it.
        garble = sum(max(3 * share / limit - 2, 0) for share, limit in zip(shares(text), LIMITS))
        return 1 - behind - due * garble

    def _progress(self, name, arguments, text):
        """From 0 to 1, or `BROKEN`."""
        kind, start = name.partition(":")[2], text.lstrip().lower()
        if kind in ("english_lowercase", "english_capital"):  # a few words are too few to tell the language by
            return 1.0 if text == (text.lower() if "lower" in kind else text.upper()) else BROKEN
        if self.follows(name, arguments, text):
            return 1.0
        if kind in ("no_comma", "forbidden_words") or "less than" in arguments.values():
            return BROKEN
        if kind in _OPENINGS:
            return 0.5 if start.startswith(_OPENINGS[kind]) else BROKEN
        if kind == "repeat_prompt":
            request = arguments["prompt_to_repeat"].strip().lower()
            return len(start) / len(request) if request.startswith(start) else BROKEN
        if kind == "existence":
            return fmean(self.follows(name, {"keywords": [word]}, text) for word in arguments["keywords"])
        if kind == "title" and "<<" in text.rpartition("\n")[2]:
            return 0.5

        mark = _MARKS.get(kind) or arguments.get("end_phrase") or arguments.get("postscript_marker") or ""
        # Stars inside a line are bold text, and no divider.
        is_stray = mark.startswith("***") and text.rpartition("\n")[2].strip("* ")
        begun = 0.0 if is_stray else _share_begun(start, mark.lower()) / 2
        if not (key := next((key for key in _NUMBERS if key in arguments), None)):
            return begun
        wanted = arguments[key]

        def has(count):
            return self.follows(name, arguments | {key: count}, text)

        if key in _EXACT:
            count = next(filter(has, range(1, wanted + 4)), 0)
        else:
            count = bisect.bisect(range(1, wanted), False, key=lambda count: not has(count))
        return BROKEN if count > wanted else (count + begun) / wanted

    def banned(self):
        """What a token mask can keep out of the text."""
        phrases = [*self.arguments.get("forbidden_words", ())]
        patterns = {"punctuation:no_comma": ",", "change_case:english_lowercase": "[A-Z]"}
        patterns["change_case:english_capital"] = "[a-z]"
        return phrases + [re.compile(pattern) for name, pattern in patterns.items() if name in self.names]


class Credit(RolloutScorer):
    weight, max_score = 20, 1

    def __init__(self, prompt):
        self.prompt = prompt

    def score(self, rollouts):
        fields = (each.tolist() for each in (rollouts.lengths, rollouts.finished, rollouts.truncated))
        return list(map(self.prompt.credit, rollouts.texts()[1], *fields))


def words_of(text):
    return regex.findall(r"[\p{L}\p{M}]+", text.lower())


def shares(text):
    """What `LIMITS` limits."""
    words, characters = words_of(text), "".join(text.split())
    return (
        metrics.repetition(metrics.ngram_counts([text.lower().split()])) / 100,
        1 - len(set(words)) / len(words) if words else 0,
        1 - len("".join(words)) / len(characters) if characters else 0,
    )


def is_garbled(text):
    return any(share > limit for share, limit in zip(shares(text), LIMITS))


def _share_begun(text, mark):
    """How much of the mark the text ends with. One letter is chance."""
    ends = (size for size in range(len(mark), 0, -1) if text.endswith(mark[:size]))
    size = next(ends, 0)
    return size / len(mark) if size > 1 or size and not (mark[0].isalpha() or mark[0].isspace()) else 0.0
