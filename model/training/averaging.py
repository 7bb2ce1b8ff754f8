"""An exponential moving average of a model's weights."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from pipeline.runtime import torch_private


class MovingAverage[ModelType: nn.Module]:
    """Maintains `model`, a copy of `source` with averaged parameters and with the current buffers.

    torch's `AveragedModel` copies its step count to the device at each update, which synchronizes a GPU. Here the
    count is a Python int.
    """

    def __init__(self, source: ModelType, decay: float) -> None:
        self.source = source
        self.model = deepcopy(source)
        self.decay = decay

    @torch.no_grad()
    def update(self, step_index: int) -> None:
        """Add the current weights of `source`. Over the first 1 / (1 - decay) steps, the average is a plain mean."""
        averages: list[Tensor] = []
        parameters: list[Tensor] = []
        for average, parameter in zip(self.model.parameters(), self.source.parameters(), strict=True):
            if parameter.requires_grad:  # the others are constant, and may be integers
                averages.append(average)
                parameters.append(parameter)
        if step_index == 0:
            torch_private.foreach_copy_(averages, parameters)
        else:
            decay = min(self.decay, 1 - 1 / (step_index + 1))
            torch_private.foreach_lerp_(averages, parameters, 1 - decay)
        for destination, buffer in zip(self.model.buffers(), self.source.buffers(), strict=True):
            destination.copy_(buffer)
