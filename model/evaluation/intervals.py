"""Confidence intervals and paired tests, clustered by movie, because questions on one movie are not independent.

The variance is the leave-one-movie-out jackknife estimate. Student's t accounts for few clusters of unequal size; a
cluster bootstrap over five movies gives intervals that are far too narrow.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit

ALPHA = 0.05
MIN_MOVIES = 5  # with fewer, the paired test misses its nominal level: see benchmarks/intervals.py
MIN_VARIANCE = 1e-12  # a smaller variance is rounding error
MIN_PRINTED_P_VALUE = 0.001
TOO_FEW_MOVIES = "too few movies to tell"
UNINFORMATIVE_INTERVAL = [0.0, 100.0]


@dataclass(frozen=True)
class PairedTest:
    """A difference of accuracies, in percentage points. With too few movies, `interval` and `p` are None."""

    difference: float
    interval: list[float] | None
    p: float | None

    @property
    def is_significant(self) -> bool:
        """Whether the difference is significant at level ALPHA."""
        return self.p is not None and self.p < ALPHA

    def __str__(self) -> str:
        difference = f"{self.difference:+.1f} points"
        if self.interval is None or self.p is None:
            return f"{difference}; {TOO_FEW_MOVIES}"
        return f"{difference}, 95% interval {format_interval(self.interval)}, p {format_p_value(self.p)}"


class JackknifeEstimate(NamedTuple):
    mean: float  # over the questions
    variance: float  # of the mean
    degrees_of_freedom: float


def compute_accuracy_interval(
    credits: Sequence[float], movies: Sequence[str], min_movies: int = MIN_MOVIES
) -> list[float]:
    """Return the 95% Wilson interval of the mean of `credits`, in percent, at the effective sample size.

    `movies` has the movie of each credit. With fewer than `min_movies` distinct movies, the interval is 0 to 100.
    """
    if len(set(movies)) < min_movies:
        return UNINFORMATIVE_INTERVAL.copy()
    accuracy, variance, degrees_of_freedom = _compute_jackknife_estimate(credits, movies)
    bernoulli_variance = accuracy * (1 - accuracy)
    sample_size = bernoulli_variance / variance if variance > MIN_VARIANCE else len(credits)
    critical_value = float(stdtrit(degrees_of_freedom, 1 - ALPHA / 2))
    center = accuracy * sample_size + critical_value**2 / 2
    half_width = critical_value * math.sqrt(bernoulli_variance * sample_size + critical_value**2 / 4)
    denominator = sample_size + critical_value**2
    # abs() turns a lower bound of -0.0 into 0.0.
    return [abs(round(100 * bound / denominator, 2)) for bound in (center - half_width, center + half_width)]


def run_paired_test(
    differences: Sequence[float], movies: Sequence[str], test_count: int = 1, min_movies: int = MIN_MOVIES
) -> PairedTest:
    """Test whether the per-question `differences` in credit have mean 0, Bonferroni-corrected for `test_count` tests.

    `movies` has the movie of each difference. With fewer than `min_movies` distinct movies, only the mean is returned.
    """
    if len(set(movies)) < min_movies:
        return PairedTest(round(100 * float(np.mean(differences)), 2), None, None)
    mean, variance, degrees_of_freedom = _compute_jackknife_estimate(differences, movies)
    # Agresti and Min's adjustment adds half a discordant pair on each side, so the standard error is never 0.
    standard_error = math.sqrt(variance + 1 / len(differences) ** 2)
    half_width = standard_error * float(stdtrit(degrees_of_freedom, 1 - ALPHA / 2 / test_count))
    lower_bound = max(mean - half_width, -1)
    upper_bound = min(mean + half_width, 1)
    p_value = 2 * float(stdtr(degrees_of_freedom, -abs(mean) / standard_error))
    return PairedTest(
        difference=round(100 * mean, 2),
        interval=[round(100 * lower_bound, 2), round(100 * upper_bound, 2)],
        p=min(1.0, test_count * p_value),
    )


def format_interval(interval: Sequence[float] | None) -> str:
    if interval is None or interval == UNINFORMATIVE_INTERVAL:
        return TOO_FEW_MOVIES
    lower_bound, upper_bound = interval
    return f"{lower_bound:.1f} to {upper_bound:.1f}"


def format_p_value(p_value: float) -> str:
    """Return `p_value` with its relational operator, as in `= 0.032` or `< 0.001`."""
    return f"< {MIN_PRINTED_P_VALUE}" if p_value < MIN_PRINTED_P_VALUE else f"= {p_value:.3f}"


def _compute_jackknife_estimate(values: Sequence[float], movies: Sequence[str]) -> JackknifeEstimate:
    _, movie_indices = np.unique(np.array(movies), return_inverse=True)  # (questions,)
    question_counts = np.bincount(movie_indices)  # (movies,)
    sums = np.bincount(movie_indices, weights=values)  # (movies,)
    mean = sums.sum() / len(values)
    leave_one_out_means = (sums.sum() - sums) / (len(values) - question_counts)  # (movies,)
    variance = (len(question_counts) - 1) * np.mean((leave_one_out_means - mean) ** 2)
    effective_movie_count = len(values) ** 2 / np.sum(question_counts**2)  # Kish's effective sample size
    return JackknifeEstimate(float(mean), float(variance), max(1.0, float(effective_movie_count) - 1))
