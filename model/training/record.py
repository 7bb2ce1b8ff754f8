"""The files of a run that can be read without torch: run.json, and the outcome of each scored question."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from model.evaluation.accuracy import Outcome
from model.registry import MODELS
from model.training.migrations import FORMAT, is_same_encoder, is_same_reader, upgrade_record
from pipeline.errors import RwmnError
from pipeline.records import Question
from pipeline.runtime.digests import compute_digest, hash_file

RECORD_FILE = "run.json"
CHECKPOINTS_DIRECTORY = ".checkpoints"
# The flags of `train` that override a model's settings.
SETTING_FLAGS = ("write", "read", "hidden", "top_facts", "supervise_gates", "reader")
# The keys in run.json of those fields of `Recipe`, `Fold` and `RunRecord` that are stored under another name.
STORED_FIELD_NAMES = {
    "label_smoothing": "smoothing",
    "max_gradient_norm": "clip",
    "ema_decay": "average",
    "target_accuracy": "enough",
    "training_keys": "fitted",
    "validation_keys": "stopped",
    "seed_offset": "repeat",
    "content_digests": "identities",
    "weights_digest": "weights",
    "outcomes_digest": "scored",
}
# The keys of `EpochMetrics`.
TRAINING_LOSS = "loss"  # None for epoch 0
VALIDATION_LOSS = "stop_loss"
VALIDATION_ACCURACY = "stop_accuracy"  # in percent
# The values of `Fold.question_only`.
NEAREST_ANSWER_CONTROL = "nearest"
RETRAINED_CONTROL = "retrained"

type EpochMetrics = dict[str, Any]


@dataclass
class Fold:
    """One split of the movies, with the models trained on it. Without --folds, a run has one fold per seed."""

    training_keys: list[str]
    validation_keys: list[str]  # for early stopping
    histories: list[list[EpochMetrics]] = field(default_factory=list)  # one learning curve per ensemble member
    question_only: str = NEAREST_ANSWER_CONTROL  # the control with the higher validation accuracy
    settings: dict[str, Any] = field(default_factory=dict)  # only those that differ from `RunRecord.settings`
    seed_offset: int = 0  # added to the run's seed; nonzero only with --seeds

    @property
    def development_keys(self) -> list[str]:
        """The movies that influence the fold's weights: its training and validation sets."""
        return self.training_keys + self.validation_keys


@dataclass
class RunRecord:
    """The content of run.json."""

    model: str
    task: str
    sources: list[str]
    settings: dict[str, Any]  # the arguments of the model's constructor
    training: dict[str, Any]  # recipe, seed, folds, bag, ensemble, the recipe's fields, and optionally seeds and code
    cache: str
    cache_fingerprint: str
    features: dict[str, Any]  # the settings that a cache must have for the weights to be valid on it
    provenance: dict[str, Any]  # descriptions of the word vectors and the backbone
    content_digests: dict[str, str]  # of the training and validation movies by key, to recognize them after a rename
    folds: list[Fold] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)  # the fields of the `Result` that `train` returned
    weights_digest: str = ""  # of the weights file
    outcomes_digest: str = ""  # the digest of the outcomes file
    # Digests of the pretrained models' weights.
    encoder_digest: str | None = None
    reader_digest: str | None = None
    reader_directory: str | None = None  # the absolute path, if --reader named a directory
    imports: dict[str, str] | None = None  # digests of the files that the user's model imports, by relative path
    # The registry's model and recipe for the weights' class and, for a migrated run, the format that stored it.
    network: dict[str, Any] = field(default_factory=dict)

    @property
    def weights_file(self) -> str:
        return f"weights-{compute_digest(self.weights_digest)[:8]}.safetensors"

    @property
    def outcomes_file(self) -> str:
        return f"scored-{compute_digest(self.outcomes_digest)[:8]}.jsonl"

    @property
    def config_hash(self) -> str:
        """A digest of everything that determines the trained weights."""
        dependencies = filter(None, [self.reader_digest, self.imports])
        return compute_digest(
            self.model, self.task, self.settings, self.training, self.cache_fingerprint, *dependencies
        )

    def is_rerun_of(self, earlier: RunRecord) -> bool:
        """Return True if both runs have the same command, code and cache. The cache's content may have changed."""
        same_command = self._hash_command() == earlier._hash_command()
        same_imports = (self.imports or {}) == (earlier.imports or {})
        same_reader = is_same_reader(vars(earlier), vars(self))
        same_encoder = not earlier.settings.get("encoder") or is_same_encoder(vars(earlier), vars(self))
        same_cache = self.cache == earlier.cache and self.provenance["vectors"] == earlier.provenance["vectors"]
        same_data = same_cache or self.cache_fingerprint == earlier.cache_fingerprint
        return same_command and same_imports and same_reader and same_encoder and same_data

    def _hash_command(self) -> str:
        """Return a digest of the flags, except --reader, which is compared by its weights."""
        flag_values = [self.settings.get(flag) for flag in SETTING_FLAGS if flag != "reader"]
        return compute_digest(self.model, self.task, self.training, flag_values)


def serialize_fields(instance: Any) -> dict[str, Any]:
    """Return the fields of a `Recipe`, `Fold` or `RunRecord`, by their keys in run.json."""
    return {key: getattr(instance, name) for key, name in _get_field_names_by_key(type(instance)).items()}


def deserialize_fields[T](dataclass_type: type[T], stored: Mapping[str, Any]) -> T:
    """Return the `Recipe` or `Fold` that `stored` describes. Keys that are not its fields are ignored."""
    field_names = _get_field_names_by_key(dataclass_type)
    return dataclass_type(**{name: stored[key] for key, name in field_names.items() if key in stored})


def serialize_record(record: RunRecord) -> bytes:
    """Return the content of run.json."""
    stored = {"format": FORMAT, **serialize_fields(record)}
    stored["folds"] = list(map(serialize_fields, record.folds))
    return json.dumps(stored, indent=1).encode()


def read_record(run_directory: Path) -> RunRecord:
    """Return the record in `run_directory`, upgraded to the current format. Raise if it is missing or invalid."""
    path = run_directory / RECORD_FILE
    if not path.is_file():
        if (run_directory / CHECKPOINTS_DIRECTORY).exists():
            raise RwmnError(f"{run_directory}: no run there. Its training was interrupted: repeat the command.")
        raise RwmnError(f"{run_directory}: no run there. Create one with rwmn-cli train.")
    try:
        return _parse_record(path)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise RwmnError(f"{path} is damaged ({error}). Train the run again, with --force.") from error


def load_completed_record(run_directory: Path) -> RunRecord | None:
    """Return the record in `run_directory`, or None if there is no readable one."""
    with suppress(RwmnError):
        return read_record(run_directory)
    return None


def list_runs(directory: Path) -> list[Path]:
    """Return `directory` if it is a run or contains none, and otherwise its subdirectories that are runs."""
    if (directory / RECORD_FILE).exists():
        return [directory]
    return sorted(path.parent for path in directory.glob(f"*/{RECORD_FILE}")) or [directory]


def serialize_outcomes(outcomes: Iterable[Outcome]) -> bytes:
    """Return the content of the outcomes file: JSON Lines, with one line for each question and seed."""
    return "".join(f"{json.dumps(_serialize_outcome(outcome))}\n" for outcome in outcomes).encode()


def read_outcomes(run_directory: Path, record: RunRecord) -> list[Outcome]:
    """Return the outcomes that `train` stored, or an empty list if their file is missing or modified."""
    path = run_directory / record.outcomes_file
    if not (record.outcomes_digest and path.is_file() and hash_file(path) == record.outcomes_digest):
        return []
    return [_deserialize_outcome(json.loads(line)) for line in path.read_bytes().splitlines()]


def _get_field_names_by_key(dataclass_type: Any) -> dict[str, str]:
    return {STORED_FIELD_NAMES.get(item.name, item.name): item.name for item in fields(dataclass_type)}


def _parse_record(path: Path) -> RunRecord:
    stored = json.loads(path.read_bytes())
    version = stored.pop("format")
    if version not in range(1, FORMAT + 1):
        raise RwmnError(f"{path}: format {version} is from a newer rwmn; this one reads format {FORMAT}. Upgrade it.")
    if stored["model"] not in MODELS and "code" not in stored["training"]:
        raise RwmnError(f"{path}: unknown model {stored['model']!r}")
    stored = upgrade_record(stored, version)
    stored["folds"] = [deserialize_fields(Fold, fold) for fold in stored["folds"]]
    field_names = _get_field_names_by_key(RunRecord)
    return RunRecord(**{field_names[key]: value for key, value in stored.items()})


def _serialize_outcome(outcome: Outcome) -> dict[str, Any]:
    question = outcome.question
    return {
        "id": question.id,
        "movie": outcome.key,
        "seed": outcome.seed,
        "question": question.text,
        "type": question.category,
        "choices": question.choices,
        "label": question.words or question.answer,
        "answer": outcome.answer,
        "probabilities": outcome.probabilities,
        "credit": outcome.credit,
        "controls": outcome.controls,
    }


def _deserialize_outcome(row: dict[str, Any]) -> Outcome:
    answer_index = row["label"] if row["choices"] else None
    answer_words = [] if row["choices"] else row["label"]
    question = Question(
        row["id"], row["movie"], row["question"], row["choices"], answer_index, words=answer_words, category=row["type"]
    )
    return Outcome(
        row["movie"], question, row["answer"], row["probabilities"], row["credit"], row["controls"], row["seed"]
    )
