"""TTML and DFXP subtitles. Each paragraph is one cue.

ttconv is not used: it needs well-formed XML in TTML's namespace, refuses `dropPAL`, and starts a cue whose `begin` is
invalid at zero.
"""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass
from math import inf

from pipeline.text.subtitles.cue import DEFAULT_CUE_SECONDS, Cue, InvalidCue
from pipeline.text.subtitles.tags import Tag, parse_tags
from pipeline.text.subtitles.ttml_time import TimeBase

# No alternative scans past a second start marker, so that unclosed ones take linear time.
COMMENT_OR_CDATA = re.compile(
    r"<!--(?:(?!<!--).)*?-->|<!\[CDATA\[(?P<cdata>(?:(?!<!\[CDATA\[).)*?)\]\]>",
    re.DOTALL,
)
METADATA_NAME = r"(?:(?:\w+:)?(?:metadata|image|data)|ttm:(?:actor|agent|copyright|desc|item|name|title))"
METADATA_ELEMENT = re.compile(
    rf"<(?P<name>{METADATA_NAME})(?:\s[^<>]*)?(?<!/)>(?:(?!<(?P=name)[\s>]|</(?:\w+:)?body>).)*?</(?P=name)\s*>",
    re.DOTALL,
)
ASS_ESCAPE = re.compile(r"\\(?=[NnHh])")
RUBY_ANNOTATIONS = ("text", "textContainer", "delimiter")


@dataclass
class _Element:
    """An open body, div, p or span. Times are absolute seconds, and infinite if they are unresolved."""

    tag: Tag
    begin: float
    explicit_end: float  # from `end` and `dur`
    active_end: float  # also limited by the ancestors
    content_end: float  # of the children and text so far
    is_ruby_annotation: bool = False

    @property
    def is_sequential(self) -> bool:
        return self.tag.attributes.get("timecontainer") == "seq"


class _Timeline:
    """The stack of open elements, which resolves each new element's times."""

    def __init__(self, tags: list[Tag]) -> None:
        root = next((tag for tag in tags if tag.name == "tt"), tags[0])
        self.time_base = TimeBase(root.attributes)
        self.stack = [_Element(tags[0], 0, inf, inf, 0)]
        self.ruby_styles: set[str] = set()
        for tag in tags:
            if tag.name == "style" and "id" in tag.attributes and self._is_ruby_annotation(tag):
                self.ruby_styles.add(tag.attributes["id"])

    def open_element(self, tag: Tag) -> _Element:
        parent = self.stack[-1]
        try:
            begin, end = self._resolve_times(tag, parent)
        except ValueError:
            begin = end = inf
        is_ruby_annotation = parent.is_ruby_annotation or self._is_ruby_annotation(tag)
        self.stack.append(_Element(tag, begin, end, min(end, parent.active_end), begin, is_ruby_annotation))
        return self.stack[-1]

    def close_element(self) -> None:
        element = self.stack.pop()
        end = element.content_end if element.explicit_end == inf else element.explicit_end
        self.stack[-1].content_end = max(self.stack[-1].content_end, end)

    def _resolve_times(self, tag: Tag, parent: _Element) -> tuple[float, float]:
        times = {
            name: self.time_base.parse_time(value)
            for name, value in tag.attributes.items()
            if name in ("begin", "end", "dur")
        }
        default_begin = parent.content_end if parent.is_sequential else parent.begin
        origin = 0 if self.time_base.is_absolute else default_begin
        begin = origin + times["begin"] if "begin" in times else default_begin
        return begin, min(origin + times.get("end", inf), begin + times.get("dur", inf))

    def _is_ruby_annotation(self, tag: Tag) -> bool:
        if "ruby" in tag.attributes:
            return tag.attributes["ruby"] in RUBY_ANNOTATIONS
        return not self.ruby_styles.isdisjoint(tag.attributes.get("style", "").split())


def read_ttml(text: str) -> Iterator[Cue | InvalidCue]:
    """Yield a cue for each paragraph, and an InvalidCue for one without valid times and for text outside any."""
    text = COMMENT_OR_CDATA.sub(_replace_with_text, text)
    text = METADATA_ELEMENT.sub(_replace_with_text, text)
    tags = parse_tags(text)
    timeline = _Timeline(tags)
    paragraph: list[Tag] = []
    is_in_body = False
    for tag in [*tags, Tag("/body", {}, 0)]:
        if paragraph and tag.name in ("p", "/p", "/div", "/body"):
            yield _read_paragraph(paragraph, timeline)
            paragraph = []
        if paragraph or tag.name == "p":
            paragraph.append(tag)
            is_in_body = True
            continue
        if tag.name in ("body", "div"):
            timeline.open_element(tag)
            is_in_body = True
        elif tag.name == "/div" and timeline.stack[-1].tag.name == "div":
            timeline.close_element()
        if is_in_body and tag.text.strip():
            yield InvalidCue(tag.line, tag.text.strip())


def _replace_with_text(match: re.Match[str]) -> str:
    """Return the escaped content of a CDATA section. Anything else becomes a comment with the same line count."""
    if (content := match.groupdict().get("cdata")) is not None:
        return html.escape(content)
    return "<!--" + "\n" * match[0].count("\n") + "-->"


def _read_paragraph(tags: list[Tag], timeline: _Timeline) -> Cue | InvalidCue:
    """Return the cue for `tags`, a `p` and its content. It spans the intervals in which any of its text is active."""
    parent = timeline.stack[-1]
    paragraph = timeline.open_element(tags[0])
    fragments = []
    text_elements = []
    for tag in tags:
        if tag.name == "span":
            timeline.open_element(tag)
        elif tag.name == "/span" and timeline.stack[-1] is not paragraph:
            timeline.close_element()
        elif tag.name == "br":
            fragments.append("\n")
        element = timeline.stack[-1]
        if element.is_ruby_annotation:
            continue
        fragments.append(tag.text)
        if tag.text.strip():
            text_elements.append(element)
            if not element.is_sequential:
                element.content_end = inf
    while timeline.stack[-1] is not parent:
        timeline.close_element()

    text = ASS_ESCAPE.sub("&#92;", "".join(fragments))
    active = [element for element in text_elements if element.begin < element.active_end]
    bounded = [element for element in active if element.active_end < inf]
    elements = bounded or active or [paragraph]
    begin = min(element.begin for element in elements)
    end = max(element.active_end for element in elements)
    has_times = 0 < begin < inf or end < inf or any("begin" in tag.attributes for tag in tags)
    if text_elements and (begin >= parent.active_end or not has_times):
        return InvalidCue(tags[0].line, text)
    return Cue(round(begin, 3), round(begin + DEFAULT_CUE_SECONDS if end == inf else end, 3), text)
