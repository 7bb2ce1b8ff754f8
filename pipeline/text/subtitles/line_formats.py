"""Parse the formats that have one cue on each line: ASS and SSA, MicroDVD, MPL2 and TMP."""

import re
from collections.abc import Callable, Iterator

from pipeline.text.subtitles.cue import Cue, InvalidCue, parse_timestamp

ASS_DEFAULT_COLUMNS = "layer start end style name marginl marginr marginv effect text".split()
ASS_IGNORED_EVENTS = ("comment", "picture", "sound", "movie", "command", ";")
ASS_OVERRIDE_BLOCK = re.compile(r"(\{[^{}]*\})")
ASS_DRAWING_SCALE = re.compile(r"\\p(?![a-z])\s*(\d*)")
DETECTION_LINE_COUNT = 100


def read_ass(text: str) -> Iterator[Cue | InvalidCue]:
    """Yield each distinct dialogue event. The column order comes from the Format line, which pysubs2 ignores."""
    columns = ASS_DEFAULT_COLUMNS
    seen_cues = set()  # the border and the shadow of a line are often duplicate events on other layers
    section = ""
    for line_number, line in enumerate(text.split("\n"), 1):
        descriptor, _, content = line.partition(":")
        descriptor = descriptor.strip().lower()
        if descriptor.startswith("[") and descriptor.endswith("]") and "," not in descriptor:
            section = descriptor
        elif descriptor == "format" and _is_event_format(content):
            columns = _parse_column_names(content)
        elif descriptor == "dialogue":
            try:
                cue = _parse_dialogue(content.rstrip(), columns)
            except ValueError, KeyError:
                yield InvalidCue(line_number, line)
                continue
            if cue not in seen_cues:
                seen_cues.add(cue)
                yield cue
        elif section == "[events]" and line.strip() and not descriptor.startswith(ASS_IGNORED_EVENTS):
            yield InvalidCue(line_number, line)


def read_line_format(text: str, get_frame_rate: Callable[[], float]) -> Iterator[Cue | InvalidCue]:
    """Parse MicroDVD, MPL2 or TMP with pysubs2. Yield nothing if `text` is none of those.

    MicroDVD has frame numbers. `get_frame_rate` is called if its first line does not give the rate.
    """
    import pysubs2
    from pysubs2.formats import microdvd, mpl2, tmp

    patterns = {"microdvd": microdvd.MICRODVD_LINE, "mpl2": mpl2.MPL2_FORMAT, "tmp": tmp.TMP_LINE}
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]

    def count_matches(format_name: str) -> int:
        return sum(bool(patterns[format_name].match(line)) for _, line in lines[:DETECTION_LINE_COUNT])

    format_name = max(patterns, key=count_matches)
    pattern = patterns[format_name]
    valid_text = "\n".join(line for _, line in lines if pattern.match(line))
    if not valid_text:
        return
    yield from (InvalidCue(number, line) for number, line in lines if not pattern.match(line))
    try:
        events = pysubs2.SSAFile.from_string(valid_text, format_=format_name)
    except pysubs2.UnknownFPSError:
        events = pysubs2.SSAFile.from_string(valid_text, format_=format_name, fps=get_frame_rate())
    yield from (Cue(event.start / 1000, event.end / 1000, event.text) for event in events)


def _parse_column_names(format_line: str) -> list[str]:
    return format_line.rstrip().lower().replace(" ", "").split(",")


def _is_event_format(format_line: str) -> bool:
    """The styles section has a Format line too."""
    return {"start", "text"}.issubset(_parse_column_names(format_line))


def _parse_dialogue(content: str, columns: list[str]) -> Cue:
    # Only the text column can contain commas, so the others are split off from both ends.
    text_index = columns.index("text")
    *leading_values, remainder = content.split(",", text_index)
    remaining_values = remainder.rsplit(",", len(columns) - 1 - text_index)
    fields = dict(zip(columns, leading_values + remaining_values, strict=True))
    return Cue(parse_timestamp(fields["start"]), parse_timestamp(fields["end"]), _extract_ass_text(remaining_values[0]))


def _extract_ass_text(event_text: str) -> str:
    """Return `event_text` without override blocks and without the drawing commands between `\\p1` and `\\p0`."""
    fragments = []
    is_drawing = False
    for index, fragment in enumerate(ASS_OVERRIDE_BLOCK.split(event_text)):
        if index % 2 == 0:
            fragments.append(" " if is_drawing else fragment)
        elif scales := ASS_DRAWING_SCALE.findall(fragment):
            is_drawing = bool(scales[-1].strip("0"))
    return "".join(fragments).replace(r"\h", " ").strip()
