"""The training step time of the papers' RWMN and DMN+, the alignment of attention, and peak training memory."""

import json
import random
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.tools import (
    CLI_COMMAND,
    EPISODE_LINE_COUNT,
    MOVIE_LINE_COUNT,
    Inputs,
    Row,
    format_timing_row,
    run_command,
    write_half_coverage_subtitles,
)
from model.inference.attention import compute_attention
from model.networks.paper.dmn import PaperDMN
from model.networks.paper.rwmn import PAPER_READ, PAPER_WRITE, PaperRWMN
from model.train import train
from model.training.runs import Run
from pipeline.extract import extract
from pipeline.runtime.allocator import retain_freed_memory
from pipeline.runtime.devices import resolve_devices
from tests.model.reference import run_paper_dmn, run_paper_rwmn

BATCH_SIZE = 32
CHOICE_COUNT = 5
WORDS_PER_TEXT = 10
WORD_WIDTH = 300
VIDEO_WIDTH = 4096
TOP_FACTS = 32

MEMORY_BUDGET_GB = 0.17  # about 100 stories of FILM_LINES lines
MOVIE_COUNTS = (150, 600)
SECONDS_PER_LINE = 5  # in the generated subtitles


def measure_rwmn_step(_inputs: Inputs) -> Iterator[Row]:
    """Time a training step of the paper's RWMN against its reference implementation."""
    for task, line_count in (("video", EPISODE_LINE_COUNT), ("video", MOVIE_LINE_COUNT), ("text", MOVIE_LINE_COUNT)):
        story_width = VIDEO_WIDTH if task == "video" else WORD_WIDTH
        model = PaperRWMN(story_width, WORD_WIDTH, [PAPER_WRITE], [PAPER_READ], query_memory=True, tuned=False)
        story = torch.randn(line_count, story_width)
        questions = torch.randn(BATCH_SIZE, WORD_WIDTH)
        choices = torch.randn(BATCH_SIZE, CHOICE_COUNT, WORD_WIDTH)
        batch = [story, questions, choices]
        seconds = _time_step(model, model, batch, repeat_count=40)
        description = f"the paper's RWMN step, {task}, {line_count:,} lines, against the reference implementation"

        reference = partial(run_paper_rwmn, model, write_once=False)
        yield format_timing_row(description, seconds, _time_step(model, reference, batch, repeat_count=1))

        reference = partial(run_paper_rwmn, model, write_once=True)
        reference_seconds = _time_step(model, reference, batch, repeat_count=3)
        yield format_timing_row(f"{description}, its memory written once per movie", seconds, reference_seconds)


def measure_dmn_step(_inputs: Inputs) -> Iterator[Row]:
    """Time a training step of the paper's DMN+, with and without --top-facts, against its reference implementation."""
    exact_model = _create_paper_dmn(top_facts=0)
    sparse_model = _create_paper_dmn(top_facts=TOP_FACTS)
    text_count = 1 + CHOICE_COUNT  # the question, then the choices
    word_counts = np.full((BATCH_SIZE, text_count), WORDS_PER_TEXT)
    for line_count in (EPISODE_LINE_COUNT, MOVIE_LINE_COUNT):
        story = torch.randn(line_count, VIDEO_WIDTH) / VIDEO_WIDTH**0.5
        words = torch.randn(BATCH_SIZE, text_count, WORDS_PER_TEXT, WORD_WIDTH) / WORD_WIDTH**0.5
        batch = [story, words, word_counts]
        reference_seconds = _time_step(exact_model, partial(run_paper_dmn, exact_model), batch, repeat_count=3)

        description = f"the paper's DMN+ step, {line_count:,} lines, against the reference implementation"
        yield format_timing_row(
            description, _time_step(exact_model, exact_model, batch, repeat_count=5), reference_seconds
        )

        sparse_seconds = _time_step(sparse_model, sparse_model, batch, repeat_count=9)
        yield format_timing_row(f"the same with --top-facts {TOP_FACTS}", sparse_seconds, reference_seconds)


def measure_attention_alignment(inputs: Inputs) -> Iterator[Row]:
    cache = inputs.scratch_directory / "five-folds"
    summary = extract(inputs.movieqa, cache)
    assert summary.ok
    for model in ("rwmn", "dmn+"):
        result = train(cache, model=model, task="plot", folds=5, out=inputs.scratch_directory / f"evidence-{model}")
        hit_rate, chance_rate = compute_alignment_rates(Run.load(result.run))
        description = f"`{model}`: the most attended plot line is an aligned one, against a random line"
        yield description, f"{hit_rate:.1%}", f"{chance_rate:.1%}", f"{hit_rate / chance_rate:.0f}×"


def compute_alignment_rates(trained_run: Run) -> tuple[float, float]:
    """Return how often a question's `plot_alignment` contains the most attended line, and a random line."""
    hits = []
    chance_rates = []
    for key, questions in trained_run.corpus.get_labelled_questions("train", "val").items():
        file_lines = list(map(int, trained_run.corpus.story(key).start))
        for question in questions:
            if not question.plot_alignment:
                continue
            weights = compute_attention(trained_run, key, question)  # (passes, lines)
            hits.append(weights is not None and file_lines[weights.mean(0).argmax()] in question.plot_alignment)
            chance_rates.append(len(set(file_lines) & set(question.plot_alignment)) / len(file_lines))
    return statistics.fmean(hits), statistics.fmean(chance_rates)


def measure_peak_memory(inputs: Inputs) -> Iterator[Row]:
    """Both of MOVIE_COUNTS exceed the memory budget, so their peaks should be similar."""
    generator = random.Random(0)
    data_directory = inputs.scratch_directory / "stories"
    data_directory.mkdir()
    cache = inputs.scratch_directory / "stories-cache"
    vectors_path = inputs.scratch_directory / "vectors.txt"
    vectors_path.write_text(f"line {' '.join(['0.1'] * WORD_WIDTH)}\n")
    flags = ["--cache", cache, "--out", inputs.scratch_directory / "run", "--epochs", 1, "--memory", MEMORY_BUDGET_GB]
    peak_gigabytes = []
    for movie_count in MOVIE_COUNTS:
        _write_synthetic_movies(data_directory, movie_count, generator)
        extract(data_directory, cache, vectors=vectors_path)
        peak_gigabytes.append(run_command([*CLI_COMMAND, "train", *flags], watch_memory=True).gigabytes)
    small_count, large_count = MOVIE_COUNTS
    small_peak, large_peak = peak_gigabytes
    description = f"peak memory of training, --memory {MEMORY_BUDGET_GB}: {large_count} movies, and {small_count}"
    yield description, f"{large_peak:.2f} GB", f"{small_peak:.2f} GB", f"{large_peak / small_peak:.2f}×"


def _create_paper_dmn(top_facts: int) -> PaperDMN:
    return PaperDMN(
        task="video",
        input_kind="rows",
        input_settings={"story_width": VIDEO_WIDTH, "word_width": WORD_WIDTH},
        hidden=128,
        dropout=0.0,
        fusion=True,
        attention_gru=True,
        update="relu",
        skip_connections=False,
        top_facts=top_facts,
    )


def _time_step(
    model: torch.nn.Module, forward: Callable[..., torch.Tensor], batch: list[Any], repeat_count: int
) -> float:
    """Return the median seconds of an Adam step on the parameters of `model`, with logits from `forward(*batch)`."""
    retain_freed_memory()  # as training does
    device = resolve_devices("auto")[0]
    batch = [value.to(device) if torch.is_tensor(value) else value for value in batch]
    optimizer = torch.optim.Adam(model.to(device).parameters(), lr=1e-5, fused=True)
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        optimizer.zero_grad()
        loss = -forward(*batch).log_softmax(1)[:, 0].mean()
        loss.backward()
        optimizer.step()
        loss.item()  # synchronizes with the device
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def _write_synthetic_movies(directory: Path, movie_count: int, generator: random.Random) -> None:
    """Write subtitles of about FILM_LINES lines, and one question with a random label, for each movie."""
    questions = []
    for index in range(movie_count):
        key = f"film{index}"
        write_half_coverage_subtitles(directory / f"{key}.srt", SECONDS_PER_LINE * MOVIE_LINE_COUNT)
        label = generator.randrange(2)
        questions.append({"movie": key, "question": "Which line?", "answers": ["1", "2"], "answer": label})
    (directory / "qa.json").write_text(json.dumps(questions))
