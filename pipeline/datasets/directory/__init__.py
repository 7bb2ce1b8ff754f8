"""A plain directory: videos and audio files, subtitles beside or inside them, and stories in text files."""

import posixpath
import re
from collections.abc import Callable, Set
from contextlib import suppress
from functools import cache
from pathlib import Path

from pipeline.datasets.directory.media_files import collect_media
from pipeline.datasets.directory.pairing import pair_subtitles
from pipeline.datasets.listing import SUBTITLES, Entry, Listing, get_extension, list_directory
from pipeline.datasets.questions import list_referenced_movies
from pipeline.datasets.unused import UNREAD_QUESTIONS, abbreviate_notes, describe_unused_files, is_question_file
from pipeline.errors import RwmnError
from pipeline.records import Dataset, Movie, ReadOptions, SubtitleFile
from pipeline.text.files import MAX_STORY_MB, decode_text
from pipeline.text.stories import PLACEHOLDER_FRAME_RATE
from pipeline.text.subtitles import parse_cues
from pipeline.text.subtitles.cue import Cue

QUESTION_FILES = ("qa.json", "qa.jsonl", "qa.csv", "qa.xlsx", "qa.ods")
TABLE_EXTENSIONS = (".json", ".jsonl", ".csv", ".tsv", ".xlsx", ".ods")
QUESTION_STEMS = ("qa", "questions")
# Whole stems only: "Licence to Kill" and "Copying Beethoven" are stories.
DOCUMENTATION_STEM = re.compile(
    r"""
      read[ _-]?me ([ ._-] (first | 1st | [a-z]{2}))?
    | (licen[cs]es? | copying) ([ ._-]? (mit | bsd | apache | [al]?gpl | cc[\w-]* | lesser | lib))? [\d.v-]*
    | changelog
    | requirements ([_-] (dev | test | docs))?
    """,
    re.IGNORECASE | re.VERBOSE,
)
HEADER_BYTES = 1 << 14


def matches_layout(root: Path) -> bool:
    return True


def read_dataset(root: Path, options: ReadOptions) -> Dataset:
    listing = list_directory(root)
    default_question_file = next((root / name for name in QUESTION_FILES if (root / name).exists()), None)
    default_question_files = [default_question_file] if default_question_file else []
    question_files = options.question_files or default_question_files

    @cache
    def get_referenced() -> set[str]:
        return {name for path in question_files for name in list_referenced_movies(path, options.fields)}

    media_by_key, targets = collect_media(listing, options)
    movies = {key: Movie(key, posixpath.basename(key), media_files=[media]) for key, media in media_by_key.items()}

    movie_names = media_by_key.keys() | {entry.name for entry in listing.subtitles}
    cue_texts = [entry for entry in listing.texts if _is_subtitle_text(entry, movie_names)]
    files_by_key, notes = pair_subtitles(listing.subtitles + cue_texts, targets, options.cached_movies, get_referenced)
    for key, files in files_by_key.items():
        _add_subtitles(_get_or_add_movie(movies, key), files, options.language, listing)

    is_text_only = not movies and not targets
    for entry in sorted(set(listing.texts) - set(cue_texts)):
        if reason := _get_non_story_reason(entry, options, get_referenced, is_text_only):
            listing.unused_reasons[entry.path] = reason
        else:
            _get_or_add_movie(movies, entry.name).stories.setdefault("plot", entry.path)
            listing.unused_reasons[entry.path] = "another text file has the same key"

    dataset = Dataset(dict(sorted(movies.items())), dict.fromkeys(default_question_files))
    _mark_tables(listing)
    dataset.notes = describe_unused_files(listing, dataset, options, "the file type is not supported") + notes
    if not movies:
        details = abbreviate_notes(dataset.notes)
        raise RwmnError(
            f"{root}: unknown layout. Expected videos, audio files, subtitle files or stories as .txt, in any "
            f"subdirectory, or MovieQA (data/qa.json and story/), TVQA, bAbI, DAQUAR or VQA. {details}".strip()
        )
    return dataset


def _get_or_add_movie(movies: dict[str, Movie], key: str) -> Movie:
    return movies.setdefault(key, Movie(key, posixpath.basename(key)))


def _add_subtitles(movie: Movie, files: list[SubtitleFile], language: str | None, listing: Listing) -> None:
    """Give `movie` its subtitle files in order of preference, and an audio description if one is in `language`."""
    expected_language = language or "en"

    def is_foreign(file: SubtitleFile) -> bool:
        return file.language not in (expected_language, None)

    def get_rank(file: SubtitleFile) -> tuple[bool, bool, int, int]:
        extension = get_extension(file.path.name)
        format_rank = SUBTITLES.index(extension) if extension in SUBTITLES else len(SUBTITLES)
        return is_foreign(file), not file.language, len(file.kinds), format_rank

    files = sorted(files, key=get_rank)
    movie.subtitle_files = [file for file in files if "descriptions" not in file.kinds]
    if movie.subtitle_files:
        movie.stories["subtitles"] = movie.subtitle_files[0].path

    descriptions = [file for file in files if "descriptions" in file.kinds]
    for file in descriptions:
        listing.unused_reasons[file.path] = f"only a movie's first audio description in {expected_language} is read"
    accepts_any_language = not language and len({file.language for file in descriptions}) == 1
    if descriptions and (accepts_any_language or not is_foreign(descriptions[0])):
        movie.stories["dvs"] = descriptions[0].path


def _is_subtitle_text(entry: Entry, movie_names: Set[str]) -> bool:
    """Return True if a .txt or .xml file has a movie's name and starts with cues, as MicroDVD and TTML files do."""
    if entry.name not in movie_names and entry.name.rpartition(".")[0] not in movie_names:
        return False
    with suppress(RwmnError, OSError):
        text = _read_header(entry.path)
        # Notes on a movie have timestamps too, but no arrows or brackets.
        if "-->" in text or text.startswith(("{", "[", "<")):
            cues = parse_cues(text, entry.path, None, lambda: PLACEHOLDER_FRAME_RATE)
            return 2 * sum(isinstance(cue, Cue) for cue in cues) > len(cues)
    return False


def _get_non_story_reason(
    entry: Entry, options: ReadOptions, get_referenced: Callable[[], Set[str]], is_text_only: bool
) -> str | None:
    """Return why the text file is not a story, or None if it is one."""
    if get_extension(entry.path.name) != ".txt":
        return "an XML file is read only as the TTML subtitles of a movie with the same name"
    stem = posixpath.basename(entry.name)
    reason = None
    if is_question_file(entry.path, options) or stem.lower() in QUESTION_STEMS:
        reason = UNREAD_QUESTIONS
    elif DOCUMENTATION_STEM.fullmatch(stem):
        reason = "a README, licence or similar file is a story only if a question refers to it"
    elif not is_text_only:  # a stray file must not fail a library of videos
        reason = _get_content_error(entry.path)
    return reason if reason and get_referenced().isdisjoint((entry.name, stem)) else None


def _get_content_error(path: Path) -> str | None:
    try:
        if path.stat().st_size > MAX_STORY_MB << 20:
            return f"the text file exceeds the limit of {MAX_STORY_MB} MB"
        if not any(map(str.isalnum, _read_header(path))):
            return "the text file has no words"
    except RwmnError, OSError:
        return "the file cannot be read as text"
    return None


def _read_header(path: Path) -> str:
    with path.open("rb") as file:
        return decode_text(file.read(HEADER_BYTES), path).lstrip()


def _mark_tables(listing: Listing) -> None:
    """Give the files that could be passed to --questions a reason that says so."""
    for directory, file_names in listing.file_names.items():
        for name in file_names:
            if get_extension(name) in TABLE_EXTENSIONS:
                listing.unused_reasons[directory / name] = UNREAD_QUESTIONS
