"""Atomic file writes, and protection against overwriting the user's files."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from pipeline.errors import RwmnError

MAX_OUTPUT_BYTES = 1 << 30  # a larger file is not an earlier output, and is not read


def check_replaceable(path: Path, is_previous_output: Callable[[bytes], bool], force: bool = False) -> None:
    """Raise unless the `--out` file `path` is new or empty, its content satisfies `is_previous_output`, or `force`."""
    if not path.exists():
        return
    if not path.is_file():
        raise RwmnError(f"--out {path} is not a file. Name a file to write.")
    size = path.stat().st_size
    if force or size == 0:
        return
    if size > MAX_OUTPUT_BYTES or not is_previous_output(path.read_bytes()):
        raise RwmnError(f"--out {path} exists, and this command did not write it. Name another file, or add --force.")


@contextmanager
def open_atomic(path: Path, scratch_directory: Path | None = None) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` if the block succeeds, and is deleted otherwise.

    The file is in `scratch_directory`, which must be on the same file system, or by default beside `path`.
    """
    temporary_path = (scratch_directory or path.parent) / f".{uuid.uuid4().hex}.tmp"
    try:
        temporary_path.parent.mkdir(parents=True, exist_ok=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary_path.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if error.filename in (None, str(temporary_path)):
            error.filename = str(path)  # the name that the user knows
        raise
    finally:
        if os.path.lexists(temporary_path):
            temporary_path.unlink()
