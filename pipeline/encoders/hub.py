"""Pretrained models, from a directory or from the Hugging Face hub."""

import importlib.metadata
import json
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from pipeline.errors import RwmnError, describe_error
from pipeline.runtime.digests import compute_digest, hash_file

# Configuration, vocabularies, and weights under their usual names.
MODEL_FILE_PATTERNS = (
    "*.json",
    "*.txt",
    "*.model",
    "model.safetensors",
    "model-*-of-*.safetensors",
    "*/model.safetensors",
)
# Each is downloaded only if the earlier patterns match no weights, as every weights file changes the weights' digest.
# transformers reads `.bin` files with `weights_only=True`, which runs no code.
OTHER_WEIGHT_PATTERNS = (
    ("model.safetensors-*-of-*.safetensors",),
    ("pytorch_model.bin", "pytorch_model-*-of-*.bin", "*/pytorch_model.bin"),
)
CONVERSION_DIGESTS_FILE = "digests.json"
MAX_ERROR_LENGTH = 300


def fetch_model(flag: str, name: str, file_patterns: Sequence[str] = MODEL_FILE_PATTERNS) -> Path:
    """Return the directory of the model that `flag` names. Only its first use needs the network."""
    if Path(name).is_dir():
        return Path(name)
    if os.path.isabs(name) or name.startswith("."):
        raise RwmnError(f"{flag} {name}: there is no such directory. If the model has moved, give {flag} DIR.")
    with suppress(OSError, ValueError):  # it is not in the hub's cache, or is incomplete
        directory = _download_snapshot(name, file_patterns, local_files_only=True)
        if directory:
            return directory
    try:
        directory = _download_snapshot(name, file_patterns, local_files_only=False)
    except Exception as error:  # the hub's errors, and those of its HTTP client, share no base class
        raise RwmnError(
            f"{flag} {name}: there is no such directory, and it cannot be downloaded ({_describe_causes(error)}). "
            f"On a machine that can, run `hf download {name} --local-dir DIR`, and give {flag} DIR."
        ) from error
    if directory is None:
        raise RwmnError(
            f"{flag} {name}: found no complete weights named model.safetensors or pytorch_model.bin. "
            "Either the repository has none, or its download was interrupted and the hub is unreachable."
        )
    return directory


def fetch_verified_model(flag: str, name: str, expected_digest: str | None) -> Path:
    """Return the model's directory, after checking its weights against `expected_digest`, if that is given."""
    directory = fetch_model(flag, name)
    if expected_digest and compute_weights_digest(directory) != expected_digest:
        raise RwmnError(
            f"{name} has other weights than the cache was built with. Give the original weights with {flag} DIR, "
            f"or rebuild the cache with {flag} {name} --force."
        )
    return directory


def find_local_model(name: str) -> Path | None:
    """Return the model's directory if it is on this machine. Nothing is downloaded."""
    if Path(name).is_dir():
        return Path(name)
    with suppress(OSError, ValueError):
        return _download_snapshot(name, MODEL_FILE_PATTERNS, local_files_only=True)
    return None


def compute_weights_digest(directory: Path, get_file_digest: Callable[[Path], str] | None = None) -> str:
    """Return a digest of the weights in `directory`, which does not depend on its path."""
    paths = sorted(directory.rglob("*.safetensors")) or sorted(directory.rglob("*.bin"))
    return compute_digest(list(map(get_file_digest or _get_file_digest, paths)))


def get_converter_versions() -> list[str]:
    """Return the versions of the libraries that a conversion's result depends on, without importing them."""
    return [importlib.metadata.version(library) for library in ("ctranslate2", "transformers")]


def get_converted_model(model_type: str, version: str, convert: Callable[[Path], None]) -> Path:
    """Return the directory into which `convert` has written a model. It is cached beside the hub's downloads.

    `version` identifies the source model. The conversion is repeated if it is damaged, or after a converter upgrade.
    """
    from huggingface_hub import cached_assets_path

    try:
        assets_directory = cached_assets_path("rwmn", model_type, "ctranslate2")
        directory = assets_directory / compute_digest(version, get_converter_versions())
        if not _is_intact(directory):
            _write_conversion(directory, convert)
    except OSError as error:
        raise RwmnError(f"{describe_error(error)}. Set HF_ASSETS_CACHE to a directory for converted models.") from error
    return directory


def _download_snapshot(name: str, file_patterns: Sequence[str], local_files_only: bool) -> Path | None:
    """Return the repository's directory in the hub's cache, or None if it has no complete weights."""
    from huggingface_hub import snapshot_download

    for weight_patterns in ((), *OTHER_WEIGHT_PATTERNS):
        patterns = [*file_patterns, *weight_patterns]
        directory = Path(snapshot_download(name, allow_patterns=patterns, local_files_only=local_files_only))
        if _has_complete_weights(directory):
            return directory
    return None


def _has_complete_weights(directory: Path) -> bool:
    for index_path in directory.glob("*.index.json"):
        shard_names = set(json.loads(index_path.read_bytes()).get("weight_map", {}).values())
        if shard_names and all((directory / name).is_file() for name in shard_names):
            return True
    patterns = ("*.safetensors", "*.onnx", "pytorch_model.bin")
    paths = (path for pattern in patterns for path in directory.rglob(pattern))
    # A `Dense` module of sentence-transformers holds only the output projection.
    return any("-of-" not in path.name and not path.parent.name.endswith("_Dense") for path in paths)


def _describe_causes(error: BaseException) -> str:
    """Return one line with `error` and its root cause, which the hub's own message often omits."""
    root_cause = error
    while root_cause.__cause__:
        root_cause = root_cause.__cause__
    messages = [" ".join(describe_error(cause).split())[:MAX_ERROR_LENGTH] for cause in (error, root_cause)]
    return "; caused by ".join(dict.fromkeys(messages))


def _get_file_digest(path: Path) -> str:
    status = path.stat()
    file_version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return _hash_file_once(path.absolute(), file_version)


@cache
def _hash_file_once(path: Path, file_version: tuple[int, ...]) -> str:
    """`file_version` is only part of the cache key."""
    return hash_file(path)


def _is_intact(directory: Path) -> bool:
    """Return True if each file of the conversion has its recorded digest. Hashing takes less time than loading."""
    try:
        expected = json.loads((directory / CONVERSION_DIGESTS_FILE).read_bytes())
        return all(hash_file(directory / name) == expected[name] for name in expected)
    except FileNotFoundError, ValueError:
        return False


def _write_conversion(directory: Path, convert: Callable[[Path], None]) -> None:
    """Replace `directory` atomically with the output of `convert` and the digests of its files."""
    with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
        converted = Path(temporary_directory, "model")
        convert(converted)
        paths = [path for path in converted.rglob("*") if path.is_file()]
        digests = {str(path.relative_to(converted)): hash_file(path) for path in paths}
        (converted / CONVERSION_DIGESTS_FILE).write_text(json.dumps(digests))
        if _is_intact(directory):  # another process has converted it meanwhile
            return
        with suppress(FileNotFoundError):
            directory.rename(Path(temporary_directory, "damaged"))
        try:
            converted.rename(directory)
        except OSError:
            if not _is_intact(directory):
                raise
