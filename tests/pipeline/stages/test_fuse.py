"""The `fuse` stage against its reference implementation."""

import numpy as np

from pipeline.encoders.cbp import CBP
from pipeline.extract import extract
from tests.inputs import format_srt, read_arrays, write_file
from tests.pipeline.reference import fuse_line


def test_fused_rows_match_the_reference(data_directory, fake_backbone):
    cues = [(1, 2, "Words."), (2.05, 2.1, "Brief."), (3, 4, "..."), (9, 10, "After the video.")]
    write_file(data_directory / "alpha.srt", format_srt(cues))
    extract(data_directory, "cache", **fake_backbone.flags)
    frames = read_arrays("cache/frames/alpha.h5")
    sentences = read_arrays("cache/text/subtitles/alpha.h5")["sentences"]
    fused = read_arrays("cache/movie/alpha.h5")

    features_by_sample = dict(zip(np.round(frames["time"] * 6), frames["features"], strict=True))
    subshots = [
        np.mean([features_by_sample[sample] for sample in samples], 0)
        for samples in (range(6, 12), range(12, 13), range(18, 24))
    ]
    np.testing.assert_allclose(fused["visual"][:3], subshots, atol=1e-5)

    # A constant vector replaces the third line's sentence, which has no words, and the fourth line's subshot.
    sentences[2] = 1
    subshots.append(np.ones(8))
    cbp = CBP(8, 300, 4096, seed=0)
    expected = [fuse_line(subshot, sentence, cbp) for subshot, sentence in zip(subshots, sentences, strict=True)]
    assert fused["embedding"].shape == (4, 4096)
    assert (fused["embedding"] * expected).sum(1).min() > 0.9999
