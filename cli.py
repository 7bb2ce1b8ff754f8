"""`rwmn-cli`: parses arguments and prints. Each command imports what it needs, so that --help is quick."""

import dataclasses
import gc
import json
import logging
import re
import signal
import sys
import threading
from collections.abc import Callable, Collection
from itertools import batched
from pathlib import Path
from typing import Any

import click

from model.registry import ALL_BABI_TASKS, MODELS, RECIPES, TASK_NAMES, TASKS
from pipeline.encoders.backbone.registry import BACKBONES, PRECISIONS
from pipeline.errors import RwmnError, describe_error
from pipeline.records import SOURCES, SPLITS
from pipeline.runtime.escaping import escape_control_characters
from pipeline.stages import INDEX_MODELS, STAGES

PATH = click.Path(path_type=Path)
POSITIVE = click.IntRange(min=1)

cache_option = click.option("--cache", type=PATH, default="features", help="The cache directory.")
run_argument = click.argument("run", type=PATH)
run_cache_option = click.option("--cache", type=PATH, show_default="the run's", help="The cache directory.")
device_option = click.option("--device", default="auto", help="auto, cpu, cuda or cuda:N.")
force_option = click.option("--force", is_flag=True, help="Replace --out even if it is another run, or not rwmn's.")
custom_model_option = click.option(
    "--model",
    multiple=True,
    metavar="FILE.py:Class",
    help="For a run of a custom model: its class. The file is executed.",
)
source_option = click.option(
    "--source", type=click.Choice(SOURCES), show_default="all", help="Use only this story source."
)
reader_option = click.option(
    "--reader", metavar="MODEL", show_default="google/flan-t5-base", help="A language model: a hub name or a directory."
)
moved_reader_option = click.option("--reader", metavar="DIR", help="The run's language model, if it has moved.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def combine_options(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def apply_options(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_options


training_options = combine_options(
    click.option(
        "--recipe", type=click.Choice(RECIPES), default="default", help="The network variant and its hyperparameters."
    ),
    click.option("--folds", type=click.IntRange(min=2), help="Cross-validate by movie over train and val."),
    click.option(
        "--restarts", type=POSITIVE, show_default="the recipe's", help="Keep the best of this many initializations."
    ),
    click.option("--seed", default=0, help="The same seed on the same machine gives the same run."),
    click.option(
        "--seeds", type=POSITIVE, default=1, help="Train with this many seeds: report the mean and standard deviation."
    ),
    click.option(
        "--epochs", type=click.IntRange(min=0), show_default="the recipe's", help="The maximum number of epochs."
    ),
    click.option("--memory", type=click.FloatRange(min=0), default=2.0, help="GB of features to keep on the device."),
    force_option,
    device_option,
    json_option,
)


class ErrorReportingGroup(click.Group):
    """Prints an expected error as one message, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (RwmnError, OSError) as error:
            raise click.ClickException(escape_control_characters(describe_error(error))) from error
        except KeyboardInterrupt:
            raise click.ClickException("Interrupted. Repeat the command to resume.") from None


class RegistryChoice(click.Choice[str]):
    """A choice among the keys of a registry, including those that are added after this module is imported."""

    def __init__(self, registry: Collection[str]) -> None:
        super().__init__(())
        self.choices = registry  # type: ignore[assignment]


class EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().format(record))


def parse_layers(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> list[list[int]] | None:
    """Parse layers however they are bracketed, as in `40,30,3`, `"(40,10,3),(10,5,3)"` or `none`."""
    text = " ".join(values)
    if not values:
        return None
    if text == "none":
        return []
    numbers = [int(number) for number in re.findall(r"\d+", text)]
    has_other_characters = re.search(r"[-.a-wyz]", text)  # x may separate numbers
    if not numbers or len(numbers) % 3 or 0 in numbers or has_other_characters:
        raise click.BadParameter("expected HEIGHT,STRIDE,CHANNELS for each layer, or none")
    return [list(layer) for layer in batched(numbers, 3, strict=True)]


def reject_repetition(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> str | None:
    if len(values) > 1:
        raise click.BadParameter("give it only once")
    return values[0] if values else None


def validate_model_name(_context: click.Context, _option: click.Parameter, name: str | None) -> str | None:
    if name and name not in MODELS and ":" not in name:
        raise click.BadParameter(f"expected FILE.py:Class, or one of {', '.join(MODELS)}")
    return name


def print_result(result: Any, as_json: bool = False) -> None:
    text = json.dumps(dataclasses.asdict(result)) if as_json else str(result)
    click.echo(escape_control_characters(text))


@click.group(cls=ErrorReportingGroup, context_settings={"show_default": True, "max_content_width": 110})
def main() -> None:
    """From a directory of movies to a model that answers questions about them.

    Example: rwmn-cli features movies/ && rwmn-cli train
    """


@main.command()
@click.argument("directory", type=PATH)
def sample(directory: Path) -> None:
    """Write a small generated data set in MovieQA's layout.

    Example: rwmn-cli sample demo/sample
    """
    from pipeline.sample import write_sample

    print_result(f"Wrote the sample to {write_sample(directory)}")


def create_cache_options(speech: str, pictures: str, encoder: str) -> Callable[[Any], Any]:
    """Return the options that `index` and `features` share. The arguments are the default model names."""
    return combine_options(
        click.argument("data", type=PATH, required=False),
        cache_option,
        click.option(
            "--stage", "stages", multiple=True, type=RegistryChoice(STAGES), help="Only this stage. Repeatable."
        ),
        click.option("--movie", "movies", multiple=True, metavar="KEY", help="Only this movie. Repeatable."),
        click.option("--force", is_flag=True, help="Recompute the selected stages and movies, or all."),
        click.option("--dry-run", is_flag=True, help="Show what would be computed, and why."),
        click.option("--add", is_flag=True, help="Add DATA to the cache's data sets."),
        click.option("--prune", is_flag=True, help="Delete the shards of removed movies, and unused vectors."),
        device_option,
        click.option(
            "--workers", type=POSITIVE, show_default="one per core, more for short clips", help="Concurrent movies."
        ),
        click.option("--scheduler", metavar="ADDRESS", help="Run on this dask.distributed cluster."),
        json_option,
        click.option(
            "--questions",
            type=PATH,
            multiple=True,
            show_default="DATA's qa.json",
            help="CSV, JSON (Lines), XLSX or ODS. Repeatable.",
        ),
        click.option("--field", "fields", multiple=True, metavar="NAME=COLUMN", help="A question column. Repeatable."),
        click.option(
            "--picture-rate", type=float, show_default="none", help="Read image sequences at this frame rate."
        ),
        click.option("--language", show_default="en, or the only one", help="The language of the subtitles or audio."),
        click.option("--speech", metavar="MODEL", show_default=speech, help="Whisper, for movies without subtitles."),
        click.option("--pictures", metavar="MODEL", show_default=pictures, help="An image-text model, for keyframes."),
        click.option("--encoder", metavar="MODEL", show_default=encoder, help="A sentence encoder, for each line."),
    )


def print_summary(summary: Any, as_json: bool) -> None:
    print_result(summary, as_json)
    if not summary.ok:
        raise RwmnError("\n  ".join(["Some work failed. The rest is in the cache.", *summary.failures]))


@main.command()
@create_cache_options(**INDEX_MODELS)
def index(data: Path | None, cache: Path, as_json: bool, **flags: Any) -> None:
    """Make a directory of movies ready for `search` and `ask`. It needs no subtitles and no questions.

    A MODEL is a name on the Hugging Face hub, a directory, or none. The cache stores DATA and the options from
    --questions on.

    Example: rwmn-cli index movies/ --cache features/
    """
    from pipeline.extract import index

    print_summary(index(data, cache, progress=True, **flags), as_json)


@main.command()
@create_cache_options("none", "none", "none")
@click.option("--vectors", show_default="own", help="own, plots, google-news, a file, or a cache's.")
@click.option("--keep-vectors/--no-keep-vectors", default=None, help="Keep the vectors when their source has doubled.")
@click.option(
    "--backbone", help=f"{', '.join(BACKBONES)}, or timm:NAME.", show_default="resnet152; resnet50 for the sample"
)
@click.option("--weights", type=PATH, show_default="from the model hub", help="The backbone's weights.")
@click.option(
    "--fps", type=click.FloatRange(0, 120, min_open=True), show_default="6", help="Sampled frames per second."
)
@click.option("--all-frames/--no-all-frames", default=None, help="Compute the samples between lines too.")
@click.option("--fill-gaps/--no-fill-gaps", default=None, help="Split long silences into empty 4 s lines.")
@click.option("--precision", type=click.Choice(PRECISIONS), show_default="auto", help="For new backbone shards.")
def features(data: Path | None, cache: Path, as_json: bool, **flags: Any) -> None:
    """Bring the cache up to date with DATA: a directory of movies, MovieQA, TVQA, bAbI, DAQUAR or VQA.

    The cache stores DATA and the options from --questions on.

    Example: rwmn-cli features movies/ --cache features/
    """
    from pipeline.extract import extract

    print_summary(extract(data, cache, progress=True, **flags), as_json)


@main.command()
@cache_option
@json_option
def status(cache: Path, as_json: bool) -> None:
    """Show what is done, stale, missing or failed, and why.

    Example: rwmn-cli status --cache features/
    """
    from pipeline.extract import status

    print_result(status(cache), as_json)


@main.command()
@cache_option
@click.option(
    "--model",
    callback=validate_model_name,
    metavar="NAME",
    help=f"{', '.join(MODELS)}, or a custom FILE.py:Class.",
    show_default="rwmn for multiple choice, or dmn+",
)
@click.option(
    "--task",
    type=click.Choice(TASK_NAMES),
    metavar="NAME",
    help=f"{', '.join(TASKS)}, images, qa1 to qa20, or all of those.",
    show_default="the first that the data set has sources for",
)
@click.option("--out", type=PATH, show_default="runs/MODEL-TASK", help="The run directory.")
@click.option(
    "--write",
    multiple=True,
    callback=parse_layers,
    metavar="H,S,C",
    help="A write layer's height, stride and channels. Repeatable.",
)
@click.option(
    "--read", multiple=True, callback=parse_layers, metavar="H,S,C", help="The same for a read layer; or none."
)
@click.option(
    "--hidden", type=POSITIVE, show_default="the recipe's", help="The hidden size of a DMN or an end-to-end RWMN."
)
@click.option(
    "--top-facts",
    type=click.IntRange(min=0),
    show_default="all",
    help="Each DMN pass reads only this many facts: those with the highest gates. 0 means all.",
)
@click.option("--supervise-gates", is_flag=True, help="Supervise a DMN's attention with bAbI's supporting facts.")
@click.option("--bag", type=POSITIVE, help="Average this many models of resampled questions (the paper: 30).")
@click.option("--ensemble", type=POSITIVE, help="Average this many models (the paper: 20).")
@reader_option
@training_options
def train(cache: Path, as_json: bool, **flags: Any) -> None:
    """Train a model from the cache alone, and score it on held-out movies.

    Example: rwmn-cli train --cache features/ --model matcher --task subtitles --folds 5
    """
    if flags["bag"] and flags["ensemble"]:
        raise click.UsageError("Give --bag or --ensemble, not both.")
    from model.babi import train_all
    from model.train import train

    print_result((train_all if flags["task"] == ALL_BABI_TASKS else train)(cache, progress=True, **flags), as_json)


@main.command()
@run_argument
@run_cache_option
@click.option("--split", type=click.Choice(SPLITS), show_default="what train reported", help="The split to score.")
@device_option
@custom_model_option
@moved_reader_option
@json_option
def evaluate(run: Path, as_json: bool, **flags: Any) -> None:
    """Score a saved run, on held-out movies.

    Example: rwmn-cli evaluate runs/rwmn-video
    """
    from model.babi import evaluate_all, list_task_runs
    from model.evaluate import evaluate

    print_result((evaluate_all if list_task_runs(run) else evaluate)(run, **flags), as_json)


@main.command()
@run_argument
@run_cache_option
@click.option("--split", type=click.Choice(SPLITS), default="test", help="The split to answer.")
@click.option("--out", type=PATH, required=True, help="The file to write.")
@force_option
@device_option
@custom_model_option
@moved_reader_option
def predict(run: Path, out: Path, **flags: Any) -> None:
    """Write a MovieQA submission, one `QID INDEX` a line; to a .csv or .jsonl, the probabilities too.

    Example: rwmn-cli predict runs/rwmn-video --out submission.txt
    """
    from model.answer import predict

    print_result(f"Wrote {len(predict(run, out, **flags))} answers to {out}")


@main.command()
@click.argument("query", required=False)
@cache_option
@click.option("--queries", type=PATH, help="A file with a query on each line.")
@click.option(
    "--in",
    "within",
    type=click.Choice(["words", "pictures"]),
    show_default="both",
    help="Search only the text, or only keyframes.",
)
@click.option("--movie", "movies", multiple=True, metavar="KEY", help="Only this movie. Repeatable.")
@source_option
@click.option("--top", type=POSITIVE, default=10, help="Hits per query.")
@click.option("--out", type=PATH, help="An .html page or a .csv file to write.")
@force_option
@click.option("--clips", type=PATH, metavar="DIR", help="Cut each hit out of its movie, into this directory.")
@device_option
@json_option
def search(query: str | None, as_json: bool, **flags: Any) -> None:
    """Find the moments at which something is said or shown.

    Example: rwmn-cli search "someone opens a red door" --out hits.html
    """
    if (query is None) == (flags["queries"] is None):
        raise click.UsageError("Give the words to search for, or --queries FILE, but not both.")
    from model.search import search

    results = search(() if query is None else query, **flags)
    print_result(results, as_json)
    if results.failures:
        raise RwmnError("\n  ".join(["Some clips could not be cut.", *results.failures]))


@main.command()
@click.argument("arguments", nargs=-1, required=True, metavar="[RUN] QUESTION")
@click.option(
    "--movie",
    multiple=True,
    callback=reject_repetition,
    metavar="KEY",
    help="By default, without RUN, the movie is retrieved.",
)
@click.option("--answer", "answers", multiple=True, help="A choice. Repeatable.")
@click.option("--cache", type=PATH, show_default="the run's, or features", help="The cache directory.")
@source_option
@reader_option
@custom_model_option
@device_option
@json_option
def ask(arguments: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Answer a new question, and show the lines that the answer came from.

    Without RUN, a pretrained reader chooses an --answer, or generates an answer.
    With RUN, that run chooses; with no --answer, it only finds the lines.

    Example: rwmn-cli ask --movie S01/E01 "Why does Ann leave?"
    """
    *run, question = arguments
    if len(run) > 1:
        raise click.UsageError("Give a RUN, if any, and then one QUESTION, in quotes.")
    if not run and question and Path(question).is_dir():
        raise click.UsageError(escape_control_characters(f"{question} is a directory. Give a QUESTION after the RUN."))
    if run and flags["movie"] is None:
        raise click.UsageError("With a RUN, give --movie. Put a QUESTION in quotes.")
    from model.answer import ask

    print_result(ask(run[0] if run else None, question=question, **flags), as_json)


@main.command()
@click.argument("runs", type=PATH, nargs=-1, required=True)
@click.option("--out", type=PATH, required=True, help="The HTML file to write.")
@force_option
@run_cache_option
@custom_model_option
@moved_reader_option
def report(runs: tuple[Path, ...], **flags: Any) -> None:
    """Write one self-contained page that compares runs and shows their attention.

    Example: rwmn-cli report runs/rwmn-plot runs/matcher-plot --out report.html
    """
    from model.report import report

    print_result(f"Wrote {report(runs, **flags)}")


@main.command()
@click.argument("runs", type=PATH, nargs=-1, required=True)
@click.option("--by", type=click.Choice(["type"]), help="Also by the question file's type, or else by question word.")
@click.option("--out", type=PATH, help="A .csv or .tex file to write.")
@force_option
@run_cache_option
@custom_model_option
@json_option
def compare(runs: tuple[Path, ...], as_json: bool, **flags: Any) -> None:
    """Show runs side by side, and test each pair's difference on the same questions.

    Example: rwmn-cli compare runs/rwmn-plot runs/matcher-plot --out table.tex
    """
    from model.compare import compare

    print_result(compare(runs, **flags), as_json)


@main.command()
@cache_option
@click.option("--table", "tables", multiple=True, type=click.IntRange(2, 4), help="Only this table. Repeatable.")
@click.option("--out", type=PATH, default="runs/tables", help="The directory for the runs.")
@click.option("--bag", type=POSITIVE, default=30, help="Models in the RWMN-bag row.")
@click.option("--ensemble", type=POSITIVE, default=20, help="Models in the RWMN-ensemble row.")
@training_options
def tables(cache: Path, as_json: bool, **flags: Any) -> None:
    """Run the paper's Tables 2 to 4 on the tasks that the cache supports, beside the published figures.

    Example: rwmn-cli tables --cache features/ --recipe paper --restarts 12
    """
    from model.tables import reproduce

    print_result(reproduce(cache, progress=True, **flags), as_json)


def resend_interrupt(unraisable: sys.UnraisableHookArgs) -> None:
    """An interrupt that lands in a finalizer is printed and dropped, so send it again a moment later."""
    if unraisable.exc_type is KeyboardInterrupt:
        timer = threading.Timer(0.05, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT))
        timer.daemon = True
        timer.start()
    else:
        sys.__unraisablehook__(unraisable)


def run() -> None:
    """The installed program: `main`, in a process of its own."""
    logging.basicConfig()
    logging.root.handlers[0].setFormatter(EscapingFormatter())
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # how Slurm ends a job
    sys.unraisablehook = resend_interrupt
    # Importing torch makes a million objects. Searching them for cycles costs a third of the start and the exit.
    gc.set_threshold(200_000, 20, 100)
    try:
        main()
    finally:
        if "triton" not in sys.modules:  # which would report the frozen objects as leaks
            gc.freeze()


if __name__ == "__main__":
    run()
