"""Decoding with decord, through a pool of decord_server.py processes."""

import json
import logging
import math
import sys
from collections.abc import Generator
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from pipeline.errors import RwmnError
from pipeline.media.decoding.raw_frames import read_raw_frames
from pipeline.media.geometry import FrameGeometry
from pipeline.media.probe import Video
from pipeline.media.processes import ServerPool

log = logging.getLogger(__name__)

# decord starts and seeks faster than ffmpeg, but it scales every decoded frame, and ffmpeg only the sampled ones.
MAX_FRAME_PIXELS = 1280 * 720
MAX_RESPONSE_BYTES = 40e6  # 265 frames of 224×224


def create_decord_pool() -> ServerPool | None:
    """Return a pool that starts servers on demand, or None without decord, which has builds only for x86 Linux."""
    if not find_spec("decord"):
        return None
    script = Path(__file__).with_name("decord_server.py")
    return ServerPool("decord", [sys.executable, "-P", str(script)])


def try_decode_frames(
    video: Video, frame_indices: np.ndarray, geometry: FrameGeometry, pool: ServerPool | None
) -> Generator[np.ndarray, None, int]:
    """Yield the frames at the ascending `frame_indices`, and return how many were yielded.

    That is 0 if decord does not suit the request, and fewer than all if it fails.
    """
    unique_indices = np.unique(frame_indices)
    if pool is None or not _is_suitable(video, len(unique_indices), geometry):
        return 0
    request = {
        "path": str(video.path),
        "frame_count": len(video.times),
        "frame_indices": unique_indices.tolist(),
        "size": geometry.size,
        "box": geometry.box,
    }
    decoded_count = 0
    try:
        with pool.send_request(json.dumps(request), video.path) as child:
            for frame in read_raw_frames(child, np.searchsorted(unique_indices, frame_indices), geometry.shape):
                yield frame
                decoded_count += 1
    except RwmnError as error:
        log.warning("%s. Trying ffmpeg.", error)
    return decoded_count


def _is_suitable(video: Video, frame_count: int, geometry: FrameGeometry) -> bool:
    """Return True if decord decodes `frame_count` frames of `video` correctly, and faster than ffmpeg."""
    return (
        video.is_decord_safe
        and geometry.interpolation == "bilinear"
        and math.prod(video.size) <= MAX_FRAME_PIXELS
        and 0 < frame_count * math.prod(geometry.shape) <= MAX_RESPONSE_BYTES
    )
