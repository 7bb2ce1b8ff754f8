"""Duplicate stories by word shingles, which do not depend on how the words are divided into cues."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import xxhash
from numpy.lib.stride_tricks import sliding_window_view

SHINGLE_WORDS = 8
MIN_SHARED_FRACTION = 0.8
# A shingle in more stories than this is boilerplate, such as a theme song or a sentence template.
MAX_STORY_FREQUENCY = 10
MIN_SHARED_COUNT = 10  # of shingles that are not boilerplate
HASH_DTYPE = np.dtype("<i4")
# Runs store the hashes, so these coefficients of the polynomial hash must not change.
COEFFICIENTS = np.uint64(0x9E3779B97F4A7C15) ** np.arange(1, SHINGLE_WORDS + 1, dtype=np.uint64)

type Shingles = bytes  # a sorted array of distinct hashes


def hash_shingles(words: Sequence[str]) -> Shingles:
    """Return the hash of each distinct sequence of SHINGLE_WORDS consecutive words."""
    if len(words) < SHINGLE_WORDS:
        return b""
    word_hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, map(str.encode, words)), np.uint64, len(words))
    shingle_hashes = sliding_window_view(word_hashes, SHINGLE_WORDS) @ COEFFICIENTS
    return np.unique((shingle_hashes >> 32).astype(HASH_DTYPE)).tobytes()


def count_shingles(story: Shingles) -> int:
    return len(story) // HASH_DTYPE.itemsize


def find_contained_stories(stories: Sequence[Shingles]) -> Iterator[tuple[Shingles, list[Shingles]]]:
    """Yield each of the distinct `stories` with those that contain it, which include itself.

    A story contains another if it has MIN_SHARED_FRACTION of its shingles, both with and without the boilerplate.
    A story that is only boilerplate is not yielded.
    """
    if not stories:
        return
    from scipy.sparse import csr_array

    hashes = [np.frombuffer(story, HASH_DTYPE) for story in stories]
    rows = np.repeat(np.arange(len(stories), dtype=np.int32), list(map(len, hashes)))
    _, columns, frequencies = np.unique(np.concatenate(hashes), return_inverse=True, return_counts=True)
    is_rare = frequencies[columns] <= MAX_STORY_FREQUENCY
    ones = np.ones(is_rare.sum(), np.int32)
    incidence = csr_array((ones, (rows[is_rare], columns[is_rare])), shape=(len(stories), len(frequencies)))
    shared = (incidence @ incidence.T).tocoo()  # (stories, stories): counts of rare shingles
    required_counts = np.maximum(MIN_SHARED_COUNT, MIN_SHARED_FRACTION * shared.diagonal())
    is_candidate = shared.data >= required_counts[shared.row]
    containers = defaultdict(list)
    for index, other in zip(shared.row[is_candidate].tolist(), shared.col[is_candidate].tolist(), strict=True):
        if index == other or np.isin(hashes[index], hashes[other], assume_unique=True).mean() >= MIN_SHARED_FRACTION:
            containers[stories[index]].append(stories[other])
    yield from containers.items()
