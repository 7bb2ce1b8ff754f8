"""Resolves the --device option, and copies tensors to a device."""

import logging
import re

import torch

from pipeline.errors import RwmnError

log = logging.getLogger(__name__)

CPU = torch.device("cpu")


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return `tensor` on `device`. A copy to a GPU is asynchronous, so it does not wait for queued kernels."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def resolve_devices(name: str) -> list[torch.device]:
    """Return the devices for `--device name`. `auto` and `cuda` select every usable GPU; `auto` may select the CPU."""
    if name == "cpu":
        return [CPU]
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [torch.device("cuda", index) for index in range(gpu_count)]
    errors = {gpu: _describe_incompatibility(gpu) for gpu in gpus if name in ("auto", "cuda", str(gpu))}
    usable_gpus = [gpu for gpu, error in errors.items() if not error]
    error_message = " ".join(error for error in errors.values() if error)
    if not usable_gpus and name != "auto":
        device_names = ", ".join(map(str, [CPU, *gpus]))
        reason = error_message or f"no such device. This machine has: {device_names}"
        raise RwmnError(f"--device {name}: {reason}")
    if error_message:
        log.warning("%s Continuing with %s.", error_message, ", ".join(map(str, usable_gpus)) or "the CPU")
    if not usable_gpus:
        return [CPU]
    torch.backends.cudnn.allow_tf32 = False  # TF32 keeps only 10 mantissa bits of each fp32 operand
    return usable_gpus


def is_out_of_memory(error: BaseException) -> bool:
    """Return True if `error` is a failed allocation on a device. MPS and cuDNN raise a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError) or bool(re.search("out of memory|_ALLOC_FAILED", str(error)))


def _describe_incompatibility(gpu: torch.device) -> str | None:
    """Return a message if this build of torch has no kernels for `gpu`. torch lists such a GPU, but fails on it."""
    major, minor = torch.cuda.get_device_capability(gpu)
    architectures = re.findall(r"(?:sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    min_capability = min(map(int, architectures), default=0)
    if 10 * major + minor >= min_capability:
        return None
    return (
        f"{gpu} (sm_{major}{minor}) is too old for torch {torch.__version__}, which needs sm_{min_capability}. "
        "To use it, install a torch built for an earlier CUDA: https://pytorch.org/get-started/locally/."
    )
