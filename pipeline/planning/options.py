"""The options of `features` and `index`: their validation, and which jobs they select."""

import os
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pipeline.encoders.backbone.registry import BACKBONES, PRECISIONS, TIMM_PREFIX
from pipeline.errors import RwmnError
from pipeline.media.labels import to_language_code
from pipeline.stages import STAGES, load_stages
from pipeline.stages.base import Job, Stage
from pipeline.text.vector_files import resolve_vectors_path

NAMED_VECTORS = ("own", "plots", "google-news")
MAX_FPS = 120


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of `rwmn-cli features`. None keeps the value that the cache has stored."""

    stages: Sequence[str] = ()
    movies: Sequence[str] = ()
    force: bool = False
    dry_run: bool = False
    add: bool = False
    prune: bool = False
    questions: str | Path | Sequence[str | Path] | None = None
    fields: Sequence[str] | Mapping[str, str] = ()  # NAME=COLUMN
    language: str | None = None
    picture_rate: float | None = None
    vectors: str | Path | None = None
    keep_vectors: bool | None = None
    encoder: str | Path | None = None
    speech: str | Path | None = None
    pictures: str | Path | None = None
    backbone: str | None = None
    weights: str | Path | None = None
    fps: float | None = None
    all_frames: bool | None = None
    fill_gaps: bool | None = None
    device: str = "auto"
    precision: str | None = None
    workers: int | None = None
    scheduler: str | None = None
    progress: bool = False
    indexing: bool = False  # whether the command is `index`

    def __post_init__(self) -> None:
        # Keys are in NFC, whereas a shell on macOS completes file names in NFD.
        object.__setattr__(self, "movies", [unicodedata.normalize("NFC", key) for key in self.movies])

        _check_choice("--precision", self.precision or "auto", PRECISIONS)
        for stage_name in self.stages:
            _check_choice("--stage", stage_name, STAGES)
        if self.backbone and not self.backbone.startswith(TIMM_PREFIX):
            _check_choice("--backbone", self.backbone, (*BACKBONES, f"{TIMM_PREFIX}NAME"))
        _check_rate("--fps", self.fps)
        _check_rate("--picture-rate", self.picture_rate)
        if self.language and not to_language_code(self.language):
            raise RwmnError(f"--language {self.language}: expected a language code, such as en or pt-BR")
        for path in (*self.question_files, self.weights):
            if path and not Path(path).is_file():
                raise RwmnError(f"{path}: no such file")
        if self.vectors_file and not self.vectors_file.is_file():
            raise RwmnError(f"{self.vectors}: no such file")

    @cached_property
    def question_files(self) -> list[str]:
        """The absolute paths that --questions gives, without repetitions."""
        paths = [self.questions] if isinstance(self.questions, str | os.PathLike) else self.questions or ()
        return list(dict.fromkeys(os.path.abspath(path) for path in paths if path))

    @property
    def vectors_file(self) -> Path | None:
        """The file that --vectors refers to, unless it is one of `NAMED_VECTORS`."""
        if not self.vectors or self.vectors in NAMED_VECTORS:
            return None
        return resolve_vectors_path(Path(self.vectors))

    @property
    def is_partial(self) -> bool:
        """Whether --movie or --stage restricts the run."""
        return bool(self.movies or self.stages)

    def is_selected(self, stage_name: str, *keys: str) -> bool:
        """Return True if --stage selects the stage, and --movie selects any of `keys` (if there are any)."""
        if stage_name not in self._selected_stages:
            return False
        return not self.movies or not keys or any(key in self.movies for key in keys)

    def is_forced(self, stage_name: str, key: str) -> bool:
        return self.force and self.is_selected(stage_name, key)

    def is_job_selected(self, stage: Stage, job: Job) -> bool:
        keys = job.movies if stage.is_shared else [job.key]
        return self.is_selected(stage.name, *keys)

    def is_job_forced(self, stage: Stage, job: Job) -> bool:
        """Return True if --force applies. With --movie, a job that all movies share must also be named by --stage."""
        if stage.is_shared and not job.movies and self.movies and not self.stages:
            return False
        return self.force and self.is_job_selected(stage, job)

    @cached_property
    def _selected_stages(self) -> Collection[str]:
        return self.stages or [stage.name for stage in load_stages() if stage.runs_in_index or not self.indexing]


def _check_choice(flag: str, value: str, allowed_values: Collection[str]) -> None:
    if value not in allowed_values:
        raise RwmnError(f"{flag} {value}: expected one of {', '.join(allowed_values)}")


def _check_rate(flag: str, rate: float | None) -> None:
    if rate is not None and not 0 < rate <= MAX_FPS:
        raise RwmnError(f"{flag} {rate}: expected a rate above 0, up to {MAX_FPS}")
