"""The cosine between int8 and fp32 for single frames of several kinds. It downloads three sets of real weights."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFont

from benchmarks.tools import Inputs, Row, list_videos
from pipeline.encoders.backbone.precision import MIN_FALLBACK_COSINE, MIN_INT8_COSINE, select_evenly_spaced
from pipeline.encoders.backbone.resnet.network import ResNet
from pipeline.encoders.backbone.variants import BackboneVariants
from pipeline.encoders.movie_frames import decode_clip_samples
from pipeline.media.geometry import Preprocessing
from pipeline.media.probe import probe_video
from pipeline.records import MediaFile
from pipeline.runtime.devices import CPU

# `tv` is torchvision's recipe, as in the default ResNet-152. `a1` is timm's, as in --backbone resnet18 and resnet50.
WEIGHTS_NAMES = ("resnet50.tv_in1k", "resnet18.a1_in1k", "resnet50.a1_in1k")
FRAMES_PER_KIND = 24
FPS = 6
CARD_TEXTS = ("Three years\nlater", "CHAPTER 2", "Cast\nAnn ... Herself\nBob ... Himself", "Paris, 1942")


@torch.no_grad()
def measure_cosines(inputs: Inputs) -> Iterator[Row]:
    assert inputs.films
    frames_by_kind = {path.stem: _sample_frames(path) for path in list_videos(inputs.films)}
    frames_by_kind["the last movie at a fifth of its brightness"] = list(frames_by_kind.values())[-1] // 5
    frames_by_kind["title cards, plain"] = _draw_cards(is_textured=False)
    frames_by_kind["title cards, on grainy gradients"] = _draw_cards(is_textured=True)
    for weights_name in WEIGHTS_NAMES:
        path = Path(hf_hub_download(f"timm/{weights_name}", "model.safetensors"))
        variants = BackboneVariants(ResNet(weights_name.partition(".")[0], path), FRAMES_PER_KIND, 224)
        for kind, frames in frames_by_kind.items():
            int8_features = variants.get_forward("int8", CPU)(frames).mean((2, 3)).double()
            fp32_features = variants.get_forward("fp32", CPU)(frames).mean((2, 3)).double()
            similarities = torch.cosine_similarity(int8_features, fp32_features)
            yield (
                f"int8, {weights_name}, {kind}",
                f"median {similarities.median():.4f}",
                f"lowest {similarities.min():.4f}",
                f"of {len(frames)} frames, {(similarities >= MIN_FALLBACK_COSINE).sum()} in fp32 "
                f"and {(similarities < MIN_INT8_COSINE).sum()} below {MIN_INT8_COSINE}",
            )


def _sample_frames(path: Path) -> torch.Tensor:
    """Return frames of shape (frame_count, 224, 224, 3), spread over the video."""
    video = probe_video(path)
    samples = np.array(select_evenly_spaced(int(video.duration * FPS), FRAMES_PER_KIND))
    frames = [frame for _, frame in decode_clip_samples(MediaFile(path), video, samples, FPS, Preprocessing())]
    return torch.from_numpy(np.stack(frames))


def _draw_cards(is_textured: bool) -> torch.Tensor:
    """Return title cards with seeded colours, positions and font sizes."""
    rng = np.random.default_rng(0)
    cards = []
    for _ in range(FRAMES_PER_KIND):
        top_colour, bottom_colour = rng.choice([0, 128, 255], (2, 3))
        background = np.full((224, 224, 3), top_colour)
        if is_textured:
            background = np.linspace(top_colour, bottom_colour, 224)[:, None] + rng.normal(0, 4, background.shape)
        card = Image.fromarray(background.clip(0, 255).astype(np.uint8))
        font = ImageFont.load_default(int(rng.integers(12, 40)))
        colour = "black" if background.mean() > 128 else "white"
        position = rng.integers(80, 144, 2).tolist()
        ImageDraw.Draw(card).text(position, str(rng.choice(CARD_TEXTS)), fill=colour, font=font, anchor="mm")
        cards.append(np.array(card))
    return torch.from_numpy(np.stack(cards))
