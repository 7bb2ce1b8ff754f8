"""The tasks, error handling and progress tracking that the local and cluster runners share."""

import errno
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Lock

from tqdm import tqdm

from pipeline.errors import describe_error
from pipeline.runtime.progress import ProgressCallback, create_progress_bar, progress_callback, report_progress
from pipeline.stages.base import NetworkFactory

type NetworkPreparer = Callable[[], NetworkFactory | None]  # `Stage.prepare_network`, with its arguments bound

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
BAR_FORMAT = "{desc:9}{percentage:3.0f}%|{bar:30}| {elapsed}<{remaining}{postfix}"


@dataclass(frozen=True)
class Task:
    call: Callable[[], object]
    size: float = 1.0  # estimated cost, relative to the other tasks; the largest start first


def run_task(call: Callable[[], object], on_progress: ProgressCallback) -> str | None:
    """Run `call`, and return its error message or None. A full disk raises, because it would fail every task."""
    with progress_callback.set(on_progress):
        try:
            report_progress()  # raises if the run has already ended
            call()
        except Exception as error:
            if isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS:
                raise
            return describe_error(error)
    return None


class ProgressTracker:
    """Updates one progress bar for all `tasks`, weighted by their sizes. It is thread-safe."""

    def __init__(self, bar: tqdm, tasks: Sequence[Task]) -> None:
        self._bar = bar
        self._tasks = tasks
        self._lock = Lock()
        self._remaining_fractions = [1.0] * len(tasks)
        self._finished_count = 0

    def advance_task(self, task_index: int, fraction: float) -> None:
        with self._lock:
            fraction = min(fraction, self._remaining_fractions[task_index])
            self._remaining_fractions[task_index] -= fraction
            increment = fraction * self._tasks[task_index].size
            self._bar.update(min(increment, self._bar.total - self._bar.n))  # rounding errors must not exceed the total

    def finish_task(self, task_index: int) -> None:
        with self._lock:
            self._finished_count += 1
            self._bar.set_postfix_str(f"{self._finished_count}/{len(self._tasks)}", refresh=False)
        self.advance_task(task_index, 1.0)


@contextmanager
def track_progress(title: str, tasks: Sequence[Task], visible: bool) -> Iterator[ProgressTracker]:
    total_size = sum(task.size for task in tasks)
    with create_progress_bar(title, total_size, visible, bar_format=BAR_FORMAT) as bar:
        yield ProgressTracker(bar, tasks)


def order_by_size(tasks: Sequence[Task]) -> list[int]:
    """Return the indices of `tasks`, largest task first."""
    return sorted(range(len(tasks)), key=lambda index: -tasks[index].size)
