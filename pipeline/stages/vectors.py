"""The `vectors` stage: word vectors that are trained on a story source, or read from a file."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from pipeline.cache.format import PENDING, get_vectors_shard
from pipeline.cache.manifest import Settings
from pipeline.cache.shards import ShardWriter, write_strings
from pipeline.encoders.word2vec import locate_vector_file, train_word2vec
from pipeline.errors import RwmnError
from pipeline.records import SOURCES
from pipeline.runtime.digests import compute_digest
from pipeline.stages.base import Job, JobsByShard, NetworkGetter, Stage, TaskCall
from pipeline.stages.state import CacheState, Hardware
from pipeline.text.vector_files import read_vectors

# The training cost of a line, relative to one of dialogue. A long sentence has many more word pairs.
LINE_COSTS = {"plot": 8}
VALIDATED_WORD_COUNT = 100  # of a vector file, before any job starts


class VectorsStage(Stage):
    name = "vectors"
    directory = "vectors"
    is_shared = True
    is_expensive = True
    triggers_replan = True

    def list_jobs(self, state: CacheState, upstream: JobsByShard) -> Iterator[Job]:
        if state.settings.vectors == "plots" and not _list_keys_with_words(state, "plot"):
            raise RwmnError("--vectors plots: the data set has no plots. Use --vectors own, or a file.")
        sources = [source for source in SOURCES if any(source in entry["stories"] for entry in state.entries.values())]
        for name in dict.fromkeys(map(state.settings.get_vectors_name, sources)):
            keys = _list_keys_with_words(state, name)
            line_count = sum(state.entries[key]["stories"][name]["lines"] for key in keys)
            settings = {"stories": len(keys)} if name in SOURCES else {}
            yield Job(name, get_vectors_shard(name), settings, size=1 + line_count * LINE_COSTS.get(name, 1))

    def check_job(self, state: CacheState, job: Job) -> Job:
        """Keep stored vectors, on which runs depend, until their file changes or their source has doubled."""
        stored = state.shards.get(job.shard)
        stored_settings = stored["settings"] if stored else {}
        if job.key == "file":  # the file may be deleted once it has been read
            path = Path(state.settings.vectors)
            digest = state.scan_cache.get_file_digest(path) if path.is_file() else stored_settings.get("file")
            job = replace(job, settings={"file": digest})
        if not stored or not stored["fingerprint"]:
            return replace(job, fingerprint=PENDING)

        story_count = job.settings.get("stories", 0)
        stored_story_count = stored_settings.get("stories", 0)
        reason = ""
        if job.settings.get("file") != stored_settings.get("file"):
            reason = "the vector file changed"
        elif not state.settings.keep_vectors and story_count >= max(1, 2 * stored_story_count):
            reason = f"the source has doubled, from {stored_story_count} stories to {story_count}"
        return replace(
            job,
            fingerprint=stored["fingerprint"],
            state="stale" if reason else "done",
            reason=reason,
            is_usable_when_stale=True,
            note=(
                f"The {job.key} vectors are computed again ({reason or '--force'}). "
                "Runs on other vectors must be trained again."
            ),
        )

    def prepare_network(self, settings: Settings, hardware: Hardware) -> None:
        if settings.vectors not in ("own", "plots"):
            read_vectors(locate_vector_file(settings.vectors), limit=VALIDATED_WORD_COUNT)

    def create_task(self, state: CacheState, job: Job, writer: ShardWriter, get_network: NetworkGetter) -> TaskCall:
        if job.key not in SOURCES:
            return partial(import_vectors, writer, locate_vector_file(state.settings.vectors))
        keys = _list_keys_with_words(state, job.key)
        return partial(train_vectors, writer, [line for key in keys for line in state.read_story(key, job.key).lines])


def import_vectors(writer: ShardWriter, path: Path) -> None:
    _write_vectors(writer, *read_vectors(path))


def train_vectors(writer: ShardWriter, lines: Sequence[str]) -> None:
    _write_vectors(writer, *train_word2vec(lines))


def _write_vectors(writer: ShardWriter, words: list[str], counts: np.ndarray, vectors: np.ndarray) -> None:
    # Training may differ between machines, so later shards depend on the result, not on the corpus.
    with replace(writer, fingerprint=compute_digest(words, counts, vectors)).open_shard() as shard:
        write_strings(shard, "words", words)
        shard["counts"] = counts.astype(np.int64)
        shard["vectors"] = vectors


def _list_keys_with_words(state: CacheState, source: str) -> list[str]:
    return [key for key, entry in state.entries.items() if entry["stories"].get(source, {}).get("has_words")]


STAGE = VectorsStage()
