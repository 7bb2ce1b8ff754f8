"""DMN+ for multiple-choice questions, trained end to end, with one episodic memory per choice.

Equation numbers are those of Xiong, Merity and Socher (ICML 2016). `EndToEndModel` embeds the sentences and the
question, and sums the terms of the answer. docs/models.md lists the departures from the paper.

Shapes: s stories, b questions, c choices, m slots, n facts, d embedding width, h hidden size.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from model.data.corpus import Corpus
from model.networks.end_to_end.base import EndToEndModel, Query, Readout, create_zero_linear, is_large_set
from model.networks.end_to_end.cells import BilinearPooling, CellEncoder
from model.networks.end_to_end.embeddings import CONTEXT_WIDTH
from model.networks.episodes import EpisodicMemory, create_xavier_linear
from model.networks.ops.fact_batches import PackedFacts
from model.networks.ops.recurrence import GRU, PackedLayout
from model.networks.similarity_model import INVERSE_TEMPERATURE, SIMILARITY_GROUP_COUNT

SMALL_SET_TOP_FACTS = 8
LARGE_SET_TOP_FACTS = 10
PADDING_SIMILARITY = -1e3  # finite, because it is multiplied by a gate of 0


class EndToEndDMN(EndToEndModel):
    """Only the `top_facts` slots that are most similar to the question and the choice become facts."""

    @classmethod
    def configure(cls, corpus: Corpus, movies: Sequence[str], recipe: str) -> dict[str, Any]:
        settings = super().configure(corpus, movies, recipe)
        top_facts = LARGE_SET_TOP_FACTS if is_large_set(settings["question_count"]) else SMALL_SET_TOP_FACTS
        return settings | {"top_facts": top_facts, "fusion": True, "attention_gru": True, "update": "relu"}

    def __init__(
        self, hidden: int, rank: int, top_facts: int, fusion: bool, attention_gru: bool, update: str, **settings: Any
    ) -> None:
        super().__init__(**settings)
        width = settings["width"]
        self.top_facts = top_facts
        self.pool = BilinearPooling(width, rank)
        similarity_width = SIMILARITY_GROUP_COUNT * self.similarity_count
        self.encode_cells = CellEncoder(self.match_channel_count + rank, similarity_width, hidden)
        self.sentence_layer = nn.Linear(width, hidden)
        self.fusion = GRU(hidden, hidden, is_bidirectional=fusion)
        self.question_layer = create_xavier_linear(2 * CONTEXT_WIDTH + hidden, hidden)
        self.memory = EpisodicMemory(hidden, attention_gru, update, skip_connections=False, top_facts=0)
        nn.init.zeros_(self.memory.attention_output.weight)  # the initial gates depend only on the similarities
        self.similarity_layer = create_zero_linear(similarity_width, 1)
        self.answer = create_zero_linear(2 * hidden, 1)

    def read_memory(self, rows: Tensor, query: Query) -> Readout:
        texts = query.texts
        question_count, choice_count = query.inputs.choice_mask.shape
        similarity = query.similarity  # (b, c, m, 3f)
        slot_indices = self._select_slots(similarity, query.slot_mask)  # (b, c, n)
        fact_counts = np.minimum(query.slot_counts, slot_indices.shape[2])
        layout = PackedLayout(fact_counts.repeat(choice_count), rows.device)

        def select_facts(values: Tensor) -> Tensor:
            return values.take_along_dim(slot_indices[..., None], 2).flatten(0, 1)  # (b·c, n, width)

        # The input module: a sentence's embedding and its relation to the query, then the fusion layer.
        sentences = normalize(rows, dim=2).index_select(0, query.story_indices)  # (b, m, d)
        channels = torch.cat([query.matches, self.pool(sentences[:, :, None], texts.embeddings)], 3)
        cells = self.encode_cells(channels, similarity, texts, query.inputs.choice_mask, query.slot_mask)
        inputs = layout.pack(select_facts(cells + self.sentence_layer(sentences)[:, None]))
        facts = PackedFacts(inputs + self.fusion(inputs, layout), layout)  # (b·c·n, h), eq. 5-7

        # The episodic memory module.
        question = self.question_layer(torch.cat([texts.summary_pairs, cells.amax(2)], 2)).tanh().flatten(0, 1)
        fact_similarity = layout.pack(select_facts(similarity))
        fact_similarity = fact_similarity.mean(1) + self.similarity_layer(fact_similarity)[:, 0] / similarity.shape[3]
        fact_similarity = layout.unpack(fact_similarity, PADDING_SIMILARITY)  # (b·c, n)
        memory, gate_logits = self.memory(facts, question, INVERSE_TEMPERATURE * fact_similarity)  # eq. 8-13
        gates = gate_logits.softmax(2)  # (b·c, passes, n)

        # The answer module.
        logits = self.answer(torch.cat([question, memory], 1)).view(question_count, choice_count)
        attended_similarity = (gates.mean(1) * fact_similarity).sum(1).view(question_count, choice_count)
        gates = gates.unflatten(0, (question_count, choice_count))
        fact_slots = slot_indices[:, :, None, : gates.shape[3]].expand_as(gates)
        attention = gates.new_zeros(*gates.shape[:3], rows.shape[1]).scatter(3, fact_slots, gates)  # (b, c, passes, m)
        return Readout(attended_similarity, logits, attention.mean(2) @ sentences, attention)

    def _select_slots(self, similarity: Tensor, slot_mask: Tensor) -> Tensor:
        """Return the indices (b, c, n) of each choice's most similar slots, in story order, with padding last."""
        scores = similarity.sum(3).masked_fill(~slot_mask[:, None], -torch.inf)
        ranking = scores.argsort(dim=2, descending=True, stable=True)
        return ranking[..., : self.top_facts or None].sort().values
