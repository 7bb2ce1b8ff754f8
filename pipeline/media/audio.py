"""Selects a movie's audio tracks, and decodes them to the input format of a speech model."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import RwmnError
from pipeline.media.discontinuities import build_continuity_expression
from pipeline.media.labels import get_track_label
from pipeline.media.probe import probe_video
from pipeline.media.processes import run_supervised
from pipeline.media.streams import MediaInfo, Track, open_input, read_media_info

SAMPLE_RATE = 16_000
BLOCK_SECONDS = 30
MAX_LAYOUT_CHANNELS = 8  # a track with more channels is a multitrack recording, not a loudspeaker layout

# No single downmix keeps every dialogue: left + right cancels phase-inverted stereo, and music in the front channels
# masks the centre. Each track is therefore decoded to three downmixes, and the VAD selects one for each utterance.
DOWNMIX_MATRIX = np.array(
    [  # left, right, centre, LFE (the fourth microphone of a recorder)
        [0.0, 0.0, 1.0, 0.0],  # centre, or mono
        [0.5, 0.5, 0.0, 0.5],  # mid
        [0.5, -0.5, 0.0, 0.0],  # side
    ],
    np.float32,
)


def select_audio_tracks(tracks: Sequence[Track], language: str | None) -> list[Track]:
    """Return the tracks that may contain the dialogue, the default track first.

    These are the tracks tagged `language` (English if None), else the untagged tracks, else the tracks in the
    default track's language. There can be several, because recorders write one track for each microphone.
    """
    candidates = [track for track in tracks if not get_track_label(track).kinds & {"commentary", "descriptions"}]
    candidates.sort(key=lambda track: "default" not in track.flags)
    codes = [_merge_norwegian(get_track_label(track).language) for track in candidates]
    for expected_code in (_merge_norwegian(language or "en"), None, *codes):
        if expected_code in codes:
            return [track for track, code in zip(candidates, codes, strict=True) if code == expected_code]
    return []


def read_audio_tracks(path: Path, language: str | None) -> list[Track]:
    """Return the result of `select_audio_tracks` for the file `path`. Raise if it is empty."""
    tracks = select_audio_tracks(read_media_info(path).list_tracks("audio"), language)
    if not tracks:
        raise RwmnError(f"{path}: it has no audio track, other than a commentary or description")
    return tracks


def read_downmixes(path: Path, language: str | None, start_sample: int = 0) -> Generator[np.ndarray]:
    """Yield float32 blocks of shape (samples, tracks, downmixes), for the tracks of `read_audio_tracks`.

    Sample n is what a player plays at (`start_sample` + n) / SAMPLE_RATE seconds. Late starts and gaps are zero-filled.
    """
    info = read_media_info(path, with_packets=True)
    silence = np.zeros((0, len(DOWNMIX_MATRIX)), np.float32)
    # Audio decodes hundreds of times faster than it plays, and a seek is not sample-accurate.
    skip_count = start_sample
    with ExitStack() as stack:
        tracks = read_audio_tracks(path, language)
        decoders = [stack.enter_context(closing(_decode_track(info, track))) for track in tracks]
        for blocks in zip_longest(*decoders, fillvalue=silence):
            sample_count = max(map(len, blocks))
            if skip_count < sample_count:
                padded = [np.pad(block, ((0, sample_count - len(block)), (0, 0))) for block in blocks]
                yield np.stack(padded, axis=1)[skip_count:]
            skip_count = max(0, skip_count - sample_count)


def open_audio_track(source: Any, info: MediaInfo, track: Track) -> Any:
    """Return the ffmpeg-python stream of `track` in the input node `source`, in a layout that ffmpeg can downmix."""
    stream = source[str(track.index)]
    channel_count = info.streams[track.index].get("channels", 0)
    if channel_count <= MAX_LAYOUT_CHANNELS:
        return stream
    return stream.filter("pan", "mono|c0<" + "+".join(f"c{index}" for index in range(channel_count)))


def _decode_track(info: MediaInfo, track: Track) -> Generator[np.ndarray]:
    """Yield blocks of shape (samples, downmixes). Only the last one is shorter than BLOCK_SECONDS."""
    stream = open_audio_track(open_input(info.path), info, track)
    if max_step := _get_max_timestamp_step(info):
        stream = stream.filter("asetpts", build_continuity_expression(max_step, "NB_SAMPLES/SAMPLE_RATE"))
    output = (
        stream.filter("aresample", SAMPLE_RATE, **{"async": 1})
        .filter("aformat", channel_layouts="3.1")  # surround channels are folded into left and right
        .output("pipe:", format="f32le")
        .global_args("-v", "error", "-nostdin", "-copyts")
    )
    channel_count = DOWNMIX_MATRIX.shape[1]
    sample_bytes = 4 * channel_count
    block_length = SAMPLE_RATE * BLOCK_SECONDS
    # aresample's first_pts would pad a late start too, but again at each change of layout, as broadcasts have.
    delay_length = round(_get_start_delay(info, track) * SAMPLE_RATE)
    with run_supervised("ffmpeg", output.compile(), info.path) as child:
        while True:
            padding_length = min(delay_length, block_length)
            delay_length -= padding_length
            block = bytes(padding_length * sample_bytes) + child.read((block_length - padding_length) * sample_bytes)
            if not block:
                return
            yield np.frombuffer(block, "<f4").reshape(-1, channel_count) @ DOWNMIX_MATRIX.T


def _get_start_delay(info: MediaInfo, track: Track) -> float:
    """Return the seconds from the start of playback to the first packet of `track`."""
    timestamps = info.get_stream_packets(track.index)["pts"]
    timestamps = timestamps[~np.isnan(timestamps)]
    return max(0.0, float(timestamps[0]) - info.origin) if len(timestamps) else 0.0


def _get_max_timestamp_step(info: MediaInfo) -> float | None:
    """Return the largest timestamp step that is no discontinuity, or None if the video stream has no discontinuity."""
    return probe_video(info.path).max_timestamp_step if info.is_recording and info.video_streams else None


def _merge_norwegian(code: str | None) -> str | None:
    """Bokmål and Nynorsk are written standards, so an audio track in either is `no`."""
    return "no" if code in ("nb", "nn") else code
