"""The public function for reading the frames of a video."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pipeline.errors import RwmnError
from pipeline.media.decoding import decode_samples
from pipeline.media.geometry import FrameGeometry
from pipeline.media.probe import probe_video
from pipeline.media.timeline import list_samples


def read_frames(path: str | Path, fps: float = 6.0) -> Iterator[tuple[float, np.ndarray]]:
    """Yield (seconds, RGB array of height × width × 3) at `fps`, upright and uncropped."""
    if not fps > 0:
        raise RwmnError(f"fps must be above 0, not {fps}")
    video = probe_video(Path(path))
    samples = list_samples([(0, video.duration)], fps)
    uncropped = FrameGeometry(video.size, (0, 0, *video.size))
    # The decoder yields the same array for a repeated frame, and the caller may modify it.
    frames = (frame.copy() for frame in decode_samples(video, samples, fps, uncropped))
    return zip((samples / fps).tolist(), frames, strict=True)
