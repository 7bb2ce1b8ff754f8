"""The base class of the pipeline's stages, and the jobs that they declare. docs/architecture.md has an example."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

from pipeline.cache.format import PENDING
from pipeline.cache.manifest import Settings
from pipeline.cache.shards import ShardWriter
from pipeline.stages.state import CacheState, Hardware

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Job:
    """One shard that the cache should contain."""

    key: str  # of the movie; in a shared stage, the shard's name
    shard: str  # path relative to the cache
    settings: dict[str, Any] = field(default_factory=dict)  # everything that the shard's content depends on
    input_shards: tuple[str, ...] = ()
    size: float = 1.0  # estimated cost, relative to the stage's other jobs
    source: str = ""  # the story source, in stages that have one job for each
    movies: tuple[str, ...] = ()  # in a shared stage, the keys by which --movie selects the job
    error: str | None = None  # why the shard cannot be computed

    # The planner sets the remaining fields, and `Stage.check_job` may override them.
    fingerprint: str = PENDING
    state: Literal["done", "stale", "missing", "failed"] = "missing"
    reason: str = "not computed yet"
    duplicate: str | None = None  # an existing shard with another path and the same fingerprint
    is_usable_when_stale: bool = False
    note: str = ""  # for the summary, if the job runs

    @property
    def stored_shard(self) -> str:
        """The path of the shard's content before the plan's renames are applied."""
        return self.duplicate or self.shard


class Closable(Protocol):
    def close(self) -> None: ...


type JobsByShard = Mapping[str, Job]
type NetworkFactory = Callable[[list[torch.device], int], Closable]  # takes the devices and the core count
type NetworkGetter = Callable[[], Any]  # returns the calling process's instance of the network
type TaskCall = Callable[[], None]


class Stage(ABC):
    """A step of the pipeline. It declares the shards that the cache should contain, and computes each in a task."""

    name: str
    directory: str  # of its shards, relative to the cache
    version = 1  # incrementing it makes all of the stage's shards stale
    dependencies: tuple[str, ...] = ()  # the stages whose jobs `list_jobs` receives

    # The option that names its pretrained model. Stages with the same option share one network.
    model_option: Literal["backbone", "speech", "pictures", "encoder"] | None = None
    # The story source that the `lines`, `start` and `end` of its shards provide.
    story_source: str | None = None
    runs_in_index = True
    # Whether its shards belong to no single movie.
    is_shared = False
    # An expensive shard is DIRECTORY/KEY.h5. It follows a renamed movie, and outlasts a removed one until --prune.
    is_expensive = False
    # Whether later jobs depend on the content of its shards, and not only on their settings.
    triggers_replan = False

    @abstractmethod
    def list_jobs(self, state: CacheState, upstream: JobsByShard) -> Iterable[Job]:
        """Return one job for each shard that the cache should contain."""

    @abstractmethod
    def create_task(self, state: CacheState, job: Job, writer: ShardWriter, get_network: NetworkGetter) -> TaskCall:
        """Return a call that writes the shard of `job`. It must be picklable, as it may run on another machine."""

    def check_job(self, state: CacheState, job: Job) -> Job:
        """Return `job` with its state corrected, in stages where the fingerprint alone does not determine it."""
        return job

    def prepare_network(self, settings: Settings, hardware: Hardware) -> NetworkFactory | None:
        """Return the factory of the network that the tasks share, if any. Raise on errors that would fail them all."""
        return None

    def get_protected_settings(self, settings: Settings) -> dict[str, Any]:
        """Return the job settings that only --force may change once the stage has shards."""
        return {}
