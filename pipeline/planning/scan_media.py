"""Scans a movie's media files: their location, content digests and headers."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from pipeline.cache.format import FORMAT, MEDIA_SETTING, PENDING, get_frames_shard
from pipeline.cache.inventory import FileVersion, ScanCache, ShardMetadata, get_file_version
from pipeline.cache.manifest import MovieEntry, get_media_digests, has_video_digest
from pipeline.cache.migrations import describe_decoding_change
from pipeline.errors import RwmnError, describe_error
from pipeline.media.dvd import list_media_parts
from pipeline.media.images import list_frame_files
from pipeline.media.streams import read_media_info
from pipeline.planning.inputs import Inputs
from pipeline.planning.options import Options
from pipeline.records import MediaFile, Movie
from pipeline.runtime.digests import compute_digest, hash_file, hash_file_samples
from pipeline.stages import load_stages
from pipeline.text.matidx import read_clip_timestamps


class MediaScanner:
    """Fills in the media fields of movie entries. Media files are large, so one is hashed only if a plan needs it."""

    def __init__(
        self, inputs: Inputs, options: Options, shards: Mapping[str, ShardMetadata], scan_cache: ScanCache
    ) -> None:
        self._origins = inputs.origins
        self._options = options
        self._shards = shards
        self._scan_cache = scan_cache
        self._expensive_stages = [stage for stage in load_stages() if stage.is_expensive and not stage.is_shared]

        previous_entries = inputs.previous.all_movies
        self._removed_entries = {
            key: entry for key, entry in previous_entries.items() if key not in inputs.origin_indices
        }
        self._hashed_quick_digests = {
            entry.get("quick_digest") for entry in previous_entries.values() if has_video_digest(entry)
        }
        has_media_shards = any(MEDIA_SETTING in metadata["settings"] for metadata in shards.values())
        self._may_hash = not options.dry_run or has_media_shards

    def scan_movie(self, entry: MovieEntry, movie: Movie, previous: MovieEntry | None, may_probe: bool) -> None:
        """Fill in `entry`. `previous` is the movie's entry in the stored manifest."""
        stored_digests = self._get_stored_digests(movie.key, previous) or self._get_digests_before_rename(movie)
        self._scan_location(entry, movie, previous)
        self._scan_digests(entry, movie, stored_digests)
        if may_probe:
            self._scan_header(entry, movie, previous)
        if note := self._describe_outdated_frames(movie):
            entry.setdefault("notes", []).append(note)

    def _get_stored_digests(self, key: str, previous: MovieEntry | None) -> dict[str, str]:
        """Return the media digests that the movie's expensive shards were computed from. They outlast the files."""
        previous_digests = get_media_digests(previous) if previous else {}
        paths = (f"{stage.directory}/{key}.h5" for stage in self._expensive_stages)
        shards = [self._shards[path] for path in paths if path in self._shards]
        shards.sort(key=lambda metadata: metadata["version"].modified_ns, reverse=True)
        candidates = [metadata["settings"].get(MEDIA_SETTING) or previous_digests for metadata in shards]
        # A shard that no job needs any more may be of a video that has been replaced since.
        if previous_digests in candidates:
            return previous_digests
        return candidates[0] if candidates else {}

    def _get_digests_before_rename(self, movie: Movie) -> dict[str, str]:
        """For a movie without media, return the digests of the one removed movie that had the same subtitle file."""
        path = movie.stories.get("subtitles")
        if movie.media_files or not self._removed_entries or not path or not path.is_file():
            return {}
        file_digest = self._scan_cache.get_file_digest(path)
        keys = [
            key
            for key, entry in self._removed_entries.items()
            if entry["stories"].get("subtitles", {}).get("file") == file_digest
        ]
        return self._get_stored_digests(keys[0], self._removed_entries[keys[0]]) if len(keys) == 1 else {}

    def _scan_location(self, entry: MovieEntry, movie: Movie, previous: MovieEntry | None) -> None:
        if previous and "media_path" in previous:
            entry["media_path"] = previous["media_path"]
        if not self._may_hash or not movie.media_files or not movie.media_files[0].path.exists():
            return
        path = movie.media_files[0].path
        root = Path(self._origins[entry["origin"]]["path"])
        entry["media_path"] = os.path.relpath(path, root)
        entry["is_on_other_disk"] = path.stat().st_dev != root.stat().st_dev
        with suppress(OSError):  # an image sequence has no quick digest, and `_scan_digests` reports an unreadable file
            cache_key = ["quick", get_file_version(path)]
            entry["quick_digest"] = self._scan_cache.get(cache_key, partial(hash_file_samples, path))

    def _scan_digests(self, entry: MovieEntry, movie: Movie, stored_digests: dict[str, str]) -> None:
        quick_digest = entry.get("quick_digest", "")
        is_selected = any(self._options.is_selected(stage.name, movie.key) for stage in self._expensive_stages)
        may_have_shards = bool(stored_digests) or quick_digest in self._hashed_quick_digests
        should_hash = may_have_shards or (self._may_hash and is_selected)

        digests = {}
        clip_errors = []
        for file in movie.media_files:
            try:
                digests[file.clip_id] = self._hash_media_file(file) if should_hash else PENDING + quick_digest
            except (RwmnError, OSError) as error:
                clip_errors.append(describe_error(error))

        if "video" in movie.errors:
            entry["video_error"] = movie.errors["video"]
        elif "archive" in movie.errors and not stored_digests:
            entry["video_error"] = movie.errors["archive"]
        elif clip_errors and not digests:
            entry["video_error"] = clip_errors[0]
        else:
            entry["video_digests"] = dict(sorted((stored_digests | digests).items()))
            entry["notes"] = [f"A clip is left out. {message}" for message in clip_errors]

    def _hash_media_file(self, file: MediaFile) -> str:
        """Return a digest of the file's content and, for a clip or an image sequence, its timestamps."""
        if file.frame_rate:
            paths, frame_indices = list_frame_files(file.path)
            return self._scan_cache.get(
                [file.frame_rate, *map(get_file_version, paths)],
                lambda: compute_digest(file.frame_rate, frame_indices, *map(hash_file, paths)),
            )
        if file.matidx:
            timestamps_digest = self._scan_cache.get(
                [file.clip_id, get_file_version(file.matidx)],
                lambda: compute_digest(np.round(read_clip_timestamps(file), 4)),
            )
            return compute_digest(self._scan_cache.get_file_digest(file.path), timestamps_digest)
        part_digests = [self._scan_cache.get_file_digest(part) for part in list_media_parts(file.path)]
        return part_digests[0] if len(part_digests) == 1 else compute_digest(part_digests)

    def _scan_header(self, entry: MovieEntry, movie: Movie, previous: MovieEntry | None) -> None:
        """Record the media file's duration, and whether it is audio-only. Both outlast the file's deletion."""
        is_audio_only = False
        if file := movie.whole_media_file:
            with suppress(RwmnError, OSError):  # the stages that open the file report the cause
                cache_key = ["header", get_media_version(file.path)]
                entry["duration"], is_audio_only = self._scan_cache.get(cache_key, partial(_read_header, file))
        elif previous and "duration" in previous and entry["video_digests"]:
            entry["duration"] = previous["duration"]
            is_audio_only = "audio_digests" in previous
        if is_audio_only:
            entry["audio_digests"] = entry["video_digests"]
            entry["video_digests"] = {}

    def _describe_outdated_frames(self, movie: Movie) -> str | None:
        """Return a note if an earlier format decoded the movie's stored frames wrongly."""
        shard = self._shards.get(get_frames_shard(movie.key))
        version = shard.get("decoding", FORMAT) if shard else FORMAT
        is_video_file = bool(movie.media_files) and not movie.media_files[0].frame_rate
        if version == FORMAT or not is_video_file or self._options.is_forced("frames", movie.key):
            return None
        path = movie.media_files[0].path
        with suppress(RwmnError, OSError):  # the stages that open the file report the cause
            cache_key = ["decoding change", version, get_file_version(path)]
            if change := self._scan_cache.get(cache_key, partial(describe_decoding_change, path, version)):
                return (
                    f"{movie.key}: when its frames were computed, {change}. "
                    "They stay in use until --force, or until its lines need further samples."
                )
        return None


def get_media_version(path: Path) -> list[FileVersion]:
    """Return a value that changes whenever the content of the media file `path` may have changed."""
    return [get_file_version(part) for part in list_media_parts(path)]


def _read_header(file: MediaFile) -> tuple[float, bool]:
    """Return the declared duration (0 if there is none), and whether the file is audio-only."""
    if file.frame_rate:
        return 0.0, False
    info = read_media_info(file.path)
    return info.declared_duration, info.is_audio_only
