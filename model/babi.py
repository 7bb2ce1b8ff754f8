"""`--task all`: one run for each bAbI task, and the table of error rates that papers report."""

import math
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from model.data.open_answers import BabiCorpus
from model.data.tasks import list_available_tasks
from model.evaluate import evaluate
from model.evaluation.result import Result, Score
from model.registry import ALL_BABI_TASKS, BABI_TASKS
from model.train import train
from model.training.custom_model import load_custom_model
from model.training.record import RECORD_FILE
from pipeline.cache.reader import Cache
from pipeline.errors import RwmnError
from pipeline.runtime.escaping import escape_control_characters

MAX_PASSING_ERROR = 5.0  # percent; by the papers' convention, a task with a higher error rate has failed


@dataclass(kw_only=True)
class BabiResult(Score):
    """The error rate of each task, in percent. `accuracy` and `controls` are means over the tasks."""

    errors: dict[str, float]
    mean_error: float
    failed: list[str]  # tasks with an error rate above MAX_PASSING_ERROR
    skipped: list[str]  # tasks without a train file or without a test file
    untrained: list[str]  # tasks on which no epoch improved on the initial weights

    def __str__(self) -> str:
        lines = [f"{self.model_name}, errors {self.split_description}:"]
        lines += [f"{task:6}{error:5.1f}%" for task, error in self.errors.items()]
        lines.append(
            f"mean error {self.mean_error:.2f}% over {len(self.errors)} tasks; "
            f"failed (above {MAX_PASSING_ERROR:.0f}%): {', '.join(self.failed) or 'none'}"
        )
        if self.skipped:
            lines.append(f"skipped, for lack of a train or a test file: {', '.join(self.skipped)}")
        if self.untrained:
            lines.append(f"untrained: {', '.join(self.untrained)}")
        lines.append(f"runs: {self.run}/TASK ({self.seconds:.1f} s)")
        lines.append(self.verdict)
        return escape_control_characters("\n".join(lines))


def train_all(cache: str | Path = "features", out: str | Path | None = None, **flags: Any) -> BabiResult:
    """Train each task's run in `out`/TASK, and return the error rates. Completed runs are not trained again."""
    start_time = time.monotonic()
    feature_cache = Cache(cache)
    available_tasks = [task for task in list_available_tasks(feature_cache) if task in BABI_TASKS]
    task_splits = {(question.movie, question.split) for question in feature_cache.questions}
    tasks = [task for task in available_tasks if {(task, "train"), (task, "test")} <= task_splits]
    if not tasks:
        raise RwmnError(f"--task all is for bAbI, and {cache} has no task with a train and a test file.")
    skipped_tasks = [task for task in available_tasks if task not in tasks]

    model_name = _get_model_name(flags)
    default_directory = f"runs/{model_name}-all-{flags.get('recipe', 'default')}-{flags.get('seed', 0)}"
    output_directory = Path(out or default_directory)
    results = []
    for task in tasks:
        task_flags = flags | {"task": task, "out": output_directory / task}
        results.append(train(feature_cache, keep_finished=True, **task_flags))
    return _combine_results(results, skipped_tasks).attach_run(output_directory, start_time)


def evaluate_all(directory: str | Path, **flags: Any) -> BabiResult:
    """Return the error rates of the runs that `train_all` wrote to `directory`. `flags` are those of `evaluate`."""
    start_time = time.monotonic()
    results = [evaluate(run_directory, **flags) for run_directory in list_task_runs(directory)]
    return _combine_results(results, skipped_tasks=[]).attach_run(directory, start_time)


def list_task_runs(directory: str | Path) -> list[Path]:
    """Return the run directories that `train_all` wrote to `directory`."""
    return [Path(directory, task) for task in BABI_TASKS if Path(directory, task, RECORD_FILE).exists()]


def _get_model_name(flags: dict[str, Any]) -> str:
    if custom_model := load_custom_model(flags.get("model")):
        return custom_model.model_class.__name__
    return flags.get("model") or BabiCorpus.default_model


def _combine_results(results: list[Result], skipped_tasks: list[str]) -> BabiResult:
    errors = {result.task: round(100 - result.accuracy, 2) for result in results}
    mean_error = fmean(errors.values())
    controls = {name: round(fmean(result.controls[name] for result in results), 2) for name in results[0].controls}
    return BabiResult(
        model=results[0].model,
        recipe=results[0].recipe,
        task=ALL_BABI_TASKS,
        split=results[0].split,
        questions=sum(result.questions for result in results),
        accuracy=round(100 - mean_error, 2),
        interval=_combine_intervals(results, 100 - mean_error),
        verdict=_format_verdict(results),
        controls=controls,
        errors=errors,
        mean_error=round(mean_error, 2),
        failed=[task for task, error in errors.items() if error > MAX_PASSING_ERROR],
        skipped=skipped_tasks,
        untrained=[result.task for result in results if result.is_untrained],
    )


def _combine_intervals(results: list[Result], mean_accuracy: float) -> list[float]:
    """Return the confidence interval of `mean_accuracy`. The tasks are independent, so margins add in quadrature."""
    lower_margin = math.hypot(*(result.interval[0] - result.accuracy for result in results)) / len(results)
    upper_margin = math.hypot(*(result.interval[1] - result.accuracy for result in results)) / len(results)
    return [round(mean_accuracy - lower_margin, 2), round(mean_accuracy + upper_margin, 2)]


def _format_verdict(results: list[Result]) -> str:
    weak_tasks = [result.task for result in results if not result.beats_controls]
    summary = f"The model beats its best control on {len(results) - len(weak_tasks)} of {len(results)} tasks"
    if not weak_tasks:
        return f"{summary}."
    return f"{summary}; on {', '.join(weak_tasks)}, more --restarts or more questions usually help."
