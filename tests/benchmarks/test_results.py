from pathlib import Path

from click.testing import CliRunner

from benchmarks.results import main
from model.evaluate import evaluate
from tests.inputs import write_file
from tests.model.conftest import synthetic_movieqa  # noqa: F401

# ruff: noqa: F811


def test_command_updates_only_the_selected_rows(synthetic_movieqa):
    table = "| a |\n|---|\n| `sscb` | plot | stale |\n| `rwmn` | plot | unchanged |"
    page = write_file(Path("results.md"), f"Before.\n<!-- table: movieqa -->\n{table}\n<!-- end -->\nAfter.\n")
    arguments = ["--movieqa", str(synthetic_movieqa / "features"), "--model", "sscb", "--page", str(page)]
    assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == 0

    text = page.read_text()
    accuracy = evaluate("runs/results/movieqa/sscb-plot").accuracy
    assert text.startswith("Before.\n<!--")
    assert text.endswith("-->\nAfter.\n")
    assert "stale" not in text
    assert "| unchanged |" in text
    assert f"| `sscb` | plot | {accuracy:.1f} (" in text
    assert text.count("`sscb`") == 2
