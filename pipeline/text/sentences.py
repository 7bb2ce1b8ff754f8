"""Tokenization, word vector lookup, and position-encoded sentence vectors."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, count, repeat
from typing import TYPE_CHECKING

import numpy as np
import regex
import xxhash

from pipeline.text.weighting import compute_sif_weights

if TYPE_CHECKING:
    from torch import Tensor

# Scripts that are written without spaces are tokenized into characters.
UNSEGMENTED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSEGMENTED_SCRIPTS}]]"
WORD = regex.compile(rf"{LETTER}+(?:'{LETTER}+)*|[[{UNSEGMENTED_SCRIPTS}]&&\p{{L}}]\p{{M}}*", regex.V1)
ASCII_WORD = re.compile(r"[a-z0-9]+(?:'[a-z0-9]+)*")
APOSTROPHES = str.maketrans("’‘ʼ´", "''''")
SIF_SMOOTHING = 1e-3
SCALE_SAMPLE_ROWS = 10_000


def tokenize(text: str) -> list[str]:
    """Return the case-folded words of `text`. A final 's is removed, so that "Rick's" matches "Rick"."""
    if text.isascii():
        words = ASCII_WORD.findall(text.lower())
        if "'" not in text:
            return words
    else:
        words = WORD.findall(unicodedata.normalize("NFKC", text.translate(APOSTROPHES)).casefold())
    return [word.removesuffix("'s") for word in words]


def compute_position_encoding[T: (np.ndarray, Tensor)](relative_position: T) -> tuple[T, T]:
    """Return the intercept and the slope in d/D of l_jd = (1 − j/M) + (d/D)(2j/M − 1). `relative_position` is j/M."""
    return 1 - relative_position, 2 * relative_position - 1


class WordVectors:
    """A table of word vectors. An out-of-vocabulary word gets a random vector that is seeded by its hash."""

    def __init__(self, words: Sequence[str], counts: np.ndarray, vectors: np.ndarray) -> None:
        self.index = {word: row for row, word in enumerate(words)}
        self.counts = counts  # (vocabulary,)
        self.vectors = vectors  # (vocabulary, width)
        self.width = vectors.shape[1]
        self._oov_vectors: dict[str, np.ndarray] = {}

    def get_ids(self, words: Sequence[str]) -> np.ndarray:
        """Return each word's row in the table, or -1 if it is out of vocabulary."""
        return np.fromiter(map(self.index.get, words, repeat(-1)), np.int32, len(words))

    def get_vectors(self, words: Sequence[str]) -> np.ndarray:
        """Return a new array of shape (len(words), width)."""
        ids = self.get_ids(words)
        vectors = self.vectors[ids] if self.index else np.empty((len(words), self.width), np.float32)
        for position in np.flatnonzero(ids < 0).tolist():
            vectors[position] = self._get_oov_vector(words[position])
        return vectors

    def get_sif_weights(self, words: Sequence[str]) -> np.ndarray:
        """Return each word's smooth inverse frequency: near 0 for "the", and 1 if it is out of vocabulary."""
        return self._sif_weights[self.get_ids(words)]

    def encode(self, sentences: Sequence[Sequence[str]], use_sif_weights: bool = False) -> np.ndarray:
        """Return Σ_j l_j ∘ w_j for each tokenized sentence: its word vectors w_j, under the position encoding l_j."""
        from scipy.sparse import csr_array

        column_by_word: dict[str, int] = defaultdict(count().__next__)
        columns = np.fromiter(map(column_by_word.__getitem__, chain.from_iterable(sentences)), np.int64)  # (tokens,)
        lengths = np.fromiter(map(len, sentences), np.int64)  # (sentences,)
        offsets = np.r_[0, lengths.cumsum()]  # (sentences + 1,)
        positions = np.arange(1, len(columns) + 1) - offsets[:-1].repeat(lengths)  # (tokens,), j
        words = list(column_by_word)
        word_vectors = self.get_vectors(words)  # (words, width)
        if use_sif_weights:
            word_vectors *= self.get_sif_weights(words)[:, None]

        def sum_weighted(token_weights: np.ndarray) -> np.ndarray:
            matrix = csr_array((token_weights.astype(np.float32), columns, offsets), shape=(len(lengths), len(words)))
            return matrix @ word_vectors  # (sentences, width)

        intercepts, slopes = compute_position_encoding(positions / lengths.repeat(lengths))
        encoded = sum_weighted(slopes)
        encoded *= np.arange(1, self.width + 1, dtype=np.float32) / self.width  # d/D
        encoded += sum_weighted(intercepts)
        return encoded

    @cached_property
    def _sif_weights(self) -> np.ndarray:
        """One weight for each row, and a last one for the ID -1."""
        frequencies = np.r_[self.counts / max(1, self.counts.sum()), 0]
        return compute_sif_weights(frequencies, SIF_SMOOTHING).astype(np.float32)

    @cached_property
    def _oov_scale(self) -> float:
        """The standard deviation of out-of-vocabulary vectors, which matches the table's root mean square."""
        if len(self.vectors) <= 1:
            return self.width**-0.5
        return float(np.sqrt(np.square(self.vectors[:SCALE_SAMPLE_ROWS]).mean()))

    def _get_oov_vector(self, word: str) -> np.ndarray:
        if word not in self._oov_vectors:
            # RandomState, unlike Generator, guarantees the same stream in every numpy release.
            rng = np.random.RandomState(np.frombuffer(xxhash.xxh3_64_digest(word.encode()), "<u4"))
            self._oov_vectors[word] = rng.normal(0, self._oov_scale, (self.width,)).astype(np.float32)
        return self._oov_vectors[word]
