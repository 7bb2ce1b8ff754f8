"""`ask` without a run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from model.answer import ask
from model.reader import transformers_model
from pipeline.errors import RwmnError
from tests.inputs import format_srt, write_file
from tests.model.conftest import NAMES
from tests.pretrained import write_language_model
from tests.searchable import index_movies, indexed_cache  # noqa: F401

# ruff: noqa: F811

FAKE_READER = "fake-reader"


@pytest.fixture
def prompts(monkeypatch, tmp_path):
    """Install a rule-based language model as FAKE_READER, and return the list of the prompts that it receives."""
    received_prompts = []

    class FakeLanguageModel:
        def __init__(self, *_):
            pass

        def compute_log_likelihoods(self, prompt, letters):
            """Prefer the choices that share a sentence with the question's last word."""
            received_prompts.append(prompt)
            passage, question = prompt.split("\n\nQuestion: ")
            topic = re.search(r"(\w+)\?", question)[1]
            relevant_text = " ".join(sentence for sentence in passage.split(".") if topic in sentence)
            choices = re.findall(r"\n[A-Z]\. (.*)", question)
            return np.array([9.0 if choice in relevant_text else 0.0 for choice in choices])

        def generate_answer(self, prompt, prefix):
            received_prompts.append(prompt)
            return "unanswerable" if "colour" in prompt else "under the mat"

    monkeypatch.setattr(transformers_model, "TransformersModel", FakeLanguageModel)
    write_file(tmp_path / FAKE_READER / "model.safetensors", "")
    return received_prompts


def test_ask_retrieves_the_movie_and_returns_the_passage(indexed_cache, prompts, cli):
    flags = ["--cache", indexed_cache, "--reader", FAKE_READER]
    reply = cli("ask", "Where is the key?", *flags, "--json")
    assert reply["movie"] == "S01/harbour"
    assert reply["answer"] == "under the mat"
    assert reply["best"] is None
    assert reply["lines"][0]["start"] == 20
    assert reply["lines"][0]["text"] == "Ann hides the key under the mat."
    passage = " ".join(line["text"] for line in sorted(reply["lines"], key=lambda line: line["start"]))
    assert passage in prompts[-1]

    output = cli("ask", "Who finds the map?", "--answer", "Ann", "--answer", "", "--answer", "Bob", *flags)
    assert re.search(r"0.0% +\n\* +99.8% +Bob\nRead in road", output)
    assert "0:00:10.0-0:00:11.0  Bob finds" in output

    assert ask(None, None, "Whose automobile?", cache=indexed_cache, reader=FAKE_READER).movie == "road"


@pytest.mark.parametrize("movie", [None, "road"])
def test_ask_abstains_without_evidence(indexed_cache, prompts, movie):
    reply = ask(None, movie, "Who won the election?", cache=indexed_cache, reader=FAKE_READER)
    assert reply.movie == movie
    assert reply.answer is None
    assert reply.lines == []
    assert prompts == []
    assert "No evidence" in str(reply)


@pytest.mark.parametrize(("choices", "expected_probabilities"), [([], []), (["pink", "grey"], [0.5, 0.5])])
def test_ask_abstains_if_the_reader_finds_no_answer(indexed_cache, prompts, choices, expected_probabilities):
    reply = ask(None, "road", "What colour is the car?", choices, indexed_cache, reader=FAKE_READER)
    assert reply.lines
    assert reply.answer is None
    assert reply.best is None
    assert "No answer" in str(reply)
    assert [choice.probability for choice in reply.answers] == expected_probabilities


def test_long_story_is_reduced_to_the_relevant_lines(tmp_path, prompts):
    lines = ["Well, nobody knows at all."] * 1000
    lines[700] = "I saw the violin there"
    lines[701] = "and Dev had it."
    write_file(tmp_path / "films/long.srt", format_srt([(index, index + 1, line) for index, line in enumerate(lines)]))
    index_movies(tmp_path, encoder="none")

    reply = ask(None, "long", "Who has the violin?", NAMES, reader=FAKE_READER)
    assert reply.answer == "Dev"
    assert len(prompts[-1].split()) < 200
    assert {line.number for line in reply.lines} >= set(range(695, 706))


@pytest.mark.parametrize("architecture", ["t5", "gpt2"])
def test_encoder_decoder_and_causal_models_answer(indexed_cache, tmp_path, architecture):
    reader = write_language_model(tmp_path / architecture, architecture)
    choices = ["mat", *(f"door {index}" for index in range(30))]
    reply = ask(None, "harbour", "Where is the key?", choices, indexed_cache, reader=reader)
    assert sum(choice.probability for choice in reply.answers) == pytest.approx(1)
    assert reply.answer == choices[reply.best]
    assert ask(None, "harbour", "Where is the key?", cache=indexed_cache, reader=reader).lines


@pytest.mark.parametrize(
    "arguments", [["run"], ["run", "Who?"], ["Who", "is", "it?"], ["Who?", "--movie", "a", "--movie", "b"]]
)
def test_invalid_command_line_is_a_usage_error(cli, arguments):
    Path("run").mkdir()
    cli("ask", *arguments, status=2)


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [({"question": "?"}, "no words"), ({"answers": [" "]}, "empty"), ({"reader": "absent/"}, "absent")],
)
def test_invalid_argument_is_rejected(indexed_cache, prompts, overrides, expected_message):
    arguments = {"question": "Who?", "cache": indexed_cache, "reader": FAKE_READER} | overrides
    with pytest.raises(RwmnError, match=expected_message):
        ask(None, **arguments)


def test_converted_t5_answers_without_torch(indexed_cache, tmp_path):
    reader = str(write_language_model(tmp_path / "t5"))
    question = "Where is the key?"
    choices = ["the key", "the mat"]
    expected = ask(None, None, question, choices, indexed_cache, reader=reader, device="cpu")  # also converts the model
    assert expected.best is not None

    program = "import sys; sys.modules.update(torch=None, transformers=None); import cli; cli.run()"
    flags = [
        *(f"--answer={choice}" for choice in choices),
        "--cache",
        indexed_cache,
        "--reader",
        reader,
        "--device=cpu",
    ]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", program, "ask", question, *flags]
    output = subprocess.check_output(command, env=environment, text=True)
    assert output.strip() == str(expected).strip()
