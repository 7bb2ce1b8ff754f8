"""The sentence encoder's unit-length embeddings of a story and its questions."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from model.data.corpus import Corpus
from pipeline.encoders.sentence import list_question_texts
from pipeline.records import Question


class SentenceEmbeddings(NamedTuple):
    lines: Tensor  # (n, d)
    questions: Tensor  # (b, 1, d)
    choices: Tensor  # (b, c, d)
    joined_choices: Tensor  # (b, c, d): each choice appended to its question


def load_sentence_embeddings(
    corpus: Corpus, key: str | None, source: str, questions: Sequence[Question]
) -> SentenceEmbeddings:
    """Return the embeddings of `questions` and of the story of movie `key`. A missing story is one zero row."""
    texts = [list_question_texts(question) for question in questions]
    flat_embeddings = corpus.get_sentence_embeddings("questions", questions[0].movie, list(chain.from_iterable(texts)))
    groups = flat_embeddings.split(list(map(len, texts)))  # (1 + 2c, d) per question
    question_embeddings = torch.stack([group[:1] for group in groups])
    choices, joined_choices = zip(*(group[1:].tensor_split(2) for group in groups), strict=True)
    if key and not corpus.get_exclusion_reason(key, source):
        line_embeddings = corpus.get_sentence_embeddings(source, key, corpus.story(key, source).lines)
    else:
        line_embeddings = torch.zeros(1, flat_embeddings.shape[1])
    return SentenceEmbeddings(
        line_embeddings,
        question_embeddings,
        pad_sequence(list(choices), batch_first=True),
        pad_sequence(list(joined_choices), batch_first=True),
    )
