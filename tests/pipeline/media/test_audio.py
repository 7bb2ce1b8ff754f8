"""The selection of an audio track, and the alignment of its samples with playback time."""

import numpy as np
import pytest

from pipeline.errors import RwmnError
from pipeline.media.audio import SAMPLE_RATE, read_downmixes
from tests.inputs import H264, run_ffmpeg, write_file, write_video
from tests.pipeline.media.beeps import detect_beep_edges, format_beep_input


def test_track_with_a_late_start_and_a_gap_keeps_its_timestamps(tmp_path):
    audio_options = "-af \"asetpts='PTS+if(gte(T,1),2,1)/TB'\" -c:a flac"
    path = write_video(tmp_path / "movie.mkv", 5, 2, f"{format_beep_input(1.5, 2, 3)} {H264} {audio_options}")
    np.testing.assert_allclose(detect_beep_edges(path), [3.5, 4], atol=0.03)
    np.testing.assert_allclose(detect_beep_edges(path, start_sample=3 * SAMPLE_RATE), [0.5, 1], atol=0.03)


@pytest.mark.parametrize("suffix", ["ts", "mkv"])
def test_track_that_changes_its_layout_keeps_its_timestamps(tmp_path, suffix):
    parts = []
    for offset, channel_count in ((10, 2), (12, 6)):
        options = f"{format_beep_input(1, 1.5, 2)} {H264} -c:a ac3 -ac {channel_count} -output_ts_offset {offset}"
        parts.append(write_video(tmp_path / "part.ts", 2, 25, options).read_bytes())
    path = tmp_path / f"movie.{suffix}"
    run_ffmpeg("-i @joined -c copy @out", joined=write_file(tmp_path / "joined.ts", b"".join(parts)), out=path)
    np.testing.assert_allclose(detect_beep_edges(path), [1, 1.5, 3, 3.5], atol=0.1)


@pytest.mark.parametrize("suffix", ["ts", "mkv", "mp4"])
def test_track_that_starts_after_the_first_block_keeps_its_timestamps(tmp_path, suffix):
    options = f"-itsoffset 33 {format_beep_input(1, 1.5, 2)} {H264} -c:a aac"
    path = write_video(tmp_path / f"movie.{suffix}", 36, 2, options)
    np.testing.assert_allclose(detect_beep_edges(path), [34, 34.5], atol=0.1)


def test_track_is_selected_by_language_and_is_never_a_commentary(tmp_path):
    # Track n beeps at n seconds.
    inputs = " ".join(format_beep_input(index, index + 0.5, 3) for index in range(3))
    tags = "-metadata:s:a language=eng -metadata:s:a:0 title=Commentary -metadata:s:a:1 language=fre"
    path = write_video(tmp_path / "movie.mkv", 3, 2, f"{inputs} -map 0 -map 1 -map 2 -map 3 {H264} -c:a flac {tags}")
    selected_indices = [round(detect_beep_edges(path, language)[0]) for language in (None, "fr", "de")]
    assert selected_indices == [2, 1, 1]

    commentary_path = tmp_path / "commentary.mkv"
    run_ffmpeg("-i @movie -map 0:0 -map 0:1 -c copy @out", movie=path, out=commentary_path)
    with pytest.raises(RwmnError, match="commentary.mkv.*no audio track"):
        list(read_downmixes(commentary_path, None))
