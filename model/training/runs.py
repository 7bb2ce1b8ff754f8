"""A run in memory: its models, its corpus, and the folds that hold out each movie."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from model.base import Model, load_model_class
from model.data.context import RunContext
from model.data.corpus import Corpus
from model.data.deduplication import Signature, pack_hashes, propagate_to_duplicates, unpack_hashes
from model.data.shingles import HASH_DTYPE, Shingles
from model.data.tasks import load_corpus
from model.networks.baselines.rules import Rule
from model.networks.cosine_model import CosineModel
from model.reader.run_reader import RunReader
from model.registry import MODELS
from model.training import migrations
from model.training.custom_model import CustomModel, ModelSpecs, find_custom_model, wrap_errors
from model.training.loop import find_best_epoch
from model.training.record import RETRAINED_CONTROL, RunRecord, read_record
from model.training.run_directory import TensorGroups, load_weights
from pipeline.cache.reader import Cache
from pipeline.errors import RwmnError
from pipeline.runtime.devices import CPU
from pipeline.runtime.digests import compute_digest

QUESTION_ONLY_MEMBER = "blind"  # the stored member name of a fold's question-only control
# The groups in the weights file that identify the training and validation movies, for duplicate detection.
SIGNATURES_GROUP = "signatures"
SHINGLES_GROUP = "shingles"


@dataclass
class Run:
    """The models of all folds, with a corpus whose features match their weights."""

    record: RunRecord
    corpus: Corpus
    weights: TensorGroups  # a model's group is FOLD/MEMBER
    custom_model: CustomModel | None = None  # None for a model of the registry
    _models_by_group: dict[str, Model] = field(default_factory=dict)
    _ensembles_by_key: dict[str, list[Model]] = field(default_factory=dict)

    @classmethod
    def create(cls, record: RunRecord, corpus: Corpus, custom_model: CustomModel | None, run_directory: Path) -> Run:
        """Return an untrained run that will be saved in `run_directory`."""
        keys = record.content_digests.keys()
        weights = {
            SIGNATURES_GROUP: _to_tensors(pack_hashes(map(corpus.get_signature, keys))),
            SHINGLES_GROUP: _to_tensors(pack_hashes(map(corpus.get_shingles, keys), HASH_DTYPE)),
        }
        corpus = corpus.with_context(runs_directory=run_directory.resolve().parent, reader=_get_reader(record))
        return cls(record, corpus, weights, custom_model)

    @classmethod
    def load(
        cls,
        run_directory: str | Path,
        cache: str | Path | None = None,
        model: ModelSpecs = None,
        reader: str | Path | None = None,
        device: torch.device = CPU,
    ) -> Run:
        """Return the run saved in `run_directory`. `cache` defaults to the one that it was trained on.

        `model` is the class, or `FILE.py:Class`, of a custom model. `reader` is the new location of the run's language
        model, if that has moved.
        """
        run_directory = Path(run_directory)
        record = read_record(run_directory)
        if cache is None and not Path(record.cache).is_dir():
            raise RwmnError(
                f"{record.cache}, the cache that {run_directory} was trained on, does not exist. "
                "Specify its path with --cache."
            )
        custom_model = None if record.model in MODELS else find_custom_model(record.model, model, run_directory)
        if custom_model and issubclass(custom_model.model_class, CosineModel):
            migrations.reject_paper_settings(record.settings, custom_model.file, run_directory)

        corpus = _load_compatible_corpus(record, Cache(cache or record.cache), run_directory, device)
        run_reader = _relocate_reader(record, str(reader)) if reader else _get_reader(record)
        run = cls(record, corpus.with_context(reader=run_reader), load_weights(run_directory, record), custom_model)
        if custom_model:
            with wrap_errors(custom_model.file):
                run.get_members()  # raises now if the edited class no longer matches the weights
        return run

    def get_model_class(self) -> type[Model]:
        if self.custom_model:
            return self.custom_model.model_class
        network = self.record.network
        return load_model_class(network["model"], network["recipe"], self.corpus.has_open_answers)

    def create_model(self, fold_index: int) -> Model:
        """Return a newly initialized model with the settings of the fold."""
        settings = self.record.settings | self.record.folds[fold_index].settings
        model_class = self.get_model_class()
        if migrations.has_earlier_names(self.record.network):
            settings = migrations.upgrade_settings(settings, model_class)
        model = model_class(**settings)
        input_settings = {name: value for name, value in settings.items() if name not in model.forward_only}
        model.input_digest = compute_digest(self.record.model, input_settings)
        return model

    def set_member_weights(self, fold_index: int, member: int | str, state_dict: dict[str, Tensor]) -> None:
        self.weights[_get_group_name(fold_index, member)] = state_dict

    def get_member(self, fold_index: int, member: int | str) -> Model:
        """Return a trained model in evaluation mode. `member` is an index or QUESTION_ONLY_MEMBER."""
        group = _get_group_name(fold_index, member)
        if group not in self._models_by_group:
            model = self.create_model(fold_index).eval()
            state_dict = self.weights.get(group, {})  # a model without tensors has no group
            if migrations.has_earlier_names(self.record.network):
                state_dict = migrations.upgrade_state_dict(state_dict, type(model))
            model.load_state_dict(state_dict)
            self._models_by_group[group] = model
        return self._models_by_group[group]

    def get_members(self, fold_indices: Iterable[int] = ()) -> list[Model]:
        """Return the ensemble members of the folds `fold_indices`, or of all folds if that is empty."""
        folds = self.record.folds
        return [
            self.get_member(fold_index, member)
            for fold_index in fold_indices or range(len(folds))
            for member in range(len(folds[fold_index].histories))
        ]

    def get_question_only_models(self, fold_indices: Iterable[int]) -> list[Model]:
        """Return the folds' trained question-only controls. A fold that uses the nearest-answer rule has none."""
        return [
            self.get_member(fold_index, QUESTION_ONLY_MEMBER)
            for fold_index in fold_indices
            if self.record.folds[fold_index].question_only == RETRAINED_CONTROL
        ]

    def get_ensemble(self, key: str) -> list[Model]:
        """Return the ensemble for the movie `key`: the members of the folds that hold it out, or else all members."""
        if key not in self._ensembles_by_key:
            fold_indices: tuple[int, ...] = ()
            if self.record.training["folds"]:
                (fold_indices,) = self.group_by_held_out_folds([key])
            self._ensembles_by_key[key] = self.get_members(fold_indices)
        return self._ensembles_by_key[key]

    def find_best_epochs(self) -> list[int]:
        """Return the epoch of each member's saved weights. The list is empty for a model with nothing to train."""
        model = self.get_member(0, 0)
        if isinstance(model, Rule) or not list(model.parameters()):
            return []
        return [find_best_epoch(history) for fold in self.record.folds for history in fold.histories]

    def get_notes(self) -> list[str]:
        """Return warnings about untrained members, changed source files and a changed reader."""
        notes = []
        best_epochs = self.find_best_epochs()
        if untrained_count := best_epochs.count(0):
            scope = f" in {untrained_count} of {len(best_epochs)} models" if any(best_epochs) else ""
            notes.append(f"untrained{scope}: no epoch improved on the validation loss of the initial weights")
        if self.custom_model:
            changed_files = self.custom_model.find_changed_files(self.record.training["code"], self.record.imports)
            notes += [f"{file} has changed since the run was trained" for file in changed_files]
        if self.corpus.context.reader:
            notes += self.corpus.context.reader.get_notes()
        return notes

    def group_by_held_out_folds(self, keys: Iterable[str]) -> dict[tuple[int, ...], list[str]]:
        """Group `keys` by the indices of the folds that used neither the movie nor a duplicate of it."""
        keys = list(keys)
        fold_bitmasks = self.compute_fold_bitmasks()
        training_signatures = self._get_training_signatures(fold_bitmasks)
        training_keys = list(training_signatures)
        merged_bitmasks = propagate_to_duplicates(
            [*map(self.corpus.get_signature, keys), *training_signatures.values()],
            [fold_bitmasks.get(key, 0) for key in keys + training_keys],
            self._get_shingles(keys, training_keys),
        )
        keys_by_folds: dict[tuple[int, ...], list[str]] = {}
        for key, bitmask in zip(keys, merged_bitmasks[: len(keys)], strict=True):
            held_out_folds = tuple(index for index in range(len(self.record.folds)) if not bitmask & (1 << index))
            keys_by_folds.setdefault(held_out_folds, []).append(key)
        return keys_by_folds

    def compute_fold_bitmasks(self) -> dict[str, int]:
        """Return a bitmask by movie key, with bit i set if fold i trained or validated on the movie.

        A movie that has been renamed since training is listed under both keys.
        """
        bitmasks: dict[str, int] = defaultdict(int)
        for fold_index, fold in enumerate(self.record.folds):
            for key in fold.development_keys:
                bitmasks[key] |= 1 << fold_index

        current_digests = {key: self.corpus.get_content_digest(key) for key in self.corpus.keys}
        moved_bitmasks: dict[str, int] = defaultdict(int)  # by the digest of content that its old key no longer has
        for key, digest in self.record.content_digests.items():
            if current_digests.get(key) != digest:
                moved_bitmasks[digest] |= bitmasks[key]
        for key, digest in current_digests.items():
            if digest in moved_bitmasks:
                bitmasks[key] |= moved_bitmasks[digest]
        return dict(bitmasks)

    def _get_training_signatures(self, training_keys: Iterable[str]) -> dict[str, Signature]:
        """Return the stored signatures by key or, if the run stored none, those of `training_keys` in the corpus."""
        if SIGNATURES_GROUP not in self.weights:
            return migrations.recover_signatures(self.corpus, training_keys)
        signatures = self._unpack_group(SIGNATURES_GROUP, 1 + len(self.corpus.sources))
        return dict(zip(self.record.content_digests, signatures, strict=True))

    def _get_shingles(self, keys: list[str], training_keys: list[str]) -> list[tuple[Shingles, ...]]:
        """Return the shingles of `keys` and then of `training_keys`."""
        if SHINGLES_GROUP not in self.weights:
            return migrations.recover_shingles(self.corpus, keys + training_keys, self.record.cache_fingerprint)
        return [*map(self.corpus.get_shingles, keys), *self._unpack_group(SHINGLES_GROUP, len(self.corpus.sources))]

    def _unpack_group(self, group: str, arrays_per_movie: int) -> list[tuple[bytes, ...]]:
        tensors = self.weights[group]
        return unpack_hashes(tensors["hashes"].numpy(), tensors["ends"].numpy(), arrays_per_movie)


def _get_group_name(fold_index: int, member: int | str) -> str:
    return f"{fold_index}/{member}"


def _to_tensors(arrays: dict[str, np.ndarray]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _load_compatible_corpus(record: RunRecord, cache: Cache, run_directory: Path, device: torch.device) -> Corpus:
    """Return the corpus of the run's task in `cache`. Raise if its features differ from those of training."""
    allows_video = record.model not in MODELS or MODELS[record.model].uses_video
    context = RunContext(device, runs_directory=run_directory.resolve().parent)
    corpus = load_corpus(cache, record.task, allows_video, record.sources, context)
    features = corpus.get_feature_settings()
    mismatches = [name for name, expected in record.features.items() if features.get(name) != expected]
    if mismatches:
        raise RwmnError(
            f"{run_directory} cannot be used with {cache.path}: it was trained with other {' and '.join(mismatches)}. "
            "Specify its original cache with --cache, or train again."
        )
    encoder_digest = record.encoder_digest or migrations.infer_encoder_digest(
        record.settings.get("encoder"), record.cache_fingerprint, cache
    )
    return corpus.with_context(encoder_digest=encoder_digest)


def _get_reader(record: RunRecord) -> RunReader | None:
    if not record.reader_digest:
        return None
    return RunReader(record.settings["reader"], record.reader_digest, record.reader_directory)


def _relocate_reader(record: RunRecord, name: str) -> RunReader:
    """Return the reader at the new location `name`. Raise unless it has the weights that the run was trained with."""
    if not record.reader_digest:
        raise RwmnError(f"--reader {name}: the run stored no digest of a reader. Omit --reader.")
    reader = RunReader.from_name(name)
    if reader.digest != record.reader_digest:
        raise RwmnError(f"--reader {name} has other weights than the run was trained with.")
    return reader
