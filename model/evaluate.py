"""`rwmn-cli evaluate`: a saved run's accuracy on a held-out split."""

import time
from pathlib import Path

from model.evaluation.accuracy import Outcome
from model.evaluation.result import Result
from model.training.custom_model import ModelSpecs, wrap_errors
from model.training.held_out import HeldOutSplit
from model.training.runs import Run
from pipeline.runtime.devices import resolve_devices


def evaluate(
    run: str | Path,
    cache: str | Path | None = None,
    split: str | None = None,
    device: str = "auto",
    model: ModelSpecs = None,
    reader: str | Path | None = None,
) -> Result:
    """Return the score of the run in the directory `run`. `cache` and `split` default to those that `train` used.

    `model` is the class, or `FILE.py:Class`, of a custom model. `reader` is the new location of the run's language
    model, if that has moved.
    """
    start_time = time.monotonic()
    _, result, _ = load_and_score_run(run, cache, split, device, model, reader)
    return result.attach_run(run, start_time)


def load_and_score_run(
    run_directory: str | Path,
    cache: str | Path | None,
    split: str | None = None,
    device: str = "auto",
    model: ModelSpecs = None,
    reader: str | Path | None = None,
) -> tuple[Run, Result, list[Outcome]]:
    """Return the loaded run, its score on `split`, and each question's outcome."""
    run = Run.load(run_directory, cache, model, reader, resolve_devices(device)[0])
    with wrap_errors(run.custom_model.file if run.custom_model else None):
        result, outcomes = HeldOutSplit(run, split).score(run.corpus.context.create_device_cache())
    return run, result, outcomes
