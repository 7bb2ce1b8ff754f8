"""Detection of gradual transitions between shots: dissolves, fades and wipes.

Distances are root mean square differences (0 to 255) between downscaled frames.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np
from PIL import Image

DOWNSCALED_SIDE = 24
MAX_TRANSITION_SECONDS = 6.0

# The frames on the two sides of a transition must differ in content, not only in brightness.
MIN_DISTANCE = 10.0
MAX_CORRELATION = 0.8
MIN_CONTRAST = 4.0  # standard deviation of a frame's pixels

# The deviation of a dissolve from a linear blend, relative to the distance between its ends. A cut has about 0.29.
MAX_BLEND_RESIDUAL = 0.24
MAX_BLEND_ENERGY_RATIO = 0.85  # of a dissolve's edge energy to that of its ends. Unrelated shots give about 0.67.
# The largest distance between consecutive frames, relative to that between the ends.
MAX_BLEND_STEP = 0.4
MAX_WIPE_STEP = 0.55
# The relative deviation of a dissolve's edge energy from its parabola. A constant energy has about 0.7.
MAX_EDGE_ENERGY_ERROR = 0.2
MIN_DIP_STEP_COUNT = 4

MAX_STATIC_DISTANCE = 3.0  # between consecutive frames
MIN_STATIC_SECONDS = 0.5

# Scores n intervals of m frames, given the frame indices before (n, 1), inside (n, m) and after (n, 1) them,
# and the blend weights (m,) that the frames inside would have in a dissolve.
type IntervalScorer = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def find_transitions(frames: Sequence[np.ndarray], is_cut: np.ndarray, fps: float) -> list[range]:
    """Return the frame indices of each transition, in order. At least one other frame precedes and follows each.

    `is_cut` tells for each of the RGB `frames` whether a hard cut precedes it.
    """
    pixels = _downscale_frames(frames)
    edge_energies = np.array([_compute_edge_energy(frame) for frame in frames])
    squared_distances = _compute_squared_distances(pixels)
    centred = (pixels - pixels.mean(1, keepdims=True)).reshape(len(pixels), -1)
    # The floor gives a blank frame a correlation near 0 with any other, so a fade is a dissolve to a blank frame.
    normalized = centred / np.maximum(centred.std(1), MIN_CONTRAST)[:, None]
    correlations = normalized @ normalized.T / normalized.shape[1]
    has_new_content = (correlations < MAX_CORRELATION) & (squared_distances > MIN_DISTANCE**2)

    candidates = [
        # Without the mean colour, which would dominate the distance to a black frame and hide any shot on the way.
        *_find_linear_blends(_compute_squared_distances(centred), edge_energies, has_new_content, fps),
        *_find_edge_energy_dips(edge_energies, has_new_content, is_cut, fps),
        *_find_wipes(squared_distances, has_new_content, is_cut, fps),
    ]
    return _suppress_overlaps(candidates)


def _downscale_frames(frames: Sequence[np.ndarray]) -> np.ndarray:
    """Return the box-filtered RGB `frames` as floats of shape (frame_count, pixel_count, 3)."""
    size = (DOWNSCALED_SIDE, DOWNSCALED_SIDE)
    images = [Image.fromarray(frame).resize(size, Image.Resampling.BOX) for frame in frames]
    return np.array(images, np.float64).reshape(len(frames), -1, 3)


def _compute_edge_energy(frame: np.ndarray) -> float:
    """Return the mean squared gradient of the green channel of `frame`, at half its resolution."""
    green = frame[::2, ::2, 1].astype(np.float32)
    return float(np.square(np.diff(green, axis=0)).mean() + np.square(np.diff(green, axis=1)).mean())


def _compute_squared_distances(pixels: np.ndarray) -> np.ndarray:
    """Return the mean squared difference between each pair of frames."""
    vectors = pixels.reshape(len(pixels), -1)
    products = vectors @ vectors.T / vectors.shape[1]
    squared_norms = products.diagonal()
    return (squared_norms[:, None] + squared_norms - 2 * products).clip(0)


def _find_linear_blends(
    squared_distances: np.ndarray, edge_energies: np.ndarray, has_new_content: np.ndarray, fps: float
) -> list[range]:
    """Return the intervals whose pixels are close to a linear blend of the two frames around them, best first."""

    def score_intervals(before: np.ndarray, inside: np.ndarray, after: np.ndarray, weights: np.ndarray) -> np.ndarray:
        # Stewart's theorem gives the distance from each frame to (1 - weight) * before + weight * after.
        squared_residuals = (
            (1 - weights) * squared_distances[before, inside]
            + weights * squared_distances[after, inside]
            - weights * (1 - weights) * squared_distances[before, after]
        )
        residuals = np.sqrt(squared_residuals.mean(1).clip(0))
        distances = np.sqrt(squared_distances[before, after].ravel())
        # A slow pan over a smooth scene is nearly linear too, but it keeps its edge energy.
        interpolated_energies = (1 - weights) * edge_energies[before] + weights * edge_energies[after]
        has_dip = edge_energies[inside].sum(1) <= MAX_BLEND_ENERGY_RATIO * interpolated_energies.sum(1)
        # So is a shot between two cuts, if its colours lie between those of its neighbours.
        largest_steps = np.sqrt(squared_distances[inside - 1, inside].max(1))
        is_gradual = largest_steps <= max(MAX_BLEND_STEP, 2 * weights[0]) * distances
        # The score is highest for the whole dissolve: a part has a smaller distance, and more has a larger residual.
        return np.where(has_dip & is_gradual, MAX_BLEND_RESIDUAL * distances - residuals, 0)

    return _rank_intervals(score_intervals, has_new_content, range(2, int(MAX_TRANSITION_SECONDS * fps) + 1))


def _find_edge_energy_dips(
    edge_energies: np.ndarray, has_new_content: np.ndarray, is_cut: np.ndarray, fps: float
) -> list[range]:
    """Return the intervals whose edge energy follows the parabola of a dissolve, best first.

    The edges of two shots are uncorrelated, so an equal blend has half their mean energy, however fast they move.
    """

    def score_intervals(before: np.ndarray, inside: np.ndarray, after: np.ndarray, weights: np.ndarray) -> np.ndarray:
        expected = (1 - weights) ** 2 * edge_energies[before] + weights**2 * edge_energies[after]
        relative_errors = (edge_energies[inside] - expected) / expected.clip(1e-6)
        scores = MAX_EDGE_ENERGY_ERROR - np.sqrt(np.square(relative_errors).mean(1))
        has_cut = is_cut[inside].any(1) | is_cut[after].ravel()
        return np.where(has_cut, 0, scores * len(weights))

    step_counts = range(MIN_DIP_STEP_COUNT, int(MAX_TRANSITION_SECONDS * fps) + 1)
    return _rank_intervals(score_intervals, has_new_content, step_counts)


def _rank_intervals(score_intervals: IntervalScorer, has_new_content: np.ndarray, step_counts: range) -> list[range]:
    """Return the intervals with a positive score, best first, among those between two frames of different content."""
    scored_intervals = []
    for step_count in step_counts:
        before = np.flatnonzero(has_new_content.diagonal(step_count))[:, None]
        offsets = np.arange(1, step_count)
        scores = score_intervals(before, before + offsets, before + step_count, offsets / step_count)
        for index, score in zip(before.ravel().tolist(), scores.tolist(), strict=True):
            if score > 0:
                scored_intervals.append((score, range(index + 1, index + step_count)))
    scored_intervals.sort(key=lambda pair: pair[0], reverse=True)
    return [interval for _, interval in scored_intervals]


def _find_wipes(
    squared_distances: np.ndarray, has_new_content: np.ndarray, is_cut: np.ndarray, fps: float
) -> Iterator[range]:
    """Yield the intervals of any continuous change between two static shots, such as a wipe or a slide."""
    steps = np.sqrt(squared_distances.diagonal(1))
    is_static = steps <= MAX_STATIC_DISTANCE
    edges = np.flatnonzero(np.diff(is_static, prepend=False, append=False)).reshape(-1, 2).tolist()
    static_runs = [(first, last) for first, last in edges if last - first >= MIN_STATIC_SECONDS * fps]
    for (_, before), (after, _) in pairwise(static_runs):
        interval = range(before + 1, after)
        has_small_steps = steps[before:after].max() <= MAX_WIPE_STEP * np.sqrt(squared_distances[before, after])
        is_continuous = has_small_steps or not is_cut[before + 1 : after + 1].any()
        if is_continuous and has_new_content[before, after] and 0 < len(interval) <= MAX_TRANSITION_SECONDS * fps:
            yield interval


def _suppress_overlaps(candidates: list[range]) -> list[range]:
    """Return, in order of time, the `candidates` that neither overlap nor touch an accepted earlier candidate."""
    accepted: list[range] = []
    for candidate in candidates:
        if all(candidate.stop < other.start or other.stop < candidate.start for other in accepted):
            accepted.append(candidate)
    return sorted(accepted, key=lambda interval: interval.start)
