"""The `frames` stage on shards that format 1 decoded."""

import numpy as np
import pytest

from pipeline.extract import extract, status
from pipeline.stages import frames
from tests.inputs import H264, format_srt, read_arrays, write_file, write_video


def extract_as_format_1(directory, fake_backbone, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(frames, "FORMAT", 1)
        patch.setattr("pipeline.media.probe.find_discontinuities", lambda *_: (0, None))
        assert extract(directory, "cache", **fake_backbone.flags).ok


def read_decoded_timestamps():
    return read_arrays("cache/frames/tv.h5")["features"][:, 0]


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_incorrectly_decoded_rows_are_recomputed_only_when_the_shard_grows(
    tmp_path, fake_backbone, monkeypatch, is_interrupted
):
    segments = [
        write_video(tmp_path / f"{offset}.ts", 2, options=f"{H264} -output_ts_offset {offset}", start=offset)
        for offset in (0, 20)
    ]
    write_file(tmp_path / "movies/tv.ts", b"".join(segment.read_bytes() for segment in segments))
    write_file(tmp_path / "movies/tv.srt", format_srt([(1, 1.1, "Hi."), (3, 3.1, "Later.")]))
    extract_as_format_1(tmp_path / "movies", fake_backbone, monkeypatch)
    assert not extract(None, "cache").stages["frames"].computed
    assert "discontinuities" in str(status("cache"))
    np.testing.assert_allclose(read_decoded_timestamps(), [1, 2], atol=0.1)

    write_file(tmp_path / "movies/tv.srt", format_srt([(0, 0.1, "First."), (1, 1.1, "Hi.")]))
    if is_interrupted:  # after every checkpoint has been written
        with monkeypatch.context() as patch:
            patch.setattr(frames, "merge_rows", None)
            assert not extract(None, "cache").ok
    assert extract(None, "cache").ok
    assert "discontinuities" not in str(status("cache"))
    np.testing.assert_allclose(read_decoded_timestamps(), [0, 1, 21], atol=0.1)


def test_correctly_decoded_rows_are_reused_when_the_shard_grows(data_directory, fake_backbone, monkeypatch):
    extract_as_format_1(data_directory, fake_backbone, monkeypatch)
    assert extract(None, "cache", all_frames=True).ok
    assert len(fake_backbone.times) == len(set(fake_backbone.times)) == 6 * (6 + 5)
