"""The options of `train`, and the run configuration that follows from them. Nothing here writes a file."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from model.base import Model, Recipe, load_model_class
from model.data.context import DEFAULT_MEMORY_GB
from model.data.corpus import Corpus
from model.networks.reader import MatcherAndReader
from model.reader.run_reader import RunReader
from model.registry import MODELS, TASK_NAMES
from model.training.custom_model import CustomModel, ModelSpec
from model.training.record import SETTING_FLAGS, Fold, RunRecord, serialize_fields
from model.training.splits import create_folds
from pipeline.errors import RwmnError

MIN_FLAG_VALUES = {
    "folds": 2,
    "seeds": 1,
    "restarts": 1,
    "bag": 1,
    "ensemble": 1,
    "hidden": 1,
    "top_facts": 0,
    "epochs": 0,
    "memory": 0,
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of `rwmn-cli train`."""

    model: ModelSpec | None = None
    task: str | None = None
    out: str | Path | None = None
    force: bool = False
    recipe: str = "default"
    write: Sequence[Sequence[int]] | None = None
    read: Sequence[Sequence[int]] | None = None
    folds: int | None = None
    hidden: int | None = None
    top_facts: int | None = None
    supervise_gates: bool = False
    reader: str | None = None
    restarts: int | None = None
    bag: int | None = None
    ensemble: int | None = None
    seed: int = 0
    seeds: int = 1
    epochs: int | None = None
    device: str = "auto"
    memory: float = DEFAULT_MEMORY_GB
    progress: bool = False

    def __post_init__(self) -> None:
        if self.task and self.task not in TASK_NAMES:
            raise RwmnError(f"--task {self.task}: expected one of {', '.join(TASK_NAMES)}")
        for flag, value in self.get_specified_flags(*MIN_FLAG_VALUES).items():
            if value < MIN_FLAG_VALUES[flag]:
                raise RwmnError(f"{_format_flag(flag)} must be at least {MIN_FLAG_VALUES[flag]}")
        if self.top_facts and self.supervise_gates:
            raise RwmnError("--supervise-gates needs the gate of every fact. Omit --top-facts.")
        if self.bag and self.ensemble:
            raise RwmnError("Give --bag or --ensemble, not both.")
        for layer in chain(self.write or (), self.read or ()):
            if len(layer) != 3 or min(layer) < 1:
                raise RwmnError("A layer of --write or --read is three positive numbers: height, stride, channels.")

    def get_specified_flags(self, *flags: str) -> dict[str, Any]:
        """Return the values of those `flags` that are neither None nor False. Zero counts as specified."""
        values = {flag: getattr(self, flag) for flag in flags}
        return {flag: value for flag, value in values.items() if value is not None and value is not False}


@dataclass(frozen=True)
class ModelVariant:
    """A resolved --model and --recipe."""

    name: str
    model_class: type[Model]
    fixed_settings: dict[str, Any]
    supports_open_answers: bool


def plan_run(corpus: Corpus, options: Options, custom_model: CustomModel | None) -> RunRecord:
    """Return the record of an untrained run, with its folds, their settings and the hyperparameters."""
    variant = _resolve_variant(corpus, options, custom_model)
    if corpus.has_open_answers and not variant.supports_open_answers:
        raise RwmnError(
            f"--model {variant.name} needs multiple-choice questions, and --task {corpus.task} has none. Use dmn+."
        )
    if options.recipe not in variant.model_class.recipes:
        raise RwmnError(f"--model {variant.name} has no --recipe {options.recipe}")
    folds = create_folds(corpus, options.folds, options.seed, options.seeds)
    corpus.require_training_shards(corpus.get_labelled_questions("train", "val", corpus.reported_split))

    # The record has the first fold's settings, and each other fold stores only its differences.
    settings = _configure_fold(variant, corpus, options, folds[0])
    for fold in folds[1:]:
        fold_settings = _configure_fold(variant, corpus, options, fold)
        fold.settings = {name: value for name, value in fold_settings.items() if value != settings.get(name)}

    development_keys = sorted({key for fold in folds for key in fold.development_keys})
    question_count = sum(question.is_labelled for key in development_keys for question in corpus.questions[key])
    has_reader = issubclass(variant.model_class, MatcherAndReader)
    reader = RunReader.from_name(str(settings["reader"])) if has_reader else None
    recipe = variant.model_class.get_recipe(options.recipe, settings)
    return RunRecord(
        model=variant.name,
        task=corpus.task,
        sources=corpus.sources,
        settings=settings,
        training=_create_training_config(options, recipe, custom_model),
        cache=str(corpus.cache.path.resolve()),
        cache_fingerprint=corpus.cache.fingerprint,
        features=corpus.get_feature_settings(),
        provenance=corpus.get_provenance() | {"trained_on": question_count},
        content_digests={key: corpus.get_content_digest(key) for key in development_keys},
        folds=folds,
        encoder_digest=corpus.cache.settings.encoder_digest,
        reader_digest=reader.digest if reader else None,
        reader_directory=reader.directory if reader else None,
        imports=custom_model.import_digests if custom_model else {},
        network={"model": variant.name, "recipe": options.recipe},
    )


def _resolve_variant(corpus: Corpus, options: Options, custom_model: CustomModel | None) -> ModelVariant:
    if custom_model:
        model_class = custom_model.model_class
        decodes_answers = model_class.decode_answers is not Model.decode_answers
        return ModelVariant(custom_model.name, model_class, fixed_settings={}, supports_open_answers=decodes_answers)
    name = str(options.model or corpus.default_model)
    entry = MODELS[name]
    model_class = load_model_class(name, options.recipe, corpus.has_open_answers)
    return ModelVariant(name, model_class, entry.fixed_settings, entry.open_answer_location is not None)


def _configure_fold(variant: ModelVariant, corpus: Corpus, options: Options, fold: Fold) -> dict[str, Any]:
    """Return the arguments of the model's constructor for `fold`. Raise if a flag does not apply to the model."""
    settings = variant.model_class.configure(corpus, sorted(fold.development_keys), options.recipe)
    overrides = options.get_specified_flags(*SETTING_FLAGS)
    for flag in overrides:
        if flag in variant.fixed_settings or flag not in settings:
            raise RwmnError(f"--model {variant.name} has no use for {_format_flag(flag)} on --task {corpus.task}.")
    return settings | variant.fixed_settings | overrides


def _create_training_config(options: Options, recipe: Recipe, custom_model: CustomModel | None) -> dict[str, Any]:
    """Return `RunRecord.training`. It is part of the config hash, so optional keys are absent by default."""
    config = {flag: getattr(options, flag) for flag in ("recipe", "seed", "folds", "bag", "ensemble")}
    if options.seeds > 1:
        config["seeds"] = options.seeds
    if custom_model:
        config["code"] = custom_model.code_digest
    return config | serialize_fields(recipe) | options.get_specified_flags("epochs", "restarts")


def _format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")
