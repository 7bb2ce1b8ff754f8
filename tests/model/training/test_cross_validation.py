"""Folds, seeds and ensembles: which movies each model is trained on and scored on."""

import json
import shutil
from pathlib import Path
from statistics import fmean, stdev

import pytest

from model.evaluate import evaluate
from model.networks.baselines.sscb import SSCB
from model.train import train
from model.training.record import read_record
from pipeline.errors import RwmnError
from pipeline.extract import extract
from tests.inputs import write_file


def read_histories(result):
    return [fold.histories for fold in read_record(Path(result.run)).folds]


def test_held_out_labels_do_not_affect_the_weights(synthetic_movieqa, tmp_path):
    directory = shutil.copytree(synthetic_movieqa, tmp_path / "relabelled")
    questions_path = directory / "data/data/qa.json"
    questions = json.loads(questions_path.read_text())
    for question in questions:
        question["plot_alignment"] = []
        if "val" in question["qid"]:
            question["correct_index"] = 0
    write_file(questions_path, questions)
    extract(directory / "data", directory / "features")

    train(synthetic_movieqa / "features", out="original", epochs=3, restarts=2)
    train(directory / "features", out="modified", epochs=3, restarts=2)
    assert read_record(Path("original")).weights_digest == read_record(Path("modified")).weights_digest
    with pytest.raises(RwmnError, match="trained on every train movie"):
        evaluate("original", split="train")


def test_folds_hold_out_each_movie_once_and_exclude_the_test_split(text_cache):
    result = train(text_cache, out="run", folds=3, epochs=1)
    assert result.split == "folds"
    assert result.questions + sum(result.dropped.values()) == 145  # two movies are duplicates
    folds = read_record(Path("run")).folds
    fold_counts = [sum(f"tt{index:02}" in fold.development_keys for fold in folds) for index in range(30)]
    assert fold_counts == [2] * 29 + [0]


@pytest.mark.parametrize("ensemble_flag", ["--bag", "--ensemble"])
def test_ensemble_members_with_stacked_layers_differ(text_cache, cli, ensemble_flag):
    layer_flags = ["--write", "(4,2,1),(4,2,2)", "--read", "none"]
    cli("train", "--cache", text_cache, ensemble_flag, 3, *layer_flags, "--recipe", "paper", "--epochs", 1)
    record = read_record(Path("runs/rwmn-subtitles"))
    assert record.settings["write"] == [[4, 2, 1], [4, 2, 2]]
    assert record.settings["read"] == []
    assert len({history[1]["loss"] for history in record.folds[0].histories}) == 3


def test_a_folds_vocabulary_excludes_its_held_out_stories(tmp_path):
    for split, indices in (("train", range(12)), ("test", range(12, 15))):
        stories = "".join(f"1 Ann has item{index}.\n2 What has Ann?\titem{index}\t1\n" for index in indices)
        write_file(tmp_path / f"babi/qa1_x_{split}.txt", stories)
    extract(tmp_path / "babi", "features")
    train(folds=3, epochs=1, restarts=1, hidden=4, out="run")
    record = read_record(Path("run"))
    vocabularies = [(record.settings | fold.settings)["classes"] for fold in record.folds]
    fold_counts = [sum(f"item{index}" in vocabulary for vocabulary in vocabularies) for index in range(15)]
    assert fold_counts == [2] * 12 + [0] * 3
    assert evaluate("run", split="test").questions == 3


def test_folds_controls_and_scoring_read_each_movie_once(text_cache, monkeypatch):
    read_questions = SSCB.read_questions
    calls = []

    def record_call(self, corpus, key, questions):
        calls.append((key, questions[0].movie))
        return read_questions(self, corpus, key, questions)

    monkeypatch.setattr(SSCB, "read_questions", record_call)
    train(text_cache, model="sscb", task="plot", folds=3, epochs=2)
    assert len(calls) == len(set(calls))
    assert len(calls) > 2 * 29


def test_a_run_with_several_seeds_equals_separate_runs(text_cache):
    flags = {"model": "memn2n", "task": "plot", "epochs": 1, "folds": 2}
    combined = train(text_cache, seed=3, seeds=2, **flags)
    first = train(text_cache, seed=3, **flags)
    second = train(text_cache, seed=4, **flags)

    accuracies = [first.accuracy, second.accuracy]
    assert combined.seeds.accuracies == accuracies
    assert combined.questions == first.questions
    assert combined.accuracy == pytest.approx(fmean(accuracies), abs=0.011)
    assert combined.seeds.spread == pytest.approx(stdev(accuracies), abs=0.011)
    assert read_histories(combined) == read_histories(first) + read_histories(second)
    assert read_histories(first) != read_histories(second)
    assert evaluate(combined.run).seeds == combined.seeds
    assert "mean of 2 seeds" in str(combined)
