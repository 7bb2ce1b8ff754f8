"""The benchmarks' inputs and result rows, and the measurement of a command's time and peak memory."""

import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pysubs2

CLI_COMMAND = [sys.executable, "-m", "cli"]
EPISODE_LINE_COUNT = 300
MOVIE_LINE_COUNT = 1558  # MovieQA's mean
MEMORY_POLL_SECONDS = 0.1
CUE_MILLISECONDS = 2500

type Row = tuple[str, str, str, str]  # the workload, this project's result, the baseline's, and their ratio


@dataclass(frozen=True)
class Inputs:
    """A temporary directory, and the value of each command-line option."""

    scratch_directory: Path
    films: Path | None
    movieqa: Path | None
    stories: Path | None
    clips: Path | None
    recordings: Path | None
    speech_model: str | None


@dataclass(frozen=True)
class CommandResult:
    seconds: float
    gigabytes: float  # the peak resident memory of the process and its descendants, or 0 without `watch_memory`
    output: str


def format_timing_row(workload: str, seconds: float, baseline_seconds: float) -> Row:
    speedup = baseline_seconds / seconds
    return workload, f"{1000 * seconds:.1f} ms", f"{1000 * baseline_seconds:.0f} ms", f"{speedup:.1f}×"


def run_command(command: Sequence[object], watch_memory: bool = False) -> CommandResult:
    """Run and measure `command`. If it fails, exit with its standard error."""
    start_time = time.perf_counter()
    peak_bytes = 0
    with psutil.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        while True:
            try:
                stdout, stderr = process.communicate(timeout=MEMORY_POLL_SECONDS if watch_memory else None)
                break
            except subprocess.TimeoutExpired:
                with suppress(psutil.Error):
                    peak_bytes = max(peak_bytes, _measure_resident_bytes(process))
        if process.returncode:
            raise SystemExit(stderr)
    return CommandResult(time.perf_counter() - start_time, peak_bytes / 1e9, stdout)


def _measure_resident_bytes(root: psutil.Process) -> int:
    # Between fork and exec, a child has its parent's command line and memory, which must be counted once.
    processes = [root, *root.children(recursive=True)]
    bytes_by_command = {tuple(process.cmdline()): process.memory_info().rss for process in processes}
    return sum(bytes_by_command.values())


def list_videos(directory: Path) -> list[Path]:
    from pipeline.datasets import read_dataset
    from pipeline.records import Movie

    movies = [movie for movie in read_dataset(directory).movies.values() if isinstance(movie, Movie)]
    return [media_file.path for movie in movies for media_file in movie.media_files]


def write_half_coverage_subtitles(path: Path, seconds: float) -> None:
    """Write subtitles that cover half of `seconds`. Each cue includes the file's stem, to prevent deduplication."""
    subtitles = pysubs2.SSAFile()
    start_times = range(0, int(seconds * 1000) - CUE_MILLISECONDS, 2 * CUE_MILLISECONDS)
    for index, start in enumerate(start_times):
        text = f"Line {index} of {path.stem}."
        subtitles.append(pysubs2.SSAEvent(start=start, end=start + CUE_MILLISECONDS, text=text))
    subtitles.save(str(path))
