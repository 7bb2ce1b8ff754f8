"""Transcripts: splitting timed words into lines, and merging the lines of several audio tracks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import NamedTuple

import regex

from pipeline.text.sentences import tokenize

PAUSE_SECONDS = 1.5
SOFT_LIMIT_SECONDS = 7.0  # a longer line ends at the next comma
HARD_LIMIT_SECONDS = 12.0  # a longer line ends at the next word
COMMAS = (",", ";", "，", "、")
SENTENCE_END = regex.compile(r"(?<!\b(?:Mrs?|Ms|Dr|St|\p{Lu}))\p{Sentence_Terminal}\p{P}*$")
MIN_DUPLICATE_FRACTION = 0.6
MIN_MATCH_CHARACTERS = 4

type Span = tuple[float, float]  # start and end, in seconds


class Word(NamedTuple):
    start: float
    end: float
    text: str  # with its leading space, in the scripts that have spaces


class Line(NamedTuple):
    start: float
    end: float
    text: str
    language: str


@dataclass
class Transcript:
    lines: list[Line] = field(default_factory=list)
    gaps: list[Span] = field(default_factory=list)  # voiced audio that gave no words


def split_lines(words: Sequence[Word], language: str) -> Iterator[Line]:
    """Yield a line for each sentence, or for each part of one that is long or has a pause."""
    start_index = 0
    for index, word in enumerate(words):
        start = words[start_index].start
        if (
            index + 1 == len(words)
            or SENTENCE_END.search(word.text)
            or words[index + 1].start - word.end > PAUSE_SECONDS
            or word.end - start > (SOFT_LIMIT_SECONDS if word.text.endswith(COMMAS) else HARD_LIMIT_SECONDS)
        ):
            text = "".join(item.text for item in words[start_index : index + 1]).strip()
            if tokenize(text):
                yield Line(round(start, 3), round(word.end, 3), text, language)
            start_index = index + 1


def merge_tracks(transcripts: Mapping[int, Transcript]) -> tuple[Transcript, list[int]]:
    """Merge the transcripts of simultaneous tracks, keyed by stream index in order of preference.

    Dubs and duplicate lines are left out. Also returns the indices of the tracks that contributed a line.
    """
    merged = Transcript()
    track_indices = []
    for track_index, transcript in transcripts.items():
        if _is_dub(transcript.lines, merged.lines):
            continue
        new_lines = [line for line in transcript.lines if not _is_duplicate(line, merged.lines)]
        merged.lines += new_lines
        merged.gaps += transcript.gaps
        if new_lines:
            track_indices.append(track_index)
    return merged, track_indices


def _is_dub(lines: Sequence[Line], earlier_lines: Sequence[Line]) -> bool:
    """Return True if most of `lines` overlap one of `earlier_lines` that is in another language."""
    dubbed_count = sum(
        any(other.language != line.language for other in _find_overlapping(line, earlier_lines)) for line in lines
    )
    return 2 * dubbed_count > len(lines)


def _is_duplicate(line: Line, earlier_lines: Sequence[Line]) -> bool:
    """Return True if most of the text of `line` occurs in the `earlier_lines` that overlap it."""
    text = " ".join(tokenize(line.text))
    earlier_text = " ".join(token for other in _find_overlapping(line, earlier_lines) for token in tokenize(other.text))
    blocks = SequenceMatcher(None, text, earlier_text, autojunk=False).get_matching_blocks()
    match_length = sum(block.size for block in blocks if block.size >= min(MIN_MATCH_CHARACTERS, len(text)))
    return match_length >= MIN_DUPLICATE_FRACTION * len(text)


def _find_overlapping(line: Line, others: Sequence[Line]) -> list[Line]:
    return [other for other in others if other.start < line.end and line.start < other.end]
