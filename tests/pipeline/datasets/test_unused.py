"""Every file of a data set is used, reported with a reason, or of a kind that is documented as ignored."""

import json
import os
import re

import pytest

from pipeline.datasets import read_dataset
from pipeline.extract import extract
from pipeline.records import ReadOptions
from tests.inputs import format_srt, write_file

SRT_TEXT = format_srt([(1, 2, "Where is the key?")])
QUESTIONS = [{"movie": "movie", "question": "Who?", "answers": ["a", "b"]}]


def parse_unused(notes):
    """Return the reason for each path in `notes`."""
    reasons = {}
    for note in notes:
        if match := re.fullmatch(r"\d+ paths are not used: (.*?): (.*)", note):
            reasons |= dict.fromkeys(match[2].split(", "), match[1])
        elif match := re.fullmatch(r"(.*) is not used: (.*)\.", note):
            reasons[match[1]] = match[2]
    return reasons


def write_files(root, names):
    for name in names:
        write_file(root / name, SRT_TEXT)


def test_every_file_of_a_mixed_directory_is_accounted_for(tmp_path):
    root = tmp_path / "mixed"
    used = ["movie.mkv", "movie.srt", "movie.fr.srt", "movie.descriptions.vtt", "tale.txt", "talk.mp3", "frames/01.jpg"]
    ignored = ["movie.nfo", "poster.jpg", "movie-fanart.png", "Thumbs.db", ".DS_Store", "._film.mkv", "@Recycle/a.mkv"]
    expected_reasons = {
        "qa.csv": "--questions",
        "more/questions.xlsx": "--questions",
        "README.txt": "README",
        "info.xml": "TTML",
        "disc.iso": "file type",
        "old.rmvb": "file type",
        "script.pdf": "file type",
        "script.docx": "file type",
        "no extension": "file type",
        "frames/scan.png": "file type",
        "movie.sup": "bitmap",
        "movie.idx": "bitmap",
        "movie.sub": "bitmap",
        "movie.scc": "SRT",
        "movie.fr.descriptions.vtt": "audio description",
        "movie.en.mka": "external audio",
        "talk.wma": "same key",
        ".45.mkv": "hidden",
        "dvd/VTS_01_2.VOB": "first part",
    }
    write_files(root, [*used, *ignored, *expected_reasons, "frames/02.jpg", "movie/1.png", "movie/2.png"])
    write_file(root / "qa.json", QUESTIONS)
    write_file(root / "empty.txt", "\n")
    (root / "dead.mkv").symlink_to("nowhere")
    (root / "cycle.srt").symlink_to("cycle.srt")
    (root / "more/parent").symlink_to(root)
    os.mkfifo(root / "pipe.mp4")
    expected_reasons |= {
        "movie/": "same key",
        "empty.txt": "no words",
        "dead.mkv": "dead",
        "cycle.srt": "cyclic",
        "more/parent/": "already listed",
        "pipe.mp4": "regular file",
    }

    dataset = read_dataset(root, ReadOptions(picture_rate=3))

    reasons = parse_unused(dataset.notes)
    assert reasons.keys() == expected_reasons.keys()
    assert all(expected in reasons[name] for name, expected in expected_reasons.items())
    used_names = set()
    for movie in dataset.movies.values():
        used_names.update(path.name for path in movie.stories.values())
        used_names.update(file.path.name for file in (*movie.subtitle_files, *movie.media_files))
    assert used_names == {name.split("/")[0] for name in used}


def test_one_note_has_all_the_files_with_one_reason(tmp_path):
    names = [f"disc{index}.iso" for index in range(300)]
    write_files(tmp_path, ["movie.srt", *names])
    (note,) = read_dataset(tmp_path).notes
    assert parse_unused([note]).keys() == set(names)


def test_the_default_question_file_is_reported_when_another_is_given(tmp_path):
    root = tmp_path / "movies"
    write_files(root, ["movie.srt"])
    write_file(root / "qa.json", QUESTIONS)
    write_file(root / "mine.json", QUESTIONS)
    (tmp_path / "link").symlink_to(root)
    dataset = read_dataset(root, ReadOptions(question_files=(tmp_path / "link/mine.json",)))
    assert list(parse_unused(dataset.notes)) == ["qa.json"]


def test_a_cache_inside_the_data_set_is_reported_as_one_path(tmp_path):
    root = tmp_path / "movies"
    write_files(root, ["...And Justice.srt"])
    assert extract(root, root / "cache").stages["text"].computed == ["...And Justice"]
    summary = extract(root, root / "cache")
    assert summary.stages["text"].reused == ["...And Justice"]
    assert list(parse_unused(summary.notes)) == ["cache/"]


CLIP = "story/video_clips/tt1/tt1.sf-000001.ef-000009.video.mp4"
VQA_ANNOTATION = {"question_id": 7, "multiple_choice_answer": "yes", "answers": []}
# For each layout: the files that are used, with their contents, and unused files.
LAYOUTS = {
    "movieqa": (
        {"data/qa.json": [], "data/splits.json": {}, "story/split_plot/tt1.split.wiki": "", CLIP: ""}
        | {"story/matidx/tt1.matidx": "", "story/subtt/tt1.srt": ""},
        ["story/plot/tt1.wiki", "story/subtt/tt2.vtt", "story/matidx/tt2.matidx", "story/video_clips/tt1/a.mkv"],
    ),
    "tvqa": (
        {"tvqa_train.jsonl": "", "tvqa_subtitles.jsonl": json.dumps({"vid_name": "a", "sub": []}), "srt/b.vtt": ""},
        ["data/tvqa_train.jsonl", "data/more_subtitles.jsonl", "srt/a.srt", "old/b.srt", "a.mp3"],
    ),
    "babi": ({"qa1_x_train.txt": "1 Sam sat.\n2 Who sat?\tsam\t1\n"}, ["qa1_x_valid.txt", "hn/qa1_x_train.txt"]),
    "daquar": (
        {"qa.894.raw.train.txt": "what is in the image1 ?\ndesk\n", "images/image1.png": ""},
        ["qa.37.raw.train.txt", "images/image1.jpg", "images/image2.png"],
    ),
    "vqa": (
        {"annotations.json": {"annotations": [VQA_ANNOTATION]}, "images/COCO_09.jpg": ""}
        | {"questions.json": {"questions": [{"question_id": 7, "image_id": 9, "question": "Is it?"}]}},
        ["complementary_pairs.json", "images/COCO_10.jpg", "images/COCO_11.bmp"],
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_unused_files_of_a_benchmark_are_reported(tmp_path, layout):
    contents, unused_names = LAYOUTS[layout]
    for name, content in contents.items():
        write_file(tmp_path / name, content)
    assert not read_dataset(tmp_path).notes
    unused_names = [*unused_names, "notes.txt", "extra/movie.pdf"]
    write_files(tmp_path, unused_names)
    assert parse_unused(read_dataset(tmp_path).notes).keys() == set(unused_names)
