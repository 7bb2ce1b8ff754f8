"""Parallel decoding of one movie, for a network that consumes frames faster than one decoder produces them."""

from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from contextvars import copy_context
from dataclasses import replace
from queue import SimpleQueue
from threading import Event, Semaphore

import numpy as np

from pipeline.media.decoding import Decoder
from pipeline.media.decoding.decord_decoder import create_decord_pool
from pipeline.media.probe import Video

MIN_SEGMENT_SAMPLES = 100  # starting a decoder takes as long as decoding about 25 samples
MAX_QUEUED_FRAMES = 256  # for each movie

type IndexedFrame = tuple[int, np.ndarray]  # the index of a sample, and its frame
type IndexedFrames = Generator[IndexedFrame]


class DecoderPool:
    """Runs at most `max_decoders` decoders at once, over all movies. With 1, each caller decodes in its own thread."""

    def __init__(self, max_decoders: int = 1) -> None:
        self.max_decoders = max_decoders
        self.decoder = Decoder(create_decord_pool())
        self._executor = ThreadPoolExecutor(max_decoders, "decoder")

    def split_samples(self, video: Video | None, samples: np.ndarray) -> list[tuple[np.ndarray, Decoder]]:
        """Return consecutive segments of `samples`, each with its decoder. An unseekable `video` has one segment."""
        seek_point_count = len(video.seek_points) if video else 0
        segment_count = max(1, min(self.max_decoders, len(samples) // MIN_SEGMENT_SAMPLES, seek_point_count))
        thread_count = self.max_decoders // segment_count if segment_count > 1 else 0
        decoder = replace(self.decoder, thread_count=thread_count)
        return [(segment, decoder) for segment in np.array_split(samples, segment_count) if len(segment)]

    def run_decoders(self, sources: Sequence[IndexedFrames]) -> IndexedFrames:
        """Yield the frames of all `sources` in order of arrival. An error in one source stops the others."""
        if self.max_decoders == 1:
            for source in sources:
                yield from source
            return

        queue = SimpleQueue[IndexedFrame | Future[None]]()  # a future marks the end of its source
        free_slots = Semaphore(MAX_QUEUED_FRAMES)
        stop_event = Event()

        def enqueue_frames(source: IndexedFrames) -> None:
            with closing(source):
                while True:
                    free_slots.acquire()
                    if stop_event.is_set():
                        return
                    frame = next(source, None)
                    if frame is None:
                        return
                    queue.put(frame)

        futures = [self._executor.submit(copy_context().run, enqueue_frames, source) for source in sources]
        try:
            for future in futures:
                future.add_done_callback(queue.put)
            pending_count = len(futures)
            while pending_count:
                item = queue.get()
                free_slots.release()
                if isinstance(item, Future):
                    item.result()
                    pending_count -= 1
                else:
                    yield item
        finally:
            stop_event.set()
            free_slots.release(1 + len(futures))  # unblocks every thread
            running_futures = [future for future in futures if not future.cancel()]
            wait(running_futures)

    def close(self) -> None:
        self._executor.shutdown()
        if self.decoder.decord_pool:
            self.decoder.decord_pool.close()
