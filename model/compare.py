"""`rwmn-cli compare`: a table of runs, with a paired test for each pair."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from model.evaluation.accuracy import average_over_seeds
from model.evaluation.comparison import ScoredRun, align_outcomes, create_table, create_tables_by_type
from model.evaluation.result import Seeds
from model.reporting.comparison_tables import FILE_FORMATTERS, Comparison, is_comparison_file
from model.training.record import list_runs, read_outcomes, read_record
from pipeline.errors import RwmnError
from pipeline.runtime.atomic import check_replaceable, open_atomic

if TYPE_CHECKING:
    from model.training.custom_model import ModelSpecs


def compare(
    runs: Sequence[str | Path],
    by: str | None = None,
    out: str | Path | None = None,
    cache: str | Path | None = None,
    model: ModelSpecs = None,
    force: bool = False,
) -> Comparison:
    """Compare `runs`, and write the tables to `out`, a .csv or .tex file, if it is given.

    `by="type"` adds a table for each question type. `cache` and `model` apply only to runs without stored outcomes,
    which are evaluated again.
    """
    run_directories = _list_run_directories(runs)
    if by not in (None, "type"):
        raise RwmnError(f"--by {by}: expected type")
    output_path = Path(out) if out else None
    if output_path:
        if output_path.suffix.lower() not in FILE_FORMATTERS:
            raise RwmnError(f"--out {out}: expected a name that ends in .csv or .tex")
        check_replaceable(output_path, is_comparison_file, force)

    scored_runs = align_outcomes([_load_scored_run(directory, cache, model) for directory in run_directories])
    table = create_table(scored_runs)
    comparison = Comparison(table.runs, table.pairs, by_type=create_tables_by_type(scored_runs) if by else {})
    if output_path:
        format_file = FILE_FORMATTERS[output_path.suffix.lower()]
        with open_atomic(output_path) as file:
            file.write(format_file(comparison))
    return comparison


def _list_run_directories(runs: Sequence[str | Path]) -> list[Path]:
    if isinstance(runs, str | Path):
        runs = [runs]
    directories = [directory for run in runs for directory in list_runs(Path(run))]
    if not directories:
        raise RwmnError("No runs were given. Name the runs to compare.")
    for directory in directories:
        if directories.count(directory) > 1:
            raise RwmnError(f"{directory} is named twice. Name each run once.")
    return directories


def _load_scored_run(directory: Path, cache: str | Path | None, model: ModelSpecs) -> ScoredRun:
    record = read_record(directory)
    metrics = record.metrics
    outcomes = read_outcomes(directory, record)
    if not outcomes:
        from model.evaluate import load_and_score_run  # deferred, because importing torch takes seconds

        _, result, outcomes = load_and_score_run(directory, cache, model=model)
        metrics = asdict(result)
    notes = metrics["notes"]
    if seeds := metrics.get("seeds"):
        outcomes = average_over_seeds(outcomes)
        notes = [str(Seeds(**seeds)), *notes]
    return ScoredRun(str(directory), record.model, record.training["recipe"], record.task, outcomes, notes)
