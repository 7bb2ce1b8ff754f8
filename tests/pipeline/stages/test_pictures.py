"""The `pictures` stage against the preprocessing of transformers, its checkpoints, and its reruns."""

import io
from pathlib import Path
from unittest.mock import Mock

import h5py
import numpy as np
import pytest
import torch
from PIL import Image

from pipeline.cache.reader import Cache
from pipeline.encoders import image_text
from pipeline.encoders.image_text import ImageTextEncoder, embed_texts
from pipeline.encoders.shots.detection import Shot
from pipeline.errors import RwmnError
from pipeline.extract import extract, index, status
from pipeline.media.decoding import decode_samples
from pipeline.media.geometry import FrameGeometry
from pipeline.media.probe import probe_video
from pipeline.stages import pictures
from pipeline.video import read_frames
from tests.inputs import H264, format_srt, read_directory, run_ffmpeg, write_file, write_video
from tests.pretrained import write_image_text

SHOT_BOUNDARIES = [0, 2, 2.5, 6, 7, 27]  # in seconds
FRAME_RATE = 12


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    return {"pictures": write_image_text(tmp_path_factory.mktemp("siglip")), "speech": "none", "encoder": "none"}


@pytest.fixture
def movie_directory(tmp_path):
    """A directory with one movie. Its shots are permutations of the same tiles, so they have the same histogram."""
    tile_colours = np.random.RandomState(0).randint(256, size=(24, 3), dtype=np.uint8)
    shot_images = [
        np.random.RandomState(seed).permutation(tile_colours).reshape(4, 6, 3).repeat(24, 0).repeat(24, 1)
        for seed in range(5)
    ]
    frames = np.repeat(shot_images, np.int64(FRAME_RATE * np.diff(SHOT_BOUNDARIES)), 0)
    directory = tmp_path / "shots"
    directory.mkdir()
    arguments = f"-f rawvideo -pix_fmt rgb24 -s 144x96 -r {FRAME_RATE} -i - {H264} @out"
    run_ffmpeg(arguments, stdin=frames.tobytes(), out=directory / "movie.mp4")
    write_file(directory / "movie.srt", format_srt([(0, 1, "Only the first shot has a subtitle.")]))
    return directory


def read_keyframe_timestamps(cache):
    _, timestamps = Cache(cache).read_keyframes("movie")
    return timestamps


def read_vectors_and_frames_shards():
    return read_directory("features/vectors") | read_directory("features/frames")


def test_every_shot_has_a_vector_and_a_thumbnail(movie_directory, options):
    from transformers import AutoModel, SiglipImageProcessor

    assert index(movie_directory, **options).ok
    assert not Path("features/frames").exists()
    vectors, timestamps = Cache("features").read_keyframes("movie")
    assert np.histogram(timestamps, SHOT_BOUNDARIES)[0].tolist() == [1, 1, 1, 1, 3]

    video_path = movie_directory / "movie.mp4"
    keyframes = [
        Image.fromarray(frame)
        for timestamp, frame in read_frames(video_path)
        if np.isclose(timestamps, timestamp).any()
    ]
    geometry = FrameGeometry((64, 64), (0, 0, 64, 64), "bicubic")
    scaled_frames = list(decode_samples(probe_video(video_path), np.int64(np.round(6 * timestamps)), 6, geometry))
    pixel_errors = abs(np.int16(scaled_frames) - [keyframe.resize((64, 64)) for keyframe in keyframes])
    assert pixel_errors.mean((1, 2, 3)).max() < 15

    model_inputs = SiglipImageProcessor(size={"height": 64, "width": 64})(scaled_frames, return_tensors="pt")
    expected = AutoModel.from_pretrained(options["pictures"]).get_image_features(**model_inputs).pooler_output
    np.testing.assert_allclose(vectors, torch.nn.functional.normalize(expected).detach(), atol=0.02)

    thumbnail = Image.open(io.BytesIO(Cache("features").read_keyframe_thumbnail("movie", 2)))
    assert thumbnail.size == (256, 171)
    assert abs(np.int16(thumbnail.resize((144, 96))) - keyframes[2]).mean() < 15


def test_a_movie_resumes_from_its_checkpoints(movie_directory, options, monkeypatch):
    embed_images = ImageTextEncoder.embed_images
    call_count = 0

    def fail_on_second_call(encoder, frames):
        nonlocal call_count
        call_count += 1
        if call_count == 2:
            raise RuntimeError("injected failure")
        return embed_images(encoder, frames)

    monkeypatch.setattr(pictures, "WINDOW_SECONDS", 10)
    index(movie_directory, "uninterrupted", **options)
    monkeypatch.setattr(ImageTextEncoder, "embed_images", fail_on_second_call)
    assert "injected failure" in index(movie_directory, "resumed", **options).stages["pictures"].failed["movie"]

    assert index(None, "resumed").ok
    assert call_count == 3 + 1  # one for each window, and the failure
    expected_arrays = Cache("uninterrupted").read_keyframes("movie")
    for actual, expected in zip(Cache("resumed").read_keyframes("movie"), expected_arrays, strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_checkpoints_of_format_2_are_recomputed(movie_directory, options, monkeypatch):
    monkeypatch.setattr(pictures, "WINDOW_SECONDS", 10)
    index(movie_directory, "uninterrupted", **options)
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.cache.shards.FORMAT", 2)
        patch.setattr(pictures, "detect_shots", lambda frames, fps: [Shot(0, len(frames), 0)])
        patch.setattr(pictures, "escape_control_characters", None)  # fails after the last checkpoint
        assert not index(movie_directory, "resumed", **options).ok
    assert len(list(Path("resumed/.parts").rglob("*.h5"))) == 3

    assert index(None, "resumed").ok
    np.testing.assert_array_equal(read_keyframe_timestamps("resumed"), read_keyframe_timestamps("uninterrupted"))


@pytest.mark.parametrize("boundaries", [[0, 20, 21, 21.5, 23, 40], [0, 2, 4, 6, 8, 10]])
def test_each_shot_has_a_keyframe_if_frames_are_stored_only_on_change(movie_directory, options, boundaries):
    (movie_directory / "movie.mp4").rename("source.mp4")
    selection = "+".join(f"eq(n,{round(FRAME_RATE * seconds)})" for seconds in SHOT_BOUNDARIES[:-1]) + "+eq(n,300)"
    timestamps = "+".join(f"eq(N,{frame_index})*{seconds}" for frame_index, seconds in enumerate(boundaries))
    filters = f"select='{selection}',setpts='({timestamps})/TB'"
    run_ffmpeg(f'-i source.mp4 -vf "{filters}" -fps_mode vfr -c:v ffv1 @out', out=movie_directory / "movie.mkv")
    assert index(movie_directory, **options).ok
    assert np.histogram(read_keyframe_timestamps("features"), boundaries)[0].all()


def test_shards_are_reused_by_content_and_a_damaged_video_does_not_fail_the_others(data_directory, options, tmp_path):
    write_file(data_directory / "broken.mp4", "not a video")
    stage_summary = index(data_directory, **options).stages["pictures"]
    assert sorted(stage_summary.computed) == ["S01/beta", "alpha"]
    assert "broken.mp4" in stage_summary.failed["broken"]
    expected_embedding = embed_texts(str(options["pictures"]), ["ann"])[0]
    assert Cache("features").read_choice_embeddings("alpha")["Ann"] == pytest.approx(expected_embedding, abs=0.02)

    (data_directory / "broken.mp4").unlink()
    (data_directory / "S01").rename(data_directory / "S02")
    (data_directory / "alpha.mp4").unlink()
    moved_model = options["pictures"].copy(tmp_path / "moved")
    assert sorted(index(pictures=moved_model).stages["pictures"].reused) == ["S02/beta", "alpha"]

    with pytest.raises(RwmnError, match="would discard"):
        index(pictures=write_image_text(tmp_path / "other", seed=1))
    with pytest.raises(RwmnError, match="--pictures .*not a model like SigLIP"):
        index(data_directory, "new", pictures=data_directory, speech="none", encoder="none")
    with h5py.File("features/pictures/alpha.h5") as shard:
        assert shard["start"][0] == 0
        assert shard["end"][-1] == pytest.approx(6)


@pytest.mark.parametrize("first_command", ["index", "features"])
def test_index_and_features_share_a_cache_in_either_order(data_directory, options, fake_backbone, first_command):
    if first_command == "index":
        assert index(data_directory, **options).ok
        assert not status().stages["frames"].missing
    assert extract(data_directory, **fake_backbone.flags).ok
    original_shards = read_vectors_and_frames_shards()

    (data_directory / "alpha.mp4").rename("deleted.mp4")
    assert index(**options).ok  # deleting a video to save space is not an error
    Path("deleted.mp4").rename(data_directory / "alpha.mp4")

    for number in range(3):  # doubles the number of movies
        write_video(data_directory / f"{number}.mp4", 1, start=number)
        write_file(data_directory / f"{number}.srt", format_srt([(0, 1, f"Movie {number}.")]))
    summary = index(force=True, **options)
    assert summary.ok
    assert len(summary.stages["pictures"].computed) == 5
    assert read_vectors_and_frames_shards() == original_shards

    stages = extract(keep_vectors=True).stages
    assert sorted(stages["frames"].computed) == ["0", "1", "2"]
    assert len(stages["pictures"].reused) == 5


def test_an_unavailable_model_aborts_the_run_with_a_download_command(data_directory):
    with pytest.raises(RwmnError, match="hf download nobody/nothing"):
        index(data_directory, pictures="nobody/nothing", encoder="none")
    assert not Path("features").exists()


def test_pictures_and_choices_load_their_model_once(data_directory, options, monkeypatch):
    load_model = Mock(wraps=image_text.load_model)
    monkeypatch.setattr(image_text, "load_model", load_model)
    stages = index(data_directory, **options).stages
    assert stages["pictures"].computed
    assert stages["choices"].computed == ["alpha"]
    load_model.assert_called_once()
