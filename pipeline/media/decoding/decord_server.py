"""A script that reads one JSON request a line from standard input, and writes raw RGB frames to standard output.

decord needs a separate process because it can hang or crash, and it breaks CUDA if it is imported before torch.
"""

import json
import os
import signal
import sys
from typing import IO, Any, NoReturn


def main() -> None:
    # decord logs to standard output, so the frames go to a duplicate of it, and the log to standard error.
    output = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # otherwise numpy starts a busy-waiting thread for each core
    import decord

    for line in sys.stdin:
        # The destructor of a VideoReader can deadlock, so each request runs in a fork that exits without calling it.
        child_pid = os.fork()
        if child_pid == 0:
            try:
                write_frames_and_exit(decord, json.loads(line), output)
            except Exception as error:
                print(error, file=sys.stderr, flush=True)
            finally:
                os._exit(1)
        _, wait_status = os.waitpid(child_pid, 0)
        exit_code = os.waitstatus_to_exitcode(wait_status)
        if exit_code < 0:
            signal.raise_signal(-exit_code)
        if exit_code != 0:
            sys.exit(exit_code)


def write_frames_and_exit(decord: Any, request: dict[str, Any], output: IO[bytes]) -> NoReturn:
    width, height = request["size"]
    left, top, right, bottom = request["box"]
    reader = decord.VideoReader(request["path"], width=width, height=height, num_threads=1, fault_tol=0)
    if len(reader) != request["frame_count"]:
        raise ValueError(f"it counts {len(reader)} frames, but ffprobe counts {request['frame_count']}")
    frames = [reader[index].asnumpy()[top:bottom, left:right].tobytes() for index in request["frame_indices"]]
    reader.seek(0)  # otherwise decord decodes the rest of the video while the write blocks
    output.writelines(frames)
    output.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
