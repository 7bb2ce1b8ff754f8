import math

import numpy as np
import pytest

from pipeline.text.weighting import compute_idf, compute_normalized_idf, compute_sif_weights, compute_smoothed_idf


def test_idf_equals_the_bm25_formula():
    expected = [math.log(1 + (10 - frequency + 0.5) / (frequency + 0.5)) for frequency in range(11)]
    assert compute_idf(np.arange(11), 10) == pytest.approx(expected)


def test_normalized_idf_is_one_for_an_absent_term_at_any_document_count():
    idf = compute_normalized_idf(np.array([[0, 0], [3, 1000]]), np.array([3, 1000]))
    assert idf[0] == pytest.approx([1, 1])
    assert idf[1] == pytest.approx([math.log(8 / 7, 8), math.log(2002 / 2001, 2002)])


def test_normalized_idf_preserves_float32():
    assert compute_normalized_idf(np.float32([0, 2]), 5).dtype == np.float32


def test_smoothed_idf_is_positive_for_a_term_in_every_document():
    assert compute_smoothed_idf(np.array([7, 3]), 7) == pytest.approx([0.1, math.log(2) + 0.1])


def test_sif_weight_is_one_half_where_the_frequency_equals_the_smoothing():
    assert compute_sif_weights(np.array([0, 0.001, 0.003]), 0.001) == pytest.approx([1, 0.5, 0.25])
