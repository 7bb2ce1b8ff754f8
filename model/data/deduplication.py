"""Duplicate movies: those with a video in common, or with 80% of the shorter story's lines or word shingles."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import batched, chain, islice
from operator import or_

import numpy as np
import xxhash
from numpy.typing import DTypeLike

from model.data.shingles import Shingles, count_shingles, find_contained_stories

MIN_SHARED_PERCENT = 80
# Unrelated videos can have the same short story. Below these sizes, a match across different videos is ignored.
MIN_DISTINCTIVE_LINE_COUNT = 10
MIN_DISTINCTIVE_SHINGLE_COUNT = 60  # about the word count of 10 lines
TEXT_HASH_DTYPE = np.dtype("<i8")

type Hashes = bytes  # a sorted array of distinct hashes; a set would take twenty times the memory
# Identifies a movie under any key: the hashes of its videos, then the hashes of each story's lines.
type Signature = tuple[Hashes, ...]
# Two lists of movie indices. Each movie of one list is a duplicate of each movie of the other.
type DuplicateGroups = tuple[list[int], list[int]]


def hash_texts(texts: Iterable[str]) -> Hashes:
    """Return the 63-bit hash of each distinct, non-empty string in `texts`."""
    values = {xxhash.xxh3_64_intdigest(text.encode(errors="replace")) >> 1 for text in texts if text}
    return np.array(sorted(values), TEXT_HASH_DTYPE).tobytes()


def pack_hashes(movies: Iterable[tuple[bytes, ...]], dtype: DTypeLike = TEXT_HASH_DTYPE) -> dict[str, np.ndarray]:
    """Return the signatures or shingles of `movies` for storage: the concatenated arrays, and their end offsets."""
    arrays = [np.frombuffer(buffer, dtype) for buffer in chain.from_iterable(movies)]
    return {"hashes": np.concatenate(arrays), "ends": np.cumsum([len(array) for array in arrays])}


def unpack_hashes(values: np.ndarray, end_offsets: np.ndarray, arrays_per_movie: int) -> list[tuple[bytes, ...]]:
    """Return the tuples that `pack_hashes` received."""
    buffers = (array.tobytes() for array in np.split(values, end_offsets[:-1]))
    return list(batched(buffers, arrays_per_movie, strict=True))


def propagate_to_duplicates(
    signatures: Sequence[Signature], bitmasks: Sequence[int], shingles: Sequence[Sequence[Shingles]] = ()
) -> list[int]:
    """Return each movie's bitmask, ORed with those of its duplicates. Duplication is not transitive."""
    merged_bitmasks = list(bitmasks)
    duplicates = chain(
        _find_video_duplicates(signatures),
        _find_line_duplicates(signatures),
        _find_shingle_duplicates(signatures, shingles),
    )
    for first, second in duplicates:
        for sources, destinations in ((first, second), (second, first)):
            source_bitmask = reduce(or_, (bitmasks[movie] for movie in sources))
            for movie in destinations:
                merged_bitmasks[movie] |= source_bitmask
    return merged_bitmasks


def _find_video_duplicates(signatures: Sequence[Signature]) -> Iterator[DuplicateGroups]:
    movies_by_video = defaultdict(list)
    for movie, signature in enumerate(signatures):
        for video_hash in _to_array(signature[0]).tolist():
            movies_by_video[video_hash].append(movie)
    for movies in movies_by_video.values():
        yield movies, movies


def _find_line_duplicates(signatures: Sequence[Signature]) -> Iterator[DuplicateGroups]:
    movies_by_story = _group_movies_by_story(signature[1:] for signature in signatures)
    videos_by_story = {story: _get_videos(signatures, movies) for story, movies in movies_by_story.items()}
    for story, containers in _find_line_containers(list(movies_by_story)):
        # Two videos per container decide the test below, and a common story can have thousands.
        videos = {video for container in containers for video in islice(videos_by_story[container], 2)}
        if len(_to_array(story)) >= MIN_DISTINCTIVE_LINE_COUNT or len(videos) < 2:
            for container in containers:
                yield movies_by_story[story], movies_by_story[container]


def _find_shingle_duplicates(
    signatures: Sequence[Signature], shingles: Sequence[Sequence[Shingles]]
) -> Iterator[DuplicateGroups]:
    movies_by_story = _group_movies_by_story(shingles)
    for story, containers in find_contained_stories(list(movies_by_story)):
        movies = [movie for container in containers for movie in movies_by_story[container]]
        if count_shingles(story) >= MIN_DISTINCTIVE_SHINGLE_COUNT or len(_get_videos(signatures, movies)) < 2:
            yield movies_by_story[story], movies


def _find_line_containers(stories: Sequence[Hashes]) -> Iterator[tuple[Hashes, list[Hashes]]]:
    """Yield each story with its containers: itself, and those at least as long with MIN_SHARED_PERCENT of its lines."""
    if not stories:
        return
    line_hashes = [_to_array(story) for story in stories]
    sorted_hashes = np.sort(np.concatenate(line_hashes))
    is_repeat = sorted_hashes[1:] == sorted_hashes[:-1]
    repeat_counts = Counter(sorted_hashes[1:][is_repeat].tolist())
    # For each story, its lines that also occur in another story.
    shared_lines = [repeat_counts.keys() & story_hashes.tolist() for story_hashes in line_hashes]
    stories_by_line = defaultdict(list)
    for index, lines in enumerate(shared_lines):
        for line in lines:
            stories_by_line[line].append(index)

    for index, lines in enumerate(shared_lines):
        line_count = len(line_hashes[index])
        required_count = math.ceil(line_count * MIN_SHARED_PERCENT / 100)
        # Prefix filtering: a container has at least one of any `prefix_length` lines, and rare lines match few stories.
        prefix_length = max(0, len(lines) - required_count + 1)
        rarest_lines = sorted(lines, key=repeat_counts.__getitem__)[:prefix_length]
        candidates = set().union(*(stories_by_line[line] for line in rarest_lines))
        matches = {index} | {other for other in candidates if len(lines & shared_lines[other]) >= required_count}
        yield stories[index], [stories[other] for other in matches if len(line_hashes[other]) >= line_count]


def _group_movies_by_story(stories_of_movies: Iterable[Sequence[bytes]]) -> dict[bytes, list[int]]:
    """Return the indices of the movies that have each non-empty story."""
    movies_by_story = defaultdict(list)
    for movie, stories in enumerate(stories_of_movies):
        for story in filter(None, stories):
            movies_by_story[story].append(movie)
    return movies_by_story


def _get_videos(signatures: Sequence[Signature], movies: Iterable[int]) -> set[Hashes]:
    """Return the distinct video signatures of those `movies` that have video."""
    return {signatures[movie][0] for movie in movies} - {b""}


def _to_array(buffer: Hashes) -> np.ndarray:
    return np.frombuffer(buffer, TEXT_HASH_DTYPE)
