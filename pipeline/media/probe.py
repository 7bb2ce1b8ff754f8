"""Probes and validates a video: its frame size, the timestamp of every frame, and how it must be decoded."""

from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

import numpy as np

from pipeline.errors import RwmnError
from pipeline.media.colour import Colour
from pipeline.media.discontinuities import find_discontinuities
from pipeline.media.images import list_frame_files, read_upright_image
from pipeline.media.orientation import Filter, get_mirror_filters, get_rotation
from pipeline.media.streams import Fields, MediaInfo, check_frame_size, read_media_info
from pipeline.media.timeline import MAX_HOURS
from pipeline.records import MediaFile

MAX_ASPECT_RATIO = 32
DEFAULT_FRAME_SECONDS = 0.04  # for a video with a single frame of unknown duration
SEEKABLE_FORMATS = ("mov", "matroska")  # they have a keyframe index

# A file is damaged if it exceeds any of these.
MAX_MISSING_SECONDS = 1.0  # between its last frame and its declared duration
MAX_GAP_FRAMES = 3  # between consecutive frames, if the Matroska demuxer has reported an error
MAX_PTS_DECREASE_SECONDS = 60  # B-frames make the PTS decrease in a valid file too
MAX_DTS_DECREASE_SECONDS = 1

DECORD_CODECS = ("h264", "hevc", "vp8", "vp9")
DECORD_MAX_START_SECONDS = 0.05


@dataclass(frozen=True)
class Video:
    """A probed video. Times are seconds of playback, which starts at the container's timestamp `origin`."""

    path: Path
    size: tuple[int, int]  # displayed width and height: rotated, and in square pixels
    duration: float
    times: np.ndarray  # of each displayed frame, ascending
    seek_points: np.ndarray  # keyframe times; empty if the container cannot seek exactly
    stream_index: int = 0
    origin: float = 0.0
    max_timestamp_step: float | None = None  # set if there are discontinuities: any larger step is one
    colour: Colour = Colour()
    mirror_filters: tuple[Filter, ...] = ()  # they apply a display matrix that mirrors the frames
    is_decord_safe: bool = False
    frame_files: list[Path] = field(default_factory=list)  # of an image sequence: one for each of `times`

    @property
    def frame_rate(self) -> float:
        """The mean number of frames a second."""
        elapsed_seconds = self.times[-1] - self.times[0]
        return float((len(self.times) - 1) / elapsed_seconds) if elapsed_seconds else 1 / self.duration


def probe_media_file(media_file: MediaFile) -> Video:
    """Probe a video file or, if `media_file` has a frame rate, an image sequence."""
    path = media_file.path
    if not media_file.frame_rate:
        return probe_video(path)
    frame_files, frame_indices = list_frame_files(path)
    size = read_upright_image(frame_files[0]).size
    _check_aspect_ratio(path, size)
    times = frame_indices / media_file.frame_rate
    duration = float(times[-1] + 1 / media_file.frame_rate)
    _check_duration(path, duration)
    return Video(path, size, duration, times, seek_points=times, frame_files=frame_files)


def measure_duration(media_file: MediaFile) -> float:
    """Return the duration of a video, audio file or image sequence in seconds, from its timestamps."""
    path = media_file.path
    if media_file.frame_rate or not read_media_info(path).is_audio_only:
        return probe_media_file(media_file).duration
    info = read_media_info(path, with_packets=True)
    if not len(info.packets):
        raise RwmnError(f"{path}: it has no audio samples: the file is truncated or damaged")
    duration = _get_last_timestamp(info.packets) - info.origin
    _check_duration(path, duration)
    return duration


def probe_video(path: Path) -> Video:
    """Probe the video file `path`. Raise if it is truncated, damaged or past a limit."""
    info = read_media_info(path, with_packets=True)
    stream = select_video_stream(info)
    size = _get_display_size(info, stream)

    packets, timestamps, max_timestamp_step = _list_displayed_packets(info, stream["index"])
    times = np.sort(timestamps) - info.origin
    median_step = float(np.median(np.diff(times))) if len(times) > 1 else DEFAULT_FRAME_SECONDS
    last_frame_seconds = np.nan_to_num(packets["duration"][timestamps.argmax()]) or median_step
    duration = float(times[-1] + last_frame_seconds)
    _check_duration(info.path, duration)
    _check_truncation(info, stream, duration)
    _check_missing_frames(info, times, median_step)

    keyframe_times = np.sort(timestamps[packets["is_keyframe"]]) - info.origin
    return Video(
        path=info.path,
        size=size,
        duration=duration,
        times=times,
        seek_points=keyframe_times if info.format_name in SEEKABLE_FORMATS else np.empty(0),
        stream_index=stream["index"],
        origin=info.origin,
        max_timestamp_step=max_timestamp_step,
        colour=Colour.from_stream(stream),
        mirror_filters=get_mirror_filters(stream),
        is_decord_safe=_is_decord_safe(info, stream, packets, timestamps),
    )


def select_video_stream(info: MediaInfo) -> Fields:
    """Return the first video stream that is not a cover image."""
    streams = info.video_streams
    if not streams:
        raise RwmnError(f"{info.path}: it has no video stream")
    # A broadcast also lists the streams of channels that were not recorded. Those have no frame size.
    return next((stream for stream in streams if stream.get("width")), streams[0])


def _list_displayed_packets(info: MediaInfo, stream_index: int) -> tuple[np.ndarray, np.ndarray, float | None]:
    """Return the displayed packets in decoding order, their continuous timestamps, and `Video.max_timestamp_step`."""
    packets = info.get_stream_packets(stream_index)
    timestamps = np.where(np.isnan(packets["pts"]), packets["dts"], packets["pts"])
    is_displayed = ~np.isnan(timestamps) & ~packets["is_discarded"]
    if not is_displayed.any():
        raise RwmnError(f"{info.path}: it has no frames: the file is truncated or damaged")
    max_step = None
    if info.is_recording:
        offsets, max_step = find_discontinuities(info.packets, stream_index)
        timestamps -= offsets
    else:
        _check_timestamp_order(info.path, timestamps[is_displayed], packets["dts"])
    return packets[is_displayed], timestamps[is_displayed], max_step


def _is_decord_safe(info: MediaInfo, stream: Fields, displayed_packets: np.ndarray, timestamps: np.ndarray) -> bool:
    """Return True if decord decodes `stream` correctly. Otherwise it may return wrong frames without an error."""
    is_keyframe = displayed_packets["is_keyframe"]
    # In an open GOP, frames that are decoded after a keyframe are displayed before it.
    last_keyframe_timestamps = np.maximum.accumulate(np.where(is_keyframe, timestamps, -np.inf))
    has_open_gop = (timestamps < last_keyframe_timestamps).any()
    # decord makes its own choice among several video streams, including cover images.
    video_stream_count = sum(other.get("codec_type") == "video" for other in info.streams)
    return bool(
        info.format_name in SEEKABLE_FORMATS
        and video_stream_count == 1
        and stream.get("codec_name") in DECORD_CODECS
        and len(displayed_packets) == len(info.get_stream_packets(stream["index"]))
        and is_keyframe[0]
        and not has_open_gop
        and abs(timestamps.min()) <= DECORD_MAX_START_SECONDS
        and not get_rotation(stream)
        and not get_mirror_filters(stream)
        and Colour.from_stream(stream) == Colour()
    )


def _get_display_size(info: MediaInfo, stream: Fields) -> tuple[int, int]:
    """Return the width and height after the sample aspect ratio and the rotation are applied."""
    width = int(stream.get("width", 0))
    height = int(stream.get("height", 0))
    # For frames past its pixel limit, ffprobe reports no size and logs the reason.
    check_frame_size(info.path, "" if width else info.stderr, width * height)
    if not width or not height:
        raise RwmnError(f"{info.path}: damaged: its video stream has no frame size")
    sample_aspect_ratio = Fraction(stream.get("sample_aspect_ratio", "1:1").replace(":", "/")) or 1  # 0 is unknown
    width = max(1, round(width * sample_aspect_ratio))
    size = (height, width) if get_rotation(stream) % 180 == 90 else (width, height)
    _check_aspect_ratio(info.path, size)
    return size


def _get_last_timestamp(packets: np.ndarray) -> float:
    """Return the time at which the last of `packets` ends."""
    end_timestamps = np.fmax(packets["pts"], packets["dts"]) + np.nan_to_num(packets["duration"])
    return float(np.nanmax(end_timestamps, initial=0))


def _get_declared_stream_duration(format_name: str, stream: Fields) -> float | None:
    """Return the duration in seconds that the header gives for `stream` itself, if it gives one."""
    if format_name == "avi" and "nb_frames" in stream and stream["avg_frame_rate"] != "0/0":
        # ffprobe scales the duration of a truncated AVI to the file size, but not its frame count.
        return int(stream["nb_frames"]) / float(Fraction(stream["avg_frame_rate"]))
    if format_name == "mov" and "duration" in stream:
        return float(stream["duration"])
    return None


def _check_aspect_ratio(path: Path, size: tuple[int, int]) -> None:
    if max(size) > MAX_ASPECT_RATIO * min(size):
        raise RwmnError(f"{path}: the aspect ratio of {size[0]}×{size[1]} is past the limit of {MAX_ASPECT_RATIO} to 1")


def _check_duration(path: Path, seconds: float) -> None:
    hours = seconds / 3600
    if hours > MAX_HOURS:
        raise RwmnError(f"{path}: {hours:.0f} hours is past the limit of {MAX_HOURS}")


def _check_timestamp_order(path: Path, pts: np.ndarray, dts: np.ndarray) -> None:
    if (np.diff(pts) < -MAX_PTS_DECREASE_SECONDS).any() or (np.diff(dts) < -MAX_DTS_DECREASE_SECONDS).any():
        raise RwmnError(f"{path}: its timestamps jump backwards. Remux it with: ffmpeg -i FILE -c copy FILE.mkv")


def _check_truncation(info: MediaInfo, stream: Fields, duration: float) -> None:
    declared_end = _get_declared_stream_duration(info.format_name, stream)
    actual_end = duration + info.origin
    if declared_end is None:
        # The container's duration is that of its longest stream, which may be an audio track.
        declared_end = 0.0 if info.is_recording else info.declared_duration
        actual_end = _get_last_timestamp(info.packets)
    if actual_end < declared_end - MAX_MISSING_SECONDS or "ended prematurely" in info.stderr:
        raise RwmnError(
            f"{info.path}: truncated: it declares {declared_end:.1f} s, but its frames end at {duration:.1f} s"
        )


def _check_missing_frames(info: MediaInfo, times: np.ndarray, median_step: float) -> None:
    """Raise if the Matroska demuxer skipped damaged data that contained frames."""
    steps = np.diff(times)
    if "[matroska" in info.stderr and steps.max(initial=0) > MAX_GAP_FRAMES * median_step:
        raise RwmnError(f"{info.path}: damaged: frames are missing after {times[steps.argmax()]:.1f} s")
