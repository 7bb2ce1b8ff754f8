"""Answers a new question with a pretrained reader, without a run. This module does not import torch."""

from collections.abc import Sequence

import numpy as np

from model.data.evidence import extract_content_stems
from model.inference.evidence import find_evidence
from model.reader.language_model import resolve_device_name
from model.reader.reader import load_reader
from model.reporting.replies import Line, ReaderReply, create_choices, create_uniform_choices
from model.retrieval.text_search import normalize_query
from pipeline.cache.reader import Cache
from pipeline.errors import RwmnError


def ask_reader(
    cache: Cache,
    movie: str | None,
    source: str | None,
    question: str,
    choices: Sequence[str],
    reader_name: str,
    device: str,
) -> ReaderReply:
    """Retrieve a passage for `question`, and return the reader's answer to it, which may be an abstention.

    `movie` and `source` restrict the retrieval. Without `choices`, the reader generates the answer.
    """
    normalized_choices = [normalize_query(choice, "An --answer", needs_words=False) for choice in choices]
    normalized_question = normalize_query(question, "The question")
    if choices and not any(normalized_choices):
        raise RwmnError("Every --answer is empty.")
    reader = load_reader(reader_name, resolve_device_name(device))
    key = None if movie is None else cache.resolve_key(movie)
    evidence = find_evidence(cache, key, source, normalized_question, normalized_choices)
    reply = ReaderReply(
        movie=evidence.key,
        question=question,
        answers=create_uniform_choices(choices),
        notes=evidence.notes,
        source=evidence.source,
    )
    if not (evidence.key and evidence.source):
        reply.notes.insert(0, f"No evidence: nothing in {evidence.key or cache.path} is relevant to the question.")
        return reply

    story = cache.read_story(evidence.source, evidence.key)
    ranked_lines = sorted(evidence.relevance_by_row.items(), key=lambda item: item[1], reverse=True)
    reply.lines = [Line.from_story(story, evidence.source, index, weight) for index, weight in ranked_lines]
    reply.transcribed = evidence.source == "subtitles" and cache.is_transcribed(evidence.key)

    # Scoring choices never abstains. Unless the passage supports them, generation decides whether an answer exists.
    if not _supports_choices(evidence.passage, normalized_choices):
        reply.answer = reader.answer_question(evidence.passage, normalized_question)
        if not reply.answer:
            reply.notes.insert(0, "No answer: the reader finds none in these lines.")
            return reply
    if choices:
        probabilities = np.exp(reader.score_choices(evidence.passage, normalized_question, normalized_choices))
        reply.answers = create_choices(choices, probabilities.tolist())
        reply.best = int(probabilities.argmax())
        reply.answer = choices[reply.best]
    return reply


def _supports_choices(passage: str, choices: Sequence[str]) -> bool:
    """Return True if there are `choices`, and they have no content words or share one with `passage`."""
    if not choices:
        return False
    choice_words = extract_content_stems(" ".join(choices))
    return not choice_words or not choice_words.isdisjoint(extract_content_stems(passage))
