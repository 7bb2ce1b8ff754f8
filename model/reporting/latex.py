"""LaTeX output that needs no packages."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import batched

from tabulate import tabulate

from pipeline.runtime.escaping import escape_control_characters

# LaTeX's accent commands, by Unicode combining character.
ACCENT_COMMANDS = {"\u0300": "`", "\u0301": "'", "\u0302": "^", "\u0303": "~", "\u0308": '"', "\u0327": "c"}
GRAPHEME_PATTERN = re.compile(f"[a-zA-Z][{''.join(ACCENT_COMMANDS)}]|.", re.DOTALL)
NUMBER_SIGN_PATTERN = re.compile(r"^[-+](?=\d)|(?<= )-(?=\d)")
MAX_TABLE_ROWS = 40  # a tabular environment does not break across pages


def format_latex_tables(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield a centered table, with `title` and `header`, for each MAX_TABLE_ROWS of `rows`."""
    for chunk in batched(rows, MAX_TABLE_ROWS, strict=False):
        # Without the braces, a leading [ would be parsed as the optional argument of the previous row's \\.
        cells = [[f"{{{escape_latex(cell)}}}" for cell in row] for row in (header, *chunk)]
        tabular = tabulate(cells, headers="firstrow", tablefmt="latex_raw", disable_numparse=True)
        caption = f"{{{escape_latex(title)}}}\\par\\smallskip"
        yield f"\\begin{{center}}\\footnotesize\n{caption}\n{tabular}\n\\end{{center}}\n"


def format_latex_note(note: str) -> str:
    return f"{{\\footnotesize\\noindent {escape_latex(note)}\\par}}"


def escape_latex(text: str) -> str:
    """Return `text` as LaTeX source. A character that the default fonts lack is written as its code point."""
    decomposed = unicodedata.normalize("NFD", escape_control_characters(text))
    escaped = "".join(map(_escape_grapheme, GRAPHEME_PATTERN.findall(decomposed)))
    return NUMBER_SIGN_PATTERN.sub(r"$\g<0>$", escaped)


def _escape_grapheme(grapheme: str) -> str:
    if len(grapheme) == 2:
        letter = grapheme[0]
        accent = grapheme[1]
        return f"\\{ACCENT_COMMANDS[accent]}{{{letter}}}"
    if grapheme == "±":
        return r"$\pm$"
    if not (grapheme.isascii() and grapheme.isprintable()):
        return f"[U+{ord(grapheme):04X}]"
    if grapheme in '\\{}$^~|"`':
        return f"\\texttt{{\\char{ord(grapheme)}}}"
    if grapheme in "#%&_":
        return f"\\{grapheme}"
    if grapheme in "<>":
        return f"${grapheme}$"
    return grapheme
