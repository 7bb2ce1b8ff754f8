"""TVQA (Lei et al. 2018): tvqa_SPLIT.jsonl, subtitles as one JSON Lines file or as SRT, and directories of frames.

Each clip is a movie, and its key is its vid_name, wherever its files are.
"""

from pathlib import Path
from posixpath import basename

from pipeline.datasets.directory.media_files import collect_videos
from pipeline.datasets.listing import is_hidden, list_directory
from pipeline.datasets.unused import abbreviate_notes, describe_unused_files
from pipeline.errors import RwmnError
from pipeline.records import SPLITS, Dataset, Movie, ReadOptions
from pipeline.text.stories import read_tvqa_subtitles

SEARCH_DIRECTORIES = (".", "data", "tvqa_qa_release", "data/tvqa_qa_release", "tvqa_subtitles")


def matches_layout(root: Path) -> bool:
    return bool(_find_question_files(root))


def read_dataset(root: Path, options: ReadOptions) -> Dataset:
    listing = list_directory(root)
    subtitles = {basename(entry.name): entry.path for entry in listing.subtitles}
    subtitle_tables = _find_files(root, "*subtitles*.jsonl")
    if subtitle_tables:
        subtitles |= dict.fromkeys(read_tvqa_subtitles(subtitle_tables[0]), subtitle_tables[0])
    for entry in listing.subtitles:
        listing.unused_reasons[entry.path] = "another file has the subtitles of the clip"
    media_by_key = collect_videos(listing, listing.videos, options.picture_rate, basename)

    dataset = Dataset({}, _find_question_files(root))
    for key in sorted(subtitles.keys() | media_by_key.keys()):
        movie = Movie(key, key)
        if key in subtitles:
            movie.stories["subtitles"] = subtitles[key]
        if key in media_by_key:
            movie.media_files.append(media_by_key[key])
        dataset.movies[key] = movie
    dataset.notes = describe_unused_files(listing, dataset, options, "not part of the TVQA layout")
    if not dataset.movies:
        raise RwmnError(
            f"{root}: it has TVQA's question files, but no subtitles. "
            f"Add tvqa_preprocessed_subtitles.jsonl or tvqa_subtitles/. {abbreviate_notes(dataset.notes)}".strip()
        )
    return dataset


def _find_question_files(root: Path) -> dict[Path, str | None]:
    return {path: split for split in SPLITS for path in _find_files(root, f"tvqa_{split}*.jsonl")[:1]}


def _find_files(root: Path, pattern: str) -> list[Path]:
    paths = [path for directory in SEARCH_DIRECTORIES for path in sorted((root / directory).glob(pattern))]
    return [path for path in paths if not is_hidden(path.name)]
