"""The stemming language of a corpus, and the corpus frequency of each stem."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import chardet

from model.data.corpus import Corpus
from pipeline.text.sentences import WordVectors
from pipeline.text.terms import get_stemmer

NO_STEMMER = "none"
MAX_SAMPLED_MOVIES = 9
MAX_SAMPLED_LINES = 200  # per movie


def detect_language(corpus: Corpus, movies: Sequence[str]) -> str:
    """Return the ISO 639-1 code of the majority language of `movies`, or `NO_STEMMER` if Snowball lacks it."""
    votes = Counter[str | None]()
    for key in movies[:: math.ceil(len(movies) / MAX_SAMPLED_MOVIES)]:
        lines = corpus.story(key).lines
        line_stride = 1 + len(lines) // MAX_SAMPLED_LINES
        sample = " ".join(line for line in lines[::line_stride] if line)
        if sample:
            votes[chardet.detect(sample.encode(), include_encodings=["utf-8"])["language"]] += 1
    language = max(votes, key=votes.__getitem__, default=None) or NO_STEMMER
    return NO_STEMMER if get_stemmer(language) is str else language


@lru_cache(maxsize=4)
def count_stems(encoder: WordVectors, language: str) -> Counter[str]:
    """Return the frequency of each stem in the text that `encoder` was trained on."""
    stem_word = get_stemmer(language)
    stem_counts = Counter[str]()
    for word, count in zip(encoder.index, encoder.counts.tolist(), strict=True):
        stem_counts[stem_word(word)] += count
    return stem_counts
