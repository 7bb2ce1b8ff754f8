"""Read multiple-choice questions from JSON, JSON Lines, CSV and workbook files."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.datasets.questions.answers import Answer, resolve_answers
from pipeline.datasets.questions.movie_names import KeyResolver, describe_unknown_names, list_name_variants
from pipeline.datasets.questions.rows import Row
from pipeline.datasets.questions.tables import read_rows
from pipeline.errors import RwmnError
from pipeline.records import SPLITS, Question
from pipeline.text.files import sanitize_text

MAX_CHOICES = 100
MAX_CATEGORY_LENGTH = 200
MAX_SUGGESTED_COLUMNS = 10
SPLIT_BY_NAME = {split: split for split in SPLITS} | {
    "training": "train",
    "validation": "val",
    "valid": "val",
    "dev": "val",
}
TVQA_METADATA_COLUMNS = ("ts", "show_name")


@dataclass(frozen=True)
class QuestionSet:
    questions: list[Question]
    notes: list[str]
    errors: list[str]  # one for each workbook row that is omitted because of an unreadable cell


def read_questions(
    files: Mapping[Path, str | None],
    present_keys: Set[str],
    absent_keys: Set[str] = frozenset(),
    video_needs_clips: bool = False,
    fields: Mapping[str, str] | None = None,
) -> QuestionSet:
    """Read `files`, which maps each path to the default split of its questions.

    A question whose movie is in neither `present_keys` nor `absent_keys` is omitted, and counted in a note.
    Raise RwmnError if a row is invalid, or if every row is omitted.
    """
    notes: list[str] = []
    rows_by_path = {}
    for path in files:
        rows, sheet_notes = read_rows(path, fields or {})
        rows_by_path[path] = rows
        notes += sheet_notes + _describe_missing_columns(path, rows)
    all_rows = [row for rows in rows_by_path.values() for row in rows]
    errors = [next(iter(row.cell_errors.values())) for row in all_rows if row.cell_errors]

    resolver = KeyResolver(present_keys, absent_keys)
    questions = []
    rows_by_id: dict[str, Row] = {}
    unknown_names: Counter[str] = Counter()
    question_ids = iter(_assign_ids(all_rows))
    for path, rows in rows_by_path.items():
        for row, question in _parse_rows(rows, question_ids, files[path], video_needs_clips):
            with row.wrap_errors():
                key = resolver.resolve_key(question.movie)
                if key is None:
                    unknown_names[question.movie] += 1
                    continue
                first_row = rows_by_id.setdefault(question.id, row)
                if first_row is not row:
                    raise ValueError(
                        f"the id {question.id} is used twice, first in {first_row.path}, {first_row.location}. "
                        "Make the ids unique, or remove the id column."
                    )
            questions.append(question if key == question.movie else replace(question, movie=key))

    if errors and not questions:
        raise RwmnError(errors[0])
    if unknown_names:
        description = describe_unknown_names(list(unknown_names), present_keys)
        if not questions:
            raise RwmnError(f"{all_rows[0].path}: every question is on an unknown movie: {description}")
        notes.append(f"{unknown_names.total()} questions are left out, as their movies are unknown: {description}")
    return QuestionSet(questions, notes, errors)


def list_referenced_movies(path: Path, fields: Mapping[str, str]) -> set[str]:
    """Return every key or base name that the questions in `path` may refer to. A missing file has none."""
    if not path.exists():
        return set()
    rows, _ = read_rows(path, fields)
    names = {str(row.get_value("movie")).strip() for row in rows}
    return {variant for name in names for variant in list_name_variants(name)}


def _assign_ids(rows: Sequence[Row]) -> list[str]:
    """Return each row's id. The default is its index in `rows`, with a suffix if another row specifies that id."""
    question_ids = []
    for row in rows:
        with row.wrap_errors():
            question_ids.append(" ".join(row.get_text("id").split()))  # a submission file has one id on each line
    explicit_ids = set(question_ids)
    for index, question_id in enumerate(question_ids):
        if not question_id:
            generated_id = str(index)
            while generated_id in explicit_ids:
                generated_id += "-auto"
            question_ids[index] = generated_id
    return question_ids


def _parse_rows(
    rows: Sequence[Row], question_ids: Iterator[str], default_split: str | None, video_needs_clips: bool
) -> Iterator[tuple[Row, Question]]:
    """Yield each readable row of one file with its question, whose `movie` is not yet resolved to a key."""
    requires_text = any(row.get_value("question") for row in rows)
    for row, answer in zip(rows, resolve_answers(rows), strict=True):
        question_id = next(question_ids)
        if row.cell_errors:
            continue
        with row.wrap_errors():
            question = _parse_question(row, question_id, answer, default_split, video_needs_clips)
            if requires_text and not question.text:
                raise ValueError("no question")
        yield row, question


def _parse_question(
    row: Row, question_id: str, answer: Answer, default_split: str | None, video_needs_clips: bool
) -> Question:
    if not row.get_text("movie"):
        raise ValueError("no movie. Name its column `movie`, or give it with --field movie=COLUMN.")
    choices = _trim_empty_choices(answer) if row.columns.choice_indices else answer.choices
    if not 2 <= len(choices) <= MAX_CHOICES or not any(choices):
        raise ValueError(f"needs 2 to {MAX_CHOICES} choices, as a list `answers` or in columns a0, a1, … (see --field)")
    video_clips = row.get_list("video_clips", str)
    return Question(
        id=question_id,
        movie=str(row.get_value("movie")).strip(),
        text=row.get_text("question"),
        choices=choices,
        answer=answer.correct_index,
        split=_resolve_split(row, question_id, default_split),
        on_video=bool(video_clips) or not video_needs_clips,
        plot_alignment=row.get_list("plot_alignment", int),
        video_clips=video_clips,
        category=_parse_category(row),
    )


def _trim_empty_choices(answer: Answer) -> list[str]:
    """Return the choices without trailing empty cells, but always with the correct one."""
    choices = list(answer.choices)
    while choices and not choices[-1] and answer.correct_index != len(choices) - 1:
        choices.pop()
    return choices


def _resolve_split(row: Row, question_id: str, default_split: str | None) -> str | None:
    """Return the split from the row, else `default_split`, else from an id such as `val:7` or the sheet's name."""
    split_name = row.get_text("split").lower()
    if split_name and split_name not in SPLIT_BY_NAME:
        raise ValueError(f"the split {split_name!r} is none of {', '.join(SPLITS)}")
    id_prefix = question_id.rpartition(":")[0]
    return SPLIT_BY_NAME.get(split_name or default_split or id_prefix or row.sheet_name.lower())


def _parse_category(row: Row) -> str:
    value = row.get_value("type")
    if value is None:
        return ""
    category = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return sanitize_text(category.strip()[:MAX_CATEGORY_LENGTH])


def _describe_missing_columns(path: Path, rows: Sequence[Row]) -> list[str]:
    """Return a note if the file has no question or no answer column, but has unused columns that could be one."""
    layouts = {row.columns.names: row.columns for row in rows}.values()
    unused_names = [name for columns in layouts for name in columns.unused_names if name not in TVQA_METADATA_COLUMNS]
    if not unused_names:
        return []
    suggestions = ", ".join(unused_names[:MAX_SUGGESTED_COLUMNS])
    return [
        f"{path.name} has no {field} column. If it is one of {suggestions}, use --field {field}=COLUMN"
        for field in ("question", "answer")
        if not any(field in columns.field_indices for columns in layouts)
    ]
