"""The result types of the subtitle parsers, and timestamp parsing."""

from typing import NamedTuple

DEFAULT_CUE_SECONDS = 4.0  # the duration of a cue without an end time
MAX_SECONDS = 100 * 3600
MAX_TIMESTAMP_LENGTH = 20


class Cue(NamedTuple):
    start: float
    end: float
    text: str  # with its markup


class InvalidCue(NamedTuple):
    """Text that could not be parsed as a cue."""

    line_number: int
    text: str


def parse_timestamp(timestamp: str) -> float:
    """Return the seconds in H:M:S, M:S.f or H:M:S.f, with any of `:.,;` as separators. A negative timestamp is 0.

    Raise ValueError for any other form.
    """
    timestamp = timestamp.replace(" ", "")
    fields = timestamp.replace(",", ":").replace(".", ":").replace(";", ":").split(":")
    has_fraction = len(fields) == 4 or (":" in timestamp and not timestamp.rpartition(":")[2].isdecimal())
    fraction = fields.pop() if has_fraction else "0"
    is_numeric = "".join(fields).lstrip("-").isdecimal()
    if not is_numeric or not 2 <= len(fields) <= 3 or len(timestamp) > MAX_TIMESTAMP_LENGTH:
        raise ValueError(f"{timestamp!r} is not a timestamp")
    seconds = sum(int(field) * 60**power for power, field in enumerate(reversed(fields)))
    if seconds >= MAX_SECONDS:
        raise ValueError(f"{timestamp!r} is past {MAX_SECONDS // 3600} hours")
    if "-" in timestamp:
        return 0.0
    milliseconds = round(1000 * float(f"0.{int(fraction):0{len(fraction)}}"))
    return (1000 * seconds + milliseconds) / 1000
