"""The reader that a run was trained with, which is identified by the digest of its weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from model.reader.reader import Reader, fetch_reader, get_scores_path, load_reader, read_scores
from pipeline.encoders.hub import compute_weights_digest
from pipeline.errors import RwmnError


@dataclass(frozen=True)
class RunReader:
    name: str  # as given to --reader
    digest: str | None = None  # None in runs of formats 1 and 2
    directory: str | None = None  # the absolute path, unless `name` is a model on the hub

    @classmethod
    def from_name(cls, name: str) -> RunReader:
        """Return the reader that `name` refers to now."""
        directory = fetch_reader(name)
        local_directory = str(directory) if Path(name).is_dir() else None
        return cls(name, compute_weights_digest(directory), local_directory)

    def find_weights(self) -> str:
        """Return a directory or hub name that has the run's weights."""
        if self.digest is None:
            return self.name
        candidates = [self.name]
        if self.directory:  # a relative `name` still applies if the whole project has moved
            candidates = [path for path in (self.directory, self.name) if Path(path).is_dir()]
        for candidate in candidates:
            if compute_weights_digest(fetch_reader(candidate)) == self.digest:
                return candidate
        reason = "has other weights than the run was trained with" if candidates else "no longer exists"
        raise RwmnError(
            f"The reader {self.directory or self.name} {reason}. "
            "Give the original weights with --reader DIR, or train again."
        )

    def load(self, device: str, runs_directory: Path | None) -> Reader:
        """Return the reader, or its cached scores if its weights are unavailable."""
        try:
            location = self.find_weights()
        except RwmnError as error:
            return CachedReader(str(self.digest), device, runs_directory, str(error))
        return load_reader(location, device, runs_directory)

    def get_notes(self) -> list[str]:
        """Return a note if the run's weights are unavailable."""
        try:
            self.find_weights()
        except RwmnError as error:
            return [f"only the cached scores of the run's reader were used. {error}"]
        return []


class CachedReader(Reader):
    """Returns the scores that a reader cached, and raises `error_message` for any other question."""

    def __init__(self, digest: str, device: str, runs_directory: Path | None, error_message: str) -> None:
        self.error_message = error_message
        self.cached_scores = {}
        if runs_directory:
            # Later entries win. A CPU caches int8 scores for the models that support int8.
            prefers_int8 = device == "cpu"
            for is_int8 in (not prefers_int8, prefers_int8):
                self.cached_scores |= read_scores(get_scores_path(runs_directory, digest, is_int8))

    @property
    def _model(self) -> NoReturn:
        raise RwmnError(self.error_message)
