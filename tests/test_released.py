"""Caches and runs of released formats still open. Each archive has a data set, its cache, runs and their answers."""

import json
import subprocess
from pathlib import Path

import pytest

from model.answer import ask
from model.evaluate import evaluate
from pipeline.extract import extract, index
from tests.inputs import read_directory
from tests.pretrained import write_encoder, write_image_text

ARCHIVES = sorted(Path(__file__).with_name("released").glob("*.tar.xz"))


def unpack_archive(archive):
    subprocess.run(["tar", "-xf", archive, "--no-same-owner"], check=True)


def assert_runs_give_their_stored_answers():
    for model, probability in json.loads(Path("expected.json").read_text()).items():
        reply = ask(f"runs/{model}", "2", "Who has the key?", ["Ann", "Bob"], "features")
        assert reply.answers[0].probability == pytest.approx(probability, abs=1e-4)
        stored = json.loads(Path(f"runs/{model}/run.json").read_text())["metrics"]
        assert evaluate(f"runs/{model}", "features").accuracy == stored["accuracy"]


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_a_stored_cache_needs_no_work_and_its_runs_give_their_stored_answers(archive):
    unpack_archive(archive)
    assert_runs_give_their_stored_answers()
    stages = extract("data", "features").stages
    assert not any(stage.computed or stage.failed for stage in stages.values()) and len(stages["fuse"].reused) == 3
    assert_runs_give_their_stored_answers()


def test_index_changes_no_shard_of_format_1_and_no_score(tmp_path):
    unpack_archive(ARCHIVES[0])
    before = {path: content for path, content in read_directory("features").items() if path.suffix == ".h5"}
    models = {"pictures": write_image_text(tmp_path / "siglip"), "encoder": write_encoder(tmp_path / "bert")}
    assert len(index("data", "features", **models).stages["pictures"].computed) == 3
    assert read_directory("features").items() >= before.items()
    assert json.loads(Path("features/manifest.json").read_text())["format"] == 3
    assert_runs_give_their_stored_answers()
