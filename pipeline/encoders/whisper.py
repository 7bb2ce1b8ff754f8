"""Speech recognition with Whisper, through faster-whisper."""

import ctypes
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, files
from pathlib import Path
from threading import Semaphore
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.encoders.spoken_language import LanguageIdentifier
from pipeline.encoders.voice_activity import FRAME_SECONDS, Utterance
from pipeline.errors import RwmnError
from pipeline.media.audio import SAMPLE_RATE
from pipeline.runtime.progress import report_progress
from pipeline.text.transcripts import SENTENCE_END, Transcript, Word, split_lines

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

MAX_WORKERS = 8  # Whisper's small matrix products scale badly, so each core decodes its own audio
WINDOW_SECONDS = 30
MIN_MEAN_LOG_PROBABILITY = -1.0
MAX_NO_SPEECH_PROBABILITY = 0.6
MIN_BYTES_PER_SECOND = 7  # of UTF-8 text for voiced audio; speech has about 15 in most scripts
# A hallucination loop has more words than its audio can hold, so the alignment gives them no duration.
MIN_WORD_SECONDS = 0.03
MIN_LOOP_WORDS = 4
MIN_LOOP_FRACTION = 0.3

# Neither mode samples, so a rerun gives the same transcript.
GREEDY_OPTIONS = {"beam_size": 1, "without_timestamps": True}
FALLBACK_OPTIONS = {"beam_size": 3, "without_timestamps": False, "repetition_penalty": 1.1}
MIN_FALLBACK_SECONDS = 0.3  # a shorter gap is nearly always a false detection on music


class Whisper:
    def __init__(self, model_directory: Path, device_option: str, devices: list[torch.device], core_count: int) -> None:
        """`devices` are those that torch has for `device_option`, the value of --device."""
        from faster_whisper import WhisperModel

        gpu_indices = select_gpus(devices, device_option)
        self.worker_count = 2 * len(gpu_indices) or min(core_count, MAX_WORKERS)
        self._worker_slots = Semaphore(self.worker_count)
        options: dict[str, Any]
        if gpu_indices:
            load_cublas_12()
            options = {"device": "cuda", "device_index": gpu_indices, "compute_type": "auto", "num_workers": 2}
        else:
            options = {"device": "cpu", "compute_type": "int8", "num_workers": self.worker_count}
            options["cpu_threads"] = core_count // self.worker_count
        self._model = WhisperModel(str(model_directory), **options)
        self._identifier = LanguageIdentifier(self._model)

    def transcribe_utterances(
        self, utterances: Sequence[Utterance], track_language: str | None, option_language: str | None
    ) -> Transcript:
        """Transcribe the utterances of one track, whose tag is `track_language`. `option_language` is --language."""
        hint = self._identifier.get_hint(track_language, option_language)
        transcript = Transcript()
        if not any(utterance.is_voiced for utterance in utterances):
            return transcript
        with self._worker_slots:
            languages = dict(zip(utterances, self._identifier.identify_languages(utterances, hint), strict=True))
            for language in dict.fromkeys(languages.values()):
                group = [utterance for utterance in utterances if languages[utterance] == language]
                words: dict[Utterance, list[Word]] = {}
                for window in pack_windows(group):
                    words |= self._decode_with_retries(window, language)
                transcript.lines += split_lines([word for item in group for word in words[item]], language)
                transcript.gaps += [gap for item in group for gap in item.find_gaps(words[item])]
        return transcript

    def close(self) -> None:
        self._model.model.unload_model()

    def _decode_with_retries(self, window: list[Utterance], language: str) -> dict[Utterance, list[Word]]:
        """Decode `window`, then its suspect utterances in smaller windows, and last with FALLBACK_OPTIONS."""
        if not any(utterance.is_voiced for utterance in window):
            return {utterance: [] for utterance in window}
        words = self._decode_window(window, language, GREEDY_OPTIONS)
        if len(window) == 1:
            has_gaps = _measure_gaps(window[0], words[window[0]]) >= MIN_FALLBACK_SECONDS
            retried = self._decode_window(window, language, FALLBACK_OPTIONS) if has_gaps else {}
        else:
            suspects = find_suspects(words)
            retry_windows = [suspects] if len(suspects) < len(window) else [[utterance] for utterance in window]
            retried = {}
            for retry_window in retry_windows:
                retried |= self._decode_with_retries(retry_window, language)
        for utterance, new_words in retried.items():
            if _measure_gaps(utterance, new_words) <= _measure_gaps(utterance, words[utterance]):
                words[utterance] = new_words
        return words

    def _decode_window(
        self, window: list[Utterance], language: str, options: dict[str, Any]
    ) -> dict[Utterance, list[Word]]:
        """Decode the concatenated utterances in one pass. Return each one's words, with their original timestamps."""
        from faster_whisper.vad import SpeechTimestampsMap

        timestamps = SpeechTimestampsMap(
            [{"start": item.start_sample, "end": item.end_sample} for item in window], SAMPLE_RATE
        )
        words: dict[Utterance, list[Word]] = {utterance: [] for utterance in window}
        for word in self._decode_samples(np.concatenate([item.samples for item in window]), language, options):
            # Whisper starts a word where the previous one ended, so only its end identifies its utterance.
            index = timestamps.get_chunk_index(word.end - 0.05)
            utterance = window[index]
            times = [timestamps.get_original_time(time, index) for time in (word.start, word.end)]
            start, end = np.clip(
                times, utterance.start_sample / SAMPLE_RATE, utterance.end_sample / SAMPLE_RATE
            ).tolist()
            words[utterance].append(Word(start, end, word.text))
        return {utterance: [] if is_loop(own_words) else own_words for utterance, own_words in words.items()}

    def _decode_samples(self, samples: np.ndarray, language: str, options: dict[str, Any]) -> Iterator[Word]:
        """Yield the words of at most WINDOW_SECONDS of audio, or none if the decoder has no confidence in them."""
        from faster_whisper import BatchedInferencePipeline

        report_progress()
        # Unlike WhisperModel.transcribe, this never seeks, so it encodes the window once.
        segments, _ = BatchedInferencePipeline(self._model).transcribe(
            samples,
            language,
            clip_timestamps=[{"start": 0, "end": len(samples) / SAMPLE_RATE}],
            temperature=0.0,
            word_timestamps=True,
            **options,
        )
        for segment in segments:
            if segment.avg_logprob >= MIN_MEAN_LOG_PROBABILITY and segment.no_speech_prob <= MAX_NO_SPEECH_PROBABILITY:
                yield from (Word(word.start, word.end, word.word) for word in segment.words)


def pack_windows(utterances: Sequence[Utterance]) -> list[list[Utterance]]:
    """Group consecutive utterances into windows of at most WINDOW_SECONDS."""
    windows: list[list[Utterance]] = []
    for utterance in utterances:
        if not windows or sum(item.duration for item in windows[-1]) + utterance.duration > WINDOW_SECONDS:
            windows.append([])
        windows[-1].append(utterance)
    return windows


def find_suspects(words: Mapping[Utterance, Sequence[Word]]) -> list[Utterance]:
    """Return the utterances of one window in which the decoder may have skipped speech.

    The alignment spreads a sentence over the speech that was skipped beside it, so an utterance that lacks words
    makes suspects of all those that share a sentence with it.
    """
    groups: list[list[Utterance]] = []
    is_sentence_open = False
    for utterance, own_words in words.items():
        if not is_sentence_open:
            groups.append([])
        groups[-1].append(utterance)
        if own_words:
            is_sentence_open = not SENTENCE_END.search(own_words[-1].text)
    suspect_groups = [group for group in groups if any(_lacks_words(item, words[item]) for item in group)]
    return [utterance for group in suspect_groups for utterance in group]


def is_loop(words: Sequence[Word]) -> bool:
    """Return True if the `words` of one utterance are a hallucination loop. A spoken repetition takes time."""
    instant_count = sum(word.end - word.start < MIN_WORD_SECONDS for word in words)
    return instant_count >= max(MIN_LOOP_WORDS, MIN_LOOP_FRACTION * len(words))


def select_gpus(devices: Sequence[torch.device], device_option: str) -> list[int]:
    """Return the indices of the GPUs in `devices` that CTranslate2 can use. Some of its builds have no CUDA."""
    import ctranslate2

    indices = [device.index or 0 for device in devices if device.type == "cuda"]
    usable_indices = [index for index in indices if index < ctranslate2.get_cuda_device_count()]
    if usable_indices != indices:
        names = ", ".join(f"cuda:{index}" for index in indices if index not in usable_indices)
        cause = f"ctranslate2 {ctranslate2.__version__} cannot use {names}: it may be built without CUDA"
        if device_option != "auto":
            raise RwmnError(f"--device {device_option}: {cause}. Install a CUDA build, or use --device auto.")
        log.warning("%s. Whisper runs on %s.", cause, "the other GPUs" if usable_indices else "the CPU")
    return usable_indices


def load_cublas_12() -> None:
    """Load the cuBLAS that CTranslate2's x86-64 wheels need, as torch's is newer. Other builds link their own."""
    with suppress(PackageNotFoundError):
        paths = {file.name: file.locate() for file in files("nvidia-cublas-cu12") or ()}
        for name in ("libcublasLt.so.12", "libcublas.so.12"):
            ctypes.CDLL(str(paths[name]))


def _lacks_words(utterance: Utterance, words: Sequence[Word]) -> bool:
    byte_count = sum(len(word.text.encode()) for word in words)
    is_sparse = utterance.is_voiced and byte_count < MIN_BYTES_PER_SECOND * len(utterance.voiced_times) * FRAME_SECONDS
    return is_sparse or bool(utterance.find_gaps(words))


def _measure_gaps(utterance: Utterance, words: Sequence[Word]) -> float:
    """Return the seconds of voiced audio in `utterance` that `words` do not cover."""
    return sum(end - start for start, end in utterance.find_gaps(words))
