"""Escapes untrusted text for printing to a terminal."""

import re

# Control characters except tab and newline, bidirectional overrides, and the surrogates of a non-UTF-8 file name.
CONTROL_CHARACTER = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    r"""Return `text` with each control character replaced by its escape sequence, such as \x1b."""
    return CONTROL_CHARACTER.sub(lambda match: ascii(match[0]).strip("'"), text)
