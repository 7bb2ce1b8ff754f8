"""Reads the raw RGB frames that a decoder process writes to its standard output."""

import math
from collections.abc import Generator

import numpy as np

from pipeline.errors import RwmnError
from pipeline.media.processes import ChildProcess

type Frames = Generator[np.ndarray]  # each is (height, width, 3)


def read_raw_frames(
    child: ChildProcess, indices: np.ndarray, shape: tuple[int, int, int], dtype: str = "u1", max_repeats: int = 0
) -> Frames:
    """Yield the frames at the ascending `indices` of the output of `child`.

    The last frame of the output is repeated for up to `max_repeats` indices past it.
    """
    frame_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    read_count = 0
    for index in indices:
        while read_count <= index:
            data = child.read(frame_bytes)
            if len(data) < frame_bytes:
                break
            frame = np.frombuffer(data, dtype).reshape(shape)
            read_count += 1
        if read_count == 0 or index >= read_count + max_repeats:
            raise RwmnError(f"{child.path}: damaged: {child.name} decoded {read_count} of {indices[-1] + 1} frames")
        yield frame
