"""`rwmn-cli train`: trains a model on a feature cache, scores it on the held-out split, and saves the run."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from model.data.context import RunContext
from model.data.corpus import Corpus
from model.data.tasks import load_corpus
from model.evaluate import evaluate
from model.evaluation.result import Result
from model.registry import MODELS
from model.training.config import Options, plan_run
from model.training.cross_validation import ensure_reproducibility, fit_folds
from model.training.custom_model import load_custom_model, wrap_errors
from model.training.held_out import HeldOutSplit
from model.training.run_directory import choose_run_directory, has_completed_run, lock_run_directory, save_run
from model.training.runs import Run
from pipeline.cache.reader import Cache
from pipeline.runtime.devices import resolve_devices


def train(cache: str | Path | Cache = "features", keep_finished: bool = False, **flags: Any) -> Result:
    """Train and save a run, and return its score on the held-out split. `flags` are the fields of `Options`.

    Interrupted training resumes from its checkpoints. With `keep_finished`, a completed run of the same configuration
    in the output directory is evaluated and not trained again.
    """
    start_time = time.monotonic()
    options = Options(**flags)
    context = RunContext(resolve_devices(options.device)[0], options.memory)
    custom_model = load_custom_model(options.model)
    corpus = _load_training_corpus(cache, options, context)
    with wrap_errors(custom_model.file if custom_model else None):
        record = plan_run(corpus, options, custom_model)
        run_directory = Path(options.out or choose_run_directory(record))
        if keep_finished and has_completed_run(run_directory, record):
            return evaluate(run_directory, corpus.cache.path, device=options.device, model=options.model)

        run = Run.create(record, corpus, custom_model, run_directory)
        held_out_split = HeldOutSplit(run)  # raises before training if there is nothing to score
        tensor_cache = context.create_device_cache()
        with lock_run_directory(run_directory, record, options.force), ensure_reproducibility(context.device):
            fit_folds(run, tensor_cache, run_directory, options.progress)
            result, outcomes = held_out_split.score(tensor_cache)
            result = result.attach_run(run_directory, start_time)
            record.metrics = asdict(result)
            save_run(run_directory, record, run.weights, outcomes)
    return result


def _load_training_corpus(cache: str | Path | Cache, options: Options, context: RunContext) -> Corpus:
    if not isinstance(cache, Cache):
        cache = Cache(cache)
    registry_entry = MODELS.get(options.model) if isinstance(options.model, str) else None
    allows_video = registry_entry is None or registry_entry.uses_video
    return load_corpus(cache, options.task, allows_video, context=context)
