"""Tokenize a spreadsheet number format code (ECMA-376, section 18.8.31)."""

import re
from functools import cache
from typing import NamedTuple

# The name of each group is the kind of token.
TOKEN = re.compile(
    r"""
      "(?P<quoted>[^"]*)" | \\(?P<escaped>.) | _(?P<padding>.) | \*(?P<fill>.)
    | \[ (?P<color> black | blue | cyan | green | magenta | red | white | yellow | color\ ?\d+ ) \]
    | \[ (?P<condition> (?:<= | >= | <> | [<>=]) \ * -?\d*\.?\d+ ) \]
    | \[ \$ (?P<locale> [^\]]* ) \]
    | \[ (?P<elapsed> h+ | m+ | s+ ) \]
    | (?P<general> general | @ )
    | (?P<meridiem> am/pm | a/p )
    | (?P<date> y+ | m+ | d+ | h+ | s+ )
    | (?P<exponent> e[+-] )
    | (?P<digit> [0\#?] )
    | (?P<separator> ; )
    | (?P<unsupported> [a-z"\[\]\\] )
    | (?P<symbol> . )
    """,
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)


class Token(NamedTuple):
    kind: str
    text: str


type Section = tuple[Token, ...]

DECIMAL_POINT = Token("symbol", ".")


@cache
def parse_sections(format_code: str) -> tuple[Section, ...]:
    """Return the tokens of each semicolon-separated section. Raise ValueError for unsupported syntax.

    Text that is displayed verbatim has the kind `literal`. Colors and fill characters are dropped.
    """
    sections: list[list[Token]] = [[]]
    for match in TOKEN.finditer(format_code):
        kind = str(match.lastgroup)
        text = match[kind]
        if kind == "unsupported":
            raise ValueError(f"unsupported character {text!r}")
        if kind == "separator":
            sections.append([])
        elif kind in ("quoted", "escaped"):
            sections[-1].append(Token("literal", text))
        elif kind == "padding":
            sections[-1].append(Token("literal", " "))
        elif kind == "locale":
            currency, _, locale = text.partition("-")
            sections[-1] += [Token("literal", currency), Token("locale", locale)]
        elif kind not in ("color", "fill"):
            sections[-1].append(Token(kind, text))
    return tuple(map(tuple, sections))
