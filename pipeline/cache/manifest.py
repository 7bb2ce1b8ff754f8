"""The manifest: a cache's data sets, settings and movies, and the fingerprint that each shard must have."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import NotRequired, TypedDict

from pipeline.cache.format import FORMAT, MANIFEST_FILE, PENDING
from pipeline.cache.migrations import upgrade_manifest
from pipeline.errors import RwmnError


@dataclass(frozen=True)
class Settings:
    """The options that determine the content of shards. The field names are stored, and printed by `status`."""

    backbone: str = "resnet152"
    weights: str | None = None  # a file; None means the backbone's weights on the model hub
    weights_digest: str | None = None
    fps: float = 6.0
    all_frames: bool = False
    fill_gaps: bool = False
    language: str | None = None
    picture_rate: float | None = None  # of image sequences, which are read as videos only if it is set
    vectors: str = "own"  # or plots, google-news, or a file
    keep_vectors: bool = False
    sketch_seed: int = 0
    encoder: str | None = None  # a sentence encoder: a name on the model hub, or a directory
    precision: str = "auto"  # for new backbone shards. Each shard records its precision, so none becomes stale.
    encoder_digest: str | None = None
    searchable: bool = False  # whether `index` has run, which enables the `search` stage
    frames: bool = True  # whether `features` has run, which enables the `frames` stage
    speech: str | None = None  # a Whisper model, named like `encoder`
    speech_digest: str | None = None
    pictures: str | None = None  # an image-text model, named like `encoder`
    pictures_digest: str | None = None

    def get_vectors_name(self, source: str) -> str:
        """Return the name of the word vector shard that encodes `source`."""
        return {"own": source, "plots": "plot", "google-news": "google-news"}.get(self.vectors, "file")

    def describe_vectors(self, sources: list[str]) -> str:
        """Return which text the word vectors of `sources` were trained on, or the name of their file."""
        if self.vectors not in ("own", "plots"):
            return Path(self.vectors).name
        names = dict.fromkeys(map(self.get_vectors_name, sources))
        return f"trained on {' and on '.join(names)} text"


class StoryMetadata(TypedDict, total=False):
    """Has either `error` or the other keys."""

    digest: str  # of the lines and their timestamps
    file: str | None  # digest of the file that they were read from
    lines: int
    has_words: bool
    seconds: float  # covered by lines
    origin: str  # the file or track that they were read from, or the stage that generated them
    notes: list[str]  # on unused files and unreadable cues
    median_start: float  # of the cues, in seconds
    needs_transcript: bool  # whether the movie has audio, and no subtitles other than forced ones
    forced_cues: list[tuple[float, float, str]]  # (start, end, text) of those, which are merged into the transcript
    shard_fingerprint: str  # of the shard that holds a generated story
    error: str


class MovieEntry(TypedDict):
    origin: int  # index into `Manifest.origins`
    name: str
    split: str
    stories: dict[str, StoryMetadata]  # by source
    video_digests: dict[str, str]  # by clip ID: of the content and its timestamps. Deleted videos remain.
    audio_digests: NotRequired[dict[str, str]]  # the same, for a media file without a video stream
    video_error: NotRequired[str]
    media_path: NotRequired[str]  # of the media file or the first clip, relative to the origin
    duration: NotRequired[float]  # of that file in seconds, according to its header
    quick_digest: NotRequired[str]  # of that file's size and three samples of its bytes
    is_on_other_disk: NotRequired[bool]  # whether that file and the origin are on different file systems
    notes: NotRequired[list[str]]
    image_digest: NotRequired[str]  # of a still image
    image_error: NotRequired[str]
    shard_index: NotRequired[int]  # of the `images` shard that holds the still image


def has_video_digest(entry: MovieEntry) -> bool:
    """Return True if the movie has a video that has been hashed."""
    return any(not digest.startswith(PENDING) for digest in entry["video_digests"].values())


def get_media_digests(entry: MovieEntry) -> dict[str, str]:
    """Return the content digest of each of the movie's media files, whether video or audio-only."""
    return entry["video_digests"] or entry.get("audio_digests", {})


class Origin(TypedDict):
    """A data set directory."""

    path: str
    question_files: list[str]  # as given with --questions; relative to `path` if inside it
    fields: dict[str, str]  # as given with --field
    question_count: int  # the questions file lists the origins' questions in order


@dataclass
class Manifest:
    settings: Settings = field(default_factory=Settings)
    origins: list[Origin] = field(default_factory=list)
    is_sample: bool = False
    movies: dict[str, MovieEntry] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)  # keys of removed movies, which questions may still refer to
    questions: str = ""  # digest of the questions file
    shards: dict[str, str] = field(default_factory=dict)  # the expected fingerprint, by shard path
    failures: dict[str, str] = field(default_factory=dict)  # the error message, by shard path
    orphaned_movies: dict[str, MovieEntry] = field(default_factory=dict)  # removed, but still with expensive shards

    @classmethod
    def load(cls, cache: Path) -> Manifest:
        path = cache / MANIFEST_FILE
        if not path.is_file():
            raise RwmnError(f"{cache}: the cache is empty. Fill it with: rwmn-cli features DATA --cache {cache}")
        try:
            fields = json.loads(path.read_bytes())
            version = fields.pop("format")
            if version > FORMAT:
                raise RwmnError(
                    f"{path}: format {version} is from a newer rwmn; this one reads format {FORMAT}. Upgrade it."
                )
            upgrade_manifest(fields, version)
            fields["settings"] = Settings(**fields["settings"])
            return cls(**fields)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise RwmnError(
                f"{path} is damaged, or was not written by rwmn ({error}). If this directory is a cache, delete that "
                "file and run `rwmn-cli features` with the data set and settings of the first run: finished shards "
                "are kept."
            ) from error

    @property
    def all_movies(self) -> dict[str, MovieEntry]:
        """The entries of the current and the orphaned movies."""
        return self.orphaned_movies | self.movies

    def to_json(self) -> bytes:
        return json.dumps({"format": FORMAT, **vars(self), "settings": vars(self.settings)}).encode()
