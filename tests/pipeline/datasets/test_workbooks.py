"""Workbook cells are read as a spreadsheet application displays them."""

import zipfile
from datetime import date, datetime, time, timedelta

import openpyxl
import pytest
from openpyxl.utils.datetime import CALENDAR_MAC_1904

from pipeline.datasets.questions import read_questions, workbooks
from pipeline.datasets.questions.workbooks.cells import format_cell_reference, parse_cell_reference
from pipeline.errors import RwmnError

HEADER = ["movie", "question", "a0", "a1", "answer", "notes"]


def create_workbook(**cells):
    workbook = openpyxl.Workbook()
    workbook.active.append(HEADER)
    workbook.active.append(["pilot", "Which?", "first", "second", "B"])
    for reference, value in cells.items():
        workbook.active[reference] = value
    return workbook


def read_question(path):
    (question,) = read_questions({path: None}, {"pilot"}).questions
    return question


def read_workbook(workbook, directory):
    workbook.save(directory / "qa.xlsx")
    return read_question(directory / "qa.xlsx")


def replace_in_sheet(path, old, new):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name).decode() for name in archive.namelist()}
    members["xl/worksheets/sheet1.xml"] = members["xl/worksheets/sheet1.xml"].replace(old, new)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


@pytest.mark.parametrize(
    ("value", "format_code", "expected"),
    [
        (0.5, "0%", "50%"),
        (0.145, "0%", "15%"),
        (0.125, "0.00%", "12.50%"),
        (7, "000", "007"),
        (2.5, "0", "3"),
        (1.005, "0.00", "1.01"),
        (1234567, "#,##0", "1,234,567"),
        (1234.5, '"$"#,##0.00_);("$"#,##0.00)', "$1,234.50"),
        (1234.5, r"#,##0.00\ [$€-407]", "1,234.50 €"),
        (-5, "[$£-809]0;[Red]([$£-809]0)", "(£5)"),
        (0.75, "# ??/??", "3/4"),
        (1.5, "# ?/?", "1 1/2"),
        (12345, "0.00E+00", "1.23E+04"),
        (-2.5, 'General" km"', "-2.5 km"),
        (5551234567, "[<=9999999]###-####;(###) ###-####", "(555) 123-4567"),
        (0.1 + 0.2, "General", "0.3"),
        (0.00001, "General", "0.00001"),
        (123456789012, "General", "123456789012"),
        (True, "General", "TRUE"),
        ("007", "0%", "007"),
        (time(3, 15), "h:mm", "3:15"),
        (time(15, 15), "h:mm AM/PM", "3:15 PM"),
        (time(0, 3, 15), "mm:ss", "03:15"),
        (timedelta(hours=36), "[h]:mm:ss", "36:00:00"),
        (date(2027, 7, 4), "d mmmm", "4 July"),
        (date(2027, 7, 4), "dd.mm.yyyy", "04.07.2027"),
        (date(2027, 7, 4), "mm-dd-yy", "7/4/2027"),  # built-in format 14
        (date(2027, 7, 4), r"[$-F800]dddd\,\ mmmm\ dd\,\ yyyy", "Sunday, July 04, 2027"),
        (datetime(2027, 7, 4, 9, 5), "yyyy-mm-dd hh:mm", "2027-07-04 09:05"),
    ],
)
def test_xlsx_number_formats(tmp_path, value, format_code, expected):
    workbook = create_workbook(C2=value)
    workbook.active["C2"].number_format = format_code
    assert read_workbook(workbook, tmp_path).choices == [expected, "second"]


@pytest.mark.parametrize(("attribute", "value"), [("epoch", CALENDAR_MAC_1904), ("iso_dates", True)])
def test_xlsx_date_representations(tmp_path, attribute, value):
    workbook = create_workbook(C2=date(2027, 7, 4), D2=time(3, 15))
    setattr(workbook, attribute, value)
    assert read_workbook(workbook, tmp_path).choices == ["2027-07-04", "3:15:00"]


@pytest.mark.parametrize(
    ("reference", "value", "format_code", "reason"),
    [
        ("E2", '=IF(TRUE,"A","B")', "General", "no stored value"),
        ("F1", "=A2", "General", "no stored value"),
        ("C2", "#N/A", "General", "#N/A"),
        ("E2", "#DIV/0!", "General", "#DIV/0!"),
        ("D2", -1, "h:mm", "cannot be displayed"),
        ("D2", 46572, "[$-407]d mmmm", "cannot be displayed"),
    ],
)
def test_xlsx_unreadable_cell_is_named(tmp_path, reference, value, format_code, reason):
    workbook = create_workbook(**{reference: value})
    workbook.active[reference].number_format = format_code
    with pytest.raises(RwmnError, match=f"qa.xlsx, sheet Sheet, cell {reference}: .*{reason}"):
        read_workbook(workbook, tmp_path)


@pytest.mark.parametrize("reference", ["A3", "B3", "C3", "E3", "A9"])
def test_an_unreadable_cell_fails_only_its_row(tmp_path, reference):
    workbook = create_workbook()
    workbook.active.append(["pilot", "Who?", "Ann", "Bob", "Ann"])
    workbook.active.append(["pilot", "Where?", "Here", "There", "There"])
    workbook.active[reference] = "=A2"
    workbook.save(tmp_path / "qa.xlsx")
    result = read_questions({tmp_path / "qa.xlsx": None}, {"pilot"})
    expected = [("0", 1), ("1", 0), ("2", 1)] if reference == "A9" else [("0", 1), ("2", 1)]
    assert [(question.id, question.answer) for question in result.questions] == expected
    (error,) = result.errors
    assert f"qa.xlsx, sheet Sheet, cell {reference}: its formula has no stored value" in error


def test_a_failed_row_still_determines_the_index_base(tmp_path):
    workbook = create_workbook(C1="a1", D1="a2", E2=1)
    workbook.active.append(["pilot", "Who?", "#N/A", "Bob", 0])
    assert read_workbook(workbook, tmp_path).answer == 1


def test_xlsx_errors_in_unused_cells_are_ignored(tmp_path):
    workbook = create_workbook(F2="#N/A", F3="=1+1")
    workbook.create_sheet("Scores").append(["Total", "=SUM(A1:A9)"])
    assert read_workbook(workbook, tmp_path).answer == 1


@pytest.mark.parametrize(
    ("cell_xml", "expected"),
    [
        ('<c r="E2"><f>0+1</f><v>1</v></c>', 1),
        ('<c r="E2" t="str"><f>"A"</f><v>A</v></c>', 0),
        ('<c r="E2" t="str"><f>""</f><v></v></c>', None),
        ('<c r="E2"><f>0+1</f><v>0</v></c>', RwmnError),  # a placeholder, as the workbook has fullCalcOnLoad
    ],
)
def test_xlsx_stored_formula_values(tmp_path, cell_xml, expected):
    path = tmp_path / "qa.xlsx"
    create_workbook(E2=9).save(path)
    replace_in_sheet(path, '<c r="E2" t="n"><v>9</v></c>', cell_xml)
    if expected is RwmnError:
        with pytest.raises(RwmnError, match="cell E2: .*no stored value"):
            read_question(path)
    else:
        assert read_question(path).answer == expected


def test_xlsx_with_a_dtd_is_refused(tmp_path):
    path = tmp_path / "qa.xlsx"
    create_workbook().save(path)
    replace_in_sheet(path, "<worksheet ", '<!DOCTYPE worksheet [<!ENTITY name "text">]><worksheet ')
    with pytest.raises(RwmnError, match="qa.xlsx: not a workbook.*DTD"):
        read_question(path)


def format_ods_cells(*texts):
    return "".join(
        f'<table:table-cell office:value-type="string"><text:p>{text}</text:p></table:table-cell>' for text in texts
    )


def write_ods(path, attributes, content):
    """Write a workbook whose second sheet has the given cell at C4 and D4."""
    cell = f'<table:table-cell table:number-columns-repeated="2" {attributes}>{content}</table:table-cell>'
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr(
            "content.xml",
            '<office:spreadsheet><table:table table:name="Title">'
            f"<table:table-row>{format_ods_cells('Quiz')}</table:table-row></table:table>"
            '<table:table table:name="Q">'
            '<table:table-row table:number-rows-repeated="2"><table:table-cell/></table:table-row>'
            f"<table:table-row>{format_ods_cells(*HEADER)}</table:table-row>"
            f"<table:table-row>{format_ods_cells('pilot', 'Which?')}{cell}</table:table-row>"
            "</table:table></office:spreadsheet>",
        )
    return path


@pytest.mark.parametrize(
    ("attributes", "content", "expected"),
    [
        ('office:value-type="percentage" office:value="0.5"', "<text:p>50<text:s/>%</text:p>", "50 %"),
        ('office:value-type="time" office:time-value="PT03H15M00S"', "<text:p>3:15</text:p>", "3:15"),
        ('office:value-type="date" office:date-value="2027-07-04"', "<text:p>4. Juli</text:p>", "4. Juli"),
        ('office:value-type="boolean" office:boolean-value="true"', "<text:p>WAHR</text:p>", "WAHR"),
        ('office:value-type="float" office:value="2.5"', "", "2.5"),
        (
            'table:formula="of:=3+4" office:value-type="float" office:value="7"',
            "<office:annotation><text:p>Note</text:p></office:annotation><text:p>007</text:p>",
            "007",
        ),
    ],
)
def test_ods_displayed_text(tmp_path, attributes, content, expected):
    assert read_question(write_ods(tmp_path / "qa.ods", attributes, content)).choices == [expected, expected]


@pytest.mark.parametrize(
    ("attributes", "content", "reason"),
    [
        ('table:formula="of:=1"', "", "no stored value"),
        ('table:formula="of:=NA()" office:value-type="string" office:string-value=""', "<text:p>#N/A</text:p>", "#N/A"),
        ('office:value-type="string" calcext:value-type="error"', "<text:p>#NV</text:p>", "#NV"),
        ('office:value-type="percentage" office:value="0.5"', "", "no displayed text"),
    ],
)
def test_ods_unreadable_cell_is_named(tmp_path, attributes, content, reason):
    with pytest.raises(RwmnError, match=f"qa.ods, sheet Q, cell C4: .*{reason}"):
        read_question(write_ods(tmp_path / "qa.ods", attributes, content))


def test_cell_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(workbooks, "MAX_CELLS", 5)
    with pytest.raises(RwmnError, match="qa.xlsx: the sheet Sheet is past the limit of 5 cells"):
        read_workbook(create_workbook(), tmp_path)


@pytest.mark.parametrize("column_index", [0, 25, 26, 701, 702, 16383])
def test_cell_references(column_index):
    reference = f"{openpyxl.utils.get_column_letter(column_index + 1)}10"
    assert format_cell_reference(9, column_index) == reference
    assert parse_cell_reference(reference) == (9, column_index)
