"""The speed of `index`: its `pictures` stage alone, and the whole command."""

import time
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path

import h5py
import torch

from benchmarks.tools import CLI_COMMAND, Inputs, Row, list_videos, run_command
from pipeline.extract import index
from pipeline.media.probe import probe_video
from pipeline.stages import INDEX_MODELS
from pipeline.video import read_frames

BASELINE_FPS = 1
BASELINE_BATCH_SIZE = 8


def measure_index_speed(inputs: Inputs) -> Iterator[Row]:
    assert inputs.films
    videos = list_videos(inputs.films)
    duration = sum(probe_video(video).duration for video in videos)
    baseline_seconds = _time_transformers_baseline(videos)

    cache = inputs.scratch_directory / "pictures"
    start_time = time.perf_counter()
    index(inputs.films, cache, speech="none", encoder="none", stages=["pictures"])
    seconds = time.perf_counter() - start_time
    yield (
        f"{_count_keyframes(cache)} keyframes of {duration:.0f} s, from Python",
        f"{duration / seconds:.1f}× real time",
        f"{duration / baseline_seconds:.1f}× real time",
        f"{baseline_seconds / seconds:.1f}×",
    )

    command = [*CLI_COMMAND, "index", inputs.films, "--cache", inputs.scratch_directory / "index"]
    yield "`index`, whole process", f"{run_command(command).seconds:.1f} s", "", ""
    yield "`index`, on an up-to-date cache", f"{run_command(command).seconds:.1f} s", "", ""


def _time_transformers_baseline(videos: Sequence[Path]) -> float:
    """Return the seconds that transformers' own processor and model take to load, and to embed at BASELINE_FPS."""
    from transformers import AutoImageProcessor, AutoModel

    start_time = time.perf_counter()
    model = AutoModel.from_pretrained(INDEX_MODELS["pictures"])
    processor = AutoImageProcessor.from_pretrained(INDEX_MODELS["pictures"])
    frames = (frame for video in videos for _, frame in read_frames(video, BASELINE_FPS))
    with torch.inference_mode():
        for batch in batched(frames, BASELINE_BATCH_SIZE, strict=False):
            model.get_image_features(**processor(list(batch), return_tensors="pt"))
    return time.perf_counter() - start_time


def _count_keyframes(cache: Path) -> int:
    keyframe_count = 0
    for path in cache.rglob("*.h5"):
        with h5py.File(path) as shard:
            keyframe_count += len(shard["time"])
    return keyframe_count
