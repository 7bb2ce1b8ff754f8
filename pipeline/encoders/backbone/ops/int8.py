"""8-bit convolution, with unsigned activations and signed weights. Both have a scale for each channel."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pipeline.encoders.backbone.ops.convolution import DILATION, GROUP_COUNT
from pipeline.runtime import torch_private

INT8 = torch.uint8  # the dtype of the activations
MAX_ACTIVATION_CODE = 255
MAX_WEIGHT_CODE = 127


@dataclass(frozen=True)
class Scale:
    """The affine quantization of a feature map: value = `step` × (code − `zero_point`)."""

    step: Tensor  # (c,)
    zero_point: int = 0

    @classmethod
    def from_range(cls, minimum: Tensor, maximum: Tensor, relative_steps: Tensor) -> Scale:
        """Return the smallest multiple of `relative_steps` that covers 0 and each channel's `minimum` to `maximum`."""
        negative_extent = max(0.0, -float((minimum / relative_steps).min()))
        positive_extent = float((maximum / relative_steps).max().clamp_min(0))
        extent = max(positive_extent + negative_extent, 1e-20)
        zero_point = int(np.nan_to_num(MAX_ACTIVATION_CODE * negative_extent / extent).round())
        return cls(relative_steps * extent / MAX_ACTIVATION_CODE, zero_point)

    def quantize(self, x: Tensor) -> Tensor:
        """Return the codes of `x`. `zero_point` must be 0."""
        return (x / self.step.to(x.device)[:, None, None]).round_().clamp_(0, MAX_ACTIVATION_CODE).to(INT8)

    def dequantize(self, codes: Tensor) -> Tensor:
        """Return the values of `codes`. `zero_point` must be 0."""
        return codes * self.step.to(codes.device)[:, None, None]


class Int8Conv:
    """conv(x) + shortcut on quantized feature maps. It may overwrite `shortcut`.

    The output codes are clamped at 0, which is a ReLU if and only if the output's zero point is 0.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor,
        *,
        stride: int,
        input_mean: Tensor,
        input_scale: Scale,
        output_scale: Scale,
        shortcut_scale: Scale | None,
        device: torch.device,
        input_shape: list[int],
    ) -> None:
        """The steps of `shortcut_scale` must be one multiple of those of `output_scale`.

        `input_mean` has each input channel's mean, for bias correction. The weights are packed for `input_shape`.
        """
        weight = weight * input_scale.step[:, None, None]  # (c_out, c_in, k, k)
        weight_codes, weight_steps = _quantize_weight(weight)
        rounding_errors = (weight - weight_codes * weight_steps).sum((2, 3))  # (c_out, c_in)
        bias_correction = (rounding_errors * (input_mean / input_scale.step)).sum(1)  # (c_out,)

        padding = weight.shape[2] // 2
        self._conv_arguments = ([stride, stride], [padding, padding], DILATION, GROUP_COUNT)
        self._bias = ((bias + bias_correction) / output_scale.step).to(device)
        self._multipliers = (weight_steps.flatten() / output_scale.step).to(device)
        self._weight_zero_points = torch.zeros(len(bias), dtype=torch.long)
        self._output_zero_point = output_scale.zero_point
        self._shortcut_multiplier = float(shortcut_scale.step[0] / output_scale.step[0]) if shortcut_scale else 0.0
        self._shortcut_zero_point = shortcut_scale.zero_point if shortcut_scale else 0
        self._uses_onednn = device.type == "cpu" and torch_private.ON_X86
        if self._uses_onednn:
            self._weight = torch_private.pack_int8_convolution(
                weight_codes.to(torch.int8), self._multipliers, 1.0, 0, *self._conv_arguments, input_shape
            )
        else:
            self._weight = weight_codes.to(device)

    def __call__(self, x: Tensor, shortcut: Tensor | None = None, relu: bool = True) -> Tensor:
        """`relu` is accepted as in the other convolutions, but only the output's zero point has an effect."""
        if not self._uses_onednn:
            return self._emulate_in_fp32(x, shortcut)
        # The multipliers include the input and output steps, so oneDNN's scales for both are 1.0.
        operands = (x, 1.0, 0, self._weight, self._multipliers, self._weight_zero_points)
        arguments = (self._bias, *self._conv_arguments, 1.0, self._output_zero_point, None)
        no_activation: tuple[object, ...] = ("none", [], "")
        if shortcut is None:
            return torch_private.int8_convolution(*operands, *arguments, *no_activation)
        addition = (self._shortcut_multiplier, self._shortcut_zero_point, "sum", None)
        return torch_private.int8_convolution_added_(*operands, shortcut, *arguments, *addition, *no_activation)

    def _emulate_in_fp32(self, x: Tensor, shortcut: Tensor | None) -> Tensor:
        """Return the same codes without oneDNN, so that any device can finish a shard that was started in int8."""
        output = functional.conv2d(x.float(), self._weight, None, *self._conv_arguments)
        output *= self._multipliers[:, None, None]
        output += self._bias[:, None, None] + self._output_zero_point
        if shortcut is not None:
            output += self._shortcut_multiplier * (shortcut.float() - self._shortcut_zero_point)
        return output.round_().clamp_(0, MAX_ACTIVATION_CODE).to(INT8)


def _quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the codes of `weight`, and the step of each output channel, of shape (c_out, 1, 1, 1).

    Without VNNI, x86 adds the products of two adjacent input channels in 16 bits, with saturation. Limiting each
    such pair's sum to 128 prevents that, and gives almost one more bit than the usual limit of 64 on each weight.
    """
    pair_sums = weight[:, 0::2] + weight[:, 1::2]
    peaks = torch.maximum(pair_sums.abs_().amax((1, 2, 3)), weight.abs().amax((1, 2, 3)))
    steps = (peaks / MAX_WEIGHT_CODE).clamp_min(1e-30)[:, None, None, None]
    return (weight / steps).round_(), steps
