"""Sentence encoders over padded token IDs, for many short sentences. Token ID 0 is padding."""

from collections.abc import Callable

import torch
from torch import Tensor

from model.networks.ops.operations import linear
from model.networks.ops.recurrence import PackedLayout
from pipeline.runtime.devices import to_device


def sum_weighted_embeddings(tables: Tensor, table_indices: Tensor, token_ids: Tensor, weights: Tensor) -> Tensor:
    """Return Σ_j weights[i, j] · tables[table_indices[j], token_ids[i, j]] for each sentence i.

    `tables` is (tables, vocabulary, d). With a small vocabulary, one dense matrix product is faster than the lookups.
    """
    table_count, vocabulary_size, _ = tables.shape
    bags = weights.new_zeros(len(token_ids), table_count * vocabulary_size)
    bags.scatter_add_(1, token_ids + vocabulary_size * table_indices, weights * (token_ids > 0))
    return linear(bags, tables.flatten(0, 1).T)


def compute_sentence_end_states(
    run_rnn: Callable[[Tensor, PackedLayout], Tensor],
    token_ids: Tensor,
    sentence_layout: PackedLayout,
    device: torch.device,
) -> Tensor:
    """Run `run_rnn` over each story's concatenated tokens, and return its state (sentences, d) at each sentence's end.

    `token_ids` (sentences, max tokens) is packed by `sentence_layout`. Both are on the CPU.
    """
    is_token = token_ids > 0
    sentence_lengths = is_token.sum(1)
    padded_ends = sentence_layout.unpack(sentence_lengths, 0).cumsum(1)  # (stories, max sentences)
    token_layout = PackedLayout(padded_ends[:, -1].numpy())
    sentence_ends = sentence_layout.pack(padded_ends)  # (sentences,): token offsets within the story
    sentence_starts = sentence_ends - sentence_lengths
    story_indices = sentence_layout.sequence_indices

    sentence_indices, positions = is_token.nonzero().T
    token_steps = sentence_starts[sentence_indices] + positions
    token_rows = token_layout.row_indices[token_steps, story_indices[sentence_indices]]
    packed_tokens = torch.empty_like(token_rows)
    packed_tokens[token_rows] = token_ids[sentence_indices, positions]

    states = run_rnn(to_device(packed_tokens, device), token_layout)
    end_rows = token_layout.row_indices[sentence_ends - 1, story_indices]
    return states.index_select(0, to_device(end_rows, device))
