"""Supervised child processes: they time out if they produce no output, and are killed when this process exits."""

import fcntl
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from subprocess import PIPE
from typing import IO

from pipeline.errors import RwmnError
from pipeline.runtime.progress import report_progress

TIMEOUT_SECONDS = 60.0
# A decoder may read its whole input before it writes anything, so the timeout grows with the file size.
MIN_DISK_BYTES_PER_SECOND = 20e6
POLL_SECONDS = 0.5
PIPE_BYTES = 1 << 20
READ_BLOCK_BYTES = 1 << 16
STDERR_TAIL_BYTES = 4096
ERROR_LINE_COUNT = 3  # of standard error, in an error message
# Its standard input closes when this process exits, even by SIGKILL. It then kills its process group.
WATCHDOG_COMMAND = ("/bin/sh", "-c", "read _; kill -KILL 0")


class ChildProcess:
    """The output of the running program `name`, whose input file is `path`."""

    def __init__(self, process: subprocess.Popen[bytes], stderr_file: IO[bytes], name: str, path: Path) -> None:
        assert process.stdout
        self.process = process
        self.name = name
        self.path = path
        self._stderr_file = stderr_file
        self._stdout_descriptor = process.stdout.fileno()
        self._poller = select.poll()
        self._poller.register(self._stdout_descriptor, select.POLLIN)
        if hasattr(fcntl, "F_SETPIPE_SZ"):
            with suppress(PermissionError):  # all pipes of a user share one quota
                fcntl.fcntl(self._stdout_descriptor, fcntl.F_SETPIPE_SZ, PIPE_BYTES)

    def read(self, size: int) -> bytearray:
        """Return the next `size` bytes, or fewer if the program has exited successfully. Raise if it fails or hangs."""
        buffer = bytearray(size)
        offset = 0
        while offset < size:
            self._wait_for_output()
            byte_count = os.readv(self._stdout_descriptor, [memoryview(buffer)[offset:]])
            if byte_count == 0:
                self._check_exit_code()
                return buffer[:offset]
            offset += byte_count
        return buffer

    def read_all(self) -> bytes:
        blocks = []
        while block := self.read(READ_BLOCK_BYTES):
            blocks.append(block)
        return b"".join(blocks)

    def read_stderr(self) -> list[str]:
        """Return the last lines of the program's standard error."""
        descriptor = self._stderr_file.fileno()
        offset = max(0, os.fstat(descriptor).st_size - STDERR_TAIL_BYTES)
        return os.pread(descriptor, STDERR_TAIL_BYTES, offset).decode(errors="replace").splitlines()

    def _wait_for_output(self) -> None:
        idle_seconds = 0.0
        while True:
            report_progress()  # raises if the task has been cancelled
            if self._poller.poll(1000 * POLL_SECONDS):
                return
            idle_seconds += POLL_SECONDS
            if idle_seconds > TIMEOUT_SECONDS + self.path.stat().st_size / MIN_DISK_BYTES_PER_SECOND:
                raise RwmnError(f"{self.path}: {self.name} hung for {idle_seconds:.0f} s, and was killed")

    def _check_exit_code(self) -> None:
        exit_code = self.process.wait(TIMEOUT_SECONDS)
        if exit_code < 0:
            raise RwmnError(f"{self.path}: {self.name} crashed ({signal.strsignal(-exit_code)})")
        if exit_code > 0:
            # ffmpeg prefixes a message with "[component @ address] " or with the URL of its input.
            lines = self.read_stderr()[-ERROR_LINE_COUNT:]
            messages = [line.split("] ", 1)[-1].removeprefix(f"file:{self.path}: ") for line in lines]
            raise RwmnError(f"{self.path}: {self.name} cannot read it: {'; '.join(dict.fromkeys(messages))}")


@contextmanager
def run_supervised(name: str, command: Sequence[str], path: Path) -> Iterator[ChildProcess]:
    """Run `command` until the block ends or this process exits. Errors name the program `name` and its input `path`."""
    # The second lookup finds an ffmpeg in a conda environment that has not been activated.
    executable = shutil.which(command[0]) or shutil.which(command[0], path=Path(sys.executable).parent)
    if not executable:
        raise RwmnError(f"{command[0]} is not on PATH. Install ffmpeg with apt, brew or conda.")
    with (
        tempfile.TemporaryFile() as stderr_file,
        subprocess.Popen(WATCHDOG_COMMAND, stdin=PIPE, process_group=0) as watchdog,
        subprocess.Popen(
            [executable, *command[1:]],
            bufsize=0,
            stdin=PIPE,
            stdout=PIPE,
            stderr=stderr_file,
            process_group=watchdog.pid,
        ) as process,
    ):
        try:
            yield ChildProcess(process, stderr_file, name, path)
        finally:
            os.killpg(watchdog.pid, signal.SIGKILL)


class ServerPool:
    """Reusable processes of a program that is slow to start, and that serves one request at a time."""

    def __init__(self, name: str, command: Sequence[str]) -> None:
        self._name = name
        self._command = command
        self._idle_servers: list[tuple[ExitStack, ChildProcess]] = []  # closing a stack kills its process

    @contextmanager
    def send_request(self, request: str, path: Path) -> Iterator[ChildProcess]:
        """Send the one-line `request` about the file `path` to an idle or new server, and yield that server.

        The block must read the whole response, or raise, which kills the server.
        """
        try:
            stack, child = self._idle_servers.pop()
        except IndexError:
            stack = ExitStack()
            child = stack.enter_context(run_supervised(self._name, self._command, path))
        with stack:
            assert child.process.stdin
            child.path = path
            with suppress(BrokenPipeError):  # the next read reports why the server exited
                child.process.stdin.write(f"{request}\n".encode())
            yield child
            self._idle_servers.append((stack.pop_all(), child))

    def close(self) -> None:
        while self._idle_servers:
            stack, _ = self._idle_servers.pop()
            stack.close()
