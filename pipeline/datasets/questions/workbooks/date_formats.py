"""Render a spreadsheet serial number as a date, a time or an elapsed time, with English names."""

import calendar
import re
from datetime import datetime, timedelta
from decimal import ROUND_HALF_UP, Decimal

from pipeline.datasets.questions.workbooks.format_tokens import DECIMAL_POINT, Section, Token

EPOCH_1900 = datetime(1899, 12, 30)
EPOCH_1904 = datetime(1904, 1, 1)
FIRST_VALID_1900_SERIAL = 61  # the 1900 date system has a 29 February 1900, so earlier serials are offset
UNIT_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
ENGLISH_OR_SYSTEM_LOCALE = re.compile(r"(0*[0-9a-f]{0,2}09|f[48]00|x-sys\w+|en(-\w+)?)?", re.IGNORECASE)
NON_GREGORIAN_LOCALE = re.compile(r"0*[2-9a-f][0-9a-f]{4}|0*[1-9a-f][0-9a-f]{5,}|.*,.*", re.IGNORECASE)


def format_date(serial: Decimal, section: Section, is_1904: bool) -> str:
    """Return `serial`, in days, as `section` displays it. Raise ValueError if it cannot be displayed."""
    tokens = _classify_tokens(section)
    _check_locale(tokens)
    decimal_count = sum(token.kind == "subsecond" for token in tokens)
    total_seconds = (serial * UNIT_SECONDS["d"]).quantize(Decimal(10) ** -decimal_count, ROUND_HALF_UP)
    has_date = any(token.kind == "date" for token in tokens)
    if serial < (FIRST_VALID_1900_SERIAL if has_date and not is_1904 else 0):
        raise ValueError("the serial number is out of range")
    timestamp = (EPOCH_1904 if is_1904 else EPOCH_1900) + timedelta(seconds=int(total_seconds))
    subsecond_digits = iter(f"{total_seconds:f}".partition(".")[2])
    is_12_hour = any(token.kind == "meridiem" for token in tokens)

    fragments = []
    for kind, text in tokens:
        if kind == "date":
            fragments.append(_format_date_field(timestamp, text))
        elif kind == "time":
            hour = (timestamp.hour % 12 or 12) if is_12_hour else timestamp.hour
            value = {"h": hour, "m": timestamp.minute, "s": timestamp.second}[text[0]]
            fragments.append(str(value).zfill(min(len(text), 2)))
        elif kind == "elapsed":
            fragments.append(str(int(total_seconds) // UNIT_SECONDS[text[0]]).zfill(len(text)))
        elif kind == "subsecond":
            fragments.append(next(subsecond_digits))
        elif kind == "meridiem":
            labels = text.upper() if text.lower() == "am/pm" else text
            fragments.append(labels.split("/")[timestamp.hour // 12])
        elif kind in ("literal", "symbol"):
            fragments.append(text)
        elif kind not in ("locale", "condition"):
            raise ValueError(f"{text!r} is not valid in a date format")
    return "".join(fragments)


def _classify_tokens(section: Section) -> list[Token]:
    """Give fields the kind `date`, `time` or `subsecond`. An `m` means minutes after hours or before seconds."""
    tokens = [Token(kind, text.lower() if kind in ("date", "elapsed") else text) for kind, text in section]
    field_indices = [index for index, token in enumerate(tokens) if token.kind in ("date", "elapsed")]
    units = ["", *(tokens[index].text[0] for index in field_indices), ""]
    for index, previous_unit, next_unit in zip(field_indices, units, units[2:], strict=False):
        kind, text = tokens[index]
        is_minute = text in ("m", "mm") and (previous_unit == "h" or next_unit == "s")
        if kind == "date" and (is_minute or text[0] in "hs"):
            tokens[index] = Token("time", text)
    for index in range(1, len(tokens)):
        previous = tokens[index - 1]
        if tokens[index] == Token("digit", "0") and (previous == DECIMAL_POINT or previous.kind == "subsecond"):
            tokens[index] = Token("subsecond", "0")
    return tokens


def _check_locale(tokens: list[Token]) -> None:
    has_names = any(kind == "date" and text.startswith(("mmm", "ddd")) for kind, text in tokens)
    for locale in (token.text for token in tokens if token.kind == "locale"):
        if NON_GREGORIAN_LOCALE.fullmatch(locale) or (has_names and not ENGLISH_OR_SYSTEM_LOCALE.fullmatch(locale)):
            raise ValueError(f"no calendar data for the locale {locale}")


def _format_date_field(timestamp: datetime, field: str) -> str:
    if field[0] == "y":
        return str(timestamp.year) if len(field) > 2 else f"{timestamp.year % 100:02}"
    is_month = field[0] == "m"
    if len(field) <= 2:
        return str(timestamp.month if is_month else timestamp.day).zfill(len(field))
    # Unlike strftime, the enums' names do not depend on the process's locale.
    name = (calendar.Month(timestamp.month) if is_month else calendar.Day(timestamp.weekday())).name.title()
    if field == "mmmmm":
        return name[0]
    return name[:3] if len(field) == 3 else name
