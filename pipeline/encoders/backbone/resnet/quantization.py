"""A ResNet whose later stages run in int8: the scale of each feature map, and the detection of clipping."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from pipeline.encoders.backbone.base import Forward
from pipeline.encoders.backbone.ops.convolution import apply_layers
from pipeline.encoders.backbone.ops.int8 import MAX_ACTIVATION_CODE, Int8Conv, Scale
from pipeline.encoders.backbone.resnet.calibration import ActivationStatistics
from pipeline.encoders.backbone.resnet.layers import LAST_STAGE, BlockSpec, LayerSpec, ResidualBlock

# Of one layer, for a frame of 224×224 pixels. Natural frames rarely reach 16; saturated colours give thousands.
MAX_CLIPPED_ACTIVATIONS = 32
MIN_RELATIVE_PEAK = 0.1  # the floor on a channel's maximum, relative to that of its layer

# Takes the layer, and the scales of its input, its output and its shortcut.
type Int8ConvFactory = Callable[[LayerSpec, Scale, Scale, Scale | None], Int8Conv]


@dataclass(frozen=True)
class Int8Stages:
    input_scale: Scale
    blocks: list[ResidualBlock]
    output_scale: Scale


def quantize_blocks(
    blocks: list[BlockSpec],
    input_layer: LayerSpec,
    statistics: dict[LayerSpec, ActivationStatistics],
    create_conv: Int8ConvFactory,
) -> Int8Stages:
    """Build `blocks` in int8. They take the output of `input_layer`."""

    def compute_shared_steps(layers: list[LayerSpec]) -> Tensor:
        steps = torch.stack([_compute_relative_steps(statistics[layer].output_max) for layer in layers]).amax(0)
        # The last stage's channels respond to object classes, most of which the calibration images do not show.
        return torch.ones_like(steps) if layers[0].stage == LAST_STAGE else steps

    def compute_output_scale(layer: LayerSpec, relative_steps: Tensor) -> Scale:
        return Scale.from_range(statistics[layer].output_min, statistics[layer].output_max, relative_steps)

    def quantize_block(block: BlockSpec, input_scale: Scale, residual_steps: Tensor) -> tuple[ResidualBlock, Scale]:
        hidden_convs = []
        hidden_scale = input_scale
        for layer in block.hidden_layers:
            layer_scale = compute_output_scale(layer, compute_shared_steps([layer]))
            hidden_convs.append(create_conv(layer, hidden_scale, layer_scale, None))
            hidden_scale = layer_scale
        shortcut_conv = None
        shortcut_scale = input_scale
        if block.shortcut_layer:
            shortcut_scale = compute_output_scale(block.shortcut_layer, residual_steps)
            shortcut_conv = create_conv(block.shortcut_layer, input_scale, shortcut_scale, None)
        output_scale = compute_output_scale(block.output_layer, residual_steps)
        output_conv = create_conv(block.output_layer, hidden_scale, output_scale, shortcut_scale)
        return ResidualBlock(hidden_convs, output_conv, shortcut_conv), output_scale

    first_scale = compute_output_scale(input_layer, compute_shared_steps([input_layer]))
    scale = first_scale
    int8_blocks = []
    for _, group in groupby(blocks, lambda block: block.output_layer.stage):
        stage_blocks = list(group)
        # oneDNN adds a shortcut with one multiplier for all channels, so a stage's outputs share their relative steps.
        residual_steps = compute_shared_steps([block.output_layer for block in stage_blocks])
        for block in stage_blocks:
            int8_block, scale = quantize_block(block, scale, residual_steps)
            int8_blocks.append(int8_block)
    return Int8Stages(first_scale, int8_blocks, scale)


def _compute_relative_steps(channel_maxima: Tensor) -> Tensor:
    """Return each channel's quantization step relative to the largest.

    The square root and the floor leave headroom in channels with a small maximum: other images may exceed the
    calibrated range, and clipping causes a much larger error than rounding.
    """
    return (channel_maxima / channel_maxima.max().clamp_min(1e-20)).clamp_min(MIN_RELATIVE_PEAK).sqrt()


@dataclass(frozen=True)
class Int8ResNet:
    """A `Forward` that returns NaN for a frame whose activations exceed the calibrated ranges."""

    float_layers: Sequence[Forward]
    stages: Int8Stages
    large_block_count: int  # of the int8 blocks whose maps are so large that a CPU takes one frame at a time

    def __call__(self, pixels: Tensor) -> Tensor:
        large_blocks = self.stages.blocks[: self.large_block_count]
        small_blocks = self.stages.blocks[self.large_block_count :]
        clipped_counts = np.zeros(len(pixels), np.int64)
        chunk_size = 1 if pixels.is_cpu else len(pixels)
        chunks = []
        for start_index in range(0, len(pixels), chunk_size):
            rows = slice(start_index, start_index + chunk_size)
            codes = self.stages.input_scale.quantize(apply_layers(self.float_layers, pixels[rows]))
            _count_clipping(codes, clipped_counts[rows])
            chunks.append(_run_blocks(large_blocks, codes, clipped_counts[rows]))
        maps = self.stages.output_scale.dequantize(_run_blocks(small_blocks, torch.cat(chunks), clipped_counts))
        is_clipped = clipped_counts > MAX_CLIPPED_ACTIVATIONS * (pixels.shape[1] / 224) ** 2
        maps[torch.from_numpy(is_clipped)] = torch.nan
        return maps


def _run_blocks(blocks: Sequence[ResidualBlock], codes: Tensor, clipped_counts: np.ndarray) -> Tensor:
    """Return the output of `blocks`, and update `clipped_counts` after each convolution."""
    for block in blocks:
        hidden = codes
        for conv in block.hidden_convs:
            hidden = _count_clipping(conv(hidden), clipped_counts)
        shortcut = codes
        if block.shortcut_conv:
            shortcut = _count_clipping(block.shortcut_conv(codes, relu=False), clipped_counts)
        codes = _count_clipping(block.output_conv(hidden, shortcut), clipped_counts)
    return codes


def _count_clipping(codes: Tensor, clipped_counts: np.ndarray) -> Tensor:
    """Raise each frame's entry of `clipped_counts` to its number of saturated `codes`. Return `codes`."""
    frames = codes.cpu().numpy()
    if frames.max() == MAX_ACTIVATION_CODE:  # cheaper than counting, and false for most layers
        counts = [np.count_nonzero(frame == MAX_ACTIVATION_CODE) for frame in frames]
        np.maximum(clipped_counts, counts, out=clipped_counts)
    return codes
