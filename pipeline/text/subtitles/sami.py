"""Parse SAMI subtitles, in which each SYNC tag has a start time and a paragraph for each language class."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from pipeline.media.labels import to_language_code
from pipeline.text.subtitles.cue import DEFAULT_CUE_SECONDS, Cue, InvalidCue
from pipeline.text.subtitles.tags import Tag, parse_tags

MAX_START_DIGITS = 8


@dataclass
class _Paragraph:
    sync: Tag
    class_name: str  # empty if it has none
    fragments: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.fragments)


def read_sami(text: str, language: str | None) -> Iterator[Cue | InvalidCue]:
    """Yield the cues in `language`, or else those of the most frequent class. Each cue ends when the next starts."""
    paragraphs = _parse_paragraphs(text)
    class_counts = Counter(
        paragraph.class_name for paragraph in paragraphs if paragraph.class_name and paragraph.text.strip()
    )
    selected_class = _select_class(class_counts, language or "en")
    # A class that occurs only once is presumed to be a misspelling of the selected one, unless its SYNC tag also has
    # a paragraph of a valid class.
    valid_classes = {name for name, count in class_counts.items() if count > 1 or name == selected_class}
    syncs_with_valid_class = {id(paragraph.sync) for paragraph in paragraphs if paragraph.class_name in valid_classes}

    text_by_start: dict[float, list[str]] = defaultdict(list)
    for paragraph in paragraphs:
        has_text = bool(paragraph.text.strip())
        start_ms = paragraph.sync.attributes.get("start", "").removesuffix("ms").strip()
        if not start_ms.isdecimal() or len(start_ms) > MAX_START_DIGITS:
            if has_text:
                yield InvalidCue(paragraph.sync.line, paragraph.text)
        elif (
            paragraph.class_name == selected_class
            or (has_text and not paragraph.class_name)
            or id(paragraph.sync) not in syncs_with_valid_class
        ):
            text_by_start[int(start_ms) / 1000].append(f"\n{paragraph.text}")

    starts = sorted(text_by_start)
    for index, start in enumerate(starts):
        end = starts[index + 1] if index + 1 < len(starts) else start + DEFAULT_CUE_SECONDS
        yield Cue(start, end, "".join(text_by_start[start]))


def _parse_paragraphs(text: str) -> list[_Paragraph]:
    """Return a paragraph for each P tag, and one without a class for the text that directly follows each SYNC tag."""
    paragraphs: list[_Paragraph] = []
    for tag in parse_tags(text):
        if tag.name == "sync":
            paragraphs.append(_Paragraph(tag, ""))
        if not paragraphs or tag.name in ("rt", "rp"):  # ruby annotations
            continue
        is_speaker_name = tag.attributes.get("id", "").lower() == "source"
        if tag.name == "p" and not is_speaker_name:
            paragraphs.append(_Paragraph(paragraphs[-1].sync, tag.attributes.get("class", "").lower()))
        paragraphs[-1].fragments.append(f"\n{tag.text}" if tag.name == "br" else tag.text)
    return paragraphs


def _select_class(class_counts: Counter[str], language: str) -> str:
    def get_rank(class_name: str) -> tuple[bool, int]:
        # Classes start with a language code, as in ENCC and ENUSCC, but Korean is usually KRCC.
        class_language = to_language_code(class_name[:2].replace("kr", "ko"))
        return class_language == language, class_counts[class_name]

    return max(class_counts, key=get_rank, default="")
