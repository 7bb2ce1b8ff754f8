"""DVD titles, which are split into VOB files of at most 1 GB."""

import re
from pathlib import Path

FIRST_TITLE_PART = re.compile(r"(VTS_\d\d_)1\.VOB", re.IGNORECASE)


def list_media_parts(path: Path) -> list[Path]:
    """Return the files that are read as one stream: all parts of a DVD title that starts at `path`, or `[path]`."""
    if not (match := FIRST_TITLE_PART.fullmatch(path.name)):
        return [path]
    later_part = re.compile(rf"{match[1]}[2-9]\.VOB", re.IGNORECASE)
    later_parts = [sibling for sibling in path.parent.iterdir() if later_part.fullmatch(sibling.name)]
    return [path, *sorted(later_parts, key=lambda part: part.name.upper())]
