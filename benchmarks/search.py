"""Search: its recall, and its latency and memory on large caches."""

import json
import math
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean, median

import numpy as np

from benchmarks.tools import CLI_COMMAND, MOVIE_LINE_COUNT, Inputs, Row, run_command
from model.search import search
from pipeline.cache.format import MANIFEST_FILE, get_encoded_shard, get_text_shard
from pipeline.cache.manifest import Manifest, MovieEntry, Settings
from pipeline.cache.shards import ShardWriter, write_story, write_strings
from pipeline.cache.word_index import SEARCH_SHARD, IndexedStory, WordIndex
from pipeline.encoders.hub import compute_weights_digest, fetch_model
from pipeline.extract import index
from pipeline.records import Story
from pipeline.stages import INDEX_MODELS

ENCODER = INDEX_MODELS["encoder"]
EMBEDDING_DIMENSION = 384  # of `ENCODER`
LARGE_CACHE_LINES = 500_000
QUERY_COUNT = 100
TIMED_CALL_COUNT = 20
PROCESS_REPETITIONS = 3
WORDS_PER_LINE = 8
LINE_INTERVAL_SECONDS = 4.0
LINE_DURATION_SECONDS = 3.0


def measure_text_recall(inputs: Inputs) -> Iterator[Row]:
    """Query all of MovieQA's plots with its questions. A hit is relevant if its best line is in `plot_alignment`."""
    questions = [question for question in read_movieqa_questions(inputs) if question.get("plot_alignment")]
    queries = [question["question"] for question in questions]
    results = search(queries, build_plot_cache(inputs), source="plot", top=5).results
    for split in ("train", "val", ""):
        relevance = [
            [hit.movie == question["imdb_key"] and hit.start in question["plot_alignment"] for hit in result.hits]
            for question, result in zip(questions, results, strict=True)
            if question["qid"].startswith(split)
        ]
        label = f"search of all plots, {len(relevance):,} {split or 'train and val'} questions"
        yield label, _format_recall(relevance), "", ""


def measure_image_recall(inputs: Inputs) -> Iterator[Row]:
    """Query the clips of MSR-VTT's val split with their captions."""
    assert inputs.clips
    questions = json.loads((inputs.clips / "qa.json").read_bytes())
    keys = {question["movie"] for question in questions if question["split"] == "val"}
    all_captions = json.loads((inputs.clips / "captions.json").read_bytes())
    captions = {key: caption for key, caption in all_captions.items() if key in keys}
    clip_directory = inputs.scratch_directory / "msrvtt-val"
    clip_directory.mkdir()
    for path in inputs.clips.iterdir():
        if path.stem in keys:
            shutil.copy(path, clip_directory)
    cache = inputs.scratch_directory / "msrvtt-val-cache"
    assert index(clip_directory, cache, speech="none", encoder="none").ok

    queries = list(captions.values())
    results = search(queries, cache, within="pictures", top=5).results
    relevance = [[hit.movie == key for hit in result.hits] for key, result in zip(captions, results, strict=True)]
    yield f"search of pictures, {len(relevance)} captions", _format_recall(relevance), "", ""
    yield from _measure_latency("pictures, on those clips", cache, queries[:TIMED_CALL_COUNT], "pictures")


def measure_latency(inputs: Inputs) -> Iterator[Row]:
    for line_count in (MOVIE_LINE_COUNT, LARGE_CACHE_LINES):
        cache, queries = build_synthetic_cache(inputs, line_count)
        yield from _measure_latency(f"words, {line_count:,} lines", cache, queries, "words")


def measure_latency_at_scale(inputs: Inputs) -> Iterator[Row]:
    line_count = 10 * LARGE_CACHE_LINES
    cache, queries = build_synthetic_cache(inputs, line_count, has_story_shards=False)
    yield from _measure_latency(f"words, {line_count:,} lines", cache, queries, "words")


def read_movieqa_questions(inputs: Inputs) -> list[dict]:
    assert inputs.movieqa
    return json.loads((inputs.movieqa / "data/qa.json").read_bytes())


def build_plot_cache(inputs: Inputs) -> Path:
    """Return a cache of MovieQA's plots. Search uses no word vectors, so a tiny file of them avoids their training."""
    assert inputs.movieqa
    cache = inputs.scratch_directory / "plots-cache"
    if cache.exists():
        return cache
    data_directory = inputs.scratch_directory / "plots"
    shutil.copytree(inputs.movieqa / "story/split_plot", data_directory / "story/split_plot")
    (data_directory / "data").mkdir()
    (data_directory / "data/qa.json").write_text(json.dumps(read_movieqa_questions(inputs)[:1]))
    vectors_path = data_directory / "vectors.txt"
    vectors_path.write_text("a 1 0\nthe 0 1\n")
    assert index(data_directory, cache, vectors=vectors_path).ok
    return cache


def build_synthetic_cache(inputs: Inputs, line_count: int, has_story_shards: bool = True) -> tuple[Path, list[str]]:
    """Return a cache of at least `line_count` lines of Zipf-distributed English words, and queries like them.

    Encoding the lines would take hours, so their embeddings are random. Queries use the real encoder.
    """
    cache = inputs.scratch_directory / f"lines-{line_count}"
    encoder_directory = fetch_model("--encoder", ENCODER)
    rng = np.random.default_rng(0)
    tokens = (encoder_directory / "vocab.txt").read_text().split()
    words = np.array([token for token in tokens if token.isascii() and token.isalpha() and len(token) > 1])
    zipf_weights = 1 / np.arange(1, len(words) + 1)

    def sample_sentences(count: int) -> list[str]:
        samples = rng.choice(words, (count, WORDS_PER_LINE), p=zipf_weights / zipf_weights.sum())
        return [" ".join(sentence_words) for sentence_words in samples.tolist()]

    queries = sample_sentences(QUERY_COUNT)
    if cache.exists():
        return cache, queries
    settings = Settings(encoder=ENCODER, encoder_digest=compute_weights_digest(encoder_directory), searchable=True)
    manifest = Manifest(settings)

    def register_shard(name: str) -> ShardWriter:
        manifest.shards[name] = name
        return ShardWriter(cache / name, cache, name, {}, cache)

    def generate_movie(key: str) -> IndexedStory:
        start_times = LINE_INTERVAL_SECONDS * np.arange(MOVIE_LINE_COUNT)
        end_times = start_times + LINE_DURATION_SECONDS
        story = Story(sample_sentences(MOVIE_LINE_COUNT), start_times.tolist(), end_times.tolist())
        embeddings = rng.random((MOVIE_LINE_COUNT, EMBEDDING_DIMENSION), np.float32) - 0.5
        story_metadata = {"subtitles": {"has_words": True, "lines": MOVIE_LINE_COUNT}}
        manifest.movies[key] = MovieEntry(origin=0, name=key, split="train", stories=story_metadata, video_digests={})
        if has_story_shards:
            with register_shard(get_text_shard("subtitles", key)).open_shard() as shard:
                write_story(shard, story)
            with register_shard(get_encoded_shard("subtitles", key)).open_shard() as shard:
                write_strings(shard, "texts", story.lines)
                shard["vectors"] = embeddings.astype(np.float16)
        return key, "subtitles", story, dict(zip(story.lines, embeddings, strict=True))

    movie_count = math.ceil(line_count / MOVIE_LINE_COUNT)
    stories = (generate_movie(f"movie{movie_index:04}") for movie_index in range(movie_count))
    with register_shard(SEARCH_SHARD).open_shard() as shard:
        WordIndex.build(stories, None).write(shard)
    (cache / MANIFEST_FILE).write_bytes(manifest.to_json())
    return cache, queries


def time_torch_import() -> float:
    return _time_process([sys.executable, "-c", "import torch"])


def time_warm_calls[T](function: Callable[[T], object], arguments: Sequence[T]) -> float:
    """Return the median duration of `function` in seconds. The first of `arguments` is a warm-up."""
    durations = []
    for argument in arguments:
        start_time = time.perf_counter()
        function(argument)
        durations.append(time.perf_counter() - start_time)
    return median(durations[1:])


def _time_process(command: Sequence[object]) -> float:
    return min(run_command(command).seconds for _ in range(PROCESS_REPETITIONS))


def _measure_latency(name: str, cache: Path, queries: list[str], within: str) -> Iterator[Row]:
    command = [*CLI_COMMAND, "search", "--cache", cache, "--in", within]
    torch_seconds = time_torch_import()
    cold_seconds = _time_process([*command, queries[0]])
    label = f"search of {name}: whole process, against `import torch`"
    yield label, f"{cold_seconds:.2f} s", f"{torch_seconds:.2f} s", f"{torch_seconds / cold_seconds:.1f}×"

    query_file = cache.parent / "queries.txt"
    query_file.write_text("\n".join(queries))
    batch_cost = run_command([*command, "--queries", query_file], watch_memory=True)
    query_seconds = (batch_cost.seconds - cold_seconds) / (len(queries) - 1)
    yield "each further query of --queries", f"{1000 * query_seconds:.0f} ms", "", ""

    call_seconds = time_warm_calls(lambda query: search(query, cache, within=within), queries[:TIMED_CALL_COUNT])
    yield "each further call in Python", f"{1000 * call_seconds:.0f} ms", "", ""
    yield "peak memory, with the mapped index", f"{batch_cost.gigabytes:.2f} GB", "", ""


def _format_recall(relevance: list[list[bool]]) -> str:
    """Return recall at 1 and at 5. `relevance` tells, for each query, whether each of its hits is relevant."""
    recall_at_1 = fmean(any(is_relevant[:1]) for is_relevant in relevance)
    recall_at_5 = fmean(any(is_relevant) for is_relevant in relevance)
    return f"{recall_at_1:.1%} first, {recall_at_5:.1%} among five"
