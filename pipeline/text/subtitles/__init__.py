"""Parse subtitles into a story. The format is detected from the text, never from the file extension."""

from collections.abc import Callable, Iterable, Sequence

from pipeline.errors import RwmnError
from pipeline.media.timeline import build_story
from pipeline.records import Story
from pipeline.text.lines import check_line_count, extract_plain_rows
from pipeline.text.subtitles.blocks import read_blocks
from pipeline.text.subtitles.cue import Cue, InvalidCue
from pipeline.text.subtitles.line_formats import read_ass, read_line_format
from pipeline.text.subtitles.repeats import Caption, deduplicate_captions
from pipeline.text.subtitles.sami import read_sami
from pipeline.text.subtitles.ttml import read_ttml
from pipeline.text.subtitles.webvtt import resolve_spans

FORMAT_NAMES = "SRT, WebVTT, ASS, SAMI, TTML, SBV or MicroDVD"
# How often a cue is allowed to contain each marker. This bounds the cue count before the text is parsed.
MARKERS_PER_CUE = {"-->": 1, "\n": 8, "}{": 4, "<": 40}
DETECTION_LENGTH = 4000
MAX_QUOTED_CUES = 20
MAX_LISTED_LINE_NUMBERS = 500
MAX_QUOTE_LENGTH = 60


def parse_cues(
    text: str, location: object, language: str | None, get_frame_rate: Callable[[], float]
) -> list[Cue | InvalidCue]:
    """Return the valid and invalid cues of `text`. `location` names the file or track in errors.

    `language` selects among SAMI's classes, and `get_frame_rate` is called for MicroDVD without a rate.
    """
    check_line_count(max(text.count(marker) // count for marker, count in MARKERS_PER_CUE.items()), location)
    prefix = text.lstrip()[:DETECTION_LENGTH].lower()
    try:
        if prefix.startswith("<") and ("<sami" in prefix or "<sync" in prefix):
            return list(read_sami(text, language))
        if prefix.startswith("<") and ("<tt" in prefix or ":tt" in prefix):
            return list(read_ttml(text))
        if "[script info]" in prefix[:200] or ("-->" not in prefix and "\ndialogue:" in text.lower()):
            return list(read_ass(text))
        return list(read_blocks(text)) or list(read_line_format(text, get_frame_rate))
    except (ValueError, ArithmeticError) as error:
        raise RwmnError(f"{location}: not valid {FORMAT_NAMES} ({error})") from error


def convert_cues(cues: Iterable[Cue | InvalidCue], location: object, name: str) -> tuple[Story, list[str]]:
    """Return the story of the valid `cues`, and notes on the invalid ones.

    `location` names the file or track in errors, and `name` does in notes.
    """
    captions = []
    invalid_cues = []
    for cue in cues:
        if isinstance(cue, InvalidCue):
            invalid_cues.append(cue)
        elif rows := extract_plain_rows(resolve_spans(_fix_mojibake(cue.text))):
            captions.append(Caption(cue.start, max(cue.start, cue.end), rows, cue.text))
    check_line_count(len(captions), location)
    story = build_story([(caption.start, caption.end, caption.text) for caption in deduplicate_captions(captions)])
    return story, _describe_invalid_cues(invalid_cues, name)


def _describe_invalid_cues(cues: Sequence[InvalidCue], name: str) -> list[str]:
    notes = []
    for cue in cues[:MAX_QUOTED_CUES]:
        quote = " ".join(extract_plain_rows(cue.text))[:MAX_QUOTE_LENGTH]
        notes.append(f"{name}, line {cue.line_number}: left out, as it is not a valid cue: {quote}")
    if remaining_cues := cues[MAX_QUOTED_CUES:]:
        line_numbers = ", ".join(str(cue.line_number) for cue in remaining_cues[:MAX_LISTED_LINE_NUMBERS])
        notes.append(f"{name}: {len(remaining_cues)} more are left out, at lines {line_numbers}")
    return notes


def _fix_mojibake(text: str) -> str:
    """Restore UTF-8 text that was decoded with a code page and saved again."""
    if text.isascii():
        return text
    from ftfy import fix_encoding

    return fix_encoding(text)
