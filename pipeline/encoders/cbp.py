"""Compact bilinear pooling (Gao et al. 2016): the count sketch of an outer product, computed by FFT."""

import numpy as np
import torch
from torch import Tensor, nn


class CountSketch(nn.Module):
    """Adds each input, with a random sign, to one random output."""

    bucket: Tensor  # (input_width,) the output index of each input
    sign: Tensor  # (input_width,) of ±1

    def __init__(self, input_width: int, output_width: int, rng: np.random.RandomState) -> None:
        super().__init__()
        self.output_width = output_width
        buckets = rng.randint(output_width, size=input_width, dtype=np.int64)
        signs = 2 * rng.randint(2, size=input_width, dtype=np.int64) - 1
        self.register_buffer("bucket", torch.from_numpy(buckets))
        self.register_buffer("sign", torch.from_numpy(signs).float())

    def forward(self, x: Tensor) -> Tensor:
        sketch = x.new_zeros(*x.shape[:-1], self.output_width)
        return sketch.scatter_add_(-1, self.bucket.expand(x.shape), x * self.sign)


class CBP(nn.Module):
    """Pools two vectors into one of `output_width`. The same `seed` gives the same sketches on every machine."""

    def __init__(self, left_width: int, right_width: int, output_width: int, seed: int) -> None:
        super().__init__()
        rng = np.random.RandomState(seed)
        self.left = CountSketch(left_width, output_width, rng)
        self.right = CountSketch(right_width, output_width, rng)

    def forward(self, left: Tensor, right: Tensor) -> Tensor:
        spectrum = torch.fft.rfft(self.left(left)) * torch.fft.rfft(self.right(right))
        return torch.fft.irfft(spectrum, self.left.output_width)  # (..., output_width)
