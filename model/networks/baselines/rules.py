"""Baselines that do not read the story. Training fits only their temperature, so it never changes an answer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence

from model.base import Model, Recipe
from model.data.corpus import Corpus
from pipeline.records import Question
from pipeline.text.sentences import tokenize

CHARACTERS_PER_SCORE_UNIT = 100


class Rule(Model):
    """A baseline whose `read_questions` returns a fixed score (b, c) for each choice."""

    shares_batches = True
    recipes = {"default": Recipe(learning_rate=0.03, epochs=3)}

    def __init__(self) -> None:
        super().__init__()
        self.log_inverse_temperature = nn.Parameter(torch.ones(()))

    def forward(self, story: Tensor, scores: Tensor) -> Tensor:
        return self.log_inverse_temperature.exp() * scores


class LongestAnswer(Rule):
    """Selects the choice with the most characters."""

    def read_questions(self, corpus: Corpus, key: str | None, questions: Sequence[Question]) -> tuple[Tensor]:
        scores = [
            torch.tensor([len(choice) / CHARACTERS_PER_SCORE_UNIT for choice in question.choices])
            for question in questions
        ]
        return (pad_sequence(scores, batch_first=True),)


class NearestAnswer(Rule):
    """Selects the choice whose SIF embedding, without the question's words, is most similar to the question's."""

    def read_questions(self, corpus: Corpus, key: str | None, questions: Sequence[Question]) -> tuple[Tensor]:
        encoder = corpus.cache.encoder(corpus.source)
        scores = []
        for question in questions:
            question_words = tokenize(question.text)
            texts = [question_words]
            for choice in question.choices:
                texts.append([word for word in tokenize(choice) if word not in question_words])
            sums = [torch.from_numpy(encoder.get_sif_weights(words) @ encoder.get_vectors(words)) for words in texts]
            embeddings = normalize(torch.stack(sums))  # (1 + c, d)
            scores.append(embeddings[1:] @ embeddings[0])
        return (pad_sequence(scores, batch_first=True),)
