"""The `pictures` stage: a keyframe of every shot, as a vector of an image–text model and as a thumbnail."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import h5py
import numpy as np
from PIL import Image

from pipeline.cache.format import MEDIA_SETTING, get_pictures_shard
from pipeline.cache.manifest import Settings
from pipeline.cache.migrations import describe_known_defect
from pipeline.cache.shards import ShardWriter
from pipeline.encoders.hub import fetch_verified_model
from pipeline.encoders.movie_frames import (
    decode_clip_samples,
    format_clip_error,
    get_clip_span,
    select_clips,
)
from pipeline.encoders.shots.detection import detect_shots
from pipeline.errors import RwmnError
from pipeline.media.probe import Video, probe_media_file
from pipeline.media.timeline import list_samples
from pipeline.records import MediaFile
from pipeline.runtime.digests import compute_digest
from pipeline.runtime.escaping import escape_control_characters
from pipeline.runtime.progress import report_progress
from pipeline.stages.base import Job, JobsByShard, NetworkFactory, NetworkGetter, Stage, TaskCall
from pipeline.stages.state import CacheState, Hardware

if TYPE_CHECKING:
    from pipeline.encoders.image_text import ImageTextEncoder

DETECTION_FPS = 6.0
MIN_MOTION_FPS = 1.0  # a video with fewer frames is a slide show
MAX_FRAME_INTERVAL_RATIO = 1.5  # of the longest to the shortest, at a constant frame rate
WINDOW_SECONDS = 60  # of video in memory, and in a checkpoint
THUMBNAIL_SIDE = 256  # the longer one, in pixels
COLUMNS = ("time", "start", "end", "vectors", "thumbnails")  # the HDF5 name of each field of Keyframe


class Keyframe(NamedTuple):
    timestamp: float
    shot_start: float
    shot_end: float
    vector: np.ndarray
    thumbnail: np.ndarray  # JPEG bytes


class PicturesStage(Stage):
    name = "pictures"
    directory = "pictures"
    model_option = "pictures"
    is_expensive = True

    def list_jobs(self, state: CacheState, upstream: JobsByShard) -> Iterator[Job]:
        if not state.settings.pictures:
            return
        for key, entry in state.entries.items():
            if entry["video_digests"] or "video_error" in entry:
                settings = {MEDIA_SETTING: entry["video_digests"], **self.get_protected_settings(state.settings)}
                is_deleted = key in state.movies and entry["video_digests"] and not state.get_movie(key).media_files
                if is_deleted and compute_digest(settings) not in state.shards_by_fingerprint:
                    continue  # only its `frames` shard is left
                size = 1 + entry["stories"].get("subtitles", {}).get("seconds", 0)
                yield Job(key, get_pictures_shard(key), settings, size=size, error=entry.get("video_error"))

    def get_protected_settings(self, settings: Settings) -> dict[str, Any]:
        return {"weights": settings.pictures_digest} if settings.pictures else {}

    def prepare_network(self, settings: Settings, hardware: Hardware) -> NetworkFactory:
        from pipeline.encoders.image_text import ImageTextEncoder, load_model

        directory = fetch_verified_model("--pictures", str(settings.pictures), settings.pictures_digest)
        return partial(ImageTextEncoder, directory, load_model(directory))

    def create_task(self, state: CacheState, job: Job, writer: ShardWriter, get_network: NetworkGetter) -> TaskCall:
        clips = select_clips(state.get_movie(job.key).media_files, job.settings[MEDIA_SETTING])
        return partial(extract_keyframes, writer, clips, get_network)


def extract_keyframes(
    writer: ShardWriter, clips: dict[str, MediaFile], get_model: Callable[[], ImageTextEncoder]
) -> None:
    """Write the keyframes of `clips`, the videos on disk by clip ID. Damaged ones are skipped, unless all are."""
    if clips.keys() != writer.settings[MEDIA_SETTING].keys():
        raise RwmnError(f"{writer.path} cannot be made, as its video has been deleted. Restore the video.")
    windows = _load_checkpoints(writer)
    notes = []
    for clip in clips.values():
        try:
            for window, keyframes, clip_fraction in _embed_windows(clip, set(windows), get_model()):
                windows[window] = keyframes
                report_progress(clip_fraction / len(clips))
                if clip_fraction < 1 or len(clips) > 1:
                    _write_keyframes(writer.create_checkpoint(), keyframes, window=window)
        except RwmnError as error:
            notes.append(format_clip_error(error))
            if len(notes) == len(clips):
                raise
    # Overlapping clips can give the same timestamp twice.
    by_timestamp = {keyframe.timestamp: keyframe for window in sorted(windows) for keyframe in windows[window]}
    keyframes = [by_timestamp[timestamp] for timestamp in sorted(by_timestamp)]
    _write_keyframes(writer, keyframes, note=escape_control_characters("\n".join(notes)))
    writer.delete_checkpoints()


def _load_checkpoints(writer: ShardWriter) -> dict[str, list[Keyframe]]:
    """Return the keyframes of each completed window, by its name."""
    windows = {}
    for _, settings, shard in writer.iter_existing_shards():
        is_outdated = describe_known_defect("pictures", shard.attrs["format"])
        if settings == writer.settings and "window" in shard.attrs and not is_outdated:
            rows = zip(*(shard[name][:] for name in COLUMNS), strict=True)
            windows[shard.attrs["window"]] = [Keyframe(*row) for row in rows]
    return windows


def _select_detection_fps(video: Video) -> float:
    """Return the sampling rate for shot detection.

    At a low constant frame rate each frame is sampled once, or every change of frame would look like a cut.
    At a variable frame rate, the mean rate does not bound the length of the shortest shot.
    """
    intervals = np.diff(video.times)
    is_constant = not len(intervals) or intervals.max() <= MAX_FRAME_INTERVAL_RATIO * intervals.min()
    has_low_rate = is_constant and MIN_MOTION_FPS <= round(video.frame_rate, 2) < DETECTION_FPS
    return video.frame_rate if has_low_rate else DETECTION_FPS


def _embed_windows(
    clip: MediaFile, completed_windows: set[str], model: ImageTextEncoder
) -> Iterator[tuple[str, list[Keyframe], float]]:
    """Yield the name, the keyframes and the fraction of `clip` of each window that is not in `completed_windows`."""
    video = probe_media_file(clip)
    fps = _select_detection_fps(video)
    span = get_clip_span(clip, video)

    def get_window_name(sample: int) -> str:
        return f"{clip.clip_id} {int(sample / fps // WINDOW_SECONDS):05}"

    all_samples = list_samples([span], fps)
    pending_samples = [sample for sample in all_samples if get_window_name(sample) not in completed_windows]
    with closing(
        decode_clip_samples(clip, video, np.array(pending_samples, np.int64), fps, model.preprocessing)
    ) as decoded:
        for window, numbered_frames in groupby(decoded, lambda pair: get_window_name(pair[0])):
            samples, frames = zip(*numbered_frames, strict=True)
            shots = detect_shots(frames, fps)
            vectors = model.embed_images([frames[shot.keyframe_index] for shot in shots])
            keyframes = [
                Keyframe(
                    timestamp=samples[shot.keyframe_index] / fps,
                    shot_start=samples[shot.start_index] / fps,
                    shot_end=min(span[1], (samples[shot.end_index - 1] + 1) / fps),
                    vector=vector,
                    thumbnail=_encode_thumbnail(frames[shot.keyframe_index], video.size),
                )
                for shot, vector in zip(shots, vectors, strict=True)
            ]
            yield window, keyframes, len(samples) / len(all_samples)


def _encode_thumbnail(square_frame: np.ndarray, video_size: tuple[int, int]) -> np.ndarray:
    """Return a JPEG of `square_frame` with the aspect ratio of `video_size`."""
    width, height = (max(1, round(THUMBNAIL_SIDE * side / max(video_size))) for side in video_size)
    jpeg = io.BytesIO()
    Image.fromarray(square_frame).resize((width, height)).save(jpeg, "JPEG", quality=70, optimize=True)
    return np.frombuffer(jpeg.getvalue(), np.uint8)


def _write_keyframes(writer: ShardWriter, keyframes: Sequence[Keyframe], **attributes: str) -> None:
    *columns, jpegs = zip(*keyframes, strict=True)
    with writer.open_shard() as shard:
        shard.attrs.update(attributes)
        for name, column in zip(COLUMNS[:-1], columns, strict=True):
            shard[name] = np.array(column)
        thumbnails = shard.create_dataset(COLUMNS[-1], len(jpegs), h5py.vlen_dtype(np.uint8))
        for row_index, jpeg in enumerate(jpegs):
            thumbnails[row_index] = jpeg


STAGE = PicturesStage()
