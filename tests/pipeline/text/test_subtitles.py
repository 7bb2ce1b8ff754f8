"""Corrupt, irregular and repetitive subtitles give the same lines as a clean file."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from pipeline.text.files import decode_text
from pipeline.text.subtitles import convert_cues, parse_cues
from tests.inputs import format_srt, format_timestamp

CUES = [
    (1, 2, "Où est Zoé ?"),
    (3, 4, "Très loin, à Nîmes."),
    (5, 6, "7"),
    (7, 8, "Déjà ? Ça alors."),
    (9, 10, "Adieu."),
]


def parse_subtitles(content):
    text = decode_text(content if isinstance(content, bytes) else content.encode(), "movie")
    story, notes = convert_cues(parse_cues(text, "movie", None, lambda: 25), "movie", "movie")
    return list(zip(story.start, story.end, story.lines, strict=True)), notes


def format_webvtt(cues):
    return "WEBVTT\n\n" + "".join(
        f"{format_timestamp(start, '.')} --> {format_timestamp(end, '.')}\n{text}\n\n" for start, end, text in cues
    )


@pytest.mark.parametrize(
    "timing_line",
    [
        "0:0:3,0 --> 0:0:4,0",
        "00:00:03-->00:00:04",
        "00.00.03.000 - -> 00.00.04.000",
        "00:03,000 → 00:04,000",
        "00:00:03;000 --&gt; 00:00:04;000  X1:40 X2:600",
        "00:00:03,000 00:00:04,000",
    ],
)
def test_irregular_timing_lines(timing_line):
    assert parse_subtitles(format_srt(CUES).replace("00:00:03,000 --> 00:00:04,000", timing_line)) == (CUES, [])


@pytest.mark.parametrize(
    "content",
    [
        format_srt(CUES).replace("\n", "\n\n"),
        format_srt(CUES).replace("\n\n", "\n"),
        format_srt(CUES).replace("\n", " \n"),
        format_srt(CUES).replace("loin, ", "loin,\n\n"),
        format_srt(CUES).replace("000\n", "000\n\n"),
        "".join(block.partition("\n")[2] + "\n\n" for block in format_srt(CUES).split("\n\n")),
        "\ufeff" + format_srt(CUES[:2]) + "\ufeff" + format_srt(CUES[2:]) + "\x1a",
        format_srt(CUES).encode() + bytes(4096),
        format_srt(CUES).encode().decode("cp1252"),
        format_srt(CUES[:3]).encode() + format_srt(CUES[3:]).encode("cp1252"),
        format_webvtt(CUES).replace(
            "\n\n00:00:03", "\n\nNOTE 2 remarks\n\nSTYLE\n::cue { color: red }\n\nsecond\n00:00:03"
        ),
        "[INFORMATION]\n[TITLE]Zoé\n[SUBTITLE]\n"
        + format_webvtt(CUES)[8:].replace(" --> ", ",").replace(", ", ",[br]"),
    ],
    ids=range(12),
)
def test_layouts_and_encodings(content):
    assert parse_subtitles(content) == (CUES, [])


@pytest.mark.parametrize(
    "line",
    [
        "From 00:10:00,000 to 00:12:30,000.",
        "00:10:00 --> 00:12:30 is the tape",
        "At 00:10:00,000 --> 00:12:30,000",
        "10:30",
        "{ Gulls cry }",
        "a --> b",
    ],
)
def test_text_that_resembles_a_timing_line_or_markup(line):
    cues = [CUES[0], (3, 4, line), CUES[2]]
    assert parse_subtitles(format_srt(cues)) == parse_subtitles(format_webvtt(cues)) == (cues, [])


@pytest.mark.parametrize(
    "timing_line", ["00:00:0x,000 --> 00:00:04,000\n", "00:00:03,000 -->\n", "three to four\n", ""]
)
def test_cue_with_invalid_timing_line_is_omitted_and_reported(timing_line):
    cues, (note,) = parse_subtitles(format_srt(CUES).replace("00:00:03,000 --> 00:00:04,000\n", timing_line))
    assert cues == [CUES[0], *CUES[2:]]
    assert "line 5" in note
    assert "Très loin" in note


def test_last_cue_with_a_truncated_header_is_not_merged_into_the_previous_one():
    cues, (note,) = parse_subtitles(format_srt(CUES).replace("5\n00:00:09,000 --> 00:00", ""))
    assert cues == CUES[:-1]
    assert "Adieu." in note


def test_text_outside_webvtt_cues_is_reported():
    cues, (note,) = parse_subtitles(format_webvtt(CUES).replace("Adieu.\n", "Adieu.\n\nSubtitles by Ann\n"))
    assert cues == CUES
    assert "Subtitles by Ann" in note


def test_ass_with_custom_columns_layers_and_drawings():
    rows = [f"Dialogue: Main,0:00:{end:02}.00,0:00:{start:02}.00,{{a remark}}{text}" for start, end, text in CUES]
    rows += [rows[0], "Dialogue: Main,0:00:02.00,0:00:01.00,{\\p1}m 0 0 l 9 9", "Dialogue: Main,soon,0:00:01.00,Lost"]
    cues, (note,) = parse_subtitles("[Script Info]\n[Events]\nFormat: Style, End, Start, Text\n" + "\n".join(rows))
    assert cues == CUES
    assert "line 11" in note


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"{\p1}m 0 0 l 9 9{\p0}Harbour office", "Harbour office"),
        (r"Exit{\an7\p4}m 0 0{\c&HFF&} l 9 9{\p0\b1}left\Nnow{\p1}m 1 1", "Exit left now"),
        (r"{\pos(1,2)\pbo3}No\hdra{\i1}wing", "No drawing"),
        (r"{\p1\p0}Text", "Text"),
    ],
)
def test_ass_keeps_the_text_around_a_drawing(text, expected):
    assert parse_subtitles(f"[Script Info]\n[Events]\nDialogue: 0,0:00:01.00,0:00:02.00,,,0,0,0,,{text}") == (
        [(1, 2, expected)],
        [],
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<v Ann>Hello", "Ann: Hello"),
        ("<v.loud.first Dr. Ann Lee><i>Go</i></v><v\tTom &amp; Bob>No</v>", "Dr. Ann Lee: Go Tom & Bob: No"),
        ("<v Ann>Go\n<v Bob>No", "Ann: Go Bob: No"),
        ("<v Ann>ANN: Go", "ANN: Go"),
        ("<v Ann></v><v>Go", "Go"),
        ("<ruby>東<rt>とう</rt>京<rt.small><b>きょう</b></ruby>へ", "東京へ"),
        ("<v 花子><ruby>雨<rp>(</rp><rt>あめ</rt><rp>)</rp></ruby>だ", "花子: 雨だ"),
    ],
)
def test_webvtt_keeps_speakers_and_omits_ruby_text(text, expected):
    assert parse_subtitles(format_webvtt([(1, 2, text)])) == ([(1, 2, expected)], [])


def test_sami_omits_ruby_text():
    assert parse_subtitles("<SAMI><SYNC Start=1000><P><ruby>雨<rt>あめ</rt></ruby>だ")[0] == [(1, 5, "雨だ")]


def parse_ttml(body, parameters="", head=""):
    return parse_subtitles(
        '<tt xmlns="http://www.w3.org/ns/ttml" xmlns:ttp="http://www.w3.org/ns/ttml#parameter" '
        f"{parameters}><head>{head}</head><body>{body}</body></tt>"
    )


NTSC = 'ttp:frameRate="30" ttp:frameRateMultiplier="1000 1001"'
SMPTE = 'ttp:timeBase="smpte"'


@pytest.mark.parametrize(
    ("parameters", "expression", "expected"),
    [
        (f'{SMPTE} ttp:frameRate="24" ttp:frameRateMultiplier="1000 1001"', "01:00:00:00", 3603.6),
        (f"{SMPTE} {NTSC}", "01:00:00", 3603.6),
        (f'{SMPTE} {NTSC} ttp:dropMode="dropNTSC"', "00:01:00:02", 1800 * 1.001 / 30),
        (f'{SMPTE} {NTSC} ttp:dropMode="dropNTSC"', "01:00:00;00", 107_892 * 1.001 / 30),
        (f'{SMPTE} {NTSC} ttp:dropMode="dropPAL"', "00:02:00:04", 3600 * 1.001 / 30),
        (f'{SMPTE} {NTSC} ttp:dropMode="dropPAL"', "01:00:00:00", 107_892 * 1.001 / 30),
        (f'{NTSC} ttp:dropMode="dropNTSC"', "01:00:00:15", 3600.5005),
        ('ttp:frameRate="25" ttp:subFrameRate="2"', "00:00:01:05.1", 1.22),
        ('ttp:frameRate="25" ttp:subFrameRate="2"', "100t", 2),
        ('ttp:frameRate="120"', "00:00:01:108", 1.9),
        ('ttp:tickRate="10000000"', "15000000t", 1.5),
        (NTSC, "300f", 10.01),
        ("", "00:00:01:500", 1.5),
        ("", "00:00:01.3333333333333333", 1.333),
        ("", "1.5m", 90),
    ],
)
def test_ttml_time_expressions(parameters, expression, expected):
    cues, notes = parse_ttml(f'<div><p begin="{expression}" dur="1s">A</p></div>', parameters)
    assert cues == [(pytest.approx(expected, abs=0.001), pytest.approx(expected + 1, abs=0.001), "A")]
    assert not notes


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            '<div timeContainer="seq" begin="10s"><p dur="2s">A</p><p begin="1s" end="3s">B</p><p dur="1s"/>'
            '<p dur="1s">C</p></div>',
            [(10, 12, "A"), (13, 15, "B"), (16, 17, "C")],
        ),
        (
            '<div timeContainer="seq"><div><p end="5s">A</p><p begin="1s" end="2s">B</p></div>'
            '<div><p begin="1s" dur="1s">C</p></div></div>',
            [(0, 5, "A"), (1, 2, "B"), (6, 7, "C")],
        ),
        ('<div begin="1s" end="5s"><p begin="2s" end="9s">A</p><p>B</p></div>', [(1, 5, "B"), (3, 5, "A")]),
        ('<div><p begin="1s" end="9s" dur="2s">A</p><p begin="4s">B</p></div>', [(1, 3, "A"), (4, 8, "B")]),
        ('<p begin="5s"><span begin="1s"><span begin="1s" dur="2s">A</span></span></p>', [(7, 9, "A")]),
        ('<p begin="1s" timeContainer="seq"><span dur="1s">A</span> <span dur="2s">B</span></p>', [(1, 4, "A B")]),
        ('<p><span begin="3s" end="9s">A</span> <span begin="2s" end="4s">B</span></p>', [(2, 9, "A B")]),
    ],
)
def test_ttml_time_containers(body, expected):
    assert parse_ttml(body) == (expected, [])


def test_ttml_discontinuous_timecodes_are_absolute():
    body = '<div begin="00:00:10:00"><p begin="00:00:11:00" end="00:00:12:00">A</p></div>'
    assert parse_ttml(body, f'{SMPTE} ttp:markerMode="discontinuous"') == ([(11, 12, "A")], [])


@pytest.mark.parametrize(
    "paragraph", ['<p begin="soon" end="4s">Lost</p>', "<p>Lost</p>", '<div end="3s"><p begin="4s">Lost</p></div>']
)
def test_ttml_paragraph_without_valid_times_is_reported(paragraph):
    cues, (note,) = parse_ttml(f'<metadata>\n</metadata><p begin="1s" end="2s">A</p>\n{paragraph}')
    assert cues == [(1, 2, "A")]
    assert "Lost" in note


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("<![CDATA[a < b &amp; <p id='c'> <!-- d -->]]>!", "a < b &amp; <p id='c'> <!-- d -->!"),
        ("<metadata><ttm:desc>Note</ttm:desc><x:p a='b'>Note</x:p></metadata>Text", "Text"),
        ("<metadata/>Te<ttm:title>Note</ttm:title>xt<metadata>Note</metadata>", "Text"),
        ("Te<!-- <![CDATA[Note]]> -->xt", "Text"),
        (r"&lt;Bob&gt; D:\notes", r"<Bob> D:\notes"),
        ('<span tts:ruby="container"><span tts:ruby="base">雨</span><span tts:ruby="text">あめ</span></span>', "雨"),
        ('雨<span style="derived">あめ</span>だ', "雨だ"),
    ],
)
def test_ttml_text(content, expected):
    head = '<styling><style xml:id="ruby" tts:ruby="text"/><style xml:id="derived" style="ruby"/></styling>'
    body = f'<div><metadata>Note</metadata><p begin="1s" end="2s">{content}</p></div>'
    assert parse_ttml(body, head=head) == ([(1, 2, expected)], [])


def test_ttml_entities_are_not_expanded():
    document = '<!DOCTYPE tt [<!ENTITY name "expanded">]><tt><body><p begin="1s" end="2s">&name;</p></body></tt>'
    assert parse_subtitles(document) == ([(1, 2, "&name;")], [])


SPOKEN_LINES = ["come here", "no", "no", "no", "why not"]
SPOKEN_CUES = [(index, index + 1, line) for index, line in enumerate(SPOKEN_LINES)]


def create_roll_up_cues(row_count):
    return [(start, end, "\n".join(SPOKEN_LINES[max(0, end - row_count) : end])) for start, end, _ in SPOKEN_CUES]


def create_youtube_cues():
    cues = []
    for (start, end, line), previous_line in zip(SPOKEN_CUES, [" ", *SPOKEN_LINES], strict=False):
        cues += [(start, end - 0.01, f"{previous_line}\n{line}"), (end - 0.01, end, line)]
    return cues


@pytest.mark.parametrize(
    "cues",
    [create_youtube_cues(), create_roll_up_cues(2), create_roll_up_cues(3)],
    ids=["youtube", "two rows", "three rows"],
)
def test_roll_up_captions_are_deduplicated(cues):
    assert parse_subtitles(format_srt(cues)) == parse_subtitles(format_webvtt(cues)) == (SPOKEN_CUES, [])


@pytest.mark.parametrize(
    ("texts", "expected_end"), [(["<u>a</u> b c", "a <u>b</u> c", "a b <u>c</u>"], 6), (["a", "a b", "a b c"], 3)]
)
def test_highlighted_or_growing_captions_are_merged(texts, expected_end):
    cues, _ = parse_subtitles(format_srt([(index, index + 1, text) for index, text in enumerate(texts * 2)]))
    assert cues[0] == (0, expected_end, "a b c")


def test_invalid_byte_in_a_single_line_utf8_file():
    data = "Zoé, très tôt, à Nîmes, déjà: it".encode() + b"\x92s"
    assert decode_text(data, "qa") == "Zoé, très tôt, à Nîmes, déjà: it’s"


def test_repeated_dialogue_is_kept():
    cues, _ = parse_subtitles(format_srt(SPOKEN_CUES))
    assert cues == SPOKEN_CUES


# The file header and the cue template of each format.
TEMPLATES = {
    "srt": ("", "{number}\n{srt_start} --> {srt_end}\n{text}\n\n"),
    "vtt": ("WEBVTT\n\n", "{vtt_start} --> {vtt_end}\n{text}\n\n"),
    "ass": ("[Script Info]\n[Events]\n", "Dialogue: 0,{vtt_start},{vtt_end},Main,,0,0,0,,{text}\n"),
    "sub": ("{1}{1}25\n", "{{{start_frame}}}{{{end_frame}}}{text}\n"),
    "ttml": ("<tt><body><div>\n", '<p begin="{start}s" end="{end}s">{text}</p>\n'),
    "smi": (
        "<SAMI><BODY>\n",
        "<SYNC Start={start}000><P Class=ENCC>{text}\n<SYNC Start={end}000><P Class=ENCC>&nbsp;\n",
    ),
    "sbv": ("", "{vtt_start},{vtt_end}\n{text}\n\n"),
}
RANDOM_BYTES = st.binary(max_size=8) | st.text('0123456789:,.->< \n{}&"é', max_size=8).map(str.encode)


def format_cue(template, number, start, end, text):
    return template.format(
        number=number,
        text=text,
        start=start,
        end=end,
        start_frame=25 * start,
        end_frame=25 * end,
        srt_start=format_timestamp(start),
        srt_end=format_timestamp(end),
        vtt_start=format_timestamp(start, "."),
        vtt_end=format_timestamp(end, "."),
    )


@pytest.mark.parametrize("format_name", TEMPLATES)
@settings(max_examples=300)
@given(st.integers(0, len(CUES) - 1), st.integers(0, 70), st.integers(0, 40), RANDOM_BYTES)
def test_corrupt_cue_does_not_affect_the_others(format_name, cue_index, offset, length, replacement):
    header, template = TEMPLATES[format_name]
    blocks = [format_cue(template, number, *cue).encode() for number, cue in enumerate(CUES, 1)]
    body = blocks[cue_index].rstrip(b"\n")
    terminator = blocks[cue_index][len(body) :]
    offset %= len(body)
    # Without its number, the last SRT cue can be indistinguishable from a second paragraph of the previous cue.
    assume(format_name != "srt" or cue_index < len(CUES) - 1 or offset >= len("5\n"))
    blocks[cue_index] = body[:offset] + replacement + body[offset + length :] + terminator
    cues, _ = parse_subtitles(header.encode() + b"".join(blocks))
    assert set(cues) >= set(CUES) - {CUES[cue_index]}
