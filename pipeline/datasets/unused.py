"""Report every file of a data set that its reader does not use.

The report is the listing minus the files that the `Dataset` refers to, so a reader cannot omit a file silently.
"""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from pipeline.datasets.listing import Listing, get_extension
from pipeline.media.dvd import list_media_parts
from pipeline.media.images import IMAGE_SUFFIXES, find_numbered_frames
from pipeline.records import Dataset, Movie, ReadOptions, StillImage

# The files that are never reported: metadata, DVD navigation and menus, and artwork.
IGNORED_FILE = re.compile(
    r"""
      .*\.nfo | thumbs\.db | desktop\.ini
    | (video_ts | vts_\d\d_0) \. (ifo | bup | vob)
    | (.*[ ._-])? (poster | fanart | folder | cover | banner | thumb | backdrop | (clear)?logo | clearart | landscape)
      \d* \. (png | jpe?g | webp)
    """,
    re.IGNORECASE | re.VERBOSE,
)
UNREAD_QUESTIONS = "not selected as a question file (see --questions)"
MAX_ABBREVIATED_LENGTH = 500


def describe_unused_files(
    listing: Listing, dataset: Dataset, options: ReadOptions, default_reason: str, also_used: Iterable[Path] = ()
) -> list[str]:
    """Return one note for each reason, with every unused path that it applies to.

    `also_used` are the files that the reader has parsed itself, and that `dataset` does not refer to.
    """
    used_paths = {*also_used, *_iterate_movie_paths(dataset)}
    reasons = dict(listing.unused_reasons)
    if options.question_files:
        reasons |= {path: UNREAD_QUESTIONS for path in dataset.question_files if path.exists()}
    else:
        used_paths.update(dataset.question_files)
    for path in _iterate_files(listing, used_paths):
        reasons.setdefault(path, default_reason)

    names_by_reason = defaultdict(list)
    for path, reason in reasons.items():
        if path not in used_paths and not is_question_file(path, options) and not IGNORED_FILE.fullmatch(path.name):
            name = str(path.relative_to(listing.root))
            names_by_reason[reason].append(f"{name}/" if path.is_dir() else name)
    return [_format_note(sorted(names), reason) for reason, names in names_by_reason.items()]


def abbreviate_notes(notes: Iterable[str]) -> str:
    """Return the start of each note, for an error message."""
    return " ".join(textwrap.shorten(note, MAX_ABBREVIATED_LENGTH) for note in notes)


def is_question_file(path: Path, options: ReadOptions) -> bool:
    """Return True if `path` is a file of --questions, which may be given through a symbolic link."""
    return any(file.name == path.name and file.resolve() == path.resolve() for file in options.question_files)


def _iterate_movie_paths(dataset: Dataset) -> Iterator[Path]:
    for movie in dataset.movies.values():
        if isinstance(movie, StillImage):
            yield movie.path
        elif isinstance(movie, Movie):
            yield from movie.stories.values()
            yield from (file.path for file in movie.subtitle_files)
            for media_file in movie.media_files:
                yield from list_media_parts(media_file.path)
                if media_file.matidx:
                    yield media_file.matidx


def _iterate_files(listing: Listing, used_paths: set[Path]) -> Iterator[Path]:
    """Yield the listed files, except the frames of a directory that is used or reported as a whole."""
    for directory, file_names in listing.file_names.items():
        frame_names: set[str] = set()
        if directory in used_paths:
            frame_names = {name for _, name in find_numbered_frames(file_names)}
        elif directory in listing.unused_reasons:
            frame_names = {name for name in file_names if get_extension(name) in IMAGE_SUFFIXES}
        yield from (directory / name for name in file_names if name not in frame_names)


def _format_note(names: list[str], reason: str) -> str:
    if len(names) == 1:
        return f"{names[0]} is not used: {reason}."
    return f"{len(names)} paths are not used: {reason}: {', '.join(names)}"
