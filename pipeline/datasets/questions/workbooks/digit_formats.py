"""Render a non-negative number with the digit placeholders of a format section: decimal, scientific or fraction.

Babel's patterns are not used: they have no `?`, no literals between digits, no scaling commas and no fractions.
"""

import re
from decimal import ROUND_HALF_UP, Decimal
from fractions import Fraction

from pipeline.datasets.questions.workbooks.format_tokens import DECIMAL_POINT, Section, Token

COMMA = Token("symbol", ",")
PERCENT = Token("symbol", "%")
SLASH = Token("symbol", "/")
PADDING = {"0": "0", "?": " ", "#": ""}  # what each placeholder displays in place of an insignificant zero
FRACTION_PATTERN = re.compile(r"(?:(?P<whole>[0#?,]+) +)?[0#?]+ */ *(?:(?P<fixed>[1-9]\d*)|(?P<free>[0#?]+))")


def format_digits(value: Decimal, section: Section) -> tuple[str, bool]:
    """Return the text of `value`, and whether it is nonzero after rounding. Raise ValueError if it is unsupported."""
    value *= 100 ** section.count(PERCENT)
    if SLASH in section:
        return _format_fraction(value, section)
    for index, token in enumerate(section):
        if token.kind == "exponent":
            return _format_scientific(value, section[:index], token.text, section[index + 1 :]), bool(value)
    section, scale = _remove_scaling_commas(section)
    rounded = _round_to_section(value / scale, section)
    return _format_decimal(rounded, section), bool(rounded)


def _remove_scaling_commas(section: Section) -> tuple[Section, int]:
    """Remove the commas that follow the last placeholder, and return the divisor that they stand for."""
    start = 1 + max(index for index, token in enumerate(section) if token.kind == "digit")
    end = start
    while section[end : end + 1] == (COMMA,):
        end += 1
    return section[:start] + section[end:], 1000 ** (end - start)


def _split_at_point(section: Section) -> tuple[Section, Section]:
    """Return the tokens before the decimal point, and those from it onwards."""
    index = section.index(DECIMAL_POINT) if DECIMAL_POINT in section else len(section)
    return section[:index], section[index:]


def _get_placeholders(tokens: Section) -> str:
    return "".join(token.text for token in tokens if token.kind == "digit")


def _round_to_section(value: Decimal, section: Section) -> Decimal:
    _, decimal_tokens = _split_at_point(section)
    decimal_count = len(_get_placeholders(decimal_tokens))
    return value.scaleb(decimal_count).to_integral_value(ROUND_HALF_UP).scaleb(-decimal_count)


def _format_decimal(rounded: Decimal, section: Section) -> str:
    integer_tokens, decimal_tokens = _split_at_point(section)
    digits = iter(f"{rounded:f}".partition(".")[2].rstrip("0"))
    decimals = (next(digits, PADDING[text]) if kind == "digit" else text for kind, text in decimal_tokens)
    return _format_integer(int(rounded), integer_tokens) + "".join(decimals)


def _format_integer(value: int, tokens: Section) -> str:
    """Fill the placeholders from the right. The leftmost one receives all remaining digits."""
    digits = list(str(value).lstrip("0"))
    indices = [index for index, token in enumerate(tokens) if token.kind == "digit"]
    fragments = [token.text for token in tokens]
    if not indices:
        return "".join(fragments + digits)

    number_range = slice(indices[0], indices[-1] + 1)
    if COMMA in tokens[number_range]:
        if any(token.kind != "digit" and token != COMMA for token in tokens[number_range]):
            raise ValueError("thousands separators cannot be combined with literals between digits")
        padded = "".join(digits).zfill(_get_placeholders(tokens).count("0"))
        fragments[number_range] = [re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", padded)]
        return "".join(fragments)

    for index in reversed(indices):
        fragments[index] = digits.pop() if digits else PADDING[tokens[index].text]
    fragments[indices[0]] = "".join(digits) + fragments[indices[0]]
    return "".join(fragments)


def _format_scientific(value: Decimal, mantissa_tokens: Section, marker: str, exponent_tokens: Section) -> str:
    # With several integer placeholders, as in ##0.0E+0, the exponent is a multiple of their count.
    integer_tokens, _ = _split_at_point(mantissa_tokens)
    step = len(_get_placeholders(integer_tokens))
    if not step:
        raise ValueError("the mantissa has no integer placeholder")
    exponent = value.adjusted() // step * step if value else 0
    if _round_to_section(value.scaleb(-exponent), mantissa_tokens) >= 10**step:
        exponent += step
    mantissa = _round_to_section(value.scaleb(-exponent), mantissa_tokens)
    sign = "-" if exponent < 0 else marker[1].replace("-", "")
    exponent_text = _format_integer(abs(exponent), exponent_tokens)
    return f"{_format_decimal(mantissa, mantissa_tokens)}{marker[0]}{sign}{exponent_text}"


def _format_fraction(value: Decimal, section: Section) -> tuple[str, bool]:
    # One character for each token, so that offsets in the pattern are token indices.
    pattern = "".join(text if kind != "literal" or text == " " else "_" for kind, text in section)
    match = FRACTION_PATTERN.search(pattern)
    if match is None or len(pattern) != len(section):
        raise ValueError("unsupported fraction format")
    prefix = section[: match.start()]
    suffix = section[match.end() :]
    if _get_placeholders(prefix + suffix):
        raise ValueError("unsupported fraction format")

    if match["fixed"]:
        denominator = int(match["fixed"])
        numerator = int((value * denominator).to_integral_value(ROUND_HALF_UP))
    else:
        numerator, denominator = Fraction(value).limit_denominator(10 ** len(match["free"]) - 1).as_integer_ratio()
    text = f"{numerator}/{denominator}"
    if match["whole"]:
        whole, remainder = divmod(numerator, denominator)
        whole_text = _format_integer(whole, section[match.start() : match.end("whole")])
        text = f"{whole_text} {remainder}/{denominator}" if remainder else whole_text.strip() or "0"
    fragments = [*(token.text for token in prefix), text, *(token.text for token in suffix)]
    return "".join(fragments), bool(numerator)
