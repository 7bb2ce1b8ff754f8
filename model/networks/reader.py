"""The matcher, with its choices reranked by a frozen language model that reads a retrieved passage."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from model.data.corpus import Corpus
from model.networks.matcher import Matcher
from model.reader.passages import PassageSelector
from model.reader.reader import DEFAULT_READER
from model.reader.run_reader import RunReader
from pipeline.cache.word_index import WordIndex
from pipeline.records import Question
from pipeline.runtime.progress import create_progress_bar

# At or above this probability the matcher's accuracy is 99% on long stories, so the language model is skipped. On short
# stories it is 96%, and the language model always runs.
CONFIDENCE_THRESHOLD = 0.97
MIN_PASSAGE_LINE_WEIGHT = 1e-3


class EnsembleWeights(NamedTuple):
    """The weights of the two models' log-probabilities, fitted on training questions."""

    matcher: float
    reader: float


SHORT_STORY_WEIGHTS = EnsembleWeights(matcher=0.15, reader=1.0)  # the passage covers most of the story
PLOT_WEIGHTS = EnsembleWeights(matcher=0.7, reader=1.0)
MOVIE_WEIGHTS = EnsembleWeights(matcher=0.75, reader=0.5)  # the evidence is often outside the passage


class MatcherAndReader(Matcher):
    """Trains as the matcher does. `reader` names the language model, which runs only in `rerank_choices`."""

    @classmethod
    def configure(cls, corpus: Corpus, movies: Sequence[str], recipe: str) -> dict[str, Any]:
        return super().configure(corpus, movies, recipe) | {"reader": DEFAULT_READER}

    def __init__(self, reader: str, **settings: Any) -> None:
        super().__init__(**settings)
        self.reader = reader

    def rerank_choices(
        self, corpus: Corpus, key: str | None, questions: Sequence[Question], probabilities: Tensor
    ) -> Tensor:
        context = corpus.context
        run_reader = context.reader or RunReader(self.reader)
        load_reader = partial(run_reader.load, str(context.device), context.runs_directory)
        reader = corpus.get_cached((run_reader, context.device), load_reader, lambda _: 0)
        passages = _index_passages(corpus, key)
        is_short_story = bool(key and passages.is_short)
        weights = _get_ensemble_weights(corpus.source, is_short_story)
        reranked = probabilities.clone()
        progress = create_progress_bar("reading", len(questions), sys.stderr.isatty(), iterable=questions, leave=False)
        for row, question in enumerate(progress):
            needs_reader = is_short_story or probabilities[row].max() < CONFIDENCE_THRESHOLD
            if not needs_reader or not any(question.choices):
                continue
            relevance, evidence = passages.compute_relevance(question.text, question.choices)
            passage = (
                passages.join_lines(passages.select_rows(relevance))
                if passages.has_sufficient_evidence(evidence)
                else ""
            )
            reader_scores = torch.from_numpy(reader.score_choices(passage, question.text, question.choices))  # (c,)
            choice_count = len(reader_scores)
            logits = weights.matcher * probabilities[row, :choice_count].log() + weights.reader * reader_scores
            reranked[row, :choice_count] = logits.softmax(0)
        return reranked

    def compute_feature_contributions(self, corpus: Corpus, key: str, question: Question) -> dict[str, float]:
        """Return no contributions: the matcher's would explain an answer that reranking may have changed."""
        return {}

    def attention(self, corpus: Corpus, key: str, question: Question) -> Tensor:
        """Return (1, lines): the normalized relevance of the passage's lines, and 0 for all other lines."""
        passages = _index_passages(corpus, key)
        relevance, _ = passages.compute_relevance(question.text, question.choices)
        line_indices = passages.select_rows(relevance)
        weights = torch.zeros(len(relevance))
        weights[line_indices] = torch.from_numpy(relevance[line_indices]).float() + MIN_PASSAGE_LINE_WEIGHT
        return weights[None] / weights.sum().clamp(min=MIN_PASSAGE_LINE_WEIGHT)


def _get_ensemble_weights(source: str, is_short_story: bool) -> EnsembleWeights:
    if is_short_story:
        return SHORT_STORY_WEIGHTS
    return PLOT_WEIGHTS if source == "plot" else MOVIE_WEIGHTS


def _index_passages(corpus: Corpus, key: str | None) -> PassageSelector:
    language = corpus.cache.settings.language
    word_index = WordIndex.build([(str(key), corpus.source, corpus.story(key), {})], language)
    return PassageSelector(word_index, language)
