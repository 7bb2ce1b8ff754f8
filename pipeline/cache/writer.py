"""The single writer of a cache. It holds the lock, and makes every change to files except writing a shard."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from pipeline.cache.format import CHECKPOINT_DIRECTORY, LOCK_FILE, MANIFEST_FILE, SCAN_CACHE_FILE, SCRATCH_DIRECTORY
from pipeline.cache.inventory import ScanCache
from pipeline.cache.manifest import Manifest
from pipeline.cache.migrations import migrate_checkpoints
from pipeline.errors import RwmnError
from pipeline.runtime.atomic import open_atomic
from pipeline.runtime.digests import compute_digest


class CacheWriter(ExitStack):
    """The lock is released when the `with` block ends, or when the process dies."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self.has_manifest = (path / MANIFEST_FILE).exists()  # before this run
        self._is_locked = False

    def acquire_lock(self) -> None:
        if self._is_locked:
            return
        if self.has_manifest and not (self.path / LOCK_FILE).exists():
            Manifest.load(self.path)  # raises if the manifest is another program's
        self.path.mkdir(parents=True, exist_ok=True)
        lock_file = self.enter_context((self.path / LOCK_FILE).open("a"))
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RwmnError(f"{self.path} is locked: another run is writing to it. Wait for it to end.") from None
        if not self.has_manifest and (self.path / MANIFEST_FILE).exists():
            raise RwmnError(f"{self.path}: another run has just written to it. Run this again.")
        self._is_locked = True
        self.callback(self._delete_temporary_files)
        self._delete_temporary_files()
        migrate_checkpoints(self.path / CHECKPOINT_DIRECTORY)

    def write_file(self, name: str, content: bytes) -> None:
        """Replace the file `name` atomically, unless it already has `content`."""
        path = self.path / name
        if not path.exists() or path.read_bytes() != content:
            with open_atomic(path, self.path / SCRATCH_DIRECTORY) as file:
                file.write(content)

    def save_scan_cache(self, scan_cache: ScanCache, drop_unused: bool) -> None:
        values = scan_cache.used_values if drop_unused else scan_cache.stored_values | scan_cache.used_values
        if values != scan_cache.stored_values:
            self.write_file(SCAN_CACHE_FILE, json.dumps(values).encode())

    def delete_shards(self, shards: Iterable[str]) -> None:
        for shard in shards:
            path = self.path / shard
            path.unlink(missing_ok=True)
            with suppress(OSError):  # stops at the first directory that is not empty, at the latest at the cache
                os.removedirs(path.parent)

    def copy_shards(self, sources: Mapping[str, str], delete_sources: Iterable[str]) -> None:
        """Copy each shard in `sources` (destination: source), and delete those in `delete_sources`.

        Copies go through temporary names, because two shards may swap, or differ only in letter case.
        After a crash, the next run finds a temporary shard by its fingerprint, as it would a renamed movie's.
        """
        temporary_paths = {}
        for destination, source in sources.items():
            stage_directory = self.path / destination.partition("/")[0]
            temporary_paths[destination] = stage_directory / f".{os.urandom(16).hex()}.h5"
            try:
                os.link(self.path / source, temporary_paths[destination])
            except OSError:  # exFAT has no hard links
                shutil.copyfile(self.path / source, temporary_paths[destination])
        self.delete_shards(delete_sources)
        for destination, path in temporary_paths.items():
            (self.path / destination).parent.mkdir(parents=True, exist_ok=True)
            path.replace(self.path / destination)

    def get_checkpoint_directory(self, key: str, stage_name: str) -> Path:
        return self.path / CHECKPOINT_DIRECTORY / compute_digest(key) / stage_name

    def delete_checkpoints(self, except_keys: Iterable[str]) -> None:
        retained_names = set(map(compute_digest, except_keys))
        for directory in list((self.path / CHECKPOINT_DIRECTORY).glob("?" * len(compute_digest()))):
            if directory.name not in retained_names:
                shutil.rmtree(directory)

    def _delete_temporary_files(self) -> None:
        """Delete the partial files of killed runs, and the working directories that are empty."""
        scratch_directory = self.path / SCRATCH_DIRECTORY
        checkpoint_directory = self.path / CHECKPOINT_DIRECTORY
        for path in scratch_directory.glob(".*.tmp"):
            path.unlink()
        for directory in (scratch_directory, *checkpoint_directory.glob("*/"), checkpoint_directory):
            with suppress(OSError):
                directory.rmdir()
