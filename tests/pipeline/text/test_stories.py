"""Stories from subtitle files, embedded tracks and prose, in each supported format and encoding."""

import pytest

from pipeline.datasets import read_dataset
from pipeline.errors import RwmnError
from pipeline.extract import extract
from pipeline.records import MediaFile, Movie, ReadOptions, Story
from pipeline.text.lines import MAX_LINES, read_prose
from pipeline.text.stories import read_cues, read_story
from tests.inputs import format_srt, read_arrays, run_ffmpeg, write_file, write_video

CUES = [(1.0, 2.0, "Où est le café, Amélie ?"), (2.0, 3.6, "Tom & Jerry don’t know…"), (4.0, 5.0, "42")]
EXPECTED_STORY = Story([text for _, _, text in CUES], [1.0, 2.0, 4.0], [2.0, 3.6, 5.0])
# CUES in each format, with that format's markup.
DOCUMENTS = {
    "srt": format_srt(
        [
            CUES[2],
            (0, 1, ""),
            (1, 2, "{\\an8}<i>Où est le café,</i>\nAmélie ?"),
            (2, 3.6, '<font color="red">Tom &amp; Jerry</font><br>don’t know…'),
        ]
    ),
    "vtt": (
        "WEBVTT - title\nKind: captions\n\nNOTE a remark\nof two lines\n\n"
        "cue-1\n00:00:01.000 --> 00:00:02.000 line:0\n<c.loud>Où est le café, Amélie ?\n\n"
        "cue-2\n00:00:02.000 --> 00:00:03.600 line:0\n<c.loud>Tom &amp;<00:00:02.500> Jerry don’t know…\n\n"
        "cue-3\n00:00:04.000 --> 00:00:05.000 line:0\n<c.loud>42\n\n"
    ),
    "ass": (
        "[Script Info]\nScriptType: v4.00+\n\n[V4+ Styles]\n\n[Events]\n"
        "Format: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text\n"
        "Comment: 0,0:00:00.00,0:00:01.00,Default,,0,0,0,,unseen\n"
        "Dialogue: 0,0:00:01.00,0:00:02.00,Default,,0,0,0,,{\\b1}Où est le café, Amélie ?\n"
        "Dialogue: 0,0:00:02.00,0:00:03.60,Default,,0,0,0,,{\\b1}Tom & Jerry don’t know…\n"
        "Dialogue: 0,0:00:04.00,0:00:05.00,Default,,0,0,0,,{\\b1}42\n"
    ),
    "sub": "{1}{1}25\n{25}{50}Où est le café,|Amélie ?\n{50}{90}Tom & Jerry don’t know…\n{100}{125}42\n",
    "smi": (
        "<sami><head><style><!-- P {color: white} --></style></head><body>\n"
        "<SYNC Start=1000><P Class=KRCC>&#50504;<P Class=ENCC>Où est le café,<br>Amélie ?\n"
        "<SYNC Start=2000><P Class=KRCC>&#50504;<P Class=ENCC>Tom & Jerry don’t know…\n"
        "<SYNC Start=3600><P Class=ENCC>&nbsp;\n"
        "<SYNC Start=4000><P Class=KRCC>&#50504;<P Class=ENCC>42\n"
        "<SYNC Start=5000><P Class=ENCC>&nbsp;\n"
    ),
    "ttml": (
        '<?xml version="1.0"?>\n<tt:tt xmlns:tt="http://www.w3.org/ns/ttml" ttp:tickRate="100" ttp:frameRate="25">'
        '<tt:head><tt:style/></tt:head><tt:body><tt:div begin="1s">\n'
        '<tt:p begin="0t" end="100t">Où est le café,<tt:br/><tt:span>Amélie</tt:span> ?</tt:p></tt:div><tt:div>\n'
        '<tt:p begin="00:00:02.000" end="00:00:03:15">Tom &amp; Jerry\n don’t know…</tt:p>\n'
        '<tt:p begin="4000ms" dur="25f">42</tt:p></tt:div></tt:body></tt:tt>'
    ),
    "sbv": (
        "0:00:01.000,0:00:02.000\nOù est le café, Amélie ?\n\n"
        "0:00:02.000,0:00:03.600\nTom & Jerry don’t know…\n\n"
        "0:00:04.000,0:00:05.000\n42\n\n"
    ),
    "mpl": "[10][20]Où est le café, Amélie ?\n[20][36]Tom & Jerry don’t know…\n[40][50]42\n",
}


def read_valid_cues(*arguments, **options):
    story, notes = read_cues(*arguments, **options)
    assert not notes
    return story


def read_subtitles(video_path, subtitle_path=None, language=None, fill_gaps=False):
    stories = {"subtitles": subtitle_path} if subtitle_path else {}
    movie = Movie("movie", "movie", stories=stories, media_files=[MediaFile(video_path)])
    return read_story(movie, "subtitles", language, fill_gaps).story


def format_lines(lines):
    return format_srt([(index, index + 1, line) for index, line in enumerate(lines)])


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("extension", DOCUMENTS)
def test_subtitle_formats(tmp_path, extension, encoding, newline):
    content = DOCUMENTS[extension].replace("\n", newline).encode(encoding)
    assert read_valid_cues(write_file(tmp_path / f"movie.{extension}", content)) == EXPECTED_STORY


@pytest.mark.parametrize(
    ("encoding", "line"),
    [
        ("cp1251", "Я не знаю, где он сейчас живёт."),
        ("shift_jis", "彼がどこに住んでいるのか知りません。"),
        ("cp1256", "لا أعرف أين يعيش الآن"),
    ],
)
def test_code_pages(tmp_path, encoding, line):
    path = write_file(tmp_path / "movie.srt", format_lines([line] * 5).encode(encoding))
    assert read_valid_cues(path).lines == [line] * 5


def test_code_page_with_short_lines_that_are_valid_utf8(tmp_path):
    lines = ["我不知道他现在住在哪里。", "不", "什么", "为什么", "没有时间了，他们来了。"] * 3
    path = write_file(tmp_path / "movie.srt", format_lines(lines).encode("gbk"))
    assert read_valid_cues(path).lines == lines


def test_control_characters_are_escaped_except_bidirectional_marks(tmp_path):
    path = write_file(tmp_path / "movie.srt", format_srt([(1, 2, "Très \x1b[2J bien \x07"), (3, 4, "\u202bשלום")] * 9))
    assert set(read_valid_cues(path).lines) == {r"Très \x1b[2J bien \x07", "\u202bשלום"}


def test_microdvd_uses_the_video_frame_rate(tmp_path):
    path = write_file(tmp_path / "movie.sub", DOCUMENTS["sub"].split("\n", 1)[1])
    assert read_valid_cues(path, MediaFile(write_video(tmp_path / "movie.mkv", rate=25))) == EXPECTED_STORY
    with pytest.raises(RwmnError, match="movie.sub.*rate"):
        read_valid_cues(path)


@pytest.mark.parametrize(("name", "codec"), [("movie.mkv", "srt"), ("movie.mkv", "ass"), ("movie.mp4", "mov_text")])
def test_tracks_are_selected_by_language(tmp_path, name, codec):
    run_ffmpeg(
        f"-i @video -i @german -i @english -map 0 -map 1 -map 2 -c:v copy -c:s {codec} "
        "-metadata:s:s:0 language=ger -metadata:s:s:1 language=eng @out",
        video=write_video(tmp_path / "plain.mp4"),
        german=write_file(tmp_path / "de.srt", format_srt([(1, 2, "Hallo")])),
        english=write_file(tmp_path / "en.srt", format_srt(CUES)),
        out=tmp_path / name,
    )
    assert read_subtitles(tmp_path / name) == EXPECTED_STORY
    assert read_subtitles(tmp_path / name, language="de").lines == ["Hallo"]


@pytest.mark.parametrize(("name", "video_codec"), [("movie.mkv", "copy"), ("movie.webm", "libvpx")])
def test_webvtt_track_keeps_speakers(tmp_path, name, video_codec):
    track = (
        "WEBVTT\n\nintro\n00:01.000 --> 00:02.500 line:0\n<v Ann>Hello\n\n00:03.000 --> 00:04.000\n<v Zoé>A &amp; B\n"
    )
    run_ffmpeg(
        f"-i @video -i @track -c:v {video_codec} -c:s copy @out",
        video=write_video(tmp_path / "plain.mp4", 5, rate=2),
        track=write_file(tmp_path / "track.vtt", track),
        out=tmp_path / name,
    )
    assert read_subtitles(tmp_path / name) == Story(["Ann: Hello", "Zoé: A & B"], [1, 3], [2.5, 4])


def test_files_are_selected_by_language(tmp_path):
    for name in ("movie.MKV", "movie.en.VTT", "movie.sv.srt", "movie.descriptions.en.vtt", "only.fr.srt"):
        write_file(tmp_path / name, "")
    movies = read_dataset(tmp_path).movies
    assert {source: path.name for source, path in movies["movie"].stories.items()} == {
        "subtitles": "movie.en.VTT",
        "dvs": "movie.descriptions.en.vtt",
    }
    assert movies["only"].stories["subtitles"].name == "only.fr.srt"
    assert read_dataset(tmp_path, ReadOptions("sv")).movies["movie"].stories["subtitles"].name == "movie.sv.srt"


def test_silence_is_split_into_empty_lines(tmp_path):
    video_path = write_video(tmp_path / "movie.mp4", 10)
    subtitle_path = write_file(tmp_path / "movie.srt", format_srt([(0, 1, "Hi")]))
    assert read_subtitles(video_path).start == [0, 4, 8]
    assert read_subtitles(video_path, subtitle_path, fill_gaps=True).start == [0, 1, 5, 9]


LONG_ROW = "It was late on the third day of the crossing when they first saw"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("M: Hi. Seen it?\nW: no\nM: Oh", [(0, "M: Hi."), (0, "Seen it?"), (1, "W: no"), (2, "M: Oh")]),
        (
            'The Ferry\r\n\r\nMr. Lee said "Go." Émile went\r\nhome. Go. Go\r\non. Go. ',
            [
                (0, "The Ferry"),
                (2, 'Mr. Lee said "Go."'),
                (2, "Émile went home."),
                (3, "Go."),
                (3, "Go on."),
                (4, "Go."),
            ],
        ),
        (f"\n{LONG_ROW}\nAnn. 雨だ。傘は？", [(1, f"{LONG_ROW} Ann. 雨だ。"), (2, "傘は？")]),
        ("雨だ。\nand wind.", [(0, "雨だ。"), (1, "and wind.")]),
        (f"<Ann> {LONG_ROW}\n<Bob> no", [(0, f"<Ann> {LONG_ROW}"), (1, "<Bob> no")]),
    ],
)
def test_text_file_sentences_have_the_row_on_which_they_start(tmp_path, text, expected):
    story = read_prose(write_file(tmp_path / "tale.txt", text))
    assert list(zip(story.start, story.lines, strict=True)) == expected
    assert story.end == [start + 1 for start in story.start]


@pytest.mark.parametrize("line", [r"<Ann> It is in D:\notes\here", "If a<b and c>d", "&amp; {y:i} [br] <br> &copy=1"])
def test_text_file_is_not_parsed_as_markup(tmp_path, line):
    assert read_prose(write_file(tmp_path / "tale.TXT", line)).lines == [line]


def test_wiki_plot_is_indexed_by_sentence(tmp_path):
    assert read_prose(write_file(tmp_path / "a.wiki", "One. Two.\nThree.")).start == [0, 1, 2]


def test_descriptions_plots_and_scripts(tmp_path):
    dvs = write_file(tmp_path / "a.dvs", format_srt([(1, 2, "12-34 She runs. {pause}")]))
    assert read_valid_cues(dvs, is_description=True).lines == ["She runs."]
    split = read_prose(write_file(tmp_path / "a.split.wiki", "One.\r\n\r\nThree.\r\n".encode("utf-16")))
    assert (split.lines, split.start) == (["One.", "Three."], [0, 2])
    assert read_prose(write_file(tmp_path / "a.wiki", "Dr. No waits. He leaves!")).lines == [
        "Dr. No waits.",
        "He leaves!",
    ]
    assert read_prose(write_file(tmp_path / "a.script", "<b>RICK</b> Play it.\n</pre>\n")).lines == ["RICK Play it."]


@pytest.mark.parametrize("content", [b"", b"not subtitles at all", bytes(range(256)) * 4, b"WEBVTT\n\n"])
def test_error_names_the_invalid_file(tmp_path, content):
    with pytest.raises(RwmnError, match="invalid.srt"):
        read_valid_cues(write_file(tmp_path / "invalid.srt", content))


def test_size_and_line_count_limits(tmp_path):
    with (tmp_path / "large.srt").open("wb") as file:
        file.truncate(1 << 40)
    write_file(tmp_path / "long.srt", format_srt([(1, 2, "a")]) * (MAX_LINES + 1))
    for name in ("large.srt", "long.srt"):
        with pytest.raises(RwmnError, match=f"{name}.*past the limit"):
            read_valid_cues(tmp_path / name)


def test_subtitles_of_another_cut_are_an_error_but_a_late_credit_is_not(data_directory, fake_backbone):
    write_file(data_directory / "alpha.srt", format_srt([(1, 2, "In."), (60, 61, "Out."), (70, 71, "Out.")]))
    write_file(
        data_directory / "S01/beta.srt", format_srt([(1, 2, "In."), (2, 3, "In."), (70, 71, "Subtitles by Ann.")])
    )
    failed = extract(data_directory, "cache", **fake_backbone.flags).stages["frames"].failed
    assert list(failed) == ["alpha"]
    assert "alpha.srt" in failed["alpha"]
    assert "another cut" in failed["alpha"]
    assert read_arrays("cache/movie/S01/beta.h5")["has_footage"].tolist() == [True, True, False]
