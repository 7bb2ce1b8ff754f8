"""The time of planning: for a large data set, and for a cache that is up to date."""

import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.tools import CLI_COMMAND, Inputs, Row, run_command, write_half_coverage_subtitles
from pipeline.cache.reader import Cache

CLIP_SECONDS = 75  # as in TVQA
REPEAT_COUNT = 3


def measure_dry_run_scaling(inputs: Inputs) -> Iterator[Row]:
    """Time a dry run on 2,500 and on 25,000 clips, each with subtitles and a question."""
    small_seconds = _time_dry_run(inputs.scratch_directory, 2_500)
    large_seconds = _time_dry_run(inputs.scratch_directory, 25_000)
    workload = "--dry-run: 25,000 new videos, and 2,500"
    yield workload, f"{large_seconds:.1f} s", f"{small_seconds:.1f} s", f"{large_seconds / small_seconds:.1f}×"


def measure_idle_commands(inputs: Inputs) -> Iterator[Row]:
    """Time the commands that have almost nothing to compute, against the import of torch."""
    cache = inputs.scratch_directory / "movieqa"
    run_directory = inputs.scratch_directory / "ask"
    vectors_path = inputs.scratch_directory / "vectors.txt"
    vectors_path.write_text(f"the {' '.join(['0.1'] * 300)}\n")
    run_command([*CLI_COMMAND, "features", inputs.movieqa, "--cache", cache, "--vectors", vectors_path])
    run_command([*CLI_COMMAND, "train", "--cache", cache, "--model", "matcher", "--epochs", 0, "--out", run_directory])
    movie_key = Cache(cache).questions[0].movie
    commands: dict[str, list[object]] = {
        "--help": ["--help"],
        "status": ["status", "--cache", cache],
        "features, with nothing to do": ["features", "--cache", cache],
        "ask": ["ask", run_directory, "--movie", movie_key, "Who is the thief?", "--answer", "Ann", "--answer", "Bob"],
    }
    baseline_seconds = _time_fastest_run([sys.executable, "-c", "import torch"])
    for name, arguments in commands.items():
        seconds = _time_fastest_run([*CLI_COMMAND, *arguments])
        yield name, f"{seconds:.2f} s", f"{baseline_seconds:.2f} s (import torch)", f"{seconds / baseline_seconds:.2f}×"


def _time_dry_run(scratch_directory: Path, clip_count: int) -> float:
    data_directory = scratch_directory / f"clips-{clip_count}"
    data_directory.mkdir()
    template_path = scratch_directory / "CLIP.srt"
    write_half_coverage_subtitles(template_path, CLIP_SECONDS)
    template = template_path.read_text()
    for index in range(clip_count):
        (data_directory / f"{index}.mp4").write_text(str(index))  # a dry run does not open new videos
        (data_directory / f"{index}.srt").write_text(template.replace(template_path.stem, f"clip {index}"))
    questions = [
        {"movie": index, "question": "Who?", "answers": ["Ann", "Bob"], "answer": 0} for index in range(clip_count)
    ]
    (data_directory / "qa.json").write_text(json.dumps(questions))
    return run_command(
        [*CLI_COMMAND, "features", data_directory, "--cache", scratch_directory / "dry-run", "--dry-run"]
    ).seconds


def _time_fastest_run(command: Sequence[object]) -> float:
    return min(run_command(command).seconds for _ in range(REPEAT_COUNT))
