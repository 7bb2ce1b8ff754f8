"""Runs tasks on this machine with dask's threaded scheduler, which opens no network port."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from threading import Event, Semaphore
from typing import Any

from pipeline.errors import RwmnError
from pipeline.execution.tasks import NetworkPreparer, Task, order_by_size, run_task, track_progress
from pipeline.runtime.progress import Cancelled, report_progress, slot_release_callback
from pipeline.stages.base import NetworkGetter

MAX_SCAN_TASKS = 64  # scheduling one task for each movie would cost more than scanning an unchanged movie
# Tasks that have released their worker slot. With fewer, short movies do not fill the batches that they share.
MAX_WAITING_TASKS = 14


class LocalRunner:
    """Runs at most `workers` tasks at once. By default it runs one for each core, plus MAX_WAITING_TASKS."""

    def __init__(self, workers: int | None = None, show_progress: bool = False) -> None:
        self._max_workers = workers
        self._show_progress = show_progress
        self._network_futures: list[Future[Any]] = []

    def start_network(self, prepare: NetworkPreparer, device: str) -> NetworkGetter | None:
        """Start to build a stage's network while earlier stages run. Return its getter, or None if it has none."""
        build_network = prepare()
        if build_network is None:
            return None
        from dask.system import CPU_COUNT

        from pipeline.runtime.devices import resolve_devices

        executor = ThreadPoolExecutor(1)
        future = executor.submit(build_network, resolve_devices(device), CPU_COUNT)
        executor.shutdown(wait=False)
        self._network_futures.append(future)
        return future.result

    def map_keys(self, function: Callable[[str], None], keys: Sequence[str]) -> None:
        """Call `function` on each of `keys` in parallel, and raise the first error."""

        def process_chunk(chunk: Sequence[str]) -> None:
            for key in chunk:
                function(key)
                report_progress(1 / len(chunk))

        chunk_count = min(len(keys), MAX_SCAN_TASKS)
        tasks = [Task(partial(process_chunk, keys[offset::chunk_count])) for offset in range(chunk_count)]
        for error in self.run_tasks("reading", tasks):
            if error:
                raise RwmnError(error)

    def run_tasks(self, title: str, tasks: Sequence[Task]) -> list[str | None]:
        """Run `tasks`, and return the error message of each, or None if it succeeded."""
        if not tasks:
            return []
        import dask.threaded
        from dask.system import CPU_COUNT

        worker_slots = Semaphore(self._max_workers or CPU_COUNT)
        thread_count = self._max_workers or CPU_COUNT + MAX_WAITING_TASKS
        stop_event = Event()
        pending_indices = iter(order_by_size(tasks))
        errors: list[str | None] = [None] * len(tasks)

        def on_progress(task_index: int, fraction: float) -> None:
            if stop_event.is_set():
                raise Cancelled
            if fraction:
                progress.advance_task(task_index, fraction)

        def run_next_task() -> None:
            # A thread selects its task only once it has a slot, so the tasks start in order of size.
            worker_slots.acquire()
            task_index = next(pending_indices)
            release_slot_once = cache(worker_slots.release)
            slot_release_callback.set(release_slot_once)
            try:
                errors[task_index] = run_task(tasks[task_index].call, partial(on_progress, task_index))
            finally:
                release_slot_once()
            progress.finish_task(task_index)

        graph = {(title, index): (run_next_task,) for index in range(len(tasks))}
        with (
            track_progress(title, tasks, self._show_progress) as progress,
            ThreadPoolExecutor(thread_count) as executor,
        ):
            try:
                dask.threaded.get(graph, list(graph), pool=executor)
            finally:
                stop_event.set()
        return errors

    def close(self) -> None:
        for future in self._network_futures:
            if not future.exception():
                future.result().close()
