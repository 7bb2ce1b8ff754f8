"""3×3 convolution by Winograd's F(4×4, 3×3) (Lavin and Gray 2016), which needs a quarter of the multiplications.

Each 6×6 input patch gives one 4×4 output tile. In the shapes below, `t` is the number of tiles in the batch.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.runtime import torch_private

KERNEL_SIZE = 3
TILE_SIZE = 4
PATCH_SIZE = TILE_SIZE + KERNEL_SIZE - 1
PATCH_AREA = PATCH_SIZE**2
# These have a much smaller rounding error than the usual 0, ±1, ±2.
INTERPOLATION_POINTS = (0, 0.625, -0.625, 1.5, -1.5)
# The padding, stride, dilation and group count of a 1×1 convolution with one group for each position in a patch.
GROUPED_CONV_ARGUMENTS = ([0, 0], [1, 1], [1, 1], PATCH_AREA)


class Transforms(NamedTuple):
    """The Kronecker squares of the paper's Bᵀ, G and Aᵀ, which apply to flattened patches, kernels and tiles."""

    input: Tensor  # (36, 36)
    kernel: Tensor  # (36, 9)
    output: Tensor  # (16, 36)


class Tiling(NamedTuple):
    """The gather indices and batched transforms for one input shape."""

    input_indices: Tensor  # (t * 36,) of the input pixels of each patch
    input_transforms: Tensor  # (t, 36, 36), with zero columns for the padding
    output_transforms: Tensor  # (t, 16, 36)
    output_indices: Tensor  # (b * size * size,) of each output pixel among the flattened tiles


class WinogradConv:
    """relu(conv(x)) with stride 1 and padding 1, for square channels-last feature maps. It needs oneDNN."""

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype, batch_size: int, input_size: int) -> None:
        input_channels = weight.shape[1]
        weight = _compute_transforms().kernel @ weight.view(-1, KERNEL_SIZE**2).T
        weight = weight.to(dtype).view(PATCH_AREA, -1, input_channels)  # (36, c_out, c_in)
        self._bias = bias.to(dtype)
        # With AVX-512, a grouped convolution is faster than `bmm`. With AVX2 it gains little, and for some batch
        # sizes oneDNN repacks its weights on every call, which takes 100 times as long.
        self._uses_grouped_conv = torch.backends.cpu.get_cpu_capability() == "AVX512"
        if self._uses_grouped_conv:
            tile_count = batch_size * math.ceil(input_size / TILE_SIZE) ** 2
            input_shape = [1, PATCH_AREA * input_channels, tile_count, 1]
            weight = weight.view(-1, input_channels, 1, 1)
            self._weight = torch_private.pack_convolution(weight, *GROUPED_CONV_ARGUMENTS, input_shape)
        else:
            self._weight = weight.mT.contiguous()

    def __call__(self, x: Tensor) -> Tensor:
        batch_size, input_channels, size, _ = x.shape
        tiling = _compute_tiling(batch_size, size, x.dtype)
        pixels = x.permute(0, 2, 3, 1).reshape(-1, input_channels)  # (b * size * size, c_in)
        patches = pixels.index_select(0, tiling.input_indices).view(-1, PATCH_AREA, input_channels)  # (t, 36, c_in)
        products = self._multiply_by_weight(torch.bmm(tiling.input_transforms, patches))  # (t, 36, c_out)
        tiles = torch.bmm(tiling.output_transforms, products)  # (t, 16, c_out)
        output = tiles.flatten(0, 1).index_select(0, tiling.output_indices).add_(self._bias).relu_()
        return output.view(batch_size, size, size, -1).permute(0, 3, 1, 2)

    def _multiply_by_weight(self, patches: Tensor) -> Tensor:
        """Multiply each of the 36 positions of the transformed `patches` by its weight matrix."""
        if not self._uses_grouped_conv:
            return torch.bmm(patches.transpose(0, 1), self._weight).transpose(0, 1)
        x = patches.view(1, len(patches), 1, -1).permute(0, 3, 1, 2)  # (1, 36 * c_in, t, 1)
        output = torch_private.convolution(x, self._weight, None, *GROUPED_CONV_ARGUMENTS, "none", [], "")
        return output.permute(0, 2, 3, 1).reshape(len(patches), PATCH_AREA, -1)


def _build_vandermonde(column_count: int) -> np.ndarray:
    """Return the Vandermonde matrix of INTERPOLATION_POINTS, with a last row for the point at infinity."""
    finite_rows = np.vander(INTERPOLATION_POINTS, column_count, increasing=True)
    return np.vstack([finite_rows, np.eye(column_count)[-1]])


@cache
def _compute_transforms() -> Transforms:
    input_matrix = np.linalg.inv(_build_vandermonde(PATCH_SIZE)).T
    row_scales = abs(input_matrix).max(1, keepdims=True)
    matrices = (
        input_matrix / row_scales,
        _build_vandermonde(KERNEL_SIZE) * row_scales,
        _build_vandermonde(TILE_SIZE).T,
    )
    return Transforms(*(torch.from_numpy(np.kron(matrix, matrix)).float() for matrix in matrices))


@cache
def _compute_tiling(batch_size: int, size: int, dtype: torch.dtype) -> Tiling:
    transforms = _compute_transforms()
    tiles_per_side = math.ceil(size / TILE_SIZE)

    coordinates = TILE_SIZE * torch.arange(tiles_per_side)[:, None] + torch.arange(PATCH_SIZE) - 1
    y = coordinates[:, None, :, None]
    x = coordinates[None, :, None, :]
    image_offsets = torch.arange(batch_size).view(-1, 1, 1, 1, 1) * size * size
    input_indices = image_offsets + y.clamp(0, size - 1) * size + x.clamp(0, size - 1)
    is_inside = ((y >= 0) & (y < size) & (x >= 0) & (x < size)).view(-1, 1, PATCH_AREA)
    input_transforms = (transforms.input * is_inside).repeat(batch_size, 1, 1)

    padded_size = TILE_SIZE * tiles_per_side
    output_indices = torch.arange(batch_size * padded_size**2)
    output_indices = output_indices.view(batch_size, tiles_per_side, tiles_per_side, TILE_SIZE, TILE_SIZE)
    output_indices = output_indices.transpose(2, 3).reshape(batch_size, padded_size, padded_size)[:, :size, :size]
    output_transforms = transforms.output.repeat(len(input_transforms), 1, 1)

    return Tiling(
        input_indices.flatten(), input_transforms.to(dtype), output_transforms.to(dtype), output_indices.flatten()
    )
