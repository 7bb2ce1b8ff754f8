"""Merges a command's options into the settings that its cache has stored."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.cache.manifest import Settings
from pipeline.encoders.hub import compute_weights_digest
from pipeline.encoders.sentence import remove_prompts_digest
from pipeline.errors import RwmnError
from pipeline.media.labels import to_language_code
from pipeline.planning.options import Options
from pipeline.stages import INDEX_MODELS


def resolve_settings(stored: Settings, options: Options) -> Settings:
    """Return `stored`, overridden by the options that were given. A model that changes loses its digest."""
    given: dict[str, Any] = {
        "all_frames": options.all_frames,
        "fill_gaps": options.fill_gaps,
        "keep_vectors": options.keep_vectors,
        "precision": options.precision,
        "fps": options.fps and float(options.fps),
        "picture_rate": options.picture_rate and float(options.picture_rate),
        "language": options.language and to_language_code(options.language),
        "vectors": os.path.abspath(options.vectors_file) if options.vectors_file else options.vectors or None,
    }
    changes = {name: value for name, value in given.items() if value is not None}
    changes |= _get_backbone_changes(stored, options)
    for option_name in INDEX_MODELS:
        changes |= _get_model_changes(option_name, stored, options)
    settings = replace(stored, **changes)

    if not options.indexing:
        return replace(settings, frames=True)
    # A cache that has never used a backbone has no frames to maintain.
    return replace(settings, searchable=True, frames=settings.frames and bool(settings.weights_digest))


def _get_backbone_changes(stored: Settings, options: Options) -> dict[str, Any]:
    is_other_backbone = options.backbone not in (None, stored.backbone)
    # `--backbone NAME --force` takes the hub's current weights, even if the name is unchanged.
    is_refresh = options.backbone and options.force and not stored.weights and not options.movies
    if not (is_other_backbone or is_refresh or options.weights):
        return {}
    return {
        "backbone": options.backbone or stored.backbone,
        "weights": os.path.abspath(options.weights) if options.weights else None,
        "weights_digest": None,
    }


def _get_model_changes(option_name: str, stored: Settings, options: Options) -> dict[str, Any]:
    """Return the settings that --speech, --pictures or --encoder changes. The first `index` applies its default."""
    stored_name = getattr(stored, option_name)
    given = getattr(options, option_name)
    if not given and options.indexing and not stored.searchable and not stored_name:
        given = INDEX_MODELS[option_name]
    if not given:
        return {}

    name = _normalize_model_name(str(given))
    if name == stored_name and not options.force:
        return {}
    if options.indexing and option_name == "encoder" and stored_name and name != stored_name:
        if not name:
            return {}
        if _has_stored_encoder_weights(name, stored):
            return {"encoder": name}
        raise RwmnError(f"--encoder {name}: runs may depend on the cache's {stored_name}. Change it with `features`.")
    return {option_name: name, f"{option_name}_digest": None}


def _has_stored_encoder_weights(name: str, stored: Settings) -> bool:
    if not os.path.isdir(name) or not stored.encoder_digest:
        return False
    return compute_weights_digest(Path(name)) == remove_prompts_digest(stored.encoder_digest)


def _normalize_model_name(name: str) -> str | None:
    if name == "none":
        return None
    return os.path.abspath(name) if os.path.isdir(name) else name
