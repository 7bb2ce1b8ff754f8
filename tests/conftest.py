import json
import os
import shutil
import tempfile

os.environ["OMP_NUM_THREADS"] = "1"  # the tests run in parallel
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_ASSETS_CACHE"] = tempfile.mkdtemp(prefix="rwmn-tests-")


import numpy as np
import pytest
import torch
from click.testing import CliRunner
from hypothesis import settings

import cli as command_line
from pipeline.extract import extract
from pipeline.media.decoding.pool import DecoderPool
from pipeline.media.geometry import Preprocessing
from pipeline.sample import write_sample
from pipeline.stages import frames
from tests.inputs import format_srt, read_timestamp, write_file, write_video

settings.register_profile("seeded", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("seeded")

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def pytest_unconfigure():
    shutil.rmtree(os.environ["HF_ASSETS_CACHE"], ignore_errors=True)


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli():
    def invoke(*arguments, status=0):
        result = CliRunner().invoke(command_line.main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments and result.stdout else result.output

    return invoke


@pytest.fixture(scope="session")
def resnet18(tmp_path_factory):
    """The flags for a small backbone with seeded weights, so that no test needs a download."""
    import torchvision

    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("weights") / "resnet18.pt"
    torch.save(torchvision.models.resnet18().state_dict(), path)
    return {"backbone": "resnet18", "weights": path}


class FakeBackbone:
    """Stands in for `BackbonePool`. A frame's first feature is the timestamp that it displays."""

    width = 8
    preprocessing = Preprocessing()
    requested_precision = "auto"
    needs_validation = False

    def __init__(self, weights):
        self.flags = {"weights": weights}
        self.times = []  # of the frames that were embedded
        self.decoders = DecoderPool()

    def embed(self, indexed_frames, *precision):
        for index, frame in indexed_frames:
            seconds = read_timestamp(frame, 224 / 256)
            self.times.append(seconds)
            yield [index], np.float32([[seconds, *np.sin(seconds * np.arange(1, 8) + 1)]])

    def get_float_precision(self):
        return "fp32"

    get_default_precision = get_float_precision

    def close(self):
        """The fixture closes the decoders, as a test may run several extractions."""


@pytest.fixture
def fake_backbone(monkeypatch, tmp_path):
    backbone = FakeBackbone(write_file(tmp_path / "weights", ""))
    monkeypatch.setattr(frames.FramesStage, "prepare_network", lambda *settings: lambda *devices: backbone)
    yield backbone
    backbone.decoders.close()


@pytest.fixture(scope="session")
def _data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("films")
    write_video(directory / "alpha.mp4", 6)
    write_file(directory / "alpha.srt", format_srt([(1, 2, "Ann hides the key."), (4, 5, "Bob finds it.")]))
    write_video(directory / "S01/beta.mkv", 5, start=100)
    write_file(directory / "S01/beta.srt", format_srt([(0.5, 1.5, "The ship sails at dawn.")]))
    write_file(directory / "gamma.srt", format_srt([(1, 2, "Only words here.")]))
    write_file(
        directory / "qa.json", [{"movie": "alpha", "question": "Who hides?", "answers": ["Ann", "Bob"], "answer": 0}]
    )
    return directory


@pytest.fixture
def data_directory(_data_directory, tmp_path):
    """Two videos with subtitles, and subtitles without a video."""
    return shutil.copytree(_data_directory, tmp_path / "films")


@pytest.fixture(scope="session")
def sample(tmp_path_factory, resnet18):
    """The generated sample's cache. Tests must not change it."""
    directory = tmp_path_factory.mktemp("sample")
    assert extract(write_sample(directory / "data"), directory / "features", fps=3, precision="float", **resnet18).ok
    return directory / "features"
