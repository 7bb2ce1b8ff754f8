"""Read MovieQA's matidx files, which map a movie's frame numbers to timestamps."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np

from pipeline.errors import RwmnError
from pipeline.media.timeline import MAX_HOURS
from pipeline.records import MediaFile
from pipeline.text.files import MAX_STORY_MB, read_text

MAX_EXTRAPOLATION_SECONDS = 1.0  # MovieQA's clips can extend slightly beyond the indexed frames
MAX_FRAME_COUNT = 10**8


def read_clip_timestamps(clip: MediaFile) -> np.ndarray:
    """Return the movie time, in seconds, at which each frame of `clip` starts, followed by the end of the last."""
    assert clip.frames is not None
    assert clip.matidx is not None
    status = clip.matidx.stat()
    frames, timestamps = _read_matidx(clip.matidx, (status.st_size, status.st_ctime_ns))
    first_frame, last_frame = clip.frames
    frame_duration = (timestamps[-1] - timestamps[0]) / (frames[-1] - frames[0])
    margin_frames = MAX_EXTRAPOLATION_SECONDS / frame_duration
    if first_frame < frames[0] - margin_frames or last_frame > frames[-1] + margin_frames:
        raise RwmnError(
            f"{clip.matidx}: covers frames {frames[0]:.0f} to {frames[-1]:.0f}, "
            f"so it has no timestamps for {clip.path.name}"
        )
    clip_frames = np.arange(first_frame, last_frame + 2)
    extrapolated_frames = clip_frames - clip_frames.clip(frames[0], frames[-1])
    return np.interp(clip_frames, frames, timestamps) + extrapolated_frames * frame_duration


def find_movie_end(clips: list[MediaFile]) -> float:
    """Return the end time, in seconds, of the last clip that the matidx file covers."""
    clips_by_end = sorted(clips, key=lambda clip: clip.frames[::-1] if clip.frames else ())
    for clip in reversed(clips_by_end[1:]):
        with suppress(RwmnError):
            return float(read_clip_timestamps(clip)[-1])
    return float(read_clip_timestamps(clips[0])[-1])  # raises if this clip is not covered either


@lru_cache(maxsize=8)
def _read_matidx(path: Path, _file_version: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the frame numbers and their timestamps. `_file_version` invalidates the cached result."""
    lines = [line for line in read_text(path, MAX_STORY_MB).splitlines() if line.strip()]
    message = f"{path}: needs two or more lines of FRAME SECONDS, both increasing, within {MAX_HOURS} hours"
    if len(lines) < 2:
        raise RwmnError(message)
    try:
        frames, timestamps = np.loadtxt(lines, ndmin=2).T
    except ValueError as error:
        raise RwmnError(f"{message} ({error})") from error
    is_increasing = (np.diff(frames) > 0).all() and (np.diff(timestamps) >= 0).all()
    is_in_range = -1 <= timestamps[0] < timestamps[-1] <= MAX_HOURS * 3600 and frames[-1] - frames[0] < MAX_FRAME_COUNT
    if not is_increasing or not is_in_range:
        raise RwmnError(message)
    return frames, timestamps
