"""Hexadecimal XXH3-128 digests of values and files."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash

from pipeline.runtime.progress import report_progress

READ_BLOCK_BYTES = 1 << 18
SAMPLE_BYTES = 1 << 16


def compute_digest(*values: Any) -> str:
    """Return the digest of `values`, each of which is an array or serializable as JSON."""
    hasher = xxhash.xxh3_128()
    for value in values:
        if isinstance(value, np.ndarray):
            hasher.update(np.ascontiguousarray(value).tobytes())
        else:
            hasher.update(json.dumps(value).encode())
        hasher.update(b"\0")
    return hasher.hexdigest()


def hash_file(path: Path) -> str:
    """Return the digest of the whole file. The calling task can be cancelled between blocks."""
    with path.open("rb") as file:
        return hash_stream(file, report_progress)


def hash_file_samples(path: Path) -> str:
    """Return a digest of the file's size, and of SAMPLE_BYTES at its start, middle and end."""
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        offsets = (0, size // 2, max(0, size - SAMPLE_BYTES))
        data = b"".join(os.pread(file.fileno(), SAMPLE_BYTES, offset) for offset in offsets)
    return compute_digest(size, np.frombuffer(data, np.uint8))


def hash_stream(file: IO[bytes], on_block: Callable[[], None] = lambda: None) -> str:
    """Return the digest of `file` from its current position, calling `on_block` after each block."""
    hasher = xxhash.xxh3_128()
    while block := file.read(READ_BLOCK_BYTES):
        hasher.update(block)
        on_block()
    return hasher.hexdigest()
