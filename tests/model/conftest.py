import random
from pathlib import Path

import pytest
import torch

from model.data.batching import create_batcher
from model.data.context import TensorCache
from model.train import train
from model.training.averaging import MovingAverage
from model.training.runs import Run
from pipeline.extract import extract
from tests.inputs import format_srt, write_file

NAMES = "Ann Bob Cleo Dev Eve".split()
OBJECTS = "key lamp violin letter horse map".split()
MOVIE_COUNT = 30
LINES_PER_FACT = 8  # the fact, and then filler
VECTOR_WIDTH = 24


def assert_no_device_sync(cache, **flags):
    """Assert that a training step reads no value back to the host, which would synchronize a GPU.

    Tensors on torch's meta device have no values, so such a read raises.
    """
    meta_device = torch.device("meta")
    run = Run.load(train(cache, epochs=0, restarts=1, **flags).run)
    model = run.create_model(0).to(meta_device)
    batcher = create_batcher(run.corpus, TensorCache(device=meta_device), run.corpus.get_labelled_questions("train"))
    group = batcher.create_groups(batcher.questions)[0]
    batch = batcher.load_group(model, group).select_rows(torch.arange(4), meta_device)
    loss = model.compute_loss(batch)
    (loss.cross_entropy + loss.auxiliary).backward()
    assert any(parameter.grad is not None and parameter.grad.is_meta for parameter in model.parameters())
    average = MovingAverage(model, decay=0.9)
    for step_index in range(2):
        average.update(step_index)


def write_subtitles(path, lines, interval):
    """Write one cue every `interval` seconds, with a gap of one second between cues."""
    cues = [(interval * index, interval * (index + 1) - 1, line) for index, line in enumerate(lines)]
    write_file(path, format_srt(cues))


def get_movie_split(movie_index):
    if movie_index == MOVIE_COUNT - 1:
        return "test"
    return "val" if movie_index % 4 == 3 else "train"


def write_synthetic_movie(directory, movie_index):
    """Write a movie's four stories, which state who has which object, and return questions that need the story."""
    generator = random.Random(movie_index)
    facts = list(zip(generator.sample(NAMES, 5), generator.sample(OBJECTS, 5), strict=True))
    lines = []
    for name, object_name in facts:
        lines.append(f"So {name} has the {object_name}.")
        lines += ["Well, nobody knows."] * (LINES_PER_FACT - 1)
    key = f"tt{movie_index:02}"
    split = get_movie_split(movie_index)
    write_subtitles(directory / f"story/subtt/{key}.srt", lines, interval=3)
    write_subtitles(directory / f"story/dvs/{key}.dvs", lines[::2], interval=3)
    write_file(directory / f"story/script/{key}.script", "\n".join(lines))
    write_file(directory / f"story/split_plot/{key}.split.wiki", "\n".join(lines[::LINES_PER_FACT]))
    return [
        {
            "qid": f"{split}:{len(facts) * movie_index + fact_index}",
            "imdb_key": key,
            "question": f"Who has the {object_name}?",
            "answers": NAMES,
            "correct_index": None if split == "test" else NAMES.index(name),
            "plot_alignment": [fact_index],
        }
        for fact_index, (name, object_name) in enumerate(facts)
    ]


def create_text_cache(directory, stories, get_split):
    """Write `stories`, by key, as text-only movies with two questions each, and extract the cache `features`."""
    for key, lines in stories.items():
        write_subtitles(directory / f"{key}.srt", lines, interval=2)
    questions = [
        {"movie": key, "question": "What is said?", "answers": [line, "nothing"], "answer": 0, "split": get_split(key)}
        for key, lines in stories.items()
        for line in lines[:2]
    ]
    write_file(directory / "qa.json", questions)
    vectors_file = write_file(Path("vectors.txt"), "said 1 2\nnothing 2 1\n")
    assert extract(directory, "features", vectors=vectors_file).ok


def write_random_vectors(path, words):
    generator = random.Random(0)
    lines = []
    for word in words:
        components = [str(round(generator.gauss(0, 1), 2)) for _ in range(VECTOR_WIDTH)]
        lines.append(f"{word} {' '.join(components)}\n")
    return write_file(path, "".join(lines))


@pytest.fixture(scope="session")
def synthetic_movieqa(tmp_path_factory):
    """A directory with a data set in MovieQA's layout, `data`, and its cache, `features`. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("movieqa")
    questions = []
    for movie_index in range(MOVIE_COUNT):
        questions += write_synthetic_movie(directory / "data", movie_index)
    write_file(directory / "data/data/qa.json", questions)
    vectors_file = write_random_vectors(directory / "vectors.txt", NAMES + OBJECTS)
    assert extract(directory / "data", directory / "features", vectors=vectors_file).ok
    return directory


@pytest.fixture
def text_cache(synthetic_movieqa):
    """The path of the read-only cache of the synthetic MovieQA data set."""
    return synthetic_movieqa / "features"
