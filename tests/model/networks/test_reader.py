from pathlib import Path

from model.answer import ask
from model.evaluate import evaluate
from model.networks import reader as reader_network
from model.reader import reader
from model.train import train
from tests.inputs import read_directory
from tests.model.conftest import NAMES
from tests.model.inference.test_ask_reader import FAKE_READER, prompts  # noqa: F401

# ruff: noqa: F811


def test_reader_is_evaluated_with_controls_and_its_scores_are_cached(synthetic_movieqa, prompts, monkeypatch):
    monkeypatch.setattr(reader_network, "CONFIDENCE_THRESHOLD", 2)
    cache = synthetic_movieqa / "features"
    initial_cache_files = read_directory(cache)
    # The untrained matcher is uniform, so the accuracy is the language model's.
    result = train(cache, model="reader", task="plot", reader=FAKE_READER, epochs=0, out="runs/reader")
    assert result.accuracy == 100
    assert max(result.controls.values()) < 50
    prompt_count = len(prompts)
    assert result.questions < prompt_count <= 3 * result.questions + 3  # too few to include the training questions

    reader._load_reader_once.cache_clear()
    reevaluated = evaluate("runs/reader")
    assert reevaluated.accuracy == 100
    assert reevaluated.controls == result.controls
    assert len(prompts) == prompt_count
    assert read_directory(cache) == initial_cache_files
    assert any(Path("runs/.reader-scores").iterdir())

    first_line = (synthetic_movieqa / "data/story/split_plot/tt03.split.wiki").read_text().splitlines()[0]
    _, name, *_, object_name = first_line.removesuffix(".").split()
    reply = ask("runs/reader", "tt03", f"Who has the {object_name}?", NAMES)
    assert NAMES[reply.best] == name
    assert name in reply.lines[0].text
