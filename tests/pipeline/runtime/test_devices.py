"""The selection of GPUs, with torch's device queries mocked."""

import pytest
import torch

from pipeline.errors import RwmnError
from pipeline.runtime.devices import resolve_devices

# Compute capabilities.
V100 = (7, 0)
T4 = (7, 5)
H100 = (9, 0)


@pytest.fixture
def gpus(monkeypatch):
    """The compute capabilities of the GPUs that torch reports. A test appends to this list."""
    capabilities = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: capabilities[gpu.index])
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_100", "sm_75", "sm_90a", "compute_120"])
    with torch.backends.cudnn.flags(allow_tf32=True):
        yield capabilities


@pytest.mark.parametrize(
    ("capabilities", "name", "expected_devices"),
    [([V100], "auto", ["cpu"]), ([V100, T4], "auto", ["cuda:1"]), ([H100, V100, T4], "cuda", ["cuda:0", "cuda:2"])],
)
def test_incompatible_gpu_is_skipped_with_a_warning(gpus, caplog, capabilities, name, expected_devices):
    gpus += capabilities
    assert list(map(str, resolve_devices(name))) == expected_devices
    assert f"cuda:{capabilities.index(V100)} (sm_70) is too old" in caplog.text


def test_requesting_an_unusable_gpu_raises(gpus, monkeypatch):
    gpus += [V100, T4]
    with pytest.raises(RwmnError, match="sm_70.*needs sm_75"):
        resolve_devices("cuda:0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # the driver is older than torch's CUDA
    with pytest.raises(RwmnError, match="no such device"):
        resolve_devices("cuda")


def test_selecting_a_gpu_disables_tf32(gpus):
    gpus += [H100]
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"
    resolve_devices("auto")
    assert "tf32" not in (torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.rnn.fp32_precision)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_convolution_has_fp32_precision():
    inputs = torch.randn(8, 256, 14, 14)
    weight = torch.randn(256, 256, 3, 3) / 48
    gpu = resolve_devices("cuda")[0]
    actual = torch.conv2d(inputs.to(gpu), weight.to(gpu)).cpu().double()
    expected = torch.conv2d(inputs.double(), weight.double())
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
