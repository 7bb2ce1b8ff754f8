"""The default DMN+ for multiple-choice questions: one episodic memory per choice, over cosine similarities.

Equation numbers are those of Xiong, Merity and Socher (ICML 2016).
Shapes: b questions, c choices, f similarity features, m memory slots, k facts, d hidden size.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from model.data.corpus import Columns, Corpus
from model.networks.cosine_model import CosineModel
from model.networks.episodes import EpisodicMemory, create_xavier_linear
from model.networks.ops.fact_batches import PackedFacts
from model.networks.ops.recurrence import GRU, PackedLayout
from model.networks.similarity_model import INVERSE_TEMPERATURE, SIMILARITY_GROUP_COUNT

HIDDEN_SIZE = 16
TOP_FACTS = 8
ANSWER_SCALE = 0.02  # of the answer module's output, relative to a cosine
PADDING_SIMILARITY = -1e3  # finite, because it is multiplied by a gate of 0


class DMN(CosineModel):
    """A fact is a slot's similarities to the question and the choice. Only the `top_facts` most similar are read."""

    @classmethod
    def configure(cls, corpus: Corpus, movies: Sequence[str], recipe: str) -> dict[str, Any]:
        return super().configure(corpus, movies, recipe) | {
            "hidden": HIDDEN_SIZE,
            "top_facts": TOP_FACTS,
            "fusion": True,
            "attention_gru": True,
            "update": "relu",
        }

    def __init__(
        self, hidden: int, top_facts: int, fusion: bool, attention_gru: bool, update: str, **settings: Any
    ) -> None:
        super().__init__(**settings)
        self.top_facts = top_facts
        input_size = SIMILARITY_GROUP_COUNT * self.similarity_count
        self.weight_offset = nn.Parameter(torch.zeros(1, input_size))  # from a uniform mean of the similarities
        self.project = create_xavier_linear(input_size, hidden)
        self.question = create_xavier_linear(input_size, hidden)
        self.fusion = GRU(hidden, hidden, is_bidirectional=fusion)
        self.memory = EpisodicMemory(hidden, attention_gru, update, skip_connections=False, top_facts=0)
        self.answer = create_xavier_linear(2 * hidden, 1, gain=0)
        nn.init.zeros_(self.memory.attention_output.weight)  # the initial gates depend only on the mean similarity

    def build_memory(self, similarity: Tensor) -> Columns:
        slot_indices = _select_top_slots(similarity, self.top_facts)  # (b, c, k)
        fact_counts = np.full(len(slot_indices), slot_indices.shape[2])  # (b,)
        return similarity.take_along_dim(slot_indices[..., None], 2), fact_counts

    def score_choices(self, similarity: Tensor, fact_counts: np.ndarray) -> tuple[Tensor, Tensor]:
        batch_shape = similarity.shape[:2]  # (b, c)
        similarity = similarity[:, :, : fact_counts.max()].flatten(0, 1)  # (b·c, k, 3f)
        layout = PackedLayout(fact_counts.repeat(batch_shape[1]), similarity.device)
        rows = layout.pack(similarity)  # (b·c·k, 3f)
        question = self.question(similarity.clamp(min=0).amax(1)).tanh()  # (b·c, d), max-pooled over the facts
        facts = PackedFacts(self.fusion(self.project(rows), layout), layout)  # (b·c·k, d), eq. 5-7
        mean_similarity = layout.unpack((rows * (1 + self.weight_offset)).mean(1), PADDING_SIMILARITY)  # (b·c, k)
        memory, gate_logits = self.memory(facts, question, INVERSE_TEMPERATURE * mean_similarity)  # eq. 8-13
        gates = gate_logits.softmax(2)  # (b·c, passes, k)
        attended_similarity = (gates.mean(1) * mean_similarity).sum(1)  # (b·c,)
        answer = self.answer(torch.cat([question, memory], 1))[:, 0]  # (b·c,)
        scores = attended_similarity + ANSWER_SCALE * answer
        return scores.view(batch_shape), gates.unflatten(0, batch_shape)

    def map_attention_to_slots(self, attention: Tensor, similarity: Tensor, choice_index: int) -> Tensor:
        slot_indices = _select_top_slots(similarity, self.top_facts)[0, choice_index]  # (k,)
        return attention.new_zeros(len(attention), similarity.shape[2]).index_copy(1, slot_indices, attention)


def _select_top_slots(similarity: Tensor, max_count: int) -> Tensor:
    """Return the indices (b, c, k) of each choice's most similar slots, in story order. A `max_count` of 0 is all."""
    ranking = similarity.sum(3).argsort(dim=2, descending=True, stable=True)  # (b, c, m)
    return ranking[..., : max_count or None].sort().values
