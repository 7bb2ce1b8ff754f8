"""Stemming, and the hashed terms that text search indexes."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from threading import Lock

import numpy as np
import Stemmer
import xxhash

STOP_WORDS = frozenset(
    "a about after all also am an and any are as at be because been before being but by can could did didn't do does "
    "doesn't don't for from had has have he her hers him his how i if in into is isn't it its me my no not of on or "
    "our out she should so some somebody someone something than that the their them then there these they this those "
    "to up us was we were what when where which while who whom whose why will with would yes you your".split()
)
COMBINING_ACCENT = re.compile("[\u0300-\u036f]")
BIGRAM_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # any large odd number
STEM_CACHE_SIZE = 200_000


@cache
def get_stemmer(language: str | None) -> Callable[[str], str]:
    """Return a memoized, thread-safe function from a word to its Snowball stem.

    `language` is an ISO 639 code or an English name, and None means English. For a language that Snowball lacks, the
    function is the identity.
    """
    try:
        stemmer = Stemmer.Stemmer(language or "en", maxCacheSize=0)
    except KeyError:
        return str
    lock = Lock()  # a Snowball stemmer has mutable state

    @lru_cache(maxsize=STEM_CACHE_SIZE)
    def stem_word(word: str) -> str:
        with lock:
            return stemmer.stemWord(word)

    return stem_word


def hash_terms(words: Sequence[str], language: str | None) -> np.ndarray:
    """Return a 64-bit hash of each word's stem, ignoring accents."""
    stems = map(get_stemmer(language), words)
    hashes = (xxhash.xxh3_64_intdigest(_strip_accents(stem).encode()) for stem in stems)
    return np.fromiter(hashes, np.uint64, len(words))


def hash_bigrams(terms: np.ndarray) -> np.ndarray:
    """Return a hash of each pair of adjacent `terms`."""
    return terms[:-1] * BIGRAM_MULTIPLIER + terms[1:]


def _strip_accents(word: str) -> str:
    return word if word.isascii() else COMBINING_ACCENT.sub("", unicodedata.normalize("NFD", word))
