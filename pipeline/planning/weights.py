"""Identifies pretrained models by the digest of their weights. This is the only part of planning that downloads."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.cache.manifest import Settings
from pipeline.cache.migrations import has_format_1_encoder
from pipeline.encoders.backbone.registry import locate_weights
from pipeline.encoders.hub import compute_weights_digest, fetch_model, find_local_model
from pipeline.encoders.sentence import add_prompts_digest, remove_prompts_digest
from pipeline.errors import RwmnError
from pipeline.planning.options import Options
from pipeline.stages import load_stages
from pipeline.stages.base import Stage
from pipeline.stages.state import CacheState


def resolve_weights(state: CacheState, options: Options) -> Settings:
    """Return `state.settings` with the digest of each model's weights.

    Local weights are always hashed. A model on the hub is downloaded only if its digest is unknown and a selected
    stage has work for it, so a library with subtitles needs no Whisper, and an idle run needs no network.
    """
    digests: dict[str, Any] = {}
    for stage in load_stages():
        if not stage.model_option:
            continue
        setting = "weights_digest" if stage.model_option == "backbone" else f"{stage.model_option}_digest"
        stored_digest = digests.get(setting) or getattr(state.settings, setting)
        is_selected = not options.dry_run and options.is_selected(stage.name)
        may_download = not stored_digest and is_selected and _has_work(stage, state)
        if stage.model_option == "backbone":
            digest = _hash_backbone(state, may_download)
        else:
            digest = _hash_hub_model(stage.model_option, state, may_download)
        digests[setting] = digest or stored_digest
    digests["encoder_digest"] = _include_prompts(digests["encoder_digest"], state)
    return replace(state.settings, **digests)


def _has_work(stage: Stage, state: CacheState) -> bool:
    return any(not job.error for job in stage.list_jobs(state, {})) or bool(state.list_shards(stage.directory))


def _hash_backbone(state: CacheState, may_download: bool) -> str | None:
    settings = state.settings
    is_local = settings.weights and Path(settings.weights).is_file()
    if not is_local and not may_download:
        return None
    return state.scan_cache.get_file_digest(locate_weights(settings.backbone, settings.weights))


def _hash_hub_model(option_name: str, state: CacheState, may_download: bool) -> str | None:
    name = getattr(state.settings, option_name)
    if not name or not (Path(name).is_dir() or may_download):
        return None
    try:
        return compute_weights_digest(fetch_model(f"--{option_name}", name), state.scan_cache.get_file_digest)
    except RwmnError:
        if any(has_format_1_encoder(metadata["settings"], name) for metadata in state.shards.values()):
            return None  # those shards stay usable without the model
        raise


def _include_prompts(digest: str | None, state: CacheState) -> str | None:
    """Extend a sentence encoder's `digest` with that of its prompts, if the model is on this machine."""
    if not digest or digest != remove_prompts_digest(digest):
        return digest
    directory = find_local_model(str(state.settings.encoder))
    if directory and compute_weights_digest(directory, state.scan_cache.get_file_digest) == digest:
        return add_prompts_digest(digest, directory)
    return digest
