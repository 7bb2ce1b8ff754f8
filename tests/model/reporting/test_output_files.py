"""The escaping and overwrite rules that the files of `predict` and `report` share."""

import json
from functools import partial
from pathlib import Path

import pytest

from model.answer import predict
from model.report import report
from pipeline.errors import RwmnError
from pipeline.extract import extract
from tests.inputs import write_file
from tests.model.run_fixtures import dataset_copy, matcher_run  # noqa: F401

# ruff: noqa: F811


@pytest.mark.parametrize(
    "user_content",
    ['[{"qid": 1}]', "chapter 1\nchapter 2\n", "test:145 check this one\n", "1\n00:00:01,000 --> 00:00:02,000\nHi\n"],
)
def test_out_overwrites_only_an_earlier_output(matcher_run, user_content):
    for write_output in (partial(predict, matcher_run), partial(report, [matcher_run])):
        path = write_file(Path("out"), user_content)
        with pytest.raises(RwmnError, match="--force"):
            write_output(path)
        assert path.read_text() == user_content
        write_output(path, force=True)
        write_output(path)
        assert path.read_text() != user_content


def test_control_characters_are_escaped_and_a_changed_cache_is_noted(matcher_run, dataset_copy):
    questions_path = dataset_copy / "data/data/qa.json"
    questions = json.loads(questions_path.read_text())
    write_file(questions_path, [question | {"qid": question["qid"] + "\x1b[2J\n9"} for question in questions])
    cache = dataset_copy / "features"
    extract(dataset_copy / "data", cache)

    for _ in range(2):  # the second call must recognize the escaped ids as its earlier output
        predict(matcher_run, "answers.txt", cache)
    answers = Path("answers.txt").read_text()
    assert "\x1b" not in answers
    assert answers.count("\n") == 5

    page = report([matcher_run], "page.html", cache).read_text()
    assert "\x1b" not in page
    assert "cache that has changed" in page
    assert "cache that has changed" not in report([matcher_run], "page.html").read_text()
