"""The summary of a run. Its field names are the keys of `--json`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pipeline.execution.messages import (
    format_groups,
    format_note,
    format_size,
    format_subtitle_origins,
    get_stage_sizes,
    get_subtitle_origins,
    list_plan_notes,
)
from pipeline.planning.actions import Action
from pipeline.planning.inputs import Inputs
from pipeline.planning.options import Options
from pipeline.planning.plan import Plan, StagePlan


@dataclass
class StageSummary:
    computed: list[str] = field(default_factory=list)
    reused: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)  # the error message, by key
    why: dict[str, str] = field(default_factory=dict)  # the reason for each key in `computed`
    notes: list[str] = field(default_factory=list)

    @classmethod
    def from_plan(cls, plan: StagePlan, failures: Mapping[str, str]) -> StageSummary:
        """Summarize by key, given the error messages by shard. A movie with several shards counts as its worst."""
        jobs = plan.jobs_by_action
        failed = {job.key: failures.get(job.shard, job.reason) for job in jobs[Action.FAIL] + jobs[Action.BLOCK]}
        failed |= {job.key: failures[job.shard] for job in plan.pending_jobs if job.shard in failures}
        computed_jobs = [job for job in plan.pending_jobs if job.key not in failed]
        reasons = {job.key: job.reason or "--force" for job in computed_jobs}
        reused_keys = (job.key for job in jobs[Action.REUSE] if job.key not in reasons and job.key not in failed)
        return cls(
            computed=list(reasons),
            reused=list(dict.fromkeys(reused_keys)),
            failed=failed,
            why=reasons,
            notes=[job.note for job in computed_jobs if job.note],
        )


@dataclass
class Summary:
    """In a dry run, `computed` lists what would be computed."""

    stages: dict[str, StageSummary]
    dry_run: bool
    notes: list[str]
    bytes: dict[str, int]  # on disk, by stage
    words: dict[str, str]  # the origin of each movie's subtitles; "" if they have no words
    errors: list[str]  # on the questions that could not be read
    seconds: float = 0.0

    @property
    def ok(self) -> bool:
        return not self.failures

    @property
    def failures(self) -> list[str]:
        messages = [item for stage in self.stages.values() for item in stage.failed.items()]
        return self.errors + format_groups("failed", messages)

    def __str__(self) -> str:
        verb = "to compute" if self.dry_run else "computed"
        lines = []
        for name, stage in self.stages.items():
            if stage == StageSummary():
                continue
            counts = f"{len(stage.computed)} {verb}, {len(stage.reused)} reused, {len(stage.failed)} failed"
            lines.append(f"{name:7} {counts}; {format_size(self.bytes[name])}")
            if self.dry_run:
                lines += format_groups("    ", stage.why.items())
        lines += format_subtitle_origins(self.words)
        lines += map(format_note, self.notes)
        lines.append(f"{'Planned' if self.dry_run else 'Finished'} in {self.seconds:.1f} s.")
        return "\n".join(lines)


def build_summary(
    plan: Plan, stages: dict[str, StageSummary], notes: list[str], errors: list[str], dry_run: bool = False
) -> Summary:
    stage_notes = [note for stage in stages.values() for note in stage.notes]
    all_notes = notes + list_plan_notes(plan) + stage_notes
    return Summary(stages, dry_run, all_notes, get_stage_sizes(plan), get_subtitle_origins(plan.state), errors)


def summarize_dry_run(plan: Plan, inputs: Inputs, options: Options) -> Summary:
    stages = {name: StageSummary.from_plan(stage_plan, {}) for name, stage_plan in plan.stages.items()}
    notes = list(inputs.notes)
    if options.prune:
        notes.append(f"--prune would delete {len(plan.cleanup.pruned_shards)} shards.")
    return build_summary(plan, stages, notes, inputs.errors, dry_run=True)
