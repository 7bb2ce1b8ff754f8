"""Cutting hits out of their media files."""

import os
import re
import tempfile
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

import ffmpeg

from model.retrieval.hits import Hit, format_timestamp
from pipeline.cache.format import get_speech_shard
from pipeline.cache.reader import Cache
from pipeline.errors import RwmnError, describe_error
from pipeline.media.audio import open_audio_track, select_audio_tracks
from pipeline.media.processes import run_supervised
from pipeline.media.streams import MediaInfo, Track, open_input, read_media_info
from pipeline.runtime.digests import compute_digest, hash_file_samples

MARGIN_SECONDS = 0.5
MAX_NAME_BYTES = 120
HEADER_BYTES = 4 * 2**20  # a clip's comment lies within its first bytes
VIDEO_OPTIONS = {"vcodec": "libx264", "preset": "veryfast", "crf": 20, "pix_fmt": "yuv420p"}


def cut_clip(hit: Hit, cache: Cache, output_directory: Path) -> Path:
    """Return the path of the hit's MP4 clip. An identical clip is reused, and no file is ever replaced."""
    media_info = read_media_info(_get_indexed_path(hit, cache))
    tracks = _select_clip_tracks(media_info, cache, hit.movie)
    start = max(0.0, hit.span[0] - MARGIN_SECONDS)
    end = hit.span[1] + MARGIN_SECONDS
    span = (start, end)
    status = media_info.path.stat()
    track_indices = [track.index for track in tracks]
    comment = f"rwmn clip {compute_digest(hit.film, status.st_size, status.st_mtime_ns, span, track_indices)}"
    stem = _format_file_stem(hit)
    for number in count(1):
        path = output_directory / (f"{stem}.mp4" if number == 1 else f"{stem}_{number}.mp4")
        if not path.exists(follow_symlinks=False):
            break
        if _has_comment(path, comment):
            return path
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=output_directory) as temporary_directory:
        temporary_path = Path(temporary_directory, "clip.mp4").absolute()
        _encode_clip(media_info, tracks, span, comment, temporary_path)
        return temporary_path.rename(path)


def _format_file_stem(hit: Hit) -> str:
    """Return MOVIE_TIMESTAMP. A long key is truncated at its start, since its end identifies the episode."""
    slug = re.sub(r"\W+", "-", hit.movie)
    truncated_slug = slug.encode()[-MAX_NAME_BYTES:].decode(errors="ignore").strip("-")
    timestamp = format_timestamp(hit.span[0]).replace(":", "-")
    return f"{truncated_slug or 'film'}_{timestamp}"


def _get_indexed_path(hit: Hit, cache: Cache) -> Path:
    """Return the hit's media file. Raise unless it is the file that the hit's timestamps refer to."""
    if not hit.film:
        raise RwmnError(f"{hit.movie} has no single video file")
    path = Path(hit.film)
    if not path.is_file():
        raise RwmnError(f"{path}: no such file")
    try:
        actual_digest = hash_file_samples(path)
    except OSError as error:
        raise RwmnError(describe_error(error)) from error
    if cache.manifest.movies[hit.movie].get("quick_digest", actual_digest) != actual_digest:
        raise RwmnError(
            f"{path} has changed since it was indexed, so the hit's timestamps may not apply. "
            f"Run: rwmn-cli index --cache {cache.path}"
        )
    return path


def _select_clip_tracks(media_info: MediaInfo, cache: Cache, key: str) -> list[Track]:
    """Return the audio tracks that the movie's transcript came from, or else the one that --language selects."""
    tracks = media_info.list_tracks("audio")
    if cache.is_transcribed(key):
        with cache.open_shard(get_speech_shard(key)) as shard:
            transcribed_indices = list(shard.attrs.get("audio_tracks", ()))  # format 2 has none
        if transcribed_indices:
            return [track for track in tracks if track.index in transcribed_indices]
    return (select_audio_tracks(tracks, cache.settings.language) or tracks)[:1]


def _has_comment(path: Path, comment: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return comment.encode() in file.read(HEADER_BYTES)


def _encode_clip(
    media_info: MediaInfo, tracks: Sequence[Track], span: tuple[float, float], comment: str, output_path: Path
) -> None:
    """Re-encode `span` of the file. A stream copy would be faster, but could only start at a keyframe."""
    start, end = span
    span_options = {"ss": start, "t": end - start}
    options: dict[str, Any] = {"movflags": "+faststart", "map_chapters": -1, "metadata": f"comment={comment}"}
    if media_info.is_recording or media_info.is_audio_only:
        # These may have no seek index, so they are decoded from the start.
        source = open_input(media_info.path)
        options |= span_options
    else:
        source = open_input(media_info.path, **span_options)
    streams = []
    video_indices = [stream["index"] for stream in media_info.video_streams if stream.get("width")]
    if video_indices:
        streams.append(source[str(video_indices[0])])
        options |= VIDEO_OPTIONS | {"vf": "crop=trunc(iw/2)*2:trunc(ih/2)*2"}  # yuv420p needs even sizes
    if tracks:
        streams.append(_mix_tracks([open_audio_track(source, media_info, track) for track in tracks]))
        options["acodec"] = "aac"
    output_url = os.fsencode(f"file:{output_path}")  # ffmpeg-python cannot hash a str path that is not UTF-8
    # The progress output shows that ffmpeg has not hung.
    output = ffmpeg.output(*streams, output_url, **options).global_args("-v", "error", "-progress", "pipe:1")
    with run_supervised("ffmpeg", output.compile(), media_info.path) as child:
        progress = child.read_all().decode()
    progress_pattern = r"^frame=[1-9]" if video_indices else r"^out_time_us=[1-9]"
    if not re.search(progress_pattern, progress, re.MULTILINE):
        media_type = "picture" if video_indices else "audio"
        raise RwmnError(f"{media_info.path}: it has no {media_type} at {format_timestamp(start)}")


def _mix_tracks(streams: Sequence[Any]) -> Any:
    if len(streams) == 1:
        return streams[0]
    # amix ignores timestamps, so a track that starts late is padded first.
    padded = [stream.filter("aresample", first_pts=0, **{"async": 1}) for stream in streams]
    return ffmpeg.filter(padded, "amix", inputs=len(padded), normalize=0)
