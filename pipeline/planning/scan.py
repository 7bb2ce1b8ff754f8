"""Step 2, scan: describes the movies' files and the cache's shards by digests. Unchanged files are not read again."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from pipeline.cache.format import IMAGES_PER_SHARD
from pipeline.cache.inventory import ScanCache, ShardMetadata, find_shards, get_file_version
from pipeline.cache.manifest import MovieEntry
from pipeline.errors import RwmnError, describe_error
from pipeline.media.images import validate_image
from pipeline.planning.inputs import Inputs
from pipeline.planning.options import Options
from pipeline.planning.scan_media import MediaScanner
from pipeline.planning.scan_stories import StoryScanner
from pipeline.planning.weights import resolve_weights
from pipeline.records import FACTS, BabiTask, Movie, Question, StillImage
from pipeline.runtime.digests import compute_digest
from pipeline.stages import load_stages
from pipeline.stages.state import CacheState, Hardware

type KeyMapper = Callable[[Callable[[str], None], Sequence[str]], None]  # calls a function for each key, in any order


def scan_cache_state(inputs: Inputs, options: Options, map_keys: KeyMapper, ignore_shards: bool = False) -> CacheState:
    """Return the state of every movie, shard and pretrained model. With `ignore_shards` the cache counts as empty."""
    scan_cache = ScanCache(inputs.cache)
    shards = {} if ignore_shards else scan_shards(inputs.cache, scan_cache)
    for shard in (inputs.previous.shards.keys() - inputs.previous.failures) & shards.keys():
        shards[shard]["is_foreign"] = False  # rwmn wrote it, however damaged it is now

    entries = {key: inputs.previous.movies[key] for key in inputs.unavailable_keys}
    media_scanner = MediaScanner(inputs, options, shards, scan_cache)
    story_scanner = StoryScanner(inputs.settings, scan_cache)
    previous_entries = inputs.previous.all_movies

    def scan_movie(key: str) -> None:
        origin_index = inputs.origin_indices[key]
        entry = MovieEntry(origin=origin_index, name=key, split=inputs.splits[key], stories={}, video_digests={})
        match inputs.movies[key]:
            case BabiTask(facts=story):
                digest = compute_digest(story.lines)
                entry["stories"][FACTS] = {"digest": digest, "lines": len(story.lines)}
                story_scanner.parsed_stories[digest, FACTS] = story
            case StillImage(path=path):
                _scan_image(entry, path, scan_cache)
            case Movie() as movie:
                previous = previous_entries.get(key)
                # A dry run opens no new video, unless the plan depends on whether the video needs a transcript.
                may_probe = not options.dry_run or bool(inputs.settings.speech) or previous is not None
                entry["name"] = movie.name
                media_scanner.scan_movie(entry, movie, previous, may_probe)
                story_scanner.scan_movie(entry, movie, previous, may_probe)
        entries[key] = entry

    map_keys(scan_movie, list(inputs.movies))
    entries = dict(sorted(entries.items()))
    _check_single_kind(entries, inputs.cache)
    _assign_image_shards(entries, inputs.previous.movies)

    questions = defaultdict[str, list[Question]](list)
    for question in inputs.questions:
        questions[question.movie].append(question)
    state = CacheState(
        cache=inputs.cache,
        settings=inputs.settings,
        hardware=Hardware(options.device, inputs.settings.precision),
        entries=entries,
        movies=inputs.movies,
        questions=dict(questions),
        shards=shards,
        scan_cache=scan_cache,
        parsed_stories=story_scanner.parsed_stories,
    )
    return replace(state, settings=resolve_weights(state, options))


def scan_shards(cache: Path, scan_cache: ScanCache) -> dict[str, ShardMetadata]:
    """Return the metadata of every stage's shards on disk."""
    return find_shards(cache, [stage.directory for stage in load_stages()], scan_cache)


def _scan_image(entry: MovieEntry, path: Path, scan_cache: ScanCache) -> None:
    try:
        entry["image_digest"] = scan_cache.get(["picture", get_file_version(path)], partial(validate_image, path))
    except (RwmnError, OSError) as error:
        entry["image_error"] = describe_error(error)


def _check_single_kind(entries: Mapping[str, MovieEntry], cache: Path) -> None:
    def get_kind(entry: MovieEntry) -> str:
        if FACTS in entry["stories"]:
            return "bAbI"
        return "image" if "image_digest" in entry or "image_error" in entry else "movie"

    if len(set(map(get_kind, entries.values()))) > 1:
        raise RwmnError(f"{cache} cannot mix movies, bAbI and still images. Give each a separate --cache.")


def _assign_image_shards(entries: Mapping[str, MovieEntry], previous_entries: Mapping[str, MovieEntry]) -> None:
    """Set each still image's `shard_index`. An image stays in its shard, and new images fill the last one."""
    keys = [key for key, entry in entries.items() if "image_digest" in entry]
    stored_keys = (key for key in keys if "shard_index" in previous_entries.get(key, ()))
    stored_indices = {key: previous_entries[key]["shard_index"] for key in stored_keys}
    shard_sizes = Counter(stored_indices.values())
    last_index = max(shard_sizes, default=0)
    for key in keys:
        if key not in stored_indices:
            if shard_sizes[last_index] >= IMAGES_PER_SHARD:
                last_index += 1
            shard_sizes[last_index] += 1
        entries[key]["shard_index"] = stored_indices.get(key, last_index)
