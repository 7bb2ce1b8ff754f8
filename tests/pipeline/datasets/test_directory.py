"""Which files of a directory make up which movies."""

import json

import pytest

from pipeline.datasets import read_dataset
from pipeline.datasets.questions import read_questions
from pipeline.errors import RwmnError
from pipeline.records import ReadOptions
from pipeline.text.stories import read_story
from tests.inputs import format_srt, run_ffmpeg, write_file, write_video

ENGLISH_SRT = format_srt([(1, 2, "Where did you leave the key? It is under the mat.")])


def create_and_read_dataset(root, names, referenced=(), **options):
    """Create the files in `names`, separated by |, and a question on each `referenced` movie. Return the data set."""
    for name in names.split("|"):
        write_file(root / name, ENGLISH_SRT)
    if referenced:
        write_file(root / "qa.json", [{"movie": key, "question": "Who?", "answers": ["a", "b"]} for key in referenced])
    return read_dataset(root, ReadOptions(**options))


def get_story_names(dataset):
    return {key: " ".join(path.name for path in movie.stories.values()) for key, movie in dataset.movies.items()}


def get_media_names(dataset):
    return {key: movie.media_files[0].path.name for key, movie in dataset.movies.items() if movie.media_files}


def get_pairs(dataset):
    """Return the preferred subtitle file of each movie that has both media and subtitles."""
    movies = [movie for movie in dataset.movies.values() if movie.media_files and movie.subtitle_files]
    return {movie.key: movie.stories["subtitles"].name for movie in movies}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("A/a.mp4|A/Subs/2_French.srt|A/Subs/3_English.srt", {"A/a": "3_English.srt"}),
        ("a.mkv|b.mkv|Subs/a/2_eng.srt|subtitles/b.en.srt", {"a": "2_eng.srt", "b": "b.en.srt"}),
        ("videos/a.mp4|videos/b.mp4|subs/b.srt", {"videos/b": "b.srt"}),
        ("videos/a.mp4|audio/a.mp3|subs/en/a.srt", {"videos/a": "a.srt"}),
        ("videos/Heat.mp4|subs/batch/Heat.srt", {"videos/Heat": "Heat.srt"}),
        ("videos/S01/E01.mp4|videos/S02/E01.mp4|subs/S02/E01.srt", {"videos/S02/E01": "E01.srt"}),
        ("Dock.S02E01.WEB.mkv|Dock.S02E02.WEB.mkv|dock 2x02.srt", {"Dock.S02E02.WEB": "dock 2x02.srt"}),
        ("Dock/Season 1/E01.mkv|Dock/Season 1/Dock.S01E01.srt", {"Dock/Season 1/E01": "Dock.S01E01.srt"}),
        ("Dock.S01E01.mkv|Dock.S01E02.mkv|S01E02.srt", {"Dock.S01E02": "S01E02.srt"}),
        ("Fog.1980.720p.mkv|Fog.2005.mkv|Fog (1980).en.srt", {"Fog.1980.720p": "Fog (1980).en.srt"}),
        ("Amélie.mkv|Amelie.2001.srt", {"Amélie": "Amelie.2001.srt"}),
        ("The Interview.mkv|Subs/English.srt", {"The Interview": "English.srt"}),
        ("Trailer Park Boys.mkv|Subs/English.srt", {"Trailer Park Boys": "English.srt"}),
        ("Heat.1995.mkv|Heat.1995.Trailer.mkv|Heat.srt", {"Heat.1995": "Heat.srt"}),
        ("Alien_t00.mkv|Alien.srt", {"Alien_t00": "Alien.srt"}),
        ("Heat.mkv|Heat.eng.GROUP.srt", {"Heat": "Heat.eng.GROUP.srt"}),
        ("Heat.mkv|Subs/Heat/1.srt", {"Heat": "1.srt"}),
        ("Heat.mkv|subtitles.srt", {"Heat": "subtitles.srt"}),
        ("Heat.mkv|1952382.srt", {"Heat": "1952382.srt"}),
        ("IMG_1234.mov|Wedding speech.srt", {"IMG_1234": "Wedding speech.srt"}),
        ("A/rip.avi|A/The Fog.fr.srt|A/The Fog.en.srt", {"A/rip": "The Fog.en.srt"}),
        ("Fog (1980)/grp-fg.avi|Fog (1980)/Fog.srt", {"Fog (1980)/grp-fg": "Fog.srt"}),
        ("a.mp4|a-sample.mp4|Subs/eng.srt", {"a": "eng.srt"}),
        ("Heat.mkv|theme.mp3|Subs/English.srt", {"Heat": "English.srt"}),
        ("a.mp4|a.en.txt", {"a": "a.en.txt"}),
        (
            "talk.mp3|talk.en.srt|Show/episode.m4b|Show/English.vtt",
            {"talk": "talk.en.srt", "Show/episode": "English.vtt"},
        ),
    ],
)
def test_subtitles_are_paired_if_exactly_one_video_matches(tmp_path, names, expected):
    dataset = create_and_read_dataset(tmp_path, names)
    assert get_pairs(dataset) == expected
    assert all(movie.media_files for movie in dataset.movies.values())


@pytest.mark.parametrize(
    ("other_names", "unrelated_names"),
    [
        ("Alien.mkv|Alien.srt|Heat.mkv", "Casablanca.srt"),
        ("Heat.mkv", "Casablanca.srt"),
        ("Heat.mkv", "Casablanca.srt|Alien.srt"),
        ("Heat.mkv", "Subs/Casablanca.srt"),
        ("Heat.mkv", "Subs/Casablanca.srt|Subs/Alien.srt"),
        ("Heat.mkv", "Subs/Casablanca/2_English.srt"),
        ("Heat.mkv", "Heat/Casablanca.srt"),
        ("Heat.mp3", "Casablanca.srt"),
        ("Heat.mkv", "Pi.srt"),
        ("Heat.mkv", "Movie 43.srt"),
        ("Kill Bill Vol 1.mkv", "Kill Bill Vol 2.srt"),
        ("Heat.mkv", "Signs.srt"),
        ("Heat.mkv", "300.srt"),
        ("1917.mkv", "Heat.srt"),
        ("300.mkv", "S03E00 - Heat.srt"),
        ("Alien.mkv", "Aliens.srt"),
        ("Alien.mkv", "Alien Resurrection.srt"),
        ("七人の侍.mkv", "羅生門.srt"),
        ("Rocky.mp4", "Rocky.II.srt"),
        ("Rocky.mp4|Rocky.srt", "Rocky.II.srt|Rocky 2.srt"),
        ("a.mp4|b.mp4", "English.srt"),
        ("clip1.mp4", "clip2.srt"),
        ("rip.avi", "Casablanca.srt|Alien.srt"),
        ("Heat (1995)/movie.mkv", "Heat (1995)/Casablanca.srt"),
        ("Fog.mkv", "Fog 1980.srt|Fog 2005.srt"),
        ("Fog.1980.mkv|Fog.1980.srt|Fog.2005.mkv", "Fog.en.srt"),
        ("Dock.S01E01.mkv", "Dock.S01E02.srt"),
        ("Dock.S01E01.mkv", "Pier.S01E01.srt"),
        ("Dock.S01E01.mkv|Dock.S01E01.srt|Pier.S01E01.mkv", "S01E01.srt"),
        ("S01E01.mkv", "Dock.S01E01.srt|Pier.S01E01.srt"),
        ("Dock/S01E01.mkv", "Dock/Pier.S01E01.srt"),
        ("Season 1/E01.mkv", "Season 1/Dock.S02E01.srt"),
        ("The.Office.US.S01E01.mkv", "The.Office.UK.S01E01.srt"),
        ("Dock/E01.mkv", "Pier/Subs/E01.srt"),
        ("videos/Dock/Pilot.mkv", "subs/Pier/Pilot.srt"),
        ("videos/S01/E01.mkv", "subs/S02/E01.srt"),
        ("Heat-trailer.mkv", "Heat.srt"),
        ("Heat.1995.sample.mkv", "Heat.1995.srt"),
        ("Heat.1995.Behind.The.Scenes.mkv", "Heat.1995.srt"),
        ("sample.mkv", "Subs/English.srt"),
        ("Heat.mkv", "Heat-trailer.srt"),
    ],
)
def test_subtitles_of_another_movie_are_not_paired(tmp_path, other_names, unrelated_names):
    dataset = create_and_read_dataset(tmp_path, f"{other_names}|{unrelated_names}")
    text_only_paths = {movie.stories["subtitles"] for movie in dataset.movies.values() if not movie.media_files}
    assert text_only_paths == {tmp_path / name for name in unrelated_names.split("|")}
    assert all(name in " ".join(dataset.notes) for name in unrelated_names.split("|"))


def test_two_videos_with_one_key_are_rejected(tmp_path):
    with pytest.raises(RwmnError, match="movie.mkv and .*movie.mp4"):
        create_and_read_dataset(tmp_path, "movie.mp4|movie.mkv")


def test_a_title_word_is_not_a_language_tag(tmp_path):
    assert list(create_and_read_dataset(tmp_path, "so.be.it.srt|dr.no.srt|tale.fr.srt").movies) == [
        "dr.no",
        "so.be.it",
        "tale",
    ]


def test_a_text_only_movie_stays_one_if_it_is_referenced_or_cached(tmp_path):
    names = "rip.mp4|Fog.srt"
    assert get_pairs(create_and_read_dataset(tmp_path / "new", names)) == {"rip": "Fog.srt"}
    assert not get_pairs(create_and_read_dataset(tmp_path / "cached", names, cached_movies={"Fog": False}))
    referenced = create_and_read_dataset(tmp_path / "referenced", names, referenced=["Fog"])
    assert not get_pairs(referenced)
    assert not referenced.notes


def test_a_removed_video_keeps_its_subtitles(tmp_path):
    dataset = create_and_read_dataset(
        tmp_path, "A/Subs/English.srt|A/a.en.mka|b.srt|rip.mp4", cached_movies={"A/a": True, "b": True}
    )
    assert get_story_names(dataset) == {"A/a": "English.srt", "b": "b.srt", "rip": ""}


@pytest.mark.parametrize("addition", ["Alien.srt", "Alien.mkv", "Alien.mp3", "Heat.srt", "Heat.mkv"])
def test_text_stories_remain_when_other_files_are_added(tmp_path, addition):
    keys = ["Heat", "Licence to Kill", "Copying Beethoven", "Read Me a Story", "...And Justice", "tales/one"]
    for key in keys:
        write_file(tmp_path / f"{key}.txt", "A zebra runs.")
    dataset = create_and_read_dataset(tmp_path, addition)
    assert {key for key, movie in dataset.movies.items() if "plot" in movie.stories} == set(keys)


@pytest.mark.parametrize("stem", ["README", "read me", "LICENSE-MIT", "Licence", "COPYING.LESSER", "questions"])
def test_documentation_is_a_story_only_if_a_question_refers_to_it(tmp_path, stem):
    with pytest.raises(RwmnError, match=f"unknown layout.*{stem}.txt is not used"):
        create_and_read_dataset(tmp_path, f"{stem}.txt")
    assert list(create_and_read_dataset(tmp_path, f"{stem}.txt", referenced=[stem]).movies) == [stem]


def test_the_question_file_is_not_a_story(tmp_path):
    question_file = write_file(tmp_path / "q.txt", "movie,question,a0,a1\none,Who?,a,b")
    dataset = create_and_read_dataset(tmp_path, "one.txt", question_files=(question_file,))
    assert list(dataset.movies) == ["one"]
    assert not dataset.notes


def test_system_directories_are_skipped(tmp_path):
    skipped = [
        *"@Recycle #recycle #snapshot #Snapshot ~snapshot $Recycle.Bin $RECYCLE.BIN RECYCLER @eaDir".split(),
        *("@Recently-Snapshot/GMT+01", "nas/@RECYCLE", ".Trash-1000", "System Volume Information", "lost+found"),
    ]
    titles = ["#Alive", "$9.99", "@home", "Snapshot", "Recycled", "...And Justice"]
    dataset = create_and_read_dataset(tmp_path, "|".join(f"{directory}/a.mkv" for directory in skipped + titles))
    assert set(dataset.movies) == {f"{title}/a" for title in titles}
    assert not dataset.notes


@pytest.mark.parametrize(
    "subtitle_name", ["Ferry/Ferry.srt", "Ferry/Le Bac.srt", "Ferry/Subs/English.srt", "Ferry.srt"]
)
@pytest.mark.parametrize("directory", ["Ferry/VIDEO_TS", "Ferry/video_ts", "Ferry"])
def test_a_dvd_is_one_movie_for_each_title(tmp_path, directory, subtitle_name):
    sizes = {"VIDEO_TS.VOB": 90, "VTS_01_0.VOB": 90, "VTS_01_1.VOB": 30, "VTS_02_1.VOB": 20, "vts_02_2.vob": 20}
    for name, size in (sizes | {"VIDEO_TS.IFO": 1, "VTS_01_0.IFO": 1, "VTS_01_0.BUP": 1}).items():
        write_file(tmp_path / directory / name, bytes(size))
    dataset = create_and_read_dataset(tmp_path, f"{subtitle_name}|{directory}/VTS_01_0.en.srt")
    assert get_media_names(dataset) == {"Ferry": "VTS_02_1.VOB", "Ferry/VTS_01": "VTS_01_1.VOB"}
    assert get_pairs(dataset) == {"Ferry": subtitle_name.split("/")[-1], "Ferry/VTS_01": "VTS_01_0.en.srt"}
    assert not dataset.notes


def test_the_key_of_a_dvd_whose_directory_cannot_be_its_key(tmp_path):
    assert get_pairs(create_and_read_dataset(tmp_path / "a", "VIDEO_TS/VTS_01_1.VOB|Ferry.srt")) == {
        "VTS_01": "Ferry.srt"
    }
    dataset = create_and_read_dataset(tmp_path / "b", "Ferry.mkv|Ferry/VIDEO_TS/VTS_01_1.VOB")
    assert list(dataset.movies) == ["Ferry", "Ferry/VTS_01"]


def test_audio_files_are_movies(tmp_path):
    extensions = "mp3 m4a m4b wav flac ogg oga opus aac mka wma aiff MP3".split()
    expected = {f"talk{index}": f"talk{index}.{extension}" for index, extension in enumerate(extensions)}
    assert get_media_names(create_and_read_dataset(tmp_path, "|".join(expected.values()))) == expected


def test_duplicate_audio_and_external_tracks_are_reported(tmp_path):
    unused_names = ["movie.mp3", "movie.en.mka", "movie.rus.Studio.mka", "Audio/movie.mka", "talk.mp3"]
    dataset = create_and_read_dataset(tmp_path, "|".join(["movie.mkv", "talk.flac", "movie 2.mp3", *unused_names]))
    assert get_media_names(dataset) == {"movie": "movie.mkv", "movie 2": "movie 2.mp3", "talk": "talk.flac"}
    assert all(name in " ".join(dataset.notes) for name in unused_names)


def test_audio_does_not_take_the_key_of_a_removed_video(tmp_path):
    run_ffmpeg("-f lavfi -i sine=d=0.2 @out", out=tmp_path / "movie.wav")
    write_video(tmp_path / "video.mkv", 1).rename(tmp_path / "video.mka")
    cached_movies = {"movie": True, "video": True}
    dataset = create_and_read_dataset(
        tmp_path, "movie.srt", cached_movies=cached_movies, cached_video_keys=frozenset(cached_movies)
    )
    assert get_media_names(dataset) == {"video": "video.mka"}
    assert get_story_names(dataset)["movie"] == "movie.srt"
    assert "movie.wav is not used" in dataset.notes[0]
    assert (
        get_media_names(create_and_read_dataset(tmp_path, "movie.srt", cached_movies=cached_movies))["movie"]
        == "movie.wav"
    )


def test_a_cached_video_behind_a_dead_link_is_not_removed(tmp_path):
    (tmp_path / "a.mkv").symlink_to("unmounted/a.mkv")
    assert list(create_and_read_dataset(tmp_path, "b.mkv").movies) == ["b"]
    assert list(create_and_read_dataset(tmp_path, "b.mkv", cached_movies={"a": True}).movies) == ["a", "b"]


def test_an_image_sequence_is_a_video_only_with_a_rate(tmp_path):
    dataset = create_and_read_dataset(tmp_path, "a/001.jpg|a/002.jpg|a.srt|b/poster.jpg|b/fanart.jpg")
    assert "--picture-rate" in dataset.notes[0]
    assert not dataset.movies["a"].media_files
    (movie,) = read_dataset(tmp_path, ReadOptions(picture_rate=3)).movies.values()
    assert [(file.path.name, file.frame_rate) for file in movie.media_files] == [("a", 3)]


@pytest.mark.parametrize("as_srt", [False, True])
def test_tvqa(tmp_path, as_srt):
    clips = {
        "train": "s01e01_seg01_clip_00",
        "val": "met_s06e22_seg01_clip_02",
        "test_public": "grey_s01e02_seg02_clip_11",
    }
    for index, (split, clip) in enumerate(clips.items()):
        row = {"qid": index, "vid_name": clip, "q": "Who?", "a0": "Ann", "a1": "Bob", "ts": "NaN-NaN", "show_name": "X"}
        if split != "test_public":
            row["answer_idx"] = 1
        write_file(tmp_path / f"tvqa_qa_release/tvqa_{split}.jsonl", row)
        for name in ("00001.jpg", "00002.jpg"):
            write_file(tmp_path / "frames_hq/bbt_frames" / clip / name, "")
        if as_srt:
            write_file(tmp_path / f"tvqa_subtitles/{clip}.srt", format_srt([(0.5, 2, f"Ann : in {clip}")]))
    if not as_srt:
        rows = [
            {"vid_name": clip, "sub": [{"start": 0.5, "end": 2, "text": f" Ann : in {clip}"}]}
            for clip in clips.values()
        ]
        write_file(tmp_path / "tvqa_preprocessed_subtitles.jsonl", "\n".join(map(json.dumps, rows)))
    dataset = read_dataset(tmp_path, ReadOptions(picture_rate=3))
    for key, movie in dataset.movies.items():
        story = read_story(movie, "subtitles", None, False).story
        assert (story.lines, story.start, movie.media_files[0].path.name) == ([f"Ann : in {key}"], [0.5], key)
    result = read_questions(dataset.question_files, dataset.movies.keys())
    assert [(question.split, question.answer) for question in result.questions] == [
        ("train", 1),
        ("val", 1),
        ("test", None),
    ]
    assert [question.movie for question in result.questions] == list(clips.values())
    assert not result.notes
