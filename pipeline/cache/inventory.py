"""Lists the shards in a cache directory, without reading an unchanged file twice."""

import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

from pipeline.cache.format import FORMAT, QUESTIONS_FILE, SCAN_CACHE_FILE
from pipeline.cache.migrations import get_decoding_version
from pipeline.cache.shards import MAGIC, DamagedShardError, open_shard
from pipeline.errors import RwmnError
from pipeline.runtime.digests import compute_digest, hash_file


class FileVersion(NamedTuple):
    """Differs whenever a file's content may have changed. `changed_ns` does even if the modification time is reset."""

    name: str
    size: int
    modified_ns: int
    changed_ns: int


class ShardMetadata(TypedDict):
    fingerprint: str | None  # None if the shard is damaged
    settings: dict[str, Any]
    is_foreign: NotRequired[bool]  # whether nothing in the file shows that rwmn wrote it
    note: NotRequired[str]  # from its stage, for the user
    decoding: NotRequired[int]  # the format whose decoder read its media file
    version: FileVersion


def get_file_version(path: Path | str) -> FileVersion:
    status = os.stat(path)
    return FileVersion(os.path.basename(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class ScanCache:
    """A persistent cache of values that were derived from files. Deleting it only costs time."""

    def __init__(self, cache: Path) -> None:
        self.used_values: dict[str, Any] = {}  # by this run
        self.stored_values: dict[str, Any] = {}
        with suppress(OSError, ValueError, TypeError):
            self.stored_values = dict(json.loads((cache / SCAN_CACHE_FILE).read_bytes()))

    def get[T](self, key: object, compute: Callable[[], T]) -> T:
        """Return the value for `key`, calling `compute` only if no run has. Both must be serializable as JSON."""
        digest = compute_digest(key)
        if digest not in self.used_values:
            self.used_values[digest] = self.stored_values[digest] if digest in self.stored_values else compute()
        return self.used_values[digest]

    def get_file_digest(self, path: Path) -> str:
        return self.get(get_file_version(path), partial(hash_file, path))


def find_shards(cache: Path, directories: Iterable[str], scan_cache: ScanCache) -> dict[str, ShardMetadata]:
    """Return the metadata of each shard under `directories`, after verifying its checksum."""
    shards = {}
    for directory in directories:
        for parent, _, file_names in (cache / directory).walk(follow_symlinks=True):
            relative_parent = parent.relative_to(cache)
            for shard in (f"{relative_parent}/{name}" for name in file_names if name.endswith(".h5")):
                with suppress(FileNotFoundError):  # a writer has just removed it
                    version = get_file_version(f"{cache}/{shard}")
                    metadata = scan_cache.get([FORMAT, shard, version], partial(_read_metadata, cache, shard))
                    shards[shard] = metadata | {"version": version}
    return shards


def check_is_cache(cache: Path) -> None:
    """Raise if `cache`, which has no manifest, holds anything but shards, hidden files and a README."""
    advice = "Name a new or empty directory with --cache."
    has_shards = False
    for parent, directory_names, file_names in cache.walk():
        directory_names[:] = [name for name in directory_names if not name.startswith(".") and name != "lost+found"]
        for path in (parent / name for name in file_names if not name.startswith(".") and name != "README.md"):
            if path.is_file() and _is_shard(path):
                has_shards = True
            elif path != cache / QUESTIONS_FILE:
                raise RwmnError(f"{cache} is no cache: it holds {path}. {advice}")
    if (cache / QUESTIONS_FILE).exists() and not has_shards:
        raise RwmnError(f"{cache} is no cache: it holds a {QUESTIONS_FILE}. {advice}")


def _is_shard(path: Path) -> bool:
    """Return True if rwmn wrote the file, even if it has been damaged since."""
    with path.open("rb") as file:
        return path.suffix == ".h5" and file.read(len(MAGIC)) == MAGIC


def _read_metadata(cache: Path, shard_path: str) -> Any:
    with suppress(DamagedShardError), open_shard(cache / shard_path) as shard:
        return {
            "fingerprint": shard.attrs["fingerprint"],
            "settings": json.loads(shard.attrs["settings"]),
            "note": shard.attrs.get("note"),
            "decoding": get_decoding_version(shard.attrs),
        }
    return {"fingerprint": None, "settings": {}, "is_foreign": not _is_shard(cache / shard_path)}
