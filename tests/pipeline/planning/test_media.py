"""Audio-only files, DVD titles, mirrored videos, and subtitles that do not fit their movie."""

import os
import struct
import unicodedata

import numpy as np
import pytest

from model.search import search
from pipeline.cache.migrations import describe_decoding_change
from pipeline.extract import extract, index, status
from pipeline.media.probe import probe_video
from pipeline.video import read_frames
from tests.inputs import H264, format_srt, read_arrays, read_timestamp, run_ffmpeg, write_file, write_video

NO_MODELS = {"speech": "none", "pictures": "none", "encoder": "none"}
LATE_CUES = [(600 + 60 * number, 602 + 60 * number, "The zebra runs.") for number in range(3)]


@pytest.mark.parametrize(
    ("stored_filter", "matrix"),
    [
        ("vflip", (1, 0, 0, -1)),
        ("hflip", (-1, 0, 0, 1)),
        ("transpose=cclock_flip", (0, 1, 1, 0)),
        ("transpose=clock_flip", (0, -1, -1, 0)),
    ],
)
def test_a_rotated_and_mirrored_video_is_read_as_displayed(tmp_path, fake_backbone, stored_filter, matrix):
    path = write_video(tmp_path / "films/film.mp4", 2, options=f"{H264} -vf {stored_filter}")
    content = bytearray(path.read_bytes())
    a, b, c, d = (value << 16 for value in matrix)
    struct.pack_into(">5i", content, content.rindex(b"tkhd") + 44, a, b, 0, c, d)
    write_file(path, bytes(content))

    assert [read_timestamp(frame) for _, frame in read_frames(path, 2)] == [0, 0.5, 1, 1.5]
    assert extract(path.parent, "cache", fps=2, **fake_backbone.flags).ok
    np.testing.assert_allclose(read_arrays("cache/frames/film.h5")["features"][:, 0], [0, 0.5, 1, 1.5])
    assert "mirror" in describe_decoding_change(path, 2)
    assert not describe_decoding_change(path, 3)


def test_the_parts_of_a_dvd_title_are_read_as_one_video(tmp_path):
    title = write_video(tmp_path / "title.vob", 4, 25, "-q:v 3 -f vob").read_bytes()
    sectors = np.frombuffer(title, np.uint8).reshape(-1, 2048)
    for number, part in enumerate(np.array_split(sectors, 3), 1):
        write_file(tmp_path / f"VIDEO_TS/VTS_01_{number}.VOB", part.tobytes())
    write_file(tmp_path / "VIDEO_TS/VTS_02_2.VOB", title)

    first_part = tmp_path / "VIDEO_TS/VTS_01_1.VOB"
    assert probe_video(first_part).duration == pytest.approx(4, abs=0.1)
    np.testing.assert_allclose([read_timestamp(frame) for _, frame in read_frames(first_part, 1)], range(4), atol=0.05)


@pytest.mark.parametrize("name", ["talk.webm", "talk.mp4"])
def test_a_file_without_a_video_stream_is_a_movie_without_frames(data_directory, fake_backbone, name):
    run_ffmpeg("-f lavfi -i sine=d=3 @out", out=data_directory / name)
    write_file(data_directory / "talk.srt", format_srt([(1, 2, "Welcome to the show.")]))
    summary = extract(data_directory, "cache", **fake_backbone.flags)
    assert summary.ok
    assert "talk" in summary.stages["text"].computed
    assert "talk" not in summary.stages["frames"].computed


@pytest.mark.parametrize("suffix", [".srt", ".descriptions.vtt"])
def test_index_refuses_subtitles_of_another_cut(tmp_path, suffix):
    write_video(tmp_path / "films/film.mkv", 2)
    write_file(tmp_path / f"films/film{suffix}", format_srt(LATE_CUES))
    failures = index(tmp_path / "films", "cache", **NO_MODELS).stages["text"].failed
    assert f"film{suffix}" in failures["film"]
    assert "another cut" in failures["film"]
    assert "another cut" in str(status("cache"))


def test_subtitles_of_another_cut_are_refused_after_the_video_is_deleted(data_directory, fake_backbone):
    assert extract(data_directory, "cache", **fake_backbone.flags).ok
    (data_directory / "alpha.mp4").unlink()
    write_file(data_directory / "alpha.srt", format_srt(LATE_CUES))
    assert "another cut" in extract(None, "cache").stages["text"].failed["alpha"]


def test_keys_that_are_not_utf8_or_are_typed_in_nfd_can_be_searched(tmp_path):
    latin1_key = os.fsdecode(b"Am\xe9lie")
    for key in (latin1_key, "Léon"):
        write_file(tmp_path / f"films/{key}.srt", format_srt([(1, 2, "The zebra runs.")]))
    assert index(tmp_path / "films", "cache", **NO_MODELS).ok
    assert {hit.movie for hit in search("zebra", "cache").results[0].hits} == {latin1_key, "Léon"}
    for name in ("hits.csv", "hits.html"):
        search("zebra", "cache", out=tmp_path / name)
        assert "lie" in (tmp_path / name).read_text()

    decomposed = unicodedata.normalize("NFD", "Léon")
    assert [hit.movie for hit in search("zebra", "cache", movies=[decomposed]).results[0].hits] == ["Léon"]
    assert index(None, "cache", movies=[decomposed], force=True).stages["text"].computed == ["Léon"]
