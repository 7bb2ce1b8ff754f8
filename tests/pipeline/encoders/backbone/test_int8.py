"""int8 convolutions against exact ones on the dequantized values, and int8 networks against fp32."""

import numpy as np
import pytest
import torch
from torch.nn.functional import conv2d

from pipeline.encoders.backbone.ops.int8 import Int8Conv, Scale
from pipeline.encoders.backbone.registry import BackboneSpec, load_backbone
from pipeline.encoders.backbone.resnet.calibration import load_calibration_images
from pipeline.encoders.backbone.variants import BackboneVariants, generate_synthetic_images
from pipeline.errors import RwmnError
from pipeline.runtime import torch_private
from pipeline.runtime.devices import CPU
from tests.pipeline.encoders.backbone.reference import (
    WEIGHTS_PATH,
    compute_min_cosine,
    create_reference_model,
    embed_with_pool,
    normalize_pixels,
)

requires_onednn = pytest.mark.skipif(not torch_private.ON_X86, reason="needs oneDNN")


@pytest.fixture(params=[pytest.param(True, marks=requires_onednn), False], ids=["oneDNN", "emulated"])
def int8_backend(request, monkeypatch):
    monkeypatch.setattr(torch_private, "ON_X86", request.param)


def dequantize(codes, scale):
    return (codes.double() - scale.zero_point) * scale.step[:, None, None]


def generate_codes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8).contiguous(memory_format=torch.channels_last)


def compute_scale(maps, relative_steps):
    return Scale.from_range(maps.amin((0, 2, 3)).float(), maps.amax((0, 2, 3)).float(), relative_steps)


def load_resnet18_variants(batch_size):
    return BackboneVariants(load_backbone(BackboneSpec("resnet18", WEIGHTS_PATH)), batch_size, image_size=224)


@pytest.mark.parametrize(
    ("kernel_size", "stride", "mode"), [(1, 1, "shortcut"), (3, 1, "shortcut"), (3, 2, "relu"), (1, 2, "signed")]
)
def test_convolution_is_within_rounding_error_of_the_exact_result(int8_backend, kernel_size, stride, mode):
    torch.manual_seed(0)
    weight = torch.randn(24, 32, kernel_size, kernel_size)
    bias = torch.randn(24)
    input_codes = generate_codes(2, 32, 8, 8)
    input_scale = Scale(torch.rand(32) + 0.5)
    relative_steps = torch.rand(24) + 0.5
    inputs = dequantize(input_codes, input_scale)
    expected = conv2d(inputs, weight.double(), bias.double(), stride, kernel_size // 2)
    shortcut_scale = None
    shortcut_codes = None
    if mode == "shortcut":
        shortcut_scale = Scale(7 * relative_steps, zero_point=100)
        shortcut_codes = generate_codes(*expected.shape)
        expected += dequantize(shortcut_codes, shortcut_scale)
    if mode != "signed":
        expected = expected.relu()
    output_scale = compute_scale(expected, relative_steps)
    conv = Int8Conv(
        weight,
        bias,
        stride=stride,
        input_mean=inputs.mean((0, 2, 3)).float(),
        input_scale=input_scale,
        output_scale=output_scale,
        shortcut_scale=shortcut_scale,
        device=CPU,
        input_shape=list(input_codes.shape),
    )

    output_codes = conv(input_codes, shortcut_codes)

    errors_in_steps = (dequantize(output_codes, output_scale) - expected).abs() / output_scale.step[:, None, None]
    assert errors_in_steps.max() < 2.5
    assert errors_in_steps.mean() < 0.4
    assert output_codes.max() >= 253


@pytest.mark.parametrize("pattern", [(1, 1, 1, 1), (-1, -1, -1, -1), (1, 0, 1, 0), (0, 1, 1, 0), (1, -1, 1, -0.5)])
@pytest.mark.parametrize("kernel_size", [1, 3])
def test_maximum_input_codes_do_not_saturate_the_accumulator(pattern, kernel_size):
    weight = torch.tensor(pattern).float().repeat(16)[None, :, None, None].repeat(16, 1, kernel_size, kernel_size)
    input_codes = generate_codes(1, 64, 4, 4).fill_(255)
    expected = conv2d(input_codes.float(), weight, padding=kernel_size // 2)
    output_scale = compute_scale(expected, torch.ones(16))
    conv = Int8Conv(
        weight,
        torch.zeros(16),
        stride=1,
        input_mean=torch.zeros(64),
        input_scale=Scale(torch.ones(64)),
        output_scale=output_scale,
        shortcut_scale=None,
        device=CPU,
        input_shape=list(input_codes.shape),
    )
    actual = dequantize(conv(input_codes), output_scale).float()
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=float(output_scale.step[0]))


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_int8_resnet_is_close_to_torchvision(device, name):
    model = create_reference_model(name)
    pixels = generate_synthetic_images(224).flip(2)
    expected = model(normalize_pixels(pixels))
    features = embed_with_pool(BackboneSpec(name, WEIGHTS_PATH, device, "int8"), pixels.numpy(), [torch.device(device)])
    assert 0.9995 < compute_min_cosine(features, expected) < 1 - 1e-7
    np.testing.assert_allclose(features.sum(1), expected.sum(1), rtol=0.01)


@requires_onednn
@pytest.mark.parametrize(("is_ill_conditioned", "expected_precision"), [(False, "bf16+int8"), (True, "int8")])
def test_early_layers_use_native_bf16_only_if_it_is_accurate(monkeypatch, is_ill_conditioned, expected_precision):
    model = create_reference_model("resnet18")
    if is_ill_conditioned:  # the stem adds a large offset, which the first block subtracts
        block = model.layer1[0]
        model.bn1.bias += 300
        block.bn2.bias -= 300
        block.conv1.weight[:, :, [0, 2]] = 0
        block.conv1.weight[:, :, :, [0, 2]] = 0
        block.bn1.running_mean.copy_(300 * block.conv1.weight.sum((1, 2, 3)))
        torch.save(model.state_dict(), WEIGHTS_PATH)
    variants = load_resnet18_variants(batch_size=2)
    pixels = generate_synthetic_images(224).flip(2)

    with monkeypatch.context() as patch:
        patch.setattr(torch_private, "has_native_bf16", lambda: True)
        assert variants.select_int8_precision(CPU) == expected_precision

    features = variants.get_forward(expected_precision, CPU)(pixels).mean((2, 3))
    assert compute_min_cosine(features, model(normalize_pixels(pixels))) > 0.999


def test_flat_and_clipped_frames_get_fp32_features_in_any_batch(int8_backend):
    model = create_reference_model("resnet18")
    forward = load_resnet18_variants(batch_size=4).get_forward("int8", CPU)
    natural_images = load_calibration_images()[:2]
    title_card = torch.zeros_like(natural_images[0])
    title_card[100:120, 50:170:4] = 255
    saturated_noise = 255 * torch.randint(2, (56, 56, 3), dtype=torch.uint8)
    saturated_noise = saturated_noise.repeat_interleave(4, 0).repeat_interleave(4, 1)
    pixels = torch.stack([natural_images[0], title_card, saturated_noise, natural_images[1]])

    maps = forward(pixels)

    is_exact = torch.isclose(maps.mean((2, 3)), model(normalize_pixels(pixels)), rtol=1e-3, atol=1e-5).all(1)
    assert is_exact.tolist() == [False, True, True, False]
    assert torch.equal(maps, torch.cat([forward(frame[None]) for frame in pixels]))


def test_int8_is_rejected_for_a_backbone_that_does_not_support_it():
    with pytest.raises(RwmnError, match="int8 is for the ResNets"):
        load_backbone(BackboneSpec("vgg19", WEIGHTS_PATH, precision="int8"))


def test_int8_features_do_not_depend_on_the_core_count(resnet18):
    spec = BackboneSpec(resnet18["backbone"], resnet18["weights"], "cpu", "int8")
    pixels = generate_synthetic_images(224).numpy()
    expected = embed_with_pool(spec, pixels, core_count=1)
    actual = embed_with_pool(spec, pixels, core_count=10)  # five workers with two threads each
    np.testing.assert_array_equal(actual, expected)
