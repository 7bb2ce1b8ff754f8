"""A story and its questions as stem IDs, with the distance from each slot to each stem of a question.

Shapes: b questions, t tokens of a question and its choices, m slots, v distinct stems of the story.
"""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import regex
import torch
import xxhash
from torch import Tensor
from torch.nn.functional import normalize

from model.data.corpus import tokenize_questions
from model.features.slots import SlotMemory
from model.features.stems import count_stems
from pipeline.records import Question
from pipeline.text.sentences import WordVectors, tokenize
from pipeline.text.terms import get_stemmer

HASH_BUCKET_COUNT = 2048  # IDs that the stems outside the vocabulary share
SPEAKER_PATTERN = regex.compile(r"\W*(\w[\w .'-]{0,28}):")  # as in "Ann: Hello."

# A match code has a token's proximity to a slot in its low bits: MAX_PROXIMITY if the slot contains the stem, and 1
# less for each slot of distance. Two flags follow.
MAX_PROXIMITY = 5
PROXIMITY_MASK = 7
SPEAKER_FLAG = 8  # the slot has the stem in a speaker's name
BIGRAM_FLAG = 16  # the slot has the stem after the previous stem of the token's text
MATCH_CODE_COUNT = 32


class TokenFeatures[T](NamedTuple):
    """The last axis of `QuestionTokens.features`."""

    weight: T  # the term weight; 0 for a repetition within a text
    is_in_question: T  # for a choice's token
    other_choice_count: T  # how many other choices have the stem
    story_frequency: T  # logarithmic


class QuestionTokens(NamedTuple):
    """Each question and its choices as one sequence, with a padding token after each text."""

    ids: Tensor  # (b, t); 0 is padding
    text_indices: Tensor  # (b, t): 1 for the question, 2 for the first choice, and so on; 0 is padding
    features: Tensor  # (b, t, token features)
    match_codes: Tensor  # (b, t, m)


class StemBags(NamedTuple):
    """The distinct stems of each slot, in the format of `embedding_bag`."""

    ids: Tensor  # (entries,)
    weights: Tensor  # (entries,)
    sizes: Tensor  # (m,): the number of entries of each slot


class Vocabulary:
    """IDs from 1 to `size` are the most frequent stems of the word vectors' corpus. Other stems are hashed."""

    def __init__(self, vectors: WordVectors, language: str, size: int) -> None:
        self.size = size
        self._vectors = vectors
        self._stem_word = get_stemmer(language)
        frequent_stems = count_stems(vectors, language).most_common(size)
        self._ids = {stem: rank for rank, (stem, _) in enumerate(frequent_stems, 1)}

    def get_ids(self, stems: Sequence[str]) -> np.ndarray:
        return np.array([self._ids.get(stem) or self._hash_stem(stem) for stem in stems], np.int16)

    def average_word_vectors(self) -> Tensor:
        """Return (size, width): for each ID from 1, the direction of the mean vector of the words with that stem."""
        ids = torch.tensor([self._ids.get(self._stem_word(word), 0) for word in self._vectors.index], dtype=torch.long)
        counts = torch.from_numpy(self._vectors.counts).float()
        weighted_vectors = normalize(torch.from_numpy(self._vectors.vectors)) * counts[:, None]
        sums = torch.zeros(1 + self.size, self._vectors.width).index_add(0, ids, weighted_vectors)
        return normalize(sums[1:])

    def _hash_stem(self, stem: str) -> int:
        return 1 + self.size + xxhash.xxh3_64_intdigest(stem.encode(errors="replace")) % HASH_BUCKET_COUNT


get_vocabulary = lru_cache(maxsize=4)(Vocabulary)


def build_stem_bags(slots: SlotMemory, vocabulary: Vocabulary) -> StemBags:
    slot_indices, columns = _find_stems_in_slots(slots).T.nonzero()
    ids = vocabulary.get_ids(list(slots.stem_columns))[columns]
    weights = slots.stem_weights[columns].astype(np.float16)
    sizes = np.bincount(slot_indices, minlength=slots.slot_count).astype(np.int32)
    return StemBags(*map(torch.from_numpy, (ids, weights, sizes)))


def encode_question_tokens(
    questions: Sequence[Question], lines: Sequence[str], slots: SlotMemory, vocabulary: Vocabulary
) -> QuestionTokens:
    """Return the tokens of `questions`, matched against `slots`, which were built from `lines`."""
    texts = [list(map(slots.stem_word, words)) for words in tokenize_questions(questions)]
    stems = [stem for text in texts for stem in text]
    question_indices, positions, text_indices, is_first, is_in_question, other_choice_count = _describe_tokens(
        texts, len(questions)
    )
    columns = slots.get_columns(stems)
    features = TokenFeatures(
        weight=slots.compute_term_weights(stems) * is_first,
        is_in_question=is_in_question,
        other_choice_count=other_choice_count / 4,
        story_frequency=np.log1p(slots.document_frequency[columns]) / 3,
    )
    match_codes = _compute_proximity(_find_stems_in_slots(slots)[columns])
    _flag_speakers_and_bigrams(match_codes, stems, positions, lines, slots)

    def scatter_tokens(values: np.ndarray) -> Tensor:
        padded = np.zeros((len(questions), positions.max(initial=0) + 1, *values.shape[1:]), values.dtype)
        padded[question_indices, positions] = values
        return torch.from_numpy(padded)

    return QuestionTokens(
        ids=scatter_tokens(vocabulary.get_ids(stems)),
        text_indices=scatter_tokens(text_indices.astype(np.int16)),
        features=scatter_tokens(np.stack(features, 1).astype(np.float16)),
        match_codes=scatter_tokens(match_codes),
    )


def _describe_tokens(texts: Sequence[list[str]], question_count: int) -> np.ndarray:
    """Return six rows with one column per token. `texts` has the stems of each question, followed by its choices'.

    The rows are the question's index, the position, the text's index, whether the token is the first of its stem in
    the text, whether a choice's stem is in the question, and the number of other choices with the stem.
    """
    texts_per_question = len(texts) // question_count
    descriptions = []
    for question_index in range(question_count):
        start = question_index * texts_per_question
        question, *choices = texts[start : start + texts_per_question]
        choice_counts = Counter(stem for choice in choices for stem in set(choice))
        position = 0
        for text_index, text in enumerate((question, *choices), 1):
            is_choice = text_index > 1
            for offset, stem in enumerate(text):
                is_first = text.index(stem) == offset
                is_in_question = is_choice and stem in question
                other_choice_count = choice_counts[stem] - is_choice
                descriptions.append(
                    (question_index, position + offset, text_index, is_first, is_in_question, other_choice_count)
                )
            position += len(text) + 1
    return np.array(descriptions, np.int64).reshape(-1, 6).T


def _find_stems_in_slots(slots: SlotMemory) -> np.ndarray:
    """Return a Boolean matrix (v + 1, m). The last row stands for every stem that the story lacks."""
    columns, line_positions = slots.stem_lines.nonzero()
    has_stem = np.zeros((slots.stem_lines.shape[0], slots.slot_count), bool)
    has_stem[columns, line_positions // slots.stride] = True
    return has_stem


def _compute_proximity(has_stem: np.ndarray) -> np.ndarray:
    """Return the proximity (tokens, m) of each slot to the nearest slot for which `has_stem` is True."""
    proximity = has_stem.astype(np.uint8)
    is_near = has_stem.copy()
    for distance in range(1, MAX_PROXIMITY):
        is_near[:, distance:] |= has_stem[:, :-distance]
        is_near[:, :-distance] |= has_stem[:, distance:]
        proximity += is_near
    return proximity


def _flag_speakers_and_bigrams(
    match_codes: np.ndarray, stems: Sequence[str], positions: np.ndarray, lines: Sequence[str], slots: SlotMemory
) -> None:
    """Set SPEAKER_FLAG and BIGRAM_FLAG in `match_codes` (tokens, m)."""
    tokens_by_stem: dict[str, list[int]] = {}
    for token_index, stem in enumerate(stems):
        tokens_by_stem.setdefault(stem, []).append(token_index)
    tokens_by_bigram: dict[tuple[str, str], list[int]] = {}
    for token_index in np.flatnonzero(np.diff(positions) == 1).tolist():
        tokens_by_bigram.setdefault((stems[token_index], stems[token_index + 1]), []).append(token_index + 1)

    speaker_cells = []
    bigram_cells = []
    for line_position, (line_index, line_stems) in enumerate(zip(slots.line_indices, slots.stems_by_line, strict=True)):
        slot_index = line_position // slots.stride
        if speaker := SPEAKER_PATTERN.match(lines[line_index]):
            for stem in line_stems[: len(tokenize(speaker[1]))]:
                speaker_cells += [(token_index, slot_index) for token_index in tokens_by_stem.get(stem, ())]
        for bigram in tokens_by_bigram.keys() & pairwise(line_stems):
            bigram_cells += [(token_index, slot_index) for token_index in tokens_by_bigram[bigram]]
    for cells, flag in ((speaker_cells, SPEAKER_FLAG), (bigram_cells, BIGRAM_FLAG)):
        token_indices, slot_indices = np.array(cells, np.int64).reshape(-1, 2).T
        match_codes[token_indices, slot_indices] |= flag
