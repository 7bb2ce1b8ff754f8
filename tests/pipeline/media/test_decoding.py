"""The decoders return the frame that is displayed at each sample time, for all codecs and containers."""

import os
import shutil
from contextlib import closing

import numpy as np
import pytest

from pipeline.extract import extract
from pipeline.media import processes
from pipeline.media.decoding import FFMPEG, decode_samples, decord_decoder
from pipeline.media.decoding import pool as decoder_pool
from pipeline.media.decoding.pool import DecoderPool
from pipeline.media.geometry import FrameGeometry, Preprocessing
from pipeline.media.probe import probe_video
from pipeline.video import read_frames
from tests.inputs import (
    H264,
    HEIGHT,
    WIDTH,
    format_srt,
    read_arrays,
    read_timestamp,
    run_ffmpeg,
    write_file,
    write_video,
)

DURATION = 14  # seconds
FPS = 6  # the default sampling rate
CROP_FRACTION = 224 / 256
ENCODINGS = {  # file name: (frame rate, ffmpeg options)
    "plain.mp4": (24000 / 1001, H264),
    "fast.mkv": (60, H264),
    "slow.mp4": (4, H264),
    "ten_bit.mkv": (25, H264.replace("yuv420p", "yuv420p10le")),
    "open_gop.mkv": (24, f"{H264} -bf 3 -x264-params open-gop=1:b-adapt=0:scenecut=0:keyint=26"),
    "hevc.mp4": (24, "-c:v libx265 -preset veryfast -pix_fmt yuv420p -x265-params keyint=26:log-level=none"),
    "vp9.webm": (24, "-c:v libvpx-vp9 -deadline realtime -cpu-used 8 -pix_fmt yuv420p -g 24"),
    "broadcast.ts": (25, H264),
    "mpeg4.avi": (24, "-c:v mpeg4 -q:v 3 -bf 2"),
    "dvd.mpg": (25, "-c:v mpeg2video -q:v 3 -bf 2"),
    "anamorphic.mp4": (24, f"{H264} -vf scale=96:96,setdar=160/96"),
    "variable_rate.mkv": (48, f"{H264} -vf \"select='lt(t,5)+not(mod(n,4))'\""),
    "-é: [1] 100%.MP4": (24, H264),
}
MIN_FRAME_RATES = {name: frame_rate for name, (frame_rate, _) in ENCODINGS.items()} | {"variable_rate.mkv": 12}


def write_trimmed_video(path, source_path):
    """Write an MP4 whose edit list discards the first frames."""
    write_video(source_path, DURATION + 0.7, start=-0.7)
    run_ffmpeg("-ss 0.7 -i @source -c copy @out", source=source_path, out=path)


def write_delayed_video(path, source_path):
    """Write a file whose video stream starts one second after its audio."""
    write_video(source_path, DURATION - 1, start=1)
    arguments = f"-f lavfi -t {DURATION} -i anullsrc -itsoffset 1 -i @source -c:v copy -c:a flac @out"
    run_ffmpeg(arguments, source=source_path, out=path)


def write_rotated_video(path, source_path):
    """Write an MP4 whose frames are stored rotated by 90 degrees, and whose display matrix rotates them back."""

    def pack_fixed_point(*values):
        return (np.array(values) << 16).astype(">i4").tobytes()

    data = write_video(source_path, DURATION, options=f"{H264} -vf transpose=clock").read_bytes()
    identity_matrix = pack_fixed_point(1, 0, 0, 0, 1)
    rotation_matrix = pack_fixed_point(0, -1, 0, 1, 0)
    head, _, tail = data.rpartition(identity_matrix)
    write_file(path, head + rotation_matrix + tail)


VIDEO_WRITERS = {
    "trimmed.mp4": write_trimmed_video,
    "delayed.mkv": write_delayed_video,
    "rotated.mp4": write_rotated_video,
}


@pytest.mark.parametrize("name", [*ENCODINGS, *VIDEO_WRITERS])
def test_each_sample_is_the_frame_displayed_at_its_time(name, tmp_path, fake_backbone, caplog, monkeypatch):
    path = tmp_path / "movies" / name
    path.parent.mkdir()
    if name in ENCODINGS:
        write_video(path, DURATION, *ENCODINGS[name])
    else:
        VIDEO_WRITERS[name](path, tmp_path / "source.mp4")
    tolerance = 1 / MIN_FRAME_RATES.get(name, 24) + 0.05
    first_frame_time = 1 if name == "delayed.mkv" else 0

    frames = list(read_frames(path))
    assert abs(len(frames) - FPS * DURATION) <= 1
    for sample, (seconds, frame) in enumerate(frames):
        assert seconds == sample / FPS
        assert frame.shape == (HEIGHT, WIDTH, 3)
        assert abs(read_timestamp(frame) - max(seconds, first_frame_time)) <= tolerance

    # Two distant subtitles make the decoder seek.
    write_file(path.with_suffix(".srt"), format_srt([(1.5, 2.2, "Early."), (11, 12, "After a long silence.")]))
    assert extract(path.parent, "cache", **fake_backbone.flags).ok
    shard = read_arrays(f"cache/frames/{path.stem}.h5")
    np.testing.assert_allclose(shard["time"] * FPS, [*range(9, 14), *range(66, 72)])
    assert abs(shard["features"][:, 0] - shard["time"]).max() <= tolerance

    # Several ffmpeg processes in parallel, as for a long movie on a GPU.
    monkeypatch.setattr(decoder_pool, "MIN_SEGMENT_SAMPLES", 10)
    monkeypatch.setattr(decord_decoder, "MAX_RESPONSE_BYTES", 0)
    fake_backbone.decoders = DecoderPool(3)
    assert extract(path.parent, "cache", all_frames=True).ok
    shard = read_arrays(f"cache/frames/{path.stem}.h5")
    assert len(fake_backbone.times) == len(shard["time"]) == len(frames)
    assert abs(shard["features"][:, 0] - shard["time"].clip(first_frame_time)).max() <= tolerance
    assert not caplog.records


@pytest.fixture
def decord():
    """A `Decoder` that uses decord."""
    with closing(DecoderPool()) as pool:
        if not pool.decoder.decord_pool:
            pytest.skip("needs decord")
        yield pool.decoder


def decode_ten_samples(path, decoder):
    """Yield the centre crops of the first two seconds, at 5 frames a second."""
    geometry = FrameGeometry.from_centre_crop((WIDTH, HEIGHT), Preprocessing())
    return decode_samples(probe_video(path), np.arange(10), 5, geometry, decoder)


def test_one_decord_server_decodes_several_videos_and_matches_ffmpeg(tmp_path, decord, monkeypatch):
    paths = [
        write_video(tmp_path / f"{index}.mp4", 2, frame_rate, start=index)
        for index, frame_rate in enumerate((24000 / 1001, 2, 25))
    ]
    expected_frames = {path: list(decode_ten_samples(path, FFMPEG)) for path in paths}
    children = []

    class RecordedChildProcess(processes.ChildProcess):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            children.append(self)

    monkeypatch.setattr(processes, "ChildProcess", RecordedChildProcess)
    for path in paths:
        np.testing.assert_allclose(np.int16(list(decode_ten_samples(path, decord))), expected_frames[path], atol=3)
    (server,) = children
    assert server.name == "decord"
    assert server.process.poll() is None
    decord.decord_pool.close()
    assert server.process.poll() is not None


def test_unread_frames_do_not_leak_into_the_next_request(tmp_path, decord):
    with closing(decode_ten_samples(write_video(tmp_path / "first.mp4", 2), decord)) as abandoned_frames:
        next(abandoned_frames)
    frames = decode_ten_samples(write_video(tmp_path / "second.mp4", 2, 5, start=50), decord)
    np.testing.assert_allclose([read_timestamp(frame, CROP_FRACTION) for frame in frames], 50 + np.arange(10) / 5)


def test_probed_stream_is_decoded_from_a_file_with_two_video_streams(tmp_path):
    path = tmp_path / "movie.mkv"
    run_ffmpeg(
        "-i @first -i @second -map 0 -map 1 -c copy -disposition:v:0 0 -disposition:v:1 default @out",
        first=write_video(tmp_path / "first.mp4", 2),
        second=write_video(tmp_path / "second.mp4", 2, options=f"{H264} -crf 1", start=50),
        out=path,
    )
    assert [read_timestamp(frame) for _, frame in read_frames(path, 2)] == [0, 0.5, 1, 1.5]


@pytest.mark.parametrize("name", ["broadcast.ts", "disc.m2ts"])
def test_broadcast_with_programs_and_side_data_is_decoded(tmp_path, name):
    run_ffmpeg(
        "-i @source -f lavfi -t 2 -i anullsrc -map 0 -map 1 -map 1 -c:v mpeg2video -q:v 3 -c:a ac3 "
        "-metadata:s:a:0 language=eng -metadata title='a|b=c' @out",
        source=write_video(tmp_path / "source.mp4", 2),
        out=tmp_path / name,
    )
    timestamps = [read_timestamp(frame) for _, frame in read_frames(tmp_path / name, 2)]
    np.testing.assert_allclose(timestamps[:4], [0, 0.5, 1, 1.5], atol=0.05)


@pytest.mark.parametrize("frame_rate", [24000 / 1001, 25])
def test_matidx_gives_the_timestamps_of_overlapping_clips(tmp_path, fake_backbone, frame_rate):
    root = tmp_path / "MovieQA"
    for first_frame, last_frame in ((100, 199), (170, 260), (400, 449)):
        path = root / f"story/video_clips/tt1/tt1.sf-{first_frame:06}.ef-{last_frame:06}.video.mp4"
        write_video(path, (last_frame - first_frame + 1) / frame_rate, frame_rate, start=first_frame / frame_rate)
    write_file(root / "story/matidx/tt1.matidx", "".join(f"{index} {index / frame_rate:.3f}\n" for index in range(600)))
    cues = [(1, 2, "Before."), (5, 10, "Across two."), (17, 17.5, "Third.")]
    write_file(root / "story/subtt/tt1.srt", format_srt(cues))
    write_file(root / "data/qa.json", [])

    assert extract(root, "cache", **fake_backbone.flags).ok
    shard = read_arrays("cache/frames/tt1.h5")
    np.testing.assert_allclose(shard["time"] * FPS, [*range(30, 60), 102, 103, 104])
    assert abs(shard["features"][:, 0] - shard["time"]).max() <= 1 / frame_rate + 0.01
    assert read_arrays("cache/movie/tt1.h5")["has_footage"].tolist() == [False, True, True]


@pytest.mark.parametrize(("command", "expected_error"), [("exec sleep 600", "hung"), ("kill -SEGV $$", "crashed")])
def test_decoder_that_hangs_or_crashes_fails_only_its_movie(
    data_directory, fake_backbone, tmp_path, monkeypatch, command, expected_error
):
    script = f'#!/bin/sh\ncase "$*" in *beta*) {command};; esac\nexec {shutil.which("ffmpeg")} "$@"\n'
    write_file(tmp_path / "bin/ffmpeg", script).chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
        patch.setattr(decord_decoder, "MAX_RESPONSE_BYTES", 0)
        patch.setattr(processes, "TIMEOUT_SECONDS", 3)
        summary = extract(data_directory, "cache", **fake_backbone.flags).stages["frames"]
    assert summary.computed == ["alpha"]
    assert "beta.mkv" in summary.failed["S01/beta"]
    assert expected_error in summary.failed["S01/beta"]
    assert extract(None, "cache").stages["frames"].computed == ["S01/beta"]


@pytest.mark.parametrize(
    ("statement", "expected_error"), [("os.kill(os.getpid(), 11)", "crashed"), ("1 / 0", "division by zero")]
)
def test_decord_failure_falls_back_to_ffmpeg_with_a_warning(
    tmp_path, decord, monkeypatch, caplog, statement, expected_error
):
    write_file(tmp_path / "stubs/decord.py", f"import os\ndef VideoReader(*paths, **options): {statement}\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "stubs"), prepend=os.pathsep)
    path = write_video(tmp_path / "movie.mp4", 2)
    np.testing.assert_array_equal(list(decode_ten_samples(path, decord)), list(decode_ten_samples(path, FFMPEG)))
    assert "movie.mp4: decord" in caplog.text
    assert expected_error in caplog.text
