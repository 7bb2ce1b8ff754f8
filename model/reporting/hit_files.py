"""Writes search hits as an HTML page or a CSV file."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from model.reporting.csv_files import format_csv
from model.retrieval.hits import Hit
from pipeline.cache.reader import Cache
from pipeline.errors import RwmnError
from pipeline.runtime.atomic import check_replaceable, open_atomic

CSV_COLUMNS = (
    "query",
    "movie",
    "source",
    "start",
    "end",
    "text",
    "score",
    "transcribed",
    "span_start",
    "span_end",
    "link",
    "clip",
)
# These prefixes identify an earlier output, which `--out` may overwrite, so they must not change.
HTML_PREFIX = (
    b'<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<meta name="generator" content="rwmn search">'
)
CSV_PREFIX = format_csv([CSV_COLUMNS])
PREFIXES_BY_EXTENSION = {".html": HTML_PREFIX, ".htm": HTML_PREFIX, ".csv": CSV_PREFIX}

type QueryHits = Sequence[tuple[str, Sequence[Hit]]]  # each query, with its hits


@dataclass(frozen=True)
class HitCard:
    """The values that hits.html shows for one hit."""

    movie: str
    location: str
    source_label: str
    score: float
    video_url: str  # empty if the hit has no video
    thumbnail_url: str  # empty if the hit has no keyframe
    preceding_lines: list[str]
    text: str
    following_lines: list[str]


def check_output_path(path: Path, force: bool) -> None:
    """Raise if `path` has an unsupported extension, or if it is a file that `search` did not write and not `force`."""
    prefix = PREFIXES_BY_EXTENSION.get(path.suffix.lower())
    if prefix is None:
        raise RwmnError(f"--out {path}: expected a name that ends in .html or .csv")
    check_replaceable(path, lambda content: content.removeprefix(codecs.BOM_UTF8).startswith(prefix), force)


def write_hits(path: Path, query_hits: QueryHits, notes: Sequence[str], cache: Cache) -> None:
    """Write `query_hits` in the format of the extension of `path`. Only a page shows `notes`."""
    is_csv = path.suffix.lower() == ".csv"
    content = _format_hits_csv(query_hits) if is_csv else _render_hits_page(query_hits, notes, cache)
    with open_atomic(path) as file:
        file.write(content)


def _get_video_url(hit: Hit) -> str:
    """Return a file URL with a media fragment for the start of `hit`, or "" if it has no video."""
    return f"{Path(hit.film).absolute().as_uri()}#t={hit.start:.2f}" if hit.film else ""


def _format_hits_csv(query_hits: QueryHits) -> bytes:
    rows: list[Sequence[object]] = [CSV_COLUMNS]
    for query, hits in query_hits:
        for hit in hits:
            best_match = (hit.movie, hit.source, hit.start, hit.end, hit.text, hit.score, hit.transcribed)
            rows.append((query, *best_match, *hit.span, _get_video_url(hit), hit.clip or ""))
    return codecs.BOM_UTF8 + format_csv(rows)  # Excel decodes UTF-8 only after a byte order mark


def _render_hits_page(query_hits: QueryHits, notes: Sequence[str], cache: Cache) -> bytes:
    from model.reporting.html import create_data_url, render_template  # deferred: most searches need no jinja2

    def create_card(hit: Hit) -> HitCard:
        thumbnail_url = ""
        if hit.picture is not None:
            thumbnail_url = create_data_url(cache.read_keyframe_thumbnail(hit.movie, hit.picture))
        neighbour_lines = [neighbour.text for neighbour in hit.neighbours]
        return HitCard(
            movie=hit.movie,
            location=hit.location,
            source_label=hit.label,
            score=hit.score,
            video_url=_get_video_url(hit),
            thumbnail_url=thumbnail_url,
            preceding_lines=neighbour_lines[: hit.best_index],
            text=hit.text,
            following_lines=neighbour_lines[hit.best_index :],
        )

    sections = [(query, list(map(create_card, hits))) for query, hits in query_hits]
    return render_template("hits.html", sections=sections, notes=notes)
