"""Batches that several movies share: their composition, their order and their cancellation."""

from concurrent.futures import CancelledError, ThreadPoolExecutor
from itertools import count
from threading import Event

import numpy as np
import pytest

from pipeline.encoders.backbone.batcher import Batcher, wait_for_result
from pipeline.execution.tasks import run_task
from pipeline.runtime.progress import Cancelled


@pytest.fixture
def blocked_batcher():
    """A batcher of 4 whose one worker is blocked until the event is set, and the batches that it has computed."""
    unblock = Event()
    batches = []

    def compute_batch(frames, precision):
        batches.append((precision, len(frames)))
        return np.stack(frames) * {"double": 2, "triple": 3}[precision]

    with ThreadPoolExecutor(1) as executor:
        executor.submit(unblock.wait)
        yield Batcher(executor, compute_batch, batch_size=4), unblock, batches
        unblock.set()


def test_movies_share_batches_of_one_precision_and_receive_their_rows(blocked_batcher):
    batcher, unblock, batches = blocked_batcher
    requests = [([1], "double"), ([2, 3], "triple"), ([4], "unknown"), ([5, 6, 7, 8, 9], "double"), ([10], "triple")]
    futures_by_movie = [batcher.submit(np.array(values)[:, None], precision) for values, precision in requests]
    (failing_future,) = futures_by_movie.pop(2)
    unblock.set()

    with pytest.raises(KeyError):
        wait_for_result(failing_future)
    results = [[wait_for_result(future).item() for future in futures] for futures in futures_by_movie]
    assert results == [[2], [6, 9], [10, 12, 14, 16, 18], [30]]
    assert batches == [("double", 4), ("triple", 3), ("unknown", 1), ("double", 2)]


def test_unshared_frames_get_separate_batches(blocked_batcher):
    batcher, unblock, batches = blocked_batcher
    futures = [batcher.submit(np.full((1, 1), value), "double", shared=value != 2)[0] for value in (1, 2, 3)]
    unblock.set()
    assert [wait_for_result(future).item() for future in futures] == [2, 4, 6]
    assert batches == [("double", 2), ("double", 1)]


def test_a_partial_batch_is_deferred_behind_full_batches_but_not_starved(blocked_batcher):
    batcher, unblock, batches = blocked_batcher
    (partial_batch_future,) = batcher.submit(np.ones((1, 1)), "triple")
    full_batch_futures = batcher.submit(np.ones((8, 1)), "double")

    def submit_full_batch(_):
        if not partial_batch_future.done() and len(batches) < 100:
            batcher.submit(np.ones((4, 1)), "double")[-1].add_done_callback(submit_full_batch)

    for last_future_of_batch in full_batch_futures[3::4]:
        last_future_of_batch.add_done_callback(submit_full_batch)
    unblock.set()
    wait_for_result(partial_batch_future)
    assert 0 < batches.index(("triple", 1)) < 10


def test_a_task_that_waits_for_a_worker_can_be_cancelled(blocked_batcher):
    batcher, _, _ = blocked_batcher
    report_numbers = count(1)

    def cancel_on_second_report(fraction):
        if next(report_numbers) == 2:
            raise Cancelled

    (future,) = batcher.submit(np.ones((1, 1)), "double")
    with pytest.raises(Cancelled):
        run_task(lambda: wait_for_result(future), cancel_on_second_report)


@pytest.mark.parametrize("shared", [True, False])
def test_close_cancels_pending_requests(shared):
    unblock = Event()
    executor = ThreadPoolExecutor(1)
    executor.submit(unblock.wait)
    batcher = Batcher(executor, compute_batch=None, batch_size=4)
    (future,) = batcher.submit(np.ones((1, 1)), "double", shared)
    executor.shutdown(wait=False, cancel_futures=True)
    unblock.set()
    batcher.close()
    with pytest.raises(CancelledError):
        wait_for_result(future)
