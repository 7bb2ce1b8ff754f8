"""The video and audio of a recording with timestamp discontinuities are decoded as continuous playback."""

import numpy as np
import pytest

from pipeline.cache.migrations import describe_decoding_change
from pipeline.video import read_frames
from tests.inputs import H264, read_timestamp, write_file, write_video
from tests.pipeline.media.beeps import detect_beep_edges, format_beep_input

WRAPAROUND_SECONDS = 2**33 / 90_000  # MPEG timestamps have 33 bits at 90 kHz


@pytest.mark.parametrize(
    ("offsets", "codec_options"),
    [
        pytest.param((0, 0), H264, id="concatenated"),
        pytest.param((500, 0), H264, id="backward_jump"),
        pytest.param((0, 900), H264, id="forward_jump"),
        pytest.param((WRAPAROUND_SECONDS - 3, WRAPAROUND_SECONDS - 1), H264, id="wraparound"),
        pytest.param((0, 0), "-q:v 3 -f vob", id="dvd"),
    ],
)
def test_discontinuity_is_removed(tmp_path, offsets, codec_options):
    parts = []
    for index, offset in enumerate(offsets):
        options = f"{format_beep_input(1, 1.5, 2)} {codec_options} -output_ts_offset {offset}"
        parts.append(write_video(tmp_path / "part.ts", 2, 25, options, start=2 * index).read_bytes())
    path = write_file(tmp_path / "movie.ts", b"".join(parts))

    sample_times, frames = zip(*read_frames(path, 2), strict=True)
    assert len(sample_times) in (8, 9)
    np.testing.assert_allclose([read_timestamp(frame) for frame in frames], sample_times, atol=0.1)
    np.testing.assert_allclose(detect_beep_edges(path), [1, 1.5, 3, 3.5], atol=0.1)
    assert "discontinuities" in describe_decoding_change(path, 1)
