"""The paper's RWMN against its equations, and its `paper-adam` recipe."""

import random
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cosine_similarity

from model.networks.paper.rwmn import PAPER_READ, PAPER_WRITE, PaperRWMN, scale_layers
from model.reporting.paper_tables import TABLE_4
from model.train import train
from model.training.record import read_record
from pipeline.extract import extract
from tests.inputs import format_srt, write_file
from tests.model.reference import assert_outputs_and_gradients_close, perturb_parameters, run_paper_rwmn

TOPICS = ["horse", "violin", "letter", "lamp", "map"]


def assert_matches_reference(model, line_count, device="cpu"):
    perturb_parameters(model.to(device), 0.01)
    story = torch.randn(line_count, model.project.in_features).to(device)
    question = torch.randn(3, model.embed.in_features).to(device)
    answers = torch.randn(3, 5, model.embed.in_features).to(device)
    with torch.backends.cudnn.flags(allow_tf32=False):
        actual = model(story, question, answers)
        assert_outputs_and_gradients_close(model, actual, run_paper_rwmn(model, story, question, answers))


def test_matches_reference_at_the_papers_size(device):
    line_count = 211
    torch.manual_seed(line_count)
    model = PaperRWMN(4096, 300, [PAPER_WRITE], [PAPER_READ], query_memory=True, tuned=False)
    assert_matches_reference(model, line_count, device)


@pytest.mark.parametrize("query_memory", [True, False])
@pytest.mark.parametrize(("write", "read"), [row[:2] for row in TABLE_4])
def test_every_architecture_of_table_4_matches_reference(write, read, query_memory):
    for line_count, width in ((1, 8), (130, 11)):
        torch.manual_seed(line_count)
        assert_matches_reference(PaperRWMN(20, width, write, read, query_memory, tuned=False), line_count)


def test_tuned_model_matches_reference():
    torch.manual_seed(0)
    assert_matches_reference(PaperRWMN(11, 11, [[4, 3, 3]], [PAPER_READ], query_memory=True, tuned=True), 20)


@pytest.mark.parametrize("width", [23, 24])
def test_tuned_write_network_initially_copies_the_story(width):
    torch.manual_seed(0)
    model = PaperRWMN(width, width, [[1, 1, 3]], [], query_memory=False, tuned=True)
    story = torch.randn(10, width)
    memory = model.write_memory(story)[..., 0]  # (d, channels, lines)
    assert cosine_similarity(memory, story.relu().T[:, None], dim=0).min() > 0.95


@pytest.mark.parametrize(
    ("line_count", "expected"),
    [
        (5, ([1, 1, 3], [1, 1, 3])),
        (312, ([8, 6, 3], PAPER_READ)),
        (1558, (PAPER_WRITE, PAPER_READ)),
        (9000, (PAPER_WRITE, PAPER_READ)),
    ],
)
def test_write_stride_scales_with_story_length(line_count, expected):
    assert scale_layers(line_count) == expected


def create_topic_cache(movie_count):
    """Extract movies that each repeat one of `TOPICS`. The question asks which, so only the story can answer it."""
    rng = random.Random(0)
    questions = []
    for movie_index in range(movie_count):
        key = f"movie{movie_index}"
        answer = movie_index % len(TOPICS)
        cues = [(2 * index, 2 * index + 1, f"{TOPICS[answer]} {rng.getrandbits(32):x}") for index in range(4)]
        write_file(Path(f"data/{key}.srt"), format_srt(cues))
        split = "val" if movie_index % 4 == 3 else "train"
        questions.append({"movie": key, "question": "Topic?", "answers": TOPICS, "answer": answer, "split": split})
    write_file(Path("data/qa.json"), questions)
    vectors = [" ".join([word, *(f"{rng.gauss():.2f}" for _ in range(32))]) for word in [*TOPICS, "topic"]]
    assert extract("data", "features", vectors=write_file(Path("vectors.txt"), "\n".join(vectors))).ok
    return Path("features")


def test_paper_adam_learns_to_answer_from_the_story():
    result = train(create_topic_cache(40), model=PaperRWMN, recipe="paper-adam", epochs=15, out="run")
    assert result.accuracy >= 90
    assert max(result.controls.values()) < 45
    assert read_record(Path("run")).training["optimizer"] == "adam"
