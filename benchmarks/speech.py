"""The word error rate and speed of `index`'s transcripts, on synthetic speech and on a directory of recordings."""

import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import h5py
import jiwer
import numpy as np
import regex
from scipy.io import wavfile

from benchmarks.synthetic_speech import SNR_DECIBELS, SPEECH_SETS, synthesize_dialogue
from benchmarks.tools import CLI_COMMAND, Inputs, Row, list_videos, run_command
from pipeline.cache.format import get_speech_shard
from pipeline.media.audio import SAMPLE_RATE
from pipeline.stages import INDEX_MODELS

START_TOLERANCE_SECONDS = 0.5


def measure_tuning_set(inputs: Inputs) -> Iterator[Row]:
    return _measure_synthetic_set(inputs, "tuning")


def measure_held_out_set(inputs: Inputs) -> Iterator[Row]:
    return _measure_synthetic_set(inputs, "held-out")


def measure_recordings(inputs: Inputs) -> Iterator[Row]:
    """Each audio file in --recordings is indexed as a movie. Its reference is the .txt file of the same stem."""
    assert inputs.recordings
    directory = inputs.scratch_directory / "recordings"
    directory.mkdir()
    references = {}
    for path in sorted(inputs.recordings.iterdir()):
        if path.suffix != ".txt" and path.with_suffix(".txt").is_file():
            (directory / path.name).symlink_to(path)
            references[path.stem] = path.with_suffix(".txt").read_text()
    if not references:
        raise SystemExit(f"--recordings {inputs.recordings}: no audio file has a .txt file of the same stem")
    cache, elapsed_seconds = _index_directory(directory, inputs)
    hypotheses = []
    duration = 0.0
    for key in references:
        with h5py.File(cache / get_speech_shard(key)) as shard:
            hypotheses.append(" ".join(shard["lines"].asstr()[:]))
            duration += shard.attrs["duration"]
    name = f"{len(references)} recordings, {duration:.0f} s"
    error_rate = compute_word_error_rate(list(references.values()), hypotheses)
    yield f"{name}: word error rate", f"{error_rate:.1%}", "", ""
    yield f"{name}: speed of the whole process", f"{duration / elapsed_seconds:.1f}× real time", "", ""


def compute_word_error_rate(references: Sequence[str], hypotheses: Sequence[str]) -> float:
    """Ignore case and punctuation. Numerals are not normalized, so "2" for "two" is an error."""

    def normalize_text(text: str) -> str:
        return " ".join(regex.findall(r"\w+", unicodedata.normalize("NFKC", text).lower()))

    return float(jiwer.wer(list(map(normalize_text, references)), list(map(normalize_text, hypotheses))))


def _measure_synthetic_set(inputs: Inputs, set_name: str) -> Iterator[Row]:
    """The last movie in --films gives the background, so it should have little dialogue."""
    assert inputs.films
    speech_set = SPEECH_SETS[set_name]
    samples, expected_starts = synthesize_dialogue(speech_set, list_videos(inputs.films)[-1])
    directory = inputs.scratch_directory / set_name
    directory.mkdir()
    wavfile.write(directory / "dialogue.wav", SAMPLE_RATE, samples)
    cache, elapsed_seconds = _index_directory(directory, inputs)
    with h5py.File(cache / get_speech_shard("dialogue")) as shard:
        hypothesis = " ".join(shard["lines"].asstr()[:])
        starts = shard["start"][:]
    duration = len(samples) / SAMPLE_RATE
    name = f"{set_name} set, {duration:.0f} s at an SNR of {SNR_DECIBELS} dB"
    error_rate = compute_word_error_rate([" ".join(speech_set.lines)], [hypothesis])
    start_errors = np.array([np.abs(starts - expected).min(initial=np.inf) for expected in expected_starts])
    aligned_fraction = np.mean(start_errors <= START_TOLERANCE_SECONDS)
    yield f"{name}: word error rate", f"{error_rate:.1%}", "", ""
    yield f"{name}: starts within {START_TOLERANCE_SECONDS} s", f"{aligned_fraction:.0%}", "", ""
    yield f"{name}: speed of the whole process", f"{duration / elapsed_seconds:.1f}× real time", "", ""


def _index_directory(directory: Path, inputs: Inputs) -> tuple[Path, float]:
    """Run only the speech stage of `index`. Return the cache, and the elapsed seconds."""
    cache = directory.with_name(f"{directory.name}-cache")
    flags = ["--speech", inputs.speech_model or INDEX_MODELS["speech"], "--pictures", "none", "--encoder", "none"]
    return cache, run_command([*CLI_COMMAND, "index", directory, "--cache", cache, "--stage", "speech", *flags]).seconds
