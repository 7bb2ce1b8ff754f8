"""Decoding with ffmpeg. A `stream` here is a node of an ffmpeg-python filter graph."""

from collections.abc import Iterator
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.media.colour import apply_tone_mapping
from pipeline.media.decoding.raw_frames import Frames, read_raw_frames
from pipeline.media.discontinuities import build_continuity_expression
from pipeline.media.geometry import FrameGeometry
from pipeline.media.probe import Video
from pipeline.media.processes import run_supervised
from pipeline.media.streams import open_input
from pipeline.media.timeline import TOLERANCE_SECONDS, find_displayed_frames

# Restarting ffmpeg takes about as long as decoding this much video.
MIN_SKIP_SECONDS = 5.0
# With B-frames, ffmpeg seeks to 0.13 s before its target, and so would start at the previous keyframe.
SEEK_MARGIN_SECONDS = 0.15


def decode_samples(video: Video, samples: np.ndarray, fps: float, geometry: FrameGeometry, thread_count: int) -> Frames:
    """Yield the frame that is displayed at `sample / fps` seconds, for each of the ascending `samples`."""
    # The fps filter may stop at the start of the last frame, which is displayed until the video ends.
    last_frame_seconds = video.duration - video.times[-1]
    max_repeats = int((last_frame_seconds + 2 / fps) * fps)
    for seek_seconds, segment in _split_at_seeks(video, samples, fps):
        stream = _open_stream(video, seek_seconds, thread_count)
        stream = _resample_stream(video, stream, segment[0] / fps, fps)
        yield from _run_ffmpeg(video, stream, segment - segment[0], geometry, max_repeats)


def decode_frames(video: Video, frame_indices: np.ndarray, geometry: FrameGeometry, thread_count: int) -> Frames:
    """Yield the frames at the ascending `frame_indices`, decoding from the start of `video`."""
    stream = _open_stream(video, 0, thread_count)
    yield from _run_ffmpeg(video, stream, frame_indices, geometry, max_repeats=0)


def _split_at_seeks(video: Video, samples: np.ndarray, fps: float) -> Iterator[tuple[float, np.ndarray]]:
    """Yield (seek position in seconds, segment), splitting `samples` wherever seeking is faster than decoding."""
    sample_times = samples / fps
    previous_times = np.r_[-np.inf, sample_times][:-1]
    seek_points = np.r_[0.0, video.seek_points]
    keyframe_times = seek_points[find_displayed_frames(seek_points, sample_times)]  # one for each sample
    start_indices = np.flatnonzero(keyframe_times - previous_times > MIN_SKIP_SECONDS)
    segments = np.split(samples, start_indices)[1:]
    for start_index, segment in zip(start_indices, segments, strict=True):
        keyframe_time = keyframe_times[start_index]
        seek_seconds = min(keyframe_time + SEEK_MARGIN_SECONDS, sample_times[start_index])
        yield (seek_seconds if keyframe_time > 0 else 0.0), segment


def _open_stream(video: Video, seek_seconds: float, thread_count: int) -> Any:
    """Return the video stream, from the last keyframe before `seek_seconds`."""
    # By default a change of frame size reinitializes the filters, which resets their timestamps.
    options: dict[str, Any] = {"reinit_filter": 0, "threads": thread_count}
    if seek_seconds:
        options["ss"] = f"{seek_seconds:.6f}"
        options["noaccurate_seek"] = None
    if video.mirror_filters:
        options["noautorotate"] = None
    return open_input(video.path, **options)[str(video.stream_index)]


def _resample_stream(video: Video, stream: Any, start_seconds: float, fps: float) -> Any:
    """Return a stream whose frame n is the one that `stream` displays at `start_seconds + n / fps`."""
    stream = stream.filter("settb", "AVTB")  # timestamps in microseconds
    if video.max_timestamp_step:
        median_step = float(np.median(np.diff(video.times)))
        stream = stream.filter("setpts", build_continuity_expression(video.max_timestamp_step, median_step))
    offset_microseconds = round((video.origin + start_seconds + TOLERANCE_SECONDS) * 1e6)
    stream = stream.filter("setpts", f"PTS-({offset_microseconds})")
    return stream.filter("fps", fps=str(Fraction(fps).limit_denominator(10**6)), start_time=0, round="up")


def _run_ffmpeg(video: Video, stream: Any, indices: np.ndarray, geometry: FrameGeometry, max_repeats: int) -> Frames:
    """Yield the frames at `indices` of `stream` in 8-bit RGB. `max_repeats` is that of `read_raw_frames`."""
    hdr_transfer = video.colour.hdr
    pixel_format, dtype = ("rgb48le", "<u2") if hdr_transfer else ("rgb24", "u1")
    height, width, _ = geometry.shape
    left, top, _, _ = geometry.box
    for mirror_filter in video.mirror_filters:
        stream = stream.filter(*mirror_filter)
    output = (
        stream.filter(
            "scale", *geometry.size, flags=geometry.interpolation, in_color_matrix=video.colour.matrix or "auto"
        )
        .filter("format", pixel_format)
        .filter("crop", width, height, left, top)
        .output("pipe:", format="rawvideo", **{_detect_fps_mode_option(): "passthrough", "frames:v": indices[-1] + 1})
        .global_args("-v", "error", "-nostdin", "-copyts")
    )
    # Broadcast recordings, which have no seek points, start with undecodable frames. Elsewhere those are errors.
    if len(video.seek_points):
        output = output.global_args("-xerror")
    with run_supervised("ffmpeg", output.compile(), video.path) as child:
        for frame in read_raw_frames(child, indices, geometry.shape, dtype, max_repeats):
            yield apply_tone_mapping(frame, hdr_transfer) if hdr_transfer else frame


@cache
def _detect_fps_mode_option() -> str:
    """Return the name of the option that controls the duplication and dropping of frames. ffmpeg 5.1 renamed it."""
    with run_supervised("ffmpeg", ["ffmpeg", "-hide_banner", "-h", "long"], Path(__file__)) as child:
        return "fps_mode" if b"-fps_mode" in child.read_all() else "vsync"
