"""The sheets of a workbook, with each cell as the text that a spreadsheet application displays.

calamine reads the values in every format. It exposes neither number formats nor formulas, so for .xlsx and .ods the
displayed text of numbers comes from the sheet's XML.
"""

import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.parsers.expat import ExpatError

from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from pipeline.datasets.questions.workbooks.cells import DisplayedCell, UnreadableCell, describe_error_value
from pipeline.datasets.questions.workbooks.number_formats import format_general
from pipeline.datasets.questions.workbooks.ods import read_ods_cells
from pipeline.datasets.questions.workbooks.xlsx import XlsxReader
from pipeline.errors import RwmnError
from pipeline.text.files import check_size

MAX_CELLS = 20_000_000
UNKNOWN_FORMAT = UnreadableCell("its number format cannot be read from this file type. Save the workbook as .xlsx.")


@dataclass
class Sheet:
    """A worksheet. A hidden one has no rows, and an unreadable cell is an empty string in `rows`."""

    name: str
    is_empty: bool
    rows: list[list[str]] = field(default_factory=list)
    errors: dict[tuple[int, int], str] = field(default_factory=dict)  # the reason, by 0-based (row, column)

    def set_cell(self, row_index: int, column_index: int, content: str | UnreadableCell) -> None:
        if isinstance(content, UnreadableCell):
            self.errors[row_index, column_index] = content.reason
            content = ""
        # calamine's range excludes trailing cells without a value.
        if row_index < len(self.rows) and column_index < len(self.rows[row_index]):
            self.rows[row_index][column_index] = content


def read_sheets(path: Path, limit_mb: int) -> Iterator[Sheet]:
    """Yield each worksheet of the workbook at `path`, which may be `limit_mb` megabytes when uncompressed."""
    check_size(path, limit_mb)
    try:
        with ExitStack() as stack:
            archive = stack.enter_context(zipfile.ZipFile(path)) if zipfile.is_zipfile(path) else None
            if archive and sum(member.file_size for member in archive.infolist()) > limit_mb << 20:
                raise RwmnError(f"{path}: unpacked, it is past the limit of {limit_mb} MB")
            yield from _read_sheets(path, stack.enter_context(CalamineWorkbook.from_path(path)), archive)
    except (CalamineError, zipfile.BadZipFile, OSError, ExpatError, LookupError, ValueError) as error:
        raise RwmnError(f"{path}: not a workbook that can be read ({error})") from error


def _read_sheets(path: Path, workbook: CalamineWorkbook, archive: zipfile.ZipFile | None) -> Iterator[Sheet]:
    suffix = path.suffix.lower()
    xlsx_reader = XlsxReader(archive) if archive and suffix in (".xlsx", ".xlsm") else None
    for sheet_index, metadata in enumerate(workbook.sheets_metadata):
        if metadata.typ != SheetTypeEnum.WorkSheet:
            continue
        worksheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
        if (1 + worksheet.total_height) * (1 + worksheet.total_width) > MAX_CELLS:
            raise RwmnError(f"{path}: the sheet {metadata.name} is past the limit of {MAX_CELLS:,} cells")
        sheet = Sheet(metadata.name, is_empty=not worksheet.height)
        if metadata.visible == SheetVisibleEnum.Visible:
            displayed_cells: Iterable[DisplayedCell] = ()
            if xlsx_reader:
                displayed_cells = xlsx_reader.read_cells(sheet.name)
            elif archive and suffix == ".ods":
                displayed_cells = read_ods_cells(archive, sheet_index, MAX_CELLS)
            _fill_sheet(sheet, worksheet.to_python(skip_empty_area=False, preserve_errors=True), displayed_cells)
        yield sheet


def _fill_sheet(sheet: Sheet, values: list[list[Any]], displayed_cells: Iterable[DisplayedCell]) -> None:
    """Store `values` as the text of `sheet`. Each of `displayed_cells` replaces the value at its position."""
    sheet.rows = values
    for row_index, column_index, content in displayed_cells:
        sheet.set_cell(row_index, column_index, content)
    for row_index, row in enumerate(values):
        for column_index, value in enumerate(row):
            if not isinstance(value, str):
                sheet.set_cell(row_index, column_index, _format_value(value))


def _format_value(value: object) -> str | UnreadableCell:
    """Return the text of a value whose number format is unknown."""
    if isinstance(value, CellError):
        return describe_error_value(value.value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and value.is_integer():
        return format_general(value)
    return UNKNOWN_FORMAT
