"""The speech stage, with a fake VAD and a fake Whisper for which a tone is a sentence that names its frequency."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest

from model.search import search
from pipeline.cache.reader import Cache
from pipeline.cache.shards import ShardWriter, write_story
from pipeline.encoders import voice_activity
from pipeline.extract import extract, index, status
from pipeline.media.audio import SAMPLE_RATE, read_downmixes
from pipeline.media.timeline import build_story
from pipeline.stages import speech
from pipeline.text.transcripts import Line, Transcript
from tests.inputs import format_srt, read_arrays, run_ffmpeg, write_file, write_video

STARTS = [2, 9, 15]
VOICE_FREQUENCIES = (400, 800)
UNINTELLIGIBLE_FREQUENCY = 600


def get_peak_frequency(samples):
    return round(int(abs(np.fft.rfft(samples)).argmax()) * SAMPLE_RATE // len(samples), -2)


def format_tone(frequency, starts):
    """Return an ffmpeg expression that has a tone of 1 s at each of `starts`."""
    gate = "+".join(rf"between(t\,{start}\,{start + 1})" for start in starts) or "0"
    return f"0.3*sin(2*PI*{frequency}*t)*({gate})"


def write_movie(path, *tracks, options=""):
    """Write a movie of 22 s. Each of `tracks` is the argument of an aevalsrc source."""
    path.parent.mkdir(exist_ok=True)
    inputs = " ".join(f"-f lavfi -t 22 -i 'aevalsrc={track}:s=16000'" for track in tracks)
    maps = " ".join(f"-map {number}" for number in range(len(tracks) + 1))
    video = write_video(Path("silent.mp4"), 22, rate=6)
    run_ffmpeg(f"-i @video {inputs} {maps} -c:v copy -c:a flac {options} @out", video=video, out=path)
    return path.parent


def read_rows():
    shard = read_arrays("features/speech/film.h5")
    return [(round(start), line) for start, line in zip(shard["start"], shard["lines"], strict=True)]


def read_clip_frequencies(path):
    """Return those of VOICE_FREQUENCIES that the first audio track of `path` has."""
    samples = np.concatenate(list(read_downmixes(Path(path), None)))[:, 0].sum(axis=1)
    times = np.arange(len(samples)) / SAMPLE_RATE
    return [tone for tone in VOICE_FREQUENCIES if abs(samples @ np.exp(2j * np.pi * tone * times)) > 0.02 * SAMPLE_RATE]


@pytest.fixture
def whisper(monkeypatch, tmp_path):
    def run_vad(samples):
        """A frame is voiced if most of its energy is between 300 and 900 Hz."""
        energy = abs(np.fft.rfft(samples.reshape(-1, 512) * np.hanning(512))) ** 2
        return energy[:, 10:29].sum(axis=1) / (energy.sum(axis=1) + 1)

    def transcribe_utterances(utterances, track_language, option_language):
        transcript = Transcript()
        for utterance in utterances:
            if fake.utterance_count == fake.failure_count:
                raise ZeroDivisionError
            fake.utterance_count += 1
            frequency = get_peak_frequency(utterance.samples)
            span = utterance.voiced_times[0], utterance.voiced_times[-1] + 0.05
            if frequency == UNINTELLIGIBLE_FREQUENCY:
                transcript.gaps.append(span)
            else:
                transcript.lines.append(Line(*span, f"Tone {frequency}.", "en"))
        return transcript

    fake = SimpleNamespace(transcribe_utterances=transcribe_utterances, worker_count=2, close=lambda: None)
    fake.utterance_count = 0
    fake.failure_count = None
    model_directory = write_file(tmp_path / "whisper/model.safetensors", "").parent
    fake.flags = {"speech": model_directory, "pictures": "none", "encoder": "none"}
    monkeypatch.setattr(speech.SpeechStage, "prepare_network", lambda *settings: lambda *devices: fake)
    monkeypatch.setattr(speech, "MIN_SEGMENT_SECONDS", 5)
    monkeypatch.setattr(speech, "PAUSE_SEARCH_SECONDS", 1)
    monkeypatch.setattr(voice_activity, "_run_vad", run_vad)
    return fake


@pytest.fixture
def library(tmp_path):
    """A movie with a tone at each of STARTS: 400 Hz in its default, Swedish track, and 800 Hz in its English one."""
    tracks = [format_tone(frequency, STARTS) for frequency in VOICE_FREQUENCIES]
    tags = "-metadata:s:a:0 language=swe -metadata:s:a:1 language=eng"
    return write_movie(tmp_path / "library/film.mkv", *tracks, options=tags)


@pytest.mark.parametrize(("language", "frequency"), [(None, 800), ("sv", 400)])
def test_transcript_becomes_the_subtitles_and_clips_have_its_track(library, whisper, language, frequency):
    line = f"Tone {frequency}."
    assert index(library, language=language, dry_run=True, **whisper.flags).stages["speech"].computed == ["film"]
    summary = index(library, language=language, **whisper.flags)
    shard = read_arrays("features/speech/film.h5")
    story = Cache("features").read_story("subtitles", "film")
    assert list(shard["lines"]) == [line] * 3
    assert shard["start"] == pytest.approx(STARTS, abs=0.05)
    assert story.lines == ["", line, "", "", line, "", "", line, "", ""]
    assert story.end[-1] == pytest.approx(22, abs=0.1)
    assert summary.words == status().words == {"film": "speech"}
    assert read_clip_frequencies(search("tone", top=1, clips="clips").results[0].hits[0].clip) == [frequency]


def test_features_transcribes_only_on_request_and_prefers_real_subtitles(library, whisper, fake_backbone):
    assert "--speech" in str(extract(library, **fake_backbone.flags))
    assert not whisper.utterance_count
    fake_backbone.times.clear()
    assert index(**whisper.flags).stages["fuse"].computed == ["film"]
    assert not fake_backbone.times
    assert Cache("features").read_fused("film", "has_footage").tolist() == [True] * 10
    moved = (library / "film.mkv").rename(library / "renamed.mkv")
    assert extract().stages["speech"].reused == ["renamed"]
    write_file(moved.with_suffix(".srt"), format_srt([(1, 2, "The real words.")]))
    assert extract(prune=True).ok
    assert Cache("features").read_story("subtitles", "renamed").lines == ["The real words."]
    moved.with_suffix(".srt").unlink()
    assert extract().ok
    assert Cache("features").is_transcribed("renamed")
    assert whisper.utterance_count == len(STARTS)


VOICE = format_tone(400, STARTS)
MUSIC = "0.6*sin(2*PI*3000*t)"


@pytest.mark.parametrize(
    "tracks",
    [
        [f"{VOICE}|-{VOICE}"],
        [f"{MUSIC}+{VOICE}|{MUSIC}-{VOICE}"],
        [f"0|{VOICE}"],
        [f"{MUSIC}|{MUSIC}|{VOICE}|0|{MUSIC}|{MUSIC}:c=5.1"],
        [f"{VOICE}|{VOICE}|0|0|0|0:c=5.1"],
        [f"0|0|0|{VOICE}|0|0:c=5.1"],
        [f"{VOICE}/100"],
        ["0", VOICE],
        [VOICE, f"{VOICE}|{VOICE}"],
        [format_tone(400, STARTS[:1]), VOICE],
    ],
    ids="inverted inverted_under_music right centre empty_centre lfe quiet silent_track duplicate_track stem".split(),
)
def test_dialogue_is_transcribed_once_in_any_layout(tmp_path, whisper, tracks):
    assert index(write_movie(tmp_path / "library/film.mkv", *tracks), **whisper.flags).ok
    assert read_rows() == [(start, "Tone 400.") for start in STARTS]


def test_each_speakers_track_is_transcribed_and_mixed_into_clips(tmp_path, whisper):
    tracks = "0", format_tone(400, [2, 15]), format_tone(800, [3.2])
    index(write_movie(tmp_path / "library/film.mkv", *tracks), **whisper.flags)
    assert read_rows() == [(2, "Tone 400."), (3, "Tone 800."), (15, "Tone 400.")]
    hits = search("tone", clips="clips").results[0].hits
    assert read_clip_frequencies(min(hits, key=lambda hit: hit.start).clip) == [400, 800]


def test_voiced_audio_without_words_is_reported(tmp_path, whisper):
    track = f"{format_tone(400, [2])}+{format_tone(UNINTELLIGIBLE_FREQUENCY, [12.5])}"
    summary = index(write_movie(tmp_path / "library/film.mkv", track), **whisper.flags)
    assert "no words at 0:00:12-0:00:14" in str(summary)
    assert "no words at 0:00:12-0:00:14" in str(status())
    np.testing.assert_allclose(read_arrays("features/speech/film.h5")["gaps"], [[12.5, 13.5]], atol=0.1)


@pytest.mark.parametrize(("damage", "expected_count"), [(None, 3), ("format_2", 3), ("first_lost", 5)])
def test_failed_movie_resumes_from_its_contiguous_checkpoints(library, whisper, damage, expected_count):
    whisper.worker_count = 1
    whisper.failure_count = 2
    assert list(index(library, **whisper.flags).stages["speech"].failed) == ["film"]
    assert set(Cache("features").read_story("subtitles", "film").lines) == {""}
    ranges = {}
    for path in Path("features/.parts").rglob("*.h5"):
        with h5py.File(path) as checkpoint:
            ranges[path] = checkpoint.attrs["sample_range"].tolist()
            settings = json.loads(checkpoint.attrs["settings"])
    first_path = min(ranges, key=ranges.get)
    if damage == "first_lost":
        first_path.unlink()
    elif damage == "format_2":
        with ShardWriter(
            first_path.with_name("old.h5"), Path(), "", settings, first_path.parent
        ).open_shard() as checkpoint:
            write_story(checkpoint, build_story([(2.0, 3.0, "A line of format 2.")]))
            checkpoint.attrs["heard"] = 20 * SAMPLE_RATE
    whisper.failure_count = None
    assert index().ok
    assert whisper.utterance_count == expected_count
    assert read_rows() == [(start, "Tone 800.") for start in STARTS]
    assert not Path("features/.parts").exists()


def test_resumed_segments_have_the_same_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(speech, "MIN_SEGMENT_SECONDS", 2)
    monkeypatch.setattr(speech, "PAUSE_SEARCH_SECONDS", 1)
    run_ffmpeg("-f lavfi -i anoisesrc=d=8:seed=1 @out", out=(path := tmp_path / "noise.flac"))
    segments = list(speech._stretches(path, None, 0))
    expected = np.concatenate(list(read_downmixes(path, None)))
    np.testing.assert_array_equal(np.concatenate([samples for _, samples in segments]), expected)
    resumed = list(speech._stretches(path, None, segments[1][0]))
    np.testing.assert_equal(resumed, segments[1:])


def test_audio_only_movie_is_transcribed_and_gives_a_clip(tmp_path, whisper):
    (tmp_path / "library").mkdir()
    run_ffmpeg(f"-f lavfi -t 22 -i 'aevalsrc={VOICE}' @out", out=tmp_path / "library/film.mp3")
    assert index(tmp_path / "library", **whisper.flags).ok
    assert read_rows() == [(start, "Tone 400.") for start in STARTS]
    assert read_clip_frequencies(search("tone", top=1, clips="clips").results[0].hits[0].clip) == [400]


def test_clip_of_a_replaced_video_is_refused(library, whisper):
    index(library, **whisper.flags)
    write_movie(library / "film.mkv", format_tone(800, [5]))
    results = search("tone", clips="clips")
    assert "film.mkv has changed since it was indexed" in results.failures[0]
    assert not Path("clips").exists()


def test_clip_is_written_to_a_directory_whose_name_is_not_utf8(library, whisper):
    index(library, **whisper.flags)
    directory = os.fsdecode(b"s\xe9quences")
    clip = Path(search("tone", top=1, clips=directory).results[0].hits[0].clip)
    assert clip.parent == Path(directory)
    assert read_clip_frequencies(clip.rename("clip.mp4")) == [800]


def test_forced_subtitles_are_merged_into_the_transcript_and_outlast_the_video(library, whisper):
    write_file(library / "film.en.forced.srt", format_srt([(0, 1, "HARBOUR OFFICE")]))
    expected = ["HARBOUR OFFICE", *["Tone 800."] * 3]
    assert index(library, **whisper.flags).ok
    assert list(filter(None, Cache("features").read_story("subtitles", "film").lines)) == expected
    (library / "film.mkv").unlink()
    assert index(None).ok
    assert list(filter(None, Cache("features").read_story("subtitles", "film").lines)) == expected


def test_an_audio_only_file_with_a_latin1_name_is_transcribed_and_has_no_frames(library, whisper, fake_backbone):
    key = os.fsdecode(b"Am\xe9lie")
    run_ffmpeg("-i @video -map 0:a:1 @out", video=library / "film.mkv", out=library / f"{key}.flac")
    (library / "film.mkv").unlink()
    summary = extract(library, **whisper.flags, **fake_backbone.flags)
    assert summary.ok, summary.failures
    assert summary.stages["speech"].computed == [key]
    assert not summary.stages["frames"].computed


def test_a_stale_transcript_does_not_hide_the_frames_of_a_deleted_video(library, whisper, fake_backbone):
    assert index(library, **whisper.flags).ok
    write_video(library / "film.mkv", 3, start=100)
    write_file(library / "film.srt", format_srt([(1, 2, "Ann has the key.")]))
    assert extract(None, **fake_backbone.flags).stages["frames"].computed == ["film"]
    (library / "film.mkv").unlink()
    assert extract(None).stages["frames"].reused == ["film"]


def test_status_names_a_transcript_of_an_earlier_format(library, whisper, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("pipeline.cache.shards.FORMAT", 2)
        assert index(library, **whisper.flags).ok
    assert "film: its transcript is from an earlier release" in str(status())
    assert index(None, force=True, stages=["speech"]).ok
    assert "earlier release" not in str(status())
