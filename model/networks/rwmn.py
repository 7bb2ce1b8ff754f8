"""The default RWMN: the paper's write and read networks, on a memory of cosine similarities.

Equation numbers are those of Na, Lee, Kim and Kim (ICCV 2017).
Shapes: b questions, c choices, f similarity features, m slots of the write memory, r slots of the read memory.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from model.data.corpus import Columns, Corpus
from model.networks.cosine_model import CosineModel
from model.networks.paper.rwmn import PAPER_READ
from model.networks.similarity_model import INVERSE_TEMPERATURE, SIMILARITY_GROUP_COUNT, SimilarityLayer

PADDING_SIMILARITY = -10.0  # far below any cosine, so that padding gets no attention


class RWMN(CosineModel):
    """The write network (eq. 2-3) has fixed kernels, so it runs once before training, in `model.features.slots`."""

    @classmethod
    def configure(cls, corpus: Corpus, movies: Sequence[str], recipe: str) -> dict[str, Any]:
        return super().configure(corpus, movies, recipe) | {"read": [PAPER_READ], "query_memory": True}

    def __init__(self, read: list[list[int]], query_memory: bool, **settings: Any) -> None:
        super().__init__(**settings)
        self.query_memory = query_memory
        self.read: Any = nn.ModuleList()
        input_channels = self.similarity_count * (SIMILARITY_GROUP_COUNT if query_memory else 1)
        for height, stride, output_channels in read:
            self.read.append(SimilarityLayer(input_channels, height, stride, output_channels))
            input_channels = output_channels

    def build_memory(self, similarity: Tensor) -> Columns:
        mask = torch.ones_like(similarity[:, :1, :, :1], dtype=torch.bool)  # (b, 1, m, 1); batching pads it with False
        return similarity, mask

    def score_choices(self, memory: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """`memory` (b, c, m, 3f) is query-dependent (eq. 5), where a query is a question with one of its choices."""
        if not self.query_memory:
            return self._score_with_question_attention(memory, mask)
        cells = INVERSE_TEMPERATURE * self.read_memory(memory, mask)  # (b, c, r, 3), eq. 6
        attention = cells.detach().flatten(2).softmax(2).view_as(cells)  # (b, c, r, 3), eq. 7
        scores = cells.logsumexp((2, 3)) / INVERSE_TEMPERATURE  # (b, c), a smooth maximum that replaces eq. 8-9
        return scores, attention.sum(3)[:, :, None]

    def read_memory(self, cells: Tensor, mask: Tensor) -> Tensor:
        """Return the read memory (b, c, r, channels), with `PADDING_SIMILARITY` where `mask` is False."""
        for layer in self.read:
            mask = mask[:, :, :: layer.stride]
            cells = layer(cells) * mask
        if not self.read:
            cells = cells.mean(3, keepdim=True)
        return cells.masked_fill(~mask, PADDING_SIMILARITY)

    def map_attention_to_slots(self, attention: Tensor, similarity: Tensor, choice_index: int) -> Tensor:
        total_stride = math.prod(layer.stride for layer in self.read)
        slot_attention = attention.repeat_interleave(total_stride, 1)[:, : similarity.shape[2]]  # (1, m)
        return slot_attention / slot_attention.sum()

    def _score_with_question_attention(self, memory: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Score as in the paper's RWMN-noQ: the attention depends on the question and not on the choice."""
        question_memory, choice_memory, _ = memory.chunk(SIMILARITY_GROUP_COUNT, 3)  # (b, c, m, f) each
        question_cells = self.read_memory(question_memory, mask)  # (b, c, r, 3), eq. 6
        choice_cells = self.read_memory(choice_memory, mask)  # (b, c, r, 3), eq. 6
        attention = (INVERSE_TEMPERATURE * question_cells).flatten(2).softmax(2).view_as(choice_cells)  # eq. 7
        scores = (attention * choice_cells).sum((2, 3))  # (b, c), eq. 8-9
        return scores, attention.sum(3)[:, :, None]
