"""Step 3, plan: lists every shard that the cache should contain, its state, and what the run does with it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from pipeline.cache.format import MEDIA_SETTING, PENDING
from pipeline.cache.manifest import StoryMetadata
from pipeline.cache.reader import read_shard_story
from pipeline.cache.shards import open_shard
from pipeline.planning.actions import Action, JobStatus, decide_action
from pipeline.planning.deletion import Cleanup, plan_cleanup
from pipeline.planning.inputs import Inputs
from pipeline.planning.options import Options
from pipeline.runtime.digests import compute_digest
from pipeline.stages import load_stages
from pipeline.stages.base import Job, Stage
from pipeline.stages.state import CacheState, describe_story

# How the reason for a stale shard refers to the first setting that differs. Other settings keep their names.
SETTING_DESCRIPTIONS = {
    "story": "its lines",
    MEDIA_SETTING: "its video",
    "fps": "--fps",
    "weights": "the network",
    "pictures": "its images",
    "encoder": "--encoder",
    "version": "the stage",
}


@dataclass(frozen=True)
class StagePlan:
    stage: Stage
    jobs: dict[str, Job] = field(default_factory=dict)  # all of the stage's jobs, by shard
    jobs_by_action: dict[Action, list[Job]] = field(default_factory=lambda: {action: [] for action in Action})

    @property
    def pending_jobs(self) -> list[Job]:
        return self.jobs_by_action[Action.COMPUTE]


@dataclass(frozen=True)
class Plan:
    state: CacheState  # including the stories that stages have generated
    stages: dict[str, StagePlan]  # in execution order
    jobs: dict[str, Job]  # of all stages by shard, as later jobs and the manifest see them
    cleanup: Cleanup


def build_plan(state: CacheState, inputs: Inputs, options: Options, finished_stages: Collection[str] = ()) -> Plan:
    """Return the plan for `state`. The stages in `finished_stages` have already run, so their jobs are skipped."""
    planner = _Planner(options, finished_stages)
    for stage in load_stages():
        stage_plan = planner.plan_stage(stage, state)
        if stage.story_source:
            state = _add_generated_stories(state, stage_plan, stage.story_source)
    return Plan(state, planner.stages, planner.jobs, plan_cleanup(state, planner.jobs, inputs, options))


class _Planner:
    """Plans the stages in order, and tracks which shards later stages will be able to read."""

    def __init__(self, options: Options, finished_stages: Collection[str]) -> None:
        self._options = options
        self._finished_stages = finished_stages
        self.stages: dict[str, StagePlan] = {}
        self.jobs: dict[str, Job] = {}
        self._missing_shards: dict[str, Stage] = {}  # neither usable nor computed by this run
        # Expensive shards that --force recomputes. Their content may change although their fingerprint does not.
        self._forced_shards: set[str] = set()

    def plan_stage(self, stage: Stage, state: CacheState) -> StagePlan:
        stage_plan = StagePlan(stage)
        upstream = {shard: self.jobs[shard] for name in stage.dependencies for shard in self.stages[name].jobs}
        for declared_job in stage.list_jobs(state, upstream):
            job = _compare_with_cache(declared_job, stage, state)
            action = decide_action(self._get_status(job, stage, state))
            stage_plan.jobs[job.shard] = job
            stage_plan.jobs_by_action[action].append(self._explain_action(job, action))
            self._record_action(job, stage, action)
        self.stages[stage.name] = stage_plan
        return stage_plan

    def _get_status(self, job: Job, stage: Stage, state: CacheState) -> JobStatus:
        options = self._options
        missing_inputs = self._list_missing_inputs(job)
        is_done = job.state == "done"
        has_forced_input = is_done and not self._forced_shards.isdisjoint(job.input_shards)
        is_selected = has_forced_input or options.is_job_selected(stage, job)
        # For a movie whose data set was not read, a run repairs only the shards that need no media file.
        is_unavailable = not stage.is_shared and job.key not in state.movies
        needs_dataset = stage.is_expensive or job.state == "failed"
        needs_features = any(not self._missing_shards[other.shard].runs_in_index for other in missing_inputs)
        return JobStatus(
            is_selected=is_selected and stage.name not in self._finished_stages,
            is_done=is_done,
            is_forced=has_forced_input or (options.is_job_forced(stage, job) and not is_unavailable),
            is_pinned=options.indexing and job.is_usable_when_stale,
            is_deferred=(is_unavailable and needs_dataset) or (options.indexing and needs_features),
            has_error=any(other.error for other in (job, *missing_inputs)),
            has_missing_inputs=bool(missing_inputs),
        )

    def _explain_action(self, job: Job, action: Action) -> Job:
        """Return `job` with the reason why it fails or is blocked, if it does."""
        if action is Action.FAIL:
            failed_job = next(other for other in (job, *self._list_missing_inputs(job)) if other.error)
            return replace(job, reason=failed_job.reason)
        if action is Action.BLOCK:
            missing_inputs = self._list_missing_inputs(job)
            flags = dict.fromkeys(f"--stage {self._missing_shards[other.shard].name}" for other in missing_inputs)
            return replace(job, reason=f"its inputs are {missing_inputs[0].state}. First run with {' '.join(flags)}.")
        return job

    def _record_action(self, job: Job, stage: Stage, action: Action) -> None:
        self.jobs[job.shard] = job
        if action is Action.COMPUTE:
            if stage.is_expensive and self._options.is_job_forced(stage, job):
                self._forced_shards.add(job.shard)
            if stage.triggers_replan and job.state != "done":
                self.jobs[job.shard] = replace(job, fingerprint=PENDING)
        elif job.state != "done" and not job.is_usable_when_stale:
            self._missing_shards[job.shard] = stage

    def _list_missing_inputs(self, job: Job) -> list[Job]:
        return [self.jobs[shard] for shard in job.input_shards if shard in self._missing_shards]


def _compare_with_cache(job: Job, stage: Stage, state: CacheState) -> Job:
    """Return `job` with its fingerprint, and the state of its shard on disk."""
    stored = state.shards.get(job.shard)
    if stored and stored.get("is_foreign"):
        job = replace(job, error=f"{state.cache / job.shard} is in the way, and was not written by rwmn. Move it.")
    if job.error:
        return replace(job, state="failed", reason=job.error)

    settings = job.settings | {"version": stage.version} if stage.version > 1 else job.settings
    fingerprint = compute_digest(settings)
    update_job = partial(replace, job, settings=settings, fingerprint=fingerprint)
    duplicate = state.shards_by_fingerprint.get(fingerprint, "") if stage.is_expensive else ""
    if stored and stored["fingerprint"] == fingerprint:
        job = update_job(state="done", reason="")
    elif duplicate.startswith(f"{stage.directory}/"):
        job = update_job(state="done", reason="", duplicate=duplicate)
    elif stored and stored["fingerprint"]:
        name = next((name for name in settings if stored["settings"].get(name) != settings[name]), "settings")
        job = update_job(state="stale", reason=f"{SETTING_DESCRIPTIONS.get(name, f'its {name}')} changed")
    elif stored:
        job = update_job(state="stale", reason="it is damaged")
    else:
        job = update_job()
    return stage.check_job(state, job)


def _add_generated_stories(state: CacheState, stage_plan: StagePlan, source: str) -> CacheState:
    """Return `state` with the stage's shards, stored or pending, as the `source` stories of their movies."""

    def describe_shard(job: Job, forced_cues: Sequence[tuple[float, float, str]]) -> StoryMetadata:
        with open_shard(state.cache / job.stored_shard, verify=False) as shard:
            metadata = describe_story(read_shard_story(shard, forced_cues))
        return metadata | {"shard_fingerprint": job.fingerprint, "origin": stage_plan.stage.name}

    generated = {job.key: StoryMetadata(digest=PENDING, lines=0, has_words=True) for job in stage_plan.pending_jobs}
    for job in stage_plan.jobs.values():
        if job.state == "done":
            forced_cues = state.entries[job.key]["stories"].get(source, {}).get("forced_cues", ())
            cache_key = [job.fingerprint, state.shards[job.stored_shard]["version"], forced_cues]
            generated[job.key] = state.scan_cache.get(cache_key, partial(describe_shard, job, forced_cues))

    entries = dict(state.entries)
    for key, metadata in generated.items():
        stories = dict(entries[key]["stories"])
        stories[source] = stories.get(source, {}) | metadata
        entries[key] = entries[key] | {"stories": stories}
    return replace(state, entries=entries)
