"""The status of a cache. Its field names are the keys of `--json`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pipeline.execution.messages import (
    format_groups,
    format_note,
    format_size,
    format_subtitle_origins,
    get_stage_sizes,
    get_subtitle_origins,
    list_outdated_shards,
    list_plan_notes,
)
from pipeline.planning.deletion import find_orphans
from pipeline.planning.inputs import Inputs
from pipeline.planning.plan import Plan, StagePlan


@dataclass
class StageStatus:
    done: list[str] = field(default_factory=list)
    stale: dict[str, str] = field(default_factory=dict)  # the reason, by key
    missing: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)  # the error message, by key
    bytes: int = 0

    @classmethod
    def from_plan(cls, plan: StagePlan, stored_failures: Mapping[str, str], byte_count: int) -> StageStatus:
        """Summarize by key. A movie with several shards has the state of its worst."""
        states: dict[str, tuple[str, str]] = {}  # (state, reason)
        for job in plan.jobs.values():
            error = job.error or (stored_failures.get(job.shard) if job.state != "done" else None)
            if error:
                states[job.key] = ("failed", error)
            elif job.key not in states or states[job.key][0] == "done":
                states[job.key] = (job.state, job.reason)

        def get_reasons(expected_state: str) -> dict[str, str]:
            return {key: reason for key, (state, reason) in states.items() if state == expected_state}

        return cls(
            done=list(get_reasons("done")),
            stale=get_reasons("stale"),
            missing=list(get_reasons("missing")),
            failed=get_reasons("failed"),
            bytes=byte_count,
        )

    def format_lines(self, name: str) -> list[str]:
        counts = f"{len(self.done)} done, {len(self.stale)} stale, {len(self.missing)} missing"
        return [
            f"{name:7} {counts}, {len(self.failed)} failed; {format_size(self.bytes)}",
            *format_groups("    stale", self.stale.items()),
            *format_groups("    failed", self.failed.items()),
            *format_groups("    missing", [(key, "not computed yet") for key in self.missing]),
        ]


@dataclass
class Status:
    datasets: list[str]
    settings: dict[str, Any]
    splits: dict[str, str]
    questions: int
    stages: dict[str, StageStatus]
    notes: list[str]
    words: dict[str, str]  # as in `Summary`

    def __str__(self) -> str:
        settings = (f"{name} {value}" for name, value in self.settings.items() if value and "_digest" not in name)
        lines = [
            f"{len(self.splits)} movies and {self.questions} questions from {', '.join(self.datasets)}",
            ", ".join(settings),
        ]
        for name, stage in self.stages.items():
            if stage != StageStatus():
                lines += stage.format_lines(name)
        lines += format_subtitle_origins(self.words)
        lines += map(format_note, self.notes)
        return "\n".join(lines)


def build_status(plan: Plan, inputs: Inputs) -> Status:
    sizes = get_stage_sizes(plan)
    stages = {
        name: StageStatus.from_plan(stage_plan, inputs.previous.failures, sizes[name])
        for name, stage_plan in plan.stages.items()
    }
    notes = inputs.errors + inputs.notes + list_plan_notes(plan) + list_outdated_shards(plan)
    orphaned_keys = {
        orphan.key
        for orphan in find_orphans(plan.state, plan.jobs)
        if not orphan.stage.is_shared and orphan.shard not in plan.cleanup.renamed_shards
    }
    if orphaned_keys:
        notes.append(f"{len(orphaned_keys)} removed movies still have shards. --prune deletes them.")
    return Status(
        datasets=[origin["path"] for origin in inputs.origins],
        settings=vars(plan.state.settings),
        splits=inputs.splits,
        questions=len(inputs.questions),
        stages=stages,
        notes=notes,
        words=get_subtitle_origins(plan.state),
    )
