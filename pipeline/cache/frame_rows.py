"""The rows of a `frames` shard and of its checkpoints: which can be reused, and how they are written and merged."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.cache.format import FORMAT, MEDIA_SETTING
from pipeline.cache.migrations import get_decoding_version
from pipeline.cache.shards import ShardWriter, open_shard
from pipeline.media.timeline import Span, list_samples, to_sample_index

DISCARDED = -1
MERGE_CHUNK_ROWS = 512


@dataclass
class StoredRows:
    """The feature rows in one file."""

    path: Path
    samples: np.ndarray  # for each row, or DISCARDED
    spans: dict[str, Span]  # of the clips that have not been replaced, by clip ID
    attributes: dict[str, Any]

    @property
    def decoding_version(self) -> int:
        """The cache format of the release that decoded the frames."""
        return get_decoding_version(self.attributes)

    def discard_span(self, span: Span, fps: float) -> np.ndarray:
        """Discard the rows inside `span`, and return their samples."""
        is_inside = np.isin(self.samples, list_samples([span], fps))
        discarded_samples = self.samples[is_inside]
        self.samples[is_inside] = DISCARDED
        return discarded_samples


def load_stored_rows(target: ShardWriter) -> Iterator[StoredRows]:
    """Yield the existing shard and each checkpoint, if it has the frame rate, the weights and a clip of `target`."""
    fps = target.settings["fps"]
    for path, settings, shard in target.iter_existing_shards():
        if settings["fps"] != fps or settings["weights"] != target.settings["weights"]:
            continue
        rows = StoredRows(path, to_sample_index(shard["time"][:], fps), {}, dict(shard.attrs))
        for (clip_id, digest), span in zip(settings[MEDIA_SETTING].items(), shard["coverage"][:].tolist(), strict=True):
            if digest == target.settings[MEDIA_SETTING].get(clip_id):
                rows.spans[clip_id] = span
            else:
                rows.discard_span(span, fps)
        if rows.spans:
            yield rows


def get_stored_samples(files: Iterable[StoredRows]) -> np.ndarray:
    """Return the ascending samples that have a row in any of `files`."""
    samples = np.concatenate([np.empty(0, np.int64), *(rows.samples for rows in files)])
    return np.unique(samples[samples != DISCARDED])


def write_checkpoint(
    target: ShardWriter, features: dict[int, np.ndarray], spans: dict[str, Span], attributes: dict[str, Any]
) -> StoredRows:
    """Write the newly computed `features`, keyed by sample, to a new checkpoint of `target`."""
    samples = np.array(sorted(features))
    checkpoint = target.create_checkpoint()
    with checkpoint.open_shard() as shard:
        shard["features"] = np.stack([features[sample] for sample in samples.tolist()])
        shard["time"] = samples / target.settings["fps"]
        shard["coverage"] = list(spans.values())
        shard.attrs.update(attributes, decoding=FORMAT)
        return StoredRows(checkpoint.path, samples, spans, dict(shard.attrs))


def merge_rows(
    target: ShardWriter, files: Sequence[StoredRows], spans: list[Span], width: int, attributes: dict[str, Any]
) -> None:
    """Write the rows of `files` that lie in `spans` to `target` in order of time, with bounded memory."""
    fps = target.settings["fps"]
    samples = np.intersect1d(get_stored_samples(files), list_samples(spans, fps))
    with target.open_shard() as shard:
        shard["time"] = samples / fps
        shard["coverage"] = spans
        shard.attrs.update(attributes)
        features = shard.create_dataset("features", (len(samples), width), np.float32)
        for rows in files:
            with open_shard(rows.path, verify=False) as source:
                for start_index in range(0, len(rows.samples), MERGE_CHUNK_ROWS):
                    chunk = slice(start_index, start_index + MERGE_CHUNK_ROWS)
                    is_included = np.isin(rows.samples[chunk], samples)
                    if is_included.any():
                        row_indices = np.searchsorted(samples, rows.samples[chunk][is_included])
                        features[row_indices] = source["features"][chunk][is_included]
