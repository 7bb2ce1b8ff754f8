"""Shot detection on generated frames, whose shots and transitions are known."""

from itertools import pairwise

import numpy as np
import pytest
from PIL import Image

from pipeline.encoders.shots.detection import detect_shots

FPS = 6
SIDE = 96


def generate_shot(seed, frame_count, speed=0):
    """Return a pan of `speed` pixels a frame over a random texture. Every seed gives the same colour histogram."""
    rng = np.random.default_rng(seed)
    noise = Image.fromarray(rng.integers(40, 216, (12, 48, 3), np.uint8))
    texture = np.array(noise.resize((4 * SIDE, SIDE), Image.Resampling.BICUBIC), float)
    return np.stack([np.roll(texture, speed * index, 1)[:, :SIDE] for index in range(frame_count)])


def blend_frames(kind, outgoing, incoming):
    weights = np.linspace(0, 1, len(outgoing) + 2)[1:-1, None, None, None]
    if kind == "wipe":
        weights = np.linspace(0, 1, SIDE)[:, None] < weights
    if kind == "fade":
        return outgoing * (1 - 2.2 * weights).clip(0) + incoming * (2.2 * weights - 1.2).clip(0)
    return outgoing * (1 - weights) + incoming * weights


@pytest.mark.parametrize("transition_length", [3, 6, 12, 24])
@pytest.mark.parametrize(("kind", "speed"), [("dissolve", 0), ("dissolve", 3), ("fade", 0), ("fade", 3), ("wipe", 0)])
def test_each_shot_has_a_keyframe_outside_the_transitions(kind, speed, transition_length):
    clear_length = 9
    sources = [generate_shot(seed, clear_length + 2 * transition_length, speed) for seed in range(3)]
    parts = [sources[0][transition_length:-transition_length]]
    for outgoing, incoming in pairwise(sources):
        parts.append(blend_frames(kind, outgoing[-transition_length:], incoming[:transition_length]))
        parts.append(incoming[transition_length:-transition_length])
    frames = np.concatenate(parts).astype(np.uint8)

    shots = detect_shots(frames, FPS)

    positions = [divmod(shot.keyframe_index, clear_length + transition_length) for shot in shots]
    assert {shot_index for shot_index, offset in positions if offset < clear_length} == {0, 1, 2}
    assert len(shots) <= (3 if speed == 0 else 6)
    assert [index for shot in shots for index in range(shot.start_index, shot.end_index)] == list(range(len(frames)))


@pytest.mark.parametrize("speed", [0, 1, 3, 8])
def test_a_pan_is_one_shot(speed):
    assert len(detect_shots(generate_shot(0, 7 * FPS, speed).astype(np.uint8), FPS)) == 1


def test_a_plain_shot_between_two_cuts_is_not_a_dissolve():
    first, last = (generate_shot(seed, 12) for seed in (0, 1))
    frames = np.concatenate([first, (first + last) / 2, last]).astype(np.uint8)
    assert [shot.start_index for shot in detect_shots(frames, FPS)] == [0, 12, 24]


@pytest.mark.parametrize("frame_count", [1, 2, 3])
def test_a_few_black_frames_are_one_shot(frame_count):
    assert len(detect_shots(np.zeros((frame_count, SIDE, SIDE, 3), np.uint8), FPS)) == 1
