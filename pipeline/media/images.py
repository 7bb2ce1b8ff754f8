"""Image files: still images, and image sequences (directories of numbered frames that are read as a video)."""

import os
import re
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pipeline.errors import RwmnError
from pipeline.media.geometry import FrameGeometry
from pipeline.media.streams import MAX_PIXELS
from pipeline.runtime.digests import hash_file

if TYPE_CHECKING:
    from PIL import Image

IMAGE_SIZE = 448  # the side, in pixels, to which a still image is resized for the backbone
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")  # in order of preference
NUMBERED_FRAME = re.compile(r"(?!\.)(?P<prefix>.*?)(?P<number>\d{1,15})\.(?:png|jpe?g|webp)", re.IGNORECASE)


def find_numbered_frames(file_names: Iterable[str]) -> list[tuple[int, str]]:
    """Return ascending (number, file name) pairs for the longest sequence with one prefix, such as f1.jpg, f2.jpg."""
    sequences: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for file_name in sorted(file_names):
        if match := NUMBERED_FRAME.fullmatch(file_name):
            sequences[match["prefix"]][int(match["number"])] = file_name
    longest_sequence = max(sequences.values(), key=len, default={})
    return sorted(longest_sequence.items())


def list_frame_files(directory: Path) -> tuple[list[Path], np.ndarray]:
    """Return the files of the image sequence in `directory`, and the frame index of each, starting at 0.

    If most file numbers are consecutive, a missing number leaves a gap in the indices.
    """
    frames = find_numbered_frames(os.listdir(directory))
    if not frames:
        raise RwmnError(f"{directory}: it contains no numbered images")
    paths = [directory / file_name for _, file_name in frames]
    numbers = np.array([number for number, _ in frames])
    is_consecutive = len(numbers) > 1 and np.median(np.diff(numbers)) == 1
    frame_indices = numbers - numbers[0] if is_consecutive else np.arange(len(numbers))
    return paths, frame_indices


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    """Open `path` with PIL. PIL decodes lazily, so its errors inside the block become RwmnError too."""
    from PIL import Image

    try:
        with Image.open(path, formats=["PNG", "JPEG", "WEBP"]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise RwmnError(f"{path}: past the limit of {MAX_PIXELS:,} pixels (8192×8192)")
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise RwmnError(f"{path}: not a valid PNG, JPEG or WebP image ({error})") from error


def read_upright_image(path: Path) -> Image.Image:
    """Return the image in RGB, with its EXIF orientation applied."""
    from PIL import ImageOps

    with _open_image(path) as image:
        return ImageOps.exif_transpose(image).convert("RGB")


def validate_image(path: Path) -> str:
    """Return the digest of the file. Raise if it cannot be decoded, before it fails a shard of many images."""
    with _open_image(path) as image:
        image.draft("RGB", (1, 1))  # decodes a JPEG at its smallest scale
        image.load()
    return hash_file(path)


def read_square_image(path: Path) -> Image.Image:
    """Return the upright image resized to IMAGE_SIZE × IMAGE_SIZE, ignoring its aspect ratio as the paper does."""
    from PIL import Image

    return read_upright_image(path).resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR)


def read_frame_files(paths: Sequence[Path], geometry: FrameGeometry) -> Generator[np.ndarray]:
    """Yield the scaled and cropped frame of each of `paths`. Consecutive repeats of a path are decoded once."""
    from PIL import Image

    resampling = Image.Resampling[geometry.interpolation.upper()]
    for path, repeats in groupby(paths):
        frame = np.asarray(read_upright_image(path).resize(geometry.size, resampling).crop(geometry.box))
        for _ in repeats:
            yield frame
