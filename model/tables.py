"""`rwmn-cli tables`: reproduces Tables 2 to 4 of the RWMN paper, for the tasks that a cache supports."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from model.base import load_model_class
from model.data.tasks import list_available_tasks
from model.evaluation.result import DEFAULT_RECIPE
from model.reporting.paper_tables import PaperRow, PaperTables, create_paper_rows
from model.train import train
from model.training.splits import TooFewMoviesError
from pipeline.cache.reader import Cache
from pipeline.errors import RwmnError


def reproduce(
    cache: str | Path = "features",
    tables: Sequence[int] = (),
    out: str | Path = "runs/tables",
    bag: int = 30,
    ensemble: int = 20,
    recipe: str = DEFAULT_RECIPE,
    **flags: Any,
) -> PaperTables:
    """Train one run under `out` for each row of `tables` (by default all), and return the results with the paper's.

    Completed runs are reused. `bag` and `ensemble` are the model counts of those two rows, and `flags` are passed to
    `train`. A model without `recipe` uses its default. With `progress=True`, each finished row is printed to stderr.
    """
    feature_cache = Cache(cache)
    available_tasks = list_available_tasks(feature_cache)
    rows = [row for row in create_paper_rows(bag, ensemble) if not tables or row.table in tables]
    if not any(row.task in available_tasks for row in rows):
        raise RwmnError(f"{cache} supports no task of those tables. Its tasks are: {', '.join(available_tasks)}.")
    for row in rows:
        model_class = load_model_class(row.flags["model"], recipe)
        row.flags["recipe"] = recipe if recipe in model_class.recipes else DEFAULT_RECIPE
        if row.task in available_tasks:
            _train_row(row, feature_cache, Path(out), flags)
        else:
            row.skipped = f"the cache has no {row.task}"
        if flags.get("progress"):
            print(row.format_progress_line(), file=sys.stderr, flush=True)
    return PaperTables(rows)


def _train_row(row: PaperRow, cache: Cache, output_directory: Path, flags: dict[str, Any]) -> None:
    """Set `row.result`, or `row.skipped` if the task has too few movies."""
    run_name = "-".join([*row.name.split(), row.task])
    run_directory = output_directory / f"table{row.table}" / run_name
    try:
        row.result = train(cache, keep_finished=True, task=row.task, out=run_directory, **flags | row.flags)
    except TooFewMoviesError as error:
        row.skipped = str(error)
