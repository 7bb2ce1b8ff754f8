"""Resolve each row's answer label, which is a letter, an index or a choice's text, to the index of a choice."""

import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from pipeline.datasets.questions.rows import Row

POSITION_LABEL = re.compile(r"\(?(?:(?P<number>-?\d{1,9})(?:[.,]0+)?(?:[eE]\+?0+)?|(?P<letter>[a-zA-Z]))[.)]?")


class Answer(NamedTuple):
    choices: list[str]
    correct_index: int | None


class _LabelMatch(NamedTuple):
    """The index of the choice that a label selects under each interpretation, if it selects one."""

    choices: list[str]
    by_position: int | None
    by_text: int | None


def resolve_answers(rows: Sequence[Row]) -> list[Answer]:
    """Return the choices and the correct index for each of `rows`, which are all those of one file.

    Labels are positions (letters or indices) if all are valid as such, and otherwise the text of choices.
    Indices are 0-based, unless the choice columns are numbered from 1 and no label is 0.
    """
    has_zero_label = any(_is_zero(str(row.get_value("answer")).strip()) for row in rows)
    matches = []
    for row in rows:
        first_index = 1 if row.columns.is_one_based and not has_zero_label else 0
        with row.wrap_errors():
            matches.append(_match_label(row, first_index))

    if not any(map(_requires_text, matches)):
        return [Answer(match.choices, match.by_position) for match in matches]
    if any(match.by_position is not None and match.by_text is None for match in matches):
        for row, match in zip(rows, matches, strict=True):
            with row.wrap_errors():
                _check_unambiguous(row, match)
    return [Answer(match.choices, match.by_position if match.by_text is None else match.by_text) for match in matches]


def _match_label(row: Row, first_index: int) -> _LabelMatch:
    if row.has_unreadable_choice():
        return _LabelMatch([], None, None)
    choices = row.get_choices()
    label = row.get_text("answer")
    position = _parse_position(label, first_index)
    by_position = position if position is not None and 0 <= position < len(choices) else None
    by_text = _find_choice(label, choices) if label and not row.columns.answer_is_index else None
    if label and len(choices) > 1 and by_position is None and by_text is None:
        if position is None:
            raise ValueError(f"the answer {label[:80]!r} is neither a letter, an index nor the text of a choice")
        raise ValueError(
            f"the answer {label} is out of range for {len(choices)} choices (they count from {first_index})"
        )
    return _LabelMatch(choices, by_position, by_text)


def _requires_text(match: _LabelMatch) -> bool:
    """Return True if the label is a choice's text and, as a position, selects no choice or an empty cell."""
    return match.by_text is not None and (match.by_position is None or not match.choices[match.by_position])


def _check_unambiguous(row: Row, match: _LabelMatch) -> None:
    if match.by_position is None or match.by_text is None:
        return
    if match.choices[match.by_position] not in ("", match.choices[match.by_text]):
        raise ValueError(
            f"the answer {row.get_value('answer')} could be a position or a choice's text, "
            "as the file has answers of both kinds. Use one kind in all rows."
        )


def _is_zero(label: str) -> bool:
    return "0" in label and _parse_position(label, 0) == 0


@cache
def _parse_position(label: str, first_index: int) -> int | None:
    """Return the 0-based index for a label such as `2`, `2.0`, `c` or `(C)`. Numbers start at `first_index`."""
    match = POSITION_LABEL.fullmatch(label)
    if match is None:
        return None
    if match["number"]:
        return int(match["number"]) - first_index
    return ord(match["letter"].lower()) - ord("a")


def _find_choice(label: str, choices: list[str]) -> int | None:
    """Return the index of the choice that equals `label`, or of the only one that does after normalization."""
    if label in choices:
        return choices.index(label)
    normalized_label = _normalize_text(label)
    normalized_choices = [_normalize_text(choice) for choice in choices]
    if normalized_label and normalized_choices.count(normalized_label) == 1:
        return normalized_choices.index(normalized_label)
    return None


def _normalize_text(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(".")
