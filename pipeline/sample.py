"""Generate a small data set in MovieQA's layout whose questions require both the video and the subtitles.

Every movie has the same five lines in a random order, and displays a coloured shape during each line.
A question gives the keyword of a line and asks for that colour.
"""

import json
import random
import tempfile
from collections.abc import Sequence
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import ffmpeg
import numpy as np
import pysubs2

from pipeline.datasets.movieqa import SAMPLE_MARKER_FILE
from pipeline.errors import RwmnError
from pipeline.media.processes import run_supervised
from pipeline.runtime.atomic import open_atomic

LINES = {
    "lantern": "Bring the lantern down into the cellar.",
    "harbour": "Our ship leaves the harbour at dawn!",
    "violin": "Who taught you to play violin so well?",
    "dragon": "A dragon sleeps beneath that mountain.",
    "coffee": "I never drink coffee after midnight.",
}
COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 170, 50),
    "blue": (30, 60, 220),
    "yellow": (240, 220, 30),
    "purple": (150, 40, 180),
    "white": (245, 245, 245),
}
SHAPES = ("circle", "square")
FRAME_WIDTH = 128
FRAME_HEIGHT = 96
FRAME_RATE = 24
CUE_OFFSET_MS = 300  # from the start of its scene, which lasts one second
CUE_DURATION_MS = 300  # two samples at 6 fps
CHOICE_COUNT = 5
MOVIE_COUNT = 160
# As in MovieQA, the test split has no answers, and some movies have no clips.
SPLIT_CYCLE = ["train"] * 14 + ["val"] * 5 + ["test"]
SPLIT_STRIDE = 7  # coprime with the cycle's length, so that a few movies already cover several splits
CYCLE_INDEX_WITHOUT_CLIP = 13
CLIPS_PER_PROCESS = 20  # starting ffmpeg costs more than encoding a clip
MARK_TEXT = "Written by `rwmn-cli sample`. The first real data set replaces a cache of this one.\n"


class Scene(NamedTuple):
    keyword: str
    colour: str
    shape: str


def write_sample(folder: str | Path, movies: int = MOVIE_COUNT) -> Path:
    """Write a deterministic sample with `movies` movies, and return its absolute path.

    `folder` must be new, empty, or an existing sample. No file is overwritten.
    """
    root = Path(folder).absolute()
    if root.exists() and not (root / SAMPLE_MARKER_FILE).exists() and (root.is_file() or any(root.iterdir())):
        raise RwmnError(f"{root} is not empty. Name a new directory for the sample.")
    _write_or_verify(root / SAMPLE_MARKER_FILE, MARK_TEXT)

    questions: list[dict[str, Any]] = []
    keys_by_split: dict[str, list[str]] = {split: [] for split in SPLIT_CYCLE}
    images_by_clip: dict[Path, list[np.ndarray]] = {}
    for index in range(movies):
        key = f"tt9{index:06}"
        split = SPLIT_CYCLE[index * SPLIT_STRIDE % len(SPLIT_CYCLE)]
        keys_by_split[split].append(key)
        rng = random.Random(index)
        scenes = [Scene(keyword, rng.choice(list(COLOURS)), rng.choice(SHAPES)) for keyword in LINES]
        rng.shuffle(scenes)
        start_second = rng.randrange(1, 4)  # of the clip within the movie
        _write_stories(root, key, scenes, start_second)

        clip_names = []
        if index % len(SPLIT_CYCLE) != CYCLE_INDEX_WITHOUT_CLIP:
            first_frame = start_second * FRAME_RATE
            last_frame = first_frame + len(scenes) * FRAME_RATE - 1
            _write_matidx(root, key, frame_count=last_frame + FRAME_RATE)
            clip_name = f"{key}.sf-{first_frame:06}.ef-{last_frame:06}.video.mp4"
            clip_names.append(clip_name)
            images_by_clip[root / "story/video_clips" / key / clip_name] = [_draw_scene(scene, rng) for scene in scenes]

        for scene_index, scene in enumerate(scenes):
            choices, correct_index = _sample_choices(scene.colour, rng)
            question = {
                "qid": f"{split}:{len(questions)}",
                "imdb_key": key,
                "question": f"What colour is shown when someone says {scene.keyword}?",
                "answers": choices,
                "correct_index": None if split == "test" else correct_index,
                "plot_alignment": [scene_index],
                "video_clips": clip_names,
            }
            questions.append(question)

    missing_clips = [path for path in images_by_clip if not path.exists()]
    for paths in batched(missing_clips, CLIPS_PER_PROCESS, strict=False):
        _encode_clips({path: images_by_clip[path] for path in paths})
    metadata = [{"imdb_key": key, "name": f"Sample {key[-3:]}"} for keys in keys_by_split.values() for key in keys]
    for name, content in (("movies", metadata), ("splits", keys_by_split), ("qa", questions)):
        _write_or_verify(root / f"data/{name}.json", json.dumps(content, indent=1))
    return root


def _write_stories(root: Path, key: str, scenes: Sequence[Scene], start_second: int) -> None:
    subtitles = pysubs2.SSAFile()
    for second, scene in enumerate(scenes, start_second):
        start_ms = 1000 * second + CUE_OFFSET_MS
        subtitles.append(pysubs2.SSAEvent(start=start_ms, end=start_ms + CUE_DURATION_MS, text=LINES[scene.keyword]))
    _write_or_verify(root / f"story/subtt/{key}.srt", subtitles.to_string("srt"))
    plot = "".join(f"The {keyword} is mentioned beside a {colour} {shape}.\n" for keyword, colour, shape in scenes)
    _write_or_verify(root / f"story/split_plot/{key}.split.wiki", plot)


def _write_matidx(root: Path, key: str, frame_count: int) -> None:
    text = "".join(f"{frame} {frame / FRAME_RATE:.3f}\n" for frame in range(frame_count))
    _write_or_verify(root / f"story/matidx/{key}.matidx", text)


def _write_or_verify(path: Path, text: str) -> None:
    if not path.exists():
        with open_atomic(path) as file:
            file.write(text.encode())
    elif path.read_bytes() != text.encode():
        raise RwmnError(f"{path} differs from the sample's. Name a new directory for the sample, or delete that file.")


def _sample_choices(correct_colour: str, rng: random.Random) -> tuple[list[str], int]:
    colours = rng.sample([colour for colour in COLOURS if colour != correct_colour], CHOICE_COUNT - 1)
    correct_index = rng.randrange(CHOICE_COUNT)
    colours.insert(correct_index, correct_colour)
    return [colour.capitalize() for colour in colours], correct_index


def _draw_scene(scene: Scene, rng: random.Random) -> np.ndarray:
    """Return an RGB image of the scene's shape, with a random offset, radius and grey background."""
    y, x = np.ogrid[:FRAME_HEIGHT, :FRAME_WIDTH]
    x_distance = abs(x - FRAME_WIDTH / 2 - rng.randint(-6, 6))  # (1, width)
    y_distance = abs(y - FRAME_HEIGHT / 2 - rng.randint(-4, 4))  # (height, 1)
    radius = rng.randint(30, 36)
    background = rng.randint(50, 70)
    metric = np.hypot if scene.shape == "circle" else np.maximum
    mask = metric(x_distance, y_distance) < radius  # (height, width)
    return np.where(mask[..., None], COLOURS[scene.colour], background).astype(np.uint8)  # (height, width, 3)


def _encode_clips(images_by_clip: dict[Path, list[np.ndarray]]) -> None:
    """Write all clips with one ffmpeg process. Each image is displayed for one second."""
    frame_size = f"{FRAME_WIDTH}x{FRAME_HEIGHT}"
    with tempfile.TemporaryDirectory() as temporary_directory:
        outputs = []
        for index, images in enumerate(images_by_clip.values()):
            raw_path = Path(temporary_directory, str(index))
            np.repeat(images, FRAME_RATE, axis=0).tofile(raw_path)
            source = ffmpeg.input(
                f"file:{raw_path}", format="rawvideo", pix_fmt="rgb24", s=frame_size, framerate=FRAME_RATE
            )
            output = source.output(
                f"file:{raw_path}.mp4", vcodec="libx264", preset="ultrafast", pix_fmt="yuv420p", threads=1
            )
            outputs.append(output)
        command = ffmpeg.merge_outputs(*outputs).global_args("-v", "error", "-y").compile()
        with run_supervised("ffmpeg", command, raw_path) as process:
            process.read_all()
        for index, path in enumerate(images_by_clip):
            with open_atomic(path) as file:
                file.write(Path(temporary_directory, f"{index}.mp4").read_bytes())
