"""Fault injection: after a kill or an I/O error no shard is lost, and the next run gives the same cache."""

import errno
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from pipeline.cache.shards import open_shard
from pipeline.cache.writer import CacheWriter
from pipeline.errors import RwmnError
from pipeline.extract import extract
from pipeline.stages import frames
from tests.inputs import assert_same_cache, format_srt, read_directory, write_file, write_video

ROOT = Path(__file__).parents[3]
CACHE = Path("features")  # the command line's default
KILL_COUNT = int(os.environ.get("RWMN_KILLS", 6))
EPISODE_COUNT = 8
SHARD_DIRECTORIES = ("text", "frames", "movie")
WAIT_TIMEOUT_SECONDS = 120


class ProcessLauncher:
    """Starts Python processes, and tags them with an environment variable that their descendants inherit."""

    def __init__(self, stack):
        self._stack = stack
        self._tag = uuid.uuid4().hex

    def start_python(self, *arguments, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, **popen_options):
        environment = os.environ | {"RWMN_TEST": self._tag, "PYTHONPATH": str(ROOT)}
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, env=environment, stdout=stdout, stderr=stderr, text=True, **popen_options)
        return self._stack.enter_context(process)

    def list_running_processes(self):
        processes = psutil.process_iter(["environ"])
        return [process for process in processes if (process.info["environ"] or {}).get("RWMN_TEST") == self._tag]


@pytest.fixture
def launcher():
    with ExitStack() as stack:
        process_launcher = ProcessLauncher(stack)
        yield process_launcher
        for process in process_launcher.list_running_processes():
            with suppress(psutil.Error):
                process.kill()


@pytest.fixture(scope="module")
def series(tmp_path_factory, resnet18):
    """A directory of episodes, the flags and command line that extract it, and its cache from a fault-free run."""
    root = tmp_path_factory.mktemp("series")
    directory = root / "episodes"
    for index in range(EPISODE_COUNT):
        suffix = "mp4" if index % 2 else "ts"
        write_video(directory / f"{index}.{suffix}", 3 + index, start=20 * index)
        write_file(directory / f"{index}.srt", format_srt([(0, 2 + index, f"Episode {index} begins.")]))
    flags = resnet18 | {"fps": 2, "precision": "float"}
    assert extract(directory, root / "cache", **flags).ok
    return SimpleNamespace(
        directory=directory,
        flags=flags,
        arguments=["features", directory, *(f"--{name}={value}" for name, value in flags.items())],
        expected_cache=root / "cache",
    )


def wait_until(condition):
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            pytest.fail(f"The condition was still false after {WAIT_TIMEOUT_SECONDS} s.")
        time.sleep(0.02)


def list_shards():
    """Return the paths of the cache's shards, without checkpoints."""
    return set(CACHE.glob("[!.]*/**/*.h5"))


def verify_checksums():
    for path in CACHE.rglob("*.h5"):
        with open_shard(path):
            pass


def find_free_port():
    with socket.socket() as server_socket:
        server_socket.bind(("127.0.0.1", 0))
        return server_socket.getsockname()[1]


@pytest.mark.parametrize("seed", range(KILL_COUNT))
def test_run_resumes_after_a_kill_at_a_random_time(series, launcher, seed):
    rng = random.Random(seed)
    min_shard_count = rng.randrange(22)
    process = launcher.start_python("-m", "cli", *series.arguments)
    wait_until(lambda: (CACHE / ".lock").exists() and len(list_shards()) >= min_shard_count)
    time.sleep(rng.uniform(0, 0.3))
    completed_shards = {path: path.read_bytes() for path in list_shards()}

    process.send_signal(signal.SIGINT if seed % 2 else signal.SIGKILL)
    _, stderr = process.communicate()
    assert "Traceback" not in stderr
    wait_until(lambda: not launcher.list_running_processes())
    verify_checksums()
    assert list_shards() >= completed_shards.keys()

    assert extract(series.directory, CACHE, **series.flags).ok
    assert read_directory(CACHE).items() >= completed_shards.items()
    assert not list(CACHE.rglob("*.tmp"))
    assert_same_cache(CACHE, series.expected_cache, SHARD_DIRECTORIES)


def test_interrupt_inside_a_finalizer_ends_the_run(launcher):
    program = (
        "import signal, time, cli\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "class InterruptedFinalizer:\n"
        "    def __del__(self):\n"
        "        raise KeyboardInterrupt\n"
        "@cli.main.command()\n"
        "def work():\n"
        "    InterruptedFinalizer()\n"
        "    time.sleep(30)\n"
        "cli.run()"
    )
    process = launcher.start_python("-c", program, "work")
    _, stderr = process.communicate()
    assert process.returncode == 1
    assert "Interrupted" in stderr
    assert "Traceback" not in stderr


def test_failed_movie_resumes_from_its_checkpoint(data_directory, fake_backbone, monkeypatch):
    original_embed = fake_backbone.embed

    def fail_after_seven_batches(indexed_frames, *precision):
        for _, batch in zip(range(7), original_embed(indexed_frames), strict=False):
            yield batch
        raise RuntimeError("injected failure")

    monkeypatch.setattr(frames, "CHECKPOINT_ROWS", 2)
    fake_backbone.embed = fail_after_seven_batches
    assert not extract(data_directory, CACHE, movies=["alpha"], **fake_backbone.flags).ok
    fake_backbone.embed = original_embed
    assert extract(data_directory, CACHE, movies=["alpha"]).ok
    assert len(fake_backbone.times) == len(set(fake_backbone.times)) == 12


def test_run_resumes_after_exceeding_the_file_size_limit(series, launcher):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (35_000, 35_000))

    process = launcher.start_python("-m", "cli", *series.arguments, preexec_fn=limit_file_size)
    _, stderr = process.communicate()
    assert process.returncode == 1
    assert "File too large" in stderr
    assert "Traceback" not in stderr
    verify_checksums()
    assert list_shards()
    assert not list(CACHE.rglob("*.tmp"))

    assert extract(series.directory, CACHE, **series.flags).ok
    assert_same_cache(CACHE, series.expected_cache, SHARD_DIRECTORIES)


def test_full_disk_ends_the_run_and_preserves_existing_shards(data_directory, fake_backbone, monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    extract(data_directory, CACHE, **fake_backbone.flags)
    expected_files = read_directory(CACHE / "frames")
    monkeypatch.setattr(os, "pwrite", raise_disk_full)
    with pytest.raises(RwmnError, match=r"\.h5: No space left"):
        extract(data_directory, CACHE, all_frames=True)
    assert read_directory(CACHE / "frames") == expected_files


def test_second_writer_is_rejected(series, launcher):
    with CacheWriter(CACHE) as first_writer:
        first_writer.acquire_lock()
        process = launcher.start_python("-m", "cli", *series.arguments)
        _, stderr = process.communicate()
    assert process.returncode == 1
    assert "another run is writing" in stderr
    assert not list_shards()


def test_local_run_opens_no_port(series, launcher):
    """An audit hook records every bind and connect. The final bind verifies that the hook works."""
    program = (
        "import socket, sys, cli\n"
        "addresses = []\n"
        "def record_address(event, arguments):\n"
        "    if event in ('socket.bind', 'socket.connect'):\n"
        "        addresses.append(arguments[1])\n"
        "sys.addaudithook(record_address)\n"
        "cli.main(sys.argv[1:], standalone_mode=False)\n"
        "socket.socket().bind(('127.0.0.1', 0))\n"
        "print(addresses)"
    )
    process = launcher.start_python("-c", program, *series.arguments, "--movie", "0", stdout=subprocess.PIPE)
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    assert stdout.splitlines()[-1] == "[('127.0.0.1', 0)]"
    assert (CACHE / "movie/0.h5").exists()


def test_cluster_run_completes_after_a_worker_dies(series, launcher, tmp_path):
    def start_dask(log_path, *arguments):
        loopback_options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        with log_path.open("w") as log_file:
            return launcher.start_python("-m", "dask", *arguments, *loopback_options, stderr=log_file)

    port = find_free_port()
    address = f"tcp://127.0.0.1:{port}"
    worker_logs = [tmp_path / f"worker{index}.log" for index in range(2)]
    start_dask(tmp_path / "scheduler.log", "scheduler", "--port", port)
    workers = [start_dask(log, "worker", address, "--nthreads", 1, "--no-nanny") for log in worker_logs]
    wait_until(lambda: all("Registered to" in log.read_text() for log in worker_logs))

    client = launcher.start_python("-m", "cli", *series.arguments, "--scheduler", address)
    wait_until(lambda: all("Loaded the network" in log.read_text() for log in worker_logs))
    assert len(list(CACHE.glob("frames/*.h5"))) < EPISODE_COUNT
    workers[0].kill()
    _, stderr = client.communicate()
    assert client.returncode == 0, stderr
    assert worker_logs[1].read_text().count("Loaded the network") == 1
    assert_same_cache(CACHE, series.expected_cache, SHARD_DIRECTORIES)
