"""Ranking lines by lexical and embedding similarity to a query. Shapes: t query terms, c candidate rows, n rows."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from pipeline.cache.word_index import WordIndex
from pipeline.encoders.sentence import QueryEncoder
from pipeline.text.sentences import tokenize
from pipeline.text.terms import STOP_WORDS, hash_bigrams, hash_terms
from pipeline.text.weighting import compute_idf, compute_normalized_idf

# A line's score is the weighted mean of these features, each from 0 to 1. Coverage is the IDF-weighted fraction of
# the query's terms. The weights were fitted on the questions of MovieQA's training movies.
FEATURE_WEIGHTS = {
    "term_coverage": 7.5,
    "discriminative_coverage": 6.0,  # with each term also weighted by its IDF within the line's story
    "bigram_coverage": 4.5,
    "preceding_coverage": 8.0,  # of terms that only the two preceding lines have, such as a pronoun's antecedent
    "following_coverage": 2.5,  # of terms that only the following line has
    "similarity": 7.0,  # of the sentence embeddings
    "story_score": 10.0,  # the term coverage and similarity of the story's best line
}
FUNCTION_WORD_WEIGHT = 0.2
STORY_SIMILARITY_WEIGHT = 2  # in `story_score`, relative to term coverage

# The minimum sum of a line's content-term coverage and similarity. Chance matches grow with the number of lines.
BASE_MATCH_THRESHOLD = 0.16
MATCH_THRESHOLD_PER_DECADE = 0.045

# The first stage, which selects candidates by an approximate score.
MIN_CANDIDATES = 600
CANDIDATES_PER_HIT = 20
SEARCHED_ROW_BONUS = np.float32(10)  # exceeds any Hamming penalty, so that rows of other sources are never selected
APPROXIMATE_BIGRAM_WEIGHT = 0.2
MAX_PENALTY_PER_BIT = 0.02


@dataclass(frozen=True)
class QueryTerms:
    """The distinct stems of a text, with their statistics in an index."""

    postings: list[np.ndarray]  # (t,), the rows that contain each term
    weights: np.ndarray  # (t,), the IDF, reduced for function words
    is_content: np.ndarray  # (t,), False for function words, unless the text has no other words
    bigram_postings: list[np.ndarray]  # the rows that contain each distinct bigram


def look_up_terms(
    index: WordIndex, text: str, language: str | None, excluded_text: str = "", row_mask: np.ndarray | None = None
) -> QueryTerms:
    """Return the terms of `text` that `excluded_text` lacks. With a `row_mask`, only its rows are counted."""

    def get_postings(term: np.uint64) -> np.ndarray:
        rows = index.get_postings(term)
        return rows if row_mask is None else rows[row_mask[rows]]

    tokens = tokenize(text)
    terms = hash_terms(tokens, language)
    excluded_terms = set(hash_terms(tokenize(excluded_text), language))
    token_by_term = {term: token for term, token in zip(terms, tokens, strict=True) if term not in excluded_terms}
    is_content = np.array([token not in STOP_WORDS for token in token_by_term.values()], bool)
    if not is_content.any():
        is_content[:] = True

    postings = [get_postings(term) for term in token_by_term]
    line_count = len(index) if row_mask is None else int(np.count_nonzero(row_mask))
    weights = _compute_postings_idf(postings, line_count) * np.where(is_content, 1, FUNCTION_WORD_WEIGHT)
    bigram_postings = [get_postings(bigram) for bigram in np.unique(hash_bigrams(terms))]
    return QueryTerms(postings, weights, is_content, bigram_postings)


class LineRanker:
    """Ranks the rows of `index` that belong to `sources`.

    `encoder` must be the one that produced the index's embeddings. If it is None, the ranking is only lexical.
    """

    def __init__(
        self, index: WordIndex, language: str | None, encoder: QueryEncoder | None, sources: Collection[str]
    ) -> None:
        self.index = index
        self.language = language
        self.encoder = encoder
        self.row_mask = np.isin(index.sources, list(sources)).repeat(np.diff(index.story_bounds))  # (n,)
        self.line_count = int(self.row_mask.sum())
        self.baseline_similarity = encoder.baseline_similarity if encoder else 0.0

    def find_matches(self, query: str, hit_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows that match `query`, in ascending order, and their scores: enough for `hit_count` hits."""
        row_mask = self.row_mask if self.line_count < len(self.index) else None
        terms = look_up_terms(self.index, query, self.language, row_mask=row_mask)
        if not terms.postings or not self.line_count:
            return np.empty(0, int), np.empty(0)
        query_vector = self.encoder.encode_text(query) if self.encoder else None
        candidate_count = max(MIN_CANDIDATES, CANDIDATES_PER_HIT * hit_count)
        rows = self._select_candidates(terms, query_vector, candidate_count)  # (c,)
        has_term = _compute_incidence(terms.postings, rows)  # (t, c)
        features = self._compute_features(terms, query_vector, rows, has_term)
        scores = np.average(list(features.values()), axis=0, weights=[FEATURE_WEIGHTS[name] for name in features])

        # A line must match by itself, regardless of its neighbours and its story.
        content_coverage = _divide_by_sum(terms.weights * terms.is_content) @ has_term
        if query_vector is None:
            is_match = content_coverage > 0
        else:
            threshold = BASE_MATCH_THRESHOLD + MATCH_THRESHOLD_PER_DECADE * math.log10(self.line_count)
            is_match = content_coverage + features["similarity"] >= threshold
        return rows[is_match], scores[is_match]

    def compute_line_similarities(self, query: str) -> np.ndarray:
        """Return the embedding similarity of every row to `query`, or zeros if there is no encoder."""
        if self.encoder is None:
            return np.zeros(len(self.index))
        return self._compute_similarities(self.encoder.encode_text(query), np.arange(len(self.index)))

    def _compute_similarities(self, query_vector: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the cosine similarities of `rows`, rescaled to 0 for an unrelated text and 1 for an identical one."""
        cosines = self.index.compute_cosines(query_vector, rows)
        return ((cosines - self.baseline_similarity) / (1 - self.baseline_similarity)).clip(0, 1)

    def _select_candidates(self, terms: QueryTerms, query_vector: np.ndarray | None, count: int) -> np.ndarray:
        """Return the `count` best rows, in ascending order, by a score that is cheap to compute for the whole index."""
        if self.line_count <= count:
            return np.flatnonzero(self.row_mask)
        scores = self.row_mask * SEARCHED_ROW_BONUS  # (n,)
        for rows, weight in zip(terms.postings, _divide_by_sum(terms.weights).tolist(), strict=True):
            scores[rows] += weight
        for rows in terms.bigram_postings:
            scores[rows] += APPROXIMATE_BIGRAM_WEIGHT / len(terms.bigram_postings)
        if query_vector is not None:
            # Orthogonal vectors differ in half of their sign bits.
            penalty_per_bit = min(2 / len(query_vector) / (1 - self.baseline_similarity), MAX_PENALTY_PER_BIT)
            scores -= self.index.compute_hamming_distances(query_vector) * np.float32(penalty_per_bit)
        return np.sort(scores.argpartition(-count)[-count:])

    def _compute_features(
        self, terms: QueryTerms, query_vector: np.ndarray | None, rows: np.ndarray, has_term: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return the features of `FEATURE_WEIGHTS`, each of shape (c,). `similarity` needs a `query_vector`."""
        story_indices = self.index.get_story_index(rows)  # (c,)
        story_starts = self.index.story_bounds[story_indices]
        story_ends = self.index.story_bounds[story_indices + 1]

        def find_neighbour_terms(offset: int) -> np.ndarray:
            """Return a (t, c) mask of the terms that each row lacks, and the line at `offset` from it has."""
            neighbour_rows = rows + offset
            is_in_story = (neighbour_rows >= story_starts) & (neighbour_rows < story_ends)
            return _compute_incidence(terms.postings, neighbour_rows) & is_in_story & ~has_term

        in_preceding = find_neighbour_terms(-1) | find_neighbour_terms(-2)
        in_following = find_neighbour_terms(1) & ~in_preceding
        story_frequencies = _count_postings(terms.postings, story_starts, story_ends)  # (t, c)
        story_idf = compute_normalized_idf(story_frequencies, story_ends - story_starts)  # (t, c)
        term_weights = _divide_by_sum(terms.weights)
        bigram_weights = _divide_by_sum(_compute_postings_idf(terms.bigram_postings, self.line_count))
        features = {
            "term_coverage": term_weights @ has_term,
            "discriminative_coverage": term_weights @ (has_term * story_idf),
            "bigram_coverage": bigram_weights @ _compute_incidence(terms.bigram_postings, rows),
            "preceding_coverage": term_weights @ in_preceding,
            "following_coverage": term_weights @ in_following,
        }

        line_scores = features["term_coverage"]
        if query_vector is not None:
            similarities = self._compute_similarities(query_vector, rows)
            features["similarity"] = similarities
            line_scores = (line_scores + STORY_SIMILARITY_WEIGHT * similarities) / (1 + STORY_SIMILARITY_WEIGHT)
        story_scores = np.zeros(len(self.index.keys))
        np.maximum.at(story_scores, story_indices, line_scores)
        features["story_score"] = story_scores[story_indices]
        return features


def _compute_postings_idf(postings: list[np.ndarray], line_count: int) -> np.ndarray:
    return compute_idf(np.array([len(rows) for rows in postings]), line_count)


def _divide_by_sum(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum()


def _count_postings(postings: list[np.ndarray], start_rows: np.ndarray, end_rows: np.ndarray) -> np.ndarray:
    """Return the (t, c) number of lines that contain each term in each half-open range of rows."""
    # With any other dtype, `searchsorted` would copy the postings, which are much longer.
    start_rows = start_rows.astype(np.int32)
    end_rows = end_rows.astype(np.int32)
    counts = [rows.searchsorted(end_rows) - rows.searchsorted(start_rows) for rows in postings]
    return np.array(counts).reshape(len(postings), len(start_rows))


def _compute_incidence(postings: list[np.ndarray], rows: np.ndarray) -> np.ndarray:
    """Return a (t, c) mask of the terms that each of `rows` contains."""
    return _count_postings(postings, rows, rows + 1) > 0
