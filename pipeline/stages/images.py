"""The `images` stage: each still image as a 14×14 grid of local features."""

import io
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import batched, groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from pipeline.cache.format import get_images_shard
from pipeline.cache.manifest import Settings
from pipeline.cache.shards import ShardWriter, open_shard, write_strings
from pipeline.encoders.backbone.factory import prepare_backbone
from pipeline.encoders.backbone.precision import (
    Precision,
    count_validation_frames,
    find_stored_precision,
    resolve_precision,
    select_evenly_spaced,
    select_precision,
)
from pipeline.errors import RwmnError
from pipeline.media.images import IMAGE_SIZE, read_square_image
from pipeline.records import GRID_SIZE, StillImage
from pipeline.runtime.progress import report_progress
from pipeline.stages.base import Job, JobsByShard, NetworkFactory, NetworkGetter, Stage, TaskCall
from pipeline.stages.state import CacheState, Hardware

if TYPE_CHECKING:
    from pipeline.encoders.backbone.pool import BackbonePool, FeatureCache

CHECKPOINT_IMAGES = 32
DIGESTS_SETTING = "pictures"  # the job setting that maps the key of each image to its digest

type Row = tuple[np.ndarray, np.ndarray]  # a grid, and a JPEG thumbnail
type RowLocations = dict[str, tuple[Path, int]]  # the file and the row index of each image, by its digest


class ImagesStage(Stage):
    name = "images"
    directory = "images"
    model_option = "backbone"
    runs_in_index = False
    is_shared = True

    def list_jobs(self, state: CacheState, upstream: JobsByShard) -> Iterator[Job]:
        shards = defaultdict[int, dict[str, str]](dict)
        for key, entry in state.entries.items():
            if "image_digest" in entry:
                shards[entry["shard_index"]][key] = entry["image_digest"]
            elif "image_error" in entry:
                yield Job(key, f"images/{key}", movies=(key,), error=entry["image_error"])
        for shard_index, digests in shards.items():
            settings = {DIGESTS_SETTING: digests, **self.get_protected_settings(state.settings)}
            yield Job(
                str(shard_index), get_images_shard(shard_index), settings, size=len(digests), movies=tuple(digests)
            )

    def get_protected_settings(self, settings: Settings) -> dict[str, Any]:
        return {"weights": settings.weights_digest}

    def prepare_network(self, settings: Settings, hardware: Hardware) -> NetworkFactory:
        return prepare_backbone(settings, hardware.device, hardware.precision, grid_image_size=IMAGE_SIZE)

    def create_task(self, state: CacheState, job: Job, writer: ShardWriter, get_network: NetworkGetter) -> TaskCall:
        images = {key: state.movies.get(key) for key in job.movies}
        paths = {key: image.path for key, image in images.items() if isinstance(image, StillImage)}
        return partial(extract_images, writer, paths, get_network)


def extract_images(writer: ShardWriter, paths: dict[str, Path], get_pool: Callable[[], BackbonePool]) -> None:
    """Write a shard of images, computing only those that neither the existing shard nor a checkpoint has."""
    pool = get_pool()
    digests: dict[str, str] = writer.settings[DIGESTS_SETTING]
    locations, precision = _load_previous_work(writer, pool)
    pending_keys = list({digest: key for key, digest in digests.items() if digest not in locations}.values())
    if unavailable_keys := [key for key in pending_keys if key not in paths]:
        raise RwmnError(f"{writer.path} needs {unavailable_keys[0]} again, but its directory was not read.")
    pending_paths = [paths[key] for key in pending_keys]

    cache: FeatureCache = {}
    if not precision:
        images = _read_validation_images(pending_paths) if pool.needs_validation else []
        precision = select_precision(pool, images, len(images), cache)
    new_rows = _embed_images(pending_paths, writer, pool, precision, cache)
    for keys in batched(pending_keys, CHECKPOINT_IMAGES, strict=False):
        settings = writer.settings | {DIGESTS_SETTING: {key: digests[key] for key in keys}}
        checkpoint = replace(writer.create_checkpoint(), settings=settings)
        _write_rows(checkpoint, list(islice(new_rows, len(keys))), pool.width, precision)
        locations |= {digests[key]: (checkpoint.path, row_index) for row_index, key in enumerate(keys)}

    _write_rows(writer, _read_rows(locations[digest] for digest in digests.values()), pool.width, precision)
    writer.delete_checkpoints()


def _load_previous_work(writer: ShardWriter, pool: BackbonePool) -> tuple[RowLocations, Precision | None]:
    """Return the reusable rows of the existing shard and its checkpoints, and their precision."""
    locations_by_precision = defaultdict[Precision, RowLocations](dict)
    for path, settings, shard in writer.iter_existing_shards():
        locations = {digest: (path, row_index) for row_index, digest in enumerate(settings[DIGESTS_SETTING].values())}
        has_required_image = locations.keys() & writer.settings[DIGESTS_SETTING].values()
        if has_required_image and settings["weights"] == writer.settings["weights"]:
            locations_by_precision[Precision.from_attributes(shard.attrs)] |= locations
    precision = find_stored_precision(list(locations_by_precision), writer, pool)
    if not precision:
        return {}, None
    return locations_by_precision[precision], precision


def _read_validation_images(paths: list[Path]) -> list[np.ndarray]:
    indices = select_evenly_spaced(len(paths), count_validation_frames(len(paths)))
    return [np.asarray(read_square_image(paths[index])) for index in indices]


def _embed_images(
    paths: list[Path], writer: ShardWriter, pool: BackbonePool, precision: Precision, cache: FeatureCache
) -> Iterator[Row]:
    """Yield the grid and the thumbnail of each of `paths`, in order."""
    thumbnails: deque[np.ndarray] = deque()

    def read_images() -> Iterator[tuple[int, np.ndarray]]:
        for index, path in enumerate(paths):
            image = read_square_image(path)
            jpeg = io.BytesIO()
            image.reduce(2).save(jpeg, "JPEG")
            thumbnails.append(np.frombuffer(jpeg.getvalue(), np.uint8))
            yield index, np.asarray(image)

    for _, grids in pool.embed(read_images(), resolve_precision(precision, writer, pool), cache):
        report_progress(len(grids) / len(paths))
        for grid in grids:
            yield grid, thumbnails.popleft()


def _read_rows(locations: Iterable[tuple[Path, int]]) -> Iterator[Row]:
    for path, file_locations in groupby(locations, itemgetter(0)):
        with open_shard(path, verify=False) as shard:
            for _, row_index in file_locations:
                yield shard["grids"][row_index], shard["thumbnails"][row_index]


def _write_rows(writer: ShardWriter, rows: Iterable[Row], width: int, precision: Precision) -> None:
    keys = list(writer.settings[DIGESTS_SETTING])
    with writer.open_shard() as shard:
        write_strings(shard, "keys", keys)
        shard.attrs.update(precision.to_attributes(), note=precision.note)
        grids = shard.create_dataset("grids", (len(keys), GRID_SIZE, GRID_SIZE, width), np.float16)
        thumbnails = shard.create_dataset("thumbnails", len(keys), h5py.vlen_dtype(np.uint8))
        for row_index, (grid, thumbnail) in enumerate(rows):
            grids[row_index] = grid
            thumbnails[row_index] = thumbnail


STAGE = ImagesStage()
