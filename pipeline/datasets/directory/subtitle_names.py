"""Split the path of a subtitle file into a movie key and a label (language, forced, SDH)."""

import os
import posixpath
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from pipeline.datasets.listing import Entry
from pipeline.errors import RwmnError
from pipeline.media.labels import NUMERALS, Label, parse_label, to_language_code
from pipeline.text.files import guess_language
from pipeline.text.stories import read_cues

SUBTITLE_DIRECTORIES = frozenset("sub subs subtitle subtitles captions srt video_ts".split())
FLAGS = ("descriptions", "forced", "sdh", "cc", "default", "und")
# Language codes that are also the last word of English titles.
AMBIGUOUS_CODES = frozenset(
    "am an as be he hi is it my no or so to ben cat dan her ice lit may pan run sin sun".split()
)
# Any other capitalised code that is a whole file name is a title: Pi, Che, Ava.
CAPITALISED_CODES = frozenset("En Eng Fr Fre Fra De Ger Deu Es Spa Ita Pt Por Nl Dut Ru Rus Jpn Kor Chi Swe".split())


def strip_subtitle_directories(name: str) -> str:
    """Return the relative path `name` without directories such as Subs."""
    *directories, stem = name.split("/")
    directories = [directory for directory in directories if directory.lower() not in SUBTITLE_DIRECTORIES]
    return posixpath.join(*directories, stem)


def is_in_subtitle_directory(name: str) -> bool:
    return strip_subtitle_directories(name) != name


def split_label(entry: Entry, cached_keys: Container[str]) -> tuple[str, Label]:
    """Return the key and the label of a file that has no video's name: `movie.forced.en` is `movie`.

    A title is not split (`let.it.be`), and neither is a key in `cached_keys`.
    """
    key = entry.name
    language = None
    while key not in cached_keys:
        prefix, extension = os.path.splitext(key)
        tag = extension.removeprefix(".")
        if tag.lower() not in FLAGS:
            # A name has one language, but "hi" beside it means hearing impaired.
            if not tag or (language is not None and "hi" not in (tag, language)):
                break
            language = to_language_code(tag)
            if not language or _is_title_word(tag, prefix, entry.path, cached_keys):
                break
        key = prefix
    return key, parse_label(entry.name[len(key) :])


def parse_label_only_name(name: str) -> Label | None:
    """Return the label if the file name is nothing else, as in `2_English`. Return None if it may be a title."""
    stem = posixpath.basename(name)
    first_word = stem.partition(".")[0]
    if len(first_word) <= 3 and first_word.istitle() and first_word not in CAPITALISED_CODES:
        return None
    # Outside a directory such as Subs, `signs` and `it` are titles.
    is_language = first_word.lower() not in AMBIGUOUS_CODES and _parse_numbered_label(first_word).language
    if not is_language and not is_in_subtitle_directory(name):
        return None
    label = _parse_numbered_label(stem)
    if label.has_other_words or not (label.language or label.kinds):
        return None
    return label


def _parse_numbered_label(stem: str) -> Label:
    return parse_label(stem.lstrip("0123456789"))


def _is_title_word(tag: str, prefix: str, path: Path, cached_keys: Container[str]) -> bool:
    """Return True if the language code `tag`, which follows `prefix`, is the last word of a title."""
    if tag in NUMERALS or (len(tag) <= 3 and tag.istitle()):  # Rocky.II, Stephen.Kings.It
        return True
    if tag == "hi" and to_language_code(os.path.splitext(prefix)[1].removeprefix(".")):  # movie.en.hi
        return False
    return tag.lower() in AMBIGUOUS_CODES and prefix not in cached_keys and _is_english(path)


def _is_english(path: Path) -> bool:
    with suppress(RwmnError):  # reported when the story is read
        story, _ = read_cues(path)
        return guess_language(story.lines) == "en"
    return False
