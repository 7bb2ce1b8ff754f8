"""The ResNet backbone. Batch norm is folded into the convolutions, which are fused with the ReLUs and shortcuts."""

from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.encoders.backbone.base import Backbone, Forward, TensorShapes
from pipeline.encoders.backbone.ops.convolution import Conv, apply_layers, create_conv
from pipeline.encoders.backbone.ops.int8 import INT8, Int8Conv, Scale
from pipeline.encoders.backbone.resnet.calibration import ActivationStatistics, load_calibration_images
from pipeline.encoders.backbone.resnet.layers import (
    ARCHITECTURES,
    STEM,
    BlockSpec,
    LayerSpec,
    ResidualBlock,
    iter_block_specs,
)
from pipeline.encoders.backbone.resnet.quantization import Int8ResNet, quantize_blocks
from pipeline.runtime.devices import CPU

BATCH_NORM_KEYS = ("weight", "bias", "running_mean", "running_var")
BATCH_NORM_EPSILON = 1e-5
LAST_EARLY_STAGE = 1  # the last that runs in `early_dtype`
# A CPU computes larger feature maps one image at a time, so that they stay in its cache. Smaller ones are batched,
# to amortize the loading of their weights.
MAX_BATCHED_FLOAT_MAP_SIZE = 14
MAX_BATCHED_INT8_MAP_SIZE = 28

type ConvFactory = Callable[[LayerSpec, bool], Conv]  # takes the layer and `allow_winograd`


class ResNet(Backbone):
    supports_int8 = True

    def __init__(self, name: str, weights_path: Path) -> None:
        super().__init__(name, weights_path)
        self._blocks = list(iter_block_specs(ARCHITECTURES[name]))
        self.width = self._blocks[-1].output_layer.weight_shape[0]
        shapes: TensorShapes = {}
        for layer in (STEM, *(layer for block in self._blocks for layer in block.list_layers())):
            shapes[f"{layer.conv_name}.weight"] = layer.weight_shape
            shapes |= {f"{layer.norm_name}.{key}": layer.weight_shape[:1] for key in BATCH_NORM_KEYS}
        self._state_dict = self.load_state_dict(shapes, ignored_prefixes=("fc.",))

    def build(
        self,
        device: torch.device,
        early_dtype: torch.dtype,
        late_dtype: torch.dtype,
        batch_size: int | None,
        image_size: int,
    ) -> Forward:
        max_batched_size = MAX_BATCHED_INT8_MAP_SIZE if late_dtype == INT8 else MAX_BATCHED_FLOAT_MAP_SIZE

        def has_large_input(layer: LayerSpec) -> bool:
            return image_size // layer.downsampling > max_batched_size

        def get_batch_size(layer: LayerSpec) -> int | None:
            return 1 if batch_size and has_large_input(layer) else batch_size

        def create_float_conv(layer: LayerSpec, allow_winograd: bool) -> Conv:
            return create_conv(
                *self._fold_batch_norm(layer),
                stride=layer.stride,
                input_size=image_size // layer.downsampling,
                device=device,
                dtype=early_dtype if layer.stage <= LAST_EARLY_STAGE else late_dtype,
                batch_size=get_batch_size(layer),
                allow_winograd=allow_winograd,
            )

        def create_int8_conv(
            layer: LayerSpec, input_scale: Scale, output_scale: Scale, shortcut_scale: Scale | None
        ) -> Int8Conv:
            input_size = image_size // layer.downsampling
            return Int8Conv(
                *self._fold_batch_norm(layer),
                stride=layer.stride,
                input_mean=self._statistics[layer].input_mean,
                input_scale=input_scale,
                output_scale=output_scale,
                shortcut_scale=shortcut_scale,
                device=device,
                input_shape=[get_batch_size(layer) or 1, layer.weight_shape[1], input_size, input_size],
            )

        early_blocks = [block for block in self._blocks if block.output_layer.stage <= LAST_EARLY_STAGE]
        late_blocks = self._blocks[len(early_blocks) :]
        large_block_count = sum(has_large_input(block.hidden_layers[0]) for block in late_blocks)
        early_layers = [
            self.create_normalizer(device, early_dtype),
            *_build_stem(create_float_conv),
            *_build_blocks(early_blocks, create_float_conv),
        ]
        if late_dtype == INT8:
            stages = quantize_blocks(late_blocks, early_blocks[-1].output_layer, self._statistics, create_int8_conv)
            return Int8ResNet(early_layers, stages, large_block_count)

        late_layers = _build_blocks(late_blocks, create_float_conv)
        large_layers = [*early_layers, lambda x: x.to(late_dtype), *late_layers[:large_block_count]]
        return partial(_run_float_layers, large_layers, late_layers[large_block_count:])

    def _fold_batch_norm(self, layer: LayerSpec) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of the convolution that equals `layer` with its batch norm."""
        gain, bias, mean, variance = (self._state_dict[f"{layer.norm_name}.{key}"].float() for key in BATCH_NORM_KEYS)
        scale = gain * (variance + BATCH_NORM_EPSILON).rsqrt()
        weight = self._state_dict[f"{layer.conv_name}.weight"].float()
        return weight * scale[:, None, None, None], bias - mean * scale

    @cached_property
    def _statistics(self) -> dict[LayerSpec, ActivationStatistics]:
        """The statistics of each layer on the calibration images, in fp32."""
        statistics = {}

        def create_recording_conv(layer: LayerSpec, allow_winograd: bool) -> Conv:
            def run_and_record(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
                conv = create_conv(
                    *self._fold_batch_norm(layer),
                    stride=layer.stride,
                    input_size=x.shape[2],
                    device=CPU,
                    dtype=x.dtype,
                    batch_size=len(x),
                    allow_winograd=allow_winograd,
                )
                output = conv(x, *args, **kwargs)
                statistics[layer] = ActivationStatistics.from_activations(x, output)
                return output

            return run_and_record

        layers = [
            self.create_normalizer(CPU, torch.float32),
            *_build_stem(create_recording_conv),
            *_build_blocks(self._blocks, create_recording_conv),
        ]
        apply_layers(layers, load_calibration_images())
        return statistics


def _build_stem(conv_factory: ConvFactory) -> list[Forward]:
    return [conv_factory(STEM, False), _apply_max_pool]


def _build_blocks(blocks: list[BlockSpec], conv_factory: ConvFactory) -> list[Forward]:
    """Only the hidden layers may use Winograd's convolution, which takes no shortcut and always applies a ReLU."""
    return [
        ResidualBlock(
            hidden_convs=[conv_factory(layer, True) for layer in block.hidden_layers],
            output_conv=conv_factory(block.output_layer, False),
            shortcut_conv=conv_factory(block.shortcut_layer, False) if block.shortcut_layer else None,
        )
        for block in blocks
    ]


def _run_float_layers(large_layers: list[Forward], small_layers: list[Forward], pixels: Tensor) -> Tensor:
    """Apply `large_layers`, on a CPU to one image at a time, and then `small_layers` to the whole batch."""
    chunks = pixels.split(1 if pixels.is_cpu else len(pixels))
    return apply_layers(small_layers, torch.cat([apply_layers(large_layers, chunk) for chunk in chunks]))


def _apply_max_pool(x: Tensor) -> Tensor:
    """3×3 max pooling with stride 2. On a CPU, `max_pool2d` also computes indices, and takes ten times as long."""
    if not x.is_cpu:
        return functional.max_pool2d(x, kernel_size=3, stride=2, padding=1)
    x = x.permute(0, 2, 3, 1)  # (b, h, w, c)
    for _ in range(2):  # rows, then columns
        pooled = torch.maximum(x[:, 0::2], x[:, 1::2])
        pooled[:, 1:].clamp_min_(x[:, 1:-1:2])
        x = pooled.transpose(1, 2)
    return x.permute(0, 3, 1, 2)
