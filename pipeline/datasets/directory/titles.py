"""Compare the names of a video and a subtitle file as release names: title, year, episode and so on."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

MAX_NAME_LENGTH = 200  # guessit's run time grows faster than the length
# Two names conflict if both have one of these guessit properties, with different values.
IDENTIFYING_PROPERTIES = ("season", "episode", "year", "date", "part", "country", "edition")
# Two names of one release both have these properties, or both lack them.
REQUIRED_PROPERTIES = ("episode", "date", "part", "volume", "bonus")

# What cameras, rippers and downloads call a file, and what users call a directory, whatever the title.
GENERIC_WORDS = frozenset(
    """
    audio av avseq backup bluray caption captions clip clips copy data disc disk download downloads dsc dvd dvdrip
    en eng english export feature file film films final full gopr img main media mov movie movies mvi new out output
    pxl rec recording rip s season series show shows specials srt sub subs subtitle subtitles t title track
    transcript transcription tv und untitled v vid video videoplayback videos vts
    """.split()
)
# Stricter, because a generic subtitle name pairs with any title: "Rec" and "Movie 43" are movies.
GENERIC_SUBTITLE_NAME = re.compile(
    r"(?i:movie|film|video|output|download|untitled)|.*(?i:sub|caption|transcript|track|srt).*"
)
SERIAL_NUMBER = re.compile(r"[\d_ .-]{5,}|[\da-f-]{16,}", re.IGNORECASE)
# What tools and editors append to a name: `Alien_t00`, `talk_final`, `talk (1)`.
VERSION_SUFFIX = re.compile(
    r"([ ._-]+(t\d\d|v\d|final|copy|fixed|synced|edited|corrected|transcript|captions|\(\d\)))+$", re.IGNORECASE
)
EXTRA = re.compile(
    r"""
      (?<=[\W_]) (?<!^the.) (trailer | teaser | sample | featurette | bloopers | making.of | behind.?the.?scenes
        | deleted.scenes?) (?![^\W\d_])
    | ^ (trailer | teaser | sample) (?=[\W\d_]*$ | -)
    | (?<=-) (?<!^the.) (interview | deleted) $
    """,
    re.IGNORECASE | re.VERBOSE,
)


@dataclass(frozen=True)
class Release:
    title: str  # normalised; empty for a name such as S01E02
    properties: Mapping[str, Any]  # from guessit
    extra_kind: str | None

    def conflicts_with(self, other: Release) -> bool:
        """Return True if the names give different episodes, years, discs, editions or kinds of extra."""
        if self.extra_kind != other.extra_kind or self.properties.get("cd") != other.properties.get("cd"):
            return True
        return any(
            self.properties[name] != other.properties[name]
            for name in IDENTIFYING_PROPERTIES
            if name in self.properties and name in other.properties
        )

    def matches(self, other: Release) -> bool:
        """Return True if the names can be two releases of one movie or episode."""
        if self.conflicts_with(other):
            return False
        if any(self.properties.get(name) != other.properties.get(name) for name in REQUIRED_PROPERTIES):
            return False
        if self.title and other.title:
            return self.title == other.title
        return "episode" in self.properties


@cache
def parse_release(stem: str, extension: str = ".mkv") -> Release:
    from guessit import guessit

    stem = VERSION_SUFFIX.sub("", stem[:MAX_NAME_LENGTH])
    properties = dict(guessit(stem + extension))
    title = str(properties.get("title", ""))
    if "episode" not in properties:
        title += str(properties.get("alternative_title", ""))
    if not title and re.fullmatch(r"[1-9]\d{2,3}", stem):  # guessit reads 1917 as a year and 300 as an episode
        title = stem
    return Release(normalise_title(title), properties, get_extra_kind(stem))


def normalise_title(text: str) -> str:
    """Return the letters and digits of `text`, without case or Latin diacritics."""
    decomposed = unicodedata.normalize("NFKD", text.casefold().replace("&", "and"))
    recomposed = unicodedata.normalize("NFC", re.sub("(?<=[a-z])[\u0300-\u036f]+", "", decomposed))
    return "".join(character for character in recomposed if unicodedata.category(character)[0] in "LMN")


def get_extra_kind(stem: str) -> str | None:
    """Return `trailer`, `sample` and so on if `stem` names an extra, and None for a main feature."""
    match = EXTRA.search(stem)
    return normalise_title(match[0]) if match else None


def is_generic_name(stem: str) -> bool:
    """Return True if `stem` gives no title, as in `movie`, `title_t00`, `IMG_1234` or `Season 1`."""
    if SERIAL_NUMBER.fullmatch(stem):
        return True
    words = re.findall(r"[^\W\d_]+", stem.casefold())
    return bool(words) and GENERIC_WORDS.issuperset(words)


def is_generic_subtitle_name(stem: str) -> bool:
    """Return True if the `stem` of a subtitle file gives no title, as in `subtitles`, `Track 3` or `1952382`."""
    return is_generic_name(stem) and bool(SERIAL_NUMBER.fullmatch(stem) or GENERIC_SUBTITLE_NAME.fullmatch(stem))
