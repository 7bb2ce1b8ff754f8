import pytest

from model.answer import ask
from model.train import train
from pipeline.extract import extract
from tests.inputs import format_srt, write_file
from tests.model.run_fixtures import dataset_copy, matcher_run  # noqa: F401

# ruff: noqa: F811


def test_ask_answers_on_a_movie_added_after_training(matcher_run, dataset_copy, cli):
    cues = [(60 * index, 60 * index + 2, "Well, nobody knows.") for index in range(30)]
    cues[3] = (180, 182, "So Ann has the map.")
    cues[20] = (1200, 1202.5, "So Zorblat has the trombone.")
    write_file(dataset_copy / "data/story/subtt/new.srt", format_srt(cues))
    extract(dataset_copy / "data", dataset_copy / "features")
    arguments = ["ask", matcher_run, "--cache", dataset_copy / "features", "--movie", "new", "Who has the trombone?"]

    reply = cli(*arguments, "--answer", "Ann", "--answer", "", "--answer", "Zorblat", "--json")
    probabilities = [answer["probability"] for answer in reply["answers"]]
    assert reply["best"] == 2
    assert probabilities[1] == 0
    assert sum(probabilities) == pytest.approx(1)

    first_line = cli(*arguments).splitlines()[0]
    assert first_line.split(maxsplit=1) == ["0:20:00.0-0:20:02.5", "So Zorblat has the trombone."]


@pytest.mark.parametrize(("model", "pass_count"), [("rwmn", 0), ("sscb", 0), ("memn2n", 3), ("dmn+", 3)])
def test_every_story_model_returns_its_attended_lines(synthetic_movieqa, model, pass_count):
    train(synthetic_movieqa / "features", model=model, epochs=0, out="run")
    for choices in ([], ["Ann", "Bob"]):
        reply = ask("run", "tt03", "Who has the key?", choices)
        assert len(reply.lines) == 5
        assert len(reply.passes) == pass_count
        assert all(line.start == 3 * line.number for line in reply.lines)


@pytest.mark.parametrize(
    ("question", "choices", "has_lines"),
    [
        ("Qjx vrrp?", ["zzqx", "wvvk"], False),
        ("Who has the qjx?", ["Ann", "Bob", "Cleo"], False),
        ("Who was it?", [], False),
        ("Who has the key?", ["zzqx", "wvvk wvvk"], True),
    ],
)
def test_run_abstains_without_evidence(matcher_run, question, choices, has_lines):
    reply = ask(matcher_run, "tt03", question, choices)
    assert reply.best is None
    assert bool(reply.lines) == has_lines
    assert "No evidence" in str(reply)
    assert [choice.probability for choice in reply.answers] == [1 / len(choices) for _ in choices]
