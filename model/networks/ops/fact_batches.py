"""The facts that a batch of questions attends to: one story per question, or one story shared by all.

Both classes have the same interface. Shapes: b questions, n facts of the longest story, d width. "Packed" tensors have
one row per (step, question) pair, in time-major order.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from model.networks.ops.recurrence import PackedLayout

MAX_CPU_CHUNK_PAIRS = 2048  # (fact, question) pairs per chunk, so that a chunk fits in the CPU cache


@dataclass
class PackedFacts:
    """A separate sequence of facts for each question."""

    values: Tensor  # (rows of `layout`, d)
    layout: PackedLayout

    @property
    def batch_sizes(self) -> list[int]:
        """The number of questions that have a fact at each step."""
        return self.layout.batch_sizes

    @property
    def lengths(self) -> np.ndarray:
        """The number of facts of each question."""
        return self.layout.lengths

    def iterate_pairs(self, vectors: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield chunks of facts, each with the rows of `vectors` (b, d) that broadcast against it."""
        yield self.values, vectors.index_select(0, self.layout.sequence_indices)

    def unpack_scores(self, scores: Tensor) -> Tensor:
        """Arrange the scores of the concatenated chunks as (b, n), padded with -inf."""
        return self.layout.unpack(scores, -torch.inf)

    def pack_weights(self, weights: Tensor) -> Tensor:
        """Pack `weights` (b, n) into a column."""
        return self.layout.pack(weights)[:, None]

    def expand_to_questions(self, values: Tensor) -> Tensor:
        """Return the packed form of `values`, which has one row per row of `self.values`."""
        return values

    def select_final_states(self, states: Tensor) -> Tensor:
        """Return each question's final row of the packed `states`."""
        return states.index_select(0, self.layout.last_rows)

    def compute_weighted_sum(self, weights: Tensor) -> Tensor:
        """Return the sum (b, d) of each question's facts, weighted by `weights` (b, n)."""
        total = self.values.new_zeros(len(weights), self.values.shape[1])
        return total.index_add(0, self.layout.sequence_indices, self.pack_weights(weights) * self.values)

    def get_row_indices(self, steps: Tensor, question_indices: Tensor) -> Tensor:
        """Return the row of `self.values` for each (step, question) pair."""
        return self.layout.row_indices[steps, question_indices]


@dataclass
class SharedFacts:
    """One story for all questions, which is broadcast and not copied."""

    values: Tensor  # (n, d)
    question_count: int

    @property
    def batch_sizes(self) -> list[int]:
        return [self.question_count] * len(self.values)

    @property
    def lengths(self) -> np.ndarray:
        return np.full(self.question_count, len(self.values))

    def iterate_pairs(self, vectors: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        chunk_size = max(1, MAX_CPU_CHUNK_PAIRS // self.question_count) if self.values.is_cpu else len(self.values)
        return ((chunk[:, None], vectors) for chunk in self.values.split(chunk_size))

    def unpack_scores(self, scores: Tensor) -> Tensor:
        return scores.T

    def pack_weights(self, weights: Tensor) -> Tensor:
        return weights.T.reshape(-1, 1)

    def expand_to_questions(self, values: Tensor) -> Tensor:
        return values[:, None].expand(-1, self.question_count, *values.shape[1:]).flatten(0, 1)

    def select_final_states(self, states: Tensor) -> Tensor:
        return states[-self.question_count :]

    def compute_weighted_sum(self, weights: Tensor) -> Tensor:
        return weights @ self.values

    def get_row_indices(self, steps: Tensor, question_indices: Tensor) -> Tensor:
        return steps


type FactBatch = PackedFacts | SharedFacts


def select_top_facts(facts: FactBatch, scores: Tensor, max_facts: int) -> PackedFacts:
    """Return each question's `max_facts` facts with the highest `scores` (b, n), in story order."""
    top_scores, top_steps = scores.topk(max_facts)
    top_steps = top_steps.masked_fill(top_scores == -torch.inf, scores.shape[1])  # padding sorts last
    layout = PackedLayout(facts.lengths.clip(max=max_facts), scores.device)
    row_indices = facts.get_row_indices(layout.pack(top_steps.sort().values), layout.sequence_indices)
    return PackedFacts(facts.values.index_select(0, row_indices), layout)
