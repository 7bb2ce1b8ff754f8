"""Question files in each supported format and column layout."""

import json
import zipfile

import openpyxl
import pytest

from pipeline.datasets.questions import read_questions
from pipeline.datasets.questions.columns import parse_fields
from pipeline.errors import RwmnError
from tests.inputs import write_file

MOVIE_KEYS = {"S01/pilot", "S01/finale", "S02/finale"}
CSV_TEXT = 'movie,question,a0,a1,a2,answer\npilot,"Qui est là, Zoé?",Amélie,"""Bob""",3,B\n'
TVQA_ENTRY = {
    "vid_name": "pilot",
    "q": "Qui est là, Zoé?",
    "a0": "Amélie",
    "a1": '"Bob"',
    "a2": 3,
    "answer_idx": 1,
    "ts": "1-2",
    "show_name": "X",
}
MOVIEQA_ENTRY = {
    "imdb_key": "S01/pilot",
    "question": "Qui est là, Zoé?",
    "correct_index": 1,
    "answers": ["Amélie", '"Bob"', "3"],
}
EQUIVALENT_FILES = {
    "clean.csv": CSV_TEXT.encode(),
    "excel.csv": (
        "sep=;\r\nMy questions;;\r\n\r\nMovie;Question;A;B;C;Correct\r\n"
        'pilot.mkv;Qui est là, Zoé?;Amélie;"""Bob""";3;1\r\n;;;;;\r\n'
    ).encode("cp1252"),
    "unicode.txt": (
        'movie\tquestion\ta0\ta1\ta2\tanswer\nS01\\pilot\tQui est là, Zoé?\tAmélie\t"""Bob"""\t3\tb'.encode("utf-16")
    ),
    "audio_name.csv": CSV_TEXT.replace("pilot", "pilot.MP3").encode(),
    "tvqa.jsonl": json.dumps(TVQA_ENTRY).encode("utf-8-sig") + b"\r\n\r\n",
    "qa.json": json.dumps([MOVIEQA_ENTRY], indent=1, ensure_ascii=False).encode(),
}


def read_file(path, fields=()):
    return read_questions({path: None}, MOVIE_KEYS, fields=parse_fields(fields)).questions


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def write_answer_rows(directory, rows):
    return write_file(directory / "q.csv", "\npilot,Which?,".join(["movie,question,a0,a1,answer", *rows]))


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_formats_and_encodings_give_the_same_question(tmp_path, name):
    (question,) = read_file(write_file(tmp_path / name, EQUIVALENT_FILES[name]))
    assert (question.movie, question.text) == ("S01/pilot", "Qui est là, Zoé?")
    assert (question.choices, question.answer) == (["Amélie", '"Bob"', "3"], 1)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("pilot,Who?,a,b,c,maybe", "nor the text of a choice"),
        ("finale,Who?,a,b,c,0", "S01/finale or S02/finale"),
        ("pilot,Who?,a,b,c,3", "out of range"),
        ("pilot,Who, then?,a,b,c,0", "more cells"),
        ("pilot,,a,b,c,0", "no question"),
    ],
)
def test_error_names_the_invalid_row(tmp_path, row, message):
    with pytest.raises(RwmnError, match=f"mine.csv, row 3: .*{message}"):
        read_file(write_file(tmp_path / "mine.csv", CSV_TEXT + row))


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("option1,option2,option3,answer\nx,y,z,1\nx,y,z,2", "xy"),
        ("Choice 3,Choice 2,Choice 1,answer\nz,y,x,3\nz,y,x,B", "zy"),
        ("a1,a2,a3,answer\nx,y,z,2\nx,y,z,0", "zx"),
        ("a0,a1,a2,answer\nx,y,z,1\nx,y,z,2", "yz"),
        ("n,a0,a1,a2,c1,answer\n7,x,y,z,8,0", "x"),
        ("i,A,B,C,k,answer\n7,x,y,z,8,2", "z"),
    ],
)
def test_choice_columns_and_index_base(tmp_path, table, expected):
    text = "movie,question," + table.replace("\n", "\npilot,Which?,")
    questions = read_file(write_file(tmp_path / "q.csv", text))
    assert all(question.choices == ["x", "y", "z"] for question in questions)
    assert "".join(question.choices[question.answer] for question in questions) == expected


def test_control_characters_are_escaped(tmp_path):
    entry = {"id": "a\x1b[2J\nb", "movie": "pilot", "question": "Who\x9b?", "answers": ["\ud800", "y"]}
    (question,) = read_file(write_file(tmp_path / "qa.json", [entry]))
    assert (question.id, question.text, question.choices) == (r"a\x1b[2J b", r"Who\x9b?", [r"\ud800", "y"])


def test_file_size_limit(tmp_path):
    with (tmp_path / "qa.json").open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(RwmnError, match="qa.json.*past the limit"):
        read_file(tmp_path / "qa.json")


def test_generated_ids_are_unique_across_files(tmp_path):
    paths = [
        write_file(tmp_path / "a.csv", CSV_TEXT),
        write_file(tmp_path / "b.csv", CSV_TEXT),
        write_file(tmp_path / "c.json", [MOVIEQA_ENTRY | {"id": 0}]),
    ]
    questions = read_questions(dict.fromkeys(paths), MOVIE_KEYS).questions
    assert [question.id for question in questions] == ["0-auto", "1", "0"]


def test_duplicate_id_error_names_both_files(tmp_path):
    paths = [write_file(tmp_path / name, [MOVIEQA_ENTRY | {"id": 7}]) for name in ("a.json", "b.json")]
    with pytest.raises(RwmnError, match="b.json, entry 1: the id 7 is used twice, first in .*a.json, entry 1"):
        read_questions(dict.fromkeys(paths), MOVIE_KEYS)


def test_workbook_with_title_rows_and_one_sheet_per_split(tmp_path):
    header = [None, "Film", "Question", "A", "B", "Answer"]
    path = write_workbook(
        tmp_path / "quiz.xlsx",
        Scores=[["Ann", 3]],
        Val=[header, [None, 1917, "When?", 1916, 2.5, 0]],
        train=[["Quiz"], [], header, [None, "pilot", "Who?", "Ann", "Bob", "b"], [None] * 6],
    )
    result = read_questions({path: None}, {"1917", "pilot"})
    assert [(question.movie, question.choices, question.answer, question.split) for question in result.questions] == [
        ("1917", ["1916", "2.5"], 0, "val"),
        ("pilot", ["Ann", "Bob"], 1, "train"),
    ]
    (note,) = result.notes
    assert "Scores" in note


def test_open_document_spreadsheet(tmp_path):
    format_cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'.format
    rows = "".join(
        f"<table:table-row>{''.join(map(format_cell, row.split()))}</table:table-row>"
        for row in ("movie question a0 a1 answer", "pilot Who? Ann Zoé Zoé")
    )
    with zipfile.ZipFile(tmp_path / "q.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr(
            "content.xml", f'<office:spreadsheet><table:table table:name="Q">{rows}</table:table></office:spreadsheet>'
        )
    (question,) = read_file(tmp_path / "q.ods")
    assert (question.choices, question.answer) == (["Ann", "Zoé"], 1)


def test_corrupt_or_oversized_workbook_is_rejected(tmp_path, monkeypatch):
    with pytest.raises(RwmnError, match="corrupt.xlsx: not a workbook"):
        read_file(write_file(tmp_path / "corrupt.xlsx", "movie,question"))
    path = write_workbook(tmp_path / "large.xlsx", Q=[["x" * 30_000 + str(index)] for index in range(40)])
    monkeypatch.setattr("pipeline.datasets.questions.tables.MAX_QUESTIONS_MB", 1)
    with pytest.raises(RwmnError, match="large.xlsx: unpacked.*past the limit"):
        read_file(path)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (["Ann,Bob,Bob", "Ann,Bob, ann."], [1, 0]),
        (["1,0,1", "B,A,A"], [1, 0]),  # all labels are valid positions
        (["1,0,1", "7,9,9"], [0, 1]),  # one is not, so all are text
        (["Ann,Bob,(B)", "Ann,Bob,Ann", "Ann,Bob,"], [1, 0, None]),
    ],
)
def test_answer_given_as_choice_text(tmp_path, rows, expected):
    assert [question.answer for question in read_file(write_answer_rows(tmp_path, rows))] == expected


def test_ambiguous_answer_is_rejected(tmp_path):
    with pytest.raises(RwmnError, match="row 2: .*could be a position or"):
        read_file(write_answer_rows(tmp_path, ["1,0,1", "Ann,Bob,Ann", "Ann,Bob,0"]))


@pytest.mark.parametrize("choice_fields", [["a0=Links", "a1=Rechts"], ["choices=Links,Rechts"]])
def test_field_option_maps_column_names(tmp_path, choice_fields):
    path = write_file(tmp_path / "q.csv", "Folge;Frage;Links;Rechts;Lösung;Type\npilot;Wer?;Ann;Bob;1;leicht\n")
    fields = ["movie=Folge", "question=Frage", *choice_fields]
    (question,) = read_file(path, [*fields, "answer=Lösung"])
    assert (question.movie, question.text, question.category) == ("S01/pilot", "Wer?", "leicht")
    assert (question.choices, question.answer) == (["Ann", "Bob"], 1)
    for invalid_field, message in (("answer=Antwort", "names no column"), ("colour=Links", "expected NAME=COLUMN")):
        with pytest.raises(RwmnError, match=message):
            read_file(path, [*fields, invalid_field])


def test_choices_without_question_text(tmp_path):
    path = write_file(tmp_path / "mc.tsv", "key\tvideo_id\tanswer\ta1\ta2\nmc0\tpilot\t0\ta dog runs\ta man sings\n")
    result = read_questions({path: None}, MOVIE_KEYS)
    (question,) = result.questions
    assert (question.movie, question.text, question.answer) == ("S01/pilot", "", 0)
    assert "--field question=" in result.notes[0]


def test_questions_on_unknown_movies_are_omitted_and_counted(tmp_path):
    misspelled_rows = "pilott,Who?,a,b,c,0\n" * 2
    result = read_questions({write_file(tmp_path / "q.csv", CSV_TEXT + misspelled_rows): None}, MOVIE_KEYS)
    (note,) = result.notes
    assert len(result.questions) == 1
    assert note.startswith("2 questions")
    assert "did you mean S01/pilot?" in note
    with pytest.raises(RwmnError, match="q.csv: every question.*pilott.*S01/pilot"):
        read_file(write_file(tmp_path / "q.csv", CSV_TEXT.replace("pilot", "pilott")))
