"""The resources and pretrained models of one run, and the cache that enforces its memory budget."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from pipeline.runtime.devices import CPU

DEFAULT_MEMORY_GB = 2.0
HOST_CACHE_FRACTION = 0.25  # the additional budget for stories and their indexes, relative to the device's
BYTES_PER_GB = 2**30


class TensorCache:
    """Caches values until its memory budget is exhausted. It never evicts, because each epoch reads every value."""

    def __init__(self, gigabytes: float = DEFAULT_MEMORY_GB, device: torch.device = CPU) -> None:
        self.free_bytes = gigabytes * BYTES_PER_GB
        self.device = device
        self._values: dict[Hashable, Any] = {}

    def get[T](self, key: Hashable, compute: Callable[[], T], count_bytes: Callable[[T], float]) -> T:
        """Return the value cached under `key`, or else the result of `compute`, which is cached if it fits."""
        if key in self._values:
            return self._values[key]
        value = compute()
        byte_count = count_bytes(value)
        if byte_count <= self.free_bytes:
            self._values[key] = value
            self.free_bytes -= byte_count
        return value

    def get_on_device(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """Like `get`, with tensors moved to the device. Only arrays and tensors, also in tuples, use the budget."""
        return self.get(key, lambda: self._move_to_device(compute()), _count_bytes)

    def _move_to_device(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._move_to_device, value))
        return value.to(self.device) if isinstance(value, Tensor) else value


def _count_bytes(value: Any) -> int:
    if isinstance(value, tuple):
        return sum(map(_count_bytes, value))
    return getattr(value, "nbytes", 0)


class ReaderLoader(Protocol):
    """Loads the language model that a run was trained with."""

    def __hash__(self) -> int: ...

    def load(self, device: str, runs_directory: Path | None) -> Any: ...

    def get_notes(self) -> list[str]: ...


@dataclass(frozen=True)
class RunContext:
    """The inputs of a model that depend on the run and not on the feature cache."""

    device: torch.device = CPU
    memory_gb: float = DEFAULT_MEMORY_GB
    runs_directory: Path | None = None  # the run directory's parent, where the reader caches its scores
    reader: ReaderLoader | None = None
    encoder_digest: str | None = None  # of the run's sentence encoder; None means the cache's encoder

    def create_device_cache(self) -> TensorCache:
        return TensorCache(self.memory_gb, self.device)

    def create_host_cache(self) -> TensorCache:
        return TensorCache(HOST_CACHE_FRACTION * self.memory_gb)
