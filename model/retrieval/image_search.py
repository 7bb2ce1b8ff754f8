"""Searching a cache's keyframes by a text description."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from model.retrieval.hits import KEYFRAME_SOURCE, Hit, Moment, are_close_in_time, merge_matches
from model.retrieval.text_search import format_index_command, format_movie_keys
from pipeline.cache.format import get_pictures_shard
from pipeline.cache.reader import Cache
from pipeline.errors import RwmnError
from pipeline.records import Story

# Text-to-image cosine similarities, calibrated for SigLIP.
MATCH_THRESHOLD = 0.05
FULL_SCORE_SIMILARITY = 0.18
# Gibberish is slightly similar to every image, so a query that resembles it gets a higher threshold.
GIBBERISH_TEXTS = ("xkqz vrbn tplw", "gorbl wump fneep")
MIN_GIBBERISH_SIMILARITY = 0.76
GIBBERISH_MATCH_THRESHOLD = 0.072
# A description often covers several shots, so each embedding is blended with the mean of those around it.
CONTEXT_SECONDS = 30.0  # on each side
CONTEXT_WEIGHT = 0.5
CANDIDATES_PER_HIT = 100
MAX_CACHED_STORIES = 64


class Shots(NamedTuple):
    """The shots of one movie, each with the embedding of its keyframe."""

    start: np.ndarray  # (shots,)
    end: np.ndarray  # (shots,)
    embeddings: np.ndarray  # (shots, dimension)


class ImageSearcher:
    """Searches the keyframes of the movies `keys` (default: all). Shards are read lazily."""

    def __init__(self, cache: Cache, keys: Sequence[str] = ()) -> None:
        manifest = cache.manifest
        self.cache = cache
        self.notes: list[str] = []
        self.video_keys = sorted(key for key in keys or manifest.movies if manifest.movies[key]["video_digests"])
        self.indexed_keys = [key for key in self.video_keys if get_pictures_shard(key) in manifest.shards]
        self._get_shot_spans = lru_cache(None)(self._read_shot_spans)
        self._get_subtitles = lru_cache(MAX_CACHED_STORIES)(self._read_subtitles)

    def find_keyframe_at(self, key: str, seconds: float) -> int | None:
        """Return the keyframe index of the shot that plays at `seconds`, or None if there is none."""
        start, end = self._get_shot_spans(key)
        rows = np.flatnonzero((start <= seconds) & (seconds < end))
        return int(rows[0]) if len(rows) else None

    def find_hits(self, queries: Sequence[str], max_hits: int, device: str, is_required: bool) -> Iterator[list[Hit]]:
        """Return the best hits for each query, by descending score. If `is_required`, raise without keyframes."""
        shots_by_key = self._read_shots()
        command = format_index_command(self.cache)
        if is_required and not shots_by_key:
            reason = f"{command} would add them" if self.video_keys else "there is no video"
            raise RwmnError(f"{self.cache.path} has no pictures to search: {reason}.")
        skipped_keys = [key for key in self.video_keys if key not in shots_by_key]
        if skipped_keys:
            self.notes.append(
                f"No pictures of {format_movie_keys(skipped_keys)} were searched. {command} would add them."
            )
        if not shots_by_key:
            return ([] for _ in queries)

        index = _KeyframeIndex(shots_by_key)
        query_vectors, thresholds = self._embed_queries(queries, device)
        return (
            [self._attach_subtitle(hit) for hit in index.find_hits(query_vector, threshold, max_hits)]
            for query_vector, threshold in zip(query_vectors, thresholds, strict=True)
        )

    def _embed_queries(self, queries: Sequence[str], device: str) -> tuple[np.ndarray, np.ndarray]:
        """Return each query's embedding, and the minimum similarity of a keyframe that matches it."""
        from pipeline.encoders.image_text import embed_texts

        model_name = str(self.cache.settings.pictures)
        weights_digest = self.cache.settings.pictures_digest
        query_vectors = embed_texts(model_name, queries, weights_digest, device)  # (queries, dimension)
        gibberish_vector = embed_texts(model_name, GIBBERISH_TEXTS, weights_digest, device).sum(0)
        is_gibberish = query_vectors @ gibberish_vector > MIN_GIBBERISH_SIMILARITY * np.linalg.norm(gibberish_vector)
        return query_vectors, np.where(is_gibberish, GIBBERISH_MATCH_THRESHOLD, MATCH_THRESHOLD)

    def _attach_subtitle(self, hit: Hit) -> Hit:
        """Set the text of `hit` to the subtitle that overlaps its shot longest, and return `hit`."""
        story = self._get_subtitles(hit.movie)
        overlaps = np.minimum(story.end, hit.end) - np.maximum(story.start, hit.start)
        rows = [row for row in np.flatnonzero(overlaps > 0).tolist() if story.lines[row]]
        if rows:
            hit.text = story.lines[max(rows, key=lambda row: overlaps[row])]
        return hit

    def _read_shots(self) -> dict[str, Shots]:
        """Return the shots of each movie whose shard is up to date and intact."""
        shots_by_key = {}
        for key in self.indexed_keys:
            with suppress(RwmnError), self.cache.open_shard(get_pictures_shard(key)) as shard:
                embeddings = _blend_with_context(shard["vectors"][:], shard["time"][:])
                shots_by_key[key] = Shots(shard["start"][:], shard["end"][:], embeddings)
        return shots_by_key

    def _read_shot_spans(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        try:
            with self.cache.open_shard(get_pictures_shard(key)) as shard:
                return shard["start"][:], shard["end"][:]
        except RwmnError:
            return np.empty(0), np.empty(0)

    def _read_subtitles(self, key: str) -> Story:
        try:
            return self.cache.read_story("subtitles", key)
        except RwmnError:
            return Story([], [], [])


class _KeyframeIndex:
    """The concatenated shots of several movies. Shapes: n shots, d embedding dimensions."""

    def __init__(self, shots_by_key: dict[str, Shots]) -> None:
        movies = shots_by_key.values()
        self.keys = list(shots_by_key)
        self.movie_indices = np.arange(len(movies)).repeat([len(shots.start) for shots in movies])  # (n,)
        self.start = np.concatenate([shots.start for shots in movies])  # (n,)
        self.end = np.concatenate([shots.end for shots in movies])  # (n,)
        self.embeddings = np.concatenate([shots.embeddings for shots in movies])  # (n, d)

    def find_hits(self, query_vector: np.ndarray, threshold: float, max_hits: int) -> Iterator[Hit]:
        similarities = self.embeddings @ query_vector.astype(np.float32)  # (n,)
        candidate_count = min(len(similarities), CANDIDATES_PER_HIT * max_hits)
        rows = np.sort(similarities.argpartition(-candidate_count)[-candidate_count:])
        rows = rows[similarities[rows] >= threshold]
        for best_row, hit_rows in islice(merge_matches(rows, similarities[rows], self._can_merge), max_hits):
            yield self._create_hit(similarities, best_row, hit_rows)

    def _can_merge(self, best_row: int, edge_row: int, row: int) -> bool:
        is_same_movie = self.movie_indices[row] == self.movie_indices[best_row]
        return is_same_movie and are_close_in_time(self.start, self.end, best_row, edge_row, row)

    def _create_hit(self, similarities: np.ndarray, best_row: int, rows: list[int]) -> Hit:
        scores = (similarities[rows] / FULL_SCORE_SIMILARITY).clip(0, 1)
        moments = [
            Moment.from_values(self.start[row], self.end[row], "", score)
            for row, score in zip(rows, scores, strict=True)
        ]
        movie_index = self.movie_indices[best_row]
        hit = Hit.from_moments(self.keys[movie_index], KEYFRAME_SOURCE, moments, rows.index(best_row))
        hit.picture = best_row - int(self.movie_indices.searchsorted(movie_index))
        return hit


def _blend_with_context(embeddings: np.ndarray, timestamps: np.ndarray) -> np.ndarray:
    """Return each embedding blended with the normalized mean of those within `CONTEXT_SECONDS` of it."""
    prefix_sums = np.cumulative_sum(embeddings, axis=0, dtype=np.float32, include_initial=True)
    window_starts = timestamps.searchsorted(timestamps - CONTEXT_SECONDS)
    window_ends = timestamps.searchsorted(timestamps + CONTEXT_SECONDS, "right")
    context = prefix_sums[window_ends] - prefix_sums[window_starts]  # (shots, dimension)
    context /= np.linalg.norm(context, axis=1, keepdims=True)
    return (1 - CONTEXT_WEIGHT) * embeddings.astype(np.float32) + CONTEXT_WEIGHT * context
