"""The backbones against torchvision and timm, on every available device."""

import pytest
import torch
from PIL import Image
from torch.nn.functional import conv2d

from pipeline.encoders.backbone.ops.convolution import has_onednn_kernels
from pipeline.encoders.backbone.ops.winograd import WinogradConv
from pipeline.encoders.backbone.registry import BackboneSpec, load_backbone
from pipeline.encoders.backbone.variants import generate_synthetic_images
from pipeline.errors import RwmnError
from pipeline.extract import extract
from pipeline.runtime.devices import CPU, resolve_devices
from pipeline.video import read_frames
from tests.inputs import read_arrays, run_ffmpeg
from tests.pipeline.encoders.backbone.reference import (
    IMAGENET_TRANSFORM,
    WEIGHTS_PATH,
    compute_min_cosine,
    create_reference_model,
    embed_with_pool,
    normalize_pixels,
)


@pytest.mark.parametrize(
    ("name", "precision", "min_cosine"), [("resnet50", "fp32", 0.99999), ("resnet152", "auto", 0.999)]
)
def test_resnet_matches_torchvision(device, name, precision, min_cosine):
    model = create_reference_model(name)
    pixels = generate_synthetic_images(224).flip(2)
    spec = BackboneSpec(name, WEIGHTS_PATH, device, precision)
    features = embed_with_pool(spec, pixels.numpy(), resolve_devices(device))
    assert compute_min_cosine(features, model(normalize_pixels(pixels))) > min_cosine


@pytest.mark.skipif(not has_onednn_kernels(CPU, torch.float32), reason="needs oneDNN")
@pytest.mark.parametrize("size", [7, 14, 28])
@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
def test_winograd_matches_direct_convolution(size, capability, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    torch.manual_seed(0)
    x = torch.randn(3, 16, size, size)
    weight = torch.randn(32, 16, 3, 3)
    bias = torch.randn(32)
    conv = WinogradConv(weight, bias, torch.float32, batch_size=3, input_size=size)
    actual = conv(x.contiguous(memory_format=torch.channels_last))
    torch.testing.assert_close(actual, conv2d(x, weight, bias, padding=1).relu(), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(("backbone", "min_cosine"), [("resnet18", 0.999), ("timm:test_efficientnet.r160_in1k", 0.99)])
def test_extracted_features_match_the_reference_preprocessing_and_model(tmp_path, device, backbone, min_cosine):
    video_path = tmp_path / "movies/movie.mp4"
    video_path.parent.mkdir()
    run_ffmpeg("-f lavfi -t 1 -i testsrc2=s=640x360 -pix_fmt yuv420p @out", out=video_path)
    if backbone == "resnet18":
        model = create_reference_model(backbone)
        transform = IMAGENET_TRANSFORM
    else:
        import timm

        model = timm.create_model(backbone.removeprefix("timm:")).eval().requires_grad_(False)
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        torch.save(model.state_dict(), WEIGHTS_PATH)
        model.reset_classifier(0)

    assert extract(video_path.parent, "cache", backbone=backbone, weights=WEIGHTS_PATH, device=device).ok

    expected = model(torch.stack([transform(Image.fromarray(frame)) for _, frame in read_frames(video_path)]))
    assert compute_min_cosine(read_arrays("cache/frames/movie.h5")["features"], expected) > min_cosine


@pytest.mark.parametrize("name", ["efficientvit_m0", "levit_128s", "repvit_m0_9", "shvit_s1"])
def test_timm_models_with_extra_layers_in_the_head_are_loaded_and_validated(name):
    import timm

    model = timm.create_model(name).eval().requires_grad_(False)
    pixels = generate_synthetic_images(224)[1:]
    state_dict = model.state_dict()
    torch.save(state_dict, WEIGHTS_PATH)
    spec = BackboneSpec(f"timm:{name}", WEIGHTS_PATH, "cpu", "fp32")
    expected = model.forward_head(model.forward_features(normalize_pixels(pixels)), pre_logits=True)
    assert load_backbone(spec).width == expected.shape[1]
    assert compute_min_cosine(embed_with_pool(spec, pixels.numpy()), expected) > 0.99999

    first_key = next(iter(state_dict))
    del state_dict[first_key]
    torch.save(state_dict, WEIGHTS_PATH)
    with pytest.raises(RwmnError, match=f"{first_key} is missing"):
        load_backbone(spec)
