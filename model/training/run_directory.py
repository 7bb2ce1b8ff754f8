"""A run's directory: its name, its lock and its files. Weights are safetensors, which cannot contain code."""

import fcntl
import io
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import safetensors.torch
from torch import Tensor

from model.evaluation.accuracy import Outcome
from model.training.record import (
    CHECKPOINTS_DIRECTORY,
    RECORD_FILE,
    RunRecord,
    load_completed_record,
    serialize_outcomes,
    serialize_record,
)
from pipeline.errors import RwmnError
from pipeline.runtime.atomic import open_atomic
from pipeline.runtime.digests import compute_digest, hash_file, hash_stream

LOCK_FILE = f"{CHECKPOINTS_DIRECTORY}/lock"

# Tensors by group and name. A group is one model's state dict, or the hashes of the training movies.
type TensorGroups = dict[str, dict[str, Tensor]]


def get_checkpoint_directory(run_directory: Path, record: RunRecord) -> Path:
    return run_directory / CHECKPOINTS_DIRECTORY / record.config_hash


def has_completed_run(run_directory: Path, expected: RunRecord) -> bool:
    """Return True if `run_directory` has a completed run with the config hash of `expected`."""
    stored = load_completed_record(run_directory)
    return stored is not None and stored.config_hash == expected.config_hash


def choose_run_directory(record: RunRecord) -> Path:
    """Return runs/MODEL-TASK, with the suffix -2, -3, ... if that is in use for another configuration."""
    name = f"{record.model.rpartition(':')[2]}-{record.task}"
    candidates = (Path("runs", name if number == 1 else f"{name}-{number}") for number in count(1))
    return next(
        path
        for path in candidates
        if not path.exists() or get_checkpoint_directory(path, record).exists() or has_completed_run(path, record)
    )


@contextmanager
def lock_run_directory(run_directory: Path, record: RunRecord, force: bool) -> Iterator[None]:
    """Create and lock `run_directory`. Without `force`, raise if it has another run or only unrelated files."""
    if run_directory.is_file():
        raise RwmnError(f"--out {run_directory} is a file. Specify a directory.")
    if not force:
        _require_replaceable(run_directory, record)
    is_new_directory = not run_directory.exists()
    checkpoint_directory = get_checkpoint_directory(run_directory, record)
    checkpoint_directory.parent.mkdir(parents=True, exist_ok=True)
    with (run_directory / LOCK_FILE).open("a") as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RwmnError(
                f"{run_directory}: another training is writing there. Wait for it, or specify another --out."
            ) from None
        checkpoint_directory.mkdir(exist_ok=True)
        try:
            yield
        finally:
            with suppress(OSError):  # it has checkpoints to resume from, or `save_run` has removed it
                checkpoint_directory.rmdir()
            if not _list_checkpoint_directories(run_directory):
                (run_directory / LOCK_FILE).unlink()
                with suppress(OSError):  # they have the saved run, or the user's files
                    checkpoint_directory.parent.rmdir()
                    if is_new_directory:
                        run_directory.rmdir()


def save_run(run_directory: Path, record: RunRecord, weights: TensorGroups, outcomes: list[Outcome]) -> None:
    """Write the run's files, set their digests in `record`, and delete the checkpoints.

    The record is written last, and the other files are named by digest, so a previous run stays valid until then.
    """
    previous_record = load_completed_record(run_directory)
    weights_content = _serialize_weights(weights)
    outcomes_content = serialize_outcomes(outcomes)
    record.weights_digest = hash_stream(io.BytesIO(weights_content))
    record.outcomes_digest = hash_stream(io.BytesIO(outcomes_content))
    contents = {
        record.weights_file: weights_content,
        record.outcomes_file: outcomes_content,
        RECORD_FILE: serialize_record(record),
    }
    for name, content in contents.items():
        with open_atomic(run_directory / name, get_checkpoint_directory(run_directory, record)) as file:
            file.write(content)

    if previous_record:
        for name in {previous_record.weights_file, previous_record.outcomes_file} - contents.keys():
            (run_directory / name).unlink(missing_ok=True)
    for directory in _list_checkpoint_directories(run_directory):
        shutil.rmtree(directory)


def load_weights(run_directory: Path, record: RunRecord) -> TensorGroups:
    """Return the tensors that `save_run` wrote. Raise if the file does not match the digest in `record`."""
    path = run_directory / record.weights_file
    if not path.is_file() or hash_file(path) != record.weights_digest:
        raise RwmnError(f"{path} is missing or damaged. Train the run again.")
    weights: TensorGroups = {}
    for full_name, tensor in safetensors.torch.load_file(path).items():
        group, _, name = full_name.rpartition("/")
        weights.setdefault(group, {})[name] = tensor
    return weights


def _serialize_weights(weights: TensorGroups) -> bytes:
    tensors = {
        f"{group}/{name}": tensor.cpu().contiguous().clone()  # safetensors rejects tied weights, which share memory
        for group, group_tensors in weights.items()
        for name, tensor in group_tensors.items()
    }
    return safetensors.torch.save(tensors)


def _require_replaceable(run_directory: Path, record: RunRecord) -> None:
    """Raise unless `run_directory` is absent or empty, or has an interrupted run or a run of the same command."""
    if not run_directory.exists() or not any(run_directory.iterdir()):
        return
    stored = load_completed_record(run_directory)
    if stored is None:
        is_interrupted = (run_directory / LOCK_FILE).exists() and not (run_directory / RECORD_FILE).exists()
        if not is_interrupted:
            raise RwmnError(
                f"--out {run_directory} contains something other than a run. Specify a new directory, or add --force."
            )
    elif not record.is_rerun_of(stored):
        raise RwmnError(
            f"--out {run_directory} contains a finished run with other settings ({stored.model}, {stored.task}, "
            f"on {stored.cache}). Specify a new directory, or replace it with --force."
        )


def _list_checkpoint_directories(run_directory: Path) -> list[Path]:
    """Return the subdirectories that are named by a config hash. Any other entry is not a checkpoint."""
    config_hash_pattern = "[0-9a-f]" * len(compute_digest())
    return list((run_directory / CHECKPOINTS_DIRECTORY).glob(config_hash_pattern))
