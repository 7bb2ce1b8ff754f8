"""The end-to-end memory network (Sukhbaatar et al. 2015), as adapted to MovieQA by Tapaswi et al. (2016).

Shapes: b questions, c choices, n story lines, d embedding width.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from model.base import Model, Recipe
from model.data.corpus import Corpus
from model.networks.ops.operations import matmul
from pipeline.records import Question

HOP_COUNT = 3
INVERSE_TEMPERATURE = 10.0


class MemN2N(Model):
    """The word vectors are frozen. The story, the question and the choices share one linear projection of them."""

    recipes = {"default": Recipe(learning_rate=3e-4, epochs=60, patience=5)}

    @classmethod
    def configure(cls, corpus: Corpus, movies: Sequence[str], recipe: str) -> dict[str, Any]:
        return {"story_width": corpus.rows(None).shape[1], "width": corpus.cache.encoder(corpus.source).width}

    def __init__(self, story_width: int, width: int) -> None:
        super().__init__()
        self.embed = nn.Parameter(torch.eye(width))
        self.project = None
        if story_width != width:  # fused rows are not in the space of the word vectors
            self.project = nn.Parameter(nn.init.xavier_uniform_(torch.empty(story_width, width)))

    def read_story(self, corpus: Corpus, key: str | None) -> Tensor:
        return normalize(corpus.rows(key))

    def read_questions(self, corpus: Corpus, key: str | None, questions: Sequence[Question]) -> tuple[Tensor, ...]:
        return corpus.encode_questions(questions, use_idf=not corpus.uses_video)

    def forward(self, story: Tensor, question: Tensor, answers: Tensor) -> Tensor:
        state, _ = self.read_memory(story, question)  # (b, d)
        choices = normalize(answers @ self.embed, dim=-1)  # (b, c, d)
        return INVERSE_TEMPERATURE * torch.linalg.vecdot(state[:, None], choices)  # (b, c)

    def read_memory(self, story: Tensor, question: Tensor) -> tuple[Tensor, Tensor]:
        """Return the state (b, d) after the last hop, and the attention (b, hops, n)."""
        memory = normalize(matmul(story, self.embed if self.project is None else self.project))  # (n, d)
        state = normalize(question @ self.embed)  # (b, d)
        hop_attention = []
        for _ in range(HOP_COUNT):
            attention = (INVERSE_TEMPERATURE * state @ memory.T).softmax(1)  # (b, n)
            state = normalize(state + attention @ memory)  # (b, d)
            hop_attention.append(attention)
        return state, torch.stack(hop_attention, 1)

    def attention(self, corpus: Corpus, key: str, question: Question) -> Tensor:
        question_vector, _ = self.read_questions(corpus, key, [question])
        _, attention = self.read_memory(self.read_story(corpus, key), question_vector)
        return attention[0]
