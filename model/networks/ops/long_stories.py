"""Operations whose memory use is linear in the length of the story."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.utils.checkpoint import checkpoint

from model.features.slots import MAX_CHUNK_PAIRS


def apply_in_chunks(function: Callable[[Tensor], Tensor], questions: Tensor, row_count: int) -> Tensor:
    """Return `function(questions)`, in chunks of questions with activation checkpointing if `row_count` is large."""
    chunks = questions.split(max(1, MAX_CHUNK_PAIRS // row_count))
    if len(chunks) == 1:
        return function(questions)
    return torch.cat([checkpoint(function, chunk, use_reentrant=False) for chunk in chunks])


def distribute_window_weights(window_weights: Tensor, window_starts: Tensor, kernel: Tensor, row_count: int) -> Tensor:
    """Distribute `window_weights` (b, windows) over the rows of each window, and return their sums (b, rows).

    Within a window, weights are proportional to `kernel` (height,), renormalized over the rows that are in range.
    """
    row_indices = window_starts[:, None] + torch.arange(len(kernel))  # (windows, height)
    is_in_range = (row_indices >= 0) & (row_indices < row_count)
    contributions = window_weights[..., None] * normalize(kernel * is_in_range, p=1)  # (b, windows, height)
    row_weights = window_weights.new_zeros(len(window_weights), row_count)
    return row_weights.index_add(1, row_indices.clamp(0, row_count - 1).flatten(), contributions.flatten(1))
