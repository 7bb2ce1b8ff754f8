"""What the readers of workbook formats yield."""

from typing import NamedTuple


class UnreadableCell(NamedTuple):
    reason: str


type DisplayedCell = tuple[int, int, str | UnreadableCell]  # 0-based row and column, and the content

UNCALCULATED_FORMULA = UnreadableCell(
    "its formula has no stored value. Recalculate and save the workbook in a spreadsheet application."
)


def describe_error_value(value: str) -> UnreadableCell:
    return UnreadableCell(f"it has the error value {value[:40]}. Correct the cell, or clear it.")


def format_cell_reference(row_index: int, column_index: int) -> str:
    """Return the A1 reference for 0-based indices."""
    letters = ""
    while column_index >= 0:
        column_index, remainder = divmod(column_index, 26)
        letters = chr(ord("A") + remainder) + letters
        column_index -= 1
    return f"{letters}{row_index + 1}"


def parse_cell_reference(reference: str) -> tuple[int, int]:
    """Return the 0-based row and column of an A1 reference."""
    letters = reference.rstrip("0123456789")
    column_number = 0
    for letter in letters.upper():
        column_number = 26 * column_number + ord(letter) - ord("A") + 1
    return int(reference[len(letters) :]) - 1, column_number - 1
