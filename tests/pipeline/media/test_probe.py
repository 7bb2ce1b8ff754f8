"""An invalid video is rejected with an error that names the file and the cause."""

import pytest

from pipeline.errors import RwmnError
from pipeline.video import read_frames
from tests.inputs import run_ffmpeg, write_file, write_video


@pytest.mark.parametrize(
    ("name", "remaining_fraction", "expected_error"),
    [
        ("half.mkv", 0.5, "truncated"),
        ("half.avi", 0.7, "truncated"),
        ("half.mp4", 0.5, "moov"),
        ("none.mp4", 0, "empty"),
    ],
)
def test_truncated_video_is_rejected(tmp_path, name, remaining_fraction, expected_error):
    path = write_video(tmp_path / name, 12)
    data = path.read_bytes()
    write_file(path, data[: int(remaining_fraction * len(data))])
    with pytest.raises(RwmnError, match=f"{name}.*{expected_error}"):
        list(read_frames(path))


def test_file_with_only_audio_is_rejected(tmp_path):
    run_ffmpeg("-f lavfi -t 1 -i anullsrc @out", out=tmp_path / "audio.mp4")
    with pytest.raises(RwmnError, match="audio.mp4.*no video stream"):
        read_frames(tmp_path / "audio.mp4")


def test_oversized_frame_is_rejected(tmp_path):
    run_ffmpeg("-f lavfi -i color=s=8400x8400 -frames:v 1 -c:v mjpeg @out", out=tmp_path / "oversized.avi")
    with pytest.raises(RwmnError, match="oversized.avi.*past the limit"):
        read_frames(tmp_path / "oversized.avi")


def test_playlist_with_a_video_extension_is_rejected(tmp_path):
    write_video(tmp_path / "other.mp4", 1)
    path = write_file(tmp_path / "playlist.mp4", "ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(RwmnError, match="playlist.mp4.*cannot read"):
        read_frames(path)
