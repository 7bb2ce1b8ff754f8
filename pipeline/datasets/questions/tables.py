"""Read the rows of a question file: JSON, JSON Lines, CSV or a workbook."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.datasets.questions.columns import Columns, FieldOverrides, find_unmatched_fields, resolve_columns
from pipeline.datasets.questions.rows import Row
from pipeline.datasets.questions.workbooks import Sheet, read_sheets
from pipeline.datasets.questions.workbooks.cells import format_cell_reference
from pipeline.errors import RwmnError
from pipeline.text.files import MAX_QUESTIONS_MB, parse_json, parse_json_lines, read_text

MAX_QUESTIONS = 1_000_000
MAX_JSON_CONTAINERS = 8 * MAX_QUESTIONS  # checked before parsing, which would exhaust the memory
MAX_HEADER_ROW_NUMBER = 50
MAX_LISTED_COLUMNS = 40
CSV_DELIMITERS = ",;\t|"
WORKBOOK_EXTENSIONS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


class Header(NamedTuple):
    row_number: int  # 1-based
    columns: Columns


def read_rows(path: Path, fields: Mapping[str, str]) -> tuple[list[Row], list[str]]:
    """Return the rows of the file, and a note on each unused sheet. `fields` maps fields to column names."""
    notes: list[str] = []
    overrides = tuple(fields.items())
    if path.suffix.lower() in WORKBOOK_EXTENSIONS:
        row_iterator = _read_workbook(path, overrides, notes)
    else:
        row_iterator = _read_text_file(path, overrides)
    rows = list(islice(row_iterator, MAX_QUESTIONS + 1))
    if len(rows) > MAX_QUESTIONS:
        raise _create_limit_error(path)

    column_names = {name for names in {row.columns.names for row in rows} for name in names}
    unmatched_fields = find_unmatched_fields(fields, column_names)
    if rows and unmatched_fields:
        listed_names = ", ".join(sorted(column_names)[:MAX_LISTED_COLUMNS])
        raise RwmnError(f"{path}: --field {unmatched_fields[0]} names no column. It has: {listed_names}")
    return rows, notes


def _read_text_file(path: Path, overrides: FieldOverrides) -> Iterator[Row]:
    text = read_text(path, MAX_QUESTIONS_MB)
    if text.count("{") + text.count("[") > MAX_JSON_CONTAINERS:
        raise _create_limit_error(path)
    first_character = text[:10_000].lstrip()[:1]
    if first_character == "{":
        for number, entry in parse_json_lines(text, path):
            yield _create_json_row(path, f"line {number}", entry, overrides)
    elif first_character == "[" or path.suffix.lower() in (".json", ".jsonl"):
        document = parse_json(text, path)
        entries = document if isinstance(document, list) else [document]
        for number, entry in enumerate(entries, 1):
            yield _create_json_row(path, f"entry {number}", entry, overrides)
    else:
        try:
            yield from _read_csv(text, path, overrides)
        except csv.Error as error:
            raise RwmnError(f"{path}: not valid CSV: {error}") from error


def _create_json_row(path: Path, location: str, entry: Any, overrides: FieldOverrides) -> Row:
    if not isinstance(entry, dict):
        raise RwmnError(f"{path}, {location}: expected an object with a movie, a question and choices")
    return Row(path, location, resolve_columns(tuple(entry), overrides), list(entry.values()))


def _read_csv(text: str, path: Path, overrides: FieldOverrides) -> Iterator[Row]:
    """Yield the rows, using the first delimiter with which the file has a header."""
    for delimiter in CSV_DELIMITERS:
        file = io.StringIO(text)
        # Each line is parsed separately, because an unbalanced quote in a title row would consume the header.
        leading_rows = (next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for line in file)
        header = _find_header(leading_rows, overrides)
        if header is None:
            continue
        records = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        for number, cells in _filter_data_rows(header, records):
            if any(cell.strip() for cell in cells[len(header.columns.names) :]):
                raise RwmnError(
                    f"{path}, row {number}: more cells than the header has. Quote text that contains '{delimiter}'."
                )
            yield Row(path, f"row {number}", header.columns, cells)
        return
    raise _create_header_error(path)


def _read_workbook(path: Path, overrides: FieldOverrides, notes: list[str]) -> Iterator[Row]:
    """Yield the rows of each visible sheet that has a header, and append a note on each other sheet to `notes`."""
    has_header = False
    for sheet in read_sheets(path, MAX_QUESTIONS_MB):
        if header := _find_header(sheet.rows, overrides):
            has_header = True
            yield from _read_sheet(path, sheet, header)
        elif not sheet.is_empty:
            notes.append(f"{path.name}: the sheet {sheet.name} is not used: it is hidden, or has no header row.")
    if not has_header:
        raise _create_header_error(path)


def _read_sheet(path: Path, sheet: Sheet, header: Header) -> Iterator[Row]:
    errors_by_row = _collect_cell_errors(path, sheet, header)
    cells_by_row = dict(_filter_data_rows(header, sheet.rows[header.row_number :]))
    # A row whose cells are all unreadable looks blank.
    for number in sorted(cells_by_row.keys() | errors_by_row.keys()):
        location = f"sheet {sheet.name}, row {number}"
        yield Row(path, location, header.columns, cells_by_row.get(number, []), sheet.name, errors_by_row.get(number))


def _collect_cell_errors(path: Path, sheet: Sheet, header: Header) -> dict[int, dict[int, str]]:
    """Return a message for each unreadable cell in a used column, by row number and column index.

    Raise for an unreadable cell in the header, which affects every row.
    """
    used_indices = header.columns.used_indices
    errors_by_row: dict[int, dict[int, str]] = defaultdict(dict)
    for (row_index, column_index), reason in sorted(sheet.errors.items()):
        row_number = row_index + 1
        message = f"{path}, sheet {sheet.name}, cell {format_cell_reference(row_index, column_index)}: {reason}"
        if row_number == header.row_number:
            raise RwmnError(message)
        if row_number > header.row_number and column_index in used_indices:
            errors_by_row[row_number][column_index] = message
    return errors_by_row


def _find_header(rows: Iterable[list[str]], overrides: FieldOverrides) -> Header | None:
    """Return the first row that names a movie column, and a question or choices. No later row is consumed."""
    for number, cells in enumerate(islice(rows, MAX_HEADER_ROW_NUMBER), 1):
        columns = resolve_columns(tuple(cells), overrides)
        fields = columns.field_indices
        has_choices = "choices" in fields or len(columns.choice_indices) > 1
        if "movie" in fields and ("question" in fields or has_choices):
            return Header(number, columns)
    return None


def _filter_data_rows(header: Header, rows: Iterable[list[str]]) -> Iterator[tuple[int, list[str]]]:
    """Number the `rows` below `header`, skipping blank rows and the repeated headers of concatenated files."""
    for number, cells in enumerate(rows, header.row_number + 1):
        if any(cell.strip() for cell in cells) and tuple(cells) != header.columns.names:
            yield number, cells


def _create_limit_error(path: Path) -> RwmnError:
    return RwmnError(f"{path}: past the limit of {MAX_QUESTIONS:,} questions")


def _create_header_error(path: Path) -> RwmnError:
    return RwmnError(
        f"{path}: no header row. Expected one such as movie,question,a0,a1,a2,answer. "
        "Give other column names as in --field movie=COLUMN."
    )
