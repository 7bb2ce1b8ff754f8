"""The rows of the RWMN paper's Tables 2 to 4, with the published accuracies."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from tabulate import tabulate

from model.evaluation.intervals import format_interval
from model.evaluation.result import Result, format_model_name
from model.evaluation.verdict import CONTROL_LABELS, VERDICT_LABELS
from pipeline.runtime.escaping import escape_control_characters

type ConvolutionLayer = tuple[int, int, int]  # filter height, stride, channels


class Architecture(NamedTuple):
    write_layers: list[ConvolutionLayer]
    read_layers: list[ConvolutionLayer]
    published_accuracy: float


HEADER = [
    "model",
    "task",
    "paper",
    "accuracy (95%)",
    *CONTROL_LABELS.values(),
    "beats controls",
    "recipe",
    "vectors",
    "backbone",
]
FOOTNOTE = "The paper's accuracies are on MovieQA's validation split, except for the task open (test split)."

# Accuracies on the video task, by model.
TABLE_2 = {"memn2n": 34.2, "rwmn-norw": 34.2, "rwmn-nor": 36.5, "rwmn-noq": 38.17, "rwmn-novid": 37.2, "rwmn": 38.67}
BAG_ACCURACY = 38.37
ENSEMBLE_ACCURACY = 38.3
# Each model's accuracies, by task. The paper reports the task open only on the test split.
TABLE_3: list[tuple[str, dict[str, float]]] = [
    ("memn2n", {"subtitles": 38.0, "script": 42.3, "dvs": 33.0, "plot": 40.6}),
    ("sscb", {"subtitles": 27.7, "script": 28.7, "dvs": 24.8, "plot": 56.7}),
    ("rwmn", {"subtitles": 40.4, "script": 44.0, "dvs": 40.0, "plot": 37.0}),
    ("longest", {"open": 25.6}),
    ("rwmn", {"open": 36.6}),
]
READ_LAYER = (3, 1, 1)
TABLE_4 = [
    Architecture([], [], 34.2),
    Architecture([(40, 7, 1)], [], 33.9),
    Architecture([(40, 30, 3)], [], 36.5),
    Architecture([(40, 30, 3)], [READ_LAYER], 38.6),
    Architecture([(40, 60, 3)], [READ_LAYER], 33.6),
    Architecture([(40, 10, 3), (10, 5, 3)], [READ_LAYER], 37.2),
    Architecture([(5, 3, 1)] * 2, [READ_LAYER], 37.3),
    Architecture([(4, 2, 1)] * 2, [READ_LAYER] * 2, 36.9),
    Architecture([(4, 2, 1)] * 2, [(4, 2, 1)] * 2, 37.3),
    Architecture([(10, 3, 3), (40, 3, 3), (100, 3, 3)], [READ_LAYER], 35.1),
    Architecture([(40, 3, 3), (10, 3, 3), (10, 3, 3)], [READ_LAYER], 37.9),
    Architecture([(40, 3, 3)] * 3, [READ_LAYER], 35.7),
    Architecture([(100, 3, 3), (40, 3, 3), (10, 3, 3)], [READ_LAYER], 35.8),
]


@dataclass
class PaperRow:
    """The fields are the keys of --json."""

    table: int
    name: str
    task: str
    published: float  # the paper's accuracy
    flags: dict[str, Any]  # for `train`
    result: Result | None = None
    skipped: str = ""  # the reason that `result` is None

    def format_cells(self) -> list[str]:
        """Return the cells under HEADER. A skipped row has only the first four."""
        cells = [self.name, self.task, f"{self.published:.1f}"]
        if self.result is None:
            return [*cells, f"not run: {self.skipped}"]
        provenance = [self.flags["recipe"], self.result.vectors, self.result.backbone or "-"]
        return [*cells, *format_result_cells(self.result), *provenance]

    def format_progress_line(self) -> str:
        name = format_model_name(self.name, self.flags["recipe"])
        status = _format_accuracy(self.result) if self.result else f"not run: {self.skipped}"
        return escape_control_characters(
            f"Table {self.table}, {name}, {self.task} (paper {self.published:.1f}): {status}"
        )


@dataclass
class PaperTables:
    rows: list[PaperRow]

    def __str__(self) -> str:
        sections = []
        for table_number, rows in groupby(self.rows, lambda row: row.table):
            cells = [HEADER, *(row.format_cells() for row in rows)]
            sections.append(f"Table {table_number}\n{tabulate(cells, tablefmt='plain', disable_numparse=True)}")
        return escape_control_characters("\n\n".join([*sections, FOOTNOTE]))


def format_result_cells(result: Result) -> list[str]:
    """Return the accuracy with its interval, each control's accuracy, and whether the model beats the controls."""
    controls = [f"{accuracy:.1f}" for accuracy in result.controls.values()]
    return [_format_accuracy(result), *controls, VERDICT_LABELS[result.beats_controls]]


def create_paper_rows(bag_size: int, ensemble_size: int) -> Iterator[PaperRow]:
    """Yield the rows of all three tables in the paper's order, without results."""
    for model, accuracy in TABLE_2.items():
        yield PaperRow(2, model, "video", accuracy, {"model": model})
    # The paper trains each member of a bag or an ensemble once, without restarts.
    yield PaperRow(2, "rwmn-bag", "video", BAG_ACCURACY, {"model": "rwmn", "bag": bag_size, "restarts": 1})
    ensemble_flags = {"model": "rwmn", "ensemble": ensemble_size, "restarts": 1}
    yield PaperRow(2, "rwmn-ensemble", "video", ENSEMBLE_ACCURACY, ensemble_flags)

    for model, accuracies in TABLE_3:
        for task, accuracy in accuracies.items():
            yield PaperRow(3, model, task, accuracy, {"model": model})

    for write_layers, read_layers, accuracy in TABLE_4:
        name = f"write {_format_layers(write_layers)} read {_format_layers(read_layers)}"
        # Without read layers, these are Table 2's noRW and noR, which have no query-dependent memory.
        model = "rwmn" if read_layers else "rwmn-noq"
        yield PaperRow(4, name, "video", accuracy, {"model": model, "write": write_layers, "read": read_layers})


def _format_layers(layers: list[ConvolutionLayer]) -> str:
    return "+".join(",".join(map(str, layer)) for layer in layers) or "none"


def _format_accuracy(result: Result) -> str:
    text = f"{result.accuracy:.1f}"
    if result.seeds:
        text += f" ± {result.seeds.spread:.1f}"
    text += f" ({format_interval(result.interval)})"
    return f"{text}, untrained" if result.is_untrained else text
