"""Read and decode user-supplied text files."""

import codecs
import json
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pipeline.errors import RwmnError
from pipeline.runtime.escaping import escape_control_characters

MAX_STORY_MB = 32
MAX_QUESTIONS_MB = 256
# A few accented letters are weak evidence, so detection excludes the encodings that are no longer in use.
OBSOLETE_ENCODINGS = ("mac-latin2", "mac-iceland", "mac-turkish", "mac-greek", "iso8859-3", "iso8859-10", "iso8859-14")
ISO_2022_JP_ESCAPE = b"\x1b$B"
REPLACEMENT_CHARACTER = "\ufffd"
MIN_DETECTION_ERRORS = 40  # fewer invalid UTF-8 sequences are too little input for encoding detection
LANGUAGE_SAMPLE_LINES = 50


def check_size(path: Path, limit_mb: int) -> None:
    if not path.is_file():
        raise RwmnError(f"{path}: no such file")
    size = path.stat().st_size
    if size > limit_mb << 20:
        raise RwmnError(f"{path}: {size / 2**20:,.0f} MB is past the limit of {limit_mb} MB for such a file")


def read_text(path: Path, limit_mb: int) -> str:
    """Return the decoded content of a file of at most `limit_mb` megabytes."""
    check_size(path, limit_mb)
    return decode_text(path.read_bytes(), path)


def decode_text(data: bytes, location: object) -> str:
    """Decode `data` with its detected encoding, and normalize line endings. `location` names it in errors."""
    if _is_utf16_or_utf32(data) or ISO_2022_JP_ESCAPE in data:  # these can also be valid UTF-8
        text = data.decode(_detect_encoding(data, location), "replace")
    else:
        try:
            text = data.decode()
        except UnicodeDecodeError:
            text = _decode_invalid_utf8(data, location)
    # Concatenated files have inner byte-order marks, and converting line endings twice produces CR CR LF.
    text = text.replace("\ufeff", "").rstrip("\0\x1a")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def guess_language(lines: Sequence[str]) -> str | None:
    """Return the ISO 639-1 code of the detected language. It is unreliable for a few words."""
    import chardet

    stride = 1 + len(lines) // LANGUAGE_SAMPLE_LINES
    return chardet.detect(" ".join(lines[::stride]).encode(errors="replace"))["language"]


def sanitize_text(text: str) -> str:
    """Remove NUL and escape other control characters. Format characters, such as bidirectional marks, are kept."""
    if text.isprintable():
        return text
    return "".join(
        character if unicodedata.category(character) == "Cf" else escape_control_characters(character)
        for character in text.replace("\0", "")
    )


def parse_json(text: str, location: Path | str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RwmnError(f"{location}: not valid JSON: {error}") from error


def parse_json_lines(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Yield the 1-based number and the value of each non-blank line."""
    for line_number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield line_number, parse_json(line, f"{path}, line {line_number}")


def _is_utf16_or_utf32(data: bytes) -> bool:
    """Without a byte-order mark, these encodings have zero bytes beside newlines or in the first two code units."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return True
    return 2 * data.count(b"\n\0") > data.count(b"\n") or (b"\0" in data[:2] and b"\0" in data[2:4])


def _decode_invalid_utf8(data: bytes, location: object) -> str:
    """Decode a file in a code page, or a UTF-8 file in which some lines or bytes are in a code page."""
    non_ascii_lines = [line for line in data.splitlines() if not line.isascii()]
    invalid_lines = [line for line in non_ascii_lines if line.decode(errors="ignore").encode() != line]
    decoded_lines = [line.decode(errors="replace") for line in non_ascii_lines]
    utf8_lines = [line for line in decoded_lines if _is_probably_utf8(line)]
    error_count = sum(line.count(REPLACEMENT_CHARACTER) for line in decoded_lines)
    utf8_character_count = sum(not character.isascii() for line in utf8_lines for character in line)
    is_mostly_utf8 = utf8_character_count > 2 * error_count
    if not is_mostly_utf8 and 4 * len(utf8_lines) < len(invalid_lines):
        return data.decode(_detect_encoding(data, location), "replace")

    if is_mostly_utf8 or error_count < MIN_DETECTION_ERRORS:
        # Isolated invalid bytes are nearly always quotation marks or accents in Windows-1252.
        repaired_lines = {line: _decode_utf8_with_cp1252(line) for line in invalid_lines}
    else:
        encoding = _detect_encoding(b"\n".join(invalid_lines), location)
        repaired_lines = {line: line.decode(encoding, "replace") for line in invalid_lines}
    lines = data.replace(b"\r\r\n", b"\n").splitlines()
    return "\n".join(repaired_lines.get(line) or line.decode() for line in lines)


def _decode_utf8_with_cp1252(line: bytes) -> str:
    """Decode `line` as UTF-8, and each invalid byte as Windows-1252."""
    import ftfy.bad_codecs  # noqa: F401  registers sloppy-cp1252, which maps every byte

    return "".join(
        character.encode(errors="surrogateescape").decode("sloppy-cp1252")
        if unicodedata.category(character) == "Cs"
        else character
        for character in line.decode(errors="surrogateescape")
    )


def _is_probably_utf8(decoded_line: str) -> bool:
    """A word or two in a Chinese or Korean code page is often valid UTF-8 by chance, so validity is not enough."""
    non_ascii = [character for character in decoded_line if not character.isascii()]
    if 6 * decoded_line.count(REPLACEMENT_CHARACTER) >= len(non_ascii):
        return False
    has_ascii_letter = any(character.isascii() and character.isalpha() for character in decoded_line)
    is_latin = has_ascii_letter and max(non_ascii) < "\u0180"
    has_three_byte_sequence = max(non_ascii) >= "\u0800"
    return is_latin or has_three_byte_sequence or len(non_ascii) >= 5


def _detect_encoding(data: bytes, location: object) -> str:
    import chardet

    result = chardet.detect(
        data.replace(b"\r", b"\n"),
        encoding_era=chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO | chardet.EncodingEra.LEGACY_MAC,
        exclude_encodings=OBSOLETE_ENCODINGS,
        max_bytes=len(data) + 1,
        prefer_superset=True,
    )
    if result["encoding"] is None:
        raise RwmnError(f"{location}: not a text file")
    return result["encoding"]
