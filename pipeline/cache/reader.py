"""Reads a cache, which requires neither the data set nor a decoder."""

import json
import math
import os
import shlex
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import h5py
import numpy as np

from pipeline.cache.format import (
    QUESTIONS_FILE,
    get_choices_shard,
    get_encoded_shard,
    get_frames_shard,
    get_images_shard,
    get_movie_shard,
    get_pictures_shard,
    get_text_shard,
    get_vectors_shard,
)
from pipeline.cache.manifest import Manifest
from pipeline.cache.questions import parse_questions
from pipeline.cache.shards import DamagedShardError, open_shard, read_strings
from pipeline.errors import RwmnError
from pipeline.media.timeline import build_story, fill_silences
from pipeline.records import MediaFile, Question, Story, parse_clip_frames
from pipeline.runtime.digests import compute_digest
from pipeline.text.sentences import WordVectors

MIN_TRANSCRIPT_SILENCE_SECONDS = 1.0


def read_word_vectors(shard: h5py.File) -> WordVectors:
    return WordVectors(shard["words"].asstr()[:].tolist(), shard["counts"][:], shard["vectors"][:])


def read_embeddings_by_text(shard: h5py.File) -> dict[str, np.ndarray]:
    return dict(zip(shard["texts"].asstr()[:], shard["vectors"][:], strict=True))


def read_story_rows(shard: h5py.File) -> list[tuple[float, float, str]]:
    """Return (start, end, line) for each stored line."""
    return list(zip(shard["start"][:].tolist(), shard["end"][:].tolist(), shard["lines"].asstr()[:], strict=True))


def read_shard_story(shard: h5py.File, forced_cues: Sequence[tuple[float, float, str]] = ()) -> Story:
    """Return the story in `shard`. A transcript is merged with `forced_cues`, and empty lines fill its silences."""
    is_transcript = "duration" in shard.attrs
    if not is_transcript:
        return Story(shard["lines"].asstr()[:].tolist(), shard["start"][:].tolist(), shard["end"][:].tolist())
    story = build_story([*read_story_rows(shard), *((start, end, text) for start, end, text in forced_cues)])
    return fill_silences(story, float(shard.attrs["duration"]), MIN_TRANSCRIPT_SILENCE_SECONDS)


@dataclass(frozen=True)
class _GridLayout:
    """The location of the contiguous `grids` array in an image shard."""

    rows_by_key: dict[str, int]
    byte_offset: int
    grid_shape: tuple[int, ...]
    inode: int  # changes if the shard is replaced


class Cache:
    """Reads shards, and checks each against the manifest. It keeps no file open, so processes can share it."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.manifest = Manifest.load(self.path)
        self.settings = self.manifest.settings
        self._word_vectors: dict[str, WordVectors] = {}
        self._grid_layouts: dict[str, _GridLayout] = {}
        self._verified_versions: set[tuple[str, int]] = set()  # (shard name, ctime)

    @cached_property
    def questions(self) -> list[Question]:
        path = self.path / QUESTIONS_FILE
        text = path.read_text("ascii", "replace") if path.exists() else None
        if text is None or compute_digest(text) != self.manifest.questions:
            raise RwmnError(f"{path} is stale or damaged. Update it with: {self._format_update_command()}")
        return parse_questions(text)

    @property
    def fingerprint(self) -> str:
        """A digest of everything in the cache that a model can read."""
        splits = {key: entry["split"] for key, entry in self.manifest.movies.items()}
        shard_fingerprints = {
            name: fingerprint for name, fingerprint in self.manifest.shards.items() if not name.startswith("search/")
        }
        return compute_digest(shard_fingerprints, self.manifest.questions, splits, sorted(self.manifest.failures))

    def resolve_key(self, key_or_name: str) -> str:
        """Return the key of the one movie that has `key_or_name` as its key or its name."""
        movies = self.manifest.movies
        if key_or_name in movies:
            return key_or_name
        name = unicodedata.normalize("NFC", key_or_name)
        if name in movies:
            return name
        matching_keys = [key for key, entry in movies.items() if entry["name"] == name]
        if len(matching_keys) == 1:
            return matching_keys[0]
        reason = "several such movies" if matching_keys else "no such movie"
        example_key = min(matching_keys or movies, default="S01/E01")
        raise RwmnError(f"--movie {name}: {reason} in {self.path}. Keys look like {example_key}.")

    def require_shards(self, shard_names: Iterable[str]) -> None:
        """Raise if any of the shards is missing, stale or damaged, so that a long run fails at its start."""
        for shard_name in shard_names:
            with self.open_shard(shard_name):
                pass

    def encoder(self, source: str) -> WordVectors:
        """Return the word vectors that embed the story `source`."""
        name = self.settings.get_vectors_name(source)
        if name not in self._word_vectors:
            with self.open_shard(get_vectors_shard(name)) as shard:
                self._word_vectors[name] = read_word_vectors(shard)
        return self._word_vectors[name]

    def get_vectors_fingerprint(self, source: str) -> str:
        """Return a digest that changes if and only if the word vectors of `source` change."""
        with self.open_shard(get_vectors_shard(self.settings.get_vectors_name(source))) as shard:
            return str(shard.attrs["fingerprint"])

    def read_story(self, source: str, key: str) -> Story:
        with self.open_shard(get_text_shard(source, key)) as shard:
            return read_shard_story(shard)

    def read_sentences(self, source: str, key: str) -> np.ndarray:
        """Return one vector for each line of the story, computed from the word vectors."""
        with self.open_shard(get_text_shard(source, key)) as shard:
            return shard["sentences"][:]

    def read_fused(self, key: str, name: str = "embedding") -> np.ndarray:
        """Return the array `name` of the movie's `fuse` shard: `embedding`, `visual` or `has_footage`."""
        with self.open_shard(get_movie_shard(key)) as shard:
            return shard[name][:]

    def read_sentence_embeddings(self, source: str, key: str) -> dict[str, np.ndarray]:
        """Return the sentence encoder's embeddings of a movie's story or questions by text, or {} if it has none."""
        return self._read_optional_embeddings(get_encoded_shard(source, key))

    def is_transcribed(self, key: str) -> bool:
        """Return True if the movie's subtitles were transcribed from its audio."""
        return self.manifest.movies[key]["stories"].get("subtitles", {}).get("origin") == "speech"

    def read_keyframes(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the unit-length embeddings of the movie's keyframes, and their times in seconds."""
        with self.open_shard(get_pictures_shard(key)) as shard:
            return shard["vectors"][:], shard["time"][:]

    def read_keyframe_thumbnail(self, key: str, row: int) -> bytes:
        """Return the JPEG thumbnail of the keyframe at index `row`."""
        with self.open_shard(get_pictures_shard(key)) as shard:
            return shard["thumbnails"][row].tobytes()

    def read_choice_embeddings(self, key: str) -> dict[str, np.ndarray]:
        """Return the embeddings of the movie's questions and choices by text, in the space of its keyframes."""
        return self._read_optional_embeddings(get_choices_shard(key))

    def read_grids(self, keys: Sequence[str]) -> np.ndarray:
        """Return the fp16 feature grids of the images `keys`, of shape (images, 14, 14, width)."""
        return np.stack([self._read_grid(key) for key in keys])

    def read_image_thumbnail(self, key: str) -> bytes:
        """Return a JPEG of the backbone's input for the image `key`, at half the resolution."""
        with self.open_shard(self._get_images_shard(key)) as shard:
            row = read_strings(shard, "keys").index(key)
            return shard["thumbnails"][row].tobytes()

    def read_clip_spans(self, key: str, clip_names: Sequence[str]) -> list[list[float]]:
        """Return [start, end] in seconds of the movie, for each of `clip_names` that the frames shard covers."""
        path = self.path / get_frames_shard(key)
        if not clip_names or not path.exists():
            return []
        with open_shard(path) as shard:
            stored_clip_ids = json.loads(shard.attrs["settings"])["footage"]
            spans_by_clip_id = dict(zip(stored_clip_ids, shard["coverage"][:].tolist(), strict=True))
        clip_ids = [MediaFile(Path(name), parse_clip_frames(name)).clip_id for name in clip_names]
        return [spans_by_clip_id[clip_id] for clip_id in clip_ids if clip_id in spans_by_clip_id]

    @contextmanager
    def open_shard(self, name: str) -> Iterator[h5py.File]:
        """Open the shard at the relative path `name`. Raise if it is missing, stale or damaged."""
        path = self.path / name
        if name in self.manifest.failures:
            raise RwmnError(f"{path} could not be computed: {self.manifest.failures[name]}")
        if not path.exists():
            raise RwmnError(f"{path} is missing. Compute it with: {self._format_update_command()}")
        version = (name, path.stat().st_ctime_ns)
        try:
            with open_shard(path, verify=version not in self._verified_versions) as shard:
                if shard.attrs["fingerprint"] != self.manifest.shards.get(name):
                    raise RwmnError(f"{path} is stale. Update it with: {self._format_update_command()}")
                self._verified_versions.add(version)
                yield shard
        except DamagedShardError as error:
            raise RwmnError(f"{error}. Delete it, then run: {self._format_update_command()}") from error

    def _read_optional_embeddings(self, shard_name: str) -> dict[str, np.ndarray]:
        if shard_name not in self.manifest.shards:
            return {}
        with self.open_shard(shard_name) as shard:
            return read_embeddings_by_text(shard)

    def _get_images_shard(self, key: str) -> str:
        return get_images_shard(self.manifest.movies[key]["shard_index"])

    def _read_grid(self, key: str) -> np.ndarray:
        """Read one grid by its byte offset. Opening the shard with HDF5 would take longer than the read."""
        shard_name = self._get_images_shard(key)
        if shard_name not in self._grid_layouts:
            self._grid_layouts[shard_name] = self._read_grid_layout(shard_name)
        layout = self._grid_layouts[shard_name]
        value_count = math.prod(layout.grid_shape)
        offset = layout.byte_offset + layout.rows_by_key[key] * value_count * np.dtype(np.float16).itemsize
        with (self.path / shard_name).open("rb") as file:
            if os.fstat(file.fileno()).st_ino != layout.inode:
                raise RwmnError(f"{file.name} changed while it was in use. Run this command again.")
            return np.fromfile(file, np.float16, value_count, offset=offset).reshape(layout.grid_shape)

    def _read_grid_layout(self, shard_name: str) -> _GridLayout:
        with self.open_shard(shard_name) as shard:
            return _GridLayout(
                rows_by_key={key: row for row, key in enumerate(read_strings(shard, "keys"))},
                byte_offset=shard["grids"].id.get_offset(),
                grid_shape=shard["grids"].shape[1:],
                inode=os.stat(shard.filename).st_ino,
            )

    def _format_update_command(self) -> str:
        command = "features" if self.settings.frames else "index"
        return f"rwmn-cli {command} --cache {shlex.quote(str(self.path))}"
