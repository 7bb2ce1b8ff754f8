"""Floating-point convolution, fused with its ReLU and shortcut where the device has a kernel for that."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.encoders.backbone.ops.winograd import WinogradConv
from pipeline.runtime import torch_private

# Winograd's transforms cancel its gain on larger feature maps, and its four times larger weights on smaller ones.
WINOGRAD_MAP_SIZES = {torch.bfloat16: (28, 14), torch.float32: (56, 28, 14, 7)}
DILATION = [1, 1]
GROUP_COUNT = 1

type Conv = Callable[..., Tensor]  # conv(x, shortcut=None, relu=True). It may overwrite `shortcut`.


def apply_layers(layers: Iterable[Callable[[Tensor], Tensor]], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


def has_onednn_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Return True if oneDNN has fast convolutions for `device` and `dtype`."""
    is_native = dtype == torch.float32 or (dtype == torch.bfloat16 and torch_private.has_native_bf16())
    return device.type == "cpu" and torch_private.ON_X86 and is_native


def create_conv(
    weight: Tensor,
    bias: Tensor,
    *,
    stride: int,
    input_size: int,
    device: torch.device,
    dtype: torch.dtype,
    batch_size: int | None,
    allow_winograd: bool,
) -> Conv:
    """Return the fastest convolution with "same" padding for square feature maps of `input_size`.

    Without a `batch_size`, the weights are not packed. With `allow_winograd`, the result accepts only `x`.
    """
    if not batch_size or not has_onednn_kernels(device, dtype):
        return TorchConv(weight.to(device, dtype), bias.to(device, dtype), stride)
    if allow_winograd and weight.shape[2] == 3 and stride == 1 and input_size in WINOGRAD_MAP_SIZES[dtype]:
        return WinogradConv(weight, bias, dtype, batch_size, input_size)
    input_shape = [batch_size, weight.shape[1], input_size, input_size]
    return OneDnnConv(weight.to(dtype), bias.to(dtype), stride, input_shape)


class TorchConv:
    """relu(conv(x) + shortcut) on any device. cuDNN computes it in one kernel."""

    def __init__(self, weight: Tensor, bias: Tensor, stride: int) -> None:
        memory_format = torch.contiguous_format if weight.is_cpu else torch.channels_last
        padding = weight.shape[2] // 2
        self._weight = weight.contiguous(memory_format=memory_format)
        self._bias = bias
        self._conv_arguments = ([stride, stride], [padding, padding], DILATION, GROUP_COUNT)
        self._uses_cudnn = bool(torch.version.cuda) and weight.is_cuda and torch.backends.cudnn.is_acceptable(weight)

    def __call__(self, x: Tensor, shortcut: Tensor | None = None, relu: bool = True) -> Tensor:
        arguments = (self._bias, *self._conv_arguments)
        if self._uses_cudnn and relu:
            if shortcut is None:
                return torch_private.cudnn_convolution(x, self._weight, *arguments)
            return torch_private.cudnn_convolution_added(x, self._weight, shortcut, 1.0, *arguments)
        output = functional.conv2d(x, self._weight, *arguments)
        if shortcut is not None:
            output.add_(shortcut)
        return output.relu_() if relu else output


class OneDnnConv:
    """relu(conv(x) + shortcut) in one oneDNN kernel, with weights packed for `input_shape`."""

    def __init__(self, weight: Tensor, bias: Tensor, stride: int, input_shape: list[int]) -> None:
        padding = weight.shape[2] // 2
        self._conv_arguments = ([padding, padding], [stride, stride], DILATION, GROUP_COUNT)
        self._weight = torch_private.pack_convolution(weight, *self._conv_arguments, input_shape)
        self._bias = bias

    def __call__(self, x: Tensor, shortcut: Tensor | None = None, relu: bool = True) -> Tensor:
        operands = (x, self._weight, self._bias, *self._conv_arguments)
        if shortcut is None:
            return torch_private.convolution(*operands, "relu" if relu else "none", [], "")
        return torch_private.convolution_added_(shortcut, *operands, "add", 1.0, "relu", [], "")
