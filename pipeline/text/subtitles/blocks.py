"""Parse SRT, WebVTT, SBV and SubViewer, in which a cue is an optional identifier, a timing line and text.

pysubs2 and ffmpeg are not used: both silently append a cue with a corrupt timing line to the previous cue.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from pipeline.text.subtitles.cue import Cue, InvalidCue, parse_timestamp

TIMESTAMP = r"-?\d{1,4}(?: ?[:.,;] ?\d{1,4}){2,3}|\d\d:\d\d(?= *-->|$)"
SEPARATOR = r"[-–—=][-–— ]{0,4}(?:>|&gt;)|→|,|[-–—]{1,3}|\s"
TIMING_LINE = re.compile(
    rf"(?:\d+\s+)??(?P<start>{TIMESTAMP})\s*(?P<separator>{SEPARATOR})\s*(?P<end>{TIMESTAMP})(?P<suffix>\s.*)?"
)
TIMESTAMP_SUFFIX = re.compile(r":\d\d[,.]\d{3}$")
MIN_TIMING_LINE_LENGTH = 11
MAX_CUE_NUMBER_DIGITS = 9
SUBVIEWER_HEADER_LINES = 30
WEBVTT_METADATA_BLOCKS = ("NOTE", "STYLE", "REGION", "WEBVTT")


class _CueHeader(NamedTuple):
    start_index: int  # of the identifier's line, or of the timing line if there is no identifier
    timing_index: int
    number: int | None
    cue: Cue  # its text is whatever follows the timestamps on the timing line


def read_blocks(text: str) -> Iterator[Cue | InvalidCue]:
    """Yield the cues of `text` and the invalid text between them. Yield nothing if it has no timing line."""
    lines = [line.strip() for line in text.split("\n")]
    if text.lstrip().startswith("[INFORMATION]"):
        lines = _blank_subviewer_header(lines)
    is_webvtt = text.lstrip().startswith("WEBVTT")
    headers = list(_find_cue_headers(lines, is_webvtt))
    if not headers:
        return

    yield from _report_paragraphs(lines, 0, headers[0].start_index, is_webvtt)
    for header, next_header in zip(headers, [*headers[1:], None], strict=True):
        identifier_lines = lines[header.start_index : header.timing_index]
        if _is_invalid_identifier(identifier_lines, header.start_index, is_webvtt):
            yield InvalidCue(header.start_index + 1, " ".join(identifier_lines))

        body_start = header.timing_index + 1
        body_end = next_header.start_index if next_header else len(lines)
        body = lines[body_start:body_end]
        expected_number = None if header.number is None else header.number + 1
        next_number = next_header.number if next_header else None
        text_line_count = _count_text_lines(body, is_webvtt, expected_number, next_number)
        yield header.cue._replace(text="\n".join([header.cue.text, *body[:text_line_count]]))
        yield from _report_paragraphs(lines, body_start + text_line_count, body_end, is_webvtt)


def _blank_subviewer_header(lines: list[str]) -> list[str]:
    """Return `lines` with tags such as [TITLE] blanked. Bracketed text after a timing line belongs to a cue."""
    lines = lines.copy()
    for index, line in enumerate(lines[:SUBVIEWER_HEADER_LINES]):
        if line.startswith("[") and not TIMING_LINE.match(lines[index - 1]):
            lines[index] = ""
    return lines


def _find_cue_headers(lines: list[str], is_webvtt: bool) -> Iterator[_CueHeader]:
    for index, line in enumerate(lines):
        if len(line) >= MIN_TIMING_LINE_LENGTH and (cue := _parse_timing_line(lines, index)):
            start_index = _find_cue_start(lines, index, is_webvtt)
            yield _CueHeader(start_index, index, _parse_cue_number(lines[start_index:index]), cue)


def _parse_timing_line(lines: list[str], index: int) -> Cue | None:
    """Return the cue that `lines[index]` starts, or None if that is not a timing line."""
    match = TIMING_LINE.fullmatch(lines[index])
    if match is None:
        return None
    # Words with an inner colon are cue settings, such as line:0.
    text = " ".join(word for word in (match["suffix"] or "").split() if ":" not in word[1:-1])
    if not _has_letters(text):
        text = ""
    # Timestamps without an arrow, or with text after them, are dialogue unless they are at the start of a block.
    is_unambiguous = match["separator"].endswith((">", ",")) and not text
    is_block_start = index == 0 or not lines[index - 1] or lines[index - 1].isdecimal()
    if not is_unambiguous and not is_block_start:
        return None
    try:
        return Cue(parse_timestamp(match["start"]), parse_timestamp(match["end"]), text)
    except ValueError:
        return None


def _find_cue_start(lines: list[str], timing_index: int, is_webvtt: bool) -> int:
    """Return the index of the first line of the cue's identifier, or `timing_index` if it has none."""
    block_start = timing_index
    while block_start > 0 and lines[block_start - 1] and not TIMING_LINE.fullmatch(lines[block_start - 1]):
        block_start -= 1
    previous_index = next((index for index in reversed(range(block_start)) if lines[index]), None)  # not blank
    if previous_index is None:
        return block_start

    preceding_count = timing_index - block_start
    if preceding_count == 0:
        # In a double-spaced file, blank lines surround both the cue number and the timing line.
        following_line = lines[min(timing_index + 1, len(lines) - 1)]
        is_isolated = previous_index == 0 or not (lines[previous_index - 1] or following_line)
        return previous_index if is_isolated and lines[previous_index].isdecimal() else timing_index

    follows_blank_line = previous_index < block_start - 1
    if not TIMING_LINE.fullmatch(lines[previous_index]) or (follows_blank_line and preceding_count == 1):
        return block_start
    # The preceding lines are the previous cue's text, with no blank line after it. The last may be a cue number.
    has_number = lines[timing_index - 1].isdecimal() and (not is_webvtt or preceding_count > 1)
    return timing_index - 1 if has_number else timing_index


def _is_invalid_identifier(identifier_lines: list[str], start_index: int, is_webvtt: bool) -> bool:
    """An identifier is a number or, in WebVTT, any one line without an arrow. WebVTT's file header is exempt."""
    if not is_webvtt:
        return any(map(_has_letters, identifier_lines))
    return start_index > 0 and (len(identifier_lines) > 1 or "-->" in "".join(identifier_lines))


def _count_text_lines(body: list[str], is_webvtt: bool, expected_number: int | None, next_number: int | None) -> int:
    """Return how many lines of `body`, which lies between two cues, are the text of the first.

    The remaining lines belong to a corrupt cue. `expected_number` is the first cue's number plus 1, and `next_number`
    is the second cue's number.
    """
    is_consecutive = expected_number is not None and next_number == expected_number
    may_skip_cue = expected_number is None or next_number not in (expected_number, None)
    has_text = False
    for index, line in enumerate(body):
        if not line:
            continue
        follows_blank_line = index > 0 and not body[index - 1]

        may_be_timing_line = "-->" in line and (follows_blank_line or has_text or not line[0].isalpha())
        if may_be_timing_line and not is_consecutive and _is_mostly_digits(line):
            return index - 1 if index > 0 and body[index - 1].isdecimal() else index

        if expected_number is not None and _parse_cue_number([line]) == expected_number:
            has_next_line = any(body[index + 1 : index + 2])
            if follows_blank_line or (has_text and not is_consecutive and has_next_line):
                return index

        if follows_blank_line and is_webvtt and (has_text or line.startswith(WEBVTT_METADATA_BLOCKS)):
            return index
        # A blank line inside a cue's text is accepted unless the cue numbers allow a missing cue here.
        if follows_blank_line and has_text and (may_skip_cue or any(map(_has_timestamp, body[index : index + 2]))):
            return index
        has_text = True
    return len(body)


def _report_paragraphs(lines: list[str], start_index: int, end_index: int, is_webvtt: bool) -> Iterator[InvalidCue]:
    """Yield each paragraph of `lines[start_index:end_index]`, except WebVTT's metadata blocks."""
    line_number = start_index + 1
    for paragraph in "\n".join(lines[start_index:end_index]).split("\n\n"):
        is_metadata = is_webvtt and paragraph.lstrip().startswith(WEBVTT_METADATA_BLOCKS)
        if paragraph.strip() and not is_metadata:
            leading_newline_count = len(paragraph) - len(paragraph.lstrip("\n"))
            yield InvalidCue(line_number + leading_newline_count, paragraph)
        line_number += paragraph.count("\n") + 2


def _parse_cue_number(lines: list[str]) -> int | None:
    """Return the value of the last line that is only a number."""
    for line in reversed(lines):
        if line.isdecimal() and len(line) <= MAX_CUE_NUMBER_DIGITS:
            return int(line)
    return None


def _has_timestamp(line: str) -> bool:
    """Return True if `line` has the end of a timestamp, or a colon and as many digits as HH:MM:SS."""
    return bool(TIMESTAMP_SUFFIX.search(line)) or (":" in line and sum(map(str.isdigit, line)) >= 6)


def _is_mostly_digits(line: str) -> bool:
    return sum(map(str.isdigit, line)) >= max(4, 2 * sum(map(str.isalpha, line)))


def _has_letters(line: str) -> bool:
    return any(map(str.isalpha, line))
