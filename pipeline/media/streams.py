"""Reads a media file's container, streams and packets with ffprobe."""

import json
import os
import re
import struct
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import ffmpeg
import numpy as np

from pipeline.errors import RwmnError
from pipeline.media.dvd import list_media_parts
from pipeline.media.processes import ChildProcess, run_supervised

MAX_PIXELS = 8192 * 8192
# Starting ffprobe takes longer than reading a file of this size, so its packets are always read, and cached.
SMALL_FILE_BYTES = 4e6
# Without the whitelists, a playlist with a video's extension would make ffmpeg open other files and URLs.
INPUT_OPTIONS = {
    "protocol_whitelist": "file,concat",
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,mp3,wav,w64,flac,aac,aiff,caf,ac3,eac3",
    "max_pixels": MAX_PIXELS,
}

# Times are in seconds, and NaN if the container does not store them.
PACKET_DTYPE = np.dtype(
    [
        ("stream_index", int),
        ("pts", float),
        ("dts", float),
        ("duration", float),
        ("is_keyframe", bool),
        ("is_discarded", bool),
    ]
)
PACKET_ENTRIES = "packet=stream_index,pts_time,dts_time,duration_time,flags"
PACKET_PATTERN = re.compile(
    r'"stream_index": (\d+),(?: "pts_time": "(.*?)",)?(?: "dts_time": "(.*?)",)?(?: "duration_time": "(.*?)",)?'
    r' "flags": "(.)(.)'
)
STREAMS_SECTION = '\n    "streams": ['  # in ffprobe's output, it follows the packets
OUTPUT_BLOCK_BYTES = 1 << 18

MATROSKA_MAGIC = b"\x1a\x45\xdf\xa3"
MATROSKA_HEADER_BYTES = 1 << 20
MATROSKA_TEXT_CODECS = (b"S_TEXT/", b"S_ASS", b"S_SSA", b"D_WEBVTT/")
MP4_TEXT_CODECS = (b"tx3g", b"wvtt", b"\0\0\0\0text")
# An MP4 box starts with a 32-bit size and a type. If that size is 1, a 64-bit size follows.
MP4_BOX_HEADER = struct.Struct(">I4sQ")
MP4_BOX_SIZES = range(8, 1 << 50)
MAX_MP4_BOXES = 20
MAX_MOOV_BYTES = 1 << 27

type Fields = dict[str, Any]  # an object of ffprobe's JSON output


@dataclass(frozen=True)
class Track:
    """A subtitle or audio stream. `flags` are ffmpeg's dispositions, such as `forced` and `comment`."""

    index: int
    codec: str
    language: str
    title: str
    flags: frozenset[str]

    @classmethod
    def from_stream(cls, stream: Fields) -> Track:
        tags = {name.lower(): value for name, value in stream.get("tags", {}).items()}
        title = tags.get("title") or tags.get("name") or tags.get("handler_name", "")  # MP4 has no title tag
        flags = frozenset(name for name, is_set in stream["disposition"].items() if is_set)
        return cls(stream["index"], stream.get("codec_name", ""), tags.get("language", ""), title, flags)


@dataclass(frozen=True)
class MediaInfo:
    """The output of ffprobe for one file."""

    path: Path
    container: Fields
    streams: list[Fields]
    packets: np.ndarray  # of PACKET_DTYPE, in file order
    stderr: str

    @property
    def format_name(self) -> str:
        return str(self.container["format_name"]).split(",")[0]

    @property
    def is_recording(self) -> bool:
        """Whether the container allows timestamp discontinuities and wraparound."""
        return self.format_name in ("mpegts", "mpeg")

    @property
    def origin(self) -> float:
        """The timestamp at which playback starts. It is negative in a recording that starts just before wraparound."""
        start = float(self.container.get("start_time", 0))
        return start if self.is_recording else max(0.0, start)

    @property
    def video_streams(self) -> list[Fields]:
        """The video streams, without cover images."""
        streams = (stream for stream in self.streams if stream.get("codec_type") == "video")
        return [stream for stream in streams if not stream["disposition"]["attached_pic"]]

    @property
    def is_audio_only(self) -> bool:
        return not self.video_streams and bool(self.list_tracks("audio"))

    @property
    def declared_duration(self) -> float:
        """The duration in seconds according to the header, or 0."""
        return float(self.container.get("duration", 0))

    def list_tracks(self, codec_type: str) -> list[Track]:
        """Return the streams of `codec_type`: `subtitle` or `audio`."""
        return [Track.from_stream(stream) for stream in self.streams if stream.get("codec_type") == codec_type]

    def get_stream_packets(self, stream_index: int) -> np.ndarray:
        return self.packets[self.packets["stream_index"] == stream_index]


def open_input(path: Path, **options: Any) -> Any:
    """Return the ffmpeg-python input node of the media file `path`, with the input `options`."""
    # ffmpeg-python encodes a str as UTF-8, which fails for a file name in another encoding.
    return ffmpeg.input(os.fsencode(_format_url(path)), **INPUT_OPTIONS, **options)


def _format_url(path: Path) -> str:
    urls = [f"file:{part}" for part in list_media_parts(path)]
    if len(urls) == 1:
        return urls[0]
    if "|" in str(path):
        raise RwmnError(f"{path}: ffmpeg cannot join the parts of a DVD title whose path contains '|'. Rename it.")
    return "concat:" + "|".join(urls)


def read_media_info(path: Path, with_packets: bool = False) -> MediaInfo:
    """Run ffprobe on `path`. Without `with_packets`, only the header of a large file is read, in constant time."""
    path = path.absolute()
    if not path.is_file():
        raise RwmnError(f"{path}: no such file")
    if path.stat().st_size == 0:
        raise RwmnError(f"{path}: the file is empty")
    part_stats = [part.stat() for part in list_media_parts(path)]
    is_small = sum(stat.st_size for stat in part_stats) <= SMALL_FILE_BYTES
    if with_packets and not is_small:
        return _run_ffprobe(path, with_packets=True)
    file_version = tuple((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in part_stats)
    return _run_ffprobe_cached(path, is_small, file_version)


@lru_cache(2048)
def _run_ffprobe_cached(path: Path, with_packets: bool, _file_version: object) -> MediaInfo:
    """`_file_version` is only part of the cache key, so that a modified file is probed again."""
    return _run_ffprobe(path, with_packets)


def _run_ffprobe(path: Path, with_packets: bool) -> MediaInfo:
    # JSON is the only output format that is the same in all versions of ffprobe.
    command = ["ffprobe", "-v", "error", "-show_streams", "-show_format", "-of", "json=compact=1"]
    for name, value in INPUT_OPTIONS.items():
        command += [f"-{name}", str(value)]
    if with_packets:
        command += ["-show_entries", PACKET_ENTRIES]
    command.append(_format_url(path))
    with run_supervised("ffprobe", command, path) as child:
        try:
            packets, header = _parse_ffprobe_output(child)
        except RwmnError:
            check_frame_size(path, "\n".join(child.read_stderr()))
            raise
        stderr = "\n".join(child.read_stderr())
    return MediaInfo(path, header["format"], header["streams"], packets, stderr)


def _parse_ffprobe_output(child: ChildProcess) -> tuple[np.ndarray, Fields]:
    """Return the packets and the other sections. Packets are parsed incrementally, as a movie has half a million."""
    packet_blocks = []
    unparsed = ""
    while block := child.read(OUTPUT_BLOCK_BYTES):
        unparsed += block.decode(errors="replace")
        packets_end = unparsed.find(STREAMS_SECTION)
        if packets_end < 0:
            packets_end = max(0, unparsed.rfind("\n"))  # the last line may be incomplete
        packet_blocks.append(_parse_packets(unparsed[:packets_end]))
        unparsed = unparsed[packets_end:]
    header = json.loads("{" + unparsed)
    return np.concatenate(packet_blocks), header


def _parse_packets(text: str) -> np.ndarray:
    rows = [
        (int(index), float(pts or "nan"), float(dts or "nan"), float(duration or "nan"), key == "K", discard == "D")
        for index, pts, dts, duration, key, discard in PACKET_PATTERN.findall(text)
    ]
    return np.array(rows, PACKET_DTYPE)


def check_frame_size(path: Path, stderr: str, pixel_count: int = 0) -> None:
    """Raise if a frame exceeds MAX_PIXELS, according to `pixel_count` or to ffprobe's `stderr`."""
    if pixel_count > MAX_PIXELS or re.search("max pixel count|Picture size .* is invalid", stderr):
        raise RwmnError(f"{path}: its frames are past the limit of {MAX_PIXELS:,} pixels (8192×8192)")


def may_have_text_track(path: Path) -> bool:
    """Return True if the header of a Matroska or MP4 file names a text codec. ffprobe takes 1,000 times as long."""
    with path.open("rb") as file:
        if file.read(len(MATROSKA_MAGIC)) == MATROSKA_MAGIC:
            header = file.read(MATROSKA_HEADER_BYTES)
            return any(codec in header for codec in MATROSKA_TEXT_CODECS)
        header = _read_moov_box(file)
        return any(codec in header for codec in MP4_TEXT_CODECS)


def _read_moov_box(file: IO[bytes]) -> bytes:
    """Return the content of the MP4 box that describes the tracks, or b"" if `file` has none."""
    file.seek(0)
    for _ in range(MAX_MP4_BOXES):
        box_header = file.read(MP4_BOX_HEADER.size)
        if len(box_header) < MP4_BOX_HEADER.size:
            break
        short_size, box_type, long_size = MP4_BOX_HEADER.unpack(box_header)
        box_size = long_size if short_size == 1 else short_size
        if box_size not in MP4_BOX_SIZES:
            break
        if box_type == b"moov":
            return file.read(min(box_size, MAX_MOOV_BYTES))
        file.seek(box_size - MP4_BOX_HEADER.size, os.SEEK_CUR)
    return b""
