"""The Searching Student with a Convolutional Brain (Tapaswi et al. 2016), fusing TF-IDF and word vector cosines.

Shapes: b questions, c choices, w windows of story lines.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn
from torch.nn.functional import normalize

from model.base import Model, Recipe
from model.data.corpus import Corpus, tokenize_questions
from model.features.stems import detect_language, get_stemmer
from model.networks.ops.long_stories import apply_in_chunks, distribute_window_weights
from pipeline.records import Question
from pipeline.text.sentences import tokenize
from pipeline.text.weighting import compute_smoothed_idf

WINDOW_LINES = {"plot": 1, "dvs": 4, "subtitles": 10, "script": 10}  # adjacent windows overlap by half
SIMILARITY_COUNT = 4  # TF-IDF and word vector cosines, of the question and of the choice
HIDDEN_SIZE = 10
INPUT_SCALE = 3
ATTENTION_INVERSE_TEMPERATURE = 10
EPSILON = 1e-9


class SSCB(Model):
    """Scores a choice by 1×1 convolutions over its cosines with the windows, then max and mean pooling."""

    recipes = {"default": Recipe(learning_rate=1e-2, epochs=60, patience=8)}

    @classmethod
    def configure(cls, corpus: Corpus, movies: Sequence[str], recipe: str) -> dict[str, Any]:
        return {"stemmer": detect_language(corpus, movies)}

    def __init__(self, stemmer: str = "en") -> None:
        super().__init__()
        self.stemmer = stemmer
        # A linear layer along the last axis is a 1×1 convolution over choices and windows.
        first_layer = nn.Linear(SIMILARITY_COUNT, HIDDEN_SIZE)
        second_layer = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)
        self.fuse = nn.Sequential(first_layer, nn.ReLU(), second_layer)
        self.output = nn.Linear(2 * HIDDEN_SIZE, 1)
        with torch.no_grad():  # with nonnegative weights, the initial logit increases with every cosine
            for layer in (first_layer, second_layer, self.output):
                layer.weight.abs_()

    def read_questions(self, corpus: Corpus, key: str | None, questions: Sequence[Question]) -> tuple[Tensor]:
        """Return (b, c, w, 4): the cosines of the question and of the choice with each window."""
        lines = [tokenize(line) for line in corpus.story(key).lines]
        window_size = WINDOW_LINES[corpus.source]
        windows = [
            [word for line in lines[start : start + window_size] for word in line]
            for start in _get_window_starts(len(lines), window_size)
        ]
        texts = tokenize_questions(questions, 1)
        tfidf_cosines = self._compute_tfidf_cosines(texts, windows)
        embedding_cosines = _compute_embedding_cosines(corpus, texts, windows)
        cosines = torch.stack([tfidf_cosines, embedding_cosines], 2)
        cosines = cosines.unflatten(0, (len(questions), -1))  # (b, 1 + c, w, 2)
        choice_cosines = cosines[:, 1:]
        question_cosines = cosines[:, :1].expand_as(choice_cosines)
        return (torch.cat([question_cosines, choice_cosines], 3),)

    def forward(self, story: Tensor, similarity: Tensor) -> Tensor:
        return apply_in_chunks(self._compute_logits, similarity, similarity.shape[2])

    def attention(self, corpus: Corpus, key: str, question: Question) -> Tensor:
        (similarity,) = self.read_questions(corpus, key, [question])
        window_attention = (ATTENTION_INVERSE_TEMPERATURE * similarity.sum(3).amax(1)).softmax(1)  # (1, w)
        line_count = corpus.get_line_count(key)
        window_size = WINDOW_LINES[corpus.source]
        window_starts = torch.tensor(_get_window_starts(line_count, window_size))
        return distribute_window_weights(window_attention, window_starts, torch.ones(window_size), line_count)

    def _compute_logits(self, similarity: Tensor) -> Tensor:
        hidden = self.fuse(INPUT_SCALE * similarity)  # (b, c, w, hidden size)
        pooled = torch.cat([hidden.amax(2), hidden.mean(2)], 2)  # (b, c, 2·hidden size)
        return self.output(pooled)[..., 0]  # (b, c)

    def _compute_tfidf_cosines(self, texts: list[list[str]], windows: list[list[str]]) -> Tensor:
        """Return (texts, w): the cosines of the stems' TF-IDF vectors, with each window as a document."""
        stem_word = get_stemmer(self.stemmer)
        window_count = len(windows)
        _, counts = _count_terms([[stem_word(word) for word in words] for words in windows + texts])
        document_frequency = (counts[:window_count] > 0).sum(0)
        tfidf = (counts.log1p() * compute_smoothed_idf(document_frequency, window_count)).tocsr()
        norms = np.sqrt(tfidf.power(2).sum(1) + EPSILON)
        tfidf = (tfidf / norms[:, None]).tocsr()
        return torch.from_numpy((tfidf[window_count:] @ tfidf[:window_count].T).toarray()).float()


def _compute_embedding_cosines(corpus: Corpus, texts: list[list[str]], windows: list[list[str]]) -> Tensor:
    """Return (texts, w): the cosines of the SIF-weighted sums of word vectors."""
    encoder = corpus.cache.encoder(corpus.source)
    words, counts = _count_terms(windows + texts)
    weighted_vectors = encoder.get_vectors(words) * encoder.get_sif_weights(words)[:, None]
    embeddings = normalize(torch.from_numpy(counts @ weighted_vectors))
    return embeddings[len(windows) :] @ embeddings[: len(windows)].T


def _get_window_starts(line_count: int, window_size: int) -> range:
    return range(0, line_count, math.ceil(window_size / 2))


def _count_terms(texts: list[list[str]]) -> tuple[list[str], csr_array]:
    """Return the distinct terms of `texts`, and their counts (texts, terms)."""
    columns: dict[str, int] = {}
    column_indices = [columns.setdefault(term, len(columns)) for terms in texts for term in terms]
    row_offsets = np.cumsum([0, *map(len, texts)])
    values = np.ones(len(column_indices), np.float32)
    counts = csr_array((values, column_indices, row_offsets), shape=(len(texts), len(columns)))
    counts.sum_duplicates()
    return list(columns), counts
