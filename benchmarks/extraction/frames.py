"""The speed, accuracy and memory use of the `frames` stage."""

import math
import shutil
import sys
import tempfile
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import ffmpeg
import h5py
import numpy as np
import safetensors.torch
import torch
import torchvision
from dask.system import CPU_COUNT

from benchmarks.extraction import plain_loop
from benchmarks.extraction.ceiling import measure_backbone_throughput, run_interleaved
from benchmarks.extraction.plain_loop import FPS
from benchmarks.tools import (
    CLI_COMMAND,
    CommandResult,
    Inputs,
    Row,
    list_videos,
    run_command,
    write_half_coverage_subtitles,
)
from pipeline.cache.format import get_frames_shard, get_movie_shard
from pipeline.encoders.backbone.registry import download_weights
from pipeline.encoders.movie_frames import decode_clip_samples
from pipeline.extract import extract
from pipeline.media.decoding.pool import DecoderPool
from pipeline.media.geometry import Preprocessing
from pipeline.media.probe import probe_video
from pipeline.records import MediaFile

LONG_MOVIE_SECONDS = 1200
DECODED_SECONDS_BY_HEIGHT = {720: 40, 1080: 10, 2160: 10}
TIMESTAMP_TOLERANCE = 1e-3  # in seconds


@dataclass(frozen=True)
class FrameStatistics:
    """A summary of the `frames` shards of a cache."""

    frame_count: int
    distinct_count: int  # of the frames that the backbone had to compute
    precisions: str  # the number of shards in each precision


def measure_speed(inputs: Inputs) -> Iterator[Row]:
    """Time `features` against the plain loop, with and without the start-up of each."""
    assert inputs.films
    weights_path = write_resnet152_weights(inputs.scratch_directory)
    video_paths = list_videos(inputs.films)
    baseline, batch_size = _run_plain_loop(weights_path, video_paths)
    loop_seconds = float(baseline.output)
    subtitled_directory = _create_directory(inputs.scratch_directory)
    for video_path in video_paths:
        shutil.copy(video_path, subtitled_directory)
        write_half_coverage_subtitles(subtitled_directory / f"{video_path.stem}.srt", probe_video(video_path).duration)
    startup_seconds = _measure_startup(inputs.scratch_directory)

    def format_row(workload: str, seconds: float, baseline_seconds: float) -> Row:
        baseline_cell = f"{baseline_seconds:.1f} s (batch {batch_size})"
        return workload, f"{seconds:.1f} s", baseline_cell, f"{baseline_seconds / seconds:.2f}×"

    for name, data_directory, flags in (
        ("all frames", inputs.films, ["--all-frames"]),
        ("half covered by subtitles", subtitled_directory, []),
    ):
        cache_directory = _create_directory(inputs.scratch_directory)
        seconds = run_command([*_build_command(data_directory, cache_directory, weights_path), *flags]).seconds
        statistics = _read_statistics(cache_directory)
        details = f"{statistics.frame_count} frames, {statistics.distinct_count} distinct, {statistics.precisions}"
        yield format_row(f"{name} ({details}), excluding start-up", seconds - startup_seconds, loop_seconds)
        yield format_row("the same, whole process", seconds, baseline.seconds)
    yield "start-up: a movie of one frame", f"{startup_seconds:.1f} s", f"{baseline.seconds - loop_seconds:.1f} s", ""
    yield "ceiling: the backbone alone", f"{measure_backbone_throughput(weights_path):.1f} frames/s", "", ""


def measure_long_movie(inputs: Inputs) -> Iterator[Row]:
    """Compare the throughput on a loop of the first movie, half covered by subtitles, with the backbone's."""
    assert inputs.films
    video_path = list_videos(inputs.films)[0]
    loop_count = math.ceil(LONG_MOVIE_SECONDS / probe_video(video_path).duration)
    data_directory = _write_looped_movie(inputs.scratch_directory, video_path, loop_count)
    yield from _compare_with_backbone("a long movie", inputs.scratch_directory, data_directory)


def measure_short_clips(inputs: Inputs) -> Iterator[Row]:
    """Compare the throughput on all of --clips with the backbone's."""
    assert inputs.clips
    yield from _compare_with_backbone(
        f"{len(list_videos(inputs.clips))} short clips", inputs.scratch_directory, inputs.clips
    )


def measure_decoding(inputs: Inputs) -> Iterator[Row]:
    """Time decoding alone on upscaled copies of the first movie. It uses all cores, as it does for a GPU."""
    assert inputs.films
    source_path = list_videos(inputs.films)[0]
    for height, duration in DECODED_SECONDS_BY_HEIGHT.items():
        video_path = inputs.scratch_directory / f"{height}.mp4"
        scaled = ffmpeg.input(source_path, t=duration)["V:0"].filter("scale", height * 16 // 9, height)
        scaled.output(str(video_path), preset="veryfast", g=48).run(quiet=True)
        frame_count, baseline_seconds = _time_plain_decoding(video_path)
        seconds = _time_parallel_decoding(video_path, frame_count)
        yield (
            f"decoding {height}p H.264, {duration} s",
            f"{frame_count / seconds:.0f} frames/s",
            f"{frame_count / baseline_seconds:.0f} frames/s",
            f"{baseline_seconds / seconds:.1f}×",
        )


def measure_accuracy(inputs: Inputs) -> Iterator[Row]:
    """Compare the subshots of --precision auto with torchvision's and with fp32. It downloads ResNet-50's weights."""
    assert inputs.films
    model = plain_loop.create_model("resnet50", safetensors.torch.load_file(download_weights("resnet50")))
    auto_cache = inputs.scratch_directory / "auto"
    fp32_cache = inputs.scratch_directory / "fp32"
    extract(inputs.films, auto_cache, backbone="resnet50", precision="auto")
    extract(inputs.films, fp32_cache, backbone="resnet50", precision="fp32")
    for video_path in list_videos(inputs.films):
        key = video_path.relative_to(inputs.films).with_suffix("").as_posix()
        with (
            h5py.File(auto_cache / get_frames_shard(key)) as frames_shard,
            h5py.File(auto_cache / get_movie_shard(key)) as auto_shard,
            h5py.File(fp32_cache / get_movie_shard(key)) as fp32_shard,
        ):
            workload = f"{key}, {frames_shard.attrs['precision']}, {auto_shard['embedding'].shape}"
            actual = torch.from_numpy(auto_shard["visual"][:])
            references = {
                "torchvision": _compute_reference_subshots(model, video_path, auto_shard),
                "--precision fp32": fp32_shard["visual"][:],
            }
        for name, expected in references.items():
            min_cosine = torch.cosine_similarity(actual, torch.from_numpy(expected)).min()
            yield f"{workload}: lowest subshot cosine", f"{min_cosine:.4f}", name, ""


def measure_memory(inputs: Inputs) -> Iterator[Row]:
    """Compare the peak memory for the first movie with that for ten loops of it."""
    assert inputs.films
    video_path = list_videos(inputs.films)[0]
    weights_path = write_resnet152_weights(inputs.scratch_directory)

    def measure_peak_gigabytes(loop_count: int) -> float:
        data_directory = _write_looped_movie(inputs.scratch_directory, video_path, loop_count)
        command = _build_command(data_directory, _create_directory(inputs.scratch_directory), weights_path)
        return run_command(command, watch_memory=True).gigabytes

    short_peak = measure_peak_gigabytes(1)
    long_peak = measure_peak_gigabytes(10)
    workload = "peak memory of extraction: a movie ten times as long, and the movie"
    yield workload, f"{long_peak:.2f} GB", f"{short_peak:.2f} GB", f"{long_peak / short_peak:.2f}×"


def write_resnet152_weights(scratch_directory: Path) -> Path:
    """Return the path of seeded random weights, written on first use. They are as costly as pretrained ones.

    Each block's last batch norm has a small gain, as after training. Otherwise the activations would overflow fp16.
    `--precision auto` validates these weights like any others, so the rows report the precision that it selected.
    """
    path = scratch_directory / "resnet152.pt"
    if not path.exists():
        torch.manual_seed(0)
        state_dict = torchvision.models.resnet152().state_dict()
        for key, value in state_dict.items():
            if key.endswith("bn3.weight"):
                value.mul_(0.2)
        torch.save(state_dict, path)
    return path


def _create_directory(scratch_directory: Path) -> Path:
    return Path(tempfile.mkdtemp(dir=scratch_directory))


def _build_command(data_directory: Path, cache_directory: Path, weights_path: Path) -> list[object]:
    return [*CLI_COMMAND, "features", data_directory, "--cache", cache_directory, "--weights", weights_path]


def _compare_with_backbone(name: str, scratch_directory: Path, data_directory: Path) -> Iterator[Row]:
    weights_path = write_resnet152_weights(scratch_directory)
    cache_directory = _create_directory(scratch_directory)
    command = _build_command(data_directory, cache_directory, weights_path)
    total_seconds, backbone_rate = run_interleaved(command, weights_path)
    statistics = _read_statistics(cache_directory)
    details = f"{statistics.distinct_count} distinct frames, {statistics.precisions}"
    for workload, seconds in (
        (f"{name} ({details}), whole process", total_seconds),
        ("the same, excluding start-up", total_seconds - _measure_startup(scratch_directory)),
    ):
        rate = statistics.distinct_count / seconds
        yield workload, f"{rate:.1f} frames/s", f"{backbone_rate:.1f} frames/s", f"{rate / backbone_rate:.1%}"


def _read_statistics(cache_directory: Path) -> FrameStatistics:
    frame_count = 0
    distinct_count = 0
    shard_counts = Counter[str]()  # by precision
    for path in cache_directory.glob("frames/**/*.h5"):
        with h5py.File(path) as shard:
            frame_count += len(shard["time"])
            distinct_count += len({row.tobytes() for row in shard["features"]})
            shard_counts[shard.attrs["precision"]] += 1
    precisions = " and ".join(f"{count} in {precision}" for precision, count in shard_counts.items())
    return FrameStatistics(frame_count, distinct_count, precisions)


@cache
def _measure_startup(scratch_directory: Path) -> float:
    """Return the seconds that `features` takes on a movie with one frame and one line."""
    data_directory = _create_directory(scratch_directory)
    source = ffmpeg.input(f"testsrc2=r={FPS}", f="lavfi", t=0.1)
    source.output(str(data_directory / "movie.mp4"), pix_fmt="yuv420p").run(quiet=True)
    (data_directory / "movie.srt").write_text("1\n00:00:00,000 --> 00:00:00,150\nOne line.\n")
    weights_path = write_resnet152_weights(scratch_directory)
    return run_command(_build_command(data_directory, _create_directory(scratch_directory), weights_path)).seconds


def _run_plain_loop(weights_path: Path, video_paths: list[Path]) -> tuple[CommandResult, int]:
    """Run the baseline with its best batch size, and return the result and that size."""
    command = [sys.executable, "-m", plain_loop.__name__, weights_path]
    # The size is selected in a new process too, because this one's allocator settings favour large batches.
    batch_size = int(run_command(command).output)
    return run_command([*command, batch_size, weights_path.with_name("plain.h5"), *video_paths]), batch_size


def _write_looped_movie(scratch_directory: Path, video_path: Path, loop_count: int) -> Path:
    """Return a new directory with `video_path` repeated `loop_count` times, and subtitles that cover half of it."""
    path = _create_directory(scratch_directory) / "loop.mp4"
    looped = ffmpeg.input(video_path, stream_loop=loop_count - 1)["V:0"]
    rotated = looped.filter("hue", h="t/2")  # so that no frame repeats
    rotated.output(str(path), preset="ultrafast", g=48, coder=1, bf=2).run(quiet=True)
    write_half_coverage_subtitles(path.with_suffix(".srt"), probe_video(path).duration)
    return path.parent


def _time_plain_decoding(video_path: Path) -> tuple[int, float]:
    """Return the number of sampled frames, and the seconds that the baseline takes to decode and transform them."""
    start_time = time.perf_counter()
    frame_count = sum(1 for _ in map(plain_loop.TRANSFORM, plain_loop.decode_frames(video_path)))
    return frame_count, time.perf_counter() - start_time


def _time_parallel_decoding(video_path: Path, frame_count: int) -> float:
    start_time = time.perf_counter()
    video = probe_video(video_path)
    with closing(DecoderPool(CPU_COUNT)) as decoders:
        sources = [
            decode_clip_samples(MediaFile(video_path), video, samples, FPS, Preprocessing(), decoder)
            for samples, decoder in decoders.split_samples(video, np.arange(frame_count))
        ]
        deque(decoders.run_decoders(sources), maxlen=0)
    return time.perf_counter() - start_time


def _compute_reference_subshots(model: torch.nn.Module, video_path: Path, movie_shard: h5py.File) -> np.ndarray:
    """Return the mean of the baseline's frame features over each line of `movie_shard`."""
    features = plain_loop.embed_video(model, video_path, batch_size=4)
    timestamps = np.arange(len(features)) / FPS + TIMESTAMP_TOLERANCE
    spans = zip(movie_shard["start"], movie_shard["end"], strict=True)
    return np.stack([features[(timestamps >= start) & (timestamps < end)].mean(0) for start, end in spans])
