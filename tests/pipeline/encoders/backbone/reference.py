"""Seeded torchvision models, and helpers that compare a backbone with them."""

from contextlib import closing
from pathlib import Path

import numpy as np
import torch
import torchvision

from pipeline.encoders.backbone.pool import BackbonePool
from pipeline.encoders.backbone.registry import load_backbone
from pipeline.runtime.devices import CPU

IMAGENET_TRANSFORM = torchvision.models.ResNet152_Weights.IMAGENET1K_V1.transforms()
WEIGHTS_PATH = Path("weights.pt")  # relative to each test's temporary working directory


def create_reference_model(name):
    """Return a torchvision model with seeded weights and no classifier, and save them to WEIGHTS_PATH."""
    torch.manual_seed(1)
    options = {"num_classes": 1} if name == "vgg19" else {}
    model = torchvision.models.get_model(name, **options)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.data.uniform_(0.3, 0.8)
            layer.running_var.uniform_(0.8, 1.3)
            layer.bias.data.normal_(0, 0.1)
            layer.running_mean.normal_(0, 0.1)
    model.classifier = torch.nn.Identity()
    model.fc = torch.nn.Identity()
    torch.save(model.state_dict(), WEIGHTS_PATH)
    return model.eval().requires_grad_(False)


def normalize_pixels(pixels):
    images = pixels.permute(0, 3, 1, 2) / 255
    return torchvision.transforms.functional.normalize(images, IMAGENET_TRANSFORM.mean, IMAGENET_TRANSFORM.std)


def embed_with_pool(spec, pixels, devices=(CPU,), core_count=2):
    with closing(BackbonePool(spec, load_backbone(spec), list(devices), core_count)) as pool:
        batches = pool.embed(enumerate(pixels), pool.get_default_precision(), {})
        return np.concatenate([features for _, features in batches])


def compute_min_cosine(actual, expected):
    return torch.cosine_similarity(torch.as_tensor(actual).double().flatten(1), expected.double().flatten(1)).min()
