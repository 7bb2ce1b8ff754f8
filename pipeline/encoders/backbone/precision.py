"""The precision of a `frames` or `images` shard. It is selected for the first rows, stored, and then kept.

The stages import this file, so it must not import torch.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.cache.migrations import get_stored_precision
from pipeline.cache.shards import ShardWriter
from pipeline.encoders.backbone.flat_frames import is_flat
from pipeline.encoders.backbone.registry import FLOAT_PRECISIONS

if TYPE_CHECKING:
    from pipeline.encoders.backbone.pool import BackbonePool, FeatureCache

log = logging.getLogger(__name__)

# Validation costs a few per cent of the work.
FRAMES_PER_VALIDATION_FRAME = 48
MIN_VALIDATION_FRAMES = 2
MAX_VALIDATION_FRAMES = 24

MIN_INT8_COSINE = 0.998  # with fp32, for each validation frame
# The rounding error (1 - cosine) of a movie's worst frame is about twice the mean, so the mean needs a margin.
MIN_MEAN_INT8_COSINE = 0.9988
# int8 recomputes a clipped frame in fp32, which then differs from the reference by floating-point rounding alone.
MIN_FALLBACK_COSINE = 1 - 1e-9


@dataclass(frozen=True)
class Precision:
    name: str
    note: str = ""  # why `auto` rejected int8

    @classmethod
    def from_attributes(cls, attributes: Mapping[str, Any]) -> Precision:
        return cls(get_stored_precision(attributes), attributes.get("precision_note", ""))

    def to_attributes(self) -> dict[str, Any]:
        return {"precision": self.name, "precision_note": self.note}


def find_stored_precision(
    stored_precisions: Sequence[Precision], writer: ShardWriter, pool: BackbonePool
) -> Precision | None:
    """Return the first of `stored_precisions` to continue in. After --force it must match --precision."""
    for precision in stored_precisions:
        if writer.reuse or _matches_request(precision.name, pool.requested_precision):
            return precision
    return None


def count_validation_frames(frame_count: float) -> int:
    """Return the number of validation frames for a shard with `frame_count` distinct frames."""
    return min(MAX_VALIDATION_FRAMES, max(MIN_VALIDATION_FRAMES, math.ceil(frame_count / FRAMES_PER_VALIDATION_FRAME)))


def select_evenly_spaced(length: int, count: int) -> list[int]:
    """Return the middle index of each of `count` equal segments of `range(length)`, or every index if it has fewer."""
    count = min(count, length)
    return [(2 * segment + 1) * length // (2 * count) for segment in range(count)]


def select_precision(
    pool: BackbonePool, candidate_frames: Sequence[np.ndarray], validation_count: int, cache: FeatureCache
) -> Precision:
    """Select the precision of a new shard. `auto` validates int8 on up to `validation_count` of `candidate_frames`.

    The int8 features of the validation frames are added to `cache`.
    """
    default_precision = pool.get_default_precision()
    if not pool.needs_validation:
        return Precision(default_precision)

    # Flat and clipped frames are computed in fp32 anyway, so they do not measure int8's rounding error.
    textured_frames = [frame for frame in candidate_frames if not is_flat(frame)]
    frames = [textured_frames[index] for index in select_evenly_spaced(len(textured_frames), validation_count)]
    cosines = pool.compute_fp32_cosines(frames, default_precision, cache)
    int8_cosines = cosines[cosines < MIN_FALLBACK_COSINE]
    if 2 * len(int8_cosines) < len(frames) or not frames:  # int8 would save no time
        return Precision(pool.get_float_precision())
    if int8_cosines.min() >= MIN_INT8_COSINE and int8_cosines.mean() >= MIN_MEAN_INT8_COSINE:
        return Precision(default_precision)
    name = pool.get_float_precision()
    return Precision(name, f"computed in {name}, as int8 would not keep a cosine of {MIN_INT8_COSINE} with fp32.")


def resolve_precision(precision: Precision, writer: ShardWriter, pool: BackbonePool) -> str:
    """Return the precision for new rows of the shard of `writer`, whose stored precision is `precision`."""
    if not _matches_request(precision.name, pool.requested_precision):
        if precision.name == "float" and pool.requested_precision in FLOAT_PRECISIONS:
            return pool.requested_precision
        log.warning("%s is in %s, and continues in it. --force recomputes all of it.", writer.path, precision.name)
    return pool.get_float_precision() if precision.name == "float" else precision.name


def _matches_request(name: str, requested_precision: str) -> bool:
    """Return True if --precision `requested_precision` can select the precision `name`."""
    family = "int8" if name.endswith("int8") else "float"
    return requested_precision in ("auto", name, family)
