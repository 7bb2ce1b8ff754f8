"""End to end: the sample's questions need both the video and the subtitles."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from model.dataset import QuestionDataset
from model.train import train
from pipeline.cache.reader import Cache
from pipeline.extract import extract


@pytest.mark.parametrize("model", ["rwmn", "matcher", "dmn+"])
def test_the_default_recipe_learns_the_sample(sample, model, device):
    result = train(sample, model=model, device=device)
    assert result.task == "video"
    assert result.questions == 200
    assert result.dropped["they list no video clips"] > 0
    assert result.accuracy >= 95
    assert result.beats_controls


def test_the_end_to_end_recipe_learns_the_sample_from_the_fused_rows(sample, monkeypatch):
    assert train(sample, recipe="end-to-end", epochs=3, out="intact").accuracy >= 90
    read_fused = Cache.read_fused

    def read_with_zeroed_embedding(cache, key, name="embedding"):
        values = read_fused(cache, key, name)
        return 0 * values if name == "embedding" else values

    monkeypatch.setattr(Cache, "read_fused", read_with_zeroed_embedding)
    assert train(sample, recipe="end-to-end", epochs=3, out="zeroed").accuracy < 35


def test_subtitles_alone_do_not_answer_the_sample(sample):
    assert train(sample, task="subtitles").accuracy < 35


def test_a_second_extraction_computes_nothing(sample, tmp_path):
    stages = extract(None, shutil.copytree(sample, tmp_path / "copy")).stages
    assert not any(stage.computed for stage in stages.values())
    assert len(stages["fuse"].reused) == 152


def test_training_needs_only_the_cache(sample, tmp_path):
    shutil.copytree(sample, tmp_path / "features")
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['decord', 'gensim', 'dask', 'ffmpeg'])); import cli; cli.run()"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "PATH": ""}
    output = subprocess.check_output(
        [sys.executable, "-c", program, "train", "--epochs", "1"], env=environment, text=True
    )
    assert "rwmn, video: accuracy" in output


def test_the_dataset_loads_in_worker_processes(sample):
    dataset = QuestionDataset(sample, split="val")
    first_item = dataset[0]
    batches = list(DataLoader(dataset, batch_size=50, num_workers=2))
    assert sum(len(batch["id"]) for batch in batches) == len(dataset) > 100
    assert first_item["story"].shape == (5, 4096)
    assert batches[0]["story"][0].equal(first_item["story"])


def test_table_2_names_the_backbone_and_its_report_marks_the_clips(sample, cli):
    rows = cli("tables", "--cache", sample, "--table", 2, "--epochs", 0, "--bag", 2, "--ensemble", 2, "--json")["rows"]
    expected_backbones = [None if "novid" in row["name"] else "resnet18" for row in rows]
    assert [row["result"]["backbone"] for row in rows] == expected_backbones
    cli("report", "runs/tables/table2/rwmn-video", "--out", "page.html")
    assert Path("page.html").read_text().count('<rect class="truth"') == 6
