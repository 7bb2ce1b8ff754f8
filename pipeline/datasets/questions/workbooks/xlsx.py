"""The displayed text of cells in an Office Open XML workbook, from their values and number formats."""

import posixpath
from collections.abc import Iterator
from datetime import datetime, timedelta
from xml.etree.ElementTree import Element
from zipfile import ZipFile

from pipeline.datasets.questions.workbooks.cells import (
    UNCALCULATED_FORMULA,
    DisplayedCell,
    UnreadableCell,
    describe_error_value,
    parse_cell_reference,
)
from pipeline.datasets.questions.workbooks.date_formats import EPOCH_1900
from pipeline.datasets.questions.workbooks.number_formats import BUILTIN_FORMATS, format_number
from pipeline.datasets.questions.workbooks.xml_stream import iterate_elements

XML_TRUE = ("1", "true")


class XlsxReader:
    def __init__(self, archive: ZipFile) -> None:
        self.archive = archive
        self.members = {name.lower().replace("\\", "/"): name for name in archive.namelist()}
        self.sheet_parts: dict[str, str] = {}
        self.is_1904 = False
        self.needs_recalculation = False
        self._read_workbook_part()
        self.format_codes = self._read_format_codes()

    def read_cells(self, sheet_name: str) -> Iterator[DisplayedCell]:
        """Yield the cells of a sheet that have a number, a date or an error, or a formula without a value."""
        row_index = -1
        for row in self._iterate_part(self.sheet_parts[sheet_name], "row"):
            row_index = int(row.attrib["r"]) - 1 if "r" in row.attrib else row_index + 1
            column_index = -1
            for cell in row.findall("c"):
                column_index += 1
                if reference := cell.get("r"):
                    row_index, column_index = parse_cell_reference(reference)
                if (content := self._read_cell(cell)) is not None:
                    yield row_index, column_index, content

    def _read_cell(self, cell: Element) -> str | UnreadableCell | None:
        cell_type = cell.get("t", "n")
        value = cell.findtext("v")
        if cell.find("f") is not None and cell_type != "inlineStr":
            # XlsxWriter stores 0 for every formula, and asks the application to recalculate.
            is_placeholder = self.needs_recalculation and value == "0" and cell_type == "n"
            if is_placeholder or value is None or (not value and cell_type != "str"):
                return UNCALCULATED_FORMULA
        if not value or cell_type not in ("e", "n", "d"):
            return None
        if cell_type == "e":
            return describe_error_value(value)
        format_code = self.format_codes.get(cell.get("s", "0"), "General")
        if format_code is None:
            return UnreadableCell("its built-in number format depends on the locale. Store the cell as text.")
        try:
            if cell_type == "d":
                return format_number(_parse_iso_date(value), format_code, False)
            return format_number(float(value), format_code, self.is_1904)
        except ValueError as error:
            return UnreadableCell(f"{error}. Change the format, or store the cell as text.")

    def _read_workbook_part(self) -> None:
        targets = {
            relationship.get("Id"): posixpath.normpath(posixpath.join("/xl", relationship.attrib["Target"]))
            for relationship in self._iterate_part("/xl/_rels/workbook.xml.rels", "Relationship")
        }
        for element in self._iterate_part("/xl/workbook.xml", "sheet", "workbookPr", "calcPr"):
            self.is_1904 |= element.get("date1904") in XML_TRUE
            self.needs_recalculation |= element.get("fullCalcOnLoad") in XML_TRUE
            for name, value in element.items():
                if element.tag == "sheet" and name.endswith(":id") and value in targets:
                    self.sheet_parts[element.attrib["name"]] = targets[value]

    def _read_format_codes(self) -> dict[str, str | None]:
        """Return the format code for each style index, or None for a built-in format that is not known."""
        if "xl/styles.xml" not in self.members:
            return {}
        codes = dict(BUILTIN_FORMATS)
        format_ids: list[int] = []
        for element in self._iterate_part("/xl/styles.xml", "numFmts", "cellXfs"):
            if element.tag == "numFmts":
                codes |= {int(child.attrib["numFmtId"]): child.attrib["formatCode"] for child in element}
            else:
                format_ids = [int(child.get("numFmtId", 0)) for child in element.findall("xf")]
        return {str(index): codes.get(format_id) for index, format_id in enumerate(format_ids)}

    def _iterate_part(self, part_name: str, *names: str) -> Iterator[Element]:
        return iterate_elements(self.archive, self.members[part_name.lower().lstrip("/")], *names)


def _parse_iso_date(value: str) -> float:
    """Return the serial number, in the 1900 date system, of an ISO 8601 date or time."""
    if ":" in value[:4]:
        value = f"{EPOCH_1900.date()}T{value.removeprefix('T')}"
    return (datetime.fromisoformat(value).replace(tzinfo=None) - EPOCH_1900) / timedelta(days=1)
