"""Selecting the lines of a story that form the reader's passage. Shapes: n lines, c choices."""

from collections.abc import Sequence

import numpy as np

from model.retrieval.line_ranking import look_up_terms
from pipeline.cache.word_index import WordIndex

BYTES_PER_WORD = 5.7  # in English. Lengths are estimated from bytes, because some scripts have no spaces.

# The length of a passage in words, which determines the reader's run time.
WORD_BUDGETS = {"plot": 110, "dvs": 140, "subtitles": 140, "script": 140}
SHORT_STORY_WORD_BUDGET = 220
MAX_SHORT_STORY_WORDS = 400

# The evidence that a story needs to yield a passage. A shorter story needs less, as it may paraphrase the answer.
EVIDENCE_THRESHOLD_PER_WORD = 0.002
MAX_EVIDENCE_THRESHOLD = 0.6
MAX_WORDS_WITHOUT_THRESHOLD = 120

# The distance in lines over which a term's weight falls by a factor of e. A plot is denser than dialogue.
DECAY_LENGTHS = {"plot": 1.0, "dvs": 2.0, "subtitles": 4.0, "script": 4.0}
ADJACENT_LINE_WEIGHT = 0.5
QUESTION_WEIGHT = 1.5
LENGTH_PENALTY_EXPONENT = 0.2
LENGTH_PENALTY_OFFSET = 5  # words
EPSILON = 1e-9


class PassageSelector:
    """Selects passages from the only story in `index`."""

    def __init__(self, index: WordIndex, language: str | None) -> None:
        self.index = index
        self.language = language
        (self.source,) = index.sources
        self.word_counts = np.diff(index.text_bounds) / BYTES_PER_WORD  # (n,)
        self.total_word_count = float(self.word_counts.sum())
        self.is_short = self.total_word_count <= MAX_SHORT_STORY_WORDS

    def compute_relevance(
        self, question: str, choices: Sequence[str], similarities: np.ndarray | float = 0.0
    ) -> tuple[np.ndarray, float]:
        """Return each line's relevance to `question` and to its best-matching choice, and the story's evidence.

        `similarities` are the lines' embedding similarities to the question. The evidence, from 0 to 2, is the
        highest sum, at any line, of the coverage of the question's terms and the coverage of one choice's terms.
        """
        question_scores, question_coverage = self._compute_proximity(question)
        choice_proximities = [self._compute_proximity(choice, excluded_text=question) for choice in choices or [""]]
        choice_scores, choice_coverage = np.max(choice_proximities, axis=0)  # (c, 2, n) -> (n,), (n,)
        evidence = float((question_coverage + choice_coverage).max())

        question_scores = _divide_by_max(question_scores) + _divide_by_max(np.asarray(similarities))
        question_scores = _divide_by_max(question_scores)
        choice_scores = _divide_by_max(choice_scores)
        return QUESTION_WEIGHT * question_scores + choice_scores + question_scores * choice_scores, evidence

    def select_rows(self, relevance: np.ndarray) -> list[int]:
        """Return the most relevant rows that fit the word budget, and at least one, in story order."""
        word_budget = SHORT_STORY_WORD_BUDGET if self.is_short else WORD_BUDGETS[self.source]
        rows = np.flatnonzero(self.word_counts)
        length_penalties = (self.word_counts[rows] + LENGTH_PENALTY_OFFSET) ** LENGTH_PENALTY_EXPONENT
        ranked_rows = rows[np.argsort(-relevance[rows] / length_penalties, stable=True)]
        row_count = self.word_counts[ranked_rows].cumsum().searchsorted(word_budget, "right")
        return sorted(ranked_rows[: max(1, row_count)].tolist())

    def has_sufficient_evidence(self, evidence: float) -> bool:
        """Return True if `evidence` shows that the story is relevant to the question."""
        if self.total_word_count <= MAX_WORDS_WITHOUT_THRESHOLD:
            return True
        return evidence >= min(EVIDENCE_THRESHOLD_PER_WORD * self.total_word_count, MAX_EVIDENCE_THRESHOLD)

    def join_lines(self, rows: Sequence[int]) -> str:
        return " ".join(map(self.index.get_line, rows))

    def _compute_proximity(self, text: str, excluded_text: str = "") -> tuple[np.ndarray, np.ndarray]:
        """Return the weight of the terms of `text` in and near each line, and that as a fraction of their total."""
        terms = look_up_terms(self.index, text, self.language, excluded_text)
        scores = np.zeros(len(self.index))  # (n,)
        for postings, weight in zip(terms.postings, terms.weights, strict=True):
            if len(postings):
                distances = _compute_nearest_distances(postings, len(self.index))
                decay: np.ndarray = np.exp((1 - distances) / DECAY_LENGTHS[self.source])
                scores += weight * np.where(distances == 0, 1, ADJACENT_LINE_WEIGHT * decay)
        return scores, scores / (terms.weights.sum() + EPSILON)


def _compute_nearest_distances(postings: np.ndarray, line_count: int) -> np.ndarray:
    """Return the distance from each line to the nearest row of `postings`."""
    rows = np.arange(line_count)
    next_indices = postings.searchsorted(rows).clip(max=len(postings) - 1)
    # The annotations keep mypy from spending minutes on numpy's overloads.
    to_next: np.ndarray = postings[next_indices] - rows
    to_previous: np.ndarray = rows - postings[next_indices - 1]
    return np.minimum(abs(to_next), abs(to_previous))


def _divide_by_max(values: np.ndarray) -> np.ndarray:
    return values / (values.max() + EPSILON)
