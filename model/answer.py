"""`rwmn-cli predict` and `ask`: answers to a whole split, or to one new question.

Imports that load torch are deferred, because `ask` without a run does not need it.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from model.inference.ask_reader import ask_reader
from model.reader.reader import DEFAULT_READER
from model.reporting.replies import Reply
from model.retrieval.text_search import open_cache
from pipeline.errors import RwmnError

if TYPE_CHECKING:
    from model.training.custom_model import ModelSpecs
    from model.training.runs import Run


def predict(
    run: str | Path,
    out: str | Path,
    cache: str | Path | None = None,
    split: str = "test",
    device: str = "auto",
    force: bool = False,
    model: ModelSpecs = None,
    reader: str | Path | None = None,
) -> dict[str, Any]:
    """Write the run's answers to the questions of `split` to the file `out`, and return them by question id."""
    from model.inference.predictions import write_predictions

    return write_predictions(_load_run(run, cache, model, reader, device), split, Path(out), force)


def ask(
    run: str | Path | None,
    movie: str | None = None,
    question: str = "",
    answers: Sequence[str] = (),
    cache: str | Path | None = None,
    model: ModelSpecs = None,
    *,
    source: str | None = None,
    reader: str | Path | None = None,
    device: str = "auto",
) -> Reply:
    """Answer `question` on any `movie` in the cache, and return the answer with its supporting lines.

    A `run` selects one of `answers`; without them it only retrieves the lines. If `run` is None, the pretrained
    `reader` selects or generates the answer. If `movie` is None too, the movie is retrieved by search.
    """
    retrieves_movie = run is None and movie is None
    if not (isinstance(movie, str) or retrieves_movie):
        raise RwmnError("Give exactly one --movie: a question applies to one story.")
    if run is None:
        if model:
            raise RwmnError("--model names the class of a run, but no run was given. A language model is --reader.")
        reader_name = str(reader or DEFAULT_READER)
        return ask_reader(open_cache(cache or "features"), movie, source, question, answers, reader_name, device)
    if source:
        raise RwmnError(f"--source {source}: a run's task determines its source. Give --source only without a run.")
    from model.inference.ask_run import ask_run

    return ask_run(_load_run(run, cache, model, reader, device), str(movie), question, answers)


def _load_run(
    run_directory: str | Path, cache: str | Path | None, model: ModelSpecs, reader: str | Path | None, device: str
) -> Run:
    from model.training.runs import Run
    from pipeline.runtime.devices import resolve_devices

    return Run.load(run_directory, cache, model, reader, resolve_devices(device)[0])
