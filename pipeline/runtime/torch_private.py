"""The only module that names torch's private operators.

Each is looked up on first use, so a torch release that removes one fails only its callers, with an error that names it.
"""

from operator import attrgetter
from typing import Any

import torch

from pipeline.errors import RwmnError

OPERATOR_PATHS = {
    "cudnn_convolution": "cudnn_convolution_relu",
    "cudnn_convolution_added": "cudnn_convolution_add_relu",
    "foreach_copy_": "_foreach_copy_",
    "foreach_lerp_": "_foreach_lerp_",
    # These exist only if ON_X86.
    "pack_convolution": "ops.mkldnn._reorder_convolution_weight",
    "convolution": "ops.mkldnn._convolution_pointwise",
    "convolution_added_": "ops.mkldnn._convolution_pointwise_.binary",
    "linear": "ops.mkldnn._linear_pointwise",
    "pack_int8_convolution": "ops.onednn.qconv_prepack",
    "int8_convolution": "ops.onednn.qconv2d_pointwise",
    "int8_convolution_added_": "ops.onednn.qconv2d_pointwise.binary",
}
ON_X86 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def __getattr__(name: str) -> Any:
    if name not in OPERATOR_PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    operator = _get_operator(OPERATOR_PATHS[name])
    globals()[name] = operator  # later lookups bypass this function
    return operator


def _get_operator(path: str) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        raise RwmnError(f"torch {torch.__version__} has no torch.{path}. Install the one in constraints.txt.") from None


def has_native_bf16() -> bool:
    """Return True if the CPU has bf16 instructions, and oneDNN may use them. Emulated bf16 is slower than fp32."""
    return (
        ON_X86
        and _get_operator("cpu._is_avx512_bf16_supported")()
        and _get_operator("ops.mkldnn._is_mkldnn_bf16_supported")()
    )
