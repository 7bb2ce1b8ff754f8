"""Similarity of each choice to a movie's keyframes, in the embedding space of the image–text model.

Shapes: b questions, c choices, p keyframes, d embedding width.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence

from model.data.corpus import Corpus
from pipeline.encoders.image_text import embed_texts
from pipeline.errors import RwmnError
from pipeline.records import Question, Story

# The pooling modes, by the feature names that `ask` prints: uniform, by choice, by question, by matching story lines.
POOLING_MODES = ("all of them", "those like the choice", "those like the question", "those by the question's lines")
KEYFRAME_INVERSE_TEMPERATURE = 50.0
LINE_RELEVANCE_INVERSE_TEMPERATURE = 10.0


class KeyframePooling(NamedTuple):
    attention: Tensor  # (b, c, pooling modes, p)
    similarity: Tensor  # (b, c, pooling modes): the attention-weighted mean cosine

    def mix_attention(self, choice_index: int, mode_weights: Tensor) -> Tensor:
        """Return the attention (p,) of one choice of the first question, mixed by the positive `mode_weights`."""
        return normalize(mode_weights.clamp(min=0) @ self.attention[0, choice_index], p=1, dim=0)


def get_image_text_digest(corpus: Corpus) -> str | None:
    """Return the digest of the image–text model, or None unless the task uses video and the cache has keyframes."""
    settings = corpus.cache.settings
    return settings.pictures_digest if corpus.uses_video and settings.pictures else None


def pool_keyframes(
    corpus: Corpus, key: str | None, questions: Sequence[Question], line_relevance: Tensor, expected_digest: str
) -> KeyframePooling:
    """Pool each choice's cosines with the keyframes of movie `key`, once per pooling mode.

    `line_relevance` (b, story lines) scores each line for each question. `expected_digest` identifies the image–text
    model that the run was trained with.
    """
    if get_image_text_digest(corpus) != expected_digest:
        raise RwmnError(f"The run needs the --pictures that it was trained with, which {corpus.cache.path} lacks.")
    if key is None:
        choice_count = max(len(question.choices) for question in questions)
        shape = (len(questions), choice_count, len(POOLING_MODES))
        return KeyframePooling(torch.ones(*shape, 1), torch.zeros(shape))

    keyframe_embeddings, timestamps = corpus.cache.read_keyframes(key)
    cosines = _embed_questions(corpus, questions) @ torch.from_numpy(keyframe_embeddings).float().T  # (b, 1 + c, p)
    question_cosines = cosines[:, :1]
    choice_cosines = cosines[:, 1:]
    nearest_lines = _find_nearest_lines(corpus.story(key), timestamps)
    logits = torch.broadcast_tensors(
        torch.zeros_like(choice_cosines),
        KEYFRAME_INVERSE_TEMPERATURE * choice_cosines,
        KEYFRAME_INVERSE_TEMPERATURE * question_cosines,
        LINE_RELEVANCE_INVERSE_TEMPERATURE * normalize(line_relevance, p=torch.inf)[:, None, nearest_lines],
    )
    attention = torch.stack(logits, 2).softmax(3)
    return KeyframePooling(attention, torch.linalg.vecdot(attention, choice_cosines[:, :, None]))


def _find_nearest_lines(story: Story, timestamps: np.ndarray) -> np.ndarray:
    """Return, for each timestamp, the index of the line whose midpoint is nearest."""
    midpoints = (np.array(story.start) + story.end) / 2
    order = midpoints.argsort()
    sorted_midpoints = midpoints[order]
    boundaries = (sorted_midpoints[1:] + sorted_midpoints[:-1]) / 2
    return order[np.searchsorted(boundaries, timestamps)]


def _embed_questions(corpus: Corpus, questions: Sequence[Question]) -> Tensor:
    """Return the embeddings (b, 1 + c, d) of each question and its choices. Only uncached texts load the model."""
    embeddings = corpus.cache.read_choice_embeddings(questions[0].movie)
    groups = [(question.text, *question.choices) for question in questions]
    uncached_texts = sorted({text for group in groups for text in group} - embeddings.keys())
    if uncached_texts:
        settings = corpus.cache.settings
        computed = embed_texts(str(settings.pictures), uncached_texts, settings.pictures_digest)
        embeddings |= zip(uncached_texts, computed, strict=True)
    matrices = [np.stack([embeddings[text] for text in group]) for group in groups]
    return pad_sequence([torch.from_numpy(matrix).float() for matrix in matrices], batch_first=True)
