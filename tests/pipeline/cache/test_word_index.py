from itertools import pairwise

import numpy as np
import Stemmer
from hypothesis import given
from hypothesis import strategies as st

from pipeline.cache.shards import ShardWriter, open_shard
from pipeline.cache.word_index import WordIndex
from pipeline.records import Story
from pipeline.text.terms import hash_bigrams, hash_terms

WORDS = st.sampled_from(["run", "runs", "running", "door", "doors", "red", "東", "ключ"])
LINES = st.lists(WORDS, max_size=4).map(" ".join)
STORIES = st.lists(st.lists(LINES, min_size=1, max_size=4), max_size=3)


def create_story(lines):
    return Story(lines, list(range(len(lines))), list(range(1, len(lines) + 1)))


def count_distinct_terms(words, language):
    return len(set(hash_terms(words, language)))


@given(STORIES, WORDS, WORDS)
def test_postings_list_the_lines_that_contain_a_stem_or_bigram(stories, first_word, second_word):
    index = WordIndex.build([("key", "plot", create_story(lines), {}) for lines in stories], None)
    all_lines = [line for lines in stories for line in lines]
    assert [index.get_line(row) for row in range(len(index))] == all_lines

    stemmer = Stemmer.Stemmer("english")
    line_stems = [stemmer.stemWords(line.split()) for line in all_lines]
    bigram = tuple(stemmer.stemWords([first_word, second_word]))
    rows_with_stem = [row for row, stems in enumerate(line_stems) if bigram[0] in stems]
    rows_with_bigram = [row for row, stems in enumerate(line_stems) if bigram in pairwise(stems)]
    terms = hash_terms([first_word, second_word], None)
    assert index.get_postings(terms[0]).tolist() == rows_with_stem
    assert index.get_postings(hash_bigrams(terms)[0]).tolist() == rows_with_bigram


def test_stems_depend_on_the_language_and_ignore_accents():
    assert count_distinct_terms(["chantaient", "chantait"], "fr") == 1
    assert count_distinct_terms(["chantaient", "chantait"], None) == 2
    assert count_distinct_terms(["zoë", "zoe"], None) == 1
    assert count_distinct_terms(["東", "東"], "ja") == 1


def test_stored_vectors_preserve_cosines_and_signs(tmp_path):
    vectors = np.random.RandomState(0).randn(31, 100).astype(np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    line_vectors = vectors[:30]
    query_vector = vectors[30]
    lines = [f"line {number}" for number in range(30)]
    stories = [
        ("a", "plot", create_story(["not encoded"]), {}),
        ("b", "dvs", create_story(lines), dict(zip(lines, line_vectors, strict=True))),
    ]
    with ShardWriter(tmp_path / "index.h5", tmp_path, "", {}, tmp_path).open_shard() as shard:
        WordIndex.build(stories, None).write(shard)
    with open_shard(tmp_path / "index.h5") as shard:
        index = WordIndex.from_shard(shard)

    assert index.keys == ["a", "b"]
    assert index.sources == ["plot", "dvs"]
    assert index.get_line(30) == "line 29"
    expected_cosines = [0, *line_vectors @ query_vector]
    np.testing.assert_allclose(index.compute_cosines(query_vector, np.arange(31)), expected_cosines, atol=0.003)
    expected_distances = ((line_vectors > 0) != (query_vector > 0)).sum(1)
    # Quantization rounds a few small values to zero.
    np.testing.assert_allclose(index.compute_hamming_distances(query_vector)[1:], expected_distances, atol=2)
