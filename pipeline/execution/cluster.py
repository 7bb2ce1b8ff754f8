"""Runs tasks on a dask.distributed cluster whose workers share this machine's file system."""

import fcntl
import logging
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Lock
from typing import IO, TYPE_CHECKING, Any

from distributed import Client, KilledWorker, as_completed, get_worker

from pipeline.errors import RwmnError, describe_error
from pipeline.execution.tasks import NetworkPreparer, Task, order_by_size, run_task, track_progress
from pipeline.runtime.progress import Cancelled
from pipeline.runtime.worker_threads import worker_thread_count
from pipeline.stages.base import NetworkGetter

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_SECONDS = 15
PROGRESS_INTERVAL_SECONDS = 2

# The state that a worker process keeps between tasks.
_network_lock = Lock()
_networks_by_id: dict[str, Any] = {}  # has at most one entry
_device_lock_files: list[IO[str]] = []


class ClusterRunner:
    def __init__(self, address: str, show_progress: bool = False) -> None:
        self._address = address
        self._show_progress = show_progress
        try:
            self._client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise RwmnError(f"--scheduler {address}: cannot reach a dask scheduler there ({error})") from error

    def start_network(self, prepare: NetworkPreparer, device: str) -> NetworkGetter | None:
        """Return a getter that builds a stage's network once on each worker, or None if the stage has none."""
        # Calling it on the client too makes invalid weights fail the run once, instead of every task.
        if prepare() is None:
            return None
        return partial(_get_worker_network, prepare, device, uuid.uuid4().hex)

    def run_tasks(self, title: str, tasks: Sequence[Task]) -> list[str | None]:
        """Run `tasks`, and return the error message of each, or None. dask reschedules the tasks of a dead worker."""
        if tasks and not self._client.nthreads():
            log.warning("Waiting for workers to join %s.", self._address)
        topic = f"{title}-{uuid.uuid4().hex}"
        errors: list[str | None] = [None] * len(tasks)

        def on_progress_event(event: tuple[float, tuple[int, float]]) -> None:
            _timestamp, (task_index, fraction) = event
            progress.advance_task(task_index, fraction)

        with track_progress(title, tasks, self._show_progress) as progress:
            self._client.subscribe_topic(topic, on_progress_event)
            indices_by_future = {}
            for rank, task_index in enumerate(order_by_size(tasks)):
                task_key = f"{topic}-{task_index}"
                call = partial(_run_worker_task, tasks[task_index].call, topic, task_index, task_key)
                future = self._client.submit(call, key=task_key, priority=-rank)
                indices_by_future[future] = task_index
            for future in as_completed(indices_by_future, loop=self._client.loop):
                task_index = indices_by_future[future]
                try:
                    errors[task_index] = future.result()
                except KilledWorker:
                    errors[task_index] = "every worker that ran it died"
                except Exception as error:
                    raise RwmnError(f"The run on {self._address} stopped: {describe_error(error)}") from error
                progress.finish_task(task_index)
        return errors

    def close(self) -> None:
        self._client.close()


def _run_worker_task(call: Callable[[], object], topic: str, task_index: int, task_key: str) -> str | None:
    """Run `call` with `run_task`, and publish its progress to the client under `topic`."""
    worker = get_worker()
    unreported_fraction = 0.0
    last_report_time = time.monotonic()

    def on_progress(fraction: float) -> None:
        nonlocal unreported_fraction, last_report_time
        dask_task = worker.state.tasks.get(task_key)
        if dask_task is None or dask_task.state == "cancelled":  # the client has ended the run
            raise Cancelled
        unreported_fraction += fraction
        if unreported_fraction and time.monotonic() - last_report_time > PROGRESS_INTERVAL_SECONDS:
            worker.log_event(topic, (task_index, unreported_fraction))
            unreported_fraction = 0.0
            last_report_time = time.monotonic()

    with suppress(Cancelled), worker_thread_count.set(worker.state.nthreads):
        return run_task(call, on_progress)
    return "cancelled"


def _get_worker_network(prepare: NetworkPreparer, device: str, network_id: str) -> Any:
    """Return this worker's instance of the network. The first call closes the previous network, and builds this one."""
    from pipeline.runtime.devices import resolve_devices

    with _network_lock:
        if network_id not in _networks_by_id:
            build_network = prepare()
            assert build_network
            while _networks_by_id:
                _, previous_network = _networks_by_id.popitem()
                previous_network.close()
            worker_device = acquire_device(resolve_devices(device))
            _networks_by_id[network_id] = build_network([worker_device], get_worker().state.nthreads)
            logging.getLogger("distributed.worker").info("Loaded the network")
        return _networks_by_id[network_id]


def acquire_device(devices: list[torch.device]) -> torch.device:
    """Lock and return one of `devices` that no other worker on this host has locked. If all are locked, share one."""
    while _device_lock_files:
        _device_lock_files.pop().close()
    if len(devices) == 1:
        return devices[0]
    for device in devices:
        lock_name = f"rwmn-{os.getuid()}-{os.environ.get('SLURM_JOB_ID', 0)}-{device}.lock"
        lock_file = Path(tempfile.gettempdir(), lock_name).open("a")  # noqa: SIM115 (closing it releases the lock)
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock_file.close()
        else:
            _device_lock_files.append(lock_file)
            return device
    return devices[os.getpid() % len(devices)]
