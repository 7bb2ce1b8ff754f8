"""Strip markup from text, and split prose into the lines of a story."""

import html
import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, islice
from pathlib import Path

import regex

from pipeline.errors import RwmnError
from pipeline.media.timeline import build_story
from pipeline.records import Story
from pipeline.text.files import MAX_STORY_MB, read_text, sanitize_text

MAX_LINES = 100_000
MARKUP = re.compile(
    r"(?P<break>(?i:<br\s*/?>|\[br\])|\\[NnHh])"
    r"|<\s*/\s*[a-zA-Z][^<>]*>|<[a-zA-Z!][^<>]*>|< *[ibus] *>|<[\d:.]+>"  # HTML's tags, and WebVTT's
    r"|\{(?:\s*\\[^{}]*|[a-zA-Z]:[^{}]*|an?\d+|/?[ibu][01]?|)\}"  # ASS's and MicroDVD's: other braces contain dialogue
)
SENTENCE_END = regex.compile(
    r"(?<!\p{Lu}\.)(?<!\b[DJMS][rst]\.)(?<!Mrs\.)(?<=[.!?][\"”]?)\s+(?=[\"“¿¡]?\p{Lu})|(?<=[。！？])(?![」』”。！？])"
)
CHAT_SPEAKER = re.compile(r"<[\w-]+> ")  # as in chat logs: <Bob> Hello
MIN_WRAPPED_ROW_LENGTH = 60  # a shorter row was not wrapped at a margin


def extract_plain_rows(text: str) -> list[str]:
    """Return the non-blank rows of `text`, without markup."""
    text = html.unescape(MARKUP.sub(lambda match: "\n" if match["break"] else "", text))
    return list(filter(None, map(_normalize_line, text.split("\n"))))


def read_prose(path: Path) -> Story:
    """Read a plot, a script or a text file. Paragraphs are split into sentences, except in `.split.wiki` and scripts.

    In a `.txt` file, `start` is the 0-based row on which the sentence starts. In a `.wiki` file it is the sentence
    index, which MovieQA's `plot_alignment` refers to.
    """
    rows = read_text(path, MAX_STORY_MB).split("\n")
    check_line_count(len(rows) // 2, path)  # every other row may be blank
    if path.suffix.lower() == ".txt":
        indexed_lines = _split_plain_text(rows)
    else:
        if path.suffix == ".wiki" and path.suffixes[-2:] != [".split", ".wiki"]:
            rows = [sentence for row in rows for sentence in SENTENCE_END.split(row)]
        indexed_lines = ((index, " ".join(extract_plain_rows(row))) for index, row in enumerate(rows))
    spans = ((index, index + 1, line) for index, line in indexed_lines if line)
    story = build_story(list(islice(spans, MAX_LINES + 1)))
    check_line_count(len(story.lines), path)
    if not story.lines:
        raise RwmnError(f"{path}: it has no text")
    return story


def check_line_count(line_count: int, location: object) -> None:
    if line_count > MAX_LINES:
        raise RwmnError(f"{location}: past the limit of {MAX_LINES:,} lines in a story")


def _normalize_line(text: str) -> str:
    """Collapse whitespace and escape control characters."""
    return sanitize_text(" ".join(text.replace("\0", "").split()))


def _split_plain_text(rows: list[str]) -> Iterator[tuple[int, str]]:
    """Yield each sentence with the index of the row on which it starts."""
    for first_row_index, paragraph_rows in _group_wrapped_rows(rows):
        paragraph = " ".join(paragraph_rows)
        row_end_offsets = list(accumulate(len(row) + 1 for row in paragraph_rows))
        offset = 0
        for sentence in map(str.strip, SENTENCE_END.splititer(paragraph)):
            offset = paragraph.index(sentence, offset)
            yield first_row_index + bisect_right(row_end_offsets, offset), _normalize_line(sentence)
            offset += len(sentence)


def _group_wrapped_rows(rows: list[str]) -> Iterator[tuple[int, list[str]]]:
    """Yield each run of rows that were wrapped within a sentence, with the index of its first row."""
    group: list[str] = []
    for index, row in enumerate([*map(str.strip, rows), ""]):
        if group and not _is_continuation(group[-1], row):
            yield index - len(group), group
            group = []
        if row:
            group.append(row)


def _is_continuation(previous_row: str, row: str) -> bool:
    """Return True if `row` continues the last sentence of `previous_row`. A speaker's turn never does."""
    is_speaker_turn = ":" in " ".join(row.split()[:3]) or CHAT_SPEAKER.match(row)
    if not row or is_speaker_turn:
        return False
    is_sentence_open = previous_row[-1] not in '.!?…"”。！？'
    return row[0].islower() or (is_sentence_open and len(previous_row) >= MIN_WRAPPED_ROW_LENGTH)
