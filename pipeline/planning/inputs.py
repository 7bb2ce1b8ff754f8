"""Step 1, resolve: reads the data sets of a run, and merges their movies with those that the cache has."""

import os
from dataclasses import dataclass
from pathlib import Path

from pipeline.cache.manifest import Manifest, Origin, Settings, get_media_digests
from pipeline.datasets import read_dataset
from pipeline.datasets.questions.columns import parse_fields
from pipeline.errors import RwmnError
from pipeline.planning.options import Options
from pipeline.planning.questions import assign_splits, collect_questions, describe_missing_clips, fill_splits
from pipeline.planning.settings import resolve_settings
from pipeline.records import BabiTask, Dataset, Movie, Question, ReadOptions, StillImage


@dataclass(frozen=True)
class Inputs:
    """Everything that a run has read before it scans any media file or shard."""

    cache: Path
    previous: Manifest  # as the run found it
    settings: Settings
    origins: list[Origin]
    datasets: dict[int, Dataset]  # of the origins that were read, by index
    moved_origin: int | None  # the index of an origin that is now at another path
    movies: dict[str, Movie | BabiTask | StillImage]  # of the origins that were read
    origin_indices: dict[str, int]  # by movie key
    unavailable_keys: list[str]  # movies of the other origins, which keep their entries
    removed_keys: list[str]
    questions: list[Question]
    splits: dict[str, str]
    notes: list[str]
    errors: list[str]  # on the questions that could not be read


@dataclass(frozen=True)
class _Sources:
    origins: list[Origin]
    datasets: dict[int, Dataset]
    notes: list[str]
    moved_origin: int | None = None


def resolve_inputs(
    data: Path | None, cache: Path, previous: Manifest, options: Options, require_data: bool = True
) -> Inputs:
    """Read the directory `data`, or without it every data set that the manifest `previous` lists."""
    settings = resolve_settings(previous.settings, options)
    if data is None:
        sources = _read_stored_origins(cache, previous, settings, options, require_data)
    else:
        sources = _read_given_origin(data, cache, previous, settings, options)

    unavailable_keys = [key for key, entry in previous.movies.items() if entry["origin"] not in sources.datasets]
    origin_indices = _assign_origins(sources, previous, unavailable_keys)
    movies = {key: movie for dataset in sources.datasets.values() for key, movie in dataset.movies.items()}
    removed_keys = sorted((previous.movies.keys() | previous.removed) - origin_indices.keys())
    _check_movie_option(options, {*origin_indices, *(removed_keys if options.prune else ())})

    origins, question_set = collect_questions(
        cache, sources.origins, sources.datasets, origin_indices.keys(), removed_keys, options
    )
    splits = assign_splits(movies, question_set.questions)
    splits |= {key: previous.movies[key]["split"] for key in unavailable_keys}

    notes = list(sources.notes)
    if previous.shards and options.precision not in (None, previous.settings.precision) and not options.force:
        notes.append(f"--precision {options.precision} applies to new shards. --force would recompute the others.")
    notes += [note for dataset in sources.datasets.values() for note in dataset.notes]
    notes += question_set.notes
    notes += describe_missing_clips(movies, question_set.questions)
    return Inputs(
        cache=cache,
        previous=previous,
        settings=settings,
        origins=origins,
        datasets=sources.datasets,
        moved_origin=sources.moved_origin,
        movies=movies,
        origin_indices=origin_indices,
        unavailable_keys=unavailable_keys,
        removed_keys=removed_keys,
        questions=fill_splits(question_set.questions, splits),
        splits=splits,
        notes=notes,
        errors=question_set.errors,
    )


def _read_stored_origins(
    cache: Path, previous: Manifest, settings: Settings, options: Options, require_data: bool
) -> _Sources:
    """Read each origin that is available. --questions and --field apply to the first of those."""
    if not previous.origins:
        raise RwmnError(f"{cache}: the cache is empty, so it has no data set. Name one: rwmn-cli features DATA")
    origins = list(previous.origins)
    datasets: dict[int, Dataset] = {}
    notes = []
    for index, origin in enumerate(previous.origins):
        root = Path(origin["path"])
        if not root.is_dir() or not any(root.iterdir()):  # an unmounted drive leaves an empty directory
            notes.append(f"{root} is not there. Its movies are left unchanged.")
            continue
        if not datasets:
            origins[index] = _apply_question_options(origin, options)
        datasets[index] = _read_origin(origins[index], index, previous, settings)
    if require_data and not datasets:
        raise RwmnError(
            f"{origins[0]['path']}: no such directory. If the data set has moved, give its new path as DATA."
        )
    return _Sources(origins, datasets, notes)


def _read_given_origin(root: Path, cache: Path, previous: Manifest, settings: Settings, options: Options) -> _Sources:
    """Read `root`, which is an origin of the cache, a new one (--add), or an origin that has moved."""
    paths = [origin["path"] for origin in previous.origins]
    is_new_path = str(root) not in paths
    is_moved = is_new_path and bool(paths) and not options.add

    def read_as_origin(index: int) -> tuple[Origin, Dataset]:
        origin = Origin(path=str(root), question_files=[], fields={}, question_count=0)
        if index < len(paths):
            origin = previous.origins[index] | {"path": str(root)}
        origin = _apply_question_options(origin, options)
        return origin, _read_origin(origin, index, previous, settings)

    if not is_new_path:
        index = paths.index(str(root))
    elif is_moved and len(paths) == 1:
        index = 0
    else:
        index = len(paths)
    origin, dataset = read_as_origin(index)

    if is_moved:
        common_keys = dataset.movies.keys() & previous.movies
        if not common_keys:
            raise RwmnError(
                f"{root} shares no movie with {cache}, which holds {', '.join(paths)}. "
                "Use --add to join it to them, or another --cache."
            )
        if len(paths) > 1:  # only its movies tell which origin has moved
            index = previous.movies[min(common_keys)]["origin"]
            origin, dataset = read_as_origin(index)

    origins = [*previous.origins[:index], origin, *previous.origins[index + 1 :]]
    return _Sources(origins, {index: dataset}, notes=[], moved_origin=index if is_moved else None)


def _apply_question_options(origin: Origin, options: Options) -> Origin:
    """Return `origin` with --questions and --field applied. Other question files reset the stored fields."""
    stored_paths = [os.path.join(origin["path"], file) for file in origin["question_files"]]
    if options.question_files and options.question_files != stored_paths:
        files = [path.removeprefix(f"{origin['path']}/") for path in options.question_files]
        origin = origin | {"question_files": files, "fields": {}}
    return origin | {"fields": parse_fields(options.fields) or origin["fields"]}


def _read_origin(origin: Origin, index: int, previous: Manifest, settings: Settings) -> Dataset:
    root = Path(origin["path"])
    entries = {key: entry for key, entry in previous.movies.items() if entry["origin"] == index}
    read_options = ReadOptions(
        language=settings.language,
        picture_rate=settings.picture_rate,
        question_files=tuple(root / file for file in origin["question_files"]),
        fields=origin["fields"],
        cached_movies={key: bool(get_media_digests(entry)) for key, entry in entries.items()},
        cached_video_keys=frozenset(
            key for key, entry in previous.all_movies.items() if entry["origin"] == index and entry["video_digests"]
        ),
    )
    return read_dataset(root, read_options)


def _assign_origins(sources: _Sources, previous: Manifest, unavailable_keys: list[str]) -> dict[str, int]:
    """Return the index of each movie's origin. Raise if two origins have the same key."""
    origin_indices = {key: previous.movies[key]["origin"] for key in unavailable_keys}
    for index, dataset in sources.datasets.items():
        for key in dataset.movies:
            first_index = origin_indices.setdefault(key, index)
            if first_index != index:
                first_path = sources.origins[first_index]["path"]
                second_path = sources.origins[index]["path"]
                raise RwmnError(f"{first_path} and {second_path} both have a movie called {key}. Rename one.")
    return origin_indices


def _check_movie_option(options: Options, valid_keys: set[str]) -> None:
    for key in options.movies:
        if key not in valid_keys:
            raise RwmnError(f"--movie {key}: no such movie. Keys look like {min(valid_keys)}.")
