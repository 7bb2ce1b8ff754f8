"""Render numbers in spreadsheet number formats (ECMA-376, section 18.8.31), with US English separators and names."""

import operator
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache
from math import isfinite

from pipeline.datasets.questions.workbooks.date_formats import format_date
from pipeline.datasets.questions.workbooks.digit_formats import format_digits
from pipeline.datasets.questions.workbooks.format_tokens import Section, Token, parse_sections

MAX_FORMAT_LENGTH = 255
BUILTIN_FORMATS = {
    0: "General",
    1: "0",
    2: "0.00",
    3: "#,##0",
    4: "#,##0.00",
    5: "$#,##0;($#,##0)",
    6: "$#,##0;($#,##0)",
    7: "$#,##0.00;($#,##0.00)",
    8: "$#,##0.00;($#,##0.00)",
    9: "0%",
    10: "0.00%",
    11: "0.00E+00",
    12: "# ?/?",
    13: "# ??/??",
    14: "m/d/yyyy",
    15: "d-mmm-yy",
    16: "d-mmm",
    17: "mmm-yy",
    18: "h:mm AM/PM",
    19: "h:mm:ss AM/PM",
    20: "h:mm",
    21: "h:mm:ss",
    22: "m/d/yyyy h:mm",
    37: "#,##0;(#,##0)",
    38: "#,##0;(#,##0)",
    39: "#,##0.00;(#,##0.00)",
    40: "#,##0.00;(#,##0.00)",
    41: '#,##0;(#,##0);"-"',
    42: '$#,##0;$(#,##0);"$-"',
    43: '#,##0.00;(#,##0.00);"-"',
    44: '$#,##0.00;$(#,##0.00);"$-"',
    45: "mm:ss",
    46: "[h]:mm:ss",
    47: "mm:ss.0",
    48: "##0.0E+0",
    49: "@",
}
COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "<>": operator.ne,
}
TEXT_PLACEHOLDER = Token("general", "@")


def format_general(value: float) -> str:
    """Return `value` with all its significant digits, regardless of the column's width."""
    return format(_convert_to_decimal(value), "f")


@lru_cache(maxsize=1 << 14)
def format_number(value: float, format_code: str, is_1904: bool) -> str:
    """Return `value` as `format_code` displays it. Raise ValueError if it cannot be rendered."""
    message = f"{value:.15g} cannot be displayed in the number format {format_code[:60]!r}"
    if not isfinite(value) or len(format_code) > MAX_FORMAT_LENGTH:
        raise ValueError(message)
    try:
        text = _format_sections(_convert_to_decimal(value), parse_sections(format_code or "General"), is_1904)
    except (ValueError, ArithmeticError) as error:
        raise ValueError(message) from error
    return " ".join(text.split())


def _convert_to_decimal(value: float) -> Decimal:
    """Round to the 15 digits that spreadsheets keep, so that 1.005 rounds to 1.01 although its double is smaller."""
    return Decimal(f"{value:.15g}")


def _format_sections(value: Decimal, sections: Sequence[Section], is_1904: bool) -> str:
    if len(sections) > 1 and TEXT_PLACEHOLDER in sections[-1]:
        sections = sections[:-1]
    section, needs_sign = _select_section(value, sections)
    kinds = {token.kind for token in section}
    if kinds & {"date", "elapsed", "meridiem"}:
        return format_date(-abs(value) if needs_sign else abs(value), section, is_1904)

    section = tuple(token for token in section if token.kind not in ("condition", "locale"))
    if "digit" in kinds and "general" in kinds:
        raise ValueError("General cannot be combined with digit placeholders")
    if "digit" in kinds:
        text, is_nonzero = format_digits(abs(value), section)
        needs_sign = needs_sign and is_nonzero
    else:
        text = "".join(f"{abs(value):f}" if token.kind == "general" else token.text for token in section)
    return f"-{text.lstrip()}" if needs_sign else text


def _select_section(value: Decimal, sections: Sequence[Section]) -> tuple[Section, bool]:
    """Return the section that applies to `value`, and whether a minus sign must precede its text."""
    conditions = [next((token.text for token in section if token.kind == "condition"), None) for section in sections]
    if not any(conditions):  # positive; negative; zero
        if value < 0 and len(sections) > 1:
            return sections[1], False
        if value == 0 and len(sections) > 2:
            return sections[2], False
        return sections[0], value < 0

    for index, (section, condition) in enumerate(zip(sections, conditions, strict=True)):
        if condition and not _evaluate_condition(value, condition):
            continue
        if not condition and index < len(sections) - 1:
            raise ValueError("a section before the last has no condition")
        if value < 0 and condition != "<0":
            raise ValueError("applications differ in the sign that they display in a conditional section")
        return section, False
    raise ValueError("no section applies")


def _evaluate_condition(value: Decimal, condition: str) -> bool:
    threshold = condition.lstrip("<>=")
    compare = COMPARISONS[condition.removesuffix(threshold)]
    return bool(compare(value, Decimal(threshold)))
