"""A transcript for each movie that has audio and no subtitles. It becomes the movie's `subtitles`."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from pipeline.cache.format import MEDIA_SETTING, get_speech_shard
from pipeline.cache.manifest import Settings, get_media_digests
from pipeline.cache.reader import read_story_rows
from pipeline.cache.shards import ShardWriter, write_story
from pipeline.encoders.hub import fetch_verified_model
from pipeline.encoders.voice_activity import detect_utterances, find_pause, have_same_timing
from pipeline.encoders.whisper import Whisper
from pipeline.encoders.whisper_conversion import convert_whisper
from pipeline.errors import RwmnError
from pipeline.media.audio import SAMPLE_RATE, read_audio_tracks, read_downmixes
from pipeline.media.labels import get_track_label
from pipeline.media.streams import Track
from pipeline.media.timeline import build_story
from pipeline.runtime.progress import report_progress
from pipeline.stages.base import Job, JobsByShard, NetworkFactory, NetworkGetter, Stage, TaskCall
from pipeline.stages.state import CacheState, Hardware
from pipeline.text.transcripts import Span, Transcript, merge_tracks

MIN_SEGMENT_SECONDS = 60  # of audio in a checkpoint
PAUSE_SEARCH_SECONDS = 15  # after MIN_SEGMENT_SECONDS
MAX_LISTED_GAPS = 10  # in the note; the shard's `gaps` has all


@dataclass(frozen=True)
class Segment:
    """The transcript of a range of samples. Times are seconds from the start of the movie."""

    start_sample: int
    end_sample: int
    rows: list[tuple[float, float, str]]  # start, end, text
    gaps: list[Span]
    track_indices: list[int]  # of the streams that `rows` came from


class SpeechStage(Stage):
    name = "speech"
    directory = "speech"
    model_option = "speech"
    story_source = "subtitles"
    is_expensive = True

    def list_jobs(self, state: CacheState, upstream: JobsByShard) -> Iterator[Job]:
        if not state.settings.speech:
            return
        for key in state.list_keys_needing_transcript():
            entry = state.entries[key]
            settings = {MEDIA_SETTING: get_media_digests(entry), **self.get_protected_settings(state.settings)}
            yield Job(key, get_speech_shard(key), settings, size=1 + entry["stories"]["subtitles"]["seconds"])

    def get_protected_settings(self, settings: Settings) -> dict[str, Any]:
        return {"weights": settings.speech_digest, "language": settings.language} if settings.speech else {}

    def prepare_network(self, settings: Settings, hardware: Hardware) -> NetworkFactory:
        directory = fetch_verified_model("--speech", str(settings.speech), settings.speech_digest)
        return partial(Whisper, convert_whisper(directory), hardware.device)

    def create_task(self, state: CacheState, job: Job, writer: ShardWriter, get_network: NetworkGetter) -> TaskCall:
        media_file = state.get_movie(job.key).whole_media_file
        if not media_file:
            raise RwmnError(f"{job.key} cannot be transcribed, as its media file has been deleted. Restore the file.")
        duration = state.entries[job.key]["stories"]["subtitles"]["seconds"]
        return partial(transcribe_movie, writer, media_file.path, duration, get_network)


def transcribe_movie(writer: ShardWriter, path: Path, duration: float, get_network: Callable[[], Whisper]) -> None:
    """Transcribe several segments concurrently, and checkpoint them in order."""
    segments = _load_checkpoints(writer)
    resume_sample = segments[-1].end_sample if segments else 0
    language = writer.settings["language"]
    whisper = get_network()
    transcribe = partial(_transcribe_segment, whisper, read_audio_tracks(path, language), language)
    pending_futures = deque[Future[Segment]]()

    def save_next_segment() -> None:
        segment = pending_futures.popleft().result()
        segments.append(segment)
        with writer.create_checkpoint().open_shard() as checkpoint:
            _write_segments(checkpoint, [segment])
            checkpoint.attrs["sample_range"] = [segment.start_sample, segment.end_sample]
        report_progress((segment.end_sample - segment.start_sample) / SAMPLE_RATE / duration)

    with ThreadPoolExecutor(whisper.worker_count) as pool, closing(_stretches(path, language, resume_sample)) as audio:
        for start_sample, samples in audio:
            pending_futures.append(pool.submit(copy_context().run, transcribe, start_sample, samples))
            if len(pending_futures) > whisper.worker_count:
                save_next_segment()
        while pending_futures:
            save_next_segment()
    with writer.open_shard() as shard:
        _write_segments(shard, segments)
        shard.attrs["duration"] = duration
        if gaps := [gap for segment in segments for gap in segment.gaps]:
            shard.attrs["note"] = _describe_gaps(gaps)
    writer.delete_checkpoints()


def _stretches(path: Path, language: str | None, start_sample: int) -> Generator[tuple[int, np.ndarray]]:
    """Yield (index of the first sample, samples) for the audio of `read_downmixes`, split at pauses."""
    min_length = MIN_SEGMENT_SECONDS * SAMPLE_RATE
    max_length = min_length + PAUSE_SEARCH_SECONDS * SAMPLE_RATE
    buffer = None
    for block in read_downmixes(path, language, start_sample):
        buffer = block if buffer is None else np.concatenate([buffer, block])
        while len(buffer) >= max_length:
            cut = min_length + find_pause(buffer[min_length:max_length])
            yield start_sample, buffer[:cut]
            start_sample += cut
            buffer = buffer[cut:]
    if buffer is not None:
        yield start_sample, buffer


def _transcribe_segment(
    whisper: Whisper, tracks: Sequence[Track], language: str | None, start_sample: int, samples: np.ndarray
) -> Segment:
    """Transcribe each of `tracks` in `samples` (samples, tracks, downmixes), and merge their lines."""
    utterances = [detect_utterances(samples[:, position]) for position in range(len(tracks))]
    transcripts: dict[int, Transcript] = {}
    for position, track in enumerate(tracks):
        # Another encoding of the same mix would only give duplicate lines.
        if not any(have_same_timing(utterances[position], earlier) for earlier in utterances[:position]):
            track_language = get_track_label(track).language
            transcripts[track.index] = whisper.transcribe_utterances(utterances[position], track_language, language)
    transcript, track_indices = merge_tracks(transcripts)
    offset = start_sample / SAMPLE_RATE
    rows = [(offset + line.start, offset + line.end, line.text) for line in transcript.lines]
    gaps = [(offset + start, offset + end) for start, end in sorted(transcript.gaps)]
    return Segment(start_sample, start_sample + len(samples), rows, gaps, track_indices)


def _write_segments(shard: h5py.File, segments: Sequence[Segment]) -> None:
    write_story(shard, build_story([row for segment in segments for row in segment.rows]))
    shard["gaps"] = np.array([gap for segment in segments for gap in segment.gaps]).reshape(-1, 2)
    track_indices = {index for segment in segments for index in segment.track_indices}
    shard.attrs["audio_tracks"] = np.array(sorted(track_indices), np.int64)


def _load_checkpoints(writer: ShardWriter) -> list[Segment]:
    """Return the checkpointed segments that are contiguous from sample 0. Those of format 2 have no `sample_range`."""
    segments_by_start = {}
    for _, settings, checkpoint in writer.iter_existing_shards():
        if settings == writer.settings and "sample_range" in checkpoint.attrs:
            start_sample, end_sample = checkpoint.attrs["sample_range"].tolist()
            gaps = [(start, end) for start, end in checkpoint["gaps"][:].tolist()]
            track_indices = checkpoint.attrs["audio_tracks"].tolist()
            segments_by_start[start_sample] = Segment(
                start_sample, end_sample, read_story_rows(checkpoint), gaps, track_indices
            )
    segments = []
    next_sample = 0
    while segment := segments_by_start.pop(next_sample, None):
        segments.append(segment)
        next_sample = segment.end_sample
    return segments


def _describe_gaps(gaps: Sequence[Span]) -> str:
    spans = [f"{timedelta(seconds=int(start))}-{timedelta(seconds=ceil(end))}" for start, end in gaps]
    description = f"voiced audio gave no words at {', '.join(spans[:MAX_LISTED_GAPS])}"
    if len(spans) > MAX_LISTED_GAPS:
        description += f" and in {len(spans) - MAX_LISTED_GAPS} more spans (see `gaps` in the shard)"
    return description


STAGE = SpeechStage()
