"""Searching the lines of a cache's stories."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path

from model.retrieval.hits import Hit, Moment, are_close_in_time, merge_matches
from model.retrieval.line_ranking import LineRanker
from pipeline.cache.format import MANIFEST_FILE
from pipeline.cache.manifest import StoryMetadata
from pipeline.cache.reader import Cache
from pipeline.cache.word_index import SEARCH_SHARD, IndexedStory, WordIndex
from pipeline.encoders.sentence import load_query_encoder
from pipeline.errors import RwmnError
from pipeline.records import SOURCES, TIMED_SOURCES
from pipeline.runtime.messages import abbreviate_list
from pipeline.text.sentences import tokenize

# A line of a plot or script is self-contained, so a neighbour with this fraction of its score is a separate hit.
MAX_NEIGHBOUR_SCORE_RATIO = 0.8
MAX_QUERY_CHARACTERS = 5000
MAX_LISTED_KEYS = 3
MAX_UNINDEXED_LINES = 20_000  # above this, a note recommends the stored index


class TextSearcher:
    """Searches the movies `keys` (default: all) in `source` (default: all). Stale stories are skipped, with a note."""

    def __init__(self, cache: Cache, keys: Sequence[str] = (), source: str | None = None) -> None:
        if source and source not in SOURCES:
            raise RwmnError(f"--source {source}: expected one of {', '.join(SOURCES)}")
        self.cache = cache
        self._requested_keys = keys
        self._requested_source = source
        self._keys = keys or list(cache.manifest.movies)
        self._sources = [source] if source else SOURCES
        self._unreadable_keys: list[str] = []
        self._unencoded_keys: list[str] = []

        settings = cache.settings
        stories = [
            (key, story_source)
            for key in sorted(self._keys)
            for story_source in self._sources
            if self._get_metadata(key, story_source).get("has_words")
        ]
        # Indexing a few movies is faster than verifying the stored index, and gives an IDF specific to them.
        stored_index = self._load_stored_index() if stories and not keys else None
        if stored_index is None:
            self.index = WordIndex.build(self._read_stories(stories), settings.language)
        else:
            self.index = stored_index

        encoder = None
        if self.index.vectors.shape[1] > 0:
            encoder = load_query_encoder(str(settings.encoder), settings.encoder_digest)
        self.ranker = LineRanker(self.index, settings.language, encoder, self._sources)
        self.notes = list(self._generate_notes(has_stored_index=stored_index is not None))

    def require_lines(self) -> None:
        """Raise if there are no lines to search."""
        if not self.ranker.line_count:
            scope = format_movie_keys(self._requested_keys) or self.cache.path
            message = f"{scope} has no {self._requested_source or 'lines'} to search."
            raise RwmnError(" ".join([message, *self.notes]))

    def find_hits(self, query: str, max_hits: int) -> list[Hit]:
        """Return the best hits for `query`, by descending score."""
        rows, scores = self.ranker.find_matches(query, max_hits)
        score_by_row = dict(zip(rows.tolist(), scores.tolist(), strict=True))
        groups = merge_matches(rows, scores, partial(self._can_merge, score_by_row))
        return [self._create_hit(score_by_row, best_row, hit_rows) for best_row, hit_rows in islice(groups, max_hits)]

    def _can_merge(self, score_by_row: dict[int, float], best_row: int, edge_row: int, row: int) -> bool:
        story_index = self.index.get_story_index(best_row)
        if self.index.get_story_index(row) != story_index:
            return False
        if self.index.sources[story_index] in TIMED_SOURCES:
            return are_close_in_time(self.index.start, self.index.end, best_row, edge_row, row)
        is_adjacent = abs(row - best_row) == 1
        return is_adjacent and score_by_row[row] < MAX_NEIGHBOUR_SCORE_RATIO * score_by_row[best_row]

    def _create_hit(self, score_by_row: dict[int, float], best_row: int, rows: list[int]) -> Hit:
        index = self.index
        moments = [
            Moment.from_values(index.start[row], index.end[row], index.get_line(row), score_by_row[row]) for row in rows
        ]
        story_index = index.get_story_index(best_row)
        return Hit.from_moments(index.keys[story_index], index.sources[story_index], moments, rows.index(best_row))

    def _get_metadata(self, key: str, source: str) -> StoryMetadata:
        return self.cache.manifest.movies[key]["stories"].get(source, {})

    def _load_stored_index(self) -> WordIndex | None:
        """Return the index of the `search` stage, or None if it is missing, stale or damaged."""
        try:
            with self.cache.open_shard(SEARCH_SHARD) as shard:
                return WordIndex.from_shard(shard)
        except RwmnError:
            return None

    def _read_stories(self, stories: Iterable[tuple[str, str]]) -> Iterator[IndexedStory]:
        """Yield each readable (key, source) of `stories`, and record the keys that lack a story or embeddings."""
        for key, source in stories:
            try:
                story = self.cache.read_story(source, key)
            except RwmnError:
                self._unreadable_keys.append(key)
                continue
            try:
                embeddings = self.cache.read_sentence_embeddings(source, key)
            except RwmnError:
                embeddings = {}
            if not embeddings:
                self._unencoded_keys.append(key)
            yield key, source, story, embeddings

    def _generate_notes(self, has_stored_index: bool) -> Iterator[str]:
        """Yield a note on each limitation of this search, with the command that removes it."""
        command = format_index_command(self.cache)
        failed_keys = [
            key for key in self._keys if any("error" in self._get_metadata(key, source) for source in self._sources)
        ]
        skipped_keys = failed_keys + self._unreadable_keys
        if skipped_keys:
            yield (
                f"Skipped, because their lines are not ready: {format_movie_keys(skipped_keys)}. "
                f"{command} rebuilds them or reports the cause."
            )

        untranscribed_keys = [key for key in self._keys if self._get_metadata(key, "subtitles").get("needs_transcript")]
        if untranscribed_keys and "subtitles" in self._sources and not self.cache.settings.speech:
            yield f"No words in {format_movie_keys(untranscribed_keys)}. {command} would transcribe any speech."

        if self._unencoded_keys:
            scope = f" in {format_movie_keys(self._unencoded_keys)}" if self.ranker.encoder else ""
            yield f"Only words were matched{scope}, not meaning. {command} would add sentence embeddings."

        if not has_stored_index and not self._requested_keys and len(self.index) > MAX_UNINDEXED_LINES:
            yield f"Every story was read for this search. {command} would store an index, which is faster."


def open_cache(path: str | Path) -> Cache:
    """Return the cache at `path`. It is reused until its manifest changes, so that no shard is verified twice."""
    manifest_path = Path(path, MANIFEST_FILE).absolute()
    manifest_version = None
    if manifest_path.is_file():
        status = manifest_path.stat()
        manifest_version = (status.st_ino, status.st_ctime_ns)
    return _open_cache_once(Path(path), manifest_path, manifest_version)


@lru_cache(maxsize=1)
def _open_cache_once(path: Path, manifest_path: Path, manifest_version: tuple[int, int] | None) -> Cache:
    """`manifest_path` and `manifest_version` are only part of the memoization key."""
    return Cache(path)


def normalize_query(text: str, name: str, needs_words: bool = True) -> str:
    """Validate `text`, and return it with whitespace collapsed and lone surrogates replaced. Errors call it `name`."""
    if len(text) > MAX_QUERY_CHARACTERS:
        raise RwmnError(f"{name} is past the limit of {MAX_QUERY_CHARACTERS:,} characters.")
    if needs_words and not tokenize(text):
        raise RwmnError(f"{name} has no words.")
    return " ".join(text.encode(errors="replace").decode().split())


def format_movie_keys(keys: Iterable[str]) -> str:
    return abbreviate_list(keys, MAX_LISTED_KEYS)


def format_index_command(cache: Cache) -> str:
    return f"`rwmn-cli index --cache {shlex.quote(str(cache.path))}`"
