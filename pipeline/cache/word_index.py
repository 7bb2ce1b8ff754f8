"""An inverted index of stories with their sentence embeddings, as flat arrays that can be memory-mapped."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from itertools import chain, count
from typing import Self

import h5py
import numpy as np

from pipeline.cache.shards import read_strings, write_strings
from pipeline.records import Story
from pipeline.text.sentences import tokenize
from pipeline.text.terms import hash_bigrams, hash_terms

SEARCH_SHARD = "search/words.h5"
STRING_FIELDS = ("keys", "sources")
INT8_MAX = 127
BITS_PER_BLOCK = 64

# The movie's key, the source, the story, and each line's sentence embedding (empty if the story is not encoded).
type IndexedStory = tuple[str, str, Story, Mapping[str, np.ndarray]]


@dataclass(frozen=True)
class WordIndex:
    """An index with one row for each line. The field names are the names of the shard's HDF5 datasets.

    Shapes: s stories, n rows, t distinct terms, d embedding dimensions (0 without an encoder).
    """

    keys: list[str]  # (s,)
    sources: list[str]  # (s,)
    story_bounds: np.ndarray  # (s + 1,), row offsets
    start: np.ndarray  # (n,)
    end: np.ndarray  # (n,)
    text: np.ndarray  # the concatenated UTF-8 bytes of all lines
    text_bounds: np.ndarray  # (n + 1,), offsets into `text`
    terms: np.ndarray  # (t,), sorted hashes of stems and bigrams
    term_bounds: np.ndarray  # (t + 1,), offsets into `postings`
    postings: np.ndarray  # for each term, the sorted rows that contain it
    vectors: np.ndarray  # (n, d), int8 with a separate scale for each row; zeros for a line that is not encoded
    signs: np.ndarray  # (⌈d / 64⌉, n), the packed sign bits of `vectors`

    @classmethod
    def build(cls, stories: Iterable[IndexedStory], language: str | None) -> Self:
        """Return the index of `stories`, which are consumed one at a time. `language` selects the stemmer."""
        vocabulary = defaultdict[str, int](count().__next__)
        keys = []
        sources = []
        line_counts = []
        story_vectors = []
        chunks = defaultdict[str, list[np.ndarray]](list)
        for key, source, story, embeddings in stories:
            keys.append(key)
            sources.append(source)
            line_counts.append(len(story.lines))
            story_vectors.append(_quantize_embeddings(story.lines, embeddings))
            line_tokens = [tokenize(line) for line in story.lines]
            line_bytes = [line.encode() for line in story.lines]
            token_ids = map(vocabulary.__getitem__, chain.from_iterable(line_tokens))
            chunks["token_ids"].append(np.fromiter(token_ids, np.int32))
            chunks["token_counts"].append(np.fromiter(map(len, line_tokens), np.int32))
            chunks["text"].append(np.frombuffer(b"".join(line_bytes), np.uint8))
            chunks["byte_counts"].append(np.fromiter(map(len, line_bytes), np.int32))
            chunks["start"].append(np.array(story.start, np.float64))
            chunks["end"].append(np.array(story.end, np.float64))

        def pop_column(name: str) -> np.ndarray:
            # The empty array allows an index without stories, and never widens the dtype.
            return np.concatenate([np.empty(0, np.uint8), *chunks.pop(name, ())])

        story_bounds = _compute_offsets(np.array(line_counts, np.int64))
        term_by_token_id = hash_terms(list(vocabulary), language)
        terms, term_bounds, postings = _build_postings(
            term_by_token_id[pop_column("token_ids")], pop_column("token_counts")
        )
        vectors, signs = _concatenate_vectors(story_vectors, story_bounds)
        return cls(
            keys=keys,
            sources=sources,
            story_bounds=story_bounds,
            start=pop_column("start"),
            end=pop_column("end"),
            text=pop_column("text"),
            text_bounds=_compute_offsets(pop_column("byte_counts")),
            terms=terms,
            term_bounds=term_bounds,
            postings=postings,
            vectors=vectors,
            signs=signs,
        )

    @classmethod
    def from_shard(cls, shard: h5py.File) -> Self:
        """Return the index that `write` stored. Its arrays are memory-mapped, and stay valid after `shard` closes."""
        file_buffer = np.memmap(shard.filename, mode="r")
        arrays = {}
        for field in fields(cls):
            if field.name not in STRING_FIELDS:
                dataset = shard[field.name]
                offset = dataset.id.get_offset() or 0  # an empty dataset has no offset
                arrays[field.name] = np.ndarray(dataset.shape, dataset.dtype, file_buffer, offset)
        return cls(keys=read_strings(shard, "keys"), sources=read_strings(shard, "sources"), **arrays)

    def write(self, shard: h5py.File) -> None:
        for name, value in vars(self).items():
            if name in STRING_FIELDS:
                write_strings(shard, name, value)
            else:
                shard[name] = value

    def __len__(self) -> int:
        return len(self.start)

    def get_line(self, row: int) -> str:
        return self.text[self.text_bounds[row] : self.text_bounds[row + 1]].tobytes().decode()

    def get_story_index(self, rows: np.ndarray | int) -> np.ndarray:
        """Return the index of the story that contains each of `rows`."""
        return np.asarray(self.story_bounds.searchsorted(rows, "right") - 1)

    def get_postings(self, term: np.uint64) -> np.ndarray:
        """Return the sorted rows that contain `term`."""
        term_index = int(self.terms.searchsorted(term))
        if term_index == len(self.terms) or self.terms[term_index] != term:
            return self.postings[:0]
        return self.postings[self.term_bounds[term_index] : self.term_bounds[term_index + 1]]

    def compute_cosines(self, unit_vector: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the cosine similarity of each of `rows` to `unit_vector`, or 0 if the row is not encoded."""
        vectors = self.vectors[rows].astype(np.float32)  # (rows, d)
        norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors) + 1e-6)
        return vectors @ unit_vector / norms

    def compute_hamming_distances(self, vector: np.ndarray) -> np.ndarray:
        """Return the number of sign bits in which each row differs from `vector`: a fast estimate of their angle."""
        distances = np.zeros(len(self), np.uint16)
        for row_bits, query_bits in zip(self.signs, _pack_signs(vector[None]), strict=True):
            distances += np.bitwise_count(row_bits ^ query_bits)
        return distances


def _compute_offsets(sizes: np.ndarray) -> np.ndarray:
    return np.cumulative_sum(sizes, dtype=np.int64, include_initial=True)


def _build_postings(terms: np.ndarray, token_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the fields `terms`, `term_bounds` and `postings`.

    `terms` has the term of every token in order, and `token_counts` the number of tokens in each line.
    """
    rows = np.arange(len(token_counts), dtype=np.int32).repeat(token_counts)
    is_within_line = rows[1:] == rows[:-1]  # a bigram never spans two lines
    terms = np.concatenate([terms, hash_bigrams(terms)[is_within_line]])
    rows = np.concatenate([rows, rows[1:][is_within_line]])

    order = terms.argsort(stable=True)
    terms = terms[order]
    rows = rows[order]
    is_new_term = _mark_run_starts(terms)
    is_new_posting = is_new_term | _mark_run_starts(rows)
    term_bounds = np.append(np.flatnonzero(is_new_term[is_new_posting]), is_new_posting.sum())
    return terms[is_new_term], term_bounds, rows[is_new_posting]


def _mark_run_starts(values: np.ndarray) -> np.ndarray:
    """Return a mask of the `values` that differ from their predecessor."""
    mask = np.ones(len(values), bool)
    mask[1:] = values[1:] != values[:-1]
    return mask


def _quantize_embeddings(lines: list[str], embeddings: Mapping[str, np.ndarray]) -> np.ndarray | None:
    """Return the embeddings of `lines` in int8, or None if there are none. Cosines do not need the scales."""
    if not embeddings:
        return None
    vectors = np.stack([embeddings[line] for line in lines]).astype(np.float32)  # (lines, d)
    scales = INT8_MAX / (np.abs(vectors).max(1, keepdims=True) + 1e-9)
    return np.rint(vectors * scales).astype(np.int8)


def _pack_signs(vectors: np.ndarray) -> np.ndarray:
    padding = -vectors.shape[1] % BITS_PER_BLOCK
    bits = np.pad(vectors > 0, ((0, 0), (0, padding)))
    return np.packbits(bits, axis=1).view(np.uint64).T  # (⌈d / 64⌉, rows)


def _concatenate_vectors(
    story_vectors: list[np.ndarray | None], story_bounds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the fields `vectors` and `signs`. `story_vectors` is emptied, so that no story is in memory twice."""
    dimension = max((block.shape[1] for block in story_vectors if block is not None), default=0)
    row_count = story_bounds[-1]
    vectors = np.zeros((row_count, dimension), np.int8)
    signs = np.zeros((math.ceil(dimension / BITS_PER_BLOCK), row_count), np.uint64)
    for story_index in reversed(range(len(story_vectors))):
        block = story_vectors.pop()
        if block is not None:
            rows = slice(story_bounds[story_index], story_bounds[story_index + 1])
            vectors[rows] = block
            signs[:, rows] = _pack_signs(block)
    return vectors, signs
