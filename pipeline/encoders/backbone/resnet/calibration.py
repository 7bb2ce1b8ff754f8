"""The images and activation statistics from which the int8 scales are derived."""

from dataclasses import dataclass
from importlib.resources import files

import numpy as np
import torch
from PIL import Image
from torch import Tensor

CALIBRATION_IMAGE_SIZE = 224


@dataclass(frozen=True)
class ActivationStatistics:
    """One convolution's statistics on the calibration images, for each channel."""

    input_mean: Tensor
    output_min: Tensor
    output_max: Tensor

    @classmethod
    def from_activations(cls, inputs: Tensor, outputs: Tensor) -> ActivationStatistics:
        inputs = inputs.permute(0, 2, 3, 1).flatten(0, 2)  # (b * h * w, c_in)
        outputs = outputs.permute(0, 2, 3, 1).flatten(0, 2)  # (b * h * w, c_out)
        return cls(inputs.mean(0), outputs.amin(0), outputs.amax(0))


def load_calibration_images() -> Tensor:
    """Return uint8 images of shape (8, 224, 224, 3). They are fixed, so that no movie's features depend on another."""
    with files(__package__).joinpath("calibration.jpg").open("rb") as file:
        pixels = torch.from_numpy(np.array(Image.open(file)))
    return pixels.view(-1, CALIBRATION_IMAGE_SIZE, CALIBRATION_IMAGE_SIZE, 3)
