"""Data sets read through `extract`: what the cache stores, and what the summary reports."""

import json

import numpy as np
from PIL import Image

from pipeline.cache.reader import Cache
from pipeline.extract import extract, status
from tests.inputs import draw_timestamp, format_srt, read_arrays, write_file, write_video


def test_summary_and_status_report_all_skipped_input(data_directory, fake_backbone):
    write_file(
        data_directory / "alpha.srt",
        format_srt([(1, 2, "Ann hides."), (3, 4, "Lost words.")]).replace("00:00:03,000", "soon"),
    )
    write_file(data_directory / "alpha.de.srt", format_srt([(1, 2, "Hallo")]))
    write_file(data_directory / "alpha.sup", "PG")
    write_video(data_directory / "silent.mp4", 1)
    for summary in (extract(data_directory, "cache", stages=["vectors", "text"]), status("cache")):
        assert summary.words == {"alpha": "alpha.srt", "S01/beta": "beta.srt", "gamma": "gamma.srt", "silent": ""}
        for expected in (
            "alpha: alpha.srt",
            "alpha.de.srt is not",
            "alpha.sup is not",
            "Lost words.",
            "No words: silent",
        ):
            assert expected in str(summary)


def test_fields_are_stored_with_their_question_file(data_directory, cli):
    path = write_file(data_directory / "mine.csv", "Folge,Frage,A,B,answer\nalpha,Wer?,Ann,Bob,Bob\nalpah,Wo?,a,b,a\n")
    flags = "--cache cache --stage vectors".split()
    output = cli(
        "features", data_directory, *flags, "--questions", path, "--field", "movie=Folge", "--field", "question=Frage"
    )
    assert "did you mean alpha?" in output
    cli("features", *flags)
    assert [(question.text, question.answer) for question in Cache("cache").questions] == [("Wer?", 1)]
    cli("features", *flags, "--questions", data_directory / "qa.json")
    assert [question.text for question in Cache("cache").questions] == ["Who hides?"]


def test_a_question_without_text_is_stored(data_directory):
    write_file(data_directory / "qa.json", [{"movie": "alpha", "answers": ["a dog runs", "a man sings"], "answer": 0}])
    extract(data_directory, "cache", stages=["vectors"])
    assert [(question.text, question.answer) for question in Cache("cache").questions] == [("", 0)]


def test_tvqa_with_its_frames(tmp_path, fake_backbone):
    clips = {"train": "s01e01_seg01_clip_00", "val": "met_s01e01_seg01_clip_01"}
    rows = [
        {"vid_name": clip, "sub": [{"start": 1, "end": 2, "text": f"In {split}."}]} for split, clip in clips.items()
    ]
    write_file(tmp_path / "tvqa/tvqa_preprocessed_subtitles.jsonl", "\n".join(map(json.dumps, rows)))
    for index, (split, clip) in enumerate(clips.items()):
        question = {"qid": index, "vid_name": clip, "q": "Who?", "a0": "Ann", "a1": "Bob", "answer_idx": 1}
        write_file(tmp_path / f"tvqa/tvqa_{split}.jsonl", question)
        for frame in range(9):
            path = write_file(tmp_path / f"tvqa/frames_hq/x_frames/{clip}/{frame + 1:05}.jpg", "")
            Image.fromarray(draw_timestamp(10 * index + frame / 3)).save(path)
    assert extract(tmp_path / "tvqa", "cache", picture_rate=3, **fake_backbone.flags).ok
    assert status("cache").splits == {clip: split for split, clip in clips.items()}
    assert Cache("cache").read_story("subtitles", clips["val"]).lines == ["In val."]
    timestamps = read_arrays(f"cache/frames/{clips['val']}.h5")["features"][:, 0]
    np.testing.assert_allclose(timestamps, 10 + np.repeat([3, 4, 5], 2) / 3, atol=0.01)

    assert not extract(None, "cache").stages["frames"].computed
    Image.fromarray(draw_timestamp(0)).save(path)
    assert extract(None, "cache").stages["frames"].computed == [clips["val"]]
