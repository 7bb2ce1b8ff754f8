"""DVD directories: VTS_nn_1.VOB to VTS_nn_9.VOB are consecutive parts of title nn."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Set
from dataclasses import dataclass

from pipeline.datasets.listing import Entry
from pipeline.media.dvd import FIRST_TITLE_PART, list_media_parts

DVD_FILE = re.compile(r"(video_ts|vts_\d\d_\d)\.vob", re.IGNORECASE)


@dataclass(frozen=True)
class DvdTitle:
    key: str
    first_part: Entry
    disc_directory: str  # relative to the data set root: the parent of VIDEO_TS, or else the directory of the VOBs
    is_main: bool


def find_dvd_titles(videos: Iterable[Entry], reserved_keys: Set[str]) -> list[DvdTitle]:
    """Return the titles among `videos`.

    The key of a disc's largest title is the disc directory, unless that is the root or in `reserved_keys`.
    Every other title has the key `DISC/VTS_nn`.
    """
    first_parts_by_disc = defaultdict(list)
    for entry in videos:
        if FIRST_TITLE_PART.fullmatch(entry.path.name):
            first_parts_by_disc[_get_disc_directory(entry)].append(entry)

    titles = []
    for disc_directory, first_parts in first_parts_by_disc.items():
        main_part = max(first_parts, key=_get_title_size)
        for entry in first_parts:
            is_main = entry == main_part
            key = posixpath.join(disc_directory, entry.path.stem.removesuffix("_1").upper())
            if is_main and disc_directory and disc_directory not in reserved_keys:
                key = disc_directory
            titles.append(DvdTitle(key, entry, disc_directory, is_main))
    return titles


def _get_disc_directory(entry: Entry) -> str:
    directory = posixpath.dirname(entry.name)
    return posixpath.dirname(directory) if posixpath.basename(directory).upper() == "VIDEO_TS" else directory


def _get_title_size(first_part: Entry) -> int:
    return sum(part.stat().st_size for part in list_media_parts(first_part.path) if part.exists())
