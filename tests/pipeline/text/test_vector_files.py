import gzip
import pickle

import h5py
import numpy as np
import pytest

from pipeline.errors import RwmnError
from pipeline.text.vector_files import read_vectors, resolve_vectors_path
from tests.inputs import write_file

TEXT_ROWS = ". . . 9 9\nthe 0.5 -1\nat a@b.c 9 9\n1984 2e-1 3\n\u00a0 9 9\nCafé 4 5\n"
VECTORS = np.float32([[0.5, -1], [0.2, 3], [4, 5]])
BINARY_ROWS = b"".join(f"{word} ".encode() + VECTORS[row].tobytes() for row, word in enumerate(["the", "1984", "Café"]))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("glove.txt", TEXT_ROWS.encode() + b"\n\n"),
        ("windows.txt", TEXT_ROWS.replace("\n", "\r\n").encode("utf-8-sig")),
        ("tabs.tsv", TEXT_ROWS.replace(" ", "\t").encode()),
        ("wrong_count.vec", b"99 2\n" + TEXT_ROWS.replace("\n", " \n").encode()),
        ("packed.vec.gz", gzip.compress(b"6 2\n" + TEXT_ROWS.encode())),
        ("word2vec.bin", b"3 2\n" + BINARY_ROWS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_supported_formats(tmp_path, name, content):
    words, _, vectors = read_vectors(write_file(tmp_path / name, content))
    assert words == ["the", "1984", "café"]
    np.testing.assert_array_equal(vectors, VECTORS)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ((793712314).to_bytes(4, "little") + bytes(99), "fastText model"),
        (pickle.dumps({"the": [1.0]}), "pickle"),
        (b"a 1 2\nb 1 2\nc 1\n", "line 3"),
        (b"a 1 nan\n", "not finite"),
        (b"", "no rows"),
    ],
)
def test_error_names_the_file_and_the_reason(tmp_path, content, reason):
    with pytest.raises(RwmnError, match=f"mine.bin.*{reason}"):
        read_vectors(write_file(tmp_path / "mine.bin", content))


def test_vectors_from_a_cache_keep_their_counts(tmp_path):
    with h5py.File(write_file(tmp_path / "cache/vectors/plot.h5", ""), "w") as shard:
        shard["words"] = ["the", "ann", "key"]
        shard["counts"] = [7, 2, 1]
        shard["vectors"] = VECTORS
    words, counts, vectors = read_vectors(resolve_vectors_path(tmp_path / "cache"))
    assert (words, counts.tolist(), vectors.tolist()) == (["the", "ann", "key"], [7, 2, 1], VECTORS.tolist())
