"""The baseline for the `frames` stage: ffmpeg, torchvision's transform, an eager fp32 model, and an HDF5 file.

As a script, `WEIGHTS BATCH_SIZE OUTPUT VIDEO...` prints the seconds of extraction, and `WEIGHTS` the best batch size.
"""

import sys
import time
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import ffmpeg
import h5py
import numpy as np
import torch
import torchvision
from PIL import Image

FPS = 6
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TRANSFORM = torchvision.models.ResNet152_Weights.IMAGENET1K_V1.transforms()
BATCH_SIZES = {"cpu": (1, 2, 4, 8, 16), "cuda": (32, 64, 128, 256)}
MIN_TIMED_FRAMES = 16  # for each batch size


def decode_frames(video_path: Path) -> Iterator[Image.Image]:
    stream = ffmpeg.probe(video_path, select_streams="V:0")["streams"][0]
    width = stream["width"]
    height = stream["height"]
    sampled = ffmpeg.input(video_path)["V:0"].filter("fps", fps=FPS, start_time=0, round="up")
    output = sampled.output("pipe:", format="rawvideo", pix_fmt="rgb24").global_args("-v", "error", "-nostdin")
    with output.run_async(pipe_stdout=True) as decoder:
        while pixels := decoder.stdout.read(width * height * 3):
            yield Image.frombytes("RGB", (width, height), pixels)


def create_model(name: str, state_dict: dict[str, torch.Tensor]) -> torch.nn.Module:
    """Return torchvision's ResNet `name` without its classifier."""
    model = torchvision.models.get_model(name)
    model.load_state_dict(state_dict)
    model.fc = torch.nn.Identity()
    return model.eval().to(DEVICE)


@torch.inference_mode()
def embed_video(model: torch.nn.Module, video_path: Path, batch_size: int) -> np.ndarray:
    frames = decode_frames(video_path)
    features = []
    while batch := [TRANSFORM(frame) for frame in islice(frames, batch_size)]:
        features.append(model(torch.stack(batch).to(DEVICE)).cpu().numpy())
    return np.concatenate(features)


@torch.inference_mode()
def find_best_batch_size(model: torch.nn.Module) -> int:
    def measure_seconds_per_frame(batch_size: int) -> float:
        batch = torch.randn(batch_size, 3, 224, 224, device=DEVICE)
        repeat_count = max(1, MIN_TIMED_FRAMES // batch_size)
        model(batch).cpu()  # warm-up
        start_time = time.perf_counter()
        for _ in range(repeat_count):
            model(batch).cpu()
        return (time.perf_counter() - start_time) / (batch_size * repeat_count)

    return min(BATCH_SIZES[DEVICE], key=measure_seconds_per_frame)


def time_extraction(model: torch.nn.Module, batch_size: int, output_path: str, video_paths: Sequence[str]) -> float:
    start_time = time.perf_counter()
    with h5py.File(output_path, "w") as file:
        for index, video_path in enumerate(video_paths):
            file[str(index)] = embed_video(model, Path(video_path), batch_size)
    return time.perf_counter() - start_time


def main() -> None:
    weights_path, *arguments = sys.argv[1:]
    model = create_model("resnet152", torch.load(weights_path, weights_only=True))
    if arguments:
        batch_size, output_path, *video_paths = arguments
        print(time_extraction(model, int(batch_size), output_path, video_paths))
    else:
        print(find_best_batch_size(model))


if __name__ == "__main__":
    main()
