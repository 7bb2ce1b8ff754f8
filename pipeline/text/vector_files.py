"""Read word vector files: word2vec binary or text, GloVe, fastText .vec, or a cache's shard. Nothing is unpickled."""

import codecs
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import BinaryIO

import h5py
import numpy as np

from pipeline.errors import RwmnError
from pipeline.text.sentences import tokenize

MAX_WORDS = 1_000_000
MAX_WIDTH = 10_000
MAX_LINE_BYTES = 1 << 20
WIDTH_SAMPLE_LINES = 20
TEXT_DETECTION_NUMBERS = 4  # binary data is unlikely to end in this many decimal numbers
ZIPF_SCALE = 10**9
SHARD_SIGNATURES = (b"\x89HDF", b"rwmn ")
UNSUPPORTED_SIGNATURES = {
    b"\xba\x16\x4f\x2f": "it is a fastText model. Give the .vec file that comes with it",
    b"\x80": "it is a pickle, which could run code. Save it with gensim's save_word2vec_format",
    b"PK\3\4": "it is a zip archive. Unpack it, and give one of its files",
    b"\xff\xfe": "it is in UTF-16. Save it as UTF-8",
}
HEADER = re.compile(rb"\s*\d+\s+(?P<width>\d+)\s*")
NUMBER = re.compile(rb"[-+]?[\d.]*\d[-+\d.eE]*|nan|-?inf")


def read_vectors(path: Path, limit: int = MAX_WORDS) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return the tokens, counts and vectors of the first `limit` entries of the file, which may be compressed."""
    from gensim.utils import open as open_compressed

    try:
        with open_compressed(str(path), "rb") as file:
            first_line = file.readline(MAX_LINE_BYTES)
            if first_line.startswith(SHARD_SIGNATURES) and h5py.is_hdf5(path):
                return _read_shard(path, limit)
            words, vectors = _read_word2vec(path, file, first_line, limit)
        if not np.isfinite(vectors).all():
            raise ValueError("it has values that are not finite")
    except (ValueError, EOFError, TypeError, OverflowError, MemoryError, OSError, KeyError, zlib.error) as error:
        raise RwmnError(f"{path}: not word2vec, GloVe or fastText .vec vectors: {str(error)[:120]}") from error
    row_by_token = _index_tokens(words)
    # These formats have no counts, but are sorted by frequency, so Zipf's law gives an estimate.
    counts = ZIPF_SCALE // np.arange(1, len(row_by_token) + 1)
    return list(row_by_token), counts, vectors[list(row_by_token.values())]


def resolve_vectors_path(path: Path) -> Path:
    """Return `path` if it is a file, and the only vectors shard in it if it is a cache directory."""
    if not path.is_dir():
        return path
    shards = sorted(path.glob("vectors/*.h5")) or sorted(path.glob("*.h5"))
    if len(shards) != 1:
        raise RwmnError(f"--vectors {path}: name one file of vectors. It has: {', '.join(map(str, shards)) or 'none'}")
    return shards[0]


def _index_tokens(words: Sequence[str]) -> dict[str, int]:
    """Return the row of each word that is a single token. Of "Paris" and "paris", the earlier row is kept."""
    row_by_token: dict[str, int] = {}
    for row, word in enumerate(words):
        tokens = tokenize(word) if word else []
        if tokens and len(tokens[0]) >= len(word):
            row_by_token.setdefault(tokens[0], row)
    return row_by_token


def _read_shard(path: Path, limit: int) -> tuple[list[str], np.ndarray, np.ndarray]:
    with h5py.File(path) as shard:
        if not {"words", "counts", "vectors"} <= shard.keys():
            raise ValueError("only the shards in a cache's vectors/ directory contain word vectors")
        words = shard["words"]
        counts = shard["counts"]
        vectors = shard["vectors"]
        if vectors.ndim != 2 or not len(words) == len(counts) == len(vectors) or vectors.shape[1] > MAX_WIDTH:
            raise ValueError("its words and vectors do not match")
        return words.asstr()[:limit].tolist(), counts[:limit], vectors[:limit].astype(np.float32)


def _read_word2vec(path: Path, file: BinaryIO, first_line: bytes, limit: int) -> tuple[list[str], np.ndarray]:
    """Read the binary or the text format, whose header is optional. `first_line` is already read from `file`."""
    for signature, reason in UNSUPPORTED_SIGNATURES.items():
        if first_line.startswith(signature):
            raise ValueError(reason)
    first_line = first_line.removeprefix(codecs.BOM_UTF8)
    lines = iter(partial(file.readline, MAX_LINE_BYTES), b"")
    header = HEADER.fullmatch(first_line)
    if header is None:
        return _read_text(enumerate(chain([first_line], lines), 1), None, limit)

    width = int(header["width"])
    if not 2 <= width <= MAX_WIDTH:
        raise ValueError(f"its width is outside the limits of 2 to {MAX_WIDTH:,}")
    second_line = next(lines, b"")
    if second_line.strip() and _count_trailing_numbers(second_line) < min(TEXT_DETECTION_NUMBERS, width):
        return _read_binary(path, limit)
    return _read_text(enumerate(chain([second_line], lines), 2), width, limit)


def _read_binary(path: Path, limit: int) -> tuple[list[str], np.ndarray]:
    from gensim.models import KeyedVectors

    table = KeyedVectors.load_word2vec_format(str(path), binary=True, limit=limit, unicode_errors="ignore")
    return table.index_to_key, table.vectors


def _read_text(
    numbered_lines: Iterable[tuple[int, bytes]], width: int | None, limit: int
) -> tuple[list[str], np.ndarray]:
    """The vector is the last `width` fields of a line, because some of GloVe's words contain spaces."""
    rows = ((line_number, line) for line_number, line in numbered_lines if line.strip())
    first_rows = list(islice(rows, WIDTH_SAMPLE_LINES))
    if not first_rows:
        raise ValueError("it has no rows")
    if width is None:
        width, _ = Counter(_count_trailing_numbers(line) for _, line in first_rows).most_common(1)[0]
    if not 2 <= width <= MAX_WIDTH:
        raise ValueError(f"a row must be a word and 2 to {MAX_WIDTH:,} numbers")

    words = []
    buffer = bytearray()
    for line_number, line in islice(chain(first_rows, rows), limit):
        entry = _parse_text_line(line, width)
        if entry is None:
            raise ValueError(f"line {line_number} is not a word and {width} numbers")
        word, vector = entry
        words.append(word)
        buffer += vector.tobytes()
    return words, np.frombuffer(buffer, np.float32).reshape(-1, width)


def _parse_text_line(line: bytes, width: int) -> tuple[str, np.ndarray] | None:
    fields = line.split()
    min_field_count = width if line[:1].isspace() else width + 1  # the word itself may be whitespace
    if len(fields) >= min_field_count:
        with suppress(ValueError):
            vector = np.array(fields[-width:], float).astype(np.float32)
            return b" ".join(fields[:-width]).decode(errors="ignore"), vector
    return None


def _count_trailing_numbers(line: bytes) -> int:
    """The first field is never counted, because it is the word."""
    return len(list(takewhile(NUMBER.fullmatch, reversed(line.split()[1:]))))
