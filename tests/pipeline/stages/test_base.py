"""A stage is one file and one line in the registry. The stage under test is the example of docs/architecture.md."""

import re
import shutil
from pathlib import Path

import pytest
from distributed import LocalCluster

from pipeline.cache.reader import Cache
from pipeline.stages import STAGES
from tests.inputs import format_srt, read_arrays, write_file

EXAMPLE = re.search(r"```py\n(.*?)```", (Path(__file__).parents[3] / "docs/architecture.md").read_text(), re.S)[1]


@pytest.fixture
def features(tmp_path, monkeypatch, cli):
    """Runs `features` with the example in the registry, and returns what each stage computed."""
    write_file(tmp_path / "titles.py", EXAMPLE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(STAGES, "titles", "titles")
    for name in ("Red Harbour", "Blue Door"):
        write_file(tmp_path / f"films/{name}.srt", format_srt([(1, 2, f"Welcome to {name}.")]))

    def run_features(*arguments):
        stages = cli("features", "films", *arguments, "--json")["stages"]
        return {name: sorted(stage["computed"]) for name, stage in stages.items() if stage["computed"]}

    return run_features


ALL_KEYS = ["Blue Door", "Red Harbour"]


def test_its_story_reaches_later_stages_and_a_rerun_does_nothing(features):
    assert (
        features("--dry-run")
        == features()
        == {"titles": ALL_KEYS, "vectors": ["script", "subtitles"], "text": ALL_KEYS}
    )
    assert Cache("features").read_story("script", "Blue Door").lines == ["This is Blue Door."]
    assert "harbour" in read_arrays("features/vectors/script.h5")["words"]
    assert features() == {}


def test_stage_status_and_version(features, cli, monkeypatch):
    assert features("--stage", "titles", "--movie", "Blue Door") == {"titles": ["Blue Door"]}
    titles = cli("status", "--json")["stages"]["titles"]
    assert (titles["done"], titles["missing"]) == (["Blue Door"], ["Red Harbour"]) and titles["bytes"]
    features()
    import titles

    monkeypatch.setitem(vars(titles.STAGE), "version", 2)
    assert cli("status", "--json")["stages"]["titles"]["stale"] == dict.fromkeys(ALL_KEYS, "the stage changed")
    assert features() == {"titles": ALL_KEYS}  # the story came out the same


def test_it_follows_a_move_and_is_pruned(features):
    features()
    Path("films/more").mkdir()
    shutil.move("films/Blue Door.srt", "films/more")
    assert features() == {"text": ["more/Blue Door"]}
    Path("films/Red Harbour.srt").unlink()
    assert features() == {} and Path("features/titles/Red Harbour.h5").exists()
    assert features("--prune") == {} and not Path("features/titles/Red Harbour.h5").exists()


def test_on_a_cluster(features):
    with LocalCluster(
        n_workers=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None
    ) as cluster:
        assert features("--scheduler", cluster.scheduler_address)["titles"] == ALL_KEYS
        assert any(key.startswith("titles") for key, *_ in cluster.scheduler.transition_log)
    assert Cache("features").read_story("script", "Red Harbour").lines == ["This is Red Harbour."]
