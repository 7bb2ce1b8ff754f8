"""The backbone pool's handling of devices: out-of-memory errors, MPS validation and GPU batches."""

import numpy as np
import pytest
import torch

from pipeline.encoders.backbone import pool
from pipeline.encoders.backbone.registry import BackboneSpec
from pipeline.encoders.backbone.resnet.network import ResNet
from pipeline.encoders.backbone.variants import generate_synthetic_images
from pipeline.errors import RwmnError
from pipeline.runtime.devices import CPU, resolve_devices
from tests.pipeline.encoders.backbone.reference import (
    WEIGHTS_PATH,
    compute_min_cosine,
    create_reference_model,
    embed_with_pool,
    normalize_pixels,
)


def generate_noise_frames(frame_count):
    return np.random.RandomState(0).randint(256, size=(frame_count, 224, 224, 3), dtype=np.uint8)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory (MPS allocated)")])
def test_batch_size_is_halved_when_the_device_runs_out_of_memory(resnet18, monkeypatch, caplog, error):
    spec = BackboneSpec(resnet18["backbone"], resnet18["weights"], precision="fp32")
    pixels = generate_noise_frames(9)
    expected = embed_with_pool(spec, pixels)
    original_build = ResNet.build
    max_batch_size = 3

    def build_with_memory_limit(*args):
        forward = original_build(*args)

        def forward_or_raise(batch):
            if len(batch) > max_batch_size:
                raise error
            return forward(batch)

        return forward_or_raise

    monkeypatch.setattr(ResNet, "build", build_with_memory_limit)
    np.testing.assert_allclose(embed_with_pool(spec, pixels, [CPU, CPU]), expected, atol=1e-3, rtol=1e-3)
    assert "batches of 2" in caplog.text

    max_batch_size = 0
    with pytest.raises(RwmnError, match="even one frame"):
        embed_with_pool(spec, pixels)


@pytest.mark.parametrize("defect", [None, "zeroed channels", "NaN", "missing operator"])
def test_mps_is_used_only_if_it_matches_the_cpu(monkeypatch, caplog, defect):
    model = create_reference_model("resnet18")
    pixels = generate_synthetic_images(224).flip(1)
    fake_mps = torch.device("cpu", 1)
    original_build = ResNet.build
    mps_batches = []

    def build_with_defect(self, device, *args):
        forward = original_build(self, device, *args)

        def forward_with_defect(batch):
            mps_batches.append(batch)
            if defect == "missing operator":
                raise NotImplementedError
            maps = forward(batch).clone()
            maps[:, ::64] *= {None: 1, "zeroed channels": 0, "NaN": torch.nan}[defect]
            return maps

        return forward_with_defect if device == fake_mps else forward

    monkeypatch.setattr(ResNet, "build", build_with_defect)
    monkeypatch.setattr(pool, "MPS", fake_mps)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)

    features = embed_with_pool(BackboneSpec("resnet18", WEIGHTS_PATH, precision="fp32"), pixels.numpy())

    assert compute_min_cosine(features, model(normalize_pixels(pixels))) > 0.99999
    assert any(torch.equal(batch, pixels) for batch in mps_batches) == (defect is None)
    assert ("does not agree" in caplog.text) == (defect is not None)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_features_do_not_depend_on_the_batch():
    create_reference_model("resnet50")
    pixels = generate_noise_frames(150)
    spec = BackboneSpec("resnet50", WEIGHTS_PATH, "cuda")
    devices = resolve_devices("cuda")
    expected = embed_with_pool(spec, pixels, devices)[40:43]
    np.testing.assert_array_equal(embed_with_pool(spec, pixels[40:43], devices), expected)
