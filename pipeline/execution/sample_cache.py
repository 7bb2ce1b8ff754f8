"""Caches of the generated sample: they use a small backbone, never join real data, and are replaced by it."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from pipeline.cache.manifest import Manifest, Settings
from pipeline.datasets import read_dataset
from pipeline.datasets.movieqa import SAMPLE_MARKER_FILE
from pipeline.errors import RwmnError
from pipeline.planning.plan import Plan
from pipeline.planning.scan import scan_shards

SAMPLE_KEY = re.compile(r"tt9\d{6}")
SAMPLE_BACKBONE = "resnet50"


def is_sample_replaced(data: Path | None, manifest: Manifest) -> bool:
    """Return True if the cache holds only the sample, and `data` is another data set."""
    if data is None or (data / SAMPLE_MARKER_FILE).exists():
        return False
    return manifest.is_sample and _has_only_sample_keys(manifest.movies)


def mark_sample(data: Path | None, cache: Path, manifest: Manifest) -> Manifest:
    """Return `manifest`, marked as a sample's if `data` is the sample without any of the user's movies."""
    if data is None:
        return manifest
    is_sample = (data / SAMPLE_MARKER_FILE).exists() and _has_only_sample_keys(read_dataset(data).movies)
    if is_sample and not manifest.origins:
        return Manifest(Settings(SAMPLE_BACKBONE), is_sample=True)
    if is_sample and not manifest.is_sample and str(data) != manifest.origins[0]["path"]:
        raise RwmnError(f"{data} is the sample, and {cache} holds real data. Give it a separate --cache.")
    return replace(manifest, is_sample=is_sample)


def discard_sample_shards(plan: Plan) -> Plan:
    """Return `plan`, which was built for an empty cache, with the deletion of all stored shards and checkpoints."""
    shards = scan_shards(plan.state.cache, plan.state.scan_cache)
    obsolete_shards = [shard for shard, metadata in shards.items() if metadata["fingerprint"]]
    return replace(plan, cleanup=replace(plan.cleanup, obsolete_shards=obsolete_shards, checkpoint_keys=set()))


def describe_sample(manifest: Manifest, settings: Settings, is_replaced: bool = False) -> list[str]:
    if is_replaced:
        return ["The cache held the sample, which this data set replaces."]
    if manifest.is_sample:
        return [f"This is the sample, extracted with {settings.backbone}. Real data gets resnet152."]
    return []


def _has_only_sample_keys(keys: Iterable[str]) -> bool:
    return all(map(SAMPLE_KEY.fullmatch, keys))
