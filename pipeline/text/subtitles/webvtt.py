"""WebVTT's voice and ruby spans, which also occur in SRT files that were converted from it."""

import re

# The end tag of the last <rt> in a <ruby> is optional.
RUBY_TEXT = re.compile(r"<r[tp](?:[.\s][^<>]*)?>(?:[^<]|<(?!/?(?:r[tp]|ruby)\b))*+(?:</r[tp]>)?", re.IGNORECASE)
VOICE_SPAN = re.compile(r"<v(?:\.[^\s<>]*+)?\s([^<>]*+)>((?:[^<]|<(?!/?v\b))*+)")
TAG = re.compile(r"<[^<>]*>")


def resolve_spans(text: str) -> str:
    """Remove ruby annotations from the cue's `text`, and replace `<v Ann>` with `Ann: `."""
    return VOICE_SPAN.sub(_format_voice_span, RUBY_TEXT.sub("", text))


def _format_voice_span(match: re.Match[str]) -> str:
    speaker = match[1].strip().removesuffix(":")
    content = match[2]
    plain_text = TAG.sub("", content).strip()
    if not speaker or not plain_text or plain_text.casefold().startswith(f"{speaker.casefold()}:"):
        return f" {content}"
    return f" {speaker}: {content}"
