"""Shot boundary detection, and the choice of a keyframe for each shot. It uses pixel statistics, not a model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from pipeline.encoders.shots.transitions import find_transitions

MIN_SHOT_SECONDS = 0.3  # a shorter shot is treated as a flash
MAX_SHOT_SECONDS = 8.0  # a longer shot is split, and each part gets a keyframe

# A cut is a mean absolute pixel difference (0 to 255) of CUT_RATIO times the median of the neighbouring differences.
CUT_RATIO = 2.5
CUT_NEIGHBOUR_COUNT = 3  # on each side
MIN_CUT_THRESHOLD = 4.0
MAX_CUT_THRESHOLD = 60.0

# A shot is also split when motion has replaced this fraction of its colour histogram.
MAX_HISTOGRAM_DRIFT = 0.6
MIN_DRIFT_SECONDS = 2.0

# The blank frames at the end of a fade are not a shot, unless they last longer than this.
MAX_BLANK_SECONDS = 1.0
MAX_BLANK_CONTRAST_RATIO = 0.2  # to the shot at the other end of the fade


@dataclass(frozen=True)
class Shot:
    """Frame indices. `end_index` is exclusive."""

    start_index: int
    end_index: int
    keyframe_index: int


def detect_shots(frames: Sequence[np.ndarray], fps: float) -> list[Shot]:
    """Partition square RGB `frames` into consecutive shots. No keyframe lies inside a detected transition."""
    stride = max(1, len(frames[0]) // 32)
    pixels = np.stack([frame[::stride, ::stride] for frame in frames]).astype(np.int16)
    is_cut = _detect_cuts(pixels)
    histograms = _compute_histograms(pixels)
    transitions = find_transitions(frames, is_cut, fps)

    segment_starts = [0, *(transition.stop for transition in transitions)]
    segment_ends = [*(transition.start for transition in transitions), len(frames)]
    parts = [
        part
        for segment in map(range, segment_starts, segment_ends, strict=True)
        for part in _split_segment(segment, is_cut, histograms, fps)
    ]
    parts = _drop_blank_parts(parts, pixels.std((1, 2)).mean(1), fps)
    # The frames of a transition are divided equally between the shots on its two sides.
    boundaries = [0, *((first.stop + second.start) // 2 for first, second in pairwise(parts)), len(frames)]
    return [
        Shot(start_index, end_index, keyframe_index=part[len(part) // 2])
        for part, (start_index, end_index) in zip(parts, pairwise(boundaries), strict=True)
    ]


def _detect_cuts(pixels: np.ndarray) -> np.ndarray:
    """Return for each frame whether a hard cut precedes it."""
    differences = np.abs(np.diff(pixels, axis=0)).mean((1, 2, 3))
    is_cut = np.zeros(len(pixels), bool)
    for index, difference in enumerate(differences):
        before = differences[max(0, index - CUT_NEIGHBOUR_COUNT) : index]
        after = differences[index + 1 : index + 1 + CUT_NEIGHBOUR_COUNT]
        neighbours = np.concatenate([before, after])
        baseline = np.median(neighbours) if len(neighbours) else 0.0
        is_cut[index + 1] = difference > np.clip(CUT_RATIO * baseline, MIN_CUT_THRESHOLD, MAX_CUT_THRESHOLD)
    return is_cut


def _compute_histograms(pixels: np.ndarray) -> np.ndarray:
    """Return a normalized 4×4×4 colour histogram for each frame."""
    bin_indices = (pixels // 64 @ (16, 4, 1)).reshape(len(pixels), -1)
    return np.stack([np.bincount(row, minlength=64) for row in bin_indices]) / bin_indices.shape[1]


def _split_segment(segment: range, is_cut: np.ndarray, histograms: np.ndarray, fps: float) -> Iterator[range]:
    """Split a `segment` without transitions at cuts, at histogram drift, and into parts of MAX_SHOT_SECONDS."""
    starts = [segment.start]
    for index in segment[1:]:
        seconds = (index - starts[-1]) / fps
        drift = np.abs(histograms[index] - histograms[starts[-1]]).sum() / 2
        has_drifted = drift > MAX_HISTOGRAM_DRIFT and seconds >= MIN_DRIFT_SECONDS
        if has_drifted or (is_cut[index] and seconds >= MIN_SHOT_SECONDS):
            starts.append(index)
    for start, end in pairwise([*starts, segment.stop]):
        part_count = math.ceil((end - start) / max(1, MAX_SHOT_SECONDS * fps))
        for part in np.array_split(np.arange(start, end), part_count):
            yield range(part[0], part[-1] + 1)


def _drop_blank_parts(parts: list[range], contrasts: np.ndarray, fps: float) -> list[range]:
    """Return `parts` without the short blank ones that a fade leads to or from. `contrasts` has a value per frame."""
    blank_parts = set()
    for first, second in pairwise(parts):
        if first.stop < second.start:  # a transition lies between them
            weaker, stronger = sorted((first, second), key=lambda part: contrasts[part].max())
            is_blank = contrasts[weaker].max() <= MAX_BLANK_CONTRAST_RATIO * contrasts[stronger].max()
            if is_blank and len(weaker) <= MAX_BLANK_SECONDS * fps:
                blank_parts.add(weaker)
    return [part for part in parts if part not in blank_parts]
