"""Choose the video, DVD title, image sequence or audio file of each movie."""

import posixpath
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from pipeline.datasets.directory.dvd import DVD_FILE, find_dvd_titles
from pipeline.datasets.directory.pairing import NameIndex, Target
from pipeline.datasets.listing import AUDIO, VIDEOS, Entry, Listing, get_extension
from pipeline.errors import RwmnError
from pipeline.media.streams import read_media_info
from pipeline.records import MediaFile, ReadOptions

DUB_DIRECTORY = re.compile(r"\b(audio|sounds?|dubs?)\b", re.IGNORECASE)


def collect_media(listing: Listing, options: ReadOptions) -> tuple[dict[str, MediaFile], list[Target]]:
    """Return the media of each movie by key, and the targets that subtitles can be paired with.

    The targets include the removed movies that the cache has frames of.
    """
    plain_videos = [entry for entry in listing.videos if not DVD_FILE.fullmatch(entry.path.name)]
    media_by_key = collect_videos(listing, plain_videos, options.picture_rate, str)
    targets = [Target.from_key(key) for key in media_by_key]
    targets += _add_dvd_titles(media_by_key, listing)
    targets += _add_unavailable_media(media_by_key, listing, options)

    audio_keys = {entry.name for entry in listing.audio} - options.cached_video_keys
    cached_keys = {key for key, has_media in options.cached_movies.items() if has_media}
    removed_keys = (cached_keys | options.cached_video_keys) - media_by_key.keys() - audio_keys
    targets += [Target.from_key(key, is_removed=True) for key in sorted(removed_keys)]
    targets += _add_audio(media_by_key, listing, NameIndex(targets), options)
    return media_by_key, targets


def collect_videos(
    listing: Listing, videos: Iterable[Entry], frame_rate: float | None, get_key: Callable[[str], str]
) -> dict[str, MediaFile]:
    """Return `videos` by key and, given `frame_rate`, each image sequence whose key no video has."""
    media_by_key: dict[str, MediaFile] = {}
    for entry in videos:
        _add_media(media_by_key, get_key(entry.name), MediaFile(entry.path))
    video_keys = set(media_by_key)
    for entry in listing.frame_directories:
        key = get_key(entry.name)
        if key in video_keys:
            listing.unused_reasons[entry.path] = "a video has the same key as the image sequence"
        elif frame_rate:
            _add_media(media_by_key, key, MediaFile(entry.path, frame_rate=frame_rate))
        else:
            listing.unused_reasons[entry.path] = (
                "an image sequence needs its frames per second as --picture-rate (TVQA's is 3)"
            )
    return media_by_key


def _add_media(media_by_key: dict[str, MediaFile], key: str, media_file: MediaFile) -> None:
    if key in media_by_key:
        raise RwmnError(f"{media_by_key[key].path} and {media_file.path} would both be the movie {key}. Rename one.")
    media_by_key[key] = media_file


def _add_dvd_titles(media_by_key: dict[str, MediaFile], listing: Listing) -> list[Target]:
    dvd_files = [entry for entry in listing.videos if DVD_FILE.fullmatch(entry.path.name)]
    for entry in dvd_files:
        listing.unused_reasons[entry.path] = "the first part of the DVD title is missing"
    targets = []
    for title in find_dvd_titles(dvd_files, set(media_by_key)):
        _add_media(media_by_key, title.key, MediaFile(title.first_part.path))
        # DVD rippers name a title's subtitles after its first VOB or after its IFO.
        prefix = title.first_part.name.removesuffix("_1")
        aliases = (title.first_part.name, f"{prefix}_0", prefix)
        stem = posixpath.basename(title.key)
        targets.append(
            Target(title.key, title.disc_directory, stem, aliases, is_dvd=True, is_bonus_title=not title.is_main)
        )
    return targets


def _add_unavailable_media(media_by_key: dict[str, MediaFile], listing: Listing, options: ReadOptions) -> list[Target]:
    """Keep a cached movie whose file is a dead link. It fails until the link resolves, and --prune keeps its shards."""
    targets = []
    for key, path in listing.dead_links:
        extensions = VIDEOS if key in options.cached_video_keys else (*VIDEOS, *AUDIO)
        if options.cached_movies.get(key) and key not in media_by_key and get_extension(path.name) in extensions:
            media_by_key[key] = MediaFile(path)
            targets.append(Target.from_key(key))
    return targets


def _add_audio(
    media_by_key: dict[str, MediaFile], listing: Listing, videos: NameIndex, options: ReadOptions
) -> list[Target]:
    targets = []
    for key, path in sorted(listing.audio, key=lambda entry: AUDIO.index(get_extension(entry.path.name))):
        if key in media_by_key:
            listing.unused_reasons[path] = "another media file has the same key"
        elif key in options.cached_video_keys and not _has_video_track(path):
            listing.unused_reasons[path] = "it would replace the cached frames of a removed video (see --prune)"
        elif not options.cached_movies.get(key) and _is_external_track(key, videos):
            listing.unused_reasons[path] = "external audio tracks of a video are not read"
        else:
            media_by_key[key] = MediaFile(path)
            targets.append(Target.from_key(key, is_audio=True))
    return targets


def _has_video_track(path: Path) -> bool:
    """Return True if a file with an audio extension contains video, as an .ogg file can."""
    try:
        return not read_media_info(path).is_audio_only
    except RwmnError:
        return False


def _is_external_track(name: str, videos: NameIndex) -> bool:
    """Return True if the audio file `name` is a video's dub or commentary, as in `movie.en` or `Audio/movie`."""
    *directories, stem = name.split("/")
    directories = [directory for directory in directories if not DUB_DIRECTORY.search(directory)]
    candidates = (name, posixpath.join(*directories, stem))
    return any(videos.find_target(candidate, allow_trailing_words=True) for candidate in candidates)
