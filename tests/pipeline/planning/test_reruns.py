"""A rerun computes the minimum, and gives the same cache as a first run."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from pipeline.cache.reader import Cache
from pipeline.errors import RwmnError
from pipeline.extract import extract, status
from pipeline.sample import write_sample
from tests.inputs import assert_same_cache, format_srt, read_arrays, read_directory, write_file, write_video

CACHE = Path("cache")


@pytest.fixture
def rerun(data_directory, fake_backbone, tmp_path):
    """Fill the cache. Each call reruns, checks against a dry run and a new cache, and returns what was computed."""
    assert extract(data_directory, CACHE, **fake_backbone.flags).ok
    assert len(fake_backbone.times) == 18

    def run_again(data=None, reference_datasets=(data_directory,), **flags):
        before = read_directory(CACHE)
        dry_run = extract(data, CACHE, dry_run=True, **flags)
        assert read_directory(CACHE) == before
        fake_backbone.times.clear()
        summary = extract(data, CACHE, **flags)
        assert summary.ok, summary.failures
        computed = {name: sorted(stage.computed) for name, stage in summary.stages.items() if stage.computed}
        assert computed == {name: sorted(stage.computed) for name, stage in dry_run.stages.items() if stage.computed}
        computed |= {"samples": len(fake_backbone.times)} if fake_backbone.times else {}
        shutil.rmtree(reference_cache := tmp_path / "fresh", ignore_errors=True)
        shutil.copytree(CACHE / "vectors", reference_cache / "vectors")
        for directory in reference_datasets:
            assert extract(
                directory, reference_cache, add=True, vectors=Cache(CACHE).settings.vectors, **fake_backbone.flags
            ).ok
        if reference_datasets:
            assert_same_cache(CACHE, reference_cache)
        return computed

    return run_again


def test_nothing_changed(rerun, data_directory):
    for path in data_directory.rglob("*"):
        os.utime(path)
    assert rerun() == rerun(precision="fp32") == {}


def test_add_a_movie(rerun, data_directory):
    splits = status(CACHE).splits
    write_video(data_directory / "delta.mp4", 2, start=50)
    assert rerun() == {"text": ["delta"], "frames": ["delta"], "fuse": ["delta"], "samples": 12}
    assert status(CACHE).splits.items() > splits.items()


def test_add_a_directory(rerun, data_directory, tmp_path):
    more = write_file(tmp_path / "more/delta.srt", format_srt([(1, 2, "New.")])).parent
    with pytest.raises(RwmnError, match="--add"):
        extract(more, CACHE)
    assert rerun(more, (data_directory, more), add=True) == {"text": ["delta"]}
    assert rerun(None, (data_directory, more)) == {} and len(Cache(CACHE).questions) == 1


def test_add_a_question(rerun, tmp_path):
    assert rerun(questions=write_file(tmp_path / "q.csv", "movie,question,a,b,answer\nbeta,When?,Dawn,Dusk,A\n")) == {}
    assert rerun() == {} and [question.movie for question in Cache(CACHE).questions] == ["S01/beta"]


def test_repeated_question_files_are_all_read_and_name_their_splits(rerun, tmp_path):
    header = "movie,question,a,b,answer\n"
    train_file = write_file(tmp_path / "qa_train.csv", f"{header}beta,When?,Dawn,Dusk,A\n")
    val_file = write_file(tmp_path / "qa_val.csv", f"{header}gamma,What?,Words,Music,A\n")
    rerun(questions=[train_file, val_file])
    rerun()
    questions = Cache(CACHE).questions
    assert [(question.movie, question.split) for question in questions] == [("S01/beta", "train"), ("gamma", "val")]


def test_rename_a_movie(rerun, data_directory):
    for suffix in ("mkv", "srt"):
        (data_directory / f"S01/beta.{suffix}").rename(data_directory / f"omega.{suffix}")
    assert rerun() == {"text": ["omega"], "fuse": ["omega"]}


def test_edit_words(rerun, data_directory):
    write_file(data_directory / "alpha.srt", format_srt([(1, 2, "Ann loses the key."), (4, 5, "Bob finds it.")]))
    assert status(CACHE).stages["text"].stale == {"alpha": "its lines changed"}
    assert rerun() == {"text": ["alpha"], "fuse": ["alpha"]}


def test_retime(rerun, data_directory):
    write_file(data_directory / "alpha.srt", format_srt([(1.5, 2.5, "Ann hides the key."), (4, 5, "Bob finds it.")]))
    assert rerun() == {"text": ["alpha"], "frames": ["alpha"], "fuse": ["alpha"], "samples": 3}


def test_all_frames_adds_the_rest(rerun):
    assert rerun(all_frames=True) == {"frames": ["S01/beta", "alpha"], "samples": 66 - 18}


def test_change_vectors(rerun, tmp_path):
    vectors = write_file(
        tmp_path / "glove.txt", "".join(f"{word} {'0.5 ' * 299}{len(word)}\n" for word in ("the", "ship"))
    )
    assert rerun(vectors=vectors) == {
        "vectors": ["file"],
        "text": ["S01/beta", "alpha", "gamma"],
        "fuse": ["S01/beta", "alpha"],
    }


def test_vectors_are_retrained_when_the_source_has_doubled(rerun, data_directory):
    for name in "xyz":
        write_file(data_directory / f"{name}.srt", format_srt([(1, 2, f"More of {name}.")]))
    assert rerun(reference_datasets=(), keep_vectors=True) == {"text": ["x", "y", "z"]}
    computed = rerun(keep_vectors=False)
    assert computed["vectors"] == ["subtitles"] and len(computed["text"]) == 6 and "frames" not in computed


def test_move_the_data_set(rerun, data_directory, tmp_path):
    moved = data_directory.rename(tmp_path / "moved")
    assert rerun(moved, [moved]) == rerun(None, [moved]) == {}


def test_replace_a_video_even_with_an_unchanged_modification_time(rerun, data_directory):
    old_status = (data_directory / "alpha.mp4").stat()
    os.utime(
        write_video(data_directory / "alpha.mp4", 6, start=200), ns=(old_status.st_atime_ns, old_status.st_mtime_ns)
    )
    assert rerun() == {"frames": ["alpha"], "fuse": ["alpha"], "samples": 12}


def test_remove_a_movie(rerun, data_directory):
    (data_directory / "alpha.mp4").unlink()
    assert rerun(reference_datasets=()) == {} and (CACHE / "movie/alpha.h5").exists()
    (data_directory / "alpha.srt").unlink()
    assert (
        rerun(reference_datasets=()) == {}
        and not Cache(CACHE).questions
        and "alpha" not in Cache(CACHE).manifest.movies
    )
    assert (CACHE / "frames/alpha.h5").exists()
    assert rerun(reference_datasets=(), prune=True) == {} and not (CACHE / "frames/alpha.h5").exists()


def test_force_recomputes_the_selected_frames_and_their_dependents(rerun):
    assert rerun(force=True, stages=["frames"], movies=["alpha"]) == {
        "frames": ["alpha"],
        "fuse": ["alpha"],
        "samples": 12,
    }


def test_a_change_that_would_discard_frames_requires_force(rerun):
    before = read_directory(CACHE)
    with pytest.raises(RwmnError, match="--force"):
        extract(None, CACHE, fps=3)
    assert read_directory(CACHE) == before
    assert rerun(reference_datasets=(), fps=3, force=True)["samples"] == 9 and rerun(reference_datasets=()) == {}


def test_a_damaged_shard_is_refused_and_then_repaired(rerun):
    data = bytearray((path := CACHE / "movie/alpha.h5").read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(RwmnError, match="alpha.h5 is damaged.*rwmn-cli features"):
        Cache(CACHE).read_fused("alpha")
    write_file(CACHE / "frames/S01/beta.h5", "")
    assert rerun() == {"frames": ["S01/beta"], "fuse": ["alpha"], "samples": 6}


def test_stages_one_at_a_time(data_directory, fake_backbone, cli):
    assert "--stage text --stage frames" in cli("features", data_directory, "--stage", "fuse", status=1)
    for stage in ("frames", "vectors", "text", "fuse"):
        cli("features", "--stage", stage, "--movie", "alpha", "--weights", fake_backbone.flags["weights"])
    fuse = cli("status", "--json")["stages"]["fuse"]
    assert (fuse["done"], fuse["missing"]) == (["alpha"], ["S01/beta"]) and fuse["bytes"] > 2 * 4096 * 4


def test_an_unreadable_video_fails_alone(data_directory, fake_backbone, cli):
    write_file(data_directory / "alpha.mp4", "junk")
    stages = cli("features", data_directory, "--weights", fake_backbone.flags["weights"], "--json", status=1)["stages"]
    assert "alpha.mp4" in stages["frames"]["failed"]["alpha"] and stages["fuse"]["computed"] == ["S01/beta"]
    assert "alpha.mp4" in cli("status")


def test_bad_input_leaves_the_cache_as_it_was(rerun, data_directory, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *names: None)
    before = read_directory(CACHE)
    assert "no such directory" in cli("features", "absent", "--cache", CACHE, status=1)
    assert "unknown layout" in cli(
        "features", write_file(tmp_path / "notes/a.txt", "").parent, "--cache", CACHE, status=1
    )
    assert "--weights FILE" in cli("features", "--cache", CACHE, "--backbone", "resnet101", "--force", status=1)
    write_file(data_directory / "qa.json", '[{"movie": ')
    assert "qa.json: not valid JSON" in cli("features", "--cache", CACHE, status=1)
    assert read_directory(CACHE) == before
    assert "the cache is empty" in cli("train", "--cache", "empty", status=1) and not Path("empty").exists()


def test_real_data_replaces_the_sample_and_its_settings(data_directory, fake_backbone, tmp_path):
    extract(write_sample(tmp_path / "sample", movies=2), CACHE, fps=3, **fake_backbone.flags)
    assert Cache(CACHE).settings.backbone == "resnet50"
    extract(data_directory, CACHE, **fake_backbone.flags)
    assert (Cache(CACHE).settings.backbone, Cache(CACHE).settings.fps) == ("resnet152", 6)
    assert not list(CACHE.rglob("tt9*")) and "ship" in read_arrays(CACHE / "vectors/subtitles.h5")["words"]
    with pytest.raises(RwmnError, match="separate --cache"):
        extract(tmp_path / "sample", CACHE)


def test_a_newer_format_is_refused(rerun):
    write_file(CACHE / "manifest.json", json.loads((CACHE / "manifest.json").read_text()) | {"format": sys.maxsize})
    with pytest.raises(RwmnError, match="newer"):
        extract(None, CACHE)
