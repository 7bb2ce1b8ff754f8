from pipeline.text.transcripts import Line, Transcript, Word, merge_tracks, split_lines

DIALOGUE = [Line(1, 3, "Bring the green lantern.", "en"), Line(9, 11, "The baker found a ring.", "en")]


def test_lines_are_sentences_of_limited_duration():
    texts = "Ask Dr. Lee. Why? ♪ Because".split()
    words = [Word(index, index + 0.9, f" {text}") for index, text in enumerate(texts)] + [Word(20, 21, " later")]
    assert [line.text for line in split_lines(words, "en")] == ["Ask Dr. Lee.", "Why?", "♪ Because", "later"]
    unpunctuated = [Word(index, index + 1, " and") for index in range(60)]
    assert max(line.end - line.start for line in split_lines(unpunctuated, "en")) == 13


def test_merge_keeps_crosstalk_and_drops_duplicates():
    crosstalk = Line(2, 4, "Nobody locks the gate.", "en")
    repetition = Line(20, 22, "Bring the green lantern.", "en")
    duplicate = Line(1.1, 3.1, "bring a green lantern", "en")
    transcripts = {1: Transcript(DIALOGUE), 2: Transcript([duplicate]), 3: Transcript([crosstalk, repetition])}
    assert merge_tracks(transcripts) == (Transcript([*DIALOGUE, crosstalk, repetition]), [1, 3])


def test_merge_drops_an_untagged_dub_and_keeps_an_interpreter():
    dub = [Line(1, 2, "Trae la linterna.", "es"), Line(3, 4, "La verde.", "es"), Line(9, 12, "Un anillo.", "es")]
    interpreter = [Line(4, 6, "Apporte la lanterne verte.", "fr")]
    transcripts = {1: Transcript(DIALOGUE), 2: Transcript(dub), 3: Transcript(interpreter)}
    assert merge_tracks(transcripts) == (Transcript([*DIALOGUE, *interpreter]), [1, 3])
