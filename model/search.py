"""The `search` command: finding the lines and shots of a cache's movies that match a query."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from model.reporting.hit_files import check_output_path, write_hits
from model.retrieval.clips import cut_clip
from model.retrieval.hits import KEYFRAME_SOURCE, Hit
from model.retrieval.image_search import ImageSearcher
from model.retrieval.text_search import TextSearcher, normalize_query, open_cache
from pipeline.cache.reader import Cache
from pipeline.errors import RwmnError
from pipeline.runtime.escaping import escape_control_characters
from pipeline.text.files import read_text

MAX_TOP = 10_000
MAX_QUERY_FILE_MB = 10
WORDS = "words"


@dataclass
class Result:
    query: str
    hits: list[Hit]  # by descending score

    def __str__(self) -> str:
        lines = [self.query if self.hits else f"Nothing matches: {self.query}"]
        for hit in self.hits:
            lines.append(f"  {hit.score:.2f}  {hit.movie}  {hit.location}  ({hit.label})  {hit.text}".rstrip())
            if hit.source != KEYFRAME_SOURCE:
                lines += [f"        + {neighbour.text}" for neighbour in hit.neighbours]
        return "\n".join(lines)


@dataclass
class Results:
    results: list[Result]  # one for each query, in order
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)  # the errors of clips that could not be cut

    def __str__(self) -> str:
        paragraphs = [str(result) for result in self.results]
        if self.notes:
            paragraphs.append("\n".join(self.notes))
        return escape_control_characters("\n\n".join(paragraphs))


def search(
    query: str | Sequence[str] = (),
    cache: str | Path = "features",
    *,
    queries: str | Path | None = None,
    within: str | None = None,
    movies: str | Sequence[str] = (),
    source: str | None = None,
    top: int = 10,
    out: str | Path | None = None,
    clips: str | Path | None = None,
    force: bool = False,
    device: str = "auto",
) -> Results:
    """Run `rwmn-cli search` for one query or several. `queries` is a file of queries, and `within` is --in."""
    query_texts = _read_queries(query, queries)
    _validate_options(within, source, top, clips, device)
    if out:
        check_output_path(Path(out), force)
    opened_cache = open_cache(cache)
    movie_names = [movies] if isinstance(movies, str) else movies
    keys = list(dict.fromkeys(map(opened_cache.resolve_key, movie_names)))

    output = Results([Result(text, []) for text in query_texts])
    image_searcher = ImageSearcher(opened_cache, keys)
    is_text_only = within == WORDS or bool(source)
    if within != KEYFRAME_SOURCE:
        text_searcher = TextSearcher(opened_cache, keys, source)
        if is_text_only or not image_searcher.indexed_keys:
            text_searcher.require_lines()
        output.notes += text_searcher.notes
        for result in output.results:
            result.hits = text_searcher.find_hits(result.query, top)
    if not is_text_only:
        hits_by_query = image_searcher.find_hits(query_texts, top, device, is_required=within == KEYFRAME_SOURCE)
        for result, image_hits in zip(output.results, hits_by_query, strict=True):
            result.hits = sorted(result.hits + image_hits, key=lambda hit: -hit.score)[:top]
        output.notes += image_searcher.notes

    hits = [hit for result in output.results for hit in result.hits]
    for hit in hits:
        _attach_metadata(hit, opened_cache, image_searcher)
    if clips:
        _cut_clips([hit for hit in hits if hit.is_timed], opened_cache, Path(clips), output)
    if out:
        write_hits(Path(out), [(result.query, result.hits) for result in output.results], output.notes, opened_cache)
        output.notes.append(f"Wrote {out}")
    return output


def _read_queries(query: str | Sequence[str], query_file: str | Path | None) -> list[str]:
    """Return the validated queries of either `query` or `query_file`."""
    texts = [query] if isinstance(query, str) else list(query)
    if bool(texts) == bool(query_file):
        raise RwmnError("Give the words to search for, or --queries FILE, but not both.")
    if not query_file:
        return [normalize_query(text, "The query") for text in texts]
    lines = read_text(Path(query_file), MAX_QUERY_FILE_MB).split("\n")
    texts = [
        normalize_query(line, f"{query_file}, line {line_number}: the query", needs_words=False)
        for line_number, line in enumerate(lines, 1)
        if line.strip()
    ]
    if not texts:
        raise RwmnError(f"{query_file}: it has no queries. Write one on each line.")
    return texts


def _validate_options(within: str | None, source: str | None, top: int, clips: str | Path | None, device: str) -> None:
    if within not in (None, WORDS, KEYFRAME_SOURCE):
        raise RwmnError(f"--in {within}: expected words or pictures")
    if within == KEYFRAME_SOURCE and source:
        raise RwmnError("--source selects a text source, so it cannot be combined with --in pictures.")
    if not 1 <= top <= MAX_TOP:
        raise RwmnError(f"--top {top}: expected 1 to {MAX_TOP:,}")
    if clips and Path(clips).exists() and not Path(clips).is_dir():
        raise RwmnError(f"--clips {clips} is a file. Give a directory.")
    if device not in ("auto", "cpu"):  # these are always valid, and resolving them would import torch
        from pipeline.runtime.devices import resolve_devices

        resolve_devices(device)


def _attach_metadata(hit: Hit, cache: Cache, image_searcher: ImageSearcher) -> None:
    """Set the fields `picture`, `film` and `transcribed` of `hit`."""
    entry = cache.manifest.movies[hit.movie]
    if hit.is_timed and hit.source != KEYFRAME_SOURCE:
        hit.picture = image_searcher.find_keyframe_at(hit.movie, (hit.start + hit.end) / 2)
    if hit.is_timed and "media_path" in entry:
        input_directory = cache.manifest.origins[entry["origin"]]["path"]
        hit.film = str(Path(input_directory, entry["media_path"]))
    has_subtitle = bool(hit.text) and hit.source in ("subtitles", KEYFRAME_SOURCE)
    hit.transcribed = has_subtitle and cache.is_transcribed(hit.movie)


def _cut_clips(hits: list[Hit], cache: Cache, output_directory: Path, output: Results) -> None:
    """Cut a clip for each of `hits`, and add the errors and a summary to `output`."""
    if not hits:
        output.notes.append("No clips: no hit has a timestamp.")
        return
    errors = []
    for hit in hits:
        try:
            hit.clip = str(cut_clip(hit, cache, output_directory))
        except RwmnError as error:
            errors.append(str(error))
    output.failures = list(dict.fromkeys(errors))
    clip_paths = {hit.clip for hit in hits if hit.clip}
    output.notes.append(f"Clips in {output_directory}: {len(clip_paths)}")
