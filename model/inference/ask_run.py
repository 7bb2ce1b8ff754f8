"""Answers a new question with a trained run."""

from collections.abc import Sequence
from itertools import islice

from model.data.batching import create_batcher
from model.data.corpus import Corpus
from model.data.evidence import is_in_story, is_out_of_vocabulary
from model.data.open_answers import ImageCorpus
from model.inference.attention import compute_attention, select_top_lines
from model.reporting.replies import Choice, Reply, create_choices, create_uniform_choices
from model.training.custom_model import wrap_errors
from model.training.runs import Run
from pipeline.errors import RwmnError
from pipeline.records import Question
from pipeline.text.sentences import tokenize

MAX_LINES = 5
MAX_LINES_PER_PASS = 3
MAX_REASONS = 3


def ask_run(run: Run, movie: str, question_text: str, choices: Sequence[str]) -> Reply:
    """Return the run's answer and its most attended lines. The run abstains if the story has no evidence."""
    with wrap_errors(run.custom_model.file if run.custom_model else None):
        key = _resolve_movie(run.corpus, movie)
        if not tokenize(question_text):
            raise RwmnError("The question has no words.")
        return _create_reply(run, key, question_text, choices)


def _resolve_movie(corpus: Corpus, movie: str) -> str:
    """Return the key of `movie`. Raise if it lacks an input of the task."""
    key = corpus.resolve_key(movie)
    if reason := corpus.get_exclusion_reason(key):
        # The reason is phrased for a list of dropped questions.
        raise RwmnError(f"--movie {movie} cannot be used for --task {corpus.task}: {reason.replace('their ', 'the ')}")
    return key


def _create_reply(run: Run, key: str, question_text: str, choices: Sequence[str]) -> Reply:
    corpus = run.corpus
    question = corpus.create_question(key, question_text, choices)
    needs_answer = bool(choices) or corpus.has_open_answers
    weights = None if isinstance(corpus, ImageCorpus) else compute_attention(run, key, question)  # (passes, lines)
    if weights is None and not needs_answer:
        raise RwmnError(f"{run.record.model} uses no story, so it has no lines to show. Give --answer.")
    reply = Reply(movie=key, question=question_text, notes=run.get_notes())
    reply.transcribed = corpus.source == "subtitles" and corpus.cache.is_transcribed(key)

    has_evidence = _has_known_words(corpus, key, [question_text])
    # Video can be evidence for words that are absent from the story, so only text-only models need lexical overlap.
    if has_evidence and weights is not None and not corpus.uses_video:
        has_evidence = is_in_story(corpus, key, [question_text, *choices])
    if has_evidence and weights is not None:
        reply.lines = select_top_lines(run, key, weights.mean(0), MAX_LINES)
        if len(weights) > 1:
            reply.passes = [select_top_lines(run, key, pass_weights, MAX_LINES_PER_PASS) for pass_weights in weights]

    if not (has_evidence and _has_known_words(corpus, key, choices)):
        subject = "choices" if has_evidence else "question"
        reply.notes.append(f"No evidence: nothing in {key} is relevant to the {subject}.")
        reply.answers = create_uniform_choices(choices)
    elif needs_answer:
        _add_prediction(reply, run, key, question, choices)
    return reply


def _has_known_words(corpus: Corpus, key: str, texts: Sequence[str]) -> bool:
    """Return False if `texts` have content words, and none is in the story of `key` or the corpus's vocabulary."""
    if not isinstance(corpus, ImageCorpus) and is_in_story(corpus, key, texts):
        return True
    return not is_out_of_vocabulary(corpus, texts)


def _add_prediction(reply: Reply, run: Run, key: str, question: Question, choices: Sequence[str]) -> None:
    corpus = run.corpus
    models = run.get_ensemble(key)
    batcher = create_batcher(corpus, corpus.context.create_device_cache(), {key: [question]})
    [prediction] = batcher.predict(models, (key,))
    if choices:
        reply.answers = create_choices(choices, prediction.probabilities)
        reply.best = prediction.answer
        reasons = models[0].cpu().compute_feature_contributions(corpus, key, question)
        reply.reasons = dict(islice(reasons.items(), MAX_REASONS))
    else:
        reply.answers = [Choice(", ".join(prediction.answer), prediction.probabilities[0])]
        reply.best = 0
