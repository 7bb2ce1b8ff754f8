"""The speed of Word2Vec, and of the `text` and `fuse` stages against their reference implementations."""

import random
import sys
import timeit
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from benchmarks.tools import (
    CLI_COMMAND,
    EPISODE_LINE_COUNT,
    MOVIE_LINE_COUNT,
    Inputs,
    Row,
    format_timing_row,
    run_command,
)
from pipeline.cache.format import FUSED_WIDTH
from pipeline.cache.reader import read_word_vectors
from pipeline.cache.shards import ShardWriter, write_strings
from pipeline.encoders.cbp import CBP
from pipeline.encoders.fusion import iter_fused_blocks
from pipeline.media.timeline import list_samples
from pipeline.records import Story
from pipeline.runtime.atomic import open_atomic
from pipeline.stages.fuse import fuse_movie
from pipeline.stages.text import encode_story
from pipeline.text.sentences import tokenize
from tests.pipeline.reference import encode_sentence, fuse_line

VOCABULARY = [f"w{index}" for index in range(20_000)]
WORDS_PER_LINE = 7
LINE_SECONDS = 2.5
LINE_INTERVAL_SECONDS = 5.0
WORD_VECTOR_WIDTH = 300
FRAME_FEATURE_WIDTH = 2048
FPS = 6.0
SKETCH_SEED = 0
REPEAT_COUNT = 5
UNLIMITED_PAIRS_PROGRAM = "from pipeline.encoders import word2vec; word2vec.PAIR_BUDGET = 1e30; import cli; cli.run()"


def measure_stages(inputs: Inputs) -> Iterator[Row]:
    """Time the `text` and `fuse` stages on one episode and on one movie."""
    for line_count in (EPISODE_LINE_COUNT, MOVIE_LINE_COUNT):
        story = _generate_story(line_count)
        text_writer = _create_writer(inputs.scratch_directory, "text")
        yield from _measure_text_stage(inputs.scratch_directory, story, text_writer)
        yield from _measure_fuse_stage(inputs.scratch_directory, story, text_writer.path)


def measure_word2vec(inputs: Inputs) -> Iterator[Row]:
    """Time `features` on a data set without video, against the same with gensim's default subsampling."""
    assert inputs.movieqa
    arguments = ["features", inputs.movieqa, "--cache"]
    seconds = run_command([*CLI_COMMAND, *arguments, inputs.scratch_directory / "vectors"]).seconds
    baseline_program = [sys.executable, "-c", UNLIMITED_PAIRS_PROGRAM]
    baseline_seconds = run_command(
        [*baseline_program, *arguments, inputs.scratch_directory / "baseline-vectors"]
    ).seconds
    workload = "features on MovieQA, with Word2Vec, whole process"
    yield workload, f"{seconds:.1f} s", f"{baseline_seconds:.1f} s", f"{baseline_seconds / seconds:.1f}×"


def _generate_story(line_count: int) -> Story:
    rng = random.Random(0)
    zipf_weights = 1 / np.arange(1, len(VOCABULARY) + 1)
    lines = [" ".join(rng.choices(VOCABULARY, zipf_weights, k=WORDS_PER_LINE)) for _ in range(line_count)]
    start_times = [LINE_INTERVAL_SECONDS * index for index in range(line_count)]
    return Story(lines, start_times, [start + LINE_SECONDS for start in start_times])


def _create_writer(directory: Path, name: str) -> ShardWriter:
    settings = {"vectors": "", "fps": FPS, "sketch_seed": SKETCH_SEED}
    return ShardWriter(directory / f"{name}.h5", directory, "", settings, directory / "checkpoints")


def _measure_text_stage(directory: Path, story: Story, writer: ShardWriter) -> Iterator[Row]:
    vectors_writer = _create_writer(directory, "vectors")
    with vectors_writer.open_shard() as shard:
        write_strings(shard, "words", VOCABULARY)
        shard["counts"] = np.ones(len(VOCABULARY))
        shard["vectors"] = np.random.rand(len(VOCABULARY), WORD_VECTOR_WIDTH).astype(np.float32)
        word_vectors = read_word_vectors(shard)

    def compute_rows() -> None:
        word_vectors.encode([tokenize(line) for line in story.lines])

    def compute_reference() -> list[np.ndarray]:
        return [np.array([encode_sentence(tokenize(line), word_vectors) for line in story.lines], np.float32)]

    run_stage = partial(encode_story, writer, story, vectors_writer.path)
    yield from _compare_stage(f"text, {len(story.lines):,} lines", writer, run_stage, compute_rows, compute_reference)


def _measure_fuse_stage(directory: Path, story: Story, text_path: Path) -> Iterator[Row]:
    spans = list(zip(story.start, story.end, strict=True))
    timestamps = list_samples(spans, FPS) / FPS
    frames_writer = _create_writer(directory, "frames")
    with frames_writer.open_shard() as shard:
        shard["time"] = timestamps
        shard["features"] = np.random.rand(len(timestamps), FRAME_FEATURE_WIDTH).astype(np.float32)
        shard["coverage"] = [[0, LINE_INTERVAL_SECONDS * len(spans)]]
    cbp = CBP(FRAME_FEATURE_WIDTH, WORD_VECTOR_WIDTH, FUSED_WIDTH, SKETCH_SEED)

    def compute_rows() -> None:
        with h5py.File(frames_writer.path) as frames_shard, h5py.File(text_path) as text_shard:
            deque(iter_fused_blocks(text_shard, frames_shard, FPS, SKETCH_SEED), maxlen=0)

    def compute_reference() -> list[np.ndarray]:
        with h5py.File(frames_writer.path) as frames_shard, h5py.File(text_path) as text_shard:
            features = frames_shard["features"][:]
            sentences = text_shard["sentences"][:]
        subshots = [features[(timestamps >= start) & (timestamps < end)].mean(0) for start, end in spans]
        embeddings = [fuse_line(subshot, sentence, cbp) for subshot, sentence in zip(subshots, sentences, strict=True)]
        return [np.array(subshots, np.float32), np.array(embeddings, np.float32)]

    writer = _create_writer(directory, "movie")
    run_stage = partial(fuse_movie, writer, text_path, frames_writer.path)
    yield from _compare_stage(f"fuse, {len(story.lines):,} lines", writer, run_stage, compute_rows, compute_reference)


def _compare_stage(
    workload: str,
    writer: ShardWriter,
    run_stage: Callable[[], None],
    compute_rows: Callable[[], None],
    compute_reference: Callable[[], list[np.ndarray]],
) -> Iterator[Row]:
    """Time a stage with and without its output file. The reference writes HDF5 with no checksum and no fsync."""

    def write_reference() -> None:
        with h5py.File(writer.path.with_name("reference.h5"), "w") as file:
            for index, array in enumerate(compute_reference()):
                file[str(index)] = array

    def write_bytes(content: bytes) -> None:
        with open_atomic(writer.path.with_name("copy.bin")) as file:
            file.write(content)

    yield format_timing_row(workload, _time_fastest_call(run_stage), _time_fastest_call(write_reference))
    yield format_timing_row(
        "the same, with no file written", _time_fastest_call(compute_rows), _time_fastest_call(compute_reference)
    )
    write_seconds = _time_fastest_call(partial(write_bytes, writer.path.read_bytes()))
    yield "ceiling: writing its shard's bytes, and flushing them", f"{1000 * write_seconds:.1f} ms", "", ""


def _time_fastest_call(function: Callable[[], object]) -> float:
    return min(timeit.repeat(function, setup="gc.enable()", repeat=REPEAT_COUNT, number=1))
