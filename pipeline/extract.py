"""`extract` and `index` bring a cache up to date with its data set. `status` reports what they would compute."""

import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.cache.format import MANIFEST_FILE
from pipeline.cache.inventory import check_is_cache
from pipeline.cache.manifest import Manifest
from pipeline.cache.writer import CacheWriter
from pipeline.errors import RwmnError, describe_error
from pipeline.execution.run import PlanExecutor, TaskRunner
from pipeline.execution.sample_cache import describe_sample, discard_sample_shards, is_sample_replaced, mark_sample
from pipeline.execution.status import Status, build_status
from pipeline.execution.summary import Summary, summarize_dry_run
from pipeline.execution.threads import LocalRunner
from pipeline.planning.deletion import describe_unforced_deletion
from pipeline.planning.inputs import resolve_inputs
from pipeline.planning.options import Options
from pipeline.planning.plan import build_plan
from pipeline.planning.scan import scan_cache_state


def extract(data: str | Path | None = None, cache: str | Path = "features", **flags: Any) -> Summary:
    """Run `rwmn-cli features`. `flags` are the fields of `pipeline.planning.options.Options`.

    A movie that fails is listed in the summary. An error that stops the whole run raises RwmnError.
    """
    start_time = time.monotonic()
    options = Options(**flags)
    data_directory = None if data is None else Path(data).resolve()
    try:
        with ExitStack() as resources:
            summary = _update_cache(data_directory, Path(cache).resolve(), options, resources)
    except OSError as error:
        raise RwmnError(f"{describe_error(error)}. The shards that were finished are kept.") from error
    return replace(summary, seconds=round(time.monotonic() - start_time, 2))


def index(data: str | Path | None = None, cache: str | Path = "features", **flags: Any) -> Summary:
    """Run `rwmn-cli index`: `extract` with transcripts, keyframes and sentence embeddings, and no backbone."""
    return extract(data, cache, indexing=True, **flags)


def status(cache: str | Path = "features") -> Status:
    """Return the state of every shard: against the data set if that is available, and else against the manifest."""
    cache = Path(cache).resolve()
    manifest = Manifest.load(cache)
    options = Options(dry_run=True, indexing=not manifest.settings.frames)
    inputs = resolve_inputs(None, cache, manifest, options, require_data=False)
    inputs = replace(inputs, notes=describe_sample(manifest, inputs.settings) + inputs.notes)
    state = scan_cache_state(inputs, options, LocalRunner().map_keys)
    return build_status(build_plan(state, inputs, options), inputs)


def _update_cache(data: Path | None, cache: Path, options: Options, resources: ExitStack) -> Summary:
    writer = resources.enter_context(CacheWriter(cache))
    local_runner = resources.enter_context(closing(LocalRunner(options.workers, options.progress)))
    if writer.has_manifest and not options.dry_run:
        writer.acquire_lock()

    # 1. Resolve
    manifest = _load_manifest(cache)
    replaces_sample = is_sample_replaced(data, manifest)
    manifest = Manifest() if replaces_sample else mark_sample(data, cache, manifest)
    inputs = resolve_inputs(data, cache, manifest, options)
    inputs = replace(inputs, notes=describe_sample(manifest, inputs.settings, replaces_sample) + inputs.notes)

    # 2. Scan
    state = scan_cache_state(inputs, options, local_runner.map_keys, ignore_shards=replaces_sample)
    if refusal := describe_unforced_deletion(state, inputs, options):
        if not options.dry_run:
            raise RwmnError(refusal)
        inputs = replace(inputs, notes=[*inputs.notes, refusal])

    # 3. Plan
    plan = build_plan(state, inputs, options)
    if replaces_sample:
        plan = discard_sample_shards(plan)
    if options.dry_run:
        return summarize_dry_run(plan, inputs, options)

    # 4. Run
    runner: TaskRunner = local_runner
    if options.scheduler:
        from pipeline.execution.cluster import ClusterRunner

        runner = resources.enter_context(closing(ClusterRunner(options.scheduler, options.progress)))
    return PlanExecutor(state, inputs, options, writer, runner).execute_plan(plan)


def _load_manifest(cache: Path) -> Manifest:
    """Return the cache's manifest, or an empty one if `cache` may become a cache."""
    if cache.exists() and not cache.is_dir():
        raise RwmnError(f"{cache}: not a directory")
    if (cache / MANIFEST_FILE).exists():
        return Manifest.load(cache)
    check_is_cache(cache)
    return Manifest()
