"""The base class of the image backbones."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import safetensors.torch
import torch
from torch import Tensor

from pipeline.errors import RwmnError
from pipeline.media.geometry import Preprocessing

type Forward = Callable[[Tensor], Tensor]  # uint8 (b, size, size, 3) to the last feature map, (b, width, h, w)
type TensorShapes = dict[str, tuple[int, ...]]  # by key of the state dict


class Backbone(ABC):
    """An image network without its classifier. A subclass loads and validates its weights in `__init__`."""

    width: int  # the number of output channels
    preprocessing = Preprocessing()
    supports_int8 = False  # whether `build` accepts INT8 as `late_dtype`
    pixel_mean = (0.485, 0.456, 0.406)
    pixel_std = (0.229, 0.224, 0.225)

    def __init__(self, name: str, weights_path: Path) -> None:
        self.name = name
        self.weights_path = weights_path

    @abstractmethod
    def build(
        self,
        device: torch.device,
        early_dtype: torch.dtype,
        late_dtype: torch.dtype,
        batch_size: int | None,
        image_size: int,
    ) -> Forward:
        """Return the forward pass for square images of `image_size` pixels.

        The first layers run in `early_dtype`, and the others in `late_dtype`. If `batch_size` is given, the weights
        may be packed for it. In int8, the output is NaN for each frame whose activations were clipped.
        """

    def load_state_dict(self, expected_shapes: TensorShapes, ignored_prefixes: tuple[str, ...]) -> dict[str, Tensor]:
        """Return the tensors of the weights file, which must have `expected_shapes`.

        The file may have additional keys that start with one of `ignored_prefixes`.
        """
        state_dict = _read_weights_file(self.weights_path)
        actual_shapes = {key: tuple(getattr(value, "shape", ())) for key, value in state_dict.items()}
        mismatched_keys = [
            key
            for key, _ in actual_shapes.items() ^ expected_shapes.items()
            if (key in expected_shapes or not key.startswith(ignored_prefixes))
            and not key.endswith("num_batches_tracked")
        ]
        if mismatched_keys:
            raise RwmnError(
                f"{self.weights_path}: not {self.name} weights ({min(mismatched_keys)} is missing, unexpected or of "
                "the wrong shape). Name their network with --backbone."
            )
        return state_dict

    def create_normalizer(self, device: torch.device, dtype: torch.dtype) -> Forward:
        """Return a function from uint8 pixels to the network's input, in the channels-last memory format."""
        mean = 255 * torch.tensor(self.pixel_mean, device=device)
        std = 255 * torch.tensor(self.pixel_std, device=device)

        def normalize_pixels(pixels: Tensor) -> Tensor:
            # Whole rows are normalized at once, because three channels would not fill a vector register.
            column_count = pixels.shape[2]
            rows = pixels.flatten(2).float()  # (b, h, w * 3)
            rows.sub_(mean.repeat(column_count)).div_(std.repeat(column_count))
            return rows.view(pixels.shape).to(dtype).permute(0, 3, 1, 2)  # (b, 3, h, w)

        return normalize_pixels


def _read_weights_file(path: Path) -> dict[str, Any]:
    """Return the state dict in a safetensors or PyTorch file, without executing any pickled code."""
    try:
        if path.suffix == ".safetensors":
            content: Any = safetensors.torch.load_file(path)
        else:
            content = torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))
        return {key.removeprefix("module."): value for key, value in content.get("state_dict", content).items()}
    except Exception as error:  # the loaders' exceptions share no base class
        raise RwmnError(f"{path}: not a weights file: expected .safetensors, or a state dict") from error
