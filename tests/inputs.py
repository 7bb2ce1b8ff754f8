"""Inputs for the tests: videos whose frames display their timestamp, and subtitles."""

import json
import shlex
import subprocess
from pathlib import Path

import h5py
import numpy as np

CELLS = 4  # along each side of the timestamp grid
CELL = 16  # pixels
WIDTH = 160
HEIGHT = 96
H264 = "-c:v libx264 -preset veryfast -pix_fmt yuv420p -g 24"


def draw_timestamp(seconds):
    """Return a frame that displays `seconds` in centiseconds, as a grid of bits that survives a centre crop."""
    bits = (max(0, round(100 * seconds)) >> np.arange(CELLS**2)) & 1
    square = np.kron(bits.reshape(CELLS, CELLS), np.full((CELL, CELL), 255))
    return np.pad(square, [((side - CELLS * CELL) // 2,) * 2 for side in (HEIGHT, WIDTH)]).astype(np.uint8)


def read_timestamp(frame, crop=1.0):
    """Return the seconds that `frame` displays. `crop` is the fraction of the video's height that it covers."""
    offsets = (np.arange(CELLS) + 0.5 - CELLS / 2) * CELL * len(frame) / HEIGHT / crop
    rows, columns = ((side / 2 + offsets).astype(int) for side in frame.shape[:2])
    return int((frame[rows][:, columns].mean(2).ravel() > 127) @ (1 << np.arange(CELLS**2))) / 100


def run_ffmpeg(arguments, *, stdin=b"", **paths):
    words = [f"file:{paths[word[1:]]}" if word[0] == "@" else word for word in shlex.split(arguments)]
    subprocess.run(["ffmpeg", "-v", "error", "-y", *words], input=stdin, check=True)


def write_video(path, seconds=6.0, rate=24.0, options=H264, start=0.0):
    path.parent.mkdir(parents=True, exist_ok=True)
    frames = b"".join(draw_timestamp(start + n / rate).tobytes() for n in range(round(seconds * rate)))
    run_ffmpeg(f"-f rawvideo -pix_fmt gray -s {WIDTH}x{HEIGHT} -r {rate} -i - {options} @out", stdin=frames, out=path)
    return path


def format_timestamp(seconds, separator=","):
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{separator}{milliseconds % 1000:03}"


def format_srt(cues):
    return "".join(
        f"{n}\n{format_timestamp(start)} --> {format_timestamp(end)}\n{text}\n\n"
        for n, (start, end, text) in enumerate(cues, 1)
    )


def write_file(path, content):
    """Write `content`, which is bytes, text, or a value to serialize as JSON."""
    if not isinstance(content, bytes | str):
        content = json.dumps(content)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read_arrays(path):
    with h5py.File(path) as shard:
        return {name: (data.asstr() if data.dtype == object else data)[:] for name, data in shard.items()}


def read_directory(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def assert_same_cache(cache, reference, directories=("text", "movie")):
    """Assert that both caches have the same shards, lines and timestamps, and features within a cosine of 0.999."""

    def list_shards(root):
        return {path.relative_to(root) for directory in directories for path in (root / directory).rglob("*.h5")}

    shards = list_shards(cache)
    assert shards
    assert shards == list_shards(reference)
    for shard in shards:
        actual = read_arrays(cache / shard)
        expected = read_arrays(reference / shard)
        assert actual.keys() == expected.keys()
        for name, array in actual.items():
            if name in ("features", "embedding", "visual"):
                norms = np.linalg.norm(array, axis=1) * np.linalg.norm(expected[name], axis=1)
                assert (np.vecdot(array, expected[name]) / norms).min() >= 0.999, (shard, name)
            else:
                np.testing.assert_array_equal(array, expected[name], err_msg=f"{shard} {name}")
