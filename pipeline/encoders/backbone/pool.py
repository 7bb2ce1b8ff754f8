"""One backbone, shared by every movie in the process. Each worker thread of the pool runs one batch at a time."""

import logging
import math
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle

import numpy as np
import torch
import xxhash

from pipeline.encoders.backbone.base import Backbone
from pipeline.encoders.backbone.batcher import Batcher, FeatureFuture, wait_for_result
from pipeline.encoders.backbone.registry import BackboneSpec
from pipeline.encoders.backbone.variants import BackboneVariants, are_features_close
from pipeline.errors import RwmnError
from pipeline.media.decoding.pool import DecoderPool
from pipeline.runtime.allocator import retain_freed_memory
from pipeline.runtime.devices import CPU, is_out_of_memory, to_device

log = logging.getLogger(__name__)

# For frames of 224×224 pixels.
CPU_BATCH_SIZE = 8
GPU_BATCH_SIZE = 128
# Single-threaded workers do not wait for each other when a decoder takes a core. Many more would queue for the GIL.
MAX_CPU_WORKERS = 8
WORKERS_PER_GPU = 2  # one copies while the other computes
OUTPUT_STRIDE = 32  # the size of an image divided by that of its last feature map
MPS = torch.device("mps")
MAX_CACHE_BYTES = 32e6  # of the features that one movie keeps for repeated frames
MAX_REPEATS_PER_BATCH = 256  # so that a long still image reports progress

type FeatureCache = dict[tuple[str, bytes], FeatureFuture]  # by precision and frame digest, least recently used first
type FeatureBatches = Iterator[tuple[list[int], np.ndarray]]  # the indices of frames, and their features
type PendingBatch = tuple[list[int], list[FeatureFuture]]


class BackbonePool:
    def __init__(self, spec: BackboneSpec, backbone: Backbone, devices: list[torch.device], core_count: int) -> None:
        retain_freed_memory()
        if spec.device == "auto" and devices == [CPU] and torch.backends.mps.is_available():
            devices = [MPS if matches_cpu(backbone, MPS) else CPU]
        self._spec = spec
        self._device = devices[0]
        is_cpu = self._device.type == "cpu"
        image_size = spec.grid_image_size or backbone.preprocessing.crop
        self.width = backbone.width
        self.preprocessing = backbone.preprocessing
        self.requested_precision = spec.precision
        self.batch_size = max(1, (CPU_BATCH_SIZE if is_cpu else GPU_BATCH_SIZE) * 224**2 // image_size**2)
        self.decoders = DecoderPool(1 if is_cpu else core_count)
        self._variants = BackboneVariants(backbone, self.batch_size, image_size)
        # Whether `get_default_precision` is an int8 that each shard must validate on its own frames.
        self.needs_validation = spec.precision == "auto" and self._variants.has_fast_int8(self._device)
        values_per_frame = self.width * ((image_size // OUTPUT_STRIDE) ** 2 if spec.grid_image_size else 1)
        self._max_cache_entries = int(MAX_CACHE_BYTES / (4 * values_per_frame))

        worker_count = _count_workers(devices, core_count)
        self._max_pending_batches = worker_count + 1  # of one movie
        self._threads_per_worker = core_count // worker_count if is_cpu else 1
        self._original_thread_count = torch.get_num_threads()
        self._worker_state = threading.local()
        self._worker_devices = cycle(devices)
        # Networks are built on the workers too, so that they see the same thread count on a cluster as locally.
        self._executor = ThreadPoolExecutor(worker_count, "backbone", self._initialize_worker)
        self._batcher = Batcher(self._executor, self._compute_batch, self.batch_size)
        self._default_precision = self._executor.submit(self._build_default_precision)

    def get_default_precision(self) -> str:
        """Return the fastest precision that --precision allows, once its network has been built."""
        return self._default_precision.result()

    def get_float_precision(self) -> str:
        """Return the fastest floating-point precision that agrees with fp32."""
        return self._executor.submit(self._variants.select_float_precision, self._device).result()

    def embed(self, frames: Iterator[tuple[int, np.ndarray]], precision: str, cache: FeatureCache) -> FeatureBatches:
        """Yield the features of (index, uint8 frame) pairs in order, reading ahead by a bounded number of batches."""
        # Floating point may round differently for each batch size. int8 does not, and CUDA's batches are padded.
        shared = precision.endswith("int8") or self._device.type == "cuda"
        pending_batches: deque[PendingBatch] = deque()
        for batch in self._submit_batches(frames, precision, cache, shared):
            pending_batches.append(batch)
            if len(pending_batches) > self._max_pending_batches:
                yield self._collect_batch(pending_batches.popleft())
        yield from map(self._collect_batch, pending_batches)

    def compute_fp32_cosines(self, frames: Sequence[np.ndarray], precision: str, cache: FeatureCache) -> np.ndarray:
        """Return each frame's cosine similarity between `precision` and fp32. `cache` gains only the former's rows."""
        expected_batches = list(self._submit_batches(enumerate(frames), "fp32", {}, shared=True))
        actual_batches = list(self._submit_batches(enumerate(frames), precision, cache, shared=True))
        row_pairs = zip(self._collect_rows(expected_batches), self._collect_rows(actual_batches), strict=True)
        return np.array([_compute_cosine(expected, actual) for expected, actual in row_pairs])

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)
        self._batcher.close()
        self.decoders.close()
        torch.set_num_threads(self._original_thread_count)  # threads started later inherit the last setting

    def _build_default_precision(self) -> str:
        """Select and build the default precision. This runs in the background, during earlier stages."""
        precision = self.requested_precision
        if self.needs_validation:
            precision = self._variants.select_int8_precision(self._device)
            with suppress(RuntimeError):  # the pool has been closed
                self._executor.submit(self._variants.get_forward, "fp32", self._device)
        elif precision in ("auto", "float"):
            precision = self._variants.select_float_precision(self._device)
        self._variants.get_forward(precision, self._device)
        return precision

    def _submit_batches(
        self, frames: Iterator[tuple[int, np.ndarray]], precision: str, cache: FeatureCache, shared: bool
    ) -> Iterator[PendingBatch]:
        """Submit `frames` one batch at a time. A frame that is in `cache` is not computed again."""
        while True:
            indices = []
            keys = []
            new_frames = {}
            for index, frame in frames:
                key = (precision, xxhash.xxh3_128_digest(np.ascontiguousarray(frame)))
                indices.append(index)
                keys.append(key)
                if key not in cache:
                    new_frames[key] = frame
                if len(new_frames) >= self.batch_size or len(indices) - len(new_frames) >= MAX_REPEATS_PER_BATCH:
                    break
            if not indices:
                return
            cache.update(zip(new_frames, self._batcher.submit(new_frames.values(), precision, shared), strict=True))
            for key in keys:
                cache[key] = cache.pop(key)
            futures = [cache[key] for key in keys]
            while len(cache) > self._max_cache_entries:
                del cache[next(iter(cache))]
            yield indices, futures

    def _collect_batch(self, batch: PendingBatch) -> tuple[list[int], np.ndarray]:
        indices, futures = batch
        features = np.stack([wait_for_result(future) for future in futures])
        if not np.isfinite(features).all():
            raise RwmnError(f"{self._spec.weights_path}: the output overflowed. Check it, or use --precision fp32.")
        return indices, features

    def _collect_rows(self, batches: Iterable[PendingBatch]) -> Iterator[np.ndarray]:
        for _, features in map(self._collect_batch, batches):
            yield from features

    def _initialize_worker(self) -> None:
        torch.get_num_threads()  # otherwise the thread's first operation would reset the count
        torch.set_num_threads(self._threads_per_worker)
        device = next(self._worker_devices)
        self._worker_state.device = device
        if device.type == "cuda":
            torch.cuda.set_stream(torch.cuda.Stream(device))

    def _compute_batch(self, frames: list[np.ndarray], precision: str) -> np.ndarray:
        """Return the features of `frames`. The batch size is halved whenever the device runs out of memory."""
        pixels = torch.from_numpy(np.stack(frames))
        device = self._worker_state.device
        forward = self._variants.get_forward(precision, device)
        rows: list[np.ndarray] = []
        while len(rows) < len(pixels):
            batch_size = self.batch_size
            batch = pixels[len(rows) : len(rows) + batch_size]
            try:
                with torch.inference_mode():
                    maps = forward(_pad_cuda_batch(to_device(batch, device), batch_size))[: len(batch)]
                rows.extend(self._reduce_maps(maps).cpu().numpy())
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if batch_size == 1:
                    raise RwmnError(
                        f"{device} has no memory for even one frame. Free it, or use --device cpu."
                    ) from error
                self.batch_size = min(self.batch_size, batch_size // 2)
                log.warning("%s ran out of memory. Continuing with batches of %d.", device, self.batch_size)
        return np.stack(rows)

    def _reduce_maps(self, maps: torch.Tensor) -> torch.Tensor:
        """Return fp16 grids with channels last for still images, and the spatial mean for a movie's frames."""
        return maps.permute(0, 2, 3, 1).half() if self._spec.grid_image_size else maps.mean((2, 3), dtype=torch.float32)


def matches_cpu(backbone: Backbone, device: torch.device) -> bool:
    """Return True if `device` gives the CPU's features. Apple's MPS has returned wrong numbers without an error."""
    variants = BackboneVariants(backbone, 1, backbone.preprocessing.crop)
    with suppress(RuntimeError):  # MPS lacks some operators
        actual = variants.embed_synthetic_images("fp32", device)
        if are_features_close(actual, variants.embed_synthetic_images("fp32", CPU)):
            return True
    log.warning("%s does not agree with the CPU on %s, so the CPU computes the frames.", device, backbone.name)
    return False


def _count_workers(devices: list[torch.device], core_count: int) -> int:
    match devices[0].type:
        case "cuda":
            return WORKERS_PER_GPU * len(devices)
        case "mps":
            return 1
        case _:
            cores_per_worker = math.ceil(core_count / MAX_CPU_WORKERS)
            return math.ceil(core_count / cores_per_worker)


def _pad_cuda_batch(batch: torch.Tensor, batch_size: int) -> torch.Tensor:
    """Pad `batch` on CUDA: cuDNN plans again for each size, and its kernels for different sizes round differently."""
    padding_count = batch_size - len(batch) if batch.is_cuda else 0
    return torch.cat([batch, batch.new_zeros(padding_count, *batch.shape[1:])]) if padding_count else batch


def _compute_cosine(first: np.ndarray, second: np.ndarray) -> float:
    first = first.astype(np.float64).ravel()
    second = second.astype(np.float64).ravel()
    norm_product = np.linalg.norm(first) * np.linalg.norm(second)
    return float(first @ second / norm_product) if norm_product else float(np.array_equal(first, second))
