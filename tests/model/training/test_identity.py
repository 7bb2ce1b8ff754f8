"""A run identifies its pretrained models and its code by digest, and trains with its own class's recipe."""

import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from model.answer import ask
from model.base import Recipe
from model.evaluate import evaluate
from model.networks.dmn import DMN
from model.networks.matcher import Matcher
from model.networks.paper.dmn import PaperDMN
from model.networks.paper.rwmn import PaperRWMN
from model.networks.rwmn import RWMN
from model.train import train
from model.training.record import read_record, serialize_fields
from pipeline.encoders.hub import compute_weights_digest
from pipeline.encoders.image_text import embed_texts
from pipeline.errors import RwmnError
from pipeline.extract import extract
from tests.inputs import write_file
from tests.model.conftest import create_text_cache
from tests.pretrained import WORDS, write_encoder, write_image_text, write_language_model

QUESTION = ("m5", "Who hides the key?", ["Ann", "Bob"])
MODEL_SOURCE = """
import importlib
from model.base import Model
from package import layers

dynamic = importlib.import_module("dyna" + "mic")

class Mine(Model):
    def forward(self, story, question, choices):
        import lazy
        return choices.sum(2)

    def get_learned_scalars(self):
        return {"scale": layers.SCALE}
"""


@pytest.fixture
def small_cache():
    """The cache `features` of eight text-only movies."""
    stories = {f"m{n}": [" ".join(WORDS[n + row : n + row + 3]) for row in (0, 9, 18)] for n in range(8)}
    create_text_cache(Path("movies"), stories, lambda key: "train" if key < "m5" else "val")


def write_model_files(directory):
    write_file(directory / "package/__init__.py", "")
    write_file(directory / "package/layers.py", "from .constants import SCALE\n")
    write_file(directory / "package/constants.py", "SCALE = 1\n")
    for name in ("lazy", "dynamic", "unrelated"):
        write_file(directory / f"{name}.py", f"# {name}\n")
    return f"{write_file(directory / 'mine.py', MODEL_SOURCE)}:Mine"


def downgrade_to_format_2(run_directory):
    path = Path(run_directory, "run.json")
    record = json.loads(path.read_text())
    for name in ("encoder_digest", "reader_digest", "reader_directory", "imports", "network"):
        del record[name]
    if "input_kind" in record["settings"]:
        record["settings"]["reads"] = record["settings"].pop("input_kind")
    path.write_text(json.dumps(record | {"format": 2}))


def predict_probability():
    return ask("run", *QUESTION).answers[0].probability


@pytest.mark.parametrize(
    ("base", "recipe_name"),
    [
        (RWMN, "default"),
        (PaperRWMN, "paper"),
        (DMN, "default"),
        (PaperDMN, "paper"),
        (Matcher, "default"),
    ],
)
def test_a_subclass_trains_with_its_own_recipe(small_cache, base, recipe_name):
    recipe = Recipe(learning_rate=0.123, batch=7, epochs=1)
    train(model=type("Mine", (base,), {"recipes": {recipe_name: recipe}}), recipe=recipe_name, out="run")
    assert read_record(Path("run")).training.items() >= serialize_fields(recipe).items()


@pytest.mark.parametrize("base", [RWMN, DMN])
def test_a_subclass_trains_and_answers_with_its_own_forward(small_cache, base):
    class Constant(base):
        def forward(self, *inputs):
            return 0 * super().forward(*inputs)

    train(model=Constant, epochs=1, out="run")
    assert read_record(Path("run")).folds[0].histories[0][1]["loss"] == pytest.approx(math.log(2))
    assert ask("run", *QUESTION, model=Constant).answers[0].probability == 0.5


@pytest.mark.parametrize(("base", "paper_base"), [(RWMN, PaperRWMN), (DMN, PaperDMN)])
def test_a_stored_subclass_of_the_papers_network_names_its_new_base_class(small_cache, base, paper_base):
    paper_class = type("Mine", (paper_base,), {})
    result = train(model=paper_class, recipe="paper", epochs=0, out="run")
    downgrade_to_format_2("run")
    with pytest.raises(RwmnError, match=f"now .*{paper_base.__name__}. Make that the base class"):
        evaluate("run", model=type("Mine", (base,), {}))
    assert evaluate("run", model=paper_class).accuracy == result.accuracy


def test_renamed_fields_keep_their_keys_in_run_json(small_cache):
    train(model="matcher", epochs=0, out="run")
    stored = json.loads(Path("run/run.json").read_text())
    assert stored["training"].items() >= {"average": 0.95, "clip": None, "smoothing": 0.0, "enough": 100.0}.items()
    assert stored["folds"][0]["fitted"] == read_record(Path("run")).folds[0].training_keys
    assert stored["folds"][0]["stopped"] == read_record(Path("run")).folds[0].validation_keys


def test_top_facts_0_keeps_every_fact(small_cache):
    for top_facts in (0, 1000):
        train(model="dmn+", top_facts=top_facts, epochs=1, out=f"run{top_facts}")
    assert read_record(Path("run0")).settings["top_facts"] == 0
    assert ask("run0", *QUESTION).answers == ask("run1000", *QUESTION).answers


@pytest.mark.parametrize("name", ["package/constants.py", "lazy.py", "dynamic.py"])
def test_an_edit_to_an_imported_module_is_detected(small_cache, name):
    model = write_model_files(Path("code"))
    train(model=model, out="run")
    write_file(Path("code/unrelated.py"), "# edited\n")
    assert evaluate("run", model=model).notes == []
    train(model=model, out="run")
    write_file(Path("code", name), "SCALE = 20\n")
    result = evaluate("run", model=model)
    assert result.notes == [f"{Path('code', name).resolve()} has changed since the run was trained"]
    assert result.learned["scale"] == (20 if "constants" in name else 1)
    with pytest.raises(RwmnError, match="other settings"):
        train(model=model, out="run")


def test_two_models_import_different_modules_with_the_same_name(small_cache):
    first = write_model_files(Path("first"))
    second = write_model_files(Path("second"))
    write_file(Path("second/package/constants.py"), "SCALE = 2\n")
    assert [train(model=model).learned["scale"] for model in (first, second, first)] == [1, 2, 1]


def test_the_reader_is_identified_by_its_weights(small_cache, monkeypatch):
    write_language_model(Path("reader"), "gpt2")
    flags = {"model": "reader", "epochs": 1, "out": "run"}
    trained = train(reader="reader", **flags)
    expected = predict_probability()
    with monkeypatch.context() as patch:
        patch.chdir("movies")
        assert evaluate("../run").notes == trained.notes

    Path("reader").rename("moved")
    assert "no longer exists" in evaluate("run").notes[-1]
    write_language_model(Path("reader"), "gpt2", seed=3)
    result = evaluate("run")
    assert result.accuracy == trained.accuracy
    assert result.controls == trained.controls
    assert "other weights" in result.notes[-1]
    with pytest.raises(RwmnError, match="other settings"):
        train(reader="reader", **flags)

    shutil.rmtree(".reader-scores")
    for reader in (None, "reader"):
        with pytest.raises(RwmnError, match="other weights"):
            evaluate("run", reader=reader)
    assert ask("run", *QUESTION, reader="moved").answers[0].probability == pytest.approx(expected)
    assert train(reader="moved", **flags).accuracy == trained.accuracy


def test_the_encoder_is_identified_by_its_weights(small_cache):
    extract(None, encoder=write_encoder(Path("encoder")))
    train(model="rwmn", epochs=1, out="run")
    expected = predict_probability()
    extract(None, encoder=Path("encoder").rename("moved"))
    assert predict_probability() == expected
    write_encoder(Path("moved"), seed=1)
    with pytest.raises(RwmnError, match="other weights"):
        predict_probability()
    extract(None)
    with pytest.raises(RwmnError, match="needs --encoder with the weights"):
        evaluate("run")


@pytest.mark.parametrize("is_format_2", [False, True])
def test_a_run_trained_without_prompts_keeps_its_answers(small_cache, is_format_2):
    extract(None, encoder=write_encoder(Path("encoder")))
    train(model="rwmn", epochs=1, out="run")
    expected = predict_probability()
    if is_format_2:
        downgrade_to_format_2("run")
    write_file(Path("encoder/config_sentence_transformers.json"), {"prompts": {"query": "ship ", "document": "dawn "}})
    assert extract(None).stages["encode"].computed
    assert predict_probability() == pytest.approx(expected, abs=1e-3)


def test_new_choices_need_the_image_text_weights_of_the_cache(tmp_path):
    directory = write_image_text(tmp_path / "siglip")
    expected = compute_weights_digest(directory)
    assert embed_texts(str(directory), ["ann"], expected).shape == (1, 16)
    with pytest.raises(RwmnError, match="--device cuda:99"):
        embed_texts(str(directory), ["ann"], expected, "cuda:99")
    write_image_text(directory, seed=1)
    with pytest.raises(RwmnError, match="other weights"):
        embed_texts(str(directory), ["ann"], expected)


def test_importing_models_sets_no_allocator_option_and_needs_no_int8_operator():
    program = (
        "import torch, pipeline.runtime.allocator as allocator\n"
        "allocator.retain_freed_memory = None\n"
        "torch.ops.onednn = None\n"
        "import model.train, model.networks.rwmn, model.networks.dmn\n"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", program], env=environment, check=False).returncode == 0
