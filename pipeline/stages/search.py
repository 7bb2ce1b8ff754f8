"""The `search` stage: every story's lines and sentence embeddings in one index, so that a search opens one file."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from pipeline.cache.format import get_encoded_shard, get_text_shard
from pipeline.cache.reader import read_embeddings_by_text, read_shard_story
from pipeline.cache.shards import ShardWriter, open_shard
from pipeline.cache.word_index import SEARCH_SHARD, IndexedStory, WordIndex
from pipeline.records import SOURCES
from pipeline.runtime.digests import compute_digest
from pipeline.runtime.progress import report_progress
from pipeline.stages.base import Job, JobsByShard, NetworkGetter, Stage, TaskCall
from pipeline.stages.state import CacheState

type StoryReference = tuple[str, str, str]  # the movie's key, the source, and the story's digest


class SearchStage(Stage):
    name = "search"
    directory = "search"
    dependencies = ("text", "encode")
    is_shared = True

    def list_jobs(self, state: CacheState, upstream: JobsByShard) -> Iterator[Job]:
        stories = _list_stories(state) if state.settings.searchable else []
        if not stories:
            return
        text_shards = [get_text_shard(source, key) for key, source, _ in stories]
        encoded_shards = [get_encoded_shard(source, key) for key, source, _ in stories]
        encoded_shards = [shard for shard in encoded_shards if shard in upstream]
        settings = {
            "story": compute_digest(stories),
            "encoder": compute_digest([upstream[shard].fingerprint for shard in encoded_shards]),
            "language": state.settings.language,
        }
        yield Job("words", SEARCH_SHARD, settings, (*text_shards, *encoded_shards))

    def create_task(self, state: CacheState, job: Job, writer: ShardWriter, get_network: NetworkGetter) -> TaskCall:
        return partial(write_index, writer, state.cache, _list_stories(state), bool(state.settings.encoder))


def write_index(writer: ShardWriter, cache: Path, stories: Sequence[StoryReference], has_embeddings: bool) -> None:
    def load_story(key: str, source: str) -> IndexedStory:
        report_progress(1 / len(stories))
        with open_shard(cache / get_text_shard(source, key), verify=False) as shard:
            story = read_shard_story(shard)
        if not has_embeddings:
            return key, source, story, {}
        with open_shard(cache / get_encoded_shard(source, key), verify=False) as shard:
            return key, source, story, read_embeddings_by_text(shard)

    index = WordIndex.build((load_story(key, source) for key, source, _ in stories), writer.settings["language"])
    with writer.open_shard() as shard:
        index.write(shard)


def _list_stories(state: CacheState) -> list[StoryReference]:
    """Return the stories that have words."""
    return [
        (key, source, entry["stories"][source]["digest"])
        for key, entry in state.entries.items()
        for source in SOURCES
        if entry["stories"].get(source, {}).get("has_words")
    ]


STAGE = SearchStage()
