"""Audio with a beep at a known time, and the detection of that beep after decoding."""

import numpy as np

from pipeline.media.audio import SAMPLE_RATE, read_downmixes

WINDOW_LENGTH = SAMPLE_RATE // 100
MIN_AMPLITUDE = 0.3


def format_beep_input(start, end, duration):
    """Return ffmpeg's options for an input of `duration` seconds that is silent outside [start, end]."""
    return f"-f lavfi -i \"aevalsrc='sin(3000*t)*between(t,{start},{end})':d={duration}:s=48000\""


def detect_beep_edges(path, language=None, start_sample=0):
    """Return the start and end time of each beep in the first selected track, as a flat list of seconds."""
    downmixes = np.concatenate(list(read_downmixes(path, language, start_sample)))  # (samples, tracks, downmixes)
    waveform = downmixes[:, 0].sum(axis=1)
    window_count = len(waveform) // WINDOW_LENGTH
    windows = waveform[: window_count * WINDOW_LENGTH].reshape(window_count, WINDOW_LENGTH)
    is_beep = abs(windows).max(axis=1) > MIN_AMPLITUDE
    edge_indices = np.flatnonzero(np.diff(np.r_[False, is_beep, False]))
    return (edge_indices * WINDOW_LENGTH / SAMPLE_RATE).tolist()
