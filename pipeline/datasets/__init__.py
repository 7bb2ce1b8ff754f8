"""Data set readers. Each is a module with `matches_layout(root)` and `read_dataset(root, options)`."""

from pathlib import Path

from pipeline.datasets import babi, daquar, directory, movieqa, tvqa, vqa
from pipeline.errors import RwmnError
from pipeline.records import Dataset, ReadOptions

DATASET_MODULES = (
    movieqa,
    tvqa,
    babi,
    daquar,
    vqa,
    directory,
)  # in order of precedence; the last matches any directory


def read_dataset(root: Path, options: ReadOptions | None = None) -> Dataset:
    """Read the directory `root` with the first reader that matches its layout."""
    if not root.is_dir():
        raise RwmnError(f"{root}: {'not a directory' if root.exists() else 'no such directory'}")
    reader = next(reader for reader in DATASET_MODULES if reader.matches_layout(root))
    return reader.read_dataset(root, options or ReadOptions())
