"""A seeded simulation of the intervals' coverage and the paired test's false positive rate.

Run it with: python -m benchmarks.intervals
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from model.evaluation.intervals import compute_accuracy_interval, run_paired_test

MOVIE_COUNTS = (2, 3, 4, 5, 14, 100)
TRIAL_COUNT = 5000
POPULATION_SIZE = 1_000_000  # of movies, from which the true accuracy is estimated


class Scenario(NamedTuple):
    """Each movie has a uniformly distributed number of questions, and a normally distributed logit of accuracy."""

    min_questions: int
    max_questions: int
    logit_std: float
    logit_mean: float


SCENARIOS = {
    "20 to 50 questions a movie": Scenario(20, 50, logit_std=0.6, logit_mean=0.3),
    "the same, all movies equally hard": Scenario(20, 50, logit_std=0.0, logit_mean=0.3),
    "the same, 86% accuracy": Scenario(20, 50, logit_std=0.6, logit_mean=2.0),
    "3 to 100 questions a movie": Scenario(3, 100, logit_std=0.6, logit_mean=0.3),
    "4 questions a movie": Scenario(4, 4, logit_std=0.6, logit_mean=0.3),
}


def simulate_trials(movie_count: int, scenario: Scenario, trial_count: int) -> tuple[float, float]:
    """Return the coverage of the true accuracy, and the false positive rate for two equal models, in percent."""
    rng = np.random.default_rng(movie_count)
    true_accuracy = 100 * expit(scenario.logit_mean + scenario.logit_std * rng.standard_normal(POPULATION_SIZE)).mean()
    covered_count = 0
    false_positive_count = 0
    for _ in range(trial_count):
        question_counts = rng.integers(scenario.min_questions, scenario.max_questions + 1, movie_count)
        movie_indices = np.repeat(np.arange(movie_count), question_counts)
        # The two models share half of the variance of a movie's logit.
        shared_effects = rng.standard_normal(movie_count)
        model_effects = rng.standard_normal((2, movie_count))
        logits = scenario.logit_mean + scenario.logit_std * (shared_effects + model_effects) / 2**0.5
        is_correct = rng.random((2, len(movie_indices))) < expit(logits[:, movie_indices])
        first_scores, second_scores = is_correct.astype(float)
        lower_bound, upper_bound = compute_accuracy_interval(first_scores, movie_indices, min_movies=2)
        covered_count += lower_bound <= true_accuracy <= upper_bound
        false_positive_count += run_paired_test(
            first_scores - second_scores, movie_indices, min_movies=2
        ).is_significant
    return 100 * covered_count / trial_count, 100 * false_positive_count / trial_count


def main() -> None:
    print("| Movies |", " | ".join(map(str, MOVIE_COUNTS)), "|")
    print("|" + "---|" * (len(MOVIE_COUNTS) + 1))
    for name, scenario in SCENARIOS.items():
        results = [simulate_trials(movie_count, scenario, TRIAL_COUNT) for movie_count in MOVIE_COUNTS]
        cells = [f"{coverage:.1f} / {false_positive_rate:.1f}" for coverage, false_positive_rate in results]
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
