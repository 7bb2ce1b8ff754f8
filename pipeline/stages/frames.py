"""The `frames` stage: backbone features of the samples that a movie's lines need. A shard only ever gains samples."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.cache.format import FORMAT, MEDIA_SETTING, PENDING, get_frames_shard
from pipeline.cache.frame_rows import StoredRows, get_stored_samples, load_stored_rows, merge_rows, write_checkpoint
from pipeline.cache.manifest import Settings
from pipeline.cache.migrations import describe_decoding_change
from pipeline.cache.shards import ShardWriter, open_shard
from pipeline.encoders.backbone.factory import prepare_backbone
from pipeline.encoders.backbone.precision import (
    Precision,
    count_validation_frames,
    find_stored_precision,
    resolve_precision,
    select_evenly_spaced,
    select_precision,
)
from pipeline.encoders.movie_frames import EMPTY_SPAN, MovieFrameReader, format_clip_error, select_clips
from pipeline.errors import RwmnError
from pipeline.media.timeline import Span, list_required_samples, list_samples, to_sample_index
from pipeline.records import MediaFile, Story
from pipeline.runtime.escaping import escape_control_characters
from pipeline.runtime.progress import release_worker_slot, report_progress
from pipeline.stages.base import Job, JobsByShard, NetworkFactory, NetworkGetter, Stage, TaskCall
from pipeline.stages.state import CacheState, Hardware

if TYPE_CHECKING:
    from pipeline.encoders.backbone.pool import BackbonePool, FeatureBatches, FeatureCache

CHECKPOINT_SECONDS = 30.0
CHECKPOINT_ROWS = 2048
# A movie with at most this many samples is decoded once, for both validation and embedding.
MAX_PREFETCHED_SAMPLES = 192
# Validation uses only the start of a video that cannot seek, or all of it would be decoded twice.
MAX_UNSEEKABLE_SAMPLES = 2400


class FramesStage(Stage):
    name = "frames"
    directory = "frames"
    model_option = "backbone"
    runs_in_index = False
    is_expensive = True

    def list_jobs(self, state: CacheState, upstream: JobsByShard) -> Iterator[Job]:
        if not state.settings.frames:
            return
        for key, entry in state.entries.items():
            if entry["video_digests"] or "video_error" in entry:
                story = entry["stories"].get("subtitles", {})
                settings = {MEDIA_SETTING: entry["video_digests"], **self.get_protected_settings(state.settings)}
                error = entry.get("video_error") or story.get("error")
                yield Job(key, get_frames_shard(key), settings, size=1 + story.get("seconds", 0), error=error)

    def check_job(self, state: CacheState, job: Job) -> Job:
        """Mark `job` stale if its shard, although made from the right video, lacks samples that the lines need."""
        metadata = state.shards.get(job.stored_shard)
        if not metadata or job.state != "done":
            return job
        story_digest = state.entries[job.key]["stories"]["subtitles"]["digest"]
        if story_digest == PENDING:
            return job if state.settings.all_frames else replace(job, state="stale", reason="its lines changed")
        try:
            cache_key = [job.fingerprint, metadata["version"], story_digest, state.settings.all_frames]
            missing_count = state.scan_cache.get(cache_key, partial(_count_missing_samples, state, job))
        except RwmnError as error:
            return replace(job, state="failed", reason=str(error), error=str(error))
        return replace(job, state="stale", reason=f"it lacks {missing_count} samples") if missing_count else job

    def get_protected_settings(self, settings: Settings) -> dict[str, Any]:
        return {"fps": settings.fps, "weights": settings.weights_digest}

    def prepare_network(self, settings: Settings, hardware: Hardware) -> NetworkFactory:
        return prepare_backbone(settings, hardware.device, hardware.precision)

    def create_task(self, state: CacheState, job: Job, writer: ShardWriter, get_network: NetworkGetter) -> TaskCall:
        story = _read_subtitles(state, job.key)
        movie = state.get_movie(job.key)
        story_name = str(movie.stories.get("subtitles", job.key))
        clips = select_clips(movie.media_files, job.settings[MEDIA_SETTING])
        return partial(extract_frames, writer, clips, story, story_name, get_network)


def _read_subtitles(state: CacheState, key: str) -> Story | None:
    """Return the story whose lines select the samples, or None with --all-frames."""
    return None if state.settings.all_frames else state.read_story(key, "subtitles")


def _count_missing_samples(state: CacheState, job: Job) -> int:
    story = _read_subtitles(state, job.key)
    fps = state.settings.fps
    with open_shard(state.cache / job.stored_shard, verify=False) as shard:
        required_samples = _list_story_samples(story, shard["coverage"][:], fps)
        return len(np.setdiff1d(required_samples, to_sample_index(shard["time"][:], fps)))


def _list_story_samples(story: Story | None, spans: Sequence[Span], fps: float) -> np.ndarray:
    """Return the samples in `spans` that the lines of `story` need, or all of them if `story` is None."""
    samples = list_samples(spans, fps)
    return samples if story is None else list_required_samples(story, samples, fps)


def extract_frames(
    writer: ShardWriter,
    clips: dict[str, MediaFile],
    story: Story | None,
    story_name: str,
    get_pool: Callable[[], BackbonePool],
) -> None:
    """Add the missing samples to a movie's shard. `clips` are the videos on disk, by clip ID."""
    builder = _ShardBuilder(writer, clips, story, story_name, get_pool())
    stored_precision = builder.load_reusable_rows()
    precision = stored_precision or builder.select_new_precision()
    builder.complete_shard(precision)


class _ShardBuilder:
    """The state of one movie's extraction. `extract_frames` calls the public methods in order."""

    def __init__(
        self, writer: ShardWriter, clips: dict[str, MediaFile], story: Story | None, story_name: str, pool: BackbonePool
    ) -> None:
        self._writer = writer
        self._clips = clips
        self._story = story
        self._story_name = story_name
        self._pool = pool
        self._fps = writer.settings["fps"]
        self._clip_ids = list(writer.settings[MEDIA_SETTING])  # including the deleted clips
        self._reader = MovieFrameReader(clips, len(self._clip_ids), self._fps, pool.preprocessing, pool.decoders)
        self._feature_cache: FeatureCache = {}
        self._files: list[StoredRows] = []  # the existing shard and the checkpoints whose rows will be merged
        self._stored_spans: dict[str, Span] = {}
        self._outdated_samples: list[int] = []  # to compute again, even if no line needs them
        self._decoding_version = FORMAT

    def load_reusable_rows(self) -> Precision | None:
        """Load the reusable rows of the existing shard and its checkpoints, and return their precision, if any."""
        files = list(load_stored_rows(self._writer))
        self._stored_spans = {clip_id: span for rows in files for clip_id, span in rows.spans.items()}
        if set(self._clip_ids) - self._stored_spans.keys() - self._clips.keys():
            raise RwmnError(
                f"{self._writer.path} must be computed again, but its video has been deleted. Restore the video."
            )
        files = [rows for rows in files if len(get_stored_samples([rows]))]
        precisions = [Precision.from_attributes(rows.attributes) for rows in files]
        precision = find_stored_precision(precisions, self._writer, self._pool)
        self._files = [rows for rows, stored in zip(files, precisions, strict=True) if stored == precision]
        self._upgrade_decoding_version()
        return precision

    def select_new_precision(self) -> Precision:
        """Select the precision of a shard without rows, validating int8 on some of its frames if necessary."""
        samples = self._find_missing_samples()
        if not len(samples):
            return Precision("")  # no line needs a sample
        frames: list[np.ndarray] = []
        validation_count = 0
        if self._pool.needs_validation:
            frames, validation_count = _decode_validation_frames(self._reader, samples)
        return select_precision(self._pool, frames, validation_count, self._feature_cache)

    def complete_shard(self, precision: Precision) -> None:
        """Embed the missing samples into checkpoints, and merge all rows into the shard."""
        # This repeats after a clip fails to decode, because another clip may overlap it.
        while len(samples := self._find_missing_samples()):
            with closing(self._reader.read_frames(samples)) as indexed_frames:
                precision_name = resolve_precision(precision, self._writer, self._pool)
                batches = self._pool.embed(indexed_frames, precision_name, self._feature_cache)
                self._files += _write_checkpoints(self._writer, batches, len(samples), self._get_spans(), precision)

        notes = filter(None, [precision.note, *map(format_clip_error, self._reader.errors.values())])
        attributes = precision.to_attributes() | {
            "decoding": self._decoding_version,
            "note": escape_control_characters("\n".join(notes)),
        }
        merge_rows(self._writer, self._files, list(self._get_spans().values()), self._pool.width, attributes)
        self._writer.delete_checkpoints()

    def _get_spans(self) -> dict[str, Span]:
        """Return the span of each clip, by clip ID. A deleted clip keeps its stored span."""
        spans = self._stored_spans | self._reader.spans
        return {clip_id: spans[clip_id] for clip_id in self._clip_ids}

    def _find_missing_samples(self) -> np.ndarray:
        """Return the required and the outdated samples that have no row. Raise if their video has been deleted."""
        decodable_samples = list_samples([EMPTY_SPAN, *self._reader.spans.values()], self._fps)
        outdated_samples = decodable_samples[np.isin(decodable_samples, self._outdated_samples)]
        required_samples = _list_story_samples(self._story, list(self._get_spans().values()), self._fps)
        missing_samples = np.setdiff1d(np.union1d(required_samples, outdated_samples), get_stored_samples(self._files))
        if unavailable_count := len(np.setdiff1d(missing_samples, decodable_samples)):
            raise RwmnError(
                f"{self._story_name}: needs {unavailable_count} new samples from a video that has been deleted. "
                "Restore it."
            )
        return missing_samples

    def _upgrade_decoding_version(self) -> None:
        """If a shard of an earlier format is gaining rows, discard those that the current decoder would change."""
        self._decoding_version = min((rows.decoding_version for rows in self._files), default=FORMAT)
        was_interrupted = len(self._files) > 1  # checkpoints beside the shard
        if self._decoding_version < FORMAT and (was_interrupted or len(self._find_missing_samples())):
            self._outdated_samples = _discard_outdated_rows(self._files, self._clips, self._fps)
            if len(self._clips) == len(self._clip_ids):
                self._decoding_version = FORMAT


def _discard_outdated_rows(files: list[StoredRows], clips: dict[str, MediaFile], fps: float) -> list[int]:
    """Discard the rows of each clip that an earlier format decoded differently, and return their samples."""
    discarded_samples = []
    for rows in files:
        for clip_id, span in rows.spans.items():
            clip = clips.get(clip_id)
            if rows.decoding_version < FORMAT and clip and not clip.frame_rate:
                with suppress(RwmnError):  # decoding reports a damaged clip, if it needs that clip
                    if describe_decoding_change(clip.path, rows.decoding_version):
                        discarded_samples += rows.discard_span(span, fps).tolist()
    return discarded_samples


def _decode_validation_frames(reader: MovieFrameReader, samples: np.ndarray) -> tuple[list[np.ndarray], int]:
    """Return the candidate frames for the validation of int8, and how many of them to validate."""
    if not reader.is_seekable:
        samples = samples[:MAX_UNSEEKABLE_SAMPLES]
    validation_count = count_validation_frames(len(samples) * reader.distinct_fraction)
    if len(samples) > MAX_PREFETCHED_SAMPLES:
        return reader.prefetch_frames(samples[select_evenly_spaced(len(samples), validation_count)]), validation_count
    frames = reader.prefetch_frames(samples)
    release_worker_slot()  # decoding is complete, so the next movie can start and share batches with this one
    return frames, validation_count


def _write_checkpoints(
    writer: ShardWriter, batches: FeatureBatches, sample_count: int, spans: dict[str, Span], precision: Precision
) -> list[StoredRows]:
    """Write `batches`, which have `sample_count` rows in all, to checkpoints. On an error, save the rows so far."""
    checkpoints = []
    pending_features: dict[int, np.ndarray] = {}
    last_write_time = time.monotonic()
    try:
        for samples, features in batches:
            pending_features.update(zip(samples, features, strict=True))
            report_progress(len(samples) / sample_count)
            if len(pending_features) >= CHECKPOINT_ROWS or time.monotonic() - last_write_time > CHECKPOINT_SECONDS:
                completed_features = pending_features
                pending_features = {}
                checkpoints.append(write_checkpoint(writer, completed_features, spans, precision.to_attributes()))
                last_write_time = time.monotonic()
    finally:
        if pending_features:
            checkpoints.append(write_checkpoint(writer, pending_features, spans, precision.to_attributes()))
    return checkpoints


STAGE = FramesStage()
