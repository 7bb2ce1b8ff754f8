"""Traverse a data set directory and classify its files by extension."""

import os
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pipeline.cache.format import MANIFEST_FILE, QUESTIONS_FILE
from pipeline.errors import RwmnError
from pipeline.media.images import IMAGE_SUFFIXES, find_numbered_frames

VIDEOS = tuple(".mp4 .m4v .mov .mkv .webm .avi .divx .ts .m2ts .mts .mpg .mpeg .vob .wmv .flv .ogv .3gp .mxf".split())
# AUDIO and SUBTITLES are in order of preference.
AUDIO = tuple(".flac .wav .aiff .aif .mka .m4a .m4b .opus .ogg .oga .aac .mp3 .wma".split())
SUBTITLES = tuple(".srt .vtt .ass .ssa .sub .smi .sami .ttml .ttml2 .dfxp .itt .sbv .mpl".split())
TEXTS = (".txt", ".xml")
BITMAP_SUBTITLES = (".sup", ".pgs", ".idx")
UNSUPPORTED_SUBTITLES = tuple(".scc .mcc .stl .cap .pac .usf .rt .jss .lrc .mks .srv3 .json3".split())

# Recycle bins, snapshots and indexes of operating systems and NAS devices. "#Alive" and "$9.99" are movies.
SYSTEM_DIRECTORY = re.compile(
    r"""
      [@#$~] (recycled? | trash | (recently-)?snapshots? | sharebin | sharesnap | tmp | transcode | __thumb)
    | [@#$~_]? recycle [ ._-]? bin
    | (@eadir | __macosx | \$recycle) .*
    | recycler | (?-i:RECYCLED) | lost\+found | found\.\d{3}
    | system\ volume\ information | network\ trash\ folder | temporary\ items
    """,
    re.IGNORECASE | re.VERBOSE,
)
FRAME_SAMPLE_SIZE = 50  # file names that decide whether a directory is an image sequence


class Entry(NamedTuple):
    name: str  # the path relative to the data set root, in NFC and without the extension
    path: Path


@dataclass
class Listing:
    root: Path
    file_names: dict[Path, list[str]] = field(default_factory=dict)  # the regular files of each directory
    videos: list[Entry] = field(default_factory=list)
    audio: list[Entry] = field(default_factory=list)
    subtitles: list[Entry] = field(default_factory=list)
    texts: list[Entry] = field(default_factory=list)  # stories, subtitles or neither
    frame_directories: list[Entry] = field(default_factory=list)
    dead_links: list[Entry] = field(default_factory=list)
    # The reason to report for a file or directory if no movie uses it. Data set modules add more.
    unused_reasons: dict[Path, str] = field(default_factory=dict)


def list_directory(root: Path, skip_unreadable: bool = False) -> Listing:
    """List `root` recursively, following symbolic links.

    An unreadable subdirectory raises OSError unless `skip_unreadable` is set: its movies would count as removed.
    """
    listing = Listing(root)
    visited: set[str] = set()
    pending = [root]
    while pending:
        directory = pending.pop()
        real_path = os.path.realpath(directory)
        if real_path in visited:
            listing.unused_reasons[directory] = "a symbolic link leads to a directory that is already listed"
            continue
        visited.add(real_path)
        if directory != root and _is_cache(directory):
            listing.unused_reasons[directory] = "an rwmn cache is not an input"
            continue
        try:
            subdirectories = _scan_directory(directory, listing)
        except OSError as error:
            if not skip_unreadable:
                raise
            listing.unused_reasons[directory] = f"the directory cannot be read ({error.strerror})"
            continue
        pending += reversed(subdirectories)
        _classify_files(directory, listing)
    return listing


def find_images(listing: Listing, get_key: Callable[[str], str]) -> dict[str, Path]:
    """Return the image files by `get_key` of their stem. Within a directory, the preferred format wins."""
    paths = [
        directory / name
        for directory, names in listing.file_names.items()
        for name in names
        if get_extension(name) in IMAGE_SUFFIXES
    ]
    images: dict[str, Path] = {}
    for path in sorted(paths, key=lambda path: IMAGE_SUFFIXES.index(path.suffix.lower())):
        key = get_key(path.stem)
        first_path = images.setdefault(key, path)
        if first_path.parent != path.parent:
            raise RwmnError(f"{first_path} and {path} would both be the image {key}. Remove one.")
        if first_path == path:
            listing.unused_reasons[path] = "no question refers to the image"
        else:
            listing.unused_reasons[path] = "another image file has the same key"
    return images


def get_extension(file_name: str) -> str:
    return os.path.splitext(file_name)[1].lower()


def is_hidden(file_name: str) -> bool:
    """Return True for a dot file. A leading ellipsis, as in `...And Justice for All`, is part of a title."""
    return file_name.startswith(".") and not file_name.startswith("...")


def _scan_directory(directory: Path, listing: Listing) -> list[Path]:
    """Add the files of `directory` to `listing`, and return the subdirectories to traverse."""
    with os.scandir(directory) as iterator:
        children = sorted(iterator, key=lambda child: child.name)
    file_names = listing.file_names.setdefault(directory, [])
    subdirectories = []
    for child in children:
        if is_hidden(child.name):
            is_input_format = get_extension(child.name) in (*VIDEOS, *AUDIO, *SUBTITLES, ".txt")
            if is_input_format and not child.name.startswith("._"):  # AppleDouble metadata
                listing.unused_reasons[directory / child.name] = "a name that starts with a dot is hidden"
        elif child.is_symlink() and not os.path.exists(child):
            path = directory / child.name
            listing.dead_links.append(_create_entry(path, listing.root))
            listing.unused_reasons[path] = "the symbolic link is dead or cyclic"
        elif child.is_file():
            file_names.append(child.name)
        elif not child.is_dir():
            listing.unused_reasons[directory / child.name] = "not a regular file"
        elif not SYSTEM_DIRECTORY.fullmatch(child.name):
            subdirectories.append(directory / child.name)
    return subdirectories


def _classify_files(directory: Path, listing: Listing) -> None:
    file_names = listing.file_names[directory]
    has_video = False
    for file_name in file_names:
        extension = get_extension(file_name)
        if extension in IMAGE_SUFFIXES:  # TVQA has millions
            continue
        path = directory / file_name
        if extension in BITMAP_SUBTITLES or (extension == ".sub" and _is_vobsub(path)):
            listing.unused_reasons[path] = "bitmap subtitles contain no text"
        elif extension in UNSUPPORTED_SUBTITLES:
            listing.unused_reasons[path] = "the subtitle format is not supported (convert it to SRT)"
        elif extension in SUBTITLES:
            listing.subtitles.append(_create_entry(path, listing.root))
        elif extension in TEXTS:
            listing.texts.append(_create_entry(path, listing.root))
        elif extension in AUDIO:
            listing.audio.append(_create_entry(path, listing.root))
        elif extension in VIDEOS:
            listing.videos.append(_create_entry(path, listing.root))
            has_video = True
    if directory != listing.root and not has_video and len(find_numbered_frames(file_names[:FRAME_SAMPLE_SIZE])) > 1:
        listing.frame_directories.append(Entry(_get_relative_name(directory, listing.root), directory))


def _create_entry(path: Path, root: Path) -> Entry:
    return Entry(os.path.splitext(_get_relative_name(path, root))[0], path)


def _get_relative_name(path: Path, root: Path) -> str:
    return unicodedata.normalize("NFC", "/".join(path.parts[len(root.parts) :]))


def _is_cache(directory: Path) -> bool:
    return os.path.exists(directory / MANIFEST_FILE) and os.path.exists(directory / QUESTIONS_FILE)


def _is_vobsub(path: Path) -> bool:
    """Return True if a .sub file contains bitmaps. An unreadable file fails its movie later, with the cause."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"\0\0\1\xba" or path.with_suffix(".idx").exists()
    return False
