"""Retrieving the story and the passage that are relevant to a new question."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from model.reader.passages import PassageSelector
from model.retrieval.hits import Hit
from model.retrieval.text_search import TextSearcher
from pipeline.cache.reader import Cache


@dataclass
class Evidence:
    """A passage of one story. `source` is None and `rows` is empty if nothing is relevant to the question."""

    notes: list[str]
    key: str | None
    source: str | None = None
    passage: str = ""
    relevance_by_row: dict[int, float] = field(
        default_factory=dict
    )  # each row of the passage, with its fraction of the relevance


def find_evidence(cache: Cache, key: str | None, source: str | None, question: str, choices: Sequence[str]) -> Evidence:
    """Return a passage from the story with the best hit. `key` and `source`, if given, restrict the stories."""
    searcher = TextSearcher(cache, [key] if key else [], source)
    searcher.require_lines()
    best_hit = _find_best_hit(searcher, question, choices, is_movie_known=bool(key))
    if best_hit is None:
        return Evidence(searcher.notes, key)

    story_searcher = TextSearcher(cache, [best_hit.movie], best_hit.source)
    story_searcher.require_lines()
    similarities = story_searcher.ranker.compute_line_similarities(question)
    passages = PassageSelector(story_searcher.index, cache.settings.language)
    relevance, _ = passages.compute_relevance(question, choices, similarities)
    rows = passages.select_rows(relevance)
    fractions: np.ndarray = relevance[rows] / (relevance[rows].sum() or 1)
    fraction_by_row = dict(zip(rows, fractions.tolist(), strict=True))
    return Evidence(searcher.notes, best_hit.movie, best_hit.source, passages.join_lines(rows), fraction_by_row)


def _find_best_hit(searcher: TextSearcher, question: str, choices: Sequence[str], is_movie_known: bool) -> Hit | None:
    question_hits = searcher.find_hits(question, 1)
    if question_hits and is_movie_known:
        return question_hits[0]
    # The correct choice may be the only text that matches the story, or the only one that identifies the movie.
    choice_hits = [hit for choice in choices if choice for hit in searcher.find_hits(f"{question} {choice}", 1)]
    return max(choice_hits or question_hits, key=lambda hit: hit.score, default=None)
