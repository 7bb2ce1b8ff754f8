import pytest
import torch

from model.networks.ops import operations
from pipeline.runtime import torch_private


def assert_same_output_and_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    grad_output = torch.randn_like(expected)
    actual_gradients = torch.autograd.grad(actual, inputs, grad_output)
    expected_gradients = torch.autograd.grad(expected, inputs, grad_output)
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(not torch_private.ON_X86, reason="needs oneDNN")
@pytest.mark.parametrize("row_count", [1, 256, 300])
def test_onednn_linear_matches_autograd(row_count, monkeypatch):
    monkeypatch.setattr(operations, "HAS_ONEDNN", True)
    monkeypatch.setattr(operations, "MIN_ONEDNN_MULTIPLICATIONS", 0)
    torch.manual_seed(0)
    inputs = torch.randn(row_count, 2, 7, requires_grad=True)
    weight = torch.randn(5, 14, requires_grad=True)
    weight_slice = weight[:, :7]
    assert_same_output_and_gradients(operations.linear(inputs, weight_slice), inputs @ weight_slice.T, (inputs, weight))


@pytest.mark.parametrize("column_count", [1, 3])
def test_multiply_batches_matches_bmm(column_count):
    torch.manual_seed(0)
    left = torch.randn(4, 6, 2, requires_grad=True)
    right = torch.randn(4, 2, column_count, requires_grad=True)
    assert_same_output_and_gradients(operations.multiply_batches(left, right), torch.bmm(left, right), (left, right))
