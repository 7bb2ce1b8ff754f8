"""MovieQA (Tapaswi et al. 2016). Paths come from directory listings, never from the data set's JSON files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from pipeline.datasets.listing import Listing, is_hidden, list_directory
from pipeline.datasets.unused import describe_unused_files
from pipeline.errors import RwmnError
from pipeline.records import SPLITS, Dataset, MediaFile, Movie, ReadOptions, parse_clip_frames
from pipeline.text.files import MAX_QUESTIONS_MB, parse_json, read_text

# (source, subdirectory of story/, file suffix). Of two entries for one source, the later takes precedence.
STORY_LOCATIONS = (
    ("subtitles", "subtt", ".srt"),
    ("dvs", "dvs", ".dvs"),
    ("script", "script", ".script"),
    ("plot", "plot", ".wiki"),
    ("plot", "split_plot", ".split.wiki"),
)
INVALID_CLIP_NAME = "a clip's name must give its frames, as in KEY.sf-000100.ef-000250.video.mp4"
MAX_CLIP_FRAMES = 10**7
SAMPLE_MARKER_FILE = "rwmn-sample.txt"


def matches_layout(root: Path) -> bool:
    return (root / "data/qa.json").exists() or any((root / "story" / name).is_dir() for _, name, _ in STORY_LOCATIONS)


def read_dataset(root: Path, options: ReadOptions) -> Dataset:
    titles = _read_titles(root / "data/movies.json")
    splits = _read_splits(root / "data/splits.json")
    listing = list_directory(root, skip_unreadable=True)
    movies: dict[str, Movie] = {}

    def get_or_add_movie(key: str) -> Movie:
        return movies.setdefault(key, Movie(key, titles.get(key, key), splits.get(key)))

    for source, directory_name, suffix in STORY_LOCATIONS:
        for key, path in _list_by_key(root / "story" / directory_name, suffix).items():
            get_or_add_movie(key).stories[source] = path
            listing.unused_reasons[path] = "the split plot of the movie is read instead"
    _add_clips(root, listing, get_or_add_movie)
    if not movies:
        raise RwmnError(f"{root / 'story'}: no subtitles, plots, scripts, descriptions or clips")

    dataset = Dataset(
        dict(sorted(movies.items())),
        question_files={root / "data/qa.json": None},
        absent_keys=(titles.keys() | splits.keys()) - movies.keys(),
        video_needs_clips=True,
    )
    parsed_files = [root / "data/movies.json", root / "data/splits.json", root / SAMPLE_MARKER_FILE]
    dataset.notes = describe_unused_files(listing, dataset, options, "not part of the MovieQA layout", parsed_files)
    return dataset


def _add_clips(root: Path, listing: Listing, get_or_add_movie: Callable[[str], Movie]) -> None:
    """Give each movie its clips, or an error that says why they cannot be read."""
    matidx_paths = {path.stem: path for path in sorted((root / "story/video_meta").rglob("*.matidx"))}
    matidx_paths |= _list_by_key(root / "story/matidx", ".matidx")
    listing.unused_reasons |= dict.fromkeys(matidx_paths.values(), "the movie has no clips")

    clips_root = root / "story/video_clips"
    for key, clip_directory in _list_by_key(clips_root, "").items():
        frame_ranges = {path: _parse_frame_range(path) for path in _list_by_key(clip_directory, ".mp4").values()}
        if not frame_ranges:
            continue
        for path, frames in frame_ranges.items():
            listing.unused_reasons[path] = "the movie has no matidx file" if frames else INVALID_CLIP_NAME
        movie = get_or_add_movie(key)
        if key not in matidx_paths:
            movie.errors["video"] = (
                f"{clip_directory} has clips, but {root}/story/matidx/{key}.matidx, which gives their timestamps, "
                "is missing. Add that file, or skip video with --stage vectors --stage text."
            )
            continue
        clips = [MediaFile(path, frames, matidx_paths[key]) for path, frames in frame_ranges.items() if frames]
        movie.media_files = sorted(clips, key=lambda clip: clip.clip_id)
        if not clips:
            movie.errors["video"] = f"{next(iter(frame_ranges))}: {INVALID_CLIP_NAME}"

    for key, archive in _list_by_key(clips_root, ".tar").items():
        listing.unused_reasons[archive] = "clips are read only when unpacked"
        movie = get_or_add_movie(key)
        if not movie.media_files:
            movie.errors["archive"] = f"{archive}: the clips are still packed. Unpack them into {clips_root / key}."


def _list_by_key(directory: Path, suffix: str) -> dict[str, Path]:
    """Return the entries of `directory` that end in `suffix`, by their names without it."""
    paths = sorted(directory.iterdir()) if directory.is_dir() else []
    return {
        path.name[: len(path.name) - len(suffix)]: path
        for path in paths
        if path.name.lower().endswith(suffix) and not is_hidden(path.name)
    }


def _parse_frame_range(clip_path: Path) -> tuple[int, int] | None:
    frames = parse_clip_frames(clip_path.name)
    return frames if frames and 0 <= frames[1] - frames[0] < MAX_CLIP_FRAMES else None


def _read_optional_json(path: Path, default: Any) -> Any:
    return parse_json(read_text(path, MAX_QUESTIONS_MB), path) if path.exists() else default


def _read_titles(path: Path) -> dict[str, str]:
    entries = _read_optional_json(path, [])
    try:
        return {str(entry["imdb_key"]): str(entry.get("name") or entry["imdb_key"]) for entry in entries}
    except (TypeError, KeyError) as error:
        raise RwmnError(f"{path}: expected a list of objects, each with an imdb_key") from error


def _read_splits(path: Path) -> dict[str, str]:
    document = _read_optional_json(path, {})
    if not isinstance(document, dict) or not all(isinstance(document.get(split, []), list) for split in SPLITS):
        raise RwmnError(f"{path}: expected an object with a list of keys for each of {', '.join(SPLITS)}")
    return {str(key): split for split in SPLITS for key in document.get(split, [])}
