"""Conversion to SDR RGB, the colour space of the images that the backbones were trained on."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from pipeline.media.streams import Fields

# ffprobe's names for the two HDR transfer functions.
PQ = "smpte2084"
HLG = "arib-std-b67"

# Players assume BT.709 for an untagged stream that exceeds either SD dimension. Decoders always assume BT.601.
MAX_SD_WIDTH = 1279
MAX_SD_HEIGHT = 576

BT2020_TO_BT709 = np.float32([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])
BT2020_LUMA = np.float32([0.2627, 0.6780, 0.0593])
DIFFUSE_WHITE_NITS = 140.0  # movies are graded to between 100 and 203
KNEE = 0.6  # the fraction of diffuse white above which highlights are compressed
SDR_GAMMA = 2.4

# The constants of ITU-R BT.2100.
HLG_PEAK_NITS = 1000
HLG_SYSTEM_GAMMA = 1.2
HLG_A = 0.17883277
HLG_B = 0.28466892
HLG_C = 0.55991073
PQ_PEAK_NITS = 10_000
PQ_M1 = 2610 / 16384
PQ_M2 = 78.84375
PQ_C1 = 0.8359375
PQ_C2 = 18.8515625
PQ_C3 = 18.6875


@dataclass(frozen=True)
class Colour:
    """The corrections that a decoder does not apply by default. Most videos need neither."""

    matrix: str = ""  # the YUV to RGB matrix, if the stream has no tag for it
    hdr: str = ""  # the transfer function to tone-map from: PQ or HLG

    @classmethod
    def from_stream(cls, stream: Fields) -> Colour:
        is_yuv = stream.get("pix_fmt", "").startswith("yuv")
        is_untagged = is_yuv and stream.get("color_space", "unknown") == "unknown"
        transfer = stream.get("color_transfer")
        if transfer in (PQ, HLG):
            return cls(matrix="bt2020" if is_untagged else "", hdr=transfer)
        is_hd = stream.get("width", 0) > MAX_SD_WIDTH or stream.get("height", 0) > MAX_SD_HEIGHT
        return cls(matrix="bt709" if is_untagged and is_hd else "")


def apply_tone_mapping(frame: np.ndarray, transfer: str) -> np.ndarray:
    """Convert a 16-bit BT.2020 `frame` with the HDR `transfer` function to 8-bit BT.709.

    ffmpeg's tonemap filter needs zscale, which many builds lack.
    """
    nits = _build_nits_table(transfer)[frame]  # (height, width, 3)
    if transfer == HLG:
        luminance = nits @ BT2020_LUMA / HLG_PEAK_NITS  # (height, width)
        nits *= luminance[..., None] ** (HLG_SYSTEM_GAMMA - 1)
    linear = (nits @ (BT2020_TO_BT709.T / DIFFUSE_WHITE_NITS)).clip(0)  # 1 is diffuse white
    # One gain for all three channels preserves the hue of a highlight.
    peak = linear.max(2, keepdims=True).clip(KNEE)  # (height, width, 1)
    compressed_peak = 1 - (1 - KNEE) ** 2 / (peak + 1 - 2 * KNEE)
    linear *= compressed_peak / peak
    return np.asarray(255 * linear ** (1 / SDR_GAMMA) + 0.5, np.uint8)


@cache
def _build_nits_table(transfer: str) -> np.ndarray:
    """Return the luminance in nits of each 16-bit code value. For HLG it excludes the system gamma."""
    signal = np.linspace(0, 1, 1 << 16)
    if transfer == HLG:
        scene_light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - HLG_C) / HLG_A) + HLG_B) / 12)
        return (HLG_PEAK_NITS * scene_light).astype(np.float32)
    root = signal ** (1 / PQ_M2)
    display_light = ((root - PQ_C1).clip(0) / (PQ_C2 - PQ_C3 * root)) ** (1 / PQ_M1)
    return (PQ_PEAK_NITS * display_light).astype(np.float32)
