"""The selection of a shard's precision, its persistence, and the reuse of computed frames."""

import shutil
from collections import Counter
from itertools import count
from pathlib import Path
from unittest.mock import Mock

import h5py
import numpy as np
import pytest
import torch
from PIL import Image

from pipeline.cache.reader import Cache
from pipeline.cache.shards import ShardWriter
from pipeline.encoders.backbone.ops.int8 import INT8
from pipeline.encoders.backbone.precision import Precision
from pipeline.encoders.backbone.resnet.network import ResNet
from pipeline.extract import extract
from pipeline.media import processes
from pipeline.runtime import torch_private
from pipeline.stages import frames, images
from tests.inputs import format_srt, read_arrays, run_ffmpeg, write_file

pytestmark = pytest.mark.skipif(not torch_private.ON_X86, reason="`auto` tries int8 only with oneDNN")

GRADIENT = "color=s=64x48:r=6,format=gbrp,geq=r='{red}':g=4*X:b='4*Y+mod(N,50)'"
DARK_RED_GRADIENT = GRADIENT.format(red=10)


@pytest.fixture
def frame_counts(monkeypatch):
    """The number of frames computed in each precision by a cheap network.

    Its int8 has a cosine of about 0.9999 with fp32, 0.9984 where the red channel is near 130, and 0.994 near 250.
    It clips where the red channel is near 190.
    """
    counts = Counter()

    def build(self, device, early_dtype, late_dtype, batch_size, image_size):
        def forward(pixels):
            counts["int8" if late_dtype == INT8 else "fp32"] += len(pixels)
            colours = torch.nn.functional.adaptive_avg_pool2d(pixels.permute(0, 3, 1, 2) + 1.0, image_size // 32)
            maps = colours[:, torch.arange(512) % 3]
            if late_dtype == INT8:
                red_levels = (colours[:, 0].mean((1, 2)) // 60).long()
                maps[:, 1::2] *= torch.tensor([0.97, 0.97, 0.893, torch.nan, 0.8])[red_levels, None, None, None]
            return maps

        return forward

    monkeypatch.setattr(torch_private, "has_native_bf16", lambda: False)
    monkeypatch.setattr(ResNet, "build", build)
    return counts


def write_movie(name, source=DARK_RED_GRADIENT, seconds=3, filters="null"):
    Path("movies").mkdir(exist_ok=True)
    run_ffmpeg(
        f'-f lavfi -t {seconds} -i "{source}" -vf "{filters}" -t {seconds} -c:v ffv1 @out',
        out=Path("movies", f"{name}.mkv"),
    )


def read_precision(key, cache="cache"):
    with h5py.File(f"{cache}/frames/{key}.h5") as shard:
        return shard.attrs["precision"]


def read_features(key, cache="cache"):
    return read_arrays(f"{cache}/frames/{key}.h5")["features"]


def run_stages(cache="cache", data="movies", **options):
    return extract(data, cache, stages=["frames", "images"], device="cpu", **options)


def inject_write_failure(patch, write_number):
    """Make the write of a shard fail from the `write_number`-th onwards."""
    write_numbers = count(1)
    open_shard = ShardWriter.open_shard

    def write_or_fail(writer):
        if next(write_numbers) >= write_number:
            raise OSError("the disk failed")
        return open_shard(writer)

    patch.setattr(ShardWriter, "open_shard", write_or_fail)


def test_only_the_movie_that_fails_validation_falls_back_and_gets_a_note(frame_counts, resnet18):
    write_movie("accurate")
    write_movie("drifting", GRADIENT.format(red="10+240*floor(T/30)"), seconds=40)
    summary = run_stages(**resnet18)
    assert [read_precision(key) for key in ("accurate", "drifting")] == ["int8", "fp32"]
    assert [note for note in summary.notes if "0.998" in note and "drifting" in note and "accurate" not in note]
    for precision, key in (("fp32", "drifting"), ("int8", "accurate")):
        run_stages(precision, precision=precision, movies=[key], **resnet18)
        np.testing.assert_array_equal(read_features(key), read_features(key, precision))


def test_int8_needs_a_margin_above_the_bound(frame_counts, resnet18):
    write_movie("a", GRADIENT.format(red=130))
    run_stages(**resnet18)
    run_stages("int8", precision="int8", **resnet18)
    features = [torch.from_numpy(read_features("a", cache)) for cache in ("cache", "int8")]
    assert read_precision("a") == "fp32"
    assert 0.998 < torch.cosine_similarity(*features).min() < 0.9988


@pytest.mark.parametrize(
    ("source", "filters"),
    [
        (DARK_RED_GRADIENT, "drawbox=c=red:t=fill:enable='eq(n,7)+gte(n,16)'"),
        (GRADIENT.format(red="10+180*(eq(N,7)+gte(N,16))"), "null"),
    ],
    ids=["flat", "clipped"],
)
def test_unreliable_frames_are_computed_in_fp32_and_the_rest_stay_in_int8(frame_counts, resnet18, source, filters):
    write_movie("a", source, filters=filters)
    run_stages(**resnet18)
    run_stages("fp32", precision="fp32", **resnet18)
    is_exact = np.isclose(read_features("a"), read_features("a", "fp32"), rtol=1e-5).all(1)
    assert read_precision("a") == "int8"
    assert np.flatnonzero(is_exact).tolist() == [7, 16, 17]


@pytest.mark.parametrize("source", ["color=blue:s=64x48:r=6", GRADIENT.format(red=190)], ids=["flat", "clipped"])
def test_a_movie_of_unreliable_frames_is_computed_in_floating_point(frame_counts, resnet18, source):
    write_movie("a", source)
    assert run_stages(**resnet18).ok
    assert read_precision("a") == "fp32"


@pytest.mark.parametrize(("filters", "distinct_count", "validated_count"), [("null", 50, 2), ("loop=-1:1", 1, 1)])
def test_no_frame_is_computed_twice(frame_counts, resnet18, filters, distinct_count, validated_count):
    write_movie("slow", DARK_RED_GRADIENT.replace("r=6", "r=1"), seconds=50, filters=filters)
    assert run_stages(**resnet18).ok
    features = read_features("slow")
    assert len(np.unique(features, axis=0)) == distinct_count
    assert frame_counts == {"int8": distinct_count, "fp32": validated_count}
    np.testing.assert_array_equal(features, features[::6].repeat(6, 0))


@pytest.mark.parametrize(
    ("first_precision", "second_precision"), [("auto", "fp32"), ("fp32", "auto"), ("fp32", "int8")]
)
def test_a_shard_that_grows_keeps_its_precision_until_force(frame_counts, resnet18, first_precision, second_precision):
    write_movie("a")
    write_file(Path("movies/a.srt"), format_srt([(0, 1, "One.")]))
    run_stages(precision=first_precision, **resnet18)
    run_stages("reference", precision=first_precision, all_frames=True, **resnet18)
    assert run_stages(precision=second_precision, all_frames=True).stages["frames"].computed == ["a"]
    np.testing.assert_array_equal(read_features("a"), read_features("a", "reference"))
    assert read_precision("a") == first_precision.replace("auto", "int8")
    run_stages(force=True)
    assert read_precision("a") == second_precision.replace("auto", "int8")


def test_a_shard_without_a_stored_precision_continues_in_floating_point(frame_counts, resnet18, monkeypatch):
    write_movie("a")
    write_file(Path("movies/a.srt"), format_srt([(0, 1, "One.")]))
    with monkeypatch.context() as patch:
        patch.setattr(Precision, "to_attributes", lambda self: {})
        run_stages(precision="fp32", **resnet18)
    assert run_stages(precision="auto", all_frames=True).ok
    assert frame_counts == {"fp32": 18}


@pytest.mark.parametrize("force", [False, True])
def test_checkpoints_in_int8_are_not_finished_in_fp32(frame_counts, resnet18, monkeypatch, force):
    write_movie("a")
    monkeypatch.setattr(frames, "CHECKPOINT_ROWS", 1)
    with monkeypatch.context() as patch:
        inject_write_failure(patch, 2)
        assert not run_stages(**resnet18).ok
    assert run_stages(precision="fp32", force=force).ok
    run_stages("uninterrupted", precision="fp32" if force else "auto", **resnet18)
    np.testing.assert_array_equal(read_features("a"), read_features("a", "uninterrupted"))


def test_images_resume_from_their_checkpoints(frame_counts, resnet18, monkeypatch):
    Path("daquar").mkdir()
    gradient = Image.linear_gradient("L")
    for number in range(1, 7):
        red = Image.new("L", gradient.size, 10 * number)
        Image.merge("RGB", (red, gradient, gradient)).save(f"daquar/image{number}.png")
    shutil.copy("daquar/image1.png", "daquar/image7.png")
    write_file(
        Path("daquar/qa.894.raw.train.txt"), "".join(f"what is in image{number} ?\ndesk\n" for number in range(1, 8))
    )
    monkeypatch.setattr(images, "CHECKPOINT_IMAGES", 2)
    with monkeypatch.context() as patch:
        inject_write_failure(patch, 3)
        assert not run_stages(data="daquar", **resnet18).ok
    frame_counts.clear()
    assert run_stages(data="daquar").ok
    assert frame_counts == {"int8": 2}
    keys = [f"image{number}" for number in range(1, 8)]
    np.testing.assert_allclose(Cache("cache").read_grids(keys)[:, 0, 0, 0], [11, 21, 31, 41, 51, 61, 11], atol=0.1)
    assert not list(Path("cache/.parts").rglob("*.h5"))


def test_real_int8_features_depend_on_neither_other_movies_nor_batches(resnet18):
    write_movie("a", GRADIENT.format(red=120), seconds=2, filters="drawbox=c=blue:t=fill:enable='eq(n,7)'")
    run_stages("reference", **resnet18)
    write_movie("b", "mandelbrot=s=64x48:r=6", seconds=1)
    write_file(Path("movies/a.srt"), format_srt([(0.5, 1, "One.")]))
    run_stages(**resnet18)
    run_stages(all_frames=True, workers=1)
    assert read_precision("a").endswith("int8")
    np.testing.assert_array_equal(read_features("a"), read_features("a", "reference"))


@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_shared_batches_do_not_change_the_features_of_a_clip(resnet18, precision):
    for number in range(5):
        write_movie(f"{number}", GRADIENT.format(red=80 + 20 * number), seconds=(1 + number) / 6)
    assert run_stages(precision=precision, **resnet18).ok
    assert run_stages("reference", workers=1, precision=precision, **resnet18).ok
    for number in range(5):
        np.testing.assert_array_equal(read_features(number), read_features(number, "reference"))


def test_a_short_clip_is_probed_and_decoded_once_until_it_changes(frame_counts, resnet18, monkeypatch):
    create_process = Mock(wraps=processes.ChildProcess)
    monkeypatch.setattr(processes, "ChildProcess", create_process)
    for seconds in (2, 3):
        write_movie("a", seconds=seconds)
        create_process.reset_mock()
        assert run_stages(**resnet18).ok
        assert len(read_features("a")) == 6 * seconds
        names_and_paths = [call.args[2:] for call in create_process.call_args_list]
        assert [name for name, path in names_and_paths if path.name == "a.mkv"] == ["ffprobe", "ffmpeg"]
