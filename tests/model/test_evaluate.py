import json
import shutil

import pytest

from model.evaluate import evaluate
from pipeline.errors import RwmnError
from pipeline.extract import extract
from tests.inputs import write_file
from tests.model.conftest import write_synthetic_movie
from tests.model.run_fixtures import dataset_copy, matcher_run  # noqa: F401

# ruff: noqa: F811


def test_cache_with_other_vectors_is_rejected(matcher_run, dataset_copy):
    extract(dataset_copy / "data", dataset_copy / "features", vectors="plots")
    with pytest.raises(RwmnError, match="other subtitles vectors"):
        evaluate(matcher_run, dataset_copy / "features")


def test_renamed_training_movie_is_not_scored(matcher_run, dataset_copy):
    data_directory = dataset_copy / "data"
    for path in list((data_directory / "story").rglob("tt00*")):
        path.rename(path.with_name(path.name.replace("tt00", "tt90")))
    questions = [question for index in range(1, 30) for question in write_synthetic_movie(data_directory, index)]
    for question in write_synthetic_movie(dataset_copy / "other", 0):
        questions.append(question | {"qid": question["qid"].replace("train", "val"), "imdb_key": "tt90"})
    write_file(data_directory / "data/qa.json", questions)
    extract(data_directory, dataset_copy / "features")

    result = evaluate(matcher_run, dataset_copy / "features")
    assert result.questions == 35
    assert result.dropped["the run learned from their movie"] == 5


def test_damaged_or_newer_run_is_rejected(matcher_run, tmp_path):
    run_copy = shutil.copytree(matcher_run, tmp_path / "run")
    write_file(next(run_copy.glob("*.safetensors")), "invalid")
    with pytest.raises(RwmnError, match="safetensors is missing or damaged"):
        evaluate(run_copy)

    record = json.loads((run_copy / "run.json").read_text())
    write_file(run_copy / "run.json", record | {"format": 99})
    with pytest.raises(RwmnError, match="newer"):
        evaluate(run_copy)
