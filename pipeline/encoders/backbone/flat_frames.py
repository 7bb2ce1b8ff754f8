"""Detection of frames with a uniform background. The stages import this file, so it must not import torch."""

import numpy as np

MIN_BACKGROUND_FRACTION = 0.5
MAX_BACKGROUND_DEVIATION = 3  # from the median colour in each channel, out of 255
PIXEL_STRIDE = 4


def is_flat(frame: np.ndarray) -> bool:
    """Return True if one colour fills half of the RGB `frame`, as in a title card, credits or a fade to black."""
    pixels = frame[::PIXEL_STRIDE, ::PIXEL_STRIDE].reshape(-1, 3)
    deviations = np.abs(pixels - np.median(pixels, axis=0)).max(1)
    return bool((deviations <= MAX_BACKGROUND_DEVIATION).mean() >= MIN_BACKGROUND_FRACTION)
