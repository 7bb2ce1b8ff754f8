"""One row of a question file, with typed access to its fields."""

import ast
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.datasets.questions.columns import MISSING_INDEX, Columns
from pipeline.errors import RwmnError
from pipeline.text.files import sanitize_text

MAX_TEXT_LENGTH = 10_000
MAX_LIST_LITERAL_LENGTH = 100_000


@dataclass(frozen=True, slots=True)
class Row:
    """The getters raise ValueError for a value of the wrong type or size. `wrap_errors` adds the row's location."""

    path: Path
    location: str  # such as "line 3" or "sheet Val, row 7"
    columns: Columns
    cells: list[Any]
    sheet_name: str = ""
    cell_errors: Mapping[int, str] | None = None  # a message for each unreadable cell that is used, by column index

    def get_value(self, field: str) -> Any:
        return self._get_cell(self.columns.field_indices.get(field, MISSING_INDEX))

    def get_text(self, field: str) -> str:
        return _convert_to_text(self.get_value(field))

    def get_list(self, field: str, item_type: type) -> list[Any]:
        values = self.get_value(field) or []
        if isinstance(values, str) and len(values) < MAX_LIST_LITERAL_LENGTH:  # pandas writes a list as its repr
            with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                values = ast.literal_eval(values)
        if not isinstance(values, list) or not all(isinstance(value, item_type) for value in values):
            raise ValueError(f"{field} must be a list, not {str(values)[:40]!r}")
        return values

    def get_choices(self) -> list[str]:
        if self.columns.choice_indices:
            return [_convert_to_text(self._get_cell(index)) for index in self.columns.choice_indices]
        return [_convert_to_text(value) for value in self.get_list("choices", object)]

    def has_unreadable_choice(self) -> bool:
        if not self.cell_errors:
            return False
        indices = self.columns.choice_indices or [self.columns.field_indices.get("choices", MISSING_INDEX)]
        return any(index in self.cell_errors for index in indices)

    @contextmanager
    def wrap_errors(self) -> Iterator[None]:
        """Re-raise a ValueError as an RwmnError that names the file and the row."""
        try:
            yield
        except ValueError as error:
            raise RwmnError(f"{self.path}, {self.location}: {error}") from error

    def _get_cell(self, index: int) -> Any:
        return self.cells[index] if 0 <= index < len(self.cells) else None


def _convert_to_text(value: Any) -> str:
    if isinstance(value, list | dict):
        raise ValueError(f"expected text, not {str(value)[:40]}")
    text = "" if value is None else str(value)
    if len(text) > MAX_TEXT_LENGTH:
        raise ValueError(f"a field is past the limit of {MAX_TEXT_LENGTH:,} characters")
    return sanitize_text(text.replace("\r\n", "\n").strip())
