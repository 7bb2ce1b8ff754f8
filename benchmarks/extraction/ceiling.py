"""The backbone's throughput without decoding or validation, which is the upper bound for extraction.

Run as a script with a weights file, it prints one byte for each frame until it is killed.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import psutil
from dask.system import CPU_COUNT

from pipeline.encoders.backbone.pool import BackbonePool
from pipeline.encoders.backbone.registry import BackboneSpec, load_backbone
from pipeline.encoders.backbone.resnet.calibration import load_calibration_images
from pipeline.runtime.devices import resolve_devices

WARM_UP_BATCHES = 7
TIMED_BATCHES = 64
COMMAND_SLICE_SECONDS = 4.0
BACKBONE_SLICE_SECONDS = 1.0


def measure_backbone_throughput(weights_path: Path, precision: str = "auto") -> float:
    """Return ResNet-152's frames per second in `precision`. For `auto`, that is the first precision that it tries."""
    with closing(_iter_batch_sizes(weights_path, precision)) as batch_sizes:
        next(batch_sizes)
        start_time = time.perf_counter()
        return sum(islice(batch_sizes, TIMED_BATCHES)) / (time.perf_counter() - start_time)


def run_interleaved(command: Sequence[object], weights_path: Path) -> tuple[float, float]:
    """Return the seconds that `command` takes, and the backbone's frames per second over the same period.

    The two processes alternate, which cancels the drift in a shared machine's CPU speed of up to 25%.
    """
    with tempfile.NamedTemporaryFile() as counter_file, tempfile.TemporaryFile("w+") as log_file:
        counter_path = Path(counter_file.name)  # its size is the number of frames computed
        backbone_process = psutil.Popen([sys.executable, "-m", __name__, weights_path], stdout=counter_file)
        command_seconds = 0.0
        backbone_seconds = 0.0
        try:
            initial_frame_count = _wait_for_output(backbone_process, counter_path)
            backbone_process.suspend()
            command_process = psutil.Popen(list(map(str, command)), stdout=log_file, stderr=log_file)
            while command_process.poll() is None:
                command_seconds += _run_time_slice(command_process, COMMAND_SLICE_SECONDS)
                backbone_seconds += _run_time_slice(backbone_process, BACKBONE_SLICE_SECONDS)
        finally:
            backbone_process.kill()
        if command_process.returncode:
            log_file.seek(0)
            sys.exit(log_file.read())
        frame_count = counter_path.stat().st_size - initial_frame_count
        return command_seconds, frame_count / backbone_seconds


def _wait_for_output(process: psutil.Popen, output_path: Path) -> int:
    """Wait until `process` has written to `output_path`, and return the file's size."""
    while not output_path.stat().st_size:
        if process.poll() is not None:
            sys.exit(f"The backbone's process exited with status {process.returncode} before its first batch.")
        time.sleep(0.1)
    return output_path.stat().st_size


def _run_time_slice(process: psutil.Popen, timeout: float) -> float:
    """Resume `process` until it exits or `timeout` expires, suspend it, and return the elapsed seconds."""
    start_time = time.perf_counter()
    _apply_to_process_tree(process, psutil.Process.resume)
    with suppress(subprocess.TimeoutExpired):
        process.communicate(timeout=timeout)
    _apply_to_process_tree(process, psutil.Process.suspend)
    return time.perf_counter() - start_time


def _apply_to_process_tree(root: psutil.Process, action: Callable[[psutil.Process], None]) -> None:
    with suppress(psutil.NoSuchProcess):
        action(root)
        for child in root.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                action(child)


def _iter_batch_sizes(weights_path: Path, precision: str) -> Generator[int]:
    """Embed frames indefinitely, and yield the size of each completed batch after the warm-up."""
    spec = BackboneSpec("resnet152", weights_path, precision=precision)
    with closing(BackbonePool(spec, load_backbone(spec), resolve_devices("auto"), CPU_COUNT)) as pool:
        batches = pool.embed(_iter_distinct_frames(pool.batch_size), pool.get_default_precision(), {})
        for indices, _ in islice(batches, WARM_UP_BATCHES, None):
            yield len(indices)


def _iter_distinct_frames(batch_size: int) -> Iterator[tuple[int, np.ndarray]]:
    # These are natural images because int8 would clip random noise, and recompute it in fp32.
    frames = np.tile(load_calibration_images().numpy(), (2 * batch_size, 1, 1, 1))
    for index, frame in enumerate(cycle(frames)):
        frame.reshape(-1)[:8] = list(index.to_bytes(8))  # to miss the pool's cache of repeated frames
        yield index, frame


if __name__ == "__main__":
    for batch_size in _iter_batch_sizes(Path(sys.argv[1]), "auto"):
        print("." * batch_size, end="", flush=True)
