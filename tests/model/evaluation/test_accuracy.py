import pytest

from model.evaluation.accuracy import compute_vqa_accuracy


@pytest.mark.parametrize(("answer", "expected"), [("bird", 0), ("cat", 0.3), ("Two", 0.6), ("hen", 0.9), ("a dog", 1)])
def test_vqa_accuracy_matches_the_official_metric(answer, expected):
    votes = ["2", "two", "The dog", "dog", "dog.", "dog", "cat", "a hen", "hen", "hen"]
    assert compute_vqa_accuracy(answer, votes) == pytest.approx(expected)
