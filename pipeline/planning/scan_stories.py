"""Scans a movie's stories: their digests, and whether their timestamps fit its media file."""

import statistics
from functools import partial

from pipeline.cache.format import PENDING
from pipeline.cache.inventory import ScanCache, get_file_version
from pipeline.cache.manifest import MovieEntry, Settings, StoryMetadata, get_media_digests
from pipeline.errors import RwmnError, describe_error
from pipeline.media.probe import measure_duration
from pipeline.planning.scan_media import get_media_version
from pipeline.records import SOURCES, TIMED_SOURCES, Movie, Story
from pipeline.stages.state import describe_story
from pipeline.text.stories import PARSER_VERSION, list_story_files, read_story

# The subtitles of a video that a dry run does not open.
UNREAD_STORY = StoryMetadata(digest=PENDING, file=None, lines=0, has_words=False, seconds=0.0)


class StoryScanner:
    """Fills in the `stories` of movie entries, after their media fields."""

    def __init__(self, settings: Settings, scan_cache: ScanCache) -> None:
        self._settings = settings
        self._scan_cache = scan_cache
        self.parsed_stories: dict[tuple[str, str], Story] = {}  # by (digest, source)

    def scan_movie(self, entry: MovieEntry, movie: Movie, previous: MovieEntry | None, may_probe: bool) -> None:
        """Fill in `entry`. `previous` is the movie's entry in the stored manifest."""
        # A deleted video may have provided the cues, their frame rate or the silences, so its stories are retained.
        is_media_deleted = bool(get_media_digests(entry)) and not movie.media_files
        retained = previous["stories"] if previous and is_media_deleted else {}
        for source in SOURCES:
            try:
                metadata = self._scan_story(movie, source, retained.get(source), may_probe)
                if metadata and may_probe:
                    self._check_timestamps(metadata, movie, entry.get("duration", 0.0))
            except (RwmnError, OSError) as error:
                metadata = {"error": describe_error(error)}
            if metadata:
                entry["stories"][source] = metadata
        if "subtitles" not in entry["stories"]:
            entry["video_digests"] = {}

    def _scan_story(
        self, movie: Movie, source: str, retained: StoryMetadata | None, may_probe: bool
    ) -> StoryMetadata | None:
        if path := movie.stories.get(source):
            if retained and retained.get("file") == self._scan_cache.get_file_digest(path):
                return retained
        elif source != "subtitles":
            return None
        elif not movie.media_files:
            return retained
        elif not may_probe:
            return UNREAD_STORY

        settings = self._settings
        file_versions = [get_file_version(file) for file in list_story_files(movie, source)]
        parser_options = [settings.language, settings.fill_gaps, settings.picture_rate]
        # The movie's key is part of the cache key, as TVQA has the subtitles of all clips in one file.
        cache_key = [PARSER_VERSION, movie.key, source, file_versions, parser_options]
        return self._scan_cache.get(cache_key, partial(self._parse_story, movie, source))

    def _parse_story(self, movie: Movie, source: str) -> StoryMetadata:
        parsed = read_story(movie, source, self._settings.language, self._settings.fill_gaps)
        story = parsed.story
        path = movie.stories.get(source)
        metadata = describe_story(story) | {
            "file": self._scan_cache.get_file_digest(path) if path else None,
            "origin": parsed.origin,
            "notes": parsed.notes,
            "needs_transcript": parsed.needs_transcript,
        }
        self.parsed_stories[metadata["digest"], source] = story

        rows = zip(story.start, story.end, story.lines, strict=True)
        cues = [(start, end, text) for start, end, text in rows if text]
        if cues and source in TIMED_SOURCES:
            metadata["median_start"] = statistics.median_low(start for start, _, _ in cues)
        if parsed.needs_transcript:
            metadata["seconds"] = parsed.duration
            metadata["forced_cues"] = cues
        return metadata

    def _check_timestamps(self, metadata: StoryMetadata, movie: Movie, duration: float) -> None:
        """Raise if most cues start after the movie's end. `duration` is the header's, and 0 if it is unknown."""
        median_start = metadata.get("median_start")
        if median_start is None or median_start < duration:
            return
        file = movie.whole_media_file
        if file:  # a header's duration can be missing or too short
            try:
                cache_key = ["duration", get_media_version(file.path), file.frame_rate]
                duration = self._scan_cache.get(cache_key, partial(measure_duration, file))
            except RwmnError, OSError:  # the stages that open the file report the cause
                return
        if 0 < duration <= median_start:
            raise RwmnError(
                f"{file.path if file else movie.key}: most subtitles of {metadata['origin']} start at "
                f"{median_start:.0f} s or later, but the movie ends at {duration:.0f} s. They belong to another cut "
                "or another movie. Rename or remove them."
            )
