"""The `images` stage: its grids against torchvision, and its reruns."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from pipeline.cache.reader import Cache
from pipeline.encoders.backbone.variants import generate_synthetic_images
from pipeline.extract import extract
from pipeline.stages import images
from tests.inputs import write_file
from tests.pipeline.encoders.backbone.reference import (
    IMAGENET_TRANSFORM,
    WEIGHTS_PATH,
    compute_min_cosine,
    create_reference_model,
)


@pytest.fixture
def daquar(tmp_path):
    """A DAQUAR data set with four images, and questions about the first three."""
    root = tmp_path / "daquar"
    root.mkdir()
    for number, pixels in enumerate([*generate_synthetic_images(96), *generate_synthetic_images(128).flip(1)], 1):
        Image.fromarray(pixels[:80].numpy()).save(root / f"image{number}.png")
    write_file(root / "qa.894.raw.train.txt", "".join(f"what is in image{number} ?\ndesk\n" for number in (1, 2, 3)))
    return root


@pytest.mark.parametrize("backbone", ["resnet18", "vgg19"])
def test_grids_match_torchvision(daquar, device, backbone):
    model = create_reference_model(backbone)
    feature_extractor = model.features if backbone == "vgg19" else torch.nn.Sequential(*list(model.children())[:8])
    normalize = transforms.Normalize(IMAGENET_TRANSFORM.mean, IMAGENET_TRANSFORM.std)
    transform = transforms.Compose([transforms.Resize((448, 448)), transforms.ToTensor(), normalize])
    expected = feature_extractor(transform(Image.open(daquar / "image2.png"))[None]).permute(0, 2, 3, 1)
    write_file(daquar / "qa.894.raw.train.txt", "what is in image2 ?\ndesk\n")

    summary = extract(daquar, "cache", backbone=backbone, weights=WEIGHTS_PATH, device=device)

    assert summary.stages["images"].computed == ["0"]
    grids = Cache("cache").read_grids(["image2"])
    assert grids.shape == (1, 14, 14, 512)
    assert grids.dtype == np.float16
    assert compute_min_cosine(grids, expected) > 0.999


def test_an_image_is_computed_once_and_a_damaged_one_does_not_fail_the_others(daquar, resnet18, monkeypatch):
    read_image = Mock(wraps=images.read_square_image)
    monkeypatch.setattr(images, "read_square_image", read_image)
    monkeypatch.setattr("pipeline.planning.scan.IMAGES_PER_SHARD", 2)
    assert sorted(extract(daquar, "cache", precision="float", **resnet18).stages["images"].computed) == ["0", "1"]
    original_grids = Cache("cache").read_grids(["image2", "image3"])
    write_file(daquar / "qa.894.raw.test.txt", "what is in image4 ?\nbed\n")
    write_file(daquar / "image1.png", (daquar / "image1.png").read_bytes()[:500])

    summary = extract(None, "cache")

    assert "image1.png" in summary.stages["images"].failed["image1"]
    assert sorted(call.args[0].stem for call in read_image.call_args_list) == ["image1", "image2", "image3", "image4"]
    np.testing.assert_array_equal(Cache("cache").read_grids(["image2", "image3"]), original_grids)
