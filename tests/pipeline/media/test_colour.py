"""Untagged and HDR videos are decoded to the RGB values that they were encoded from."""

import numpy as np
import pytest

from pipeline.cache.migrations import describe_decoding_change
from pipeline.media.probe import probe_video
from pipeline.video import read_frames
from tests.inputs import run_ffmpeg

# The weights of red, green and blue in luma.
BT601 = (0.299, 0.587, 0.114)
BT709 = (0.2126, 0.7152, 0.0722)
BT2020 = (0.2627, 0.6780, 0.0593)
BT709_TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])  # BT.2087


def convert_to_yuv(rgb, luma_weights, bit_depth):
    """Return the limited-range Y, U and V of `rgb`, whose values are in [0, 1]."""
    red, _, blue = rgb
    red_weight, _, blue_weight = luma_weights
    luma = np.dot(luma_weights, rgb)
    blue_chroma = (blue - luma) / (2 - 2 * blue_weight)
    red_chroma = (red - luma) / (2 - 2 * red_weight)
    yuv = np.array([16 + 219 * luma, 128 + 224 * blue_chroma, 128 + 224 * red_chroma])
    return np.round(yuv * 2 ** (bit_depth - 8)).astype(np.uint8 if bit_depth == 8 else "<u2")


def encode_pq(nits):
    power = (nits / 1e4) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def encode_hlg(nits):
    """Apply the inverse system gamma of a 1,000-nit display, and the square-root segment of the curve."""
    luminance = np.dot(BT2020, nits) / 1000
    return np.sqrt(3 * nits / 1000 * luminance ** (-1 / 6))


def write_solid_video(path, yuv, size, output_options=""):
    """Write one lossless frame in which every pixel is `yuv`."""
    width, height = size
    pixel_format = "yuv444p" if yuv.dtype == np.uint8 else "yuv444p10le"
    arguments = f"-f rawvideo -s {width}x{height} -pix_fmt {pixel_format} -i - {output_options} -qp 0 @out"
    run_ffmpeg(arguments, stdin=np.repeat(yuv, width * height).tobytes(), out=path)
    return path


def read_pixel(path):
    _, frame = next(read_frames(path))
    return frame[8, 8].astype(int)


@pytest.mark.parametrize(("size", "luma_weights"), [((1280, 720), BT709), ((640, 480), BT601)])
def test_matrix_of_an_untagged_video_depends_on_its_frame_size(tmp_path, size, luma_weights):
    rgb = np.array([0.8, 0.2, 0.3])
    path = write_solid_video(tmp_path / "movie.mp4", convert_to_yuv(rgb, luma_weights, 8), size)
    np.testing.assert_allclose(read_pixel(path), 255 * rgb, atol=3)
    assert bool(describe_decoding_change(path, 1)) == (luma_weights == BT709)


@pytest.mark.parametrize(("transfer", "encode_nits"), [("smpte2084", encode_pq), ("arib-std-b67", encode_hlg)])
def test_hdr_is_tone_mapped_to_its_sdr_source(tmp_path, transfer, encode_nits):
    rgb = np.array([0.7, 0.3, 0.4])
    nits = BT709_TO_BT2020 @ (140 * rgb**2.4)
    options = f"-vf setparams=color_trc={transfer}:colorspace=bt2020nc -color_trc {transfer}"
    path = write_solid_video(tmp_path / "movie.mkv", convert_to_yuv(encode_nits(nits), BT2020, 10), (64, 64), options)
    np.testing.assert_allclose(read_pixel(path), 255 * rgb, atol=4)
    assert "HDR" in describe_decoding_change(path, 1)
    assert not probe_video(path).is_decord_safe
