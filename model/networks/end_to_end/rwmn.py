"""The Read-Write Memory Network, trained end to end. Equation numbers are those of Na, Lee, Kim and Kim (ICCV 2017).

`EndToEndModel` projects the cached rows (eq. 2), embeds the question and its choices (eq. 4) and sums the terms of the
answer (eq. 9). docs/models.md lists the departures from the paper.

Shapes: s stories, b questions, c choices, m slots, k write channels, d embedding width, h read channels.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, normalize

from model.data.corpus import Corpus
from model.features.slots import compute_window_geometry
from model.networks.end_to_end.base import EndToEndModel, Query, Readout, create_zero_linear, is_large_set
from model.networks.end_to_end.cells import BilinearPooling, CellEncoder
from model.networks.end_to_end.embeddings import CONTEXT_WIDTH
from model.networks.similarity_model import INVERSE_TEMPERATURE, SIMILARITY_GROUP_COUNT, SimilarityLayer

READ_HEIGHT = 3  # as in the paper
LOCATION_COUNT = 2  # events of the question that the read network locates


class WriteNetwork(nn.Module):
    """A convolution along the slots, separately for each of the d dimensions (eq. 3). It starts as triangles."""

    def __init__(self, write_layers: list[list[int]], width: int) -> None:
        super().__init__()
        line_heights, stride = compute_window_geometry(write_layers)
        radii = torch.tensor([max(height // (2 * stride), index) for index, height in enumerate(line_heights)])
        max_radius = int(radii.max())
        distances = torch.arange(-max_radius, max_radius + 1).abs()
        triangles = (1 - distances / (1 + radii[:, None])).clamp(min=0)  # (k, height)
        self.channel_count = len(triangles)
        self.kernel = nn.Parameter(triangles.repeat_interleave(width, 0)[:, None, None])  # (k·d, 1, 1, height)

    def forward(self, rows: Tensor) -> Tensor:
        """Map (s, m, d) to the unit-length memory (s, m, k, d)."""
        inputs = rows.repeat(1, 1, self.channel_count)[:, None].permute(0, 3, 1, 2)  # (s, k·d, 1, m), channels-last
        memory = conv2d(inputs, self.kernel, padding="same", groups=len(self.kernel))
        return normalize(memory[:, :, 0].mT.unflatten(2, (self.channel_count, -1)), dim=3)


class ReadNetwork(nn.Module):
    """Residual convolutions along the slots (eq. 6). They also see which slots precede the question's events."""

    def __init__(self, read_layers: list[list[int]], cell_width: int) -> None:
        super().__init__()
        input_width = cell_width
        self.layers: Any = nn.ModuleList()
        for height, stride, channels in read_layers:
            self.layers.append(nn.Conv2d(input_width, channels, (1, height | 1), (1, stride), (0, height // 2)))
            input_width = channels
        self.output_width = input_width
        if self.layers:
            self.locate = nn.Linear(cell_width, LOCATION_COUNT)
            self.order_layer = nn.Linear(2 * LOCATION_COUNT, cell_width, bias=False)

    def forward(self, cells: Tensor, mask: Tensor) -> Tensor:
        """Map (b, c, m, channels) to (b, c, m, h). `mask` (b, 1, m, 1) is False for padding."""
        if not self.layers:
            return cells
        locations = (3 * self.locate(cells)).masked_fill(~mask, -torch.inf).softmax(2)
        cells = cells + self.order_layer(torch.cat([locations, locations.cumsum(2)], 3)) * mask
        for layer in self.layers:
            output = layer(cells.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).relu()
            if (stride := layer.stride[1]) > 1:
                output = output.repeat_interleave(stride, 2)[:, :, : cells.shape[2]]
            cells = torch.addcmul(cells, output, mask) if output.shape == cells.shape else output * mask
        return cells


class EndToEndRWMN(EndToEndModel):
    @classmethod
    def configure(cls, corpus: Corpus, movies: Sequence[str], recipe: str) -> dict[str, Any]:
        settings = super().configure(corpus, movies, recipe)
        read = [[READ_HEIGHT, 1, settings["hidden"]]] * (2 if is_large_set(settings["question_count"]) else 1)
        return settings | {"read": read, "query_memory": True}

    def __init__(self, read: list[list[int]], query_memory: bool, hidden: int, rank: int, **settings: Any) -> None:
        super().__init__(**settings)
        width = settings["width"]
        self.write = WriteNetwork(self.write_layers, width)
        self.pool = BilinearPooling(width, rank) if query_memory and self.learned_memory else None
        channel_count = self.match_channel_count + (self.write.channel_count * rank if self.pool else 0)
        similarity_width = SIMILARITY_GROUP_COUNT * self.similarity_count
        self.encode_cells = CellEncoder(channel_count, similarity_width, hidden)
        self.read = ReadNetwork(read, hidden)
        self.similarity_layer = SimilarityLayer(similarity_width, 3 if read else 1, 1, 1) if self.match else None
        self.attend = create_zero_linear(self.read.output_width, 1)
        self.answer = nn.Sequential(
            nn.Linear(self.read.output_width + 2 * CONTEXT_WIDTH, hidden), nn.ReLU(), create_zero_linear(hidden, 1)
        )

    def read_memory(self, rows: Tensor, query: Query) -> Readout:
        texts = query.texts
        mask = query.slot_mask[:, None, :, None]
        memory = self.write(rows).index_select(0, query.story_indices)  # (b, m, k, d), eq. 3

        channels = query.matches
        if self.pool:
            channels = torch.cat([channels, self.pool(memory, texts.embeddings)], 3)  # eq. 5
        cells = self.encode_cells(channels, query.similarity, texts, query.inputs.choice_mask, query.slot_mask)
        cells = self.read(cells, mask)  # (b, c, m, h), eq. 6

        attention_logits = self.attend(cells)  # (b, c, m, 1)
        if self.similarity_layer:
            attention_logits = attention_logits + INVERSE_TEMPERATURE * self.similarity_layer(query.similarity)
        attention_logits = attention_logits.masked_fill(~mask, -torch.inf)[..., 0]
        attention = attention_logits.softmax(2)  # (b, c, m), eq. 7

        output = attention @ memory[:, :, 0]  # (b, c, d), eq. 8
        attended_cells = (attention[:, :, None] @ cells)[:, :, 0]  # (b, c, h)
        logits = self.answer(torch.cat([attended_cells, texts.summary_pairs], 2))[..., 0]
        return Readout(attention_logits.logsumexp(2) / INVERSE_TEMPERATURE, logits, output, attention[:, :, None])
