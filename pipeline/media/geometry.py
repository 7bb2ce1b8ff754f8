"""How a frame is scaled and cropped for a network."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Preprocessing:
    """How a backbone expects a frame to be scaled and cropped. Sizes are in pixels."""

    short_side: int = 256
    crop: int = 224
    interpolation: str = "bilinear"
    squash: bool = False  # scale the long side to `short_side` too, ignoring the aspect ratio


@dataclass(frozen=True)
class FrameGeometry:
    """Scale to `size` (width, height), then crop to `box` (left, top, right, bottom)."""

    size: tuple[int, int]
    box: tuple[int, int, int, int]
    interpolation: str = "bilinear"

    @classmethod
    def from_centre_crop(cls, frame_size: tuple[int, int], preprocessing: Preprocessing) -> FrameGeometry:
        """Return the geometry of torchvision's Resize and CenterCrop, including their rounding."""
        if preprocessing.squash:
            width = height = preprocessing.short_side
        else:
            width, height = (int(preprocessing.short_side * side / min(frame_size)) for side in frame_size)
        crop = preprocessing.crop
        left = round((width - crop) / 2)
        top = round((height - crop) / 2)
        return cls((width, height), (left, top, left + crop, top + crop), preprocessing.interpolation)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of the cropped RGB array: (height, width, 3)."""
        left, top, right, bottom = self.box
        return bottom - top, right - left, 3
