import pytest
import xxhash

from pipeline.text.terms import get_stemmer, hash_terms


@pytest.mark.parametrize(
    ("language", "word", "expected"),
    [(None, "running", "run"), ("english", "running", "run"), ("de", "katzen", "katz"), ("ja", "running", "running")],
)
def test_get_stemmer(language, word, expected):
    assert get_stemmer(language)(word) == expected


def test_terms_are_hashes_of_unaccented_stems():
    assert hash_terms(["cafés", "cafe"], "en").tolist() == [xxhash.xxh3_64_intdigest(b"cafe")] * 2
