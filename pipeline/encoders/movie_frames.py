"""Decodes the input of the image encoders: a movie's samples, from its video file or from its clips."""

from collections.abc import Container, Iterable
from contextlib import closing

import numpy as np

from pipeline.errors import RwmnError
from pipeline.media.decoding import FFMPEG, Decoder, decode_frames, decode_samples
from pipeline.media.decoding.pool import DecoderPool, IndexedFrames
from pipeline.media.geometry import FrameGeometry, Preprocessing
from pipeline.media.probe import Video, probe_media_file
from pipeline.media.timeline import Span, find_displayed_frames, list_samples
from pipeline.records import MediaFile
from pipeline.text.matidx import read_clip_timestamps

MAX_FRAME_COUNT_ERROR = 12  # between a clip's frames and the range in its file name
EMPTY_SPAN = (0, 0)


def select_clips(media_files: Iterable[MediaFile], clip_ids: Container[str]) -> dict[str, MediaFile]:
    """Return the `media_files` that have one of `clip_ids`, by clip ID."""
    return {clip.clip_id: clip for clip in media_files if clip.clip_id in clip_ids}


def get_clip_span(clip: MediaFile, video: Video | None) -> Span:
    """Return the start and end of `clip` in the movie, in seconds. Only a whole movie needs its `video`."""
    if clip.frames:
        return read_clip_timestamps(clip)[[0, -1]].tolist()
    assert video
    return [0.0, video.duration]


def format_clip_error(error: RwmnError) -> str:
    """Return the note that a shard stores for a clip that could not be decoded."""
    return f"A clip is left out. {error}"


def decode_clip_samples(
    clip: MediaFile,
    video: Video,
    samples: np.ndarray,
    fps: float,
    preprocessing: Preprocessing,
    decoder: Decoder = FFMPEG,
) -> IndexedFrames:
    """Yield (sample, frame) for each of the ascending `samples`, from one video."""
    geometry = FrameGeometry.from_centre_crop(video.size, preprocessing)
    if clip.frames:
        timestamps = read_clip_timestamps(clip)[:-1]
        if abs(len(video.times) - len(timestamps)) > MAX_FRAME_COUNT_ERROR:
            raise RwmnError(f"{clip.path}: it has {len(video.times)} frames, but its name says {len(timestamps)}")
        frame_indices = find_displayed_frames(timestamps, samples / fps).clip(max=len(video.times) - 1)
        frames = decode_frames(video, frame_indices, geometry, decoder)
    else:
        frames = decode_samples(video, samples, fps, geometry, decoder)
    with closing(frames):
        yield from zip(samples.tolist(), frames, strict=True)


class MovieFrameReader:
    """Decodes each sample of a movie from the first clip that covers it.

    `spans` has the span of each clip. If a clip cannot be decoded, its span becomes empty and `errors` has the reason.
    """

    def __init__(
        self,
        clips: dict[str, MediaFile],
        movie_clip_count: int,
        fps: float,
        preprocessing: Preprocessing,
        decoders: DecoderPool,
    ) -> None:
        """`clips` are those on disk, by clip ID. `movie_clip_count` includes the deleted ones."""
        self._clips = clips
        self._movie_clip_count = movie_clip_count
        self._fps = fps
        self._preprocessing = preprocessing
        self._decoders = decoders
        # A clip with a frame range is probed only when it is decoded.
        self._videos = {clip_id: probe_media_file(clip) for clip_id, clip in clips.items() if not clip.frames}
        self._prefetched_frames: dict[int, np.ndarray] = {}
        self.spans = {clip_id: get_clip_span(clip, self._videos.get(clip_id)) for clip_id, clip in clips.items()}
        self.errors: dict[str, RwmnError] = {}

    @property
    def is_seekable(self) -> bool:
        return all(len(video.seek_points) for video in self._videos.values())

    @property
    def distinct_fraction(self) -> float:
        """The fraction of the samples that have a distinct frame. It is below 1 for a low frame rate."""
        frame_rate = max((video.frame_rate for video in self._videos.values()), default=self._fps)
        return min(1.0, frame_rate / self._fps)

    def prefetch_frames(self, samples: np.ndarray) -> list[np.ndarray]:
        """Return the frames of `samples` in order of time, and keep them so that `read_frames` need not decode them."""
        self._prefetched_frames = dict(self.read_frames(samples))
        return [self._prefetched_frames[sample] for sample in sorted(self._prefetched_frames)]

    def read_frames(self, samples: np.ndarray) -> IndexedFrames:
        """Yield (sample, frame) in any order, omitting the samples of a clip that cannot be decoded."""
        prefetched = self._prefetched_frames
        sources = [((sample, prefetched[sample]) for sample in samples.tolist() if sample in prefetched)]
        remaining = np.setdiff1d(samples, list(prefetched))
        for clip_id, span in self.spans.items():
            clip_samples = np.intersect1d(remaining, list_samples([span], self._fps))
            remaining = np.setdiff1d(remaining, clip_samples)
            for segment, decoder in self._decoders.split_samples(self._videos.get(clip_id), clip_samples):
                sources.append(self._decode_clip(clip_id, segment, decoder))
        return self._decoders.run_decoders(sources)

    def _decode_clip(self, clip_id: str, samples: np.ndarray, decoder: Decoder) -> IndexedFrames:
        clip = self._clips[clip_id]
        try:
            video = self._videos.get(clip_id) or probe_media_file(clip)
            yield from decode_clip_samples(clip, video, samples, self._fps, self._preprocessing, decoder)
        except RwmnError as error:
            self.errors[clip_id] = error
            self.spans[clip_id] = EMPTY_SPAN
            if len(self.errors) == self._movie_clip_count:
                raise
