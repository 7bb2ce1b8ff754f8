"""Reads and writes shards: HDF5 files that are written atomically and carry a checksum."""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from pipeline.cache.format import FORMAT
from pipeline.errors import RwmnError
from pipeline.records import Story
from pipeline.runtime.atomic import open_atomic
from pipeline.runtime.digests import hash_stream

MAGIC = b"rwmn "  # the first bytes of every shard
# HDF5 reserves the first bytes of a file for the application. They store MAGIC and a checksum of the rest,
# because the HDF5 library can crash or hang on a damaged file.
USER_BLOCK_BYTES = 512


class DamagedShardError(RwmnError):
    """A shard does not match its checksum."""


@dataclass(frozen=True)
class ShardWriter:
    """Writes the shard of one job, and its checkpoints. `fingerprint` and `settings` become their attributes."""

    path: Path
    scratch_directory: Path
    fingerprint: str
    settings: dict[str, Any]
    checkpoint_directory: Path
    reuse: bool = True  # whether the content of an existing shard at `path` may be reused

    def iter_existing_shards(self) -> Iterator[tuple[Path, dict[str, Any], h5py.File]]:
        """Yield (path, settings, open file) for the reusable shard and each checkpoint, skipping damaged ones."""
        paths = sorted(self.checkpoint_directory.glob("*.h5"))
        if self.reuse:
            paths.insert(0, self.path)
        for path in paths:
            with suppress(FileNotFoundError, DamagedShardError), open_shard(path) as shard:
                yield path, json.loads(shard.attrs["settings"]), shard

    def create_checkpoint(self) -> ShardWriter:
        """Return a writer for a new checkpoint of this shard."""
        return replace(self, path=self.checkpoint_directory / f"{os.urandom(16).hex()}.h5")

    def delete_checkpoints(self) -> None:
        shutil.rmtree(self.checkpoint_directory, ignore_errors=True)

    @contextmanager
    def open_shard(self) -> Iterator[h5py.File]:
        """Yield a new HDF5 file, which replaces `path` if the block succeeds."""
        with open_atomic(self.path, self.scratch_directory) as file:
            deferring_file = _ErrorDeferringFile(file)
            with h5py.File(deferring_file, "w", userblock_size=USER_BLOCK_BYTES) as shard:
                shard.attrs.update(format=FORMAT, fingerprint=self.fingerprint, settings=json.dumps(self.settings))
                yield shard
            if deferring_file.error:
                raise deferring_file.error
            user_block = _compute_user_block(file)
            file.seek(0)
            file.write(user_block)


class _ErrorDeferringFile:
    """A file object that stores its first write error instead of raising it. HDF5 cannot close cleanly after one."""

    def __init__(self, file: IO[bytes]) -> None:
        self.error: OSError | None = None
        self._descriptor = file.fileno()
        self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        base_offset = os.fstat(self._descriptor).st_size if whence == os.SEEK_END else 0
        self._position = base_offset + offset
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> bytes:
        data = os.pread(self._descriptor, size, self._position)
        self._position += size
        return data.ljust(size, b"\0")

    def write(self, data: memoryview) -> None:
        buffer = memoryview(data).cast("B")
        written_bytes = 0
        with self._defer_errors():
            while written_bytes < len(buffer) and not self.error:
                written_bytes += os.pwrite(self._descriptor, buffer[written_bytes:], self._position + written_bytes)
        self._position += len(buffer)

    def truncate(self, size: int) -> None:
        with self._defer_errors():
            os.ftruncate(self._descriptor, size)

    def flush(self) -> None:
        """Do nothing, as writes are unbuffered."""

    @contextmanager
    def _defer_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = self.error or error


def _compute_user_block(file: IO[bytes]) -> bytes:
    """Return the user block that matches the rest of `file`."""
    file.seek(USER_BLOCK_BYTES)
    checksum = hash_stream(file)
    return (MAGIC + checksum.encode()).ljust(USER_BLOCK_BYTES, b"\0")


@contextmanager
def open_shard(path: Path, verify: bool = True) -> Iterator[h5py.File]:
    """Open the shard `path` for reading. With `verify`, raise DamagedShardError unless its checksum matches."""
    if verify:
        with path.open("rb") as file:
            stored_user_block = file.read(USER_BLOCK_BYTES)
            if stored_user_block != _compute_user_block(file):
                raise DamagedShardError(f"{path} is damaged")
    # Shards are never modified in place, and HDF5's locks fail on some cluster file systems.
    with h5py.File(path, "r", locking=False) as shard:
        yield shard


def write_strings(shard: h5py.File, name: str, strings: Sequence[str]) -> None:
    """Store `strings` in UTF-8. A file name that is not UTF-8 keeps its bytes."""
    encoded = [string.encode(errors="surrogateescape") for string in strings]
    shard.create_dataset(name, data=np.array(encoded, object), dtype=h5py.string_dtype())


def read_strings(shard: h5py.File, name: str) -> list[str]:
    return shard[name].asstr(errors="surrogateescape")[:].tolist()


def write_story(shard: h5py.File, story: Story) -> None:
    write_strings(shard, "lines", story.lines)
    shard["start"] = np.array(story.start)
    shard["end"] = np.array(story.end)
