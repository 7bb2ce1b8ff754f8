"""The tokenization and position encoding of the `text` stage."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pipeline.text.sentences import WordVectors, tokenize
from tests.pipeline.reference import encode_sentence

WORD_VECTORS = WordVectors(["a", "b", "c"], np.ones(3), np.random.RandomState(0).randn(3, 7).astype(np.float32))


def test_tokenize_normalizes_words_in_any_script():
    assert tokenize("Rick’s café DIDN’T") == tokenize("rick's cafe\u0301 didn't") == ["rick", "café", "didn't"]
    assert tokenize("Привет, мир! 東京") == ["привет", "мир", "東", "京"]


@given(st.lists(st.lists(st.sampled_from(["a", "b", "c", "unknown"]), max_size=6), min_size=1, max_size=4))
def test_position_encoding_matches_the_reference(sentences):
    expected = [encode_sentence(words, WORD_VECTORS) for words in sentences]
    np.testing.assert_allclose(WORD_VECTORS.encode(sentences), expected, atol=1e-5)
