"""A tokenizer for SAMI and TTML. It uses Python's HTML parser, which recovers from errors and expands no DTD entity."""

import html
import re
from dataclasses import dataclass, field
from html.parser import HTMLParser

CUE_OR_COMMENT = re.compile(r"(?=<(?:\w+:)?(p|sync)\s)|<!--(?:(?!<!--).)*?-->", re.IGNORECASE | re.DOTALL)


@dataclass
class Tag:
    """A start tag, or an end tag with a name such as `/p`. Names are in lower case, without a namespace prefix."""

    name: str
    attributes: dict[str, str]
    line: int
    fragments: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The HTML-escaped text up to the next tag."""
        return "".join(self.fragments)


def parse_tags(text: str) -> list[Tag]:
    """Return the tags of `text`. Each cue is parsed separately, so that an unclosed quote affects only that cue."""
    tags = [Tag("", {}, 0)]
    line = 1
    start_index = 0
    cue_name = ""
    for match in [*CUE_OR_COMMENT.finditer(text), None]:
        chunk = text[start_index : match.start() if match else None]
        parser = _TagParser(line)
        parser.feed(chunk)
        parser.close()
        leading, *chunk_tags = parser.tags
        tags[-1].fragments += leading.fragments
        if cue_name and (not chunk_tags or chunk_tags[0].name != cue_name):
            tags.append(Tag(cue_name, {"begin": "?"}, line, [html.escape(chunk)]))
        tags += chunk_tags
        if match:
            line += text.count("\n", start_index, match.end())
            start_index = match.end()
            cue_name = (match[1] or "").lower()
    return tags


class _TagParser(HTMLParser):
    def __init__(self, first_line: int) -> None:
        super().__init__()
        self.first_line = first_line
        self.tags = [Tag("", {}, first_line)]

    def set_cdata_mode(self, *arguments: object, **options: object) -> None:
        """TTML's <style/> and <title> contain no raw text, unlike HTML's."""

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = {name.rpartition(":")[2]: value or "" for name, value in attrs}
        self.tags.append(Tag(tag.rpartition(":")[2], attributes, self.first_line))

    def handle_endtag(self, tag: str) -> None:
        self.tags.append(Tag("/" + tag.rpartition(":")[2], {}, self.first_line))

    def handle_data(self, data: str) -> None:
        self.tags[-1].fragments.append(html.escape(data.replace("\n", " "), quote=False))
