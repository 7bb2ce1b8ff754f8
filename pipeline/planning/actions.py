"""The decision of what a run does with one job."""

from dataclasses import dataclass
from enum import Enum, auto


class Action(Enum):
    SKIP = auto()  # the job is not part of this run
    REUSE = auto()
    COMPUTE = auto()
    FAIL = auto()
    BLOCK = auto()  # the job needs shards of a stage that --stage excludes


@dataclass(frozen=True, kw_only=True)
class JobStatus:
    """Everything that `decide_action` needs to know about a job."""

    is_selected: bool  # by --stage and --movie
    is_done: bool  # the stored shard has the job's fingerprint
    is_forced: bool  # by --force, directly or through an input
    is_pinned: bool  # stored runs depend on the shard, and the command is `index`
    is_deferred: bool  # it needs a data set that is unavailable, or a stage that `index` does not run
    has_error: bool  # the job or one of its inputs cannot be computed
    has_missing_inputs: bool


def decide_action(job: JobStatus) -> Action:
    if not job.is_selected:
        return Action.SKIP
    if job.is_pinned or (job.is_done and not job.is_forced):
        return Action.REUSE
    if job.is_deferred:
        return Action.SKIP
    if job.has_error:
        return Action.FAIL
    if job.has_missing_inputs:
        return Action.BLOCK
    return Action.COMPUTE
