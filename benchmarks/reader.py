"""The pretrained reader: its accuracy and cost as `--model reader`, and in `ask` without a run."""

import random
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks.search import (
    LARGE_CACHE_LINES,
    build_plot_cache,
    build_synthetic_cache,
    read_movieqa_questions,
    time_torch_import,
    time_warm_calls,
)
from benchmarks.tools import CLI_COMMAND, MOVIE_LINE_COUNT, Inputs, Row, run_command
from model.answer import ask
from model.train import train
from pipeline.cache.reader import Cache
from pipeline.extract import extract

SAMPLE_SIZE = 100
TIMED_QUESTION_COUNT = 6


def evaluate_on_movieqa(inputs: Inputs) -> Iterator[Row]:
    assert inputs.movieqa
    yield from _compare_with_matcher(inputs, inputs.movieqa, "plot", "subtitles")


def evaluate_on_stories(inputs: Inputs) -> Iterator[Row]:
    """Evaluate the reader on a directory of text stories with questions, such as MCTest or DREAM."""
    assert inputs.stories
    yield from _compare_with_matcher(inputs, inputs.stories, "plot")


def measure_ask_accuracy(inputs: Inputs) -> Iterator[Row]:
    """Ask a sample of MovieQA's val questions of all plots, of the correct movie's plot, and of a wrong one."""
    cache = build_plot_cache(inputs)
    val_questions = [question for question in read_movieqa_questions(inputs) if question["qid"].startswith("val")]
    questions = random.Random(0).sample(val_questions, min(SAMPLE_SIZE, len(val_questions)))
    keys = sorted({question["imdb_key"] for question in val_questions})

    outcomes = []
    for question in questions:
        text = question["question"]
        correct_key = question["imdb_key"]
        wrong_key = keys[keys.index(correct_key) - 1]
        reply = ask(None, None, text, question["answers"], cache)
        outcome = {
            "with choices and no --movie: the correct movie": reply.movie == correct_key,
            "the same: the correct choice": reply.best == question["correct_index"],
            "without choices: abstains on the correct movie": ask(None, correct_key, text, cache=cache).answer is None,
            "the same: abstains on a wrong movie": ask(None, wrong_key, text, cache=cache).answer is None,
        }
        outcomes.append(outcome)
    for metric in outcomes[0]:
        rate = fmean(outcome[metric] for outcome in outcomes)
        yield f"ask, {len(questions)} questions, {metric}", f"{rate:.0%}", "", ""


def measure_ask_latency(inputs: Inputs) -> Iterator[Row]:
    torch_seconds = time_torch_import()
    for line_count in (MOVIE_LINE_COUNT, LARGE_CACHE_LINES):
        cache, _ = build_synthetic_cache(inputs, line_count)
        # Each question quotes a line, so that retrieval always gives the reader a passage.
        lines = Cache(cache).read_story("subtitles", "movie0000").lines
        questions = [f"Who {line}?" for line in lines[:TIMED_QUESTION_COUNT]]
        cost = run_command([*CLI_COMMAND, "ask", "--cache", cache, questions[0]], watch_memory=True)
        yield (
            f"ask, {line_count:,} lines, no --movie: whole process, against `import torch`",
            f"{cost.seconds:.1f} s, {cost.gigabytes:.1f} GB",
            f"{torch_seconds:.2f} s",
            f"{torch_seconds / cost.seconds:.2f}×",
        )
        call_seconds = time_warm_calls(partial(ask, None, None, cache=cache), questions)
        yield "each further call in Python", f"{call_seconds:.2f} s", "", ""


def _compare_with_matcher(inputs: Inputs, data_directory: Path, *tasks: str) -> Iterator[Row]:
    dataset_name = data_directory.name
    cache = inputs.scratch_directory / f"{dataset_name}-reader"
    assert extract(data_directory, cache).ok
    for task in tasks:
        runs_directory = inputs.scratch_directory / f"{dataset_name}-{task}-runs"
        start_time = time.process_time()
        result = train(cache, model="reader", task=task, out=runs_directory / "reader")
        cpu_seconds = time.process_time() - start_time
        baseline = train(cache, model="matcher", task=task, out=runs_directory / "matcher")

        controls = ", ".join(f"{name.replace('_', ' ')} {value:.1f}" for name, value in result.controls.items())
        lower_bound, upper_bound = result.interval
        yield (
            f"reader, {dataset_name}, {task}, {result.questions:,} questions, against the matcher",
            f"{result.accuracy:.1f}% ({lower_bound:.1f} to {upper_bound:.1f}; {controls})",
            f"{baseline.accuracy:.1f}%",
            "",
        )
        label = "CPU-seconds a question, with loading, training and controls"
        yield label, f"{cpu_seconds / result.questions:.2f}", "", ""
