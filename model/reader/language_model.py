"""The interface of the reader's language model, and the selection of its runtime. This module imports no torch."""

import ctypes
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

# Of the prompt and the answer together. A prompt is truncated at its start, because the question is at its end.
MAX_CONTEXT_TOKENS = 2048
MAX_ANSWER_TOKENS = 48
EMPTY_ANSWER_LOG_LIKELIHOOD = -100.0  # of an answer for which the tokenizer returns no tokens


class LanguageModel(Protocol):
    def compute_log_likelihoods(self, prompt: str, answers: Sequence[str]) -> np.ndarray:
        """Return the mean token log-probability of each of `answers`, given `prompt`."""

    def generate_answer(self, prompt: str, answer_prefix: str, /) -> str:
        """Return the greedy answer to `prompt`. A base model, which only continues text, also gets `answer_prefix`."""


def resolve_device_name(name: str) -> str:
    """Return the device that the --device value `name` selects. On a machine without CUDA, `auto` imports no torch."""
    if name == "cpu":
        return "cpu"
    if name == "auto" and not sys.modules.get("torch") and not _has_cuda_driver():
        return "cpu"
    from pipeline.runtime.devices import resolve_devices

    return str(resolve_devices(name)[0])


def supports_int8(model_directory: Path, device: str) -> bool:
    """Return True for T5 on a CPU. Other architectures may have activation outliers that int8 cannot represent."""
    if device != "cpu":
        return False
    try:
        return json.loads((model_directory / "config.json").read_bytes())["model_type"] == "t5"
    except OSError, ValueError, LookupError, TypeError:
        return False  # loading the model reports the error


def _has_cuda_driver() -> bool:
    # CTranslate2's device count is unreliable, because some of its builds have no CUDA support.
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
