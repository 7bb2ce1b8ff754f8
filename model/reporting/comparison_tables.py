"""Formats a comparison of runs as text, CSV or LaTeX."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tabulate import tabulate

from model.evaluation.comparison import ComparisonTable, PairRow, RunRow
from model.evaluation.intervals import UNINFORMATIVE_INTERVAL, format_interval, format_p_value
from model.evaluation.result import DEFAULT_RECIPE, format_model_name
from model.evaluation.verdict import CONTROL_LABELS
from model.reporting.csv_files import format_csv
from model.reporting.latex import format_latex_note, format_latex_tables
from pipeline.runtime.escaping import escape_control_characters

RUN_HEADER = ["run", "model", "task", "accuracy", "95% interval", *CONTROL_LABELS.values()]
PAIR_HEADER = ["a", "b", "a - b", "95% interval", "p"]

# CSV_COLUMNS and LATEX_MARKER identify an earlier output, which `--out` may overwrite, so they must not change.
CSV_COLUMNS = [
    "row",
    "type",
    "run",
    "against",
    "model",
    "task",
    "questions",
    "movies",
    "accuracy",
    "difference",
    "low",
    "high",
    "p",
    *CONTROL_LABELS,
    "note",
]
LATEX_MARKER = "% Written by rwmn-cli compare."
# \@nodocument is \relax after \begin{document}, so the preamble applies only if the file is compiled alone.
LATEX_PREAMBLE = rf"""{LATEX_MARKER} Compile it as it is, or \input it in a paper.
\expandafter\ifx\csname @nodocument\endcsname\relax\def\rwmnend{{}}\else
\documentclass{{article}}\def\rwmnend{{\end{{document}}}}\textwidth=19cm\oddsidemargin=-1.3cm\begin{{document}}\fi
"""
LATEX_POSTAMBLE = "\\rwmnend\n"


class FormattedTable(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


@dataclass
class Comparison(ComparisonTable):
    """The result of `compare`. Accuracies are in percent, and differences in percentage points."""

    by_type: dict[str, ComparisonTable] = field(default_factory=dict)

    def __str__(self) -> str:
        sections = [
            f"{title}\n{tabulate(rows, header, disable_numparse=True)}"
            for title, header, rows in self._format_tables(include_verdicts=True)
        ]
        sections.append("\n".join(self._format_notes()))
        return escape_control_characters("\n\n".join(sections))

    def to_csv(self) -> bytes:
        rows: list[list[object]] = [[*CSV_COLUMNS]]
        for question_type, table in self._list_tables():
            for record in [*map(_create_run_record, table.runs), *map(_create_pair_record, table.pairs)]:
                record["type"] = question_type
                rows.append([record.get(column) for column in CSV_COLUMNS])
        return format_csv(rows)

    def to_latex(self) -> bytes:
        parts = [LATEX_PREAMBLE]
        for table in self._format_tables(include_verdicts=False):  # a paper states its conclusions in its text
            parts += format_latex_tables(table.title, table.header, table.rows)
        parts += map(format_latex_note, self._format_notes())
        parts.append(LATEX_POSTAMBLE)
        return "\n".join(parts).encode()

    def _list_tables(self) -> list[tuple[str, ComparisonTable]]:
        """Return (question type, table) pairs. The first table covers all questions, and its type is empty."""
        return [("", self), *self.by_type.items()]

    def _format_tables(self, include_verdicts: bool) -> Iterator[FormattedTable]:
        pair_header = [*PAIR_HEADER, "verdict"] if include_verdicts else PAIR_HEADER
        for question_type, table in self._list_tables():
            prefix = f"{question_type}: " if question_type else ""
            title = f"{prefix}{table.runs[0].questions} questions on {table.runs[0].movies} movies"
            yield FormattedTable(title, RUN_HEADER, list(map(_format_run_cells, table.runs)))
            if table.pairs:
                rows = [_format_pair_cells(pair, include_verdicts) for pair in table.pairs]
                yield FormattedTable(f"{prefix}differences, in points", pair_header, rows)

    def _format_notes(self) -> list[str]:
        run_notes = [f"{row.run}: {note}" for row in self.runs for note in row.notes]
        return [*run_notes, self._describe_method()]

    def _describe_method(self) -> str:
        description = "Intervals are clustered by movie."
        pair_count = len(self.pairs)
        if not pair_count:
            return description
        noun = "pair" if pair_count == 1 else "pairs"
        description += f" Differences are paired, and Bonferroni-corrected for {pair_count} {noun}"
        if self.by_type:
            description += f", and those by type for {pair_count * len(self.by_type)}"
        return f"{description}."


FILE_FORMATTERS = {".csv": Comparison.to_csv, ".tex": Comparison.to_latex}


def is_comparison_file(content: bytes) -> bool:
    return content.startswith((LATEX_MARKER.encode(), format_csv([CSV_COLUMNS])))


def _format_run_cells(row: RunRow) -> list[str]:
    model_name = format_model_name(row.model, row.recipe)
    controls = [f"{row.controls[name]:.1f}" if name in row.controls else "" for name in CONTROL_LABELS]
    return [row.run, model_name, row.task, f"{row.accuracy:.1f}", format_interval(row.interval), *controls]


def _format_pair_cells(pair: PairRow, include_verdict: bool) -> list[str]:
    p_value = "" if pair.p is None else format_p_value(pair.p).removeprefix("= ")
    cells = [pair.a, pair.b, f"{pair.difference:+.1f}", format_interval(pair.interval), p_value]
    return [*cells, pair.verdict] if include_verdict else cells


def _create_run_record(row: RunRow) -> dict[str, object]:
    """Return the cells of `row`, by CSV column."""
    notes = row.notes if row.recipe == DEFAULT_RECIPE else [f"{row.recipe} recipe", *row.notes]
    return {
        "row": "run",
        "run": row.run,
        "model": row.model,
        "task": row.task,
        "questions": row.questions,
        "movies": row.movies,
        "accuracy": row.accuracy,
        **_create_interval_cells(row.interval),
        **row.controls,
        "note": "; ".join(notes),
    }


def _create_pair_record(pair: PairRow) -> dict[str, object]:
    """Return the cells of `pair`, by CSV column."""
    return {
        "row": "pair",
        "run": pair.a,
        "against": pair.b,
        "difference": pair.difference,
        **_create_interval_cells(pair.interval),
        "p": pair.p,
        "note": pair.verdict,
    }


def _create_interval_cells(interval: list[float] | None) -> dict[str, float]:
    if interval is None or interval == UNINFORMATIVE_INTERVAL:
        return {}
    return {"low": interval[0], "high": interval[1]}
