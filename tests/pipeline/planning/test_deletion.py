"""Only files that rwmn wrote are deleted or overwritten, and expensive shards only with --force or --prune."""

import json
import shutil
from pathlib import Path

import pytest

from pipeline.cache.reader import Cache
from pipeline.errors import RwmnError
from pipeline.extract import extract, status
from pipeline.runtime.digests import compute_digest
from pipeline.sample import write_sample
from tests.inputs import format_srt, read_arrays, read_directory, write_file, write_video

CACHE = Path("cache")


@pytest.fixture
def stored_frames(data_directory, fake_backbone):
    assert extract(data_directory, CACHE, **fake_backbone.flags).ok
    fake_backbone.times.clear()
    return read_directory(CACHE / "frames")


@pytest.mark.parametrize(
    "name", ["movie/trip.mp4", "frames/alpha.h5", "questions.jsonl", "manifest.json", "thesis.tex"]
)
def test_a_directory_of_other_files_is_no_cache(data_directory, name):
    write_file(CACHE / name, '{"mine": 1}')
    with pytest.raises(RwmnError, match=Path(name).name):
        extract(data_directory, CACHE)
    assert read_directory(CACHE) == {CACHE / name: b'{"mine": 1}'}


def test_a_cache_without_its_manifest_is_still_one(data_directory, stored_frames, fake_backbone):
    (CACHE / "manifest.json").unlink()
    write_file(CACHE / "README.md", "Notes.")
    assert extract(data_directory, CACHE, **fake_backbone.flags).ok and not fake_backbone.times


def test_user_files_in_a_cache_are_not_deleted(data_directory, fake_backbone, tmp_path):
    extract(write_sample(tmp_path / "sample", movies=2), CACHE, **fake_backbone.flags)
    names = ("movie/trip.mp4", "frames/mine.h5", "vectors/mine.h5", "text/subtitles/gamma.h5", ".scratch/notes.txt")
    user_files = [write_file(CACHE / name, "mine") for name in names]
    extract(data_directory, CACHE, stages=["vectors"], **fake_backbone.flags)
    for _ in range(2):
        assert "gamma.h5 is in the way" in extract(None, CACHE, prune=True, force=True).stages["text"].failed["gamma"]
    assert [path.read_text() for path in user_files] == ["mine"] * 5


def test_the_sample_overwrites_nothing_and_movies_in_its_directory_are_real_data(
    data_directory, fake_backbone, tmp_path
):
    sample = write_sample(tmp_path / "sample", movies=2)
    write_file(sample / "story/subtt/mine.srt", format_srt([(1, 2, "Mine.")]))
    extract(sample, CACHE, **fake_backbone.flags)
    with pytest.raises(RwmnError, match="--add"):
        extract(data_directory, CACHE)
    write_file(sample / "data/qa.json", "[]")
    with pytest.raises(RwmnError, match="qa.json differs from the sample's"):
        write_sample(sample, movies=2)
    assert (sample / "data/qa.json").read_text() == "[]"


def test_a_directory_with_the_same_keys_and_another_video_is_not_a_move(data_directory, stored_frames, tmp_path):
    other = shutil.copytree(data_directory, tmp_path / "other")
    write_video(other / "alpha.mp4", 6, start=300)
    for flags in ({}, {"stages": ["text"]}, {"force": True, "movies": ["gamma"]}):
        with pytest.raises(RwmnError, match="another video called alpha"):
            extract(other, CACHE, **flags)
    assert read_directory(CACHE / "frames") == stored_frames
    assert extract(other, CACHE, force=True, movies=["alpha"]).stages["frames"].computed == ["alpha"]


@pytest.mark.parametrize("flags", [{"movies": ["alpha"]}, {"stages": ["text"]}])
def test_force_must_select_every_shard_that_a_new_setting_discards(stored_frames, flags):
    with pytest.raises(RwmnError, match="would discard"):
        extract(None, CACHE, fps=3, force=True, **flags)
    assert Cache(CACHE).settings.fps == 6


@pytest.mark.parametrize("mount_point", ["a dead link", "an empty directory"])
def test_prune_spares_an_unmounted_drive(data_directory, stored_frames, fake_backbone, tmp_path, mount_point):
    unmounted = (data_directory / "S01").rename(tmp_path / "away")
    season = data_directory / "S01"
    is_link = mount_point == "a dead link"
    if is_link:
        season.symlink_to("/nowhere")
    else:
        season.mkdir()
    for _ in range(2):
        assert "S01/beta" in extract(None, CACHE, prune=True).notes[-1]
    assert read_directory(CACHE / "frames") == stored_frames
    if is_link:
        season.unlink()
    else:
        season.rmdir()
    shutil.copytree(CACHE, "copy")
    assert extract(None, "copy", prune=True).ok and not Path("copy/frames/S01").exists()
    unmounted.rename(data_directory / "S01")
    assert extract(None, CACHE).ok and not fake_backbone.times


def test_a_movie_without_its_video_can_be_renamed(data_directory, stored_frames):
    (data_directory / "alpha.mp4").unlink()
    aside = (data_directory / "alpha.srt").rename("aside.srt")
    extract(None, CACHE)
    aside.rename(data_directory / "omega.srt")
    assert extract(None, CACHE, prune=True).ok and read_arrays(CACHE / "movie/omega.h5")["has_footage"].all()


def test_a_renamed_movie_keeps_its_frames_when_only_its_successor_is_run(data_directory, stored_frames, fake_backbone):
    for suffix in ("mp4", "srt"):
        shutil.copy(data_directory / f"alpha.{suffix}", data_directory / f"omega.{suffix}")
    write_video(data_directory / "alpha.mp4", 6, start=300)
    extract(None, CACHE, movies=["alpha"])
    assert (CACHE / "frames/omega.h5").read_bytes() == stored_frames[CACHE / "frames/alpha.h5"]


def test_a_rename_by_letter_case_on_a_case_insensitive_file_system(
    data_directory, stored_frames, fake_backbone, monkeypatch
):
    unlink = Path.unlink

    def unlink_ignoring_case(path, missing_ok=False):
        for match in path.parent.glob(path.name, case_sensitive=False):
            unlink(match)

    for suffix in ("mp4", "srt"):
        (data_directory / f"alpha.{suffix}").rename(data_directory / f"Alpha.{suffix}")
    monkeypatch.setattr(Path, "unlink", unlink_ignoring_case)
    assert extract(None, CACHE, prune=True).ok and not fake_backbone.times
    assert (CACHE / "frames/Alpha.h5").exists() and (CACHE / "movie/Alpha.h5").exists()


def test_unhashed_videos_get_distinct_placeholder_digests(data_directory):
    shutil.copy(data_directory / "alpha.mp4", data_directory / "copy.mp4")
    extract(data_directory, CACHE, stages=["vectors", "text"])
    alpha, beta, copy = (Cache(CACHE).manifest.movies[key]["video_digests"] for key in ("alpha", "S01/beta", "copy"))
    assert alpha == copy != beta


def test_checkpoints_of_format_1_are_used(data_directory, stored_frames, fake_backbone):
    write_file(CACHE / f".parts/{compute_digest('alpha')}/old.h5", stored_frames[CACHE / "frames/alpha.h5"])
    (CACHE / "frames/alpha.h5").unlink()
    write_file(CACHE / "manifest.json", json.loads((CACHE / "manifest.json").read_text()) | {"format": 1})
    assert extract(None, CACHE).stages["frames"].computed == ["alpha"] and not fake_backbone.times


def test_a_damaged_clip_affects_only_the_lines_that_it_covers(tmp_path, fake_backbone):
    root = tmp_path / "MovieQA"
    clips = [root / f"story/video_clips/tt1/tt1.sf-{first:06}.ef-{first + 47:06}.video.mp4" for first in (0, 24, 96)]
    write_file(clips[0], "junk")
    for clip, start in zip(clips[1:], (1, 4), strict=True):
        write_video(clip, 2, start=start)
    write_file(root / "story/video_clips/tt1/tt1.sf-009000.ef-009047.video.mp4", "beyond the matidx")
    write_file(root / "story/matidx/tt1.matidx", "".join(f"{n} {n / 24:.3f}\n" for n in range(200)))
    write_file(
        root / "story/subtt/tt1.srt",
        format_srt([(0, 0.5, "Only in the bad one."), (1, 2, "In both."), (4, 5, "Last.")]),
    )
    write_file(root / "data/qa.json", [])
    for notes in (extract(root, CACHE, **fake_backbone.flags).notes, status(CACHE).notes):
        assert clips[0].name in "".join(notes) and "sf-009000" in "".join(notes)
    assert read_arrays(CACHE / "movie/tt1.h5")["has_footage"].tolist() == [False, True, True]
    write_video(clips[0], 2)
    fake_backbone.times.clear()
    assert extract(None, CACHE).ok and len(fake_backbone.times) == 3
    frames = read_arrays(CACHE / "frames/tt1.h5")
    assert len(frames["time"]) == 15 and abs(frames["features"][:, 0] - frames["time"]).max() < 0.05


def test_an_added_directory_cannot_reuse_the_key_of_a_removed_movie(data_directory, stored_frames, tmp_path):
    shutil.rmtree(data_directory / "S01")
    extract(None, CACHE)
    write_video(tmp_path / "more/S01/beta.mkv", 2, start=300)
    with pytest.raises(RwmnError, match="another video called S01/beta"):
        extract(tmp_path / "more", CACHE, add=True)
