"""The results that `ask` returns and prints. The dataclass fields are the keys of --json."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from model.retrieval.hits import format_timestamp
from pipeline.records import TIMED_SOURCES, Story
from pipeline.runtime.escaping import escape_control_characters


@dataclass
class Line:
    number: int  # the index among the story's lines
    start: float | None  # in seconds; None for a source without timestamps
    end: float | None
    text: str
    weight: float  # the attention or relevance
    file_line: int | None = None  # from 1, in the story's file; None for a source with timestamps

    @classmethod
    def from_story(cls, story: Story, source: str, index: int, weight: float) -> Line:
        """Return the line at `index` of `story`. In a source without timestamps, `story.start` is a line index."""
        weight = round(weight, 4)
        if source in TIMED_SOURCES:
            return cls(index, story.start[index], story.end[index], story.lines[index], weight)
        return cls(index, None, None, story.lines[index], weight, file_line=int(story.start[index]) + 1)

    @property
    def location(self) -> str:
        if self.start is None or self.end is None:
            return f"line {self.file_line}"
        return f"{format_timestamp(self.start)}-{format_timestamp(self.end)}"


@dataclass
class Choice:
    text: str
    probability: float


@dataclass
class Reply:
    """The answer of a trained run."""

    movie: str | None  # None if no movie was given and none is relevant to the question
    question: str
    answers: list[Choice] = field(default_factory=list)
    best: int | None = None  # an index into `answers`; None if the model abstains or has no choices
    lines: list[Line] = field(default_factory=list)  # in descending order of weight
    passes: list[list[Line]] = field(default_factory=list)  # the lines of each pass of a multi-pass model
    notes: list[str] = field(default_factory=list)
    reasons: dict[str, float] = field(default_factory=dict)  # the features that contribute most to the best choice
    transcribed: bool = False  # whether `lines` come from speech recognition

    def __str__(self) -> str:
        output = self._format_choices()
        if self.reasons:
            output.append(f"Top features: {'; '.join(self.reasons)}")
        sections = {f"Pass {number}:": lines for number, lines in enumerate(self.passes, 1)}
        for title, lines in (sections or {"Most attended lines:": self.lines}).items():
            if lines and (self.answers or self.passes):
                output.append(title)
            output += [f"  {line.location}  {line.text or '(no words)'}" for line in lines]
        if self.transcribed and self.lines:
            output.append("These lines were transcribed.")
        return escape_control_characters("\n".join(output + self.notes))

    def _format_choices(self) -> list[str]:
        output = []
        for index, choice in enumerate(self.answers):
            marker = "*" if index == self.best else " "
            output.append(f"{marker} {100 * choice.probability:5.1f}%  {choice.text}")
        return output


@dataclass
class ReaderReply(Reply):
    """The answer of a pretrained reader, without a run. `lines` are the whole passage in its prompt."""

    source: str | None = None
    answer: str | None = None  # the generated text or the best choice; None if the reader abstains

    def __str__(self) -> str:
        output = self._format_choices()
        if self.answer and not self.answers:
            output.append(self.answer)
        if self.lines:
            source = "transcribed" if self.transcribed else self.source
            output.append(f"Read in {self.movie} ({source}):")
        output += [f"  {line.location}  {line.text}" for line in sorted(self.lines, key=lambda line: line.number)]
        return escape_control_characters("\n".join(output + self.notes))


def create_choices(texts: Sequence[str], probabilities: Sequence[float]) -> list[Choice]:
    return [Choice(text, probability) for text, probability in zip(texts, probabilities, strict=True)]


def create_uniform_choices(texts: Sequence[str]) -> list[Choice]:
    """Return choices with a uniform distribution over the nonblank `texts`."""
    nonblank_count = sum(1 for text in texts if text.strip())
    return [Choice(text, 1 / nonblank_count if text.strip() else 0.0) for text in texts]
