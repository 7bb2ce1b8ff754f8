"""Batches shared between movies. A single frame costs 1.5 times as much in fp32 on a CPU, and a full batch on a GPU."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from itertools import batched
from threading import Lock
from typing import NamedTuple

import numpy as np

from pipeline.runtime.progress import report_progress

MAX_DEFERRALS = 2  # how often a partial batch is requeued behind a full one

type FeatureFuture = Future[np.ndarray]  # of one frame


class Request(NamedTuple):
    frame: np.ndarray
    future: FeatureFuture


class Batcher:
    """A free worker thread takes up to `batch_size` queued frames of one precision. It never waits for more."""

    def __init__(
        self, executor: Executor, compute_batch: Callable[[list[np.ndarray], str], np.ndarray], batch_size: int
    ) -> None:
        self._executor = executor
        self._compute_batch = compute_batch
        self._batch_size = batch_size
        self._queues = defaultdict[str, deque[Request]](deque)  # by precision
        self._lock = Lock()

    def submit(self, frames: Iterable[np.ndarray], precision: str, shared: bool = True) -> list[FeatureFuture]:
        """Queue `frames`. Unless `shared`, they get separate batches, whose sizes do not depend on timing."""
        requests = [Request(frame, Future()) for frame in frames]
        if shared:
            with self._lock:
                self._queues[precision] += requests
        for batch in batched(requests, self._batch_size, strict=False):
            if shared:
                self._executor.submit(self._run_queued_batch, precision)
            else:
                self._submit_batch(batch, precision)
        return [request.future for request in requests]

    def close(self) -> None:
        """Cancel the queued requests. The executor must have been shut down."""
        with self._lock:
            for queue in self._queues.values():
                _cancel_pending(queue)

    def _submit_batch(self, batch: Sequence[Request], precision: str) -> None:
        job = self._executor.submit(self._run_batch, batch, precision)
        job.add_done_callback(lambda _: _cancel_pending(batch))  # in case a shutdown cancels the job

    def _run_queued_batch(self, precision: str, deferrals_left: int = MAX_DEFERRALS) -> None:
        with self._lock:
            queue = self._queues[precision]
            is_partial = 0 < len(queue) < self._batch_size
            has_full_batch = max(map(len, self._queues.values())) >= self._batch_size
            if deferrals_left and is_partial and has_full_batch:
                self._executor.submit(self._run_queued_batch, precision, deferrals_left - 1)
                return
            batch = [queue.popleft() for _ in range(min(self._batch_size, len(queue)))]
        if batch:
            self._run_batch(batch, precision)

    def _run_batch(self, batch: Sequence[Request], precision: str) -> None:
        try:
            features = self._compute_batch([request.frame for request in batch], precision)
        except Exception as error:
            for request in batch:
                request.future.set_exception(error)
        else:
            for request, row in zip(batch, features, strict=True):
                request.future.set_result(row.copy())  # a view would keep other movies' rows in memory


def _cancel_pending(requests: Iterable[Request]) -> None:
    for request in requests:
        request.future.cancel()


def wait_for_result(future: FeatureFuture) -> np.ndarray:
    """Return the result of `future`. The task can be stopped meanwhile, as many other movies may be ahead of it."""
    while not future.done():
        report_progress()
        with suppress(TimeoutError):
            future.exception(timeout=0.2)
    return future.result()
