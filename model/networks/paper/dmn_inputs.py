"""The DMN's input and question modules, which encode a movie's rows, sentences or an image as facts.

Equation numbers are those of Xiong, Merity and Socher (ICML 2016). Shapes: b questions, c choices, d hidden size.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from model.data.corpus import Corpus, tokenize_questions
from model.data.open_answers import BabiCorpus
from model.networks.ops.fact_batches import FactBatch, PackedFacts, SharedFacts
from model.networks.ops.operations import linear
from model.networks.ops.recurrence import GRU, PackedLayout
from model.networks.ops.sentences import compute_sentence_end_states, sum_weighted_embeddings
from pipeline.records import GRID_SIZE, Question
from pipeline.runtime.devices import to_device
from pipeline.text.sentences import compute_position_encoding, tokenize

MAX_TOKENS = 40  # of a sentence, a question or a choice
PADDING_ID = 0
UNKNOWN_ID = 1
FIRST_WORD_ID = 2
EMBEDDING_BOUND = math.sqrt(3)  # a uniform distribution with unit variance

# With skip connections, sums of word vectors bypass the GRUs, so that equal words match before any training.
BAG_OF_WORDS_SCALE = 0.3
GRU_SCALE = 0.2
POSITION_WEIGHT_STD = 0.1

REGION_COUNT = GRID_SIZE * GRID_SIZE
REGION_NORM = 8.0
IMAGE_EMBEDDING_SCALE = 0.3  # most words of image questions are rare, and stay close to their random initialization
MAX_CPU_CHUNK_IMAGES = 8  # more would not fit in the CPU cache in fp32
NO_IMAGE = -1

# One row per question: its tokens, their counts, and then the further arguments of the input module's `forward`.
type QuestionColumns = tuple[Tensor, np.ndarray, *tuple[np.ndarray, ...]]
# Maps indices of images to their features (images, grid size, grid size, width).
type GridReader = Callable[[list[int]], np.ndarray]


class InputModule(nn.Module):
    """The parts that all input modules share: the question GRU and the input fusion layer (eq. 5-7)."""

    subtracts_story_mean = True  # applies only with skip connections

    def __init__(self, hidden_size: int, fusion: bool, skip_connections: bool, dropout: float) -> None:
        super().__init__()
        self.fusion = GRU(hidden_size, hidden_size, is_bidirectional=fusion)
        self.question = GRU(hidden_size, hidden_size)
        self.dropout = nn.Dropout(dropout)
        self.position_weights = None
        if skip_connections:
            self.position_weights = nn.Parameter(1 + POSITION_WEIGHT_STD * torch.randn(MAX_TOKENS, hidden_size))

    def read_story(self, corpus: Corpus, key: str | None) -> Any:
        """Return the first argument of `forward`."""
        raise NotImplementedError

    def read_questions(self, corpus: Corpus, questions: Sequence[Question]) -> QuestionColumns:
        raise NotImplementedError

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        """Return the embeddings (tokens, d) of `tokens`, which are in the form that `read_questions` returns."""
        raise NotImplementedError

    def encode_texts(self, tokens: Tensor, token_counts: np.ndarray) -> Tensor:
        """Return the question GRU's final states (b, 1 + c, d) for each question and its choices."""
        layout = PackedLayout(token_counts.flatten(), tokens.device)
        embeddings = self.embed_tokens(layout.pack(tokens.flatten(0, 1)))  # (tokens, d)
        states = self.question(embeddings, layout).index_select(0, layout.last_rows)  # (b·(1 + c), d)
        if self.position_weights is not None:
            weighted = BAG_OF_WORDS_SCALE * embeddings * self.position_weights.index_select(0, layout.step_indices)
            states = (GRU_SCALE * states).index_add(0, layout.sequence_indices, weighted)
        return states.unflatten(0, token_counts.shape)

    def fuse_sentences(self, sentences: Tensor, layout: PackedLayout) -> Tensor:
        """Return the facts (rows of `layout`, d): the fusion GRU's states, summed over its directions."""
        sentences = self.dropout(sentences)
        if self.position_weights is None:
            return self.fusion(sentences, layout)  # eq. 5-7
        if self.subtracts_story_mean:
            sentences = _subtract_story_means(sentences, layout)
        return GRU_SCALE * self.fusion(sentences, layout) + sentences

    def map_gates_to_story(self, gates: Tensor, question: Question) -> Tensor:
        """Convert `gates` (passes, facts), in the order of `forward`'s facts, to (passes, story lines)."""
        return gates


class MovieInput(InputModule):
    """Facts from a movie's cached rows. The tokens of questions and choices are the cache's word vectors."""

    def __init__(self, story_width: int, word_width: int, hidden_size: int, **options: Any) -> None:
        super().__init__(hidden_size, **options)
        # The inputs have unit length, so standard normal weights give outputs of unit variance.
        self.word_projection = nn.Parameter(torch.randn(hidden_size, word_width))
        if story_width == word_width:
            self.project = nn.Parameter(self.word_projection.detach().clone())
        else:
            self.project = nn.Parameter(torch.randn(hidden_size, story_width))

    def read_story(self, corpus: Corpus, key: str | None) -> Tensor:
        return normalize(corpus.rows(key))

    def read_questions(self, corpus: Corpus, questions: Sequence[Question]) -> QuestionColumns:
        encoder = corpus.cache.encoder(corpus.source)
        texts = [tokens[:MAX_TOKENS] for tokens in tokenize_questions(questions)]
        token_counts = np.array([max(1, len(tokens)) for tokens in texts]).reshape(len(questions), -1)  # (b, 1 + c)
        vectors = np.zeros((len(texts), token_counts.max(), encoder.width), np.float32)
        for row, tokens in zip(vectors, texts, strict=True):
            row[: len(tokens)] = encoder.get_vectors(tokens)
        unit_vectors = normalize(torch.from_numpy(vectors), dim=-1).half()
        return unit_vectors.unflatten(0, token_counts.shape), token_counts

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        return linear(tokens.float(), self.word_projection)

    def forward(self, story: Tensor, question_count: int) -> FactBatch:
        layout = PackedLayout(np.array([len(story)]), story.device)
        return SharedFacts(self.fuse_sentences(linear(story, self.project), layout), question_count)


class VocabularyInput(InputModule):
    """An input module that learns an embedding for each word of `vocabulary`."""

    def __init__(self, vocabulary: list[str], hidden_size: int, **options: Any) -> None:
        super().__init__(hidden_size, **options)
        self.word_ids = {word: word_id for word_id, word in enumerate(vocabulary, FIRST_WORD_ID)}
        self.embedding = nn.Embedding(FIRST_WORD_ID + len(vocabulary), hidden_size, PADDING_ID)
        nn.init.uniform_(self.embedding.weight[FIRST_WORD_ID:], -EMBEDDING_BOUND, EMBEDDING_BOUND)
        nn.init.zeros_(self.embedding.weight[UNKNOWN_ID])

    def tokenize_texts(self, texts: Sequence[str]) -> Tensor:
        """Return the padded token IDs (texts, tokens). A text without words gets one `UNKNOWN_ID`."""
        row_by_text = {text: row for row, text in enumerate(dict.fromkeys(texts))}
        rows = [
            [self.word_ids.get(word, UNKNOWN_ID) for word in tokenize(text)[:MAX_TOKENS]] or [UNKNOWN_ID]
            for text in row_by_text
        ]
        max_length = max(map(len, rows))
        token_ids = torch.tensor([row + [PADDING_ID] * (max_length - len(row)) for row in rows])
        return token_ids[[row_by_text[text] for text in texts]]

    def read_questions(self, corpus: Corpus, questions: Sequence[Question]) -> QuestionColumns:
        token_ids = self.tokenize_texts([question.text for question in questions])[:, None]  # (b, 1, tokens)
        return token_ids, (token_ids != PADDING_ID).sum(2).numpy()

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        return self.embedding(tokens)


class SentenceInput(VocabularyInput):
    """Facts from the last `max_sentences` sentences of a question's context.

    Without `fusion` this is the original DMN's input module: one GRU over the words of all the sentences.
    """

    def __init__(self, max_sentences: int, fusion: bool, **options: Any) -> None:
        super().__init__(fusion=fusion, **options)
        self.max_sentences = max_sentences
        self.is_word_level = not fusion

    def read_story(self, corpus: Corpus, key: str | None) -> np.ndarray:
        """Return the token IDs of every sentence of the task. Row 0 is empty, for questions without context."""
        assert isinstance(corpus, BabiCorpus)
        return self.tokenize_texts(["", *corpus.lines]).numpy()

    def read_questions(self, corpus: Corpus, questions: Sequence[Question]) -> QuestionColumns:
        context_starts = np.array([question.context_start for question in questions])
        context_lengths = np.array([question.context_length for question in questions])
        sentence_counts = context_lengths.clip(1, self.max_sentences)
        end_rows = 1 + context_starts + context_lengths
        start_rows = np.where(context_lengths > 0, end_rows - sentence_counts, 0)
        return *super().read_questions(corpus, questions), start_rows, sentence_counts

    def forward(
        self, story: np.ndarray, question_count: int, start_rows: np.ndarray, sentence_counts: np.ndarray
    ) -> FactBatch:
        device = self.embedding.weight.device
        cpu_layout = PackedLayout(sentence_counts)
        layout = PackedLayout(sentence_counts, device)
        story_rows = torch.from_numpy(start_rows)[cpu_layout.sequence_indices] + cpu_layout.step_indices
        token_ids = torch.from_numpy(story)[story_rows]  # (facts, tokens)
        if self.is_word_level:
            return PackedFacts(compute_sentence_end_states(self._run_word_gru, token_ids, cpu_layout, device), layout)
        sentences = self._encode_sentences(to_device(token_ids, device))  # (facts, d)
        return PackedFacts(self.fuse_sentences(sentences, layout), layout)

    def map_gates_to_story(self, gates: Tensor, question: Question) -> Tensor:
        sentence_count = min(question.context_length, self.max_sentences)
        return pad(gates[:, :sentence_count], (question.context_length - sentence_count, 0))

    def _encode_sentences(self, token_ids: Tensor) -> Tensor:
        """Return (facts, d): word embeddings summed with position encoding, or with `position_weights`."""
        table = self.embedding.weight  # (vocabulary, d)
        positions = torch.arange(token_ids.shape[1], device=token_ids.device)
        if self.position_weights is not None:
            tables = BAG_OF_WORDS_SCALE * self.position_weights[: len(positions), None] * table
            return sum_weighted_embeddings(tables, positions, token_ids, table.new_ones(token_ids.shape))
        # The position encoding is a_j + (d/D)·b_j, so it is a sum of lookups in two tables.
        relative_positions = (positions + 1) / (token_ids != PADDING_ID).sum(1, keepdim=True)  # j/M
        weights = torch.cat(compute_position_encoding(relative_positions), 1)  # (facts, 2·tokens): a_j, then b_j
        hidden_size = table.shape[1]
        relative_dimensions = torch.arange(1, hidden_size + 1, device=token_ids.device) / hidden_size  # d/D
        tables = torch.stack([table, relative_dimensions * table])
        table_indices = torch.cat([torch.zeros_like(positions), torch.ones_like(positions)])
        return sum_weighted_embeddings(tables, table_indices, token_ids.repeat(1, 2), weights)

    def _run_word_gru(self, token_ids: Tensor, layout: PackedLayout) -> Tensor:
        return self.fusion(self.dropout(self.embedding(token_ids)), layout)


class ImageInput(VocabularyInput):
    """Facts from an image's regions, in the paper's snake order. Each batch reads its images from the cache."""

    snake_order: Tensor
    subtracts_story_mean = False  # the mean of the regions describes the scene

    def __init__(self, story_width: int, hidden_size: int, **options: Any) -> None:
        super().__init__(hidden_size=hidden_size, **options)
        self.project = nn.Linear(story_width, hidden_size)
        region_indices = torch.arange(REGION_COUNT).view(GRID_SIZE, GRID_SIZE)
        region_indices[1::2] = region_indices[1::2].flip(1)
        self.register_buffer("snake_order", region_indices.flatten(), persistent=False)
        if self.position_weights is not None:
            self.embedding.weight.data *= IMAGE_EMBEDDING_SCALE

    def read_story(self, corpus: Corpus, key: str | None) -> GridReader:
        keys = list(corpus.cache.manifest.movies)
        return lambda image_indices: corpus.cache.read_grids([keys[index] for index in image_indices])

    def read_questions(self, corpus: Corpus, questions: Sequence[Question]) -> QuestionColumns:
        index_by_key = {key: index for index, key in enumerate(corpus.cache.manifest.movies)}
        image_indices = np.array([index_by_key.get(question.movie, NO_IMAGE) for question in questions])
        return *super().read_questions(corpus, questions), image_indices

    def forward(self, read_grids: GridReader, question_count: int, image_indices: np.ndarray) -> FactBatch:
        device = self.snake_order.device
        unique_indices, inverse_indices = np.unique(image_indices, return_inverse=True)
        if unique_indices[0] == NO_IMAGE:
            return SharedFacts(self.project.bias.tanh()[None], question_count)
        grids = to_device(torch.from_numpy(read_grids(unique_indices.tolist())), device)
        regions = self._embed_regions(grids.flatten(1, 2))  # (images, 196, d)
        regions = regions.transpose(0, 1).index_select(0, self.snake_order)  # (196, images, d)
        image_layout = PackedLayout(np.full_like(unique_indices, REGION_COUNT), device)
        facts = self.fuse_sentences(regions.flatten(0, 1), image_layout).view_as(regions)  # eq. 5-7, once per image
        facts = facts.index_select(1, to_device(torch.from_numpy(inverse_indices), device))  # (196, b, d)
        return PackedFacts(facts.flatten(0, 1), PackedLayout(np.full_like(image_indices, REGION_COUNT), device))

    def map_gates_to_story(self, gates: Tensor, question: Question) -> Tensor:
        return gates[:, self.snake_order]  # the permutation is its own inverse

    def _embed_regions(self, features: Tensor) -> Tensor:
        """Map `features` (images, regions, width) to (images, regions, d)."""
        chunks = features.split(MAX_CPU_CHUNK_IMAGES if features.is_cpu else len(features))
        projected = [linear(self._normalize_regions(chunk.float()), self.project.weight) for chunk in chunks]
        return (torch.cat(projected) + self.project.bias).tanh()

    def _normalize_regions(self, features: Tensor) -> Tensor:
        """With skip connections, replace `features` in place by their square roots, scaled to `REGION_NORM`."""
        if self.position_weights is None:
            return features
        return features.mul_(REGION_NORM**2 / (features.sum(2, keepdim=True) + 1e-6)).sqrt_()


def _subtract_story_means(sentences: Tensor, layout: PackedLayout) -> Tensor:
    """Subtract each story's mean from its packed `sentences`, since it cannot discriminate between them.

    The mean of n sentences is weighted by 1 − 2^(1 − n), so that a very short story keeps its content.
    """
    counts = to_device(torch.from_numpy(layout.lengths), sentences.device)[:, None]  # (stories, 1)
    sums = sentences.new_zeros(len(counts), sentences.shape[1]).index_add(0, layout.sequence_indices, sentences)
    weighted_means = sums / counts * (1 - 0.5 ** (counts - 1))  # (stories, d)
    return sentences - weighted_means.index_select(0, layout.sequence_indices)
