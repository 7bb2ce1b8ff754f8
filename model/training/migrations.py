"""Every rule about runs of an earlier format. Reading a run's record must not import torch, so neither does this."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.errors import RwmnError

if TYPE_CHECKING:
    from torch import Tensor

    from model.data.corpus import Corpus
    from model.data.deduplication import Signature
    from model.data.shingles import Shingles
    from pipeline.cache.reader import Cache

# The fields of a run's record, by name.
type RecordFields = Mapping[str, Any]

FORMAT = 3
RWMN_AND_DMN_MODELS = ("rwmn", "rwmn-norw", "rwmn-nor", "rwmn-noq", "rwmn-novid", "dmn+", "dmn3", "dmn2", "odmn")
# Maps a stored run's (model, recipe, format) to the registry's (model, recipe) whose class fits its weights.
STORED_NETWORKS: dict[tuple[str, str, int], tuple[str, str]] = {
    # In format 1 the default recipe used the papers' networks, with the setting `tuned` or `direct`.
    (model, "default", 1): (model, "paper")
    for model in RWMN_AND_DMN_MODELS
}
# A setting that only the paper's network has, and the class that now implements that network.
PAPER_CLASSES = {"tuned": "model.networks.paper.rwmn.PaperRWMN", "reads": "model.networks.paper.dmn.PaperDMN"}


# The constructor arguments of formats 1 and 2 that have been renamed, by the class that takes them.
RENAMED_SETTINGS = {
    "CosineModel": {"footage_widths": "video_widths", "questions": "question_count"},
    "Matcher": {"by_vectors": "uses_word_vectors", "picture_widths": "video_widths", "questions": "question_count"},
    "PaperDMN": {
        "reads": "input_kind",
        "shape": "input_settings",
        "direct": "skip_connections",
        "length": "answer_length",
    },
}
RENAMED_INPUT_SETTINGS = {"most": "max_sentences", "words": "vocabulary"}  # inside PaperDMN's `input_settings`
# The state_dict keys of formats 1 and 2 that have been renamed, as patterns for their first components.
EPISODIC_MEMORY_KEYS = {
    r"memory\.compare": "memory.attention_hidden",
    r"memory\.score": "memory.attention_output",
    r"memory\.dot": "memory.dot_product_weight",
    r"memory\.attend": "memory.attention_gru",
    r"memory\.tied": "memory.update_gru",
    r"memory\.untied": "memory.update_layers",
}
RENAMED_STATE_KEYS = {
    "CosineModel": {
        "of_choice": "choice_weights",
        r"footage\.of_rows": "video_projection.video_weight",
        r"footage\.of_words": "video_projection.text_weight",
        r"footage\.trust": "video_projection.gate",
        r"footage\.mean": "video_projection.row_mean",
        r"footage\.count": "video_projection.row_count",
    },
    "RWMN": {r"(read\.\d+)\.change": r"\1.weight_offset"},
    "DMN": {"change": "weight_offset", **EPISODIC_MEMORY_KEYS},
    "PaperRWMN": {"balance": "alpha_logit"},
    "PaperDMN": {
        r"input\.position": "input.position_weights",
        r"input\.words": "input.word_projection",
        r"input\.table": "input.embedding",
        **EPISODIC_MEMORY_KEYS,
    },
    "Matcher": {"square": "mean_square", "batches": "batch_count", "picture": "video_projections"},
    "SSCB": {"decide": "output"},
    "Rule": {"log_sharpness": "log_inverse_temperature"},
}


def upgrade_record(stored: RecordFields, version: int) -> dict[str, Any]:
    """Return the content of a run.json of format `version`, with the fields that have no constant default."""
    if stored.get("network"):
        return dict(stored)
    if version == 2 and PAPER_CLASSES.keys() & stored["settings"].keys():
        version = 1  # the earliest runs of format 2 have the networks of format 1
    key = (stored["model"], stored["training"]["recipe"])
    model, recipe = STORED_NETWORKS.get((*key, version), key)
    return {**stored, "network": {"model": model, "recipe": recipe, "format": version}}


def has_earlier_names(network: Mapping[str, Any]) -> bool:
    """Return True if the run whose record has this `network` needs `upgrade_settings` and `upgrade_state_dict`."""
    return bool(network.get("format", FORMAT) < FORMAT)


def upgrade_settings(settings: Mapping[str, Any], model_class: type) -> dict[str, Any]:
    """Return the constructor arguments of a run of format 1 or 2, under their present names."""
    upgraded = _rename_keys(settings, _collect_renames(RENAMED_SETTINGS, model_class))
    if "shape" in settings and "input_settings" in upgraded:
        upgraded["input_settings"] = _rename_keys(upgraded["input_settings"], RENAMED_INPUT_SETTINGS)
    return upgraded


def upgrade_state_dict(state_dict: dict[str, Tensor], model_class: type) -> dict[str, Tensor]:
    """Return the weights of a run of format 1 or 2, under their present names."""
    for pattern, replacement in _collect_renames(RENAMED_STATE_KEYS, model_class).items():
        state_dict = {re.sub(rf"^{pattern}\b", replacement, key): tensor for key, tensor in state_dict.items()}
    return state_dict


def reject_paper_settings(settings: Mapping[str, Any], model_file: Path, run_directory: Path) -> None:
    """Raise if a run of a subclass of RWMN or DMN has the paper's network, which those classes once were."""
    for setting, class_name in PAPER_CLASSES.items():
        if setting in settings:
            raise RwmnError(
                f"{run_directory} was trained with the paper's network, which is now {class_name}. "
                f"Make that the base class of the model in {model_file}."
            )


def is_same_reader(earlier: RecordFields, current: RecordFields) -> bool:
    """Compare two runs' readers by digest, or by name if `earlier` has format 1 or 2."""
    if earlier["reader_digest"]:
        return bool(earlier["reader_digest"] == current["reader_digest"])
    return bool(earlier["settings"].get("reader") == current["settings"].get("reader"))


def is_same_encoder(earlier: RecordFields, current: RecordFields) -> bool:
    """Compare two runs' sentence encoders by digest. Formats 1 and 2 stored none, and match any encoder."""
    return earlier["encoder_digest"] in (None, current["encoder_digest"])


def infer_encoder_digest(encoder_name: str | None, cache_fingerprint: str, cache: Cache) -> str | None:
    """Return the encoder's digest for a run that stored only its name, and so was trained without prompts."""
    from pipeline.encoders.sentence import remove_prompts_digest

    if encoder_name and encoder_name != cache.settings.encoder and cache.fingerprint != cache_fingerprint:
        raise RwmnError(f"The run needs --encoder {encoder_name}, which {cache.path} was not made with.")
    return remove_prompts_digest(cache.settings.encoder_digest)


def recover_signatures(corpus: Corpus, training_keys: Iterable[str]) -> dict[str, Signature]:
    """Return the signatures of the training movies that are still in `corpus`. Format 1 stored none."""
    return {key: corpus.get_signature(key) for key in training_keys if key in corpus.keys}


def recover_shingles(corpus: Corpus, keys: Iterable[str], cache_fingerprint: str) -> list[tuple[Shingles, ...]]:
    """Return the shingles of `keys` for a run of format 1 or 2, which stored none.

    On the run's own cache the result is empty, so that the run keeps the questions and the score that it reported.
    """
    if corpus.cache.fingerprint == cache_fingerprint:
        return []
    return [corpus.get_shingles(key) if key in corpus.keys else () for key in keys]


def _collect_renames(renames_by_class: Mapping[str, Mapping[str, str]], model_class: type) -> dict[str, str]:
    """Return the renames of `model_class` and its base classes. A user's class of the same name has none."""
    renames: dict[str, str] = {}
    for base in model_class.__mro__:
        if base.__module__.startswith("model.networks."):
            renames |= renames_by_class.get(base.__name__, {})
    return renames


def _rename_keys(mapping: Mapping[str, Any], renames: Mapping[str, str]) -> dict[str, Any]:
    return {renames.get(key, key): value for key, value in mapping.items()}
