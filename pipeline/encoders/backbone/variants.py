"""A backbone's forward pass in each precision, and the fastest precisions that are accurate for its weights.

A precision names the dtype of all layers, or is EARLY+LATE, because the first layers are the most sensitive to
rounding: in bf16, they cause nearly all of a loss of up to 0.02 in cosine similarity for timm's ResNet-50.
"""

import math
from collections import defaultdict
from threading import Lock

import numpy as np
import torch
from torch import Tensor

from pipeline.encoders.backbone.base import Backbone, Forward
from pipeline.encoders.backbone.int8_fallback import add_fp32_fallback
from pipeline.encoders.backbone.ops.int8 import INT8
from pipeline.runtime import torch_private

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": INT8}
MIN_SYNTHETIC_COSINE = 0.9997  # with fp32, on the synthetic images. Real frames then stay above 0.999.
BLOCKS_PER_SIDE = 7  # in the bright synthetic image


class BackboneVariants:
    """A thread-safe cache of a backbone's forward passes, by precision and device."""

    def __init__(self, backbone: Backbone, batch_size: int, image_size: int) -> None:
        self._backbone = backbone
        self._batch_size = batch_size
        self._image_size = image_size
        self._forwards: dict[tuple[str, torch.device], Forward] = {}
        self._build_locks = defaultdict[tuple[str, torch.device], Lock](Lock)
        self._float_precision: str | None = None
        self._float_precision_lock = Lock()

    def get_forward(self, precision: str, device: torch.device) -> Forward:
        """Return the forward pass in `precision` on `device`, building it on first use."""
        key = (precision, device)
        with self._build_locks[key]:
            if key not in self._forwards:
                forward = self._build_forward(precision, device, self._batch_size)
                if precision.endswith("int8"):
                    forward = add_fp32_fallback(forward, lambda pixels: self.get_forward("fp32", device)(pixels))
                self._forwards[key] = forward
            return self._forwards[key]

    def has_fast_int8(self, device: torch.device) -> bool:
        return self._backbone.supports_int8 and device.type == "cpu" and torch_private.ON_X86

    def select_float_precision(self, device: torch.device) -> str:
        """Return the fastest floating-point precision that matches fp32 on the synthetic images."""
        with self._float_precision_lock:
            if not self._float_precision:
                self._float_precision = self._find_float_precision(device)
            return self._float_precision

    def select_int8_precision(self, device: torch.device) -> str:
        """Return the fastest int8 precision whose early layers match fp32 on the synthetic images."""
        if not torch_private.has_native_bf16():
            return "int8"
        actual = self.embed_synthetic_images("bf16+fp32", device)
        expected = self.embed_synthetic_images("fp32", device)
        return "bf16+int8" if are_features_close(actual, expected) else "int8"

    def embed_synthetic_images(self, precision: str, device: torch.device) -> Tensor:
        """Return the pooled features of the synthetic images. The weights are not packed, which saves time."""
        return self._run_on_synthetic_images(self._build_forward(precision, device, batch_size=None), device)

    def _find_float_precision(self, device: torch.device) -> str:
        if device.type == "cpu" and not torch_private.has_native_bf16():
            return "fp32"
        half_precision = "bf16" if device.type == "cpu" else "fp16"
        expected = self.embed_synthetic_images("fp32", device)
        for precision in (half_precision, f"fp32+{half_precision}"):
            actual = self._run_on_synthetic_images(self.get_forward(precision, device), device)
            if are_features_close(actual, expected):
                return precision
            del self._forwards[precision, device]
        return "fp32"

    @torch.no_grad()
    def _run_on_synthetic_images(self, forward: Forward, device: torch.device) -> Tensor:
        pixels = generate_synthetic_images(self._backbone.preprocessing.crop).to(device)
        return forward(pixels).float().mean((2, 3)).cpu().double()  # (2, width)

    @torch.no_grad()
    def _build_forward(self, precision: str, device: torch.device, batch_size: int | None) -> Forward:
        early_dtype, late_dtype = _parse_precision(precision)
        forward = self._backbone.build(device, early_dtype, late_dtype, batch_size, self._image_size)
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # other streams will read the weights
        return forward


def generate_synthetic_images(size: int) -> Tensor:
    """Return a dark, smooth image, which maximizes the rounding error, and a bright one with edges."""
    y, x = np.mgrid[0 : 1 : size * 1j, 0 : 1 : size * 1j][..., None]  # (size, size, 1) each, from 0 to 1
    waves = np.sin(9 * x + 5 * y * y + np.array([0, 0.6, 1.2])) * np.cos(7 * y - 3 * x)
    block_size = math.ceil(size / BLOCKS_PER_SIDE)
    block_colours = np.random.RandomState(0).rand(BLOCKS_PER_SIDE, BLOCKS_PER_SIDE, 3)
    blocks = block_colours.repeat(block_size, 0).repeat(block_size, 1)[:size, :size]
    dark_image = 18 + 14 * waves
    bright_image = 60 + 50 * waves + 140 * blocks
    return torch.from_numpy(np.stack([dark_image, bright_image]).astype(np.uint8))  # (2, size, size, 3)


def are_features_close(actual: Tensor, expected: Tensor) -> bool:
    """Return True if each pair of rows has a cosine similarity of at least MIN_SYNTHETIC_COSINE."""
    return bool((torch.cosine_similarity(actual, expected) >= MIN_SYNTHETIC_COSINE).all())


def _parse_precision(precision: str) -> tuple[torch.dtype, torch.dtype]:
    """Return the dtypes of the early and the late layers. `int8` is short for `fp32+int8`."""
    early_name, _, late_name = precision.rpartition("+")
    if not early_name:
        early_name = "fp32" if late_name == "int8" else late_name
    return DTYPES[early_name], DTYPES[late_name]
