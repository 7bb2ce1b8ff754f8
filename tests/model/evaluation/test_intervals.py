import numpy as np
import pytest
from scipy import stats

from benchmarks.intervals import SCENARIOS, simulate_trials
from model.evaluation.intervals import compute_accuracy_interval, run_paired_test


@pytest.mark.parametrize("movie_count", [5, 14, 100])
@pytest.mark.parametrize("scenario", ["20 to 50 questions a movie", "3 to 100 questions a movie"])
def test_coverage_and_false_positive_rate_are_nominal(movie_count, scenario):
    coverage, false_positive_rate = simulate_trials(movie_count, SCENARIOS[scenario], 600)
    assert 92.5 <= coverage <= 97.5
    assert 2.5 <= false_positive_rate <= 7.5


def test_two_movies_give_no_interval_and_no_test():
    credits = [1.0] * 100
    movies = ["a", "b"] * 50
    assert compute_accuracy_interval(credits, movies) == [0, 100]
    assert "too few movies to tell" in str(run_paired_test(credits, movies))


def test_paired_test_on_equal_sized_movies_matches_the_t_test_of_their_means():
    movie_count = 12
    question_count = 200
    test_count = 3
    generator = np.random.default_rng(0)
    noise = generator.integers(-1, 2, (movie_count, question_count))
    has_noise = generator.random((movie_count, 1)) < 0.7
    effect = generator.random((movie_count, question_count)) < 0.05
    differences = noise * has_noise + effect

    actual = run_paired_test(differences.flatten(), np.repeat(range(movie_count), question_count), test_count)
    expected = stats.ttest_1samp(differences.mean(1), 0)
    expected_interval = [100 * bound for bound in expected.confidence_interval(1 - 0.05 / test_count)]
    assert actual.p == pytest.approx(test_count * expected.pvalue, rel=0.02)
    assert actual.interval == pytest.approx(expected_interval, abs=0.02)


def test_interval_with_one_question_per_movie_matches_wilson():
    expected = stats.binomtest(700, 1000).proportion_ci(method="wilson")
    actual = compute_accuracy_interval([1.0] * 700 + [0.0] * 300, range(1000))
    assert actual == pytest.approx([100 * bound for bound in expected], abs=0.02)
