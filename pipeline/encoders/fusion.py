"""Fuses each line's subshot and sentence by compact bilinear pooling (equation 1)."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import h5py
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from pipeline.cache.format import FUSED_WIDTH
from pipeline.encoders.cbp import CBP
from pipeline.media.timeline import find_subshots, list_samples, to_sample_index
from pipeline.records import Story

LINES_PER_BLOCK = 128  # small enough for the CPU's cache

_get_cbp = lru_cache(maxsize=1)(CBP)


class FusedBlock(NamedTuple):
    embeddings: Tensor  # (n, FUSED_WIDTH)
    subshots: Tensor  # (n, backbone width), the mean of each line's frame features
    has_frames: Tensor  # (n,)


def iter_fused_blocks(text_shard: h5py.File, frames_shard: h5py.File, fps: float, seed: int) -> Iterator[FusedBlock]:
    """Yield the rows of a movie's lines, LINES_PER_BLOCK at a time. `seed` determines the count sketches."""
    sentences = torch.from_numpy(text_shard["sentences"][:])
    features = frames_shard["features"]
    start_rows, row_counts = _locate_subshot_rows(text_shard, frames_shard, fps)
    cbp = _get_cbp(features.shape[1], sentences.shape[1], FUSED_WIDTH, seed)
    for start_index in range(0, len(row_counts), LINES_PER_BLOCK):
        block = slice(start_index, start_index + LINES_PER_BLOCK)
        subshots = _replace_zero_rows(_average_rows(features, start_rows[block], row_counts[block]))
        pooled = cbp(normalize(subshots), normalize(_replace_zero_rows(sentences[block])))
        signed_roots = pooled.abs().sqrt_().copysign_(pooled)
        yield FusedBlock(normalize(signed_roots, out=pooled), subshots, row_counts[block] > 0)


def _locate_subshot_rows(text_shard: h5py.File, frames_shard: h5py.File, fps: float) -> tuple[Tensor, Tensor]:
    """Return for each line the first row of its subshot in `frames_shard`, and the number of rows."""
    samples = list_samples(frames_shard["coverage"][:], fps)
    story = Story([], text_shard["start"][:], text_shard["end"][:])
    start_indices, end_indices = find_subshots(story, samples, fps)
    start_samples = np.append(samples, 0)[start_indices]  # an empty subshot may start after the last sample
    start_rows = np.searchsorted(to_sample_index(frames_shard["time"][:], fps), start_samples)
    return torch.from_numpy(start_rows), torch.from_numpy(end_indices - start_indices)


def _average_rows(features: h5py.Dataset, start_rows: Tensor, row_counts: Tensor) -> Tensor:
    """Return the mean of each range of rows of `features`, or zeros for an empty range."""
    if not row_counts.any():
        return torch.zeros(len(row_counts), features.shape[1])
    # Copying the rows would cost three times as much as summing them. A new mapping for each block bounds the memory.
    mapped_features = np.memmap(features.file.filename, np.float32, "c", features.id.get_offset(), features.shape)
    offsets = row_counts.cumsum(0) - row_counts
    row_indices = torch.arange(int(row_counts.sum())) + (start_rows - offsets).repeat_interleave(row_counts)
    sums = embedding_bag(row_indices, torch.from_numpy(mapped_features), offsets, mode="sum")
    return sums.div_(row_counts.clamp(min=1)[:, None])


def _replace_zero_rows(rows: Tensor) -> Tensor:
    """Replace zero rows in place with a constant unit vector, as CBP with a zero vector would erase the other input."""
    rows[rows.abs().amax(1) == 0] = rows.shape[1] ** -0.5
    return rows
