"""The VGG-19 of torchvision, up to its last pooling layer."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch.nn.functional import max_pool2d

from pipeline.encoders.backbone.base import Backbone, Forward, TensorShapes
from pipeline.encoders.backbone.ops.convolution import apply_layers, create_conv

STAGES = ((64, 2), (128, 2), (256, 4), (512, 4), (512, 4))  # the output channels and the number of convolutions


class VGG19(Backbone):
    width = 512

    def __init__(self, name: str, weights_path: Path) -> None:
        super().__init__(name, weights_path)
        shapes: TensorShapes = {}
        input_channels = 3
        for output_channels, conv_names in _iter_stages():
            for conv_name in conv_names:
                shapes[f"{conv_name}.weight"] = (output_channels, input_channels, 3, 3)
                shapes[f"{conv_name}.bias"] = (output_channels,)
                input_channels = output_channels
        state_dict = self.load_state_dict(shapes, ignored_prefixes=("classifier.", "pre_logits.", "head."))
        self._state_dict = {key: state_dict[key].float() for key in shapes}

    def build(
        self,
        device: torch.device,
        early_dtype: torch.dtype,
        late_dtype: torch.dtype,
        batch_size: int | None,
        image_size: int,
    ) -> Forward:
        layers = [self.create_normalizer(device, early_dtype)]
        for stage_index, (_, conv_names) in enumerate(_iter_stages()):
            dtype = early_dtype if stage_index == 0 else late_dtype
            layers.append(partial(torch.Tensor.to, dtype=dtype))
            for conv_name in conv_names:
                conv = create_conv(
                    self._state_dict[f"{conv_name}.weight"],
                    self._state_dict[f"{conv_name}.bias"],
                    stride=1,
                    input_size=image_size // 2**stage_index,
                    device=device,
                    dtype=dtype,
                    batch_size=batch_size,
                    allow_winograd=True,
                )
                layers.append(conv)
            layers.append(partial(max_pool2d, kernel_size=2))
        return partial(apply_layers, layers)


def _iter_stages() -> Iterator[tuple[int, list[str]]]:
    """Yield each stage's output channels, and the names of its convolutions in the state dict."""
    module_index = 0
    for output_channels, conv_count in STAGES:
        # `features` has a ReLU module after each convolution, and a pooling module after each stage.
        yield output_channels, [f"features.{module_index + 2 * index}" for index in range(conv_count)]
        module_index += 2 * conv_count + 1
