"""The architecture of torchvision's ResNets, and a residual block for convolutions of any precision."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from pipeline.encoders.backbone.ops.convolution import Conv, apply_layers

STEM_CHANNELS = 64
STEM_STRIDE = 4  # of its convolution and its max pool together
BOTTLENECK_EXPANSION = 4
LAST_STAGE = 4


class Architecture(NamedTuple):
    block_counts: tuple[int, ...]  # for each stage
    has_bottlenecks: bool


ARCHITECTURES = {
    "resnet152": Architecture((3, 8, 36, 3), has_bottlenecks=True),
    "resnet101": Architecture((3, 4, 23, 3), has_bottlenecks=True),
    "resnet50": Architecture((3, 4, 6, 3), has_bottlenecks=True),
    "resnet34": Architecture((3, 4, 6, 3), has_bottlenecks=False),
    "resnet18": Architecture((2, 2, 2, 2), has_bottlenecks=False),
}


@dataclass(frozen=True)
class LayerSpec:
    """A convolution and its batch norm. The names are prefixes in the state dict."""

    conv_name: str
    norm_name: str
    weight_shape: tuple[int, int, int, int]  # (c_out, c_in, k, k)
    stride: int
    downsampling: int  # the size of the image divided by that of the layer's input
    stage: int  # 1 to LAST_STAGE, or 0 for the stem


STEM = LayerSpec("conv1", "bn1", (STEM_CHANNELS, 3, 7, 7), stride=2, downsampling=1, stage=0)


@dataclass(frozen=True)
class BlockSpec:
    hidden_layers: list[LayerSpec]
    output_layer: LayerSpec
    shortcut_layer: LayerSpec | None  # None for an identity shortcut

    def list_layers(self) -> list[LayerSpec]:
        layers = [*self.hidden_layers, self.output_layer]
        return [*layers, self.shortcut_layer] if self.shortcut_layer else layers


@dataclass(frozen=True)
class ResidualBlock:
    """relu(output_conv(hidden_convs(x)) + shortcut_conv(x))"""

    hidden_convs: Sequence[Conv]
    output_conv: Conv
    shortcut_conv: Conv | None

    def __call__(self, x: Tensor) -> Tensor:
        hidden = apply_layers(self.hidden_convs, x)
        shortcut = self.shortcut_conv(x, relu=False) if self.shortcut_conv else x
        return self.output_conv(hidden, shortcut)


def iter_block_specs(architecture: Architecture) -> Iterator[BlockSpec]:
    """Yield the residual blocks of `architecture` in order."""
    channels = STEM_CHANNELS
    downsampling = STEM_STRIDE
    for stage, block_count in enumerate(architecture.block_counts, 1):
        for block_index in range(block_count):
            stride = 2 if stage > 1 and block_index == 0 else 1
            block = _create_block_spec(stage, block_index, channels, stride, downsampling, architecture.has_bottlenecks)
            yield block
            channels = block.output_layer.weight_shape[0]
            downsampling *= stride


def _create_block_spec(
    stage: int, block_index: int, input_channels: int, block_stride: int, input_downsampling: int, is_bottleneck: bool
) -> BlockSpec:
    prefix = f"layer{stage}.{block_index}"
    hidden_channels = STEM_CHANNELS * 2 ** (stage - 1)
    # The output channels, kernel size and stride of each convolution.
    if is_bottleneck:
        expanded_channels = BOTTLENECK_EXPANSION * hidden_channels
        conv_configs = [(hidden_channels, 1, 1), (hidden_channels, 3, block_stride), (expanded_channels, 1, 1)]
    else:
        conv_configs = [(hidden_channels, 3, block_stride), (hidden_channels, 3, 1)]

    layers = []
    channels = input_channels
    downsampling = input_downsampling
    for number, (output_channels, kernel_size, stride) in enumerate(conv_configs, 1):
        shape = (output_channels, channels, kernel_size, kernel_size)
        layers.append(LayerSpec(f"{prefix}.conv{number}", f"{prefix}.bn{number}", shape, stride, downsampling, stage))
        channels = output_channels
        downsampling *= stride

    shortcut_layer = None
    if channels != input_channels:
        shape = (channels, input_channels, 1, 1)
        shortcut_layer = LayerSpec(
            f"{prefix}.downsample.0", f"{prefix}.downsample.1", shape, block_stride, input_downsampling, stage
        )
    return BlockSpec(layers[:-1], layers[-1], shortcut_layer)
