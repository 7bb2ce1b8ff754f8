"""Which shards a run renames or deletes, and the refusal of runs that would discard expensive ones."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from pipeline.cache.format import MEDIA_SETTING
from pipeline.cache.manifest import MovieEntry, get_media_digests
from pipeline.planning.inputs import Inputs
from pipeline.planning.options import Options
from pipeline.stages import load_stages
from pipeline.stages.base import JobsByShard, Stage
from pipeline.stages.state import CacheState


@dataclass(frozen=True)
class Orphan:
    """An expensive shard that belongs to no job and no current movie."""

    shard: str
    stage: Stage
    key: str


@dataclass(frozen=True)
class Cleanup:
    """The changes that a run makes to existing files before it computes anything."""

    copies: dict[str, str]  # destination: the existing shard with the same fingerprint
    renamed_shards: set[str]  # sources of copies that are orphans, and so are deleted
    obsolete_shards: list[str]  # inexpensive shards whose movie or story source was removed
    pruned_shards: list[str] = field(default_factory=list)
    # Removed movies that --prune spares, as their drive may only be unmounted.
    unreachable_keys: set[str] = field(default_factory=set)
    # If set, the checkpoints of all other movies are deleted.
    checkpoint_keys: set[str] | None = None


def plan_cleanup(state: CacheState, jobs: JobsByShard, inputs: Inputs, options: Options) -> Cleanup:
    orphans = list(find_orphans(state, jobs))
    copies = {job.shard: job.duplicate for job in jobs.values() if job.duplicate}
    renamed_shards = {orphan.shard for orphan in orphans}.intersection(copies.values())
    obsolete_shards = [
        shard
        for stage in load_stages()
        if not stage.is_expensive
        for shard in state.list_shards(stage.directory)
        if shard in inputs.previous.shards and shard not in jobs
    ]
    cleanup = Cleanup(copies, renamed_shards, obsolete_shards)
    if not options.prune:
        return cleanup

    unreachable_keys = _find_unreachable_keys(state, orphans, inputs)

    def is_prunable(orphan: Orphan) -> bool:
        # Any unreachable movie may need a shared shard again.
        may_be_needed = bool(unreachable_keys) if orphan.stage.is_shared else orphan.key in unreachable_keys
        is_selected = options.is_selected(orphan.stage.name, orphan.key)
        return is_selected and not may_be_needed and orphan.shard not in renamed_shards

    return replace(
        cleanup,
        pruned_shards=[orphan.shard for orphan in orphans if is_prunable(orphan)],
        unreachable_keys=unreachable_keys,
        checkpoint_keys=None if options.is_partial else unreachable_keys | {job.key for job in jobs.values()},
    )


def find_orphans(state: CacheState, jobs: JobsByShard) -> Iterator[Orphan]:
    for stage in load_stages():
        if stage.is_expensive:
            for shard, key in state.list_shards(stage.directory).items():
                if shard not in jobs and (stage.is_shared or key not in state.entries):
                    yield Orphan(shard, stage, key)


def _find_unreachable_keys(state: CacheState, orphans: list[Orphan], inputs: Inputs) -> set[str]:
    previous_entries = inputs.previous.all_movies
    removed_keys = previous_entries.keys() - state.entries.keys()
    removed_keys |= {orphan.key for orphan in orphans if not orphan.stage.is_shared}
    return {key for key in removed_keys if not _is_mounted(key, previous_entries.get(key), inputs)}


def _is_mounted(key: str, entry: MovieEntry | None, inputs: Inputs) -> bool:
    """Return True if the nearest existing directory on the movie's path has files, unlike an unmounted mount point."""
    origin_indices = [entry["origin"]] if entry else range(len(inputs.origins))
    relative_path = entry.get("media_path", key) if entry else key
    for index in origin_indices:
        root = Path(inputs.origins[index]["path"])
        directory = next(filter(os.path.lexists, (root / relative_path).parents))
        if index not in inputs.datasets or not any(directory.glob("[!.]*")):
            return False
        if entry and entry.get("is_on_other_disk") and directory.stat().st_dev == root.stat().st_dev:
            return False
    return True


def describe_unforced_deletion(state: CacheState, inputs: Inputs, options: Options) -> str | None:
    """Return an error message if the run would overwrite an expensive shard that --force does not select."""
    for stage in load_stages():
        protected = stage.get_protected_settings(state.settings)
        has_changed = protected != stage.get_protected_settings(inputs.previous.settings)
        for shard, key in state.list_shards(stage.directory).items():
            if options.is_forced(stage.name, key):
                continue
            stored = state.shards[shard]["settings"]
            if has_changed and any(stored.get(name, value) != value for name, value in protected.items()):
                return (
                    f"A change of network, weights or fps would discard {state.cache / shard}, and every shard like "
                    "it. Add --force, with no --movie or --stage that leaves one out, or use another --cache."
                )
            entry = state.entries.get(key)
            if entry and _is_other_movie(key, entry, stored.get(MEDIA_SETTING, {}), inputs):
                return (
                    f"{inputs.origins[entry['origin']]['path']} has another video called {key} than the one that "
                    f"{state.cache} holds. Use another --cache, or replace it with: --force --movie {key}"
                )
    return None


def _is_other_movie(key: str, entry: MovieEntry, stored_digests: dict[str, str], inputs: Inputs) -> bool:
    """Return True if `key` now names another video in another directory, such as an episode of a second season."""
    previous = inputs.previous.movies.get(key) or inputs.previous.orphaned_movies.get(key) or entry
    if entry["origin"] == previous["origin"] and entry["origin"] != inputs.moved_origin:
        return False
    digests = get_media_digests(entry)
    return any(digests.get(clip_id, digest) != digest for clip_id, digest in stored_digests.items())
