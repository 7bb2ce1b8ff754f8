"""Step 4, run: executes a plan stage by stage, and records the outcome in the manifest."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

from pipeline.cache.format import MANIFEST_FILE, QUESTIONS_FILE, SCRATCH_DIRECTORY
from pipeline.cache.manifest import Manifest
from pipeline.cache.questions import serialize_questions
from pipeline.cache.shards import ShardWriter
from pipeline.cache.writer import CacheWriter
from pipeline.errors import RwmnError, describe_error
from pipeline.execution.summary import StageSummary, Summary, build_summary
from pipeline.execution.tasks import NetworkPreparer, Task
from pipeline.planning.actions import Action
from pipeline.planning.deletion import Cleanup, find_orphans
from pipeline.planning.inputs import Inputs
from pipeline.planning.options import Options
from pipeline.planning.plan import Plan, StagePlan, build_plan
from pipeline.planning.scan import scan_shards
from pipeline.runtime.digests import compute_digest
from pipeline.stages.base import Job, NetworkGetter, Stage
from pipeline.stages.state import CacheState


class TaskRunner(Protocol):
    def start_network(self, prepare: NetworkPreparer, device: str) -> NetworkGetter | None:
        """Return the call by which tasks get the network that `prepare` describes, if it describes one."""

    def run_tasks(self, title: str, tasks: Sequence[Task]) -> list[str | None]:
        """Return each task's error message, or None for a task that succeeded."""


class PlanExecutor:
    def __init__(
        self, state: CacheState, inputs: Inputs, options: Options, writer: CacheWriter, runner: TaskRunner
    ) -> None:
        self._scanned_state = state
        self._inputs = inputs
        self._options = options
        self._writer = writer
        self._runner = runner
        self._questions = serialize_questions(inputs.questions)
        self._failures: dict[str, str] = {}  # error messages of this run, by shard
        self._networks: dict[str, NetworkGetter] = {}

    def execute_plan(self, plan: Plan) -> Summary:
        # An error that would fail every movie is raised before anything is written.
        for stage_plan in plan.stages.values():
            if stage_plan.pending_jobs:
                self._start_network(stage_plan.stage)
        self._writer.acquire_lock()
        cleanup = plan.cleanup
        self._apply_cleanup(cleanup)
        plan = replace(plan, state=_rescan_shards(plan.state))

        stage_summaries: dict[str, StageSummary] = {}
        for name in list(plan.stages):
            stage_plan = plan.stages[name]
            if stage_plan.pending_jobs:
                self._save_manifest(plan)
            self._run_stage(stage_plan, plan.state)
            stage_summaries[name] = StageSummary.from_plan(stage_plan, self._failures)
            if stage_plan.pending_jobs and (stage_plan.stage.triggers_replan or stage_plan.stage.story_source):
                state = _rescan_shards(self._scanned_state)
                plan = build_plan(state, self._inputs, self._options, finished_stages=stage_summaries)

        plan = replace(plan, state=_rescan_shards(plan.state))
        self._save_manifest(plan, is_final=True)
        notes = self._inputs.notes + (_describe_pruning(cleanup) if self._options.prune else [])
        return build_summary(plan, stage_summaries, notes, self._inputs.errors)

    def _start_network(self, stage: Stage) -> NetworkGetter:
        name = stage.model_option or stage.name
        if name not in self._networks:
            prepare = partial(stage.prepare_network, self._scanned_state.settings, self._scanned_state.hardware)
            self._networks[name] = self._runner.start_network(prepare, self._options.device) or _get_no_network
        return self._networks[name]

    def _apply_cleanup(self, cleanup: Cleanup) -> None:
        self._writer.copy_shards(cleanup.copies, delete_sources=cleanup.renamed_shards)
        self._writer.delete_shards(cleanup.obsolete_shards + cleanup.pruned_shards)
        if cleanup.checkpoint_keys is not None:
            self._writer.delete_checkpoints(except_keys=cleanup.checkpoint_keys)

    def _run_stage(self, stage_plan: StagePlan, state: CacheState) -> None:
        for job in stage_plan.jobs_by_action[Action.FAIL]:
            self._failures[job.shard] = job.reason
        for job in stage_plan.jobs_by_action[Action.BLOCK] + stage_plan.pending_jobs:
            if input_error := next(filter(None, map(self._failures.get, job.input_shards)), None):
                self._failures[job.shard] = input_error
        if not stage_plan.pending_jobs:
            return

        get_network = self._start_network(stage_plan.stage)
        tasks = {}
        for job in stage_plan.pending_jobs:
            if job.shard not in self._failures:
                try:
                    tasks[job.shard] = self._create_task(stage_plan.stage, job, state, get_network)
                except (RwmnError, OSError) as error:
                    self._failures[job.shard] = describe_error(error)
        errors = self._runner.run_tasks(stage_plan.stage.name, list(tasks.values()))
        self._failures |= {shard: message for shard, message in zip(tasks, errors, strict=True) if message}

    def _create_task(self, stage: Stage, job: Job, state: CacheState, get_network: NetworkGetter) -> Task:
        is_forced = self._options.is_job_forced(stage, job)
        shard_writer = ShardWriter(
            path=state.cache / job.shard,
            scratch_directory=state.cache / SCRATCH_DIRECTORY,
            fingerprint=job.fingerprint,
            settings=job.settings,
            checkpoint_directory=self._writer.get_checkpoint_directory(job.key, stage.name),
            reuse=not is_forced,
        )
        if is_forced:
            shard_writer.delete_checkpoints()
        return Task(stage.create_task(state, job, shard_writer, get_network), job.size)

    def _save_manifest(self, plan: Plan, is_final: bool = False) -> None:
        inputs = self._inputs
        previous_entries = inputs.previous.all_movies
        orphaned_keys = [orphan.key for orphan in find_orphans(plan.state, plan.jobs)]
        manifest = Manifest(
            settings=plan.state.settings,
            origins=inputs.origins,
            is_sample=inputs.previous.is_sample,
            movies=plan.state.entries,
            removed=inputs.removed_keys,
            questions=compute_digest(self._questions),
            shards={shard: job.fingerprint for shard, job in plan.jobs.items()},
            failures=self._collect_failures(plan),
            orphaned_movies={
                key: previous_entries[key]
                for key in orphaned_keys
                if key in previous_entries and key not in plan.state.entries
            },
        )
        self._writer.write_file(MANIFEST_FILE, manifest.to_json())
        self._writer.write_file(QUESTIONS_FILE, self._questions.encode())
        has_scanned_everything = is_final and not self._options.is_partial and not inputs.unavailable_keys
        self._writer.save_scan_cache(plan.state.scan_cache, drop_unused=has_scanned_everything)

    def _collect_failures(self, plan: Plan) -> dict[str, str]:
        """Return the failures to store. One of an earlier run remains until its job runs again."""
        attempted_shards = {job.shard for stage_plan in plan.stages.values() for job in stage_plan.pending_jobs}
        previous_failures = self._inputs.previous.failures.items()
        failures = {shard: message for shard, message in previous_failures if shard not in attempted_shards}
        failures |= self._failures
        failures |= {shard: job.error for shard, job in plan.jobs.items() if job.error}
        # A shard that --force failed to recompute is still valid.
        unfinished_shards = {shard for shard, job in plan.jobs.items() if job.state != "done"}
        return {shard: message for shard, message in failures.items() if shard in unfinished_shards}


def _get_no_network() -> None:
    """The `get_network` of a stage that prepares none."""


def _rescan_shards(state: CacheState) -> CacheState:
    return replace(state, shards=scan_shards(state.cache, state.scan_cache))


def _describe_pruning(cleanup: Cleanup) -> list[str]:
    notes = [f"--prune deleted {len(cleanup.pruned_shards)} shards."]
    if keys := cleanup.unreachable_keys:
        notes.append(
            f"It spared {len(keys)} movies, such as {min(keys)}, whose directory is empty or unreachable. "
            "If that directory is not a mount point, remove it."
        )
    return notes
