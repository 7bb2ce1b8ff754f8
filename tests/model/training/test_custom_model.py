"""A model in a user's file works with every command, and loading a run never executes its code."""

from pathlib import Path

import pytest
import torch

from model.answer import ask, predict
from model.base import Model
from model.compare import compare
from model.evaluate import evaluate
from model.report import report
from model.train import train
from model.training.record import read_record
from pipeline.errors import RwmnError
from tests.inputs import write_file

SOURCE = """
import torch
from model.base import Model

open("executed", "a").write("x")


class Mine(Model):
    @classmethod
    def configure(cls, corpus, movies, recipe):
        return {"movies": list(movies)}

    def __init__(self, movies):
        super().__init__()
        self.first = self.tied = torch.nn.Linear(24, 24)

    def forward(self, story, question, choices):
        return torch.einsum("bd,bcd->bc", self.first(question), choices)
"""


def test_a_file_named_model_py_works_with_every_command(text_cache):
    spec = f"{write_file(Path('model.py'), SOURCE)}:Mine"
    result = train(text_cache, model=spec, folds=2, epochs=1)
    assert result.run == "runs/Mine-subtitles"
    assert result.model == "model.py:Mine"
    assert len(result.controls) == 3
    record = read_record(Path(result.run))
    for fold in record.folds:
        assert (record.settings | fold.settings)["movies"] == sorted(fold.training_keys + fold.validation_keys)

    assert evaluate(result.run, model=spec).accuracy == result.accuracy
    assert ask(result.run, "tt29", "Who has the key?", ["Ann", "Bob"], model=spec).best in (0, 1)
    assert len(predict(result.run, "answers.txt", model=spec)) == 5
    baseline_run = train(text_cache, model="longest", folds=2).run
    assert "model.py:Mine" in report([result.run, baseline_run], "page.html", model=[spec]).read_text()

    # Without `model`, the file is not executed.
    Path("executed").unlink()
    write_file(Path("model.py"), SOURCE + "# edited\n")
    assert compare([result.run, baseline_run]).runs[0].accuracy == result.accuracy
    with pytest.raises(RwmnError, match="Name it again"):
        evaluate(result.run)
    assert not Path("executed").exists()

    # With `model`, edits are detected.
    assert "has changed since" in str(evaluate(result.run, model=spec))
    with pytest.raises(RwmnError, match="other settings"):
        train(text_cache, model=spec, folds=2, epochs=1, out=result.run)
    write_file(Path("model.py"), SOURCE.replace("24, 24", "24, 3"))
    with pytest.raises(RwmnError, match="(?s)model.py.*size mismatch"):
        evaluate(result.run, model=spec)


def test_a_class_object_without_parameters_is_accepted(text_cache):
    class FirstChoice(Model):
        def forward(self, story, question, choices):
            return -torch.arange(5.0).expand(len(question), -1)

    result = train(text_cache, model=FirstChoice)
    assert "nothing to train" in str(result)
    assert set(predict(result.run, "answers.txt", model=FirstChoice).values()) == {0}


@pytest.mark.parametrize(
    ("source", "spec", "message"),
    [
        (SOURCE, "other.py:Mine", "there is no file"),
        (SOURCE, "mine.py", "expected FILE.py:Class"),
        (SOURCE, "mine.py:Yours", "has no class Yours"),
        (SOURCE, "mine.py:torch", "expected a subclass"),
        ("class (", "mine.py:Mine", "mine.py: SyntaxError"),
        (SOURCE.replace("self.first(", "self.second("), "mine.py:Mine", "mine.py, line 18: AttributeError"),
        (SOURCE.replace("->bc", "->b"), "mine.py:Mine", r"forward must return .* \(5, 5\), not \(5,\)"),
    ],
)
def test_errors_name_the_file_and_the_cause(text_cache, source, spec, message):
    write_file(Path("mine.py"), source)
    with pytest.raises(RwmnError, match=message):
        train(text_cache, model=spec)
    assert not list(Path().glob("runs/*"))
