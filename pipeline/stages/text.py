"""The `text` stage: a story's lines, and their word vectors summed under position encoding."""

from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from threading import Lock

import numpy as np

from pipeline.cache.format import get_text_shard, get_vectors_shard
from pipeline.cache.reader import read_word_vectors
from pipeline.cache.shards import ShardWriter, open_shard, write_story
from pipeline.records import FACTS, Story
from pipeline.stages.base import Job, JobsByShard, NetworkGetter, Stage, TaskCall
from pipeline.stages.state import CacheState
from pipeline.text.sentences import WordVectors, tokenize

_vectors_lock = Lock()  # so that concurrent tasks load the vectors once


class TextStage(Stage):
    name = "text"
    directory = "text"
    dependencies = ("vectors",)

    def list_jobs(self, state: CacheState, upstream: JobsByShard) -> Iterator[Job]:
        for key, entry in state.entries.items():
            for source, story in entry["stories"].items():
                settings = {"story": story.get("digest")}
                input_shards: tuple[str, ...] = ()
                if source != FACTS:
                    vectors_shard = get_vectors_shard(state.settings.get_vectors_name(source))
                    settings["vectors"] = upstream[vectors_shard].fingerprint
                    input_shards = (vectors_shard,)
                shard = get_text_shard(source, key)
                yield Job(key, shard, settings, input_shards, source=source, error=story.get("error"))

    def create_task(self, state: CacheState, job: Job, writer: ShardWriter, get_network: NetworkGetter) -> TaskCall:
        vectors_path = state.cache / job.input_shards[0] if job.input_shards else None
        return partial(encode_story, writer, state.read_story(job.key, job.source), vectors_path)


def encode_story(writer: ShardWriter, story: Story, vectors_path: Path | None) -> None:
    """Write `story` and its sentence vectors. Without `vectors_path`, as for bAbI, write only its lines."""
    with writer.open_shard() as shard:
        write_story(shard, story)
        if vectors_path:
            with _vectors_lock:
                vectors = _load_word_vectors(vectors_path, writer.settings["vectors"])
            sentences = [tokenize(line) for line in story.lines]
            shard["sentences"] = vectors.encode(sentences)
            shard["word_ids"] = vectors.get_ids([word for words in sentences for word in words])
            shard["lengths"] = np.array([len(words) for words in sentences], np.int32)


@lru_cache(maxsize=2)
def _load_word_vectors(path: Path, _fingerprint: str) -> WordVectors:
    with open_shard(path) as shard:
        return read_word_vectors(shard)


STAGE = TextStage()
