"""The output formats of `predict`: a MovieQA submission, or CSV or JSON Lines with the probabilities."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from model.reporting.csv_files import format_csv
from pipeline.runtime.escaping import escape_control_characters

# These patterns identify an earlier output, including that of an earlier release, which `--out` may overwrite.
SUBMISSION_LINE_PATTERN = re.compile(r"\S*\d \d\d?")
CSV_HEADER_PATTERN = re.compile(rb"id,movie,answer(,p\d+)+\n")
JSON_LINE_PATTERN = re.compile(r'\{"id": ".*", "movie": ".*", "answer": .*, "probabilities": \[[^\[]*\]\}')


@dataclass(frozen=True)
class PredictionRow:
    """The fields are the keys of a JSON line, in order."""

    id: str
    movie: str
    answer: int | str  # a choice index, or the text of an open answer
    probabilities: list[float]


def format_predictions(rows: Sequence[PredictionRow], suffix: str) -> bytes:
    """Return the content of a file with the extension `suffix`. An unknown extension selects the submission format."""
    match suffix.lower():
        case ".csv":
            return _format_probability_table(rows)
        case ".jsonl" | ".ndjson":
            return "".join(f"{json.dumps(vars(row))}\n" for row in rows).encode()
        case _:
            submission = "".join(f"{_escape_id(row.id)} {row.answer}\n" for row in rows)
            return escape_control_characters(submission).encode()


def is_predictions_file(content: bytes, question_ids: Iterable[str], has_open_answers: bool) -> bool:
    """Return True if `content` is an output of `predict`, for `question_ids` or for ids that end in a digit."""
    if CSV_HEADER_PATTERN.match(content):
        return True
    escaped_ids = set(map(_escape_id, question_ids))

    def is_submission_line(line: str) -> bool:
        if has_open_answers:
            question_id, _, _ = line.partition(" ")
            return question_id in escaped_ids
        question_id, _, answer = line.rpartition(" ")
        return question_id in escaped_ids and answer.isdecimal()

    lines = content.decode(errors="replace").removesuffix("\n").split("\n")
    return all(
        is_submission_line(line) or SUBMISSION_LINE_PATTERN.fullmatch(line) or JSON_LINE_PATTERN.fullmatch(line)
        for line in lines
    )


def _escape_id(question_id: str) -> str:
    return escape_control_characters(question_id).replace("\n", r"\n")


def _format_probability_table(rows: Sequence[PredictionRow]) -> bytes:
    choice_count = max(len(row.probabilities) for row in rows)
    table: list[list[object]] = [["id", "movie", "answer", *(f"p{index}" for index in range(choice_count))]]
    for row in rows:
        padding = [""] * (choice_count - len(row.probabilities))
        table.append([row.id, row.movie, row.answer, *row.probabilities, *padding])
    return format_csv(table)
