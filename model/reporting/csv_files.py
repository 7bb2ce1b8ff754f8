"""CSV output that is safe against formula injection."""

import csv
import io
from collections.abc import Iterable

from pipeline.runtime.escaping import escape_control_characters

FORMULA_PREFIXES = ("=", "+", "-", "@")


def format_csv(rows: Iterable[Iterable[object]]) -> bytes:
    """Return `rows` as UTF-8 CSV. Text that a spreadsheet would evaluate as a formula is prefixed with `'`."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(_escape_cell, row) for row in rows)
    return buffer.getvalue().encode()


def _escape_cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    escaped = escape_control_characters(value)
    return f"'{escaped}" if value.lstrip().startswith(FORMULA_PREFIXES) else escaped
