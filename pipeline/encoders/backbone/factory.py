"""Loads the backbone that a cache's settings name. The stages import this file, so it imports torch on demand."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from pipeline.cache.manifest import Settings
from pipeline.encoders.backbone.registry import BackboneSpec, load_backbone, locate_weights
from pipeline.errors import RwmnError
from pipeline.runtime.digests import hash_file

if TYPE_CHECKING:
    import torch

    from pipeline.encoders.backbone.pool import BackbonePool


def prepare_backbone(
    settings: Settings, device: str, precision: str, grid_image_size: int | None = None
) -> Callable[[list[torch.device], int], BackbonePool]:
    """Load and verify the weights, and return a function that creates the pool from the devices and core count."""
    from pipeline.encoders.backbone.pool import BackbonePool

    weights_path = locate_weights(settings.backbone, settings.weights)
    if hash_file(weights_path) != settings.weights_digest:
        raise RwmnError(
            f"{weights_path} is not the weights that the cache was made with. Give those with --weights FILE, "
            f"or start again with --backbone {settings.backbone} --force."
        )
    spec = BackboneSpec(settings.backbone, weights_path, device, precision, grid_image_size)
    return partial(BackbonePool, spec, load_backbone(spec))
