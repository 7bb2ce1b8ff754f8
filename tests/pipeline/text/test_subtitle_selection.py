"""Selection among a movie's subtitle files and tracks, and the notes on the unused ones."""

import pytest

from pipeline.datasets import read_dataset
from pipeline.errors import RwmnError
from pipeline.records import ReadOptions
from pipeline.text.stories import read_story
from tests.inputs import format_srt, run_ffmpeg, write_file, write_video

LINES = {
    "dialogue": ["Where did you leave the key?", "It is under the mat, as always.", "Then someone has taken it."],
    "french": ["Où as-tu laissé la clé ?", "Elle est sous le paillasson.", "Alors quelqu'un l'a déjà prise."],
    "signs": ["This is the station"],
    "sdh": ["[door shuts]", "Where did you leave the key?", "It is under the mat.", "[she sighs]"],
    "commentary": ["We shot this in one day.", "It rained all morning.", "That is my own house.", "I love this scene."],
    "empty": [],
}


def format_subtitles(content_name):
    return format_srt([(2 * index, 2 * index + 1, line) for index, line in enumerate(LINES[content_name])])


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "video.mp4", 8, 2)


@pytest.fixture
def read_movie(tmp_path, video_path):
    def create_and_read(files, tracks, language=None, name="movie.mkv", encoding="utf-8"):
        """`files` maps file names to keys of LINES. Each of `tracks` is such a key, and metadata or dispositions."""
        root = tmp_path / "movies"
        for file_name, content_name in files.items():
            write_file(root / file_name, format_subtitles(content_name))
        paths = {"video": video_path, "out": write_file(root / name, "")}
        input_options = ["-i @video"]
        output_options = ["-map 0 -c copy"]
        for index, (content_name, tags) in enumerate(tracks):
            content = format_subtitles(content_name).encode(encoding)
            paths[f"track{index}"] = write_file(tmp_path / f"{index}.srt", content)
            input_options.append(f"-i @track{index}")
            output_options.append(f"-map {index + 1}")
            for tag in tags.split():
                output_options.append(f"-metadata:s:s:{index} {tag}" if "=" in tag else f"-disposition:s:{index} {tag}")
        if name.endswith(".mp4"):
            output_options.append("-c:s mov_text")
        run_ffmpeg(" ".join([*input_options, *output_options, "@out"]), **paths)
        (movie,) = read_dataset(root, ReadOptions(language)).movies.values()
        return read_story(movie, "subtitles", language, False)

    return create_and_read


@pytest.mark.parametrize(
    ("files", "tracks", "expected_origin"),
    [
        ({"movie.en.forced.srt": "commentary"}, [("dialogue", "")], "track 1"),
        ({"movie.fr.srt": "french"}, [("dialogue", "language=eng")], "track 1"),
        ({"movie.srt": "french"}, [("dialogue", "language=eng")], "track 1"),
        ({"movie.srt": "signs"}, [("dialogue", "language=eng")], "track 1"),
        ({"movie.srt": "empty"}, [("dialogue", "language=eng")], "track 1"),
        ({"movie.srt": "dialogue"}, [("sdh", "language=eng")], "movie.srt"),
        (
            {},
            [("commentary", "title=Director_Commentary"), ("commentary", "forced"), ("dialogue", "title=Full")],
            "track 3 (Full)",
        ),
        ({}, [("signs", "language=eng"), ("dialogue", "language=eng")], "track 2"),
        ({"movie.en.hi.srt": "sdh", "movie_eng.srt": "dialogue", "movie (French).srt": "french"}, [], "movie_eng.srt"),
    ],
)
def test_dialogue_is_selected_and_other_files_are_reported(read_movie, files, tracks, expected_origin):
    parsed = read_movie(files, tracks)
    assert (parsed.story.lines, parsed.origin) == (LINES["dialogue"], expected_origin)
    for name in files.keys() - {expected_origin}:
        assert any(note.startswith(f"{name} is not used") for note in parsed.notes)


def test_mp4_track_is_a_candidate(read_movie):
    assert read_movie({"movie.srt": "signs"}, [("dialogue", "")], name="movie.mp4").story.lines == LINES["dialogue"]


def test_track_in_a_code_page(read_movie):
    assert read_movie({}, [("french", "")], encoding="cp1252").story.lines == LINES["french"]


def test_commentary_is_never_selected(read_movie):
    parsed = read_movie({}, [("commentary", "comment")])
    assert (parsed.origin, parsed.story.lines) == ("", ["", ""])
    assert "commentary" in parsed.notes[0]


def test_sole_dialogue_language_is_the_default(read_movie):
    files = {"movie.fr.srt": "french", "movie.en.forced.srt": "signs"}
    assert read_movie(files, []).origin == "movie.fr.srt"
    assert "only signs" in read_movie(files, [], "en").notes[-1]
    with pytest.raises(RwmnError, match="in en, fr, but none in de"):
        read_movie(files, [], "de")
