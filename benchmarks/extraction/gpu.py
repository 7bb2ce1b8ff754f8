"""The GPU benchmarks, after a comparison of the GPU's features with the CPU's. All inputs are generated."""

import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import ffmpeg
import h5py
import torch
from dask.system import CPU_COUNT

from benchmarks import training
from benchmarks.extraction import frames
from benchmarks.extraction.ceiling import measure_backbone_throughput
from benchmarks.tools import Inputs, Row
from pipeline.cache.format import get_frames_shard
from pipeline.extract import extract
from pipeline.runtime.devices import resolve_devices

MOVIE_KEY = "movie"
TIMED_MOVIE_SECONDS = min(1200, 75 * CPU_COUNT)  # the CPU must encode the movie, and decode it
VERIFIED_MOVIE_SECONDS = 4
MIN_COSINES = {"fp32": 0.999999, "fp16": 0.999, "bf16": 0.99, "auto": 0.999}  # of each frame, with the CPU's fp32
TESTS_DIRECTORY = Path(__file__).parents[2] / "tests"


def run_gpu_benchmarks(inputs: Inputs) -> Iterator[Row]:
    """Verify the GPU's results, and then time extraction and training on it."""
    device = resolve_devices("auto")[0]
    if device.type != "cuda":
        yield "gpu", "needs a CUDA GPU", "", ""
        return
    device_description = f"{torch.cuda.device_count()} × {torch.cuda.get_device_name(device)}"
    yield "device", device_description, f"torch {torch.__version__}", ""
    weights_path = frames.write_resnet152_weights(inputs.scratch_directory)
    yield from _verify_features(inputs.scratch_directory, weights_path)
    yield _run_gpu_tests()

    for precision in ("fp32", "fp16"):
        rate = measure_backbone_throughput(weights_path, precision)
        yield f"the backbone alone, {precision}", f"{rate:.0f} frames/s", "", ""
    data_directory = inputs.scratch_directory / "gpu-timed"
    _write_movie(data_directory, TIMED_MOVIE_SECONDS)
    for benchmark in (frames.measure_speed, training.measure_rwmn_step, training.measure_dmn_step):
        yield from benchmark(replace(inputs, films=data_directory))


def _verify_features(scratch_directory: Path, weights_path: Path) -> Iterator[Row]:
    """Compare the GPU's features in each precision with the CPU's. Exit if they are below MIN_COSINES."""
    data_directory = scratch_directory / "gpu-verified"
    _write_movie(data_directory, VERIFIED_MOVIE_SECONDS)

    def extract_features(device: str, precision: str) -> torch.Tensor:
        cache = scratch_directory / f"{device}-{precision}"
        summary = extract(
            data_directory, cache, stages=["frames"], weights=weights_path, device=device, precision=precision
        )
        if not summary.ok:
            sys.exit("\n".join(summary.failures))
        with h5py.File(cache / get_frames_shard(MOVIE_KEY)) as shard:
            return torch.from_numpy(shard["features"][:]).double()

    expected = extract_features("cpu", "fp32")
    for precision, min_cosine in MIN_COSINES.items():
        cosine = torch.cosine_similarity(extract_features("cuda", precision), expected).min()
        yield f"lowest cosine of a frame with the CPU's, {precision}", f"{cosine:.7f}", f"at least {min_cosine}", ""
        if cosine.isnan() or cosine < min_cosine:
            sys.exit(f"In {precision}, the GPU's features have a cosine of {cosine:.7f} with the CPU's.")


def _run_gpu_tests() -> Row:
    """Run the tests that need a GPU. Exit if any fails."""
    command = [sys.executable, "-m", "pytest", "-q", "-k", "cuda or gpu", str(TESTS_DIRECTORY)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stdout + result.stderr)
    return "the tests of backbones and models on the GPU", result.stdout.splitlines()[-1], "", ""


def _write_movie(directory: Path, seconds: int) -> None:
    """Create `directory` with one movie of 720p H.264, in which every frame is distinct."""
    directory.mkdir()
    source = ffmpeg.input("testsrc2=s=1280x720:r=25", f="lavfi", t=seconds)
    source.output(str(directory / f"{MOVIE_KEY}.mp4"), preset="superfast", g=48, pix_fmt="yuv420p").run(quiet=True)
