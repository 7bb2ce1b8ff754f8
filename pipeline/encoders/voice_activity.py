"""Voice activity detection (VAD) with Silero: where an audio track has speech, and in which of its downmixes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # its submodules load on first use, so commands that transcribe nothing start faster

from pipeline.media.audio import SAMPLE_RATE
from pipeline.text.transcripts import Span, Word

FRAME_SAMPLES = 512  # the VAD gives one probability for each frame
FRAME_SECONDS = FRAME_SAMPLES / SAMPLE_RATE
# Whisper hallucinates on music, so it gets only the frames above CANDIDATE_PROBABILITY and their padding.
CANDIDATE_PROBABILITY = 0.3
VOICED_PROBABILITY = 0.5
MIN_VOICED_FRAMES = 4
RESET_FRAMES = 160
MIN_SUSTAINED_FRAMES = 8
MIN_PAUSE_FRAMES = 10
PADDING_FRAMES = 9
MAX_UTTERANCE_FRAMES = 780  # 25 s, which fits in a Whisper window with its padding
MIN_PEAK = 1e-4  # -80 dBFS; a signal below it is silence
MIN_RELATIVE_PEAK = 0.01  # a downmix 40 dB below the loudest one is codec noise
DOWNMIX_MARGIN = 0.1  # the gain in mean probability that a downmix needs to replace an earlier one
MIN_SAME_TIMING_OVERLAP = 0.95  # intersection over union
MIN_COMPARED_FRAMES = 150  # shorter speech of two speakers can coincide

MAX_WORD_SECONDS = 2.0  # the alignment stretches a word over speech that the decoder skipped
ALIGNMENT_TOLERANCE_SECONDS = 0.25
MIN_GAP_SECONDS = 0.8


@dataclass(frozen=True, eq=False)
class Utterance:
    """The audio between two pauses, with padding."""

    start_sample: int
    samples: np.ndarray  # mono, peak-normalized
    probabilities: np.ndarray  # of speech, for each frame

    @property
    def end_sample(self) -> int:
        return self.start_sample + len(self.samples)

    @property
    def duration(self) -> float:
        return len(self.samples) / SAMPLE_RATE

    @property
    def voiced_times(self) -> np.ndarray:
        """The start of each voiced frame, in seconds."""
        return (
            self.start_sample / SAMPLE_RATE + np.flatnonzero(self.probabilities >= VOICED_PROBABILITY) * FRAME_SECONDS
        )

    @property
    def is_voiced(self) -> bool:
        """False for a weak detection, which is more often music than speech."""
        return len(self.voiced_times) >= MIN_VOICED_FRAMES

    def find_gaps(self, words: Sequence[Word]) -> list[Span]:
        """Return the voiced spans that `words` do not cover."""
        times = self.voiced_times
        min_frame_count = MIN_GAP_SECONDS / FRAME_SECONDS if words else MIN_VOICED_FRAMES
        for word in words:
            start = max(word.start, word.end - MAX_WORD_SECONDS) - ALIGNMENT_TOLERANCE_SECONDS
            times = times[(times < start) | (times > word.end + ALIGNMENT_TOLERANCE_SECONDS)]
        runs = np.split(times, np.flatnonzero(np.diff(times) > 2 * ALIGNMENT_TOLERANCE_SECONDS) + 1)
        return [(float(run[0]), float(run[-1]) + FRAME_SECONDS) for run in runs if len(run) >= min_frame_count]


def detect_utterances(downmixes: np.ndarray) -> list[Utterance]:
    """Return the utterances in `downmixes` (samples, downmixes), each from the downmix in which it is clearest."""
    probabilities = compute_speech_probabilities(downmixes)
    utterances = []
    for start_frame, end_frame in _find_segments(probabilities.max(axis=1)):
        mean_probabilities = probabilities[start_frame:end_frame].mean(axis=0)
        is_clear = mean_probabilities > max(0.0, mean_probabilities.max() - DOWNMIX_MARGIN)
        index = is_clear.argmax()
        samples = downmixes[start_frame * FRAME_SAMPLES : end_frame * FRAME_SAMPLES, index]
        own_probabilities = probabilities[start_frame:end_frame, index]
        utterances.append(Utterance(start_frame * FRAME_SAMPLES, _normalize_peak(samples), own_probabilities))
    return utterances


def have_same_timing(first: Sequence[Utterance], second: Sequence[Utterance]) -> bool:
    """Return True if two tracks, given by their utterances, have nearly the same voiced frames."""
    first_frames, second_frames = (
        {round(time / FRAME_SECONDS) for utterance in track for time in utterance.voiced_times}
        for track in (first, second)
    )
    return len(second_frames) >= MIN_COMPARED_FRAMES and (
        len(first_frames & second_frames) >= MIN_SAME_TIMING_OVERLAP * len(first_frames | second_frames)
    )


def find_pause(samples: np.ndarray) -> int:
    """Return the index at which speech is least likely in any signal of `samples` (samples, tracks, downmixes)."""
    window_frames = 16
    probabilities = compute_speech_probabilities(samples.reshape(len(samples), -1)).max(axis=1)
    window_sums = np.convolve(probabilities, np.ones(window_frames), "valid")
    return FRAME_SAMPLES * (int(window_sums.argmin()) + window_frames // 2)


def compute_speech_probabilities(signals: np.ndarray) -> np.ndarray:
    """Return an array (frames, signals) for `signals` (samples, signals). A silent signal has probability 0."""
    peaks = np.abs(signals).max(axis=0, initial=0)
    padding = -len(signals) % FRAME_SAMPLES
    probabilities = np.zeros(((len(signals) + padding) // FRAME_SAMPLES, len(peaks)), np.float32)
    for index in np.flatnonzero(peaks > max(MIN_PEAK, MIN_RELATIVE_PEAK * peaks.max())):
        samples = np.pad(_normalize_peak(signals[:, index]), (0, padding))
        probabilities[:, index] = _run_vad(samples)
    return probabilities


def _run_vad(samples: np.ndarray) -> np.ndarray:
    """Return the probability of speech in each frame of the mono `samples`.

    After loud music, the model's recurrent state suppresses whole lines. A second pass that resets the state finds
    them, but also fires briefly on music, so only its sustained detections count.
    """
    from faster_whisper.vad import get_vad_model

    model = get_vad_model()  # it overwrites the end of its input, so it gets copies
    continuous = model(samples.copy()).ravel()
    step = RESET_FRAMES * FRAME_SAMPLES
    chunks = [samples[start : start + step].copy() for start in range(0, len(samples), step)]
    restarted = np.concatenate([model(chunk).ravel() for chunk in chunks])
    is_sustained = scipy.ndimage.binary_opening(restarted >= VOICED_PROBABILITY, np.ones(MIN_SUSTAINED_FRAMES))
    is_near_sustained = scipy.ndimage.binary_dilation(is_sustained, iterations=2 * MIN_PAUSE_FRAMES)
    return np.where(is_near_sustained, np.maximum(continuous, restarted), continuous)


def _normalize_peak(samples: np.ndarray) -> np.ndarray:
    return samples / np.abs(samples).max(initial=MIN_PEAK)


def _find_segments(probabilities: np.ndarray) -> list[tuple[int, int]]:
    """Return disjoint (start, end) frame ranges that cover the candidate frames and their padding."""
    frames = np.flatnonzero(probabilities >= CANDIDATE_PROBABILITY)
    if not len(frames):
        return []
    runs = np.split(frames, np.flatnonzero(np.diff(frames) > MIN_PAUSE_FRAMES) + 1)
    ranges = [part for run in runs for part in _split_long_range(int(run[0]), int(run[-1]) + 1, probabilities)]
    starts, ends = np.array(ranges).T
    midpoints = (ends[:-1] + starts[1:]) // 2
    starts = np.maximum(starts - PADDING_FRAMES, [0, *midpoints])
    ends = np.minimum(ends + PADDING_FRAMES, [*midpoints, len(probabilities)])
    return list(zip(starts.tolist(), ends.tolist(), strict=True))


def _split_long_range(start: int, end: int, probabilities: np.ndarray) -> list[tuple[int, int]]:
    """Split the frame range where speech is least likely, until no part exceeds MAX_UTTERANCE_FRAMES."""
    if end - start <= MAX_UTTERANCE_FRAMES:
        return [(start, end)]
    margin = MAX_UTTERANCE_FRAMES // 4
    cut = start + margin + int(probabilities[start + margin : end - margin].argmin())
    return _split_long_range(start, cut, probabilities) + _split_long_range(cut, end, probabilities)
