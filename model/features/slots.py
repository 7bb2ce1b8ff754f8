"""A story written to memory slots, and each slot's similarity to questions and choices. Nothing here is learned.

With about 1,000 training questions, a learned projection of word vectors overfits and loses exact word matches. On
such a set, the models therefore rely on these fixed similarities.

Shapes: b questions, c choices, n non-empty lines, m slots, v distinct stems of the story, w distinct stems of the
questions, d embedding width, f similarities (features × channels).
"""

import math
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import max_pool1d, normalize

from model.features.sentence_embeddings import SentenceEmbeddings
from model.features.stems import count_stems
from pipeline.text.sentences import SIF_SMOOTHING, WordVectors, tokenize
from pipeline.text.terms import get_stemmer
from pipeline.text.weighting import compute_normalized_idf, compute_sif_weights

MAX_SLOTS = 2048  # a longer story is written with a longer stride
MAX_CHUNK_PAIRS = 200_000  # (question, story row) pairs in memory at once
SIF_EXPONENT = 0.75
IDF_EXPONENT = 0.5
MIN_SIF_SMOOTHING_RATIO = 5  # relative to the mean stem frequency, which is high in a small vocabulary
LEXICAL_FEATURE_COUNT = 3  # stem cosine, stem overlap, word vector cosine
SENTENCE_FEATURE_COUNT = 2  # the cosine of the choice alone, and of the choice appended to its question
CHOICE_FEATURE_COUNT = 5
# These scales give the features approximately equal variance.
OVERLAP_SCALE = 0.5
WORD_VECTOR_SCALE = 0.4
LINE_INVERSE_TEMPERATURE = 10
EPSILON = 1e-6


class Queries(NamedTuple):
    """Each question, followed by its choices without the question's stems."""

    stem_vectors: Tensor  # (b, 1 + c, w), unit length
    story_columns: np.ndarray  # (w,): each stem's column in the story's matrices
    texts: list[list[str]]  # b·(1 + c) lists of words
    choice_features: Tensor  # (b, c, choice features)


class Channel(NamedTuple):
    """The story's windows of one height."""

    pool_size: int  # windows per slot
    kernel: csr_array  # (windows, n)
    stem_presence: csr_array  # (v + 1, windows), in [0, 1]
    stem_norms: Tensor  # (windows,)
    embedding_norms: Tensor  # (windows,)


def compute_window_geometry(write_layers: Sequence[Sequence[int]]) -> tuple[list[int], int]:
    """Return each channel's odd window height, in ascending order, and the stride.

    `write_layers` has (height, stride, channels) per layer. The largest window is the stack's receptive field.
    """
    receptive_field = 1
    stride = 1
    for layer_height, layer_stride, _ in write_layers:
        receptive_field += (layer_height - 1) * stride
        stride *= layer_stride
    channel_count = write_layers[-1][2] if write_layers else 1
    heights = [receptive_field ** (1 - index / max(1, channel_count - 1)) for index in reversed(range(channel_count))]
    return [round(height) | 1 for height in heights], stride


class SlotMemory:
    """The write network: windows of a story's lines, as weighted stems and as sums of word vectors.

    Empty lines are skipped, so that they do not separate adjacent dialogue. The last stem column is all zeros, and
    represents every stem that the story lacks.
    """

    def __init__(
        self, lines: Sequence[str], encoder: WordVectors, language: str, write_layers: Sequence[Sequence[int]]
    ) -> None:
        self.encoder = encoder
        self.stem_word = get_stemmer(language)
        self.corpus_counts = count_stems(encoder, language)
        self.corpus_size = max(1, int(encoder.counts.sum()))
        self.line_count = len(lines)
        tokenized_lines = [tokenize(line) for line in lines]
        self.line_indices = [index for index, words in enumerate(tokenized_lines) if words] or [0]
        self._texts = [tokenized_lines[index] for index in self.line_indices]

        self.stems_by_line = [list(map(self.stem_word, words)) for words in self._texts]
        self.stem_columns, line_stems = _build_bags(self.stems_by_line)
        line_stems.resize(len(self._texts), len(self.stem_columns) + 1)  # (n, v + 1)
        self.stem_lines = line_stems.T.tocsr()  # (v + 1, n)
        self.document_frequency = np.diff(self.stem_lines.indptr).astype(np.float32)  # (v + 1,)
        self.stem_weights = np.append(self.compute_term_weights(self.stem_columns), np.float32(0))  # (v + 1,)

        self._window_heights, base_stride = compute_window_geometry(write_layers)
        self.stride = base_stride * math.ceil(len(self._texts) / (base_stride * MAX_SLOTS))
        self.slot_count = math.ceil(len(self._texts) / self.stride)

    @cached_property
    def line_embeddings(self) -> Tensor:
        return self._embed_texts(self._texts)  # (n, d)

    @cached_property
    def channels(self) -> list[Channel]:
        line_stems = self.stem_lines.T.tocsr()
        return [self._build_channel(line_stems, height) for height in self._window_heights]

    def encode_queries(self, texts: Sequence[list[str]], question_count: int) -> Queries:
        """Encode `texts`: the tokens of each question followed by its choices, with equally many choices for all."""
        stems, sparse_bags = _build_bags(map(self.stem_word, words) for words in texts)
        bags = torch.from_numpy(sparse_bags.toarray()).unflatten(0, (question_count, -1))  # (b, 1 + c, w)
        question_bags = bags[:, :1]
        choice_bags = bags[:, 1:]
        story_columns = self.get_columns(stems)
        is_in_story = torch.from_numpy(self.document_frequency[story_columns] > 0)  # other stems locate no line
        query_bags = torch.cat([question_bags * is_in_story, choice_bags * (1 - question_bags)], 1)
        weighted_bags = query_bags * torch.from_numpy(self.compute_term_weights(stems))

        query_texts = []
        group_size = len(texts) // question_count
        for start in range(0, len(texts), group_size):
            question, *choices = texts[start : start + group_size]
            question_stems = set(map(self.stem_word, question))
            query_texts.append(question)
            for choice in choices:
                query_texts.append([word for word in choice if self.stem_word(word) not in question_stems])
        choice_features = self._compute_choice_features(stems, choice_bags, weighted_bags[:, 1:])
        return Queries(normalize(weighted_bags, dim=-1), story_columns, query_texts, choice_features)

    def compute_similarity(self, queries: Queries, sentences: SentenceEmbeddings | tuple[()] = ()) -> Tensor:
        """Return (b, c, m, 3f): each slot's similarities to the question, to the choice, and their products.

        The features are stem cosine, stem overlap, word vector cosine and, with `sentences`, two sentence embedding
        cosines. Where a slot contains several windows of a channel, each value is their maximum.
        """
        chunk_size = max(1, MAX_CHUNK_PAIRS // len(self.line_indices))
        chunks = torch.arange(len(queries.stem_vectors)).split(chunk_size)
        embeddings = self._embed_texts(queries.texts).unflatten(0, (len(queries.stem_vectors), -1))  # (b, 1 + c, d)
        return torch.cat([self._compute_chunk_similarity(queries, embeddings, sentences, chunk) for chunk in chunks])

    def compute_line_coverage(self, queries: Queries, text_count: int | None = None) -> Tensor:
        """Return (b, texts, story lines): the fraction of each query's squared stem weights that each line contains.

        `text_count` keeps only the first of the 1 + c texts, so 1 selects the question.
        """
        squared_weights = queries.stem_vectors[:, :text_count].square().flatten(0, 1)
        coverage = torch.from_numpy(squared_weights.numpy() @ self.stem_lines[queries.story_columns])
        return self._scatter_to_lines(coverage).unflatten(0, (len(queries.stem_vectors), -1))

    def map_attention_to_lines(self, attention: Tensor, line_scores: Tensor) -> Tensor:
        """Return (passes, story lines): `attention` (passes, m), split in each slot by the softmax of `line_scores`."""
        slot_indices = torch.arange(len(self.line_indices)) // self.stride
        exponentials = (LINE_INVERSE_TEMPERATURE * line_scores[self.line_indices]).exp()
        slot_sums = torch.zeros(attention.shape[1]).index_add(0, slot_indices, exponentials)
        return self._scatter_to_lines(attention[:, slot_indices] * (exponentials / slot_sums[slot_indices]))

    def sum_rows_by_slot(self, rows: Tensor) -> Tensor:
        """Return (m, width) from `rows` (story lines, width). An empty line counts with the line before it."""
        line_positions = np.searchsorted(self.line_indices, np.arange(len(rows)), side="right").clip(min=1) - 1
        slot_indices = torch.from_numpy(line_positions // self.stride)
        return torch.zeros(self.slot_count, rows.shape[1]).index_add(0, slot_indices, rows.float())

    def _scatter_to_lines(self, values: Tensor) -> Tensor:
        """Expand (rows, n) to (rows, story lines), with zeros at the empty lines."""
        return torch.zeros(len(values), self.line_count).index_copy(1, torch.tensor(self.line_indices), values)

    def _build_channel(self, line_stems: csr_array, height: int) -> Channel:
        # A short window at the slot stride would skip lines, so it is computed at every line and max-pooled.
        window_stride = self.stride if height >= 2 * self.stride else 1
        kernel = _build_triangular_kernel(len(self.line_indices), height, window_stride)
        window_stems = kernel @ line_stems  # (windows, v + 1)
        window_stems.data = window_stems.data.clip(max=1)  # a stem counts at most once per window
        return Channel(
            pool_size=self.stride // window_stride,
            kernel=kernel,
            stem_presence=window_stems.T.tocsr(),
            stem_norms=torch.from_numpy(np.sqrt(window_stems.power(2) @ self.stem_weights**2)) + EPSILON,
            embedding_norms=_compute_window_norms(kernel, self.line_embeddings),
        )

    def _compute_chunk_similarity(
        self, queries: Queries, embeddings: Tensor, sentences: SentenceEmbeddings | tuple[()], question_indices: Tensor
    ) -> Tensor:
        stem_vectors = queries.stem_vectors[question_indices].flatten(0, 1).numpy()  # (b·(1 + c), w)
        # Stacked, so that one sparse product gives both the cosines' numerators and the overlaps.
        stem_queries = csr_array(np.vstack([stem_vectors * self.stem_weights[queries.story_columns], stem_vectors]))
        query_embeddings = embeddings[question_indices].flatten(0, 1)
        word_cosines = WORD_VECTOR_SCALE * self.line_embeddings @ query_embeddings.T  # (n, b·(1 + c))
        sentence_cosines = []
        if sentences:
            sentence_lines = sentences.lines[self.line_indices]
            for choices in (sentences.choices, sentences.joined_choices):
                texts = torch.cat([sentences.questions[question_indices], choices[question_indices]], 1)
                sentence_cosines.append(sentence_lines @ texts.flatten(0, 1).T)  # (n, b·(1 + c))

        question_outputs = []
        choice_outputs = []
        product_outputs = []
        for channel in self.channels:
            stem_products = stem_queries @ channel.stem_presence[queries.story_columns]
            weighted_overlap, overlap = torch.from_numpy(stem_products.toarray()).chunk(2)
            features = [
                weighted_overlap / channel.stem_norms,
                OVERLAP_SCALE * overlap,
                _sum_windows(channel.kernel, word_cosines).T / channel.embedding_norms,
            ]
            if sentences:
                norms = _compute_window_norms(channel.kernel, sentence_lines)
                features += [_sum_windows(channel.kernel, cosines).T / norms for cosines in sentence_cosines]
            values = torch.stack(features, 1).unflatten(0, (len(question_indices), -1))  # (b, 1 + c, features, windows)
            question = values[:, :1]
            choice = values[:, 1:]
            question_outputs.append(_max_pool(question, channel.pool_size))
            choice_outputs.append(_max_pool(choice, channel.pool_size))
            product_outputs.append(_max_pool(2 * question * choice, channel.pool_size))
        shape = choice_outputs[0].shape  # (b, c, features, m)
        return torch.cat([output.expand(shape).mT for output in question_outputs + choice_outputs + product_outputs], 3)

    def _compute_choice_features(self, stems: Collection[str], bags: Tensor, weighted_bags: Tensor) -> Tensor:
        """Return the slot-independent features (b, c, 5), from the choices' binary and weighted stems (b, c, w)."""
        story_counts = torch.from_numpy(self.document_frequency[self.get_columns(stems)])
        corpus_counts = torch.tensor([float(self.corpus_counts[stem]) for stem in stems])
        background_counts = (corpus_counts - story_counts).clamp(min=0)
        story_fraction = min(1.0, float(self.document_frequency.sum()) / self.corpus_size)
        expected_counts = (background_counts + 0.5) * story_fraction
        log_ratio = ((story_counts + 0.5) / (expected_counts + 0.5)).log()
        matched = normalize(bags * torch.from_numpy(self._compute_sif_weights(stems)), dim=-1) * (story_counts > 0)
        matched_by_others = matched.sum(1, keepdim=True) - matched
        distribution = normalize(weighted_bags, p=1, dim=-1)
        features = [
            weighted_bags.norm(dim=-1),  # a short choice reaches a high cosine with some slot more easily
            distribution @ story_counts.log1p() / 3,  # frequency in the story
            distribution @ log_ratio.clamp(min=0) / 2,  # overrepresentation relative to other stories
            distribution @ log_ratio.clamp(max=0) / 2,  # underrepresentation
            (matched * matched_by_others).sum(-1) / 2,  # story stems shared with the other choices
        ]
        return torch.stack(features, -1)

    def get_columns(self, stems: Iterable[str]) -> np.ndarray:
        missing_column = len(self.stem_columns)
        return np.array([self.stem_columns.get(stem, missing_column) for stem in stems], np.int64)

    def _compute_sif_weights(self, stems: Collection[str]) -> np.ndarray:
        relative_frequency = np.array([self.corpus_counts[stem] for stem in stems], np.float32) / self.corpus_size
        smoothing = max(SIF_SMOOTHING, MIN_SIF_SMOOTHING_RATIO / max(1, len(self.corpus_counts)))
        return compute_sif_weights(relative_frequency, smoothing)

    def compute_term_weights(self, stems: Collection[str]) -> np.ndarray:
        """Return each stem's weight, from its SIF weight in the corpus and its IDF among this story's lines."""
        idf = compute_normalized_idf(self.document_frequency[self.get_columns(stems)], len(self.line_indices))
        return self._compute_sif_weights(stems) ** SIF_EXPONENT * idf**IDF_EXPONENT

    def _embed_texts(self, texts: Iterable[Iterable[str]]) -> Tensor:
        """Return (texts, d): the unit-length weighted sum of the vectors of each text's distinct words."""
        words, bags = _build_bags(texts)
        vectors = normalize(torch.from_numpy(self.encoder.get_vectors(list(words)))).numpy()
        weights = self.compute_term_weights([self.stem_word(word) for word in words])
        return normalize(torch.from_numpy(bags @ (vectors * weights[:, None])))


def _build_triangular_kernel(line_count: int, height: int, stride: int) -> csr_array:
    """Return the (windows, lines) matrix of a convolution with a triangular kernel of odd `height`."""
    radius = min(height // 2, line_count)
    offsets = np.arange(-radius, radius + 1)
    centers = np.arange(0, line_count, stride) + (stride - 1) // 2
    line_indices = centers[:, None] + offsets  # (windows, taps)
    windows, taps = ((line_indices >= 0) & (line_indices < line_count)).nonzero()
    weights = np.float32(1 - abs(offsets) / (height // 2 + 1))
    return csr_array((weights[taps], (windows, line_indices[windows, taps])), shape=(len(centers), line_count))


def _build_bags(texts: Iterable[Iterable[str]]) -> tuple[dict[str, int], csr_array]:
    """Return the column of each distinct term, and the binary (texts, terms) bag-of-words matrix."""
    columns: dict[str, int] = {}
    column_indices: list[int] = []
    row_offsets = [0]
    for terms in texts:
        column_indices += [columns.setdefault(term, len(columns)) for term in dict.fromkeys(terms)]
        row_offsets.append(len(column_indices))
    values = np.ones(len(column_indices), np.float32)
    return columns, csr_array((values, column_indices, row_offsets), shape=(len(row_offsets) - 1, len(columns)))


def _sum_windows(kernel: csr_array, rows: Tensor) -> Tensor:
    return torch.from_numpy(kernel @ rows.numpy())


def _compute_window_norms(kernel: csr_array, embeddings: Tensor) -> Tensor:
    return _sum_windows(kernel, embeddings).norm(dim=1) + EPSILON


def _max_pool(values: Tensor, pool_size: int) -> Tensor:
    """Max-pool the last axis of a 4-D tensor."""
    if pool_size == 1:
        return values
    return max_pool1d(values.flatten(0, 1), pool_size, ceil_mode=True).unflatten(0, values.shape[:2])
