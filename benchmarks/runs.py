"""The duration of cross-validation, of `compare` and of deduplication, relative to that of `import torch`."""

import random
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.search import time_torch_import
from benchmarks.tools import CLI_COMMAND, Inputs, Row, run_command
from model.compare import compare
from model.data.deduplication import hash_texts, propagate_to_duplicates
from model.evaluation.accuracy import Outcome
from model.evaluation.verdict import CONTROL_LABELS
from model.training.record import RECORD_FILE, RunRecord, serialize_outcomes, serialize_record
from pipeline.extract import extract
from pipeline.records import Question
from pipeline.runtime.digests import hash_file

# The numbers of runs, questions and movies.
COMPARISON_SIZES = ((2, 1500, 42), (6, 25_000, 3000))
QUESTION_WORDS = ("Who", "Why", "What", "How")
CHOICE_COUNT = 5

CLIP_COUNT = 25_000
LINES_PER_CLIP = 20
COMMON_LINE_COUNT = 30
RARE_LINE_COUNT = 10**12


def measure_cross_validation(inputs: Inputs) -> Iterator[Row]:
    cache = inputs.scratch_directory / "five-folds"
    summary = extract(inputs.movieqa, cache)
    assert summary.ok
    baseline_seconds = time_torch_import()
    for model in ("rwmn", "dmn+", "matcher"):
        flags = [
            "--model",
            model,
            "--task",
            "subtitles",
            "--folds",
            5,
            "--out",
            inputs.scratch_directory / f"five-{model}",
        ]
        seconds = run_command([*CLI_COMMAND, "train", "--cache", cache, *flags]).seconds
        yield _format_row(f"`{model}`, five folds on MovieQA's subtitles with controls", seconds, baseline_seconds)


def measure_comparison(inputs: Inputs) -> Iterator[Row]:
    baseline_seconds = time_torch_import()
    for run_count, question_count, movie_count in COMPARISON_SIZES:
        run_directories = [inputs.scratch_directory / f"compare-{run_count}-{index}" for index in range(run_count)]
        for seed, directory in enumerate(run_directories):
            _write_random_run(directory, question_count, movie_count, seed)
        description = f"{run_count} runs of {question_count:,} questions, by type"

        start_time = time.perf_counter()
        compare(run_directories, by="type")
        yield _format_row(f"`compare()`, {description}", time.perf_counter() - start_time, baseline_seconds)

        process_seconds = run_command([*CLI_COMMAND, "compare", *run_directories, "--by", "type"]).seconds
        yield _format_row(f"`rwmn-cli compare`, {description}", process_seconds, baseline_seconds)


def measure_deduplication(_inputs: Inputs) -> Iterator[Row]:
    """Every third line is one of COMMON_LINE_COUNT phrases, so most pairs of clips share a line."""
    baseline_seconds = time_torch_import()
    generator = random.Random(0)
    population_sizes = [RARE_LINE_COUNT if index % 3 else COMMON_LINE_COUNT for index in range(LINES_PER_CLIP)]
    signatures = []
    for clip_index in range(CLIP_COUNT):
        lines = [str(generator.randrange(size)) for size in population_sizes]
        signatures.append((hash_texts([str(clip_index)]), hash_texts(lines)))

    start_time = time.perf_counter()
    propagate_to_duplicates(signatures, [clip_index % 2 for clip_index in range(CLIP_COUNT)])
    description = f"finding duplicates among {CLIP_COUNT:,} clips of {LINES_PER_CLIP} lines"
    yield _format_row(description, time.perf_counter() - start_time, baseline_seconds)


def _format_row(description: str, seconds: float, baseline_seconds: float) -> Row:
    return (
        f"{description}, against `import torch`",
        f"{seconds:.2f} s",
        f"{baseline_seconds:.2f} s",
        f"{seconds / baseline_seconds:.1f}× as long",
    )


def _write_random_run(directory: Path, question_count: int, movie_count: int, seed: int) -> None:
    """Write a run with random outcomes and no weights, which `compare` does not read."""
    generator = random.Random(seed)
    outcomes = [_create_random_outcome(index, str(index % movie_count), generator) for index in range(question_count)]
    directory.mkdir()
    outcomes_path = directory / "outcomes"
    outcomes_path.write_bytes(serialize_outcomes(outcomes))
    record = RunRecord(
        model="matcher",
        task="plot",
        sources=[],
        settings={},
        training={"recipe": "default"},
        cache="",
        cache_fingerprint="",
        features={},
        provenance={},
        content_digests={},
        metrics={"notes": []},
        network={"model": "matcher", "recipe": "default"},
    )
    record.outcomes_digest = hash_file(outcomes_path)
    outcomes_path.rename(directory / record.outcomes_file)
    (directory / RECORD_FILE).write_bytes(serialize_record(record))


def _create_random_outcome(index: int, key: str, generator: random.Random) -> Outcome:
    text = f"{QUESTION_WORDS[index % len(QUESTION_WORDS)]} is it that happens in scene {index}?"
    choices = [f"The choice number {choice_index} of {index}" for choice_index in range(CHOICE_COUNT)]
    label = 0
    answer = generator.randrange(CHOICE_COUNT)
    return Outcome(
        key=key,
        question=Question(str(index), key, text, choices, label),
        answer=answer,
        probabilities=[generator.random() for _ in choices],
        credit=float(answer == label),
        controls=dict.fromkeys(CONTROL_LABELS, 0.0),
        seed=0,
    )
