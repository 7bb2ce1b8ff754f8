"""The results and the errors of `train`, and of the commands that call it."""

import shutil

import pytest

from model.registry import MODELS, TASKS
from model.train import train
from pipeline.extract import extract
from tests.inputs import write_file

# The reader needs a language model, and is tested separately.
OFFLINE_MODELS = [name for name in MODELS if name != "reader"]
TEXT_TASKS = [task for task in TASKS if task != "video"]


@pytest.mark.parametrize("model", OFFLINE_MODELS)
def test_evaluate_prints_the_same_result_as_train(text_cache, cli, model, device):
    common_flags = ["--device", device, "--json"]
    trained = cli("train", "--cache", text_cache, "--model", model, "--epochs", 1, "--out", "run", *common_flags)
    evaluated = cli("evaluate", "run", *common_flags)
    assert evaluated | {"seconds": 0} == trained | {"seconds": 0}
    assert trained.items() >= {"task": "subtitles", "split": "val", "questions": 35, "movies": 7}.items()
    assert trained["interval"][0] <= trained["accuracy"] <= trained["interval"][1]


@pytest.mark.parametrize(("model", "task"), [*(("matcher", task) for task in TEXT_TASKS), ("sscb", "plot")])
def test_a_model_that_reads_the_story_beats_all_controls(text_cache, model, task):
    result = train(text_cache, model=model, task=task)
    assert result.accuracy >= 90
    assert max(result.controls.values()) < 45


def test_the_last_line_states_whether_the_model_beats_its_best_control(text_cache):
    result = train(text_cache, model="sscb", task="plot")
    assert result.beats_controls
    assert str(result).splitlines()[-1].startswith("The model beats its best control")
    baseline = train(text_cache, model="longest", task="plot")
    assert baseline.beats_controls is False
    assert "usually helps" in str(baseline).splitlines()[-1]
    assert result.controls["longest"] == baseline.accuracy


def test_tables_reuse_completed_runs_and_list_unavailable_tasks(text_cache, cli, monkeypatch):
    output = cli("tables", "--cache", text_cache, "--epochs", 0)
    assert "not run: the cache has no video" in output
    assert "40.4" in output
    assert output.count("vectors.txt") == 14
    monkeypatch.setattr("model.training.cross_validation.fit_model", None)
    assert cli("tables", "--cache", text_cache, "--epochs", 0) == output


def test_the_error_for_a_stale_shard_names_the_command_to_run(synthetic_movieqa, tmp_path, cli):
    directory = shutil.copytree(synthetic_movieqa, tmp_path / "copy")
    write_file(directory / "data/story/split_plot/tt00.split.wiki", "Rewritten.")
    extract(directory / "data", directory / "features", stages=["vectors"])
    output = cli("train", "--cache", directory / "features", "--task", "plot", status=1)
    assert "tt00.h5 is stale." in output
    assert "with: rwmn-cli features" in output


def test_invalid_flags_are_reported(text_cache, cli, tmp_path):
    write_file(tmp_path / "papers/draft.txt", "A user's file.")
    command = ["train", "--cache", text_cache]
    assert "other than a run" in cli(*command, "--out", "papers", status=1)
    assert "Available tasks: subtitles" in cli(*command, "--task", "video", status=1)
    assert "no use for --write" in cli(*command, "--model", "matcher", "--write", "1,1,1", status=1)
    assert "HEIGHT,STRIDE,CHANNELS" in cli("train", "--write", "40,30", status=2)
