"""Computes the values that report.html shows, and renders it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from model.evaluation.accuracy import Outcome, average_over_seeds, compute_accuracy_by_type, get_question_word
from model.evaluation.intervals import format_interval
from model.evaluation.result import Result
from model.evaluation.verdict import CONTROL_LABELS
from model.reporting.html import create_data_url, render_template
from model.reporting.replies import Line
from model.retrieval.hits import format_timestamp
from pipeline.records import Story
from pipeline.runtime.digests import compute_digest

# It identifies an earlier report, which `--out` may overwrite, so it must not change.
TITLE_MARKER = b"<title>rwmn report</title>"
MARKER_SEARCH_BYTES = 1000

EXAMPLE_COUNT = 3  # of correct answers, and again of incorrect ones
CORRECT_CREDIT_THRESHOLD = 0.5  # VQA gives partial credit
MAX_BARS = 400  # in an attention chart
MIN_BAR_HEIGHT = 0.01
MAX_CURVES = 20
LOSS_AXIS_SCALE = 1.25  # the axis maximum, relative to the highest initial validation loss
MIN_LOSS_AXIS = 0.01

type History = list[dict[str, Any]]  # one model's metrics, by epoch


@dataclass(frozen=True)
class StoryAttention:
    story: Story
    is_timed: bool  # whether positions are seconds, and not line indices
    weights: list[list[float]]  # (passes, lines)
    answer_spans: list[list[float]]  # the start and end of each annotated location of the answer


@dataclass(frozen=True)
class Example:
    """A scored question, and what the model relied on."""

    outcome: Outcome
    movie: str
    reasons: list[str]  # the names of the features that contribute most
    keyframes: list[tuple[float, bytes]]  # timestamp and JPEG
    attention: StoryAttention | None = None
    lines: list[Line] = field(default_factory=list)
    image: bytes | None = None  # a JPEG, for a question on a still image
    grids: list[list[float]] = field(default_factory=list)  # (passes, cells): the attention to `image`


@dataclass(frozen=True)
class RunSection:
    name: str
    result: Result
    outcomes: Sequence[Outcome]
    seed: int
    histories: Sequence[History]
    examples: Sequence[Example]


class Bar(NamedTuple):
    """A rectangle, in fractions of its chart's size."""

    left: float
    width: float
    height: float


def is_report_file(content: bytes) -> bool:
    return TITLE_MARKER in content[:MARKER_SEARCH_BYTES]


def select_examples(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Return a sample of the first seed's correct and incorrect outcomes, preferring annotated questions."""

    def get_sort_key(outcome: Outcome) -> tuple[bool, str]:
        question = outcome.question
        is_annotated = bool(question.plot_alignment or question.video_clips)
        return not is_annotated, compute_digest(question.id)  # a hash order does not favour the model

    candidates = sorted((outcome for outcome in outcomes if outcome.seed == outcomes[0].seed), key=get_sort_key)
    correct = [outcome for outcome in candidates if _is_correct(outcome)]
    incorrect = [outcome for outcome in candidates if not _is_correct(outcome)]
    return correct[:EXAMPLE_COUNT] + incorrect[:EXAMPLE_COUNT]


def render_report(sections: Sequence[RunSection]) -> bytes:
    return render_template("report.html", runs=list(map(_create_run_context, sections)), control_labels=CONTROL_LABELS)


def _is_correct(outcome: Outcome) -> bool:
    return outcome.credit > CORRECT_CREDIT_THRESHOLD


def _create_run_context(section: RunSection) -> dict[str, Any]:
    histories = section.histories[:MAX_CURVES]
    initial_loss = max((history[0]["stop_loss"] for history in histories), default=0.0)
    return {
        "name": section.name,
        "result": section.result,
        "seed": section.seed,
        "interval": format_interval(section.result.interval),
        "question_words": compute_accuracy_by_type(average_over_seeds(section.outcomes), get_question_word),
        "training_losses": _extract_curves(histories, "loss"),
        "validation_losses": _extract_curves(histories, "stop_loss"),
        "validation_accuracies": _extract_curves(histories, "stop_accuracy"),
        "max_loss": max(LOSS_AXIS_SCALE * initial_loss, MIN_LOSS_AXIS),
        "examples": list(map(_create_example_context, section.examples)),
    }


def _extract_curves(histories: Sequence[History], metric: str) -> list[list[float | None]]:
    """Return the values of `metric`, as (models, epochs)."""
    return [[epoch[metric] for epoch in history] for history in histories]


def _create_example_context(example: Example) -> dict[str, Any]:
    question = example.outcome.question
    return {
        "movie": example.movie,
        "question_id": question.id,
        "question": question.text,
        "is_correct": _is_correct(example.outcome),
        "answers": _mark_answers(example.outcome),
        "keyframes": [(format_timestamp(seconds), create_data_url(jpeg)) for seconds, jpeg in example.keyframes],
        "attention_chart": _create_attention_chart(example.attention) if example.attention else None,
        "lines": example.lines,
        "image_url": create_data_url(example.image) if example.image else None,
        "grids": example.grids,
        "reasons": example.reasons,
    }


def _mark_answers(outcome: Outcome) -> list[tuple[str, str]]:
    """Return (text, CSS class) for each choice, or for the label and any differing prediction of an open answer."""
    question = outcome.question
    if question.answer is None or not any(question.choices):
        answers = [(", ".join(question.words), "correct")]
        if outcome.answer != question.words:
            answers.append((", ".join(outcome.answer), "incorrect"))
        return answers
    classes = {question.choices[outcome.answer]: "incorrect"} | {question.choices[question.answer]: "correct"}
    return [(choice, classes.get(choice, "muted")) for choice in question.choices if choice]


def _create_attention_chart(attention: StoryAttention) -> dict[str, Any]:
    line_count = len(attention.weights[0])
    axis_end = max(attention.story.end[:line_count] + [end for _, end in attention.answer_spans]) or 1.0
    return {
        "passes": [_create_bars(attention.story, weights, axis_end) for weights in attention.weights],
        "answer_spans": [Bar(start / axis_end, (end - start) / axis_end, 1) for start, end in attention.answer_spans],
        "start_label": format_timestamp(0) if attention.is_timed else "line 1",
        "end_label": format_timestamp(axis_end) if attention.is_timed else f"line {int(axis_end)}",
    }


def _create_bars(story: Story, weights: list[float], axis_end: float) -> list[Bar]:
    """Return one bar per line. Beyond MAX_BARS lines, a bar shows the maximum of several."""
    lines_per_bar = math.ceil(len(weights) / MAX_BARS)
    max_weight = max(weights) or 1.0
    bars = []
    for start_index in range(0, len(weights), lines_per_bar):
        lines = slice(start_index, min(start_index + lines_per_bar, len(weights)))
        height = max(weights[lines]) / max_weight
        if height > MIN_BAR_HEIGHT:
            start = story.start[start_index]
            width = max(story.end[lines]) - start
            bars.append(Bar(start / axis_end, width / axis_end, height))
    return bars
