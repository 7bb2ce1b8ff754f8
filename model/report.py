"""`rwmn-cli report`: one self-contained HTML page on one or more runs."""

import logging
from collections.abc import Sequence
from pathlib import Path

from model.evaluate import load_and_score_run
from model.inference.examples import explain_outcome
from model.reporting.report_page import RunSection, is_report_file, render_report, select_examples
from model.training.custom_model import ModelSpecs
from model.training.record import list_runs, read_record
from pipeline.runtime.atomic import check_replaceable, open_atomic
from pipeline.runtime.escaping import escape_control_characters

log = logging.getLogger(__name__)


def report(
    runs: Sequence[str | Path],
    out: str | Path,
    cache: str | Path | None = None,
    force: bool = False,
    model: ModelSpecs = None,
    reader: str | Path | None = None,
) -> Path:
    """Write the report to `out`, and return that path. Each of `runs` is a run directory or a directory of runs."""
    output_path = Path(out)
    check_replaceable(output_path, is_report_file, force)
    run_directories = [directory for run in runs for directory in list_runs(Path(run))]
    sections = [_analyze_run(directory, cache, model, reader) for directory in run_directories]
    with open_atomic(output_path) as file:
        file.write(render_report(sections))
    return output_path


def _analyze_run(directory: Path, cache: str | Path | None, model: ModelSpecs, reader: str | Path | None) -> RunSection:
    """Evaluate the run in `directory`, explain a sample of its answers, and return its section of the report."""
    run_reader = reader if read_record(directory).reader_digest else None
    run, result, outcomes = load_and_score_run(directory, cache, device="cpu", model=model, reader=run_reader)
    for note in result.notes:
        log.warning("%s", escape_control_characters(f"{directory}: {note}"))
    return RunSection(
        name=directory.resolve().name,
        result=result,
        outcomes=outcomes,
        seed=run.record.training["seed"],
        histories=[history for fold in run.record.folds for history in fold.histories],
        examples=[explain_outcome(run, outcome) for outcome in select_examples(outcomes)],
    )
