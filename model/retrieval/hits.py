"""The hits of a search, and the merging of adjacent matches into one hit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from pipeline.records import TIMED_SOURCES

KEYFRAME_SOURCE = "pictures"  # the `source` of a hit among keyframes
MAX_GAP_SECONDS = 5.0  # between two consecutive matches of a hit
MAX_OFFSET_SECONDS = 30.0  # between a match and the best match of its hit


@dataclass
class Moment:
    """One matching line or shot."""

    start: float  # in seconds, or in rows of the file for plots and scripts
    end: float
    text: str
    score: float

    @classmethod
    def from_values(cls, start: float, end: float, text: str, score: float) -> Self:
        """Return a moment whose numbers are Python floats, rounded for output."""
        return cls(round(float(start), 3), round(float(end), 3), text, round(float(score), 4))


@dataclass
class Hit:
    """Adjacent matches, with the `start`, `end`, `text` and `score` of the best. The fields are the JSON keys."""

    movie: str
    source: str
    start: float
    end: float
    text: str  # for a shot, the subtitle that overlaps it, if any
    score: float  # from 0 to 1
    span: list[float]  # the start and end of all of its matches
    neighbours: list[Moment] = field(default_factory=list)  # the other matches, in story order
    transcribed: bool = False
    picture: int | None = None  # the keyframe's index in the movie's `pictures` shard
    film: str | None = None  # the path of the media file
    clip: str | None = None  # the path that --clips wrote

    # The number of `neighbours` before the best match. `start` cannot tell, as the sentences of one row share it.
    # Without an annotation it is not a field, and so not a JSON key.
    best_index = 0

    @classmethod
    def from_moments(cls, movie: str, source: str, moments: list[Moment], best_index: int) -> Self:
        """Return the hit that merges `moments`, which are in story order."""
        best = moments[best_index]
        neighbours = moments[:best_index] + moments[best_index + 1 :]
        span = [min(moment.start for moment in moments), max(moment.end for moment in moments)]
        hit = cls(movie, source, best.start, best.end, best.text, best.score, span, neighbours)
        hit.best_index = best_index
        return hit

    @property
    def is_timed(self) -> bool:
        return self.source in (*TIMED_SOURCES, KEYFRAME_SOURCE)

    @property
    def label(self) -> str:
        """The source for display, which shows whether `text` was transcribed."""
        if not self.transcribed:
            return self.source
        return f"{KEYFRAME_SOURCE}; line transcribed" if self.source == KEYFRAME_SOURCE else "transcribed"

    @property
    def location(self) -> str:
        """The timestamp or the 1-based line number, for display."""
        return format_timestamp(self.start) if self.is_timed else f"line {self.start + 1:.0f}"


def format_timestamp(seconds: float) -> str:
    """Return `seconds` as H:MM:SS.S."""
    total_minutes, deciseconds = divmod(round(seconds * 10), 600)
    hours, minutes = divmod(total_minutes, 60)
    return f"{hours}:{minutes:02}:{deciseconds / 10:04.1f}"


def merge_matches(
    rows: np.ndarray, scores: np.ndarray, can_merge: Callable[[int, int, int], bool]
) -> Iterator[tuple[int, list[int]]]:
    """Group the ascending `rows` greedily, and yield each group's best row and all its rows, by descending score.

    `can_merge(best_row, edge_row, row)` tells whether a group that extends to `edge_row` absorbs the next match.
    """
    match_rows = rows.tolist()
    is_merged = np.zeros(len(match_rows), bool)

    def find_edge(best_index: int, step: int) -> int:
        edge_index = best_index
        while 0 <= edge_index + step < len(match_rows) and not is_merged[edge_index + step]:
            if not can_merge(match_rows[best_index], match_rows[edge_index], match_rows[edge_index + step]):
                break
            edge_index += step
        return edge_index

    for best_index in np.argsort(-scores, stable=True).tolist():
        if not is_merged[best_index]:
            group = slice(find_edge(best_index, -1), find_edge(best_index, 1) + 1)
            is_merged[group] = True
            yield match_rows[best_index], match_rows[group]


def are_close_in_time(start: np.ndarray, end: np.ndarray, best_row: int, edge_row: int, row: int) -> bool:
    """Return True if `row` is close enough to join a hit that extends from `best_row` to `edge_row`."""
    gap = start[max(edge_row, row)] - end[min(edge_row, row)]
    offset = abs(start[row] - start[best_row])
    return bool(gap <= MAX_GAP_SECONDS and offset <= MAX_OFFSET_SECONDS)
