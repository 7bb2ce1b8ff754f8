"""Trains the models of docs/results.md and updates its tables: python -m benchmarks.results --help"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from model.registry import MODELS
from model.reporting.paper_tables import format_result_cells
from model.train import train
from pipeline.cache.format import MANIFEST_FILE
from pipeline.errors import RwmnError
from pipeline.extract import extract
from pipeline.runtime.atomic import open_atomic


@dataclass(frozen=True)
class Experiment:
    """One data set's table, with a row for each task and model."""

    models: tuple[str, ...]
    tasks: tuple[str | None, ...] = (None,)  # None selects the cache's default task
    feature_flags: dict[str, Any] = field(default_factory=dict)
    training_flags: dict[str, Any] = field(default_factory=dict)


RESULTS_PAGE = Path(__file__).parents[1] / "docs/results.md"
VIDEO_MODELS = ("matcher", "rwmn", "dmn+")
TEXT_MODELS = (*VIDEO_MODELS, "reader")
EXPERIMENTS = {
    "movieqa": Experiment((*TEXT_MODELS, "memn2n", "sscb"), tasks=("plot", "subtitles"), training_flags={"folds": 5}),
    "mctest": Experiment(TEXT_MODELS),
    "dream": Experiment(TEXT_MODELS),
    "msrvtt": Experiment(
        VIDEO_MODELS,
        tasks=("video",),
        feature_flags={"fps": 1, "backbone": "resnet50", "pictures": "google/siglip-base-patch16-224"},
    ),
}
HEADER = ["Model", "Task", "Accuracy (95%)", "Question only", "Wrong story", "Longest", "Beats its best control"]
DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)


def run_experiment(
    name: str, data_directory: Path, work_directory: Path, selected_models: Sequence[str]
) -> Iterator[list[str]]:
    """Yield the cells of each row of the table `name`. Completed runs under `work_directory` are reused."""
    experiment = EXPERIMENTS[name]
    cache = data_directory
    if not (data_directory / MANIFEST_FILE).exists():
        cache = work_directory / name / "features"
        summary = extract(data_directory, cache, progress=True, **experiment.feature_flags)
        if summary.failures:
            raise RwmnError("\n".join(summary.failures))
    models = [model for model in experiment.models if not selected_models or model in selected_models]
    flags = {"force": True, "progress": True, **experiment.training_flags}
    for task in experiment.tasks:
        for model in models:
            run_directory = work_directory / name / f"{model}-{task or 'text'}"
            result = train(cache, keep_finished=True, model=model, task=task, out=run_directory, **flags)
            yield [f"`{model}`", result.task, *format_result_cells(result)]


def update_table(page: Path, name: str, cells: list[str]) -> None:
    """Replace the row with the model and task of `cells` in the table `name` of `page`, or append it."""
    text_before, table, text_after = _split_page(page, name)
    rows = table.splitlines()[2:]  # after the header and the delimiter row
    rows.append(_format_row(cells))
    rows_by_model_and_task = {tuple(row.split(" | ")[:2]): row for row in rows}
    lines = [_format_row(HEADER), "|" + "---|" * len(HEADER), *rows_by_model_and_task.values()]
    with open_atomic(page) as file:
        file.write("\n".join([text_before, "", *lines, "", text_after]).encode())


def _format_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _split_page(page: Path, name: str) -> tuple[str, str, str]:
    """Return the text up to `<!-- table: NAME -->`, the table, and the text from `<!-- end -->` on."""
    match = re.fullmatch(rf"(.*<!-- table: {name} -->)(.*?)(<!-- end -->.*)", page.read_text("utf-8"), re.DOTALL)
    if not match:
        raise RwmnError(f"{page} has no <!-- table: {name} --> followed by <!-- end -->.")
    return match[1], match[2].strip(), match[3]


@click.command(context_settings={"show_default": True})
@click.option("--movieqa", type=DIRECTORY, help="MovieQA with plots and subtitles, or its cache.")
@click.option("--mctest", type=DIRECTORY, help="MCTest as a directory of text files with a qa.json, or its cache.")
@click.option("--dream", type=DIRECTORY, help="DREAM, in the same layout as MCTest, or its cache.")
@click.option("--msrvtt", type=DIRECTORY, help="MSR-VTT's clips with a qa.json, or their cache.")
@click.option("--model", "models", multiple=True, type=click.Choice(list(MODELS)), help="Only these rows. Repeatable.")
@click.option(
    "--work",
    "work_directory",
    type=click.Path(path_type=Path),
    default="runs/results",
    help="The directory for the caches and the runs.",
)
@click.option("--page", type=click.Path(exists=True, dir_okay=False, path_type=Path), default=RESULTS_PAGE)
def main(models: tuple[str, ...], work_directory: Path, page: Path, **directories: Path | None) -> None:
    """Update the tables of the given data sets. Repeating an interrupted command resumes it."""
    data_directories = {name: directory for name, directory in directories.items() if directory}
    if not data_directories:
        raise click.UsageError("Name at least one data set.")
    try:
        for name, data_directory in data_directories.items():
            _split_page(page, name)  # reports a missing table before any training
            for cells in run_experiment(name, data_directory, work_directory, models):
                update_table(page, name, cells)
                click.echo(f"{name}: {' | '.join(cells)}")
    except RwmnError as error:
        raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    main()
