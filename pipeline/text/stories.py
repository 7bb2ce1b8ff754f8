"""Read a movie's story from one source: subtitles, audio description (DVS), plot or script."""

import os
import re
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

from pipeline.errors import RwmnError
from pipeline.media.audio import select_audio_tracks
from pipeline.media.dvd import list_media_parts
from pipeline.media.labels import get_track_label
from pipeline.media.probe import measure_duration, probe_media_file
from pipeline.media.processes import run_supervised
from pipeline.media.streams import MediaInfo, Track, may_have_text_track, open_input, read_media_info
from pipeline.media.timeline import fill_silences
from pipeline.records import TIMED_SOURCES, MediaFile, Movie, ParsedStory, Story, SubtitleFile
from pipeline.text.files import MAX_QUESTIONS_MB, MAX_STORY_MB, decode_text, parse_json_lines, read_text
from pipeline.text.lines import read_prose
from pipeline.text.matidx import find_movie_end
from pipeline.text.subtitle_selection import SubtitleCandidate, select_subtitles
from pipeline.text.subtitles import FORMAT_NAMES, convert_cues, parse_cues
from pipeline.text.subtitles.cue import Cue, InvalidCue

PARSER_VERSION = 4  # increment when any file would be parsed differently, so that caches read their stories again
# The ffmpeg output format and encoder for each codec. A stream copy keeps markup, and accepts text that is not UTF-8.
TRACK_OUTPUTS = {
    "subrip": ("srt", "copy"),
    "ass": ("ass", "copy"),
    "ssa": ("ass", "copy"),
    "webvtt": ("webvtt", "copy"),
    "mov_text": ("srt", "srt"),
    "text": ("srt", "srt"),
}
DVS_ANNOTATION = re.compile(r"^\s*\d+-\d+\b[\s:.]*|\{[^{}]*\}")  # cue numbers and directions for the narrator
PLACEHOLDER_FRAME_RATE = 25.0  # for parsing text whose cues have timestamps, or whose times are not used
MAX_TRACK_TITLE_LENGTH = 60
MAX_TVQA_SECONDS = 1e5


def read_story(movie: Movie, source: str, language: str | None, fill_gaps: bool) -> ParsedStory:
    """Return the story of `movie` from `source`.

    Subtitles come from the best file or track in `language`. Silent intervals become empty lines if `fill_gaps` is
    set, or if the movie has no dialogue subtitles.
    """
    media_file = movie.whole_media_file
    if source not in TIMED_SOURCES:
        path = movie.stories[source]
        return ParsedStory(read_prose(path), path.name)
    if source == "dvs":
        path = movie.stories[source]
        story, notes = read_cues(path, media_file, is_description=True)
        return ParsedStory(story, path.name, notes)

    parsed = _read_subtitles(movie, language)
    if movie.media_files and (fill_gaps or parsed.needs_transcript or not parsed.origin):
        duration = measure_duration(media_file) if media_file else find_movie_end(movie.media_files)
        return replace(parsed, story=fill_silences(parsed.story, duration), duration=duration)
    return parsed


def list_story_files(movie: Movie, source: str) -> list[Path]:
    """Return every file that `read_story` may open for `source`."""
    paths = [movie.stories.get(source)]
    if source == "subtitles":
        paths += [file.path for file in movie.subtitle_files]
    if movie.media_files and source in TIMED_SOURCES:
        last_file = movie.media_files[-1]
        paths += [*list_media_parts(last_file.path), last_file.matidx]
    return list(dict.fromkeys(filter(None, paths)))


def read_cues(
    path: Path,
    media_file: MediaFile | None = None,
    language: str | None = None,
    key: str = "",
    is_description: bool = False,
) -> tuple[Story, list[str]]:
    """Return the story in a subtitle file, and notes on its invalid cues.

    `media_file` gives MicroDVD its frame rate, and `key` selects a clip of TVQA's JSON Lines file.
    """

    def get_frame_rate() -> float:
        if media_file is None or media_file.frame_rate:
            raise RwmnError(
                f"{path}: MicroDVD has frame numbers, and there is no video to give the frame rate. "
                "Put the video beside it, or add a first line such as {1}{1}23.976."
            )
        return probe_media_file(media_file).frame_rate

    if path.suffix.lower() == ".jsonl":
        return convert_cues(read_tvqa_subtitles(path)[key], path, path.name)
    cues = parse_cues(read_text(path, MAX_STORY_MB), path, language, get_frame_rate)
    story, notes = convert_cues(cues, path, path.name)
    if is_description:
        descriptions = [DVS_ANNOTATION.sub("", line) for line in story.lines]
        story, _ = convert_cues(map(Cue, story.start, story.end, descriptions, strict=True), path, path.name)
    if not story.lines:
        raise RwmnError(f"{path}: no cues with text" if cues else f"{path}: no cues: it is not {FORMAT_NAMES}")
    return story, notes


def read_tvqa_subtitles(path: Path) -> dict[str, list[Cue | InvalidCue]]:
    """Return the cues of each clip in TVQA's JSON Lines subtitle file."""
    status = path.stat()
    return _read_tvqa_file(path, (status.st_size, status.st_ctime_ns))


def _read_subtitles(movie: Movie, language: str | None) -> ParsedStory:
    media_file = movie.whole_media_file
    candidates = _list_file_candidates(movie, language)
    media_info = _probe_tracks(media_file, candidates) if media_file else None
    location = media_file.path if media_file else movie.stories.get("subtitles")
    if media_info is None:
        return select_subtitles(candidates, language, location)

    track_candidates, track_notes = _list_track_candidates(media_info)
    parsed = select_subtitles(candidates + track_candidates, language, location, media_info.declared_duration)
    if parsed.origin and not parsed.is_forced:
        return parsed
    has_audio = bool(select_audio_tracks(media_info.list_tracks("audio"), language))
    return replace(parsed, notes=parsed.notes + track_notes, needs_transcript=has_audio)


def _list_file_candidates(movie: Movie, language: str | None) -> list[SubtitleCandidate]:
    files = movie.subtitle_files
    if not files and "subtitles" in movie.stories:
        files = [SubtitleFile(movie.stories["subtitles"])]
    media_file = movie.whole_media_file
    candidates = []
    for file in files:
        # A name relative to the media file stays valid when the data set is moved.
        name = os.path.relpath(file.path, media_file.path.parent) if media_file else file.path.name
        read = partial(read_cues, file.path, media_file, language, movie.key)
        candidates.append(SubtitleCandidate(name, file.language, file.kinds, read))
    return candidates


def _probe_tracks(media_file: MediaFile, file_candidates: list[SubtitleCandidate]) -> MediaInfo | None:
    """Return the stream information of `media_file`, or None if its tracks cannot affect the story."""
    has_dialogue_file = any(candidate.is_dialogue for candidate in file_candidates)
    if media_file.frame_rate or (has_dialogue_file and not may_have_text_track(media_file.path)):
        return None
    try:
        return read_media_info(media_file.path)
    except RwmnError:
        if not file_candidates:
            raise
        return None  # the story does not need the video, and the frames stage reports the error


def _list_track_candidates(media_info: MediaInfo) -> tuple[list[SubtitleCandidate], list[str]]:
    """Return a candidate for each text track, and a note on each other subtitle track."""
    candidates = []
    notes = []
    for track in media_info.list_tracks("subtitle"):
        name = f"track {track.index}"
        if track.title:
            name += f" ({track.title[:MAX_TRACK_TITLE_LENGTH]})"
        if track.codec in TRACK_OUTPUTS:
            label = get_track_label(track)
            read = partial(_read_track, media_info, track, name)
            candidates.append(SubtitleCandidate(name, label.language, label.kinds, read, is_track=True))
        else:
            notes.append(f"{name} is not used: {track.codec or 'its codec'} is a bitmap or unsupported format.")
    return candidates, notes


def _read_track(media_info: MediaInfo, track: Track, name: str) -> tuple[Story, list[str]]:
    output_format, encoder = TRACK_OUTPUTS[track.codec]
    location = f"{media_info.path}, {name}"
    max_bytes = MAX_STORY_MB << 20
    stream = open_input(media_info.path, itsoffset=-media_info.origin)[str(track.index)]
    output = stream.output("pipe:", format=output_format, fs=max_bytes, **{"c:s": encoder})
    command = output.global_args("-v", "error", "-copyts").compile()
    with run_supervised("ffmpeg", command, media_info.path) as process:
        data = process.read_all()
    if len(data) >= max_bytes:
        raise RwmnError(f"{location}: past the limit of {MAX_STORY_MB} MB of subtitles")
    cues = parse_cues(decode_text(data, location), location, None, lambda: PLACEHOLDER_FRAME_RATE)
    return convert_cues(cues, location, name)


@lru_cache(maxsize=1)
def _read_tvqa_file(path: Path, _file_version: tuple[int, int]) -> dict[str, list[Cue | InvalidCue]]:
    """`_file_version` invalidates the cached result."""
    cues_by_key = {}
    for line_number, clip in parse_json_lines(read_text(path, MAX_QUESTIONS_MB), path):
        if not isinstance(clip, dict) or "vid_name" not in clip or not isinstance(clip.get("sub"), list):
            raise RwmnError(f"{path}, line {line_number}: expected an object with a vid_name and a list `sub`")
        cues_by_key[str(clip["vid_name"])] = [_parse_tvqa_cue(entry, line_number) for entry in clip["sub"]]
    return cues_by_key


def _parse_tvqa_cue(entry: object, line_number: int) -> Cue | InvalidCue:
    match entry:
        case {"start": int(start) | float(start), "end": int(end) | float(end), "text": str(text)}:
            if -1 < start < MAX_TVQA_SECONDS and -1 < end < MAX_TVQA_SECONDS:
                return Cue(max(0, start), end, text)
    return InvalidCue(line_number, str(entry))
