"""The credit for one answer, and accuracy over many questions."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from statistics import fmean
from typing import Any

from pipeline.records import Question
from pipeline.text.sentences import tokenize

QUESTION_WORDS = ("who", "where", "when", "what", "why", "how")
OTHER_TYPE = "other"

# The answer normalization of VQA's official evaluation.
NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
NUMERALS = {word: str(value) for value, word in enumerate(NUMBER_WORDS)} | {"none": "0"}
ARTICLES = ("a", "an", "the")
DELETED_PUNCTUATION = re.compile(r"(?<=\d),(?=\d)|\.(?!\d)|'")
SEPARATOR_PUNCTUATION = re.compile(r"[;/\[\]\"{}()=+\\_\-><@`,?!]")
VOTES_FOR_FULL_CREDIT = 3


@dataclass(frozen=True)
class Outcome:
    """The prediction for one question under one seed, and its score."""

    key: str  # of the movie
    question: Question
    answer: Any  # a choice index, or the words of an open answer
    probabilities: list[float]  # one per choice, or a single value for an open answer
    credit: float  # in [0, 1]
    controls: dict[str, float]  # the credit of each control
    seed: int


def compute_credit(question: Question, answer: Any) -> float:
    """Return the VQA accuracy of `answer` if `question` has annotator votes, and otherwise 1 for an exact match."""
    if question.votes:
        return compute_vqa_accuracy(" ".join(answer), question.votes)
    label = question.words or question.answer
    return float(answer == label)


def compute_vqa_accuracy(answer: str, votes: Sequence[str]) -> float:
    """Return min(matching votes / 3, 1), averaged over the leave-one-out subsets of `votes`."""
    normalized_answer = _normalize_answer(answer)
    matches = [_normalize_answer(vote) == normalized_answer for vote in votes]
    match_count = sum(matches)
    return fmean(min((match_count - omitted) / VOTES_FOR_FULL_CREDIT, 1) for omitted in matches)


def average_over_seeds(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Return the first seed's outcome for each question, with every credit replaced by its mean over the seeds."""
    outcomes_by_question: defaultdict[str, list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        outcomes_by_question[outcome.question.id].append(outcome)
    return list(map(_average_credits, outcomes_by_question.values()))


def compute_mean_percent(credits: Iterable[float]) -> float:
    """Return the mean of `credits` in percent, rounded to two decimals."""
    return round(100 * fmean(credits), 2)


def get_question_word(question: Question) -> str:
    """Return the first of the question's tokens that is in QUESTION_WORDS, or OTHER_TYPE."""
    return next((word for word in tokenize(question.text) if word in QUESTION_WORDS), OTHER_TYPE)


def compute_accuracy_by_type(
    outcomes: Iterable[Outcome], get_type: Callable[[Question], str]
) -> list[tuple[str, int, float]]:
    """Return (question type, question count, accuracy) for each value of `get_type`, sorted by type."""
    credits_by_type: defaultdict[str, list[float]] = defaultdict(list)
    for outcome in outcomes:
        credits_by_type[get_type(outcome.question)].append(outcome.credit)
    return [(name, len(credits), compute_mean_percent(credits)) for name, credits in sorted(credits_by_type.items())]


def _average_credits(outcomes: Sequence[Outcome]) -> Outcome:
    first = outcomes[0]
    if len(outcomes) == 1:
        return first
    controls = {name: fmean(outcome.controls[name] for outcome in outcomes) for name in first.controls}
    return replace(first, credit=fmean(outcome.credit for outcome in outcomes), controls=controls)


@lru_cache(maxsize=100_000)
def _normalize_answer(answer: str) -> str:
    text = DELETED_PUNCTUATION.sub("", answer.lower())
    words = SEPARATOR_PUNCTUATION.sub(" ", text).split()
    return " ".join(NUMERALS.get(word, word) for word in words if word not in ARTICLES)
