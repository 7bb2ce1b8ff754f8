"""Training replaces only a run of the same command, and never deletes the user's files."""

from pathlib import Path

import pytest

from model.train import train
from model.training.record import read_record
from pipeline.errors import RwmnError
from tests.inputs import write_file


def test_another_command_replaces_a_run_only_with_force(text_cache):
    train(text_cache, model="longest", out="run")
    user_files = [write_file(Path("run", name), "user") for name in ("weights-best.safetensors", ".checkpoints/a.txt")]
    train(text_cache, model="longest", out="run")
    for flags in ({"model": "question-only"}, {"model": "longest", "seed": 1}, {"model": "longest", "task": "plot"}):
        with pytest.raises(RwmnError, match="finished run with other settings"):
            train(text_cache, out="run", **flags)

    train(text_cache, model="sscb", epochs=0, out="run", force=True)
    assert read_record(Path("run")).model == "sscb"
    assert all(path.exists() for path in user_files)
    assert len(list(Path("run").glob("weights-*"))) == 2


@pytest.mark.parametrize("file_name", ["run.json", ".checkpoints/epoch1.pt"])
def test_a_directory_of_another_program_is_refused(text_cache, file_name):
    write_file(Path("output", file_name), "{}")
    with pytest.raises(RwmnError, match="other than a run"):
        train(text_cache, model="longest", out="output")
