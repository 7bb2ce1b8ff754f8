"""The concurrency and task order of the local runner."""

from contextlib import suppress
from functools import partial
from threading import Barrier, BrokenBarrierError

import pytest

from pipeline.execution.tasks import Task
from pipeline.execution.threads import LocalRunner
from pipeline.runtime.progress import release_worker_slot


@pytest.mark.parametrize(
    ("workers", "releases_slot", "expect_concurrent"), [(None, True, True), (None, False, False), (2, True, False)]
)
def test_tasks_outnumber_cores_only_if_they_release_their_slots_and_workers_is_unset(
    monkeypatch, workers, releases_slot, expect_concurrent
):
    monkeypatch.setattr("dask.system.CPU_COUNT", 2)
    barrier = Barrier(3, timeout=30 if expect_concurrent else 0.2)
    arrival_indices = []

    def wait_at_barrier():
        if releases_slot:
            release_worker_slot()
        with suppress(BrokenBarrierError):
            arrival_indices.append(barrier.wait())

    assert LocalRunner(workers).run_tasks("test", [Task(wait_at_barrier)] * 3) == [None] * 3
    assert sorted(arrival_indices) == ([0, 1, 2] if expect_concurrent else [])


def test_largest_task_starts_first():
    sizes = [2, 30, 1, 4, *range(5, 20)]
    started_sizes = []
    LocalRunner(1).run_tasks("test", [Task(partial(started_sizes.append, size), size) for size in sizes])
    assert started_sizes == sorted(sizes, reverse=True)


def test_errors_are_returned_in_task_order_although_the_largest_task_starts_first(monkeypatch):
    monkeypatch.setattr("dask.system.CPU_COUNT", 1)
    sizes = [3, 9, 1, 7, 5]
    failing_size = 7
    started_sizes = []

    def record_start(size):
        started_sizes.append(size)
        release_worker_slot()
        if size == failing_size:
            raise ValueError("injected failure")

    errors = LocalRunner().run_tasks("test", [Task(partial(record_start, size), size) for size in sizes])
    assert started_sizes == [9, 7, 5, 3, 1]
    assert [bool(error) for error in errors] == [size == failing_size for size in sizes]
