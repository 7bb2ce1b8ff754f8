"""Matrix products with a choice of backend, and the attention operations of the papers' models."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from pipeline.runtime import torch_private

# torch's default BLAS does not use AVX-512 on AMD processors, where oneDNN is twice as fast.
HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
MIN_ONEDNN_MULTIPLICATIONS = 5_000_000
ROW_MULTIPLE = 256
MAX_PADDED_ROWS = 32 * ROW_MULTIPLE


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` for two matrices, computed by oneDNN where that is faster."""
    is_large = left.numel() * right.shape[1] > MIN_ONEDNN_MULTIPLICATIONS
    if HAS_ONEDNN and is_large and left.is_cpu and left.dtype == torch.float32:
        return _OneDnnMatmul.apply(left, right)
    return left @ right


def linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return `inputs @ weight.T`, for inputs whose row count varies between batches."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    outputs = matmul(pad_rows(rows), weight.T)
    if len(outputs) > len(rows):  # even a full slice copies its gradient
        outputs = outputs[: len(rows)]
    return outputs.view(*inputs.shape[:-1], -1)


def pad_rows(matrix: Tensor) -> Tensor:
    """Pad a medium-sized `matrix` with zeros to a multiple of `ROW_MULTIPLE` rows, if oneDNN is in use.

    oneDNN compiles a kernel for each new shape, which takes longer than a product of this size.
    """
    padding = -len(matrix) % ROW_MULTIPLE
    if HAS_ONEDNN and matrix.is_cpu and padding and ROW_MULTIPLE < len(matrix) < MAX_PADDED_ROWS:
        return pad(matrix, (0, 0, 0, padding))
    return matrix


def multiply_batches(left: Tensor, right: Tensor) -> Tensor:
    """Return `torch.bmm(left, right)`, with no outer product in the backward pass if `right` has one column.

    On a GPU, torch dispatches batched outer products to Triton, which needs a C compiler and Python's headers.
    """
    if right.shape[2] == 1:
        return (left * right.mT).sum(2, keepdim=True)
    return torch.bmm(left, right)


def compute_interactions(facts: Tensor, vectors: Tensor) -> Tensor:
    """Return the DMN's interaction features [f ∘ v; |f − v|], concatenated along the last axis."""
    return torch.cat([facts * vectors, (facts - vectors).abs()], -1)


def apply_attention(cells: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output (d, b) and weights (n, b) of dot-product attention of `query` (d, b) over `cells` (d, n, b)."""
    weights = (cells * query.contiguous()[:, None]).sum(0).softmax(0)
    return (cells * weights).sum(1), weights


class _OneDnnMatmul(torch.autograd.Function):
    """oneDNN's matrix product, for which torch defines no derivative."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        # oneDNN is 1,000 times slower on a weight that is neither row-major nor column-major, such as a slice.
        weight = right.T if right.is_contiguous() else right.T.contiguous()
        return torch_private.linear(left, weight, None, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None]:
        left, right = ctx.saved_tensors
        needs_left, needs_right = ctx.needs_input_grad
        grad_output = grad_output.contiguous()
        grad_left = matmul(grad_output, right.T) if needs_left else None
        grad_right = matmul(left.T, grad_output) if needs_right else None
        return grad_left, grad_right
