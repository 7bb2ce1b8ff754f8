"""Conversions between times in seconds and sample indices. Sample k is at k / fps seconds."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from pipeline.records import Story

# Containers round timestamps to a millisecond, so a frame that starts this much later counts as displayed.
TOLERANCE_SECONDS = 0.001
SILENT_LINE_SECONDS = 4.0
MAX_HOURS = 24

type Span = Sequence[float]  # start and end, in seconds


def to_sample_index(seconds: ArrayLike, fps: float) -> np.ndarray:
    """Return the index of the first sample at or after `seconds`."""
    return np.ceil((np.asarray(seconds, float) - TOLERANCE_SECONDS) * fps).astype(np.int64).clip(0)


def list_samples(spans: Sequence[Span], fps: float) -> np.ndarray:
    """Return the ascending indices of the samples inside any [start, end) of `spans`."""
    starts, stops = to_sample_index(spans, fps).T
    return _merge_ranges(starts, stops)


def find_displayed_frames(frame_times: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Return the index of the frame that is displayed at each of `seconds`. Before the first frame it is 0."""
    return (np.searchsorted(frame_times, seconds + TOLERANCE_SECONDS, side="right") - 1).clip(0)


def find_subshots(story: Story, samples: np.ndarray, fps: float) -> tuple[np.ndarray, np.ndarray]:
    """Return `starts` and `stops`, such that the subshot of line i is `samples[starts[i] : stops[i]]`.

    A line that contains no sample gets the one nearest its midpoint, if that is within one sample period.
    Otherwise its subshot is empty.
    """
    starts = np.searchsorted(samples, to_sample_index(story.start, fps))
    stops = np.searchsorted(samples, to_sample_index(story.end, fps))
    if not len(samples):
        return starts, stops
    midpoints = np.add(story.start, story.end) / 2 * fps  # in samples
    preceding = (starts - 1).clip(0)
    following = starts.clip(max=len(samples) - 1)
    is_preceding_nearer = abs(samples[preceding] - midpoints) <= abs(samples[following] - midpoints)
    nearest = np.where(is_preceding_nearer, preceding, following)
    uses_nearest = (starts == stops) & (abs(samples[nearest] - midpoints) <= 1)
    return np.where(uses_nearest, nearest, starts), np.where(uses_nearest, nearest + 1, stops)


def list_required_samples(story: Story, samples: np.ndarray, fps: float) -> np.ndarray:
    """Return those of `samples` that belong to the subshot of any line of `story`."""
    starts, stops = find_subshots(story, samples, fps)
    return samples[_merge_ranges(starts, stops)]


def _merge_ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return the ascending integers in the union of the ranges [start, stop)."""
    mask = np.zeros(stops.max(initial=0), bool)
    for start, stop in zip(starts, stops, strict=True):
        mask[start:stop] = True
    return np.flatnonzero(mask)


def fill_silences(story: Story, duration: float, min_seconds: float = SILENT_LINE_SECONDS) -> Story:
    """Return `story` with each silence of at least `min_seconds` divided into empty lines of SILENT_LINE_SECONDS."""
    rows = list(zip(story.start, story.end, story.lines, strict=True))
    end_marker = (duration, duration, "")
    silent_rows = []
    silence_start = 0.0
    for line_start, line_end, _ in [*rows, end_marker]:
        silence_end = min(line_start, duration)
        if silence_end - silence_start >= min_seconds or not story.lines:
            starts = np.arange(silence_start, silence_end - TOLERANCE_SECONDS, SILENT_LINE_SECONDS).tolist()
            silent_rows += [(start, min(start + SILENT_LINE_SECONDS, silence_end), "") for start in starts]
        silence_start = max(silence_start, line_end)
    return build_story(rows + silent_rows)


def build_story(rows: Sequence[tuple[float, float, str]]) -> Story:
    """Return the story of the (start, end, line) `rows`, sorted by time."""
    rows = sorted(rows, key=lambda row: row[:2])
    return Story(
        lines=[line for _, _, line in rows],
        start=[float(start) for start, _, _ in rows],
        end=[float(end) for _, end, _ in rows],
    )
