"""TTML's time expressions (TTML2, section 12.3.1 and appendix I)."""

import re
from collections.abc import Mapping

from pipeline.text.subtitles.cue import MAX_SECONDS, parse_timestamp

OFFSET_TIME = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(h|ms|m|s|f|t|)")
TIMECODE = re.compile(r"(\d+:\d+:\d+)[:;](\d+)(?:\.(\d+))?")


class TimeBase:
    """Converts time expressions to seconds, using the `ttp:` attributes of the root element."""

    def __init__(self, attributes: Mapping[str, str]) -> None:
        numerator, denominator = re.split(r"[\s:]+", attributes.get("frameratemultiplier", "").strip() or "1 1")
        self.frame_rate = float(attributes.get("framerate") or 30)
        self.effective_frame_rate = self.frame_rate * float(numerator) / float(denominator)
        self.subframe_rate = float(attributes.get("subframerate") or 1)
        self.is_smpte = attributes.get("timebase") == "smpte"
        # Discontinuous timecodes are labels of frames, not offsets from a parent or a sibling.
        self.is_absolute = self.is_smpte and attributes.get("markermode") == "discontinuous"
        self.drop_mode = attributes.get("dropmode")
        default_tick_rate = self.effective_frame_rate * self.subframe_rate if "framerate" in attributes else 1
        tick_rate = float(attributes.get("tickrate") or default_tick_rate)
        self.unit_seconds = {
            "h": 3600,
            "m": 60,
            "s": 1,
            "": 1,
            "ms": 0.001,
            "f": 1 / self.effective_frame_rate,
            "t": 1 / tick_rate,
        }

    def parse_time(self, expression: str) -> float:
        """Return the seconds in `expression`: 1.5s, 00:01:02.5 or 00:01:02:12. Raise ValueError if it is invalid."""
        expression = expression.strip()
        if match := OFFSET_TIME.fullmatch(expression):
            value = float(match[1]) * self.unit_seconds[match[2]]
        elif (match := TIMECODE.fullmatch(expression)) and not self._is_millisecond_field(match[2]):
            frame_count = float(match[2]) + float(match[3] or 0) / self.subframe_rate
            value = self._convert_clock_time(parse_timestamp(match[1]), frame_count)
        else:
            value = self._convert_clock_time(parse_timestamp(re.sub(r"(\.\d{9})\d+", r"\1", expression)), 0)
        if not 0 <= value < MAX_SECONDS:
            raise ValueError(f"{expression!r} is not between 0 and {MAX_SECONDS} seconds")
        return value

    def _is_millisecond_field(self, digits: str) -> bool:
        """Some tools write 00:01:02:500 for 00:01:02.500."""
        return len(digits) == 3 and self.frame_rate <= 100

    def _convert_clock_time(self, clock_seconds: float, frame_count: float) -> float:
        if not self.is_smpte:
            return clock_seconds + frame_count / self.effective_frame_rate
        minutes = clock_seconds // 60
        frame_count += clock_seconds * self.frame_rate
        if self.drop_mode == "dropNTSC":
            frame_count -= 2 * (minutes - minutes // 10)
        elif self.drop_mode == "dropPAL":
            frame_count -= 4 * (minutes // 2 - minutes // 20)
        return frame_count / self.effective_frame_rate
