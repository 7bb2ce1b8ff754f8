import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from model.compare import compare
from model.train import train
from pipeline.errors import RwmnError
from pipeline.extract import extract
from tests.inputs import write_file
from tests.model.conftest import create_text_cache

SPECIAL_CHARACTER_NAME = "=[a_b] 5% & {é} \\ß 日本 #$^~\x1b"
ROUNDING_TOLERANCE = 0.011  # accuracies are rounded to two decimals


@pytest.fixture(scope="module")
def trained_runs(synthetic_movieqa, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    models = ("sscb", "longest", "question-only")
    results = {
        model: train(synthetic_movieqa / "features", model=model, task="plot", out=directory / model)
        for model in models
    }
    return directory, results


@pytest.fixture
def results(trained_runs):
    """The result of each model. Its run is copied to the working directory, under the model's name."""
    directory, results_by_model = trained_runs
    shutil.copytree(directory, ".", dirs_exist_ok=True)
    return results_by_model


def read_csv_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_pairs_are_bonferroni_corrected(results):
    comparison = compare(list(results))
    assert [row.accuracy for row in comparison.runs] == [result.accuracy for result in results.values()]
    assert [row.interval for row in comparison.runs] == [result.interval for result in results.values()]

    [uncorrected] = compare(["sscb", "longest"]).pairs
    corrected = comparison.pairs[0]
    expected_difference = results["sscb"].accuracy - results["longest"].accuracy
    assert uncorrected.difference == pytest.approx(expected_difference, abs=ROUNDING_TOLERANCE)
    assert corrected.p == pytest.approx(3 * uncorrected.p)
    assert 0 < corrected.interval[0] < uncorrected.interval[0]
    assert corrected.verdict == "sscb is better"
    assert comparison.pairs[2].verdict == "no clear difference"


def test_run_without_stored_outcomes_is_evaluated_again(results):
    expected = compare(["sscb", "longest"])
    next(Path("sscb").glob("scored-*")).unlink()
    assert compare(["sscb", "longest"]) == expected


def test_runs_on_different_questions_are_rejected(results, synthetic_movieqa):
    train(synthetic_movieqa / "features", model="longest", folds=2, out="folds")
    with pytest.raises(RwmnError, match="different questions.* 35 questions on 7 movies against"):
        compare(["sscb", "folds"])


def test_only_a_non_default_recipe_is_printed(results, synthetic_movieqa):
    train(synthetic_movieqa / "features", model="rwmn", task="plot", recipe="paper", epochs=0, restarts=1, out="other")
    comparison = compare(["sscb", "other"], out="table.csv")
    assert [row.recipe for row in comparison.runs] == ["default", "paper"]
    assert "rwmn (paper recipe)" in str(comparison)
    assert "default" not in str(comparison)
    assert read_csv_rows("table.csv")[1]["note"].startswith("paper recipe")


def test_types_are_question_words_unless_the_file_has_types(tmp_path):
    stories = {f"m{index}": [f"Who is {index}?", f"It is {index}."] for index in range(6)}
    create_text_cache(tmp_path / "movies", stories, lambda key: "train" if key < "m4" else "val")
    runs = [train(model=model).run for model in ("longest", "question-only")]
    comparison = compare(runs, by="type")
    assert list(comparison.by_type) == ["what"]
    assert comparison.pairs[0].p is None
    assert "too few movies to tell" in str(comparison)

    questions = json.loads(Path("movies/qa.json").read_text())
    for index, question in enumerate(questions):
        question["type"] = "cause" if index % 2 else "fact"
    write_file(Path("movies/qa.json"), questions)
    extract("movies")
    comparison = compare([runs[0], train(model="longest", seed=1).run], by="type")
    question_counts = {name: table.runs[0].questions for name, table in comparison.by_type.items()}
    assert question_counts == {"cause": 2, "fact": 2}


def test_out_escapes_text_and_overwrites_only_an_earlier_output(results):
    runs = ["sscb", Path("longest").rename(SPECIAL_CHARACTER_NAME)]
    for name in ("table.csv", "table.tex", "table.csv", "table.tex"):
        comparison = compare(runs, by="type", out=name)
    rows = read_csv_rows("table.csv")
    assert rows[1]["run"] == "'" + SPECIAL_CHARACTER_NAME.replace("\x1b", "\\x1b")
    assert rows[2]["row"] == "pair"
    assert float(rows[2]["difference"]) == comparison.pairs[0].difference
    with pytest.raises(RwmnError, match="--force"):
        compare(runs, out=write_file(Path("paper.tex"), "\\documentclass{article}"))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_latex_compiles_standalone_and_as_an_input(results):
    compare(["sscb", Path("longest").rename(SPECIAL_CHARACTER_NAME)], by="type", out="table.tex")
    write_file(Path("paper.tex"), r"\documentclass{article}\begin{document}\input{table}\typeout{AFTER}\end{document}")
    for name in ("table", "paper"):
        log = subprocess.run(["pdflatex", "-halt-on-error", name], stdin=subprocess.DEVNULL, capture_output=True).stdout
        assert Path(f"{name}.pdf").exists(), log
        assert (b"AFTER" in log) == (name == "paper"), log


def test_command_does_not_import_torch(results):
    program = "import sys; sys.modules['torch'] = None; import cli; cli.run()"
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    output = subprocess.check_output([sys.executable, "-c", program, "compare", *results, "--json"], env=environment)
    assert {"a", "b", "difference", "interval", "p"} <= json.loads(output)["pairs"][0].keys()
