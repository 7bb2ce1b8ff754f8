"""The records that every data set is read into."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

SOURCES = ("subtitles", "dvs", "script", "plot")
# The source of bAbI's concatenated stories. It has no word vectors: models learn their own embeddings.
FACTS = "facts"
TIMED_SOURCES = ("subtitles", "dvs")
SPLITS = ("train", "val", "test")
WHOLE_MOVIE_CLIP_ID = "film"  # the stored clip ID of a media file that is not a clip
GRID_SIZE = 14  # feature cells along each side of a still image
CLIP_FRAME_RANGE = re.compile(r"\.sf-(\d{1,8})\.ef-(\d{1,8})\.")


@dataclass(frozen=True)
class Story:
    """Lines in order. `start` and `end` are seconds, or row indices for plots and scripts."""

    lines: list[str]
    start: list[float]
    end: list[float]


def parse_clip_frames(name: str) -> tuple[int, int] | None:
    """Return the first and last frame numbers in the file name of a MovieQA clip, or None if it has none."""
    match = CLIP_FRAME_RANGE.search(name)
    return (int(match[1]), int(match[2])) if match else None


@dataclass(frozen=True)
class MediaFile:
    """The video or audio of a whole movie, or one clip of it."""

    path: Path
    frames: tuple[int, int] | None = None  # of a clip: its first and last frame numbers in the movie
    matidx: Path | None = None  # of a clip: the file that maps frame numbers to timestamps
    frame_rate: float | None = None  # set if `path` is a directory of numbered images

    @property
    def clip_id(self) -> str:
        """Identifies the frame range within the movie. A new file with the same ID replaces the previous one."""
        return f"{self.frames[0]:08}-{self.frames[1]:08}" if self.frames else WHOLE_MOVIE_CLIP_ID


@dataclass(frozen=True)
class SubtitleFile:
    """A candidate for a movie's subtitles, with the language and the kinds (such as `forced`) in its name."""

    path: Path
    language: str | None = None
    kinds: frozenset[str] = frozenset()


@dataclass
class Movie:
    key: str
    name: str
    split: str | None = None
    stories: dict[str, Path] = field(default_factory=dict)  # by source
    media_files: list[MediaFile] = field(default_factory=list)
    # All candidates in a plain directory. `read_story` selects among these and the embedded tracks.
    subtitle_files: list[SubtitleFile] = field(default_factory=list)
    # Error messages that concern only this movie, under the keys "video" and "archive".
    errors: dict[str, str] = field(default_factory=dict)

    @property
    def whole_media_file(self) -> MediaFile | None:
        """The media file that is not a clip, if there is one."""
        return next((media_file for media_file in self.media_files if not media_file.frames), None)


@dataclass(frozen=True)
class BabiTask:
    """One bAbI task, with the facts of all its stories concatenated."""

    key: str
    facts: Story


@dataclass(frozen=True)
class StillImage:
    key: str
    path: Path


@dataclass(frozen=True)
class ParsedStory:
    story: Story
    origin: str  # the name of the file or track, or "" if the movie has no subtitles
    notes: list[str] = field(default_factory=list)
    needs_transcript: bool = False  # whether the movie has audio, and no subtitles other than forced ones
    is_forced: bool = False  # whether the story has only signs and foreign speech
    duration: float = 0.0  # of the movie in seconds, if it was measured


@dataclass(frozen=True)
class Question:
    """A multiple-choice question has `choices` and the index `answer`. An open-ended one has `words`."""

    id: str
    movie: str
    text: str = ""  # empty if the choices are captions
    choices: list[str] = field(default_factory=list)
    answer: int | None = None
    split: str | None = None
    on_video: bool = True  # whether the question belongs to the video task
    # Annotations of where the answer is. Reports display them, and no model receives them.
    plot_alignment: list[int] = field(default_factory=list)
    video_clips: list[str] = field(default_factory=list)
    words: list[str] = field(default_factory=list)  # the open-ended answer: one class, or a sequence of classes
    votes: list[str] = field(default_factory=list)  # each annotator's answer, for consensus accuracy
    category: str = ""
    # bAbI: the range of the task's facts that the question can use, and the supporting facts' indices in that range.
    context_start: int = 0
    context_length: int = 0
    supporting: list[int] = field(default_factory=list)

    @property
    def is_labelled(self) -> bool:
        return self.answer is not None or bool(self.words)


@dataclass(frozen=True)
class ReadOptions:
    """The inputs of a data set reader, other than the directory."""

    language: str | None = None
    picture_rate: float | None = None  # frames per second of image sequences
    question_files: tuple[Path, ...] = ()  # these replace the data set's question files
    fields: Mapping[str, str] = field(default_factory=dict)  # the column name of each question field
    # For each movie key in the cache, whether it has cached media (video or audio).
    cached_movies: Mapping[str, bool] = field(default_factory=dict)
    cached_video_keys: frozenset[str] = frozenset()  # the movies whose cached media is video


@dataclass
class Dataset:
    """The result of a data set reader."""

    movies: dict[str, Movie | BabiTask | StillImage]
    # Each question file with its split, or None if the file does not determine one.
    question_files: dict[Path, str | None] = field(default_factory=dict)
    # Set by a reader that parses a question format specific to its data set.
    questions: list[Question] = field(default_factory=list)
    # The keys of movies that the data set lists, but has no file for.
    absent_keys: set[str] = field(default_factory=set)
    # Whether only the questions that list clips belong to the video task.
    video_needs_clips: bool = False
    # What the reader skipped or selected, for the summary and `status`.
    notes: list[str] = field(default_factory=list)
