"""The result that `train` and `evaluate` return and print. The dataclass fields are the keys of --json."""

import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from model.evaluation.intervals import format_interval
from model.evaluation.verdict import CONTROL_LABELS
from pipeline.runtime.escaping import escape_control_characters

DEFAULT_RECIPE = "default"
# The `split` of a run with --folds: the training and validation splits, each movie scored by the fold that held it out.
OUT_OF_FOLD = "folds"
SPLIT_DESCRIPTIONS = {
    "train": "on the training split",
    "val": "on the validation split",
    "test": "on the test split",
    OUT_OF_FOLD: "out of fold",
}


def format_model_name(model: str, recipe: str) -> str:
    """Return `model`, followed by `recipe` unless that is the default."""
    return model if recipe == DEFAULT_RECIPE else f"{model} ({recipe} recipe)"


@dataclass(kw_only=True)
class Score:
    """The fields that one run's result shares with a summary of several tasks. Accuracies are in percent."""

    model: str
    recipe: str
    task: str
    split: str
    questions: int
    accuracy: float
    interval: list[float]  # the 95% confidence interval of `accuracy`
    controls: dict[str, float]  # the accuracy of each control
    verdict: str = ""  # a sentence on whether the model beats its best control
    run: str = ""  # the run directory
    seconds: float = 0.0

    @property
    def model_name(self) -> str:
        return format_model_name(self.model, self.recipe)

    @property
    def split_description(self) -> str:
        return SPLIT_DESCRIPTIONS[self.split]

    def attach_run(self, run_directory: str | Path, start_time: float) -> Self:
        """Return a copy with `run_directory` and the seconds elapsed since `start_time`, a `time.monotonic` value."""
        return replace(self, run=str(run_directory), seconds=round(time.monotonic() - start_time, 2))


@dataclass
class Seeds:
    """The accuracies of a run with --seeds."""

    seeds: list[int]
    accuracies: list[float]
    mean: float
    spread: float  # the sample standard deviation

    def __str__(self) -> str:
        accuracies = ", ".join(f"{accuracy:.1f}" for accuracy in self.accuracies)
        summary = f"mean of {len(self.seeds)} seeds: {self.mean:.1f} ± {self.spread:.1f}"
        return f"{summary} (standard deviation of {accuracies})"


@dataclass(kw_only=True)
class Result(Score):
    learned: dict[str, float]  # the learned scalars that the model reports
    vectors: str  # a description of the word vectors
    backbone: str | None
    trained_on: int  # the number of training questions
    dropped: dict[str, int]  # the number of excluded questions, by reason
    by_category: dict[str, float] = field(default_factory=dict)  # accuracies
    best_epochs: list[int] = field(default_factory=list)  # one per trained model; empty for a rule-based model
    movies: int = 0
    beats_controls: bool | None = None  # None if there are too few movies for the paired test
    seeds: Seeds | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def is_untrained(self) -> bool:
        """Whether no epoch of any model improved on its initial weights."""
        return set(self.best_epochs) == {0}

    @property
    def training_summary(self) -> str:
        if self.is_untrained:
            return "untrained"
        return f"trained on {self.trained_on} questions" if self.best_epochs else "nothing to train"

    def __str__(self) -> str:
        lines = [self._format_headline()]
        if self.seeds:
            lines.append(str(self.seeds))
        controls = ", ".join(f"{CONTROL_LABELS[name]} {accuracy:.1f}%" for name, accuracy in self.controls.items())
        lines.append(f"controls: {controls}")
        lines.append(self.format_model_details())
        lines += [f"{category}: {accuracy:.1f}%" for category, accuracy in self.by_category.items()]
        if not self.is_untrained:  # otherwise a note reports it
            lines.append(self.training_summary)
        lines += [f"dropped {count} questions: {reason}" for reason, count in self.dropped.items()]
        lines += self.notes
        lines.append(f"run: {self.run} ({self.seconds:.1f} s)")
        lines.append(self.verdict)
        return escape_control_characters("\n".join(lines))

    def format_model_details(self) -> str:
        """Return the word vectors, the backbone and the learned scalars, on one line."""
        details = [f"vectors: {self.vectors}"]
        if self.backbone:
            details.append(f"backbone: {self.backbone}")
        details += [f"{name} {value:.2f}" for name, value in self.learned.items()]
        return "; ".join(details)

    def _format_headline(self) -> str:
        interval_label = "95% interval:" if self.beats_controls is None else "95% interval"
        return (
            f"{self.model_name}, {self.task}: accuracy {self.accuracy:.1f}% {self.split_description} "
            f"({self.questions} questions on {self.movies} movies; {interval_label} {format_interval(self.interval)})"
        )
