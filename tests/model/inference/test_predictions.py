import csv
import json
from pathlib import Path

import pytest

from model.answer import predict
from tests.model.conftest import NAMES
from tests.model.run_fixtures import matcher_run  # noqa: F401

# ruff: noqa: F811


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_predict_needs_no_labels(matcher_run, cli, synthetic_movieqa):
    cli("predict", matcher_run, "--out", "submission.txt")
    plot_lines = (synthetic_movieqa / "data/story/split_plot/tt29.split.wiki").read_text().splitlines()
    expected = [f"test:{145 + index} {NAMES.index(line.split()[1])}" for index, line in enumerate(plot_lines)]
    assert Path("submission.txt").read_text().splitlines() == expected


def test_written_probabilities_match_the_stored_outcomes(matcher_run):
    stored_by_id = {row["id"]: row for row in read_json_lines(next(matcher_run.glob("scored-*.jsonl")))}
    for name in ("answers.csv", "answers.jsonl", "answers.csv", "answers.jsonl"):
        answers_by_id = predict(matcher_run, name, split="val")
    csv_rows = list(csv.DictReader(Path("answers.csv").read_text().splitlines()))

    assert len(csv_rows) == len(stored_by_id) == 35
    for csv_row, json_row in zip(csv_rows, read_json_lines(Path("answers.jsonl")), strict=True):
        assert csv_row["id"] == json_row["id"]
        stored = stored_by_id[json_row["id"]]
        assert [float(csv_row[f"p{index}"]) for index in range(5)] == json_row["probabilities"]
        assert json_row["probabilities"] == pytest.approx(stored["probabilities"], abs=1e-6)
        assert int(csv_row["answer"]) == json_row["answer"] == answers_by_id[json_row["id"]] == stored["answer"]
