"""The scanned state of a data set and its cache, from which a plan is built."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pipeline.cache.format import get_text_shard
from pipeline.cache.inventory import ScanCache, ShardMetadata
from pipeline.cache.manifest import MovieEntry, Settings, StoryMetadata, get_media_digests
from pipeline.cache.reader import read_shard_story
from pipeline.cache.shards import open_shard
from pipeline.errors import RwmnError
from pipeline.records import BabiTask, Movie, Question, StillImage, Story
from pipeline.runtime.digests import compute_digest
from pipeline.text.sentences import tokenize
from pipeline.text.stories import read_story


@dataclass(frozen=True)
class Hardware:
    """The options that affect how shards are computed, but not their fingerprints."""

    device: str
    precision: str


@dataclass(frozen=True)
class CacheState:
    """Describes content by digests. Only `read_story` reads any, and no method writes."""

    cache: Path
    settings: Settings
    hardware: Hardware
    entries: dict[str, MovieEntry]  # of every movie
    movies: dict[str, Movie | BabiTask | StillImage]  # those whose data set was read in this run
    questions: dict[str, list[Question]]  # by movie key
    shards: dict[str, ShardMetadata]  # of the shards on disk, by path relative to the cache
    scan_cache: ScanCache
    parsed_stories: dict[tuple[str, str], Story]  # those that the scan had to parse, by (digest, source)

    @cached_property
    def shards_by_fingerprint(self) -> dict[str | None, str]:
        return {metadata["fingerprint"]: shard for shard, metadata in self.shards.items()}

    def get_movie(self, key: str) -> Movie:
        """Return the movie's files. It has none if its data set was not read."""
        movie = self.movies.get(key)
        return movie if isinstance(movie, Movie) else Movie(key, key)

    def list_shards(self, directory: str) -> dict[str, str]:
        """Map each shard that rwmn wrote under `directory` to its name there, which is usually a movie key."""
        prefix = f"{directory}/"
        return {
            shard: shard.removeprefix(prefix).removesuffix(".h5")
            for shard, metadata in self.shards.items()
            if shard.startswith(prefix) and not metadata.get("is_foreign")
        }

    def list_keys_needing_transcript(self) -> list[str]:
        """Return the keys of the movies that have audio, and no subtitles other than forced ones."""
        return [
            key
            for key, entry in self.entries.items()
            if get_media_digests(entry) and entry["stories"].get("subtitles", {}).get("needs_transcript")
        ]

    def read_story(self, key: str, source: str) -> Story:
        """Return the story that the movie's entry describes, from the cache or else from the data set."""
        metadata = self.entries[key]["stories"][source]
        if story := self.parsed_stories.get((metadata["digest"], source)):
            return story
        if shard_path := self._find_story_shard(key, source):
            with open_shard(self.cache / shard_path, verify=False) as shard:
                return read_shard_story(shard, metadata.get("forced_cues", ()))
        if key in self.movies:
            story = read_story(self.get_movie(key), source, self.settings.language, self.settings.fill_gaps).story
            if compute_digest(vars(story)) == metadata["digest"]:
                return story
        raise RwmnError(f"{key}: its {source} must be read again from the data set. Run: rwmn-cli features DATA")

    def _find_story_shard(self, key: str, source: str) -> str | None:
        """Return the text shard if it has the current story, or else the shard of the stage that generated it."""
        metadata = self.entries[key]["stories"][source]
        text_shard = get_text_shard(source, key)
        if text_shard in self.shards and self.shards[text_shard]["settings"].get("story") == metadata["digest"]:
            return text_shard
        return self.shards_by_fingerprint.get(metadata.get("shard_fingerprint", ""))


def describe_story(story: Story) -> StoryMetadata:
    return {
        "digest": compute_digest(vars(story)),
        "lines": len(story.lines),
        "has_words": any(map(tokenize, story.lines)),
        "seconds": sum(story.end) - sum(story.start),
    }
