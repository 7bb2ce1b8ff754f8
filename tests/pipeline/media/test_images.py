"""A directory of numbered images is decoded like a video."""

import numpy as np
from PIL import Image

from pipeline.media.decoding import decode_samples
from pipeline.media.geometry import FrameGeometry
from pipeline.media.probe import probe_media_file
from pipeline.records import MediaFile
from tests.inputs import draw_timestamp, read_timestamp, write_file


def test_missing_frame_of_an_image_sequence_repeats_the_previous_frame(tmp_path):
    for number in (8, 9, 10, 12):
        Image.fromarray(draw_timestamp((number - 8) / 2)).save(tmp_path / f"f{number}.png")
    write_file(tmp_path / "poster1.jpg", "")
    video = probe_media_file(MediaFile(tmp_path, frame_rate=2))
    frames = decode_samples(video, np.arange(10), 4, FrameGeometry(video.size, (0, 0, *video.size)))
    assert video.duration == 2.5
    assert [read_timestamp(frame) for frame in frames] == [0, 0, 0.5, 0.5, 1, 1, 1, 1, 2, 2]
