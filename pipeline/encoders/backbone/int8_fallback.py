"""The frames on which int8 is unreliable, computed in fp32 instead."""

import torch
from torch import Tensor

from pipeline.encoders.backbone.base import Forward
from pipeline.encoders.backbone.flat_frames import is_flat


def add_fp32_fallback(int8_forward: Forward, fp32_forward: Forward) -> Forward:
    """Return a `Forward` that uses `fp32_forward` for flat frames, and for those that `int8_forward` marks with NaN.

    int8 returns NaN for a frame that it clipped. A flat frame has the same rounding error at every position and is
    usually shown unchanged for seconds, so the error cancels neither in its pooled feature nor in a line's mean.
    Both conditions depend on the frame alone, and fp32 takes one frame at a time, so the batch has no effect.
    """

    def forward(pixels: Tensor) -> Tensor:
        # A GPU's rounding depends on the batch size, so it keeps the flat frames in the batch.
        is_textured = [not is_flat(frame) for frame in pixels.cpu().numpy()]
        int8_indices = [index for index in range(len(pixels)) if is_textured[index] or not pixels.is_cpu]
        int8_maps = dict(zip(int8_indices, int8_forward(pixels[int8_indices]), strict=True)) if int8_indices else {}
        maps = []
        for index, frame in enumerate(pixels):
            is_reliable = is_textured[index] and not int8_maps[index].isnan().any()
            feature_map = int8_maps[index] if is_reliable else fp32_forward(frame[None])[0]
            maps.append(feature_map.permute(1, 2, 0))
        # One memory layout for any mixture of precisions: the order of the sum in pooling depends on it.
        return torch.stack(maps).contiguous().permute(0, 3, 1, 2)

    return forward
