"""The convolutions of the read and write networks.

The paper's kernel is as wide as its input, so it is applied in the Fourier domain. Memories are (d, channels, rows,
questions): with d first, each transform is one matrix product, and each frequency's channel mixing is a small one, with
no transposition between them. At d = 300, a DFT matrix is faster than an FFT.

Shapes: d memory width, f frequencies, b questions. An axis of size 2 after f has the real and imaginary parts.
"""

import math
from collections.abc import Sequence
from functools import cache, reduce

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from model.networks.ops.long_stories import distribute_window_weights
from model.networks.ops.operations import matmul, multiply_batches
from pipeline.encoders.cbp import CBP


def apply_narrow_convolution(inputs: Tensor, kernel: Tensor, stride: int) -> Tensor:
    """Return conv1d of `inputs` (..., rows, in) with `kernel` (height, out, in), centred on every `stride`th row.

    With few channels, one matrix product and a sum of its shifted slices is several times faster than conv1d.
    """
    height = len(kernel)
    row_count = inputs.shape[-2]
    products = kernel.flatten(0, 1) @ inputs.flatten(0, -2).T
    products = products.view(*kernel.shape[:2], *inputs.shape[:-1])  # (height, out, ..., rows)
    products = pad(products, ((height - 1) // 2, height // 2))
    shifted = (product[..., tap : tap + row_count : stride] for tap, product in enumerate(products.unbind()))
    return reduce(torch.add, shifted).movedim(0, -1)


class WideConv(nn.Module):
    """ReLU of conv2d with a (height, d) kernel, strides (stride, 1) and TensorFlow's SAME padding.

    `layer` is (height, stride, output channels). With `takes_spectrum`, the module must be called through
    `convolve_bilinear_pooling`, which passes it the memory in the Fourier domain.
    """

    pooling_dft: Tensor
    input_dft: Tensor
    kernel_dft: Tensor
    inverse_dft: Tensor

    def __init__(self, input_channels: int, layer: Sequence[int], width: int, takes_spectrum: bool = False) -> None:
        super().__init__()
        self.height, self.stride, output_channels = layer
        weight = torch.empty(output_channels, input_channels, self.height, width)
        self.weight = nn.Parameter(nn.init.xavier_uniform_(weight))
        self.bias = nn.Parameter(torch.zeros(output_channels))
        self.tap_count = math.ceil(self.height / self.stride)  # the kernel's height after `_fold_stride`

        left_padding = _compute_same_padding(width, width, 1)
        dft_length = 2 * width - 1 - left_padding  # only the central d outputs are used, so the others may alias
        input_dft, inverse_dft = _build_dft_matrices(width, dft_length)
        pooling_dft, inverse_pooling_dft = _build_dft_matrices(width, width)
        if takes_spectrum:
            input_dft = input_dft @ inverse_pooling_dft
        kernel_dft, _ = _build_dft_matrices(width, dft_length, left_padding + 1 - width)
        self.register_buffer("pooling_dft", pooling_dft, persistent=False)
        self.register_buffer("input_dft", input_dft, persistent=False)
        self.register_buffer("kernel_dft", kernel_dft.flip(1), persistent=False)  # conv2d is a cross-correlation
        self.register_buffer("inverse_dft", inverse_dft, persistent=False)

    def forward(self, memory: Tensor) -> Tensor:
        """Return the output memory, (d, output channels, ceil(rows / stride), b)."""
        return self._convolve(self._fold_stride(memory))

    def convolve_bilinear_pooling(self, cbp: CBP, memory: Tensor, query: Tensor) -> Tensor:
        """Convolve the compact bilinear pooling of each cell of `memory` (d, channels, rows, 1) with `query` (b, d)."""
        memory = self._fold_stride(memory)
        cell_spectrum = _apply_dft(self.pooling_dft, cbp.left(memory.flatten(1).T).T).unflatten(0, (-1, 2))
        query_spectrum = _apply_dft(self.pooling_dft, cbp.right(query).T).unflatten(0, (-1, 2))  # (f, 2, b)
        cell_matrices = _to_real_matrices(cell_spectrum, 3).flatten(1, 2)  # (f, 2·cells, 2)
        spectrum = multiply_batches(cell_matrices, query_spectrum)  # (f, 2·cells, b)
        return self._convolve(spectrum.view(-1, *memory.shape[1:3], len(query)))

    def map_weights_to_input_rows(self, output_weights: Tensor, row_count: int) -> Tensor:
        """Map `output_weights` (b, output rows) to the input rows (b, `row_count`) with a triangular kernel."""
        top_padding = _compute_same_padding(row_count, self.height, self.stride)
        window_starts = torch.arange(output_weights.shape[1]) * self.stride - top_padding
        ramp = torch.arange(1.0, self.height + 1)
        return distribute_window_weights(output_weights, window_starts, torch.minimum(ramp, ramp.flip(0)), row_count)

    def _fold_stride(self, memory: Tensor) -> Tensor:
        """Pad the rows and move each block of `stride` rows into the channels, which makes the stride 1."""
        row_count = memory.shape[2]
        block_count = math.ceil(row_count / self.stride) + self.tap_count - 1
        top_padding = _compute_same_padding(row_count, self.height, self.stride)
        bottom_padding = block_count * self.stride - top_padding - row_count
        memory = pad(memory, (0, 0, top_padding, bottom_padding))
        return memory.unflatten(2, (block_count, self.stride)).transpose(2, 3).flatten(1, 2)

    def _transform_kernel(self) -> Tensor:
        """Return the kernel's channel mixing at each tap and frequency, (taps, f, 2·out, 2·in·stride)."""
        kernel = pad(self.weight, (0, 0, 0, self.tap_count * self.stride - self.height))
        kernel = kernel.unflatten(2, (self.tap_count, self.stride)).permute(4, 2, 0, 1, 3)  # (d, taps, out, in, stride)
        spectrum = _apply_dft(self.kernel_dft, kernel).unflatten(0, (-1, 2))
        matrices = _to_real_matrices(spectrum, 4).movedim(2, 0)  # (taps, f, 2, out, 2, in, stride)
        return matrices.flatten(4).flatten(2, 3).contiguous()

    def _convolve(self, folded: Tensor) -> Tensor:
        _, channel_count, block_count, question_count = folded.shape
        kernel = self._transform_kernel()
        spectrum = _apply_dft(self.input_dft, folded).view(kernel.shape[1], 2 * channel_count, -1)
        # The last axis is (blocks, b) flattened, so a shift by one row is a shift by b columns.
        column_count = (block_count - self.tap_count + 1) * question_count
        output_spectrum = multiply_batches(kernel[0], spectrum[..., :column_count])  # (f, 2·out, columns)
        for tap in range(1, self.tap_count):
            output_spectrum += multiply_batches(kernel[tap], spectrum.narrow(2, tap * question_count, column_count))
        output = matmul(self.inverse_dft, output_spectrum.view(len(self.input_dft), -1))  # (d, out·columns)
        output = output.add_(self.bias.repeat_interleave(column_count)).relu_()
        return output.view(len(output), len(self.bias), -1, question_count)


def _compute_same_padding(size: int, kernel_size: int, stride: int) -> int:
    """Return the leading padding of TensorFlow's SAME mode, which gives ceil(size / stride) outputs."""
    output_size = math.ceil(size / stride)
    return max(0, (output_size - 1) * stride + kernel_size - size) // 2


@cache
def _build_dft_matrices(width: int, length: int, start: int = 0) -> tuple[Tensor, Tensor]:
    """Return the rfft (2f, width) and irfft (width, 2f) of size `length`, for `width` positions from `start`."""
    frequencies = torch.arange(length // 2 + 1, dtype=torch.float64)[:, None]
    angles = 2 * math.pi / length * frequencies * torch.arange(start, start + width)
    forward = torch.stack([angles.cos(), -angles.sin()], 1)  # (f, 2, width)
    # Each frequency except zero and Nyquist also stands for its complex conjugate.
    multiplicity = torch.where(2 * frequencies % length == 0, 1.0, 2.0)[..., None]
    inverse = forward * multiplicity / length
    return forward.flatten(0, 1).float(), inverse.flatten(0, 1).T.contiguous().float()


def _apply_dft(matrix: Tensor, values: Tensor) -> Tensor:
    """Multiply by `matrix` along the first axis of `values`."""
    return matmul(matrix, values.reshape(len(values), -1)).view(-1, *values.shape[1:])


def _to_real_matrices(spectrum: Tensor, column_axis: int) -> Tensor:
    """Represent each complex number of `spectrum` (f, 2, ...) as a real 2×2 matrix, with columns on `column_axis`."""
    real, imaginary = spectrum.unbind(1)
    return torch.stack([spectrum, torch.stack([-imaginary, real], 1)], column_axis)
