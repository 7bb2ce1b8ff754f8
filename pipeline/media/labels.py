"""Parses the language and kind (forced, commentary, SDH) of a track from its tags, or from a file name suffix."""

import re
import string
from dataclasses import dataclass
from functools import cache

from pipeline.media.streams import Track

# The keywords of each kind, in ffmpeg's dispositions, titles and file names. Those of "" are recognized but ignored.
KEYWORDS_BY_KIND = {
    "forced": "forced foreign signs sign songs lyrics karaoke forcé forcés forzados forzati erzwungen",
    "commentary": "commentary commentaries comment comments kommentar audiokommentar commentaire comentarios trivia",
    "descriptions": "descriptions description descriptive described dvs audiodescription visual_impaired",
    "sdh": "sdh cc hoh hearing_impaired hearing impaired captions",
    "full": "full dialogue dialog complete",
    "": "default und sub subs subtitle subtitles track and only audio director directors s auto orig utf8",
}
KIND_BY_KEYWORD = {keyword: kind for kind, keywords in KEYWORDS_BY_KIND.items() for keyword in keywords.split()}
NUMERALS = ("II", "VI", "LI")  # Roman numerals that are also language codes
SCRIPT_SUBTAGS = ("Hans", "Hant")
MIN_TITLE_LANGUAGE_LENGTH = 4  # in a title, "it" and "no" are English words
# Spoken languages that have no ISO 639-1 code of their own, and withdrawn codes that files still carry.
LANGUAGE_ALIASES = {
    "cmn": "zh",
    "mandarin": "zh",
    "yue": "yue",
    "cantonese": "yue",
    "fil": "tl",
    "filipino": "tl",
    "haw": "haw",
    "arb": "ar",
    "pes": "fa",
    "swh": "sw",
    "zsm": "ms",
    "iw": "he",
    "jw": "jv",
}


@dataclass(frozen=True)
class Label:
    language: str | None = None  # a result of `to_language_code`
    kinds: frozenset[str] = frozenset()  # empty for plain dialogue
    has_other_words: bool = False  # words that are neither a keyword nor part of a language tag


@cache
def to_language_code(tag: str) -> str | None:
    """Return the ISO 639-1 code for a `tag` such as `en`, `eng`, `English` or `en-US`, or its alias; else None."""
    from iso639 import Lang, is_language

    word = tag.replace("_", "-").split("-")[0]
    if alias := LANGUAGE_ALIASES.get(word.lower()):
        return alias
    word = word.lower() if len(word) <= 3 else word.capitalize()
    return (Lang(word).pt1 or None) if is_language(word) else None


@cache
def parse_label(text: str, min_language_length: int = 2) -> Label:
    """Parse `text` such as `en-US.forced` or `English (Signs & Songs)`.

    A word with fewer than `min_language_length` characters is not read as a language.
    """
    words = re.findall(r"[^\W_]+", text)
    languages = []
    kinds = set()
    has_other_words = False
    for word in words:
        kind = _get_keyword_kind(word)
        if kind is not None:
            kinds.add(kind)
        elif len(word) >= min_language_length and word not in NUMERALS and (code := to_language_code(word)):
            languages.append(code)
        elif not (languages and _is_subtag(word)):
            has_other_words = True
    if "hi" in languages and len(languages) > 1:  # with another language it means "hearing impaired", not Hindi
        languages.remove("hi")
        kinds.add("sdh")
    # "Dialogue + Signs" and "non-forced" both contain the full dialogue.
    if "full" in kinds or "non" in map(str.lower, words):
        kinds.discard("forced")
    language = languages[0] if languages else None
    return Label(language, frozenset(kinds - {"", "full"}), has_other_words)


def get_track_label(track: Track) -> Label:
    """Return the label from the language tag, title and dispositions of `track`."""
    title_label = parse_label(track.title, MIN_TITLE_LANGUAGE_LENGTH)
    disposition_kinds = {KIND_BY_KEYWORD[flag] for flag in track.flags if KIND_BY_KEYWORD.get(flag)}
    return Label(to_language_code(track.language) or title_label.language, title_label.kinds | disposition_kinds)


def _get_keyword_kind(word: str) -> str | None:
    """Return the kind that `word` names, with or without trailing digits as in `cc1`, or None."""
    keyword = word.lower()
    return KIND_BY_KEYWORD.get(keyword.rstrip(string.digits), KIND_BY_KEYWORD.get(keyword))


def _is_subtag(word: str) -> bool:
    """Return True if `word` can be the region or script of a language tag, as in en-US, es-419 and zh-Hans."""
    return len(word) == 2 or word.isdigit() or word in SCRIPT_SUBTAGS
