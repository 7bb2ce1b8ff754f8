"""The displayed text of cells in an OpenDocument spreadsheet, which stores it beside each value."""

import re
from collections.abc import Iterator
from itertools import product
from xml.etree.ElementTree import Element
from zipfile import ZipFile

from pipeline.datasets.questions.workbooks.cells import (
    UNCALCULATED_FORMULA,
    DisplayedCell,
    UnreadableCell,
    describe_error_value,
)
from pipeline.datasets.questions.workbooks.number_formats import format_general
from pipeline.datasets.questions.workbooks.xml_stream import iterate_elements

ERROR_VALUE = re.compile(r"#(?:N/A|[A-Z/0]+[!?])|Err:\d+")
MISSING_TEXT = UnreadableCell("the file stores no displayed text for it. Save it in a spreadsheet application.")


def read_ods_cells(archive: ZipFile, sheet_index: int, max_cells: int) -> Iterator[DisplayedCell]:
    """Yield the cells of a sheet that are not plain text. Raise ValueError if there are more than `max_cells`."""
    table_index = 0
    row_index = 0
    cell_count = 0
    for element in iterate_elements(archive, "content.xml", "table", "table-row"):
        if element.tag == "table":
            table_index += 1
            if table_index > sheet_index:
                return
        elif table_index == sheet_index:
            rows = range(row_index, row_index + int(element.get("table:number-rows-repeated", 1)))
            row_index = rows.stop
            for columns, content in _read_row(element):
                cell_count += len(rows) * len(columns)
                if cell_count > max_cells:
                    raise ValueError(f"a sheet is past the limit of {max_cells:,} cells")
                yield from ((row, column, content) for row, column in product(rows, columns))


def _read_row(row: Element) -> Iterator[tuple[range, str | UnreadableCell]]:
    column_index = 0
    for cell in row:
        columns = range(column_index, column_index + int(cell.get("table:number-columns-repeated", 1)))
        column_index = columns.stop
        if (content := _read_cell(cell)) is not None:
            yield columns, content


def _read_cell(cell: Element) -> str | UnreadableCell | None:
    value_type = cell.get("office:value-type")
    has_formula = "table:formula" in cell.attrib
    is_error = cell.get("calcext:value-type") == "error"
    if value_type in ("string", None) and not has_formula and not is_error:
        return None
    paragraphs = cell.findall("p")
    for space in cell.iter("s"):
        space.text = " "
    text = "\n".join("".join(paragraph.itertext()) for paragraph in paragraphs)
    if is_error or (has_formula and ERROR_VALUE.fullmatch(text)):
        return describe_error_value(text)
    if value_type == "string":
        return None if paragraphs or "office:string-value" in cell.attrib else UNCALCULATED_FORMULA
    if paragraphs:
        return text.strip()
    if value_type == "float" and "office:value" in cell.attrib:
        return format_general(float(cell.attrib["office:value"]))
    if value_type == "boolean":
        return None
    return UNCALCULATED_FORMULA if has_formula else MISSING_TEXT
