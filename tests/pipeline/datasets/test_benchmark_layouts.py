"""The readers of MovieQA, bAbI, DAQUAR and VQA."""

import pytest

from pipeline.cache.reader import Cache
from pipeline.datasets import read_dataset
from pipeline.errors import RwmnError
from pipeline.extract import extract
from tests.inputs import format_srt, read_directory, write_file


@pytest.fixture
def movieqa_root(tmp_path):
    write_file(tmp_path / "in/MovieQA/story/subtt/tt1.srt", format_srt([(1, 2, "Hello there.")]))
    write_file(tmp_path / "in/MovieQA/data/qa.json", [])
    return tmp_path / "in/MovieQA"


@pytest.mark.parametrize(
    ("name", "message"), [("tt1.tar", "Unpack"), ("tt1/tt1.sf-000001.ef-000009.video.mp4", "tt1.matidx")]
)
def test_unusable_clips_fail_only_the_frames_stage(movieqa_root, name, message):
    write_file(movieqa_root / "story/video_clips" / name, "")
    stages = extract(movieqa_root, "cache").stages
    assert message in stages["frames"].failed["tt1"]
    assert stages["text"].computed == ["tt1"]


def test_clip_with_invalid_name_is_omitted_and_reported(movieqa_root):
    for name in ("tt1.sf-000001.ef-000009.video.mp4", "trailer.mp4"):
        write_file(movieqa_root / "story/video_clips/tt1" / name, "")
    write_file(movieqa_root / "story/matidx/tt1.matidx", "0 0\n100 4\n")
    dataset = read_dataset(movieqa_root)
    assert [clip.frames for clip in dataset.movies["tt1"].media_files] == [(1, 9)]
    assert "trailer.mp4" in dataset.notes[0]


def test_keys_and_paths_in_json_cannot_traverse_directories(movieqa_root, tmp_path):
    write_file(movieqa_root / "story/x.srt", format_srt([(1, 2, "Secret.")]))
    write_file(movieqa_root / "data/movies.json", [{"imdb_key": "../x", "text": {"subtitle": "story/x.srt"}}])
    write_file(
        movieqa_root / "data/qa.json",
        [{"imdb_key": "../x", "question": "?", "answers": ["a", "b"], "correct_index": 0}],
    )
    original_files = read_directory(tmp_path / "in")
    assert "left out" in " ".join(extract(movieqa_root, "out/cache").notes)
    assert list(Cache("out/cache").manifest.movies) == ["tt1"]
    assert read_directory(tmp_path / "in") == original_files
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["cache"]


BABI_TEXT = (
    "1 Ann went home.\n2 Bob got milk.\n3 What has Bob? \tmilk,tea\t2\n"
    "4 Ann left.\n5 Where is Ann?\tout\t4 1\n1 Sam sat.\n2 Who sat?\tsam\t1\n"
)


def test_babi(tmp_path):
    write_file(tmp_path / "en/qa8_lists_train.txt", BABI_TEXT)
    write_file(tmp_path / "en/qa8_lists_test.txt", BABI_TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert extract(tmp_path / "en", "cache").stages["text"].computed == ["qa8"]
    cache = Cache("cache")
    assert cache.read_story("facts", "qa8").lines == ["Ann went home.", "Bob got milk.", "Ann left.", "Sam sat."] * 2
    assert [
        (question.split, question.context_start, question.context_length, question.supporting, question.words)
        for question in cache.questions[:4]
    ] == [
        ("train", 0, 2, [1], ["milk", "tea"]),
        ("train", 0, 3, [2, 0], ["out"]),
        ("train", 3, 1, [0], ["sam"]),
        ("test", 4, 2, [1], ["milk", "tea"]),
    ]


@pytest.mark.parametrize("line", ["Sam ran.", "7 Sam ran.", "3 Who ran?", "3 Who?\tsam\t2", "3 Who?\tsam\tone"])
def test_invalid_babi_line_error_has_its_location(tmp_path, line):
    write_file(tmp_path / "qa1_x_train.txt", BABI_TEXT + line)
    with pytest.raises(RwmnError, match="qa1_x_train.txt, line 8"):
        read_dataset(tmp_path)


def test_missing_image_error_has_its_location(tmp_path):
    write_file(tmp_path / "daquar/images/image1.png", "")
    write_file(
        tmp_path / "daquar/qa.894.raw.train.txt", "what is in the image1 ?\ndesk\nwhat is in the image2 ?\nbed\n"
    )
    with pytest.raises(RwmnError, match="train.txt, line 3: .*image2"):
        read_dataset(tmp_path / "daquar")
    label = {"question_id": 7, "multiple_choice_answer": "yes", "answers": []}
    write_file(tmp_path / "vqa/annotations.json", {"annotations": [label]})
    write_file(
        tmp_path / "vqa/questions.json", '{"questions": [\n{"question_id": 7, "image_id": 9, "question": "Is it?"}]}'
    )
    with pytest.raises(RwmnError, match="questions.json, line 2.*image 9"):
        read_dataset(tmp_path / "vqa")
