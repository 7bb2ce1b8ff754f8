"""The query-dependent memory: for each choice and slot, one cell of learned and exact-match channels.

Shapes: b questions, c choices, t tokens, m slots, k memory channels, d embedding width, g gates, r rank, h cell width.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from model.features.tokens import BIGRAM_FLAG, MATCH_CODE_COUNT, MAX_PROXIMITY, PROXIMITY_MASK, SPEAKER_FLAG
from model.networks.end_to_end.embeddings import CONTEXT_WIDTH, EncodedTexts

WINDOW_RADII = (1, 2, MAX_PROXIMITY)  # of triangular windows, in slots
MATCH_KIND_COUNT = len(WINDOW_RADII) + 2  # the windows, a speaker's name and a bigram
DERIVED_SIMILARITY_SCALE = 0.25  # from the scale of a channel to that of a cosine
CHANNEL_SCALE = 2.0  # gives the channels a standard deviation nearer to 1


class BilinearPooling(nn.Module):
    """Low-rank bilinear pooling, (memory ⊙ query) · W. W's first column starts as ones, which gives the cosine."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.weight_offset = nn.Parameter(0.5 * torch.randn(rank, width))
        nn.init.zeros_(self.weight_offset[0])

    def forward(self, memory: Tensor, queries: Tensor) -> Tensor:
        """Map `memory` (b, m, k, d) and `queries` (b, 1 + c, d) to (b, 1 + c, m, k·r)."""
        weight = torch.cat([1 + self.weight_offset[:1], self.weight_offset[1:]])
        return CHANNEL_SCALE * torch.einsum("bmkd,bcrd->bcmkr", memory, queries[:, :, None] * weight).flatten(3)


class ExactMatches(nn.Module):
    """The fraction of a text's gated tokens that occur in or near each slot."""

    match_values: Tensor

    def __init__(self) -> None:
        super().__init__()
        codes = torch.arange(MATCH_CODE_COUNT)
        distances = MAX_PROXIMITY - (codes & PROXIMITY_MASK)
        windows = [(1 - distances / radius).clamp(0, 1) for radius in WINDOW_RADII]
        flags = [(codes & flag) > 0 for flag in (SPEAKER_FLAG, BIGRAM_FLAG)]
        self.register_buffer("match_values", CHANNEL_SCALE * torch.stack(windows + flags, 1), persistent=False)

    def forward(self, match_codes: Tensor, gates: Tensor) -> Tensor:
        """Map `match_codes` (b, t, m) and `gates` (b, 1 + c, g, t) to (b, 1 + c, m, g·kinds)."""
        values = embedding(match_codes.int(), self.match_values)  # (b, t, m, kinds)
        return torch.einsum("bcgt,btmk->bcmgk", gates, values).flatten(3)


def derive_similarity(matches: Tensor) -> Tensor:
    """Return the first gate's windows of `matches`, in the format (b, c, m, 3f) of the fixed similarities."""
    windows = DERIVED_SIMILARITY_SCALE * matches[..., : len(WINDOW_RADII)]
    question, choices = torch.broadcast_tensors(windows[:, :1], windows[:, 1:])
    return torch.cat([question, choices, 2 * question * choices], 3)


class CellEncoder(nn.Module):
    """Combines a slot's channels for the question, for one choice, and for the mean choice into one vector."""

    def __init__(self, channel_count: int, similarity_width: int, cell_width: int) -> None:
        super().__init__()
        choice_width = 2 * channel_count + similarity_width
        self.choice_layer = nn.Linear(choice_width, cell_width, bias=False)
        self.mean_choice_layer = nn.Linear(cell_width, cell_width, bias=False)
        self.question_layer = nn.Linear(channel_count + 1, cell_width)
        self.modulation = nn.Linear(2 * CONTEXT_WIDTH, 2 * cell_width)
        nn.init.zeros_(self.modulation.weight)

    def forward(
        self, channels: Tensor, similarity: Tensor, texts: EncodedTexts, choice_mask: Tensor, slot_mask: Tensor
    ) -> Tensor:
        """Map `channels` (b, 1 + c, m, ·) and `similarity` (b, c, m, ·) to (b, c, m, h), which is zero at padding."""
        question_channels, choice_channels = channels.split([1, channels.shape[1] - 1], 1)
        cells = self.choice_layer(torch.cat([choice_channels, question_channels * choice_channels, similarity], 3))
        choice_weights = choice_mask / choice_mask.sum(1, keepdim=True).clamp(min=1)
        mean_cells = (choice_weights[:, None] @ cells.flatten(2)).unflatten(2, cells.shape[2:])  # (b, 1, m, h)
        positions = slot_mask.cumsum(1) / slot_mask.sum(1, keepdim=True)  # (b, m), relative to the story's length
        question_cells = self.question_layer(torch.cat([question_channels, positions[:, None, :, None]], 3))
        cells = cells + (question_cells + self.mean_choice_layer(mean_cells))

        scale, shift = self.modulation(texts.summary_pairs)[:, :, None].chunk(2, 3)  # (b, c, 1, h) each
        return torch.addcmul(shift, cells, 1 + scale).relu() * slot_mask[:, None, :, None]
