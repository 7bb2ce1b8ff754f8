"""The number of threads that torch uses on a cluster worker, where dask's nanny sets OMP_NUM_THREADS=1."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

worker_thread_count: ContextVar[int | None] = ContextVar("worker_thread_count", default=None)


@contextmanager
def use_worker_threads() -> Iterator[None]:
    """Run torch on all of the worker's threads, for work that its tasks do one at a time. Elsewhere, do nothing."""
    thread_count = worker_thread_count.get()
    if thread_count is None:
        yield
        return
    import torch

    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
