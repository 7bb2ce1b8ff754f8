"""Runs a model on the questions that a report shows, and returns what it attended to as plain data."""

from dataclasses import replace

from model.data.open_answers import ImageCorpus
from model.evaluation.accuracy import Outcome
from model.inference.attention import compute_attention, select_top_indices, select_top_lines
from model.reporting.report_page import Example, StoryAttention
from model.training.runs import Run
from pipeline.records import TIMED_SOURCES, Question

MAX_REASONS = 3
MAX_KEYFRAMES = 3
MAX_LINES = 3


def explain_outcome(run: Run, outcome: Outcome) -> Example:
    """Return the features, keyframes and lines that the run's answer to `outcome.question` relied on."""
    corpus = run.corpus
    key = outcome.key
    question = outcome.question
    example = Example(
        outcome=outcome,
        movie=corpus.cache.manifest.movies[question.movie]["name"],
        reasons=list(run.get_ensemble(key)[0].compute_feature_contributions(corpus, key, question))[:MAX_REASONS],
        keyframes=_read_attended_keyframes(run, key, question),
    )
    weights = compute_attention(run, key, question)  # (passes, lines or grid cells)
    if weights is None:
        return example
    if isinstance(corpus, ImageCorpus):
        grids = weights / weights.amax(1, keepdim=True)
        return replace(example, image=corpus.cache.read_image_thumbnail(key), grids=grids.tolist())
    attention = StoryAttention(
        story=corpus.story(key),
        is_timed=corpus.source in TIMED_SOURCES,
        weights=weights.tolist(),
        answer_spans=_get_answer_spans(run, key, question),
    )
    return replace(example, attention=attention, lines=select_top_lines(run, key, weights.mean(0), MAX_LINES))


def _get_answer_spans(run: Run, key: str, question: Question) -> list[list[float]]:
    corpus = run.corpus
    if corpus.source in TIMED_SOURCES:
        return [list(span) for span in corpus.cache.read_clip_spans(key, question.video_clips)]
    line_indices = question.plot_alignment if corpus.source == "plot" else question.supporting
    return [[index, index + 1.0] for index in line_indices]


def _read_attended_keyframes(run: Run, key: str, question: Question) -> list[tuple[float, bytes]]:
    weights = run.get_ensemble(key)[0].get_keyframe_attention(run.corpus, key, question)  # (keyframes,)
    if weights is None:
        return []
    cache = run.corpus.cache
    timestamps = cache.read_keyframes(key)[1]
    indices = select_top_indices(weights, MAX_KEYFRAMES)
    return [(timestamps[index], cache.read_keyframe_thumbnail(key, index)) for index in indices]
