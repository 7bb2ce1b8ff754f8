"""Decodes the frame that a player displays at a given time: with decord where it is exact, otherwise with ffmpeg."""

from dataclasses import dataclass

import numpy as np

from pipeline.media.decoding import decord_decoder, ffmpeg_decoder
from pipeline.media.decoding.raw_frames import Frames
from pipeline.media.geometry import FrameGeometry
from pipeline.media.images import read_frame_files
from pipeline.media.probe import Video
from pipeline.media.processes import ServerPool
from pipeline.media.timeline import find_displayed_frames


@dataclass(frozen=True)
class Decoder:
    """The resources to decode with. They affect the speed, but not which frames are returned."""

    decord_pool: ServerPool | None = None
    thread_count: int = 0  # of ffmpeg; 0 is one for each core


FFMPEG = Decoder()


def decode_samples(
    video: Video, samples: np.ndarray, fps: float, geometry: FrameGeometry, decoder: Decoder = FFMPEG
) -> Frames:
    """Yield the frame that is displayed at `sample / fps` seconds, for each of the ascending `samples`."""
    frame_indices = find_displayed_frames(video.times, samples / fps)
    if video.frame_files:
        yield from read_frame_files([video.frame_files[index] for index in frame_indices], geometry)
        return
    decoded_count = yield from decord_decoder.try_decode_frames(video, frame_indices, geometry, decoder.decord_pool)
    yield from ffmpeg_decoder.decode_samples(video, samples[decoded_count:], fps, geometry, decoder.thread_count)


def decode_frames(video: Video, frame_indices: np.ndarray, geometry: FrameGeometry, decoder: Decoder) -> Frames:
    """Yield the frames of `video` at the ascending `frame_indices`."""
    decoded_count = yield from decord_decoder.try_decode_frames(video, frame_indices, geometry, decoder.decord_pool)
    if decoded_count < len(frame_indices):
        yield from ffmpeg_decoder.decode_frames(video, frame_indices[decoded_count:], geometry, decoder.thread_count)
