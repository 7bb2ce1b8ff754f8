"""An image–text model such as SigLIP or CLIP, which embeds images and texts in one space."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import torch
from torch.nn.functional import normalize

from pipeline.encoders.hub import MAX_ERROR_LENGTH, fetch_verified_model
from pipeline.errors import RwmnError
from pipeline.media.geometry import Preprocessing
from pipeline.runtime.devices import CPU, is_out_of_memory, resolve_devices
from pipeline.runtime.progress import report_progress
from pipeline.runtime.torch_private import has_native_bf16
from pipeline.runtime.worker_threads import use_worker_threads

CPU_BATCH_SIZE = 8
GPU_BATCH_SIZE = 128


def load_model(directory: Path) -> Any:
    """Return the model on the CPU. Its weights are memory-mapped, so an unused tower costs nothing."""
    from transformers import AutoModel
    from transformers.utils.logging import disable_progress_bar, set_verbosity_error

    if not (directory / "config.json").is_file():
        raise RwmnError(f"--pictures {directory}: not a model like SigLIP or CLIP (it has no config.json)")
    disable_progress_bar()
    set_verbosity_error()
    try:
        model = AutoModel.from_pretrained(directory, trust_remote_code=False, weights_only=True, dtype=torch.float32)
    except Exception as error:  # the loaders' errors share no base class
        first_line = str(error).partition("\n")[0]
        raise RwmnError(f"--pictures {directory}: cannot load it ({first_line[:MAX_ERROR_LENGTH]})") from error
    if not (hasattr(model, "get_text_features") and hasattr(model.config, "vision_config")):
        raise RwmnError(f"--pictures {directory}: not a model like SigLIP or CLIP (it is a {type(model).__name__})")
    read_normalization(directory)  # raises before any job starts
    return model.eval()


def read_normalization(directory: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each channel's mean and standard deviation, for pixel values from 0 to 255."""
    from transformers import ImageProcessingMixin

    try:
        config, _ = ImageProcessingMixin.get_image_processor_dict(directory)
        return 255 * torch.tensor(config["image_mean"]), 255 * torch.tensor(config["image_std"])
    except (OSError, ValueError, KeyError) as error:
        raise RwmnError(
            f"--pictures {directory}: cannot read image_mean and image_std from processor_config.json or "
            "preprocessor_config.json. Save the model's processor there with `save_pretrained`."
        ) from error


class ImageTextEncoder:
    """Embeds images and texts as unit vectors. A batch uses every core, so concurrent calls are serialized.

    `devices` and `cores` are the arguments of every `NetworkFactory`. Only the first device is used.
    """

    def __init__(self, directory: Path, model: Any, devices: Sequence[torch.device] = (CPU,), cores: int = 0) -> None:
        self.directory = directory
        self.device = devices[0]
        self.batch_size = CPU_BATCH_SIZE if self.device == CPU else GPU_BATCH_SIZE
        image_size = model.config.vision_config.image_size
        self.preprocessing = Preprocessing(image_size, image_size, "bicubic", squash=True)
        self._model = model.to(self.device)
        self._autocast_dtype = _select_autocast_dtype(self.device)
        self._mean, self._std = read_normalization(directory)
        self._lock = Lock()
        self._text_cache: dict[str, np.ndarray] = {}  # questions often share choices

    def embed_images(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """Return an embedding for each of `images`, which are RGB arrays of the model's input size."""
        pixels = torch.from_numpy(np.stack(images))  # (images, height, width, 3)
        normalized = (pixels - self._mean) / self._std
        return self._embed_in_batches(self._model.get_image_features, normalized.permute(0, 3, 1, 2))

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Return an embedding for each of `texts`."""
        uncached_texts = [text for text in dict.fromkeys(texts) if text not in self._text_cache]
        if uncached_texts:
            embeddings = self._embed_in_batches(self._model.get_text_features, self._tokenize_texts(uncached_texts))
            self._text_cache.update(zip(uncached_texts, embeddings, strict=True))
        return np.stack([self._text_cache[text] for text in texts])

    def close(self) -> None:
        del self._model

    def _tokenize_texts(self, texts: Sequence[str]) -> torch.Tensor:
        # SigLIP pools its last position, and was trained on lower-case text padded to the full length.
        max_length = self._model.config.text_config.max_position_embeddings
        lower_case_texts = [text.lower() for text in texts]
        with self._lock:
            tokenizer = _load_tokenizer(self.directory)
            encoding = tokenizer(lower_case_texts, padding="max_length", max_length=max_length, truncation=True)
        return torch.tensor(encoding["input_ids"])  # (texts, max_length)

    @torch.inference_mode()
    def _embed_in_batches(self, tower: Callable[[torch.Tensor], Any], inputs: torch.Tensor) -> np.ndarray:
        """Return the normalized output of `tower`. The batch size is halved whenever the device runs out of memory."""
        embeddings: list[torch.Tensor] = []
        while len(embeddings) < len(inputs):
            report_progress()
            start = len(embeddings)
            try:
                embeddings.extend(self._embed_batch(tower, inputs[start : start + self.batch_size]))
            except RuntimeError as error:
                if not is_out_of_memory(error) or self.batch_size == 1:
                    raise
                self.batch_size //= 2
        return torch.stack(embeddings).numpy()

    def _embed_batch(self, tower: Callable[[torch.Tensor], Any], batch: torch.Tensor) -> torch.Tensor:
        autocast = torch.autocast(self.device.type, self._autocast_dtype, enabled=self._autocast_dtype is not None)
        with self._lock, use_worker_threads(), autocast:
            pooled = tower(batch.to(self.device)).pooler_output
        return normalize(pooled.float()).cpu()


def embed_texts(name: str, texts: Sequence[str], expected_digest: str | None = None, device: str = "cpu") -> np.ndarray:
    """Return a unit vector for each text, from the --pictures model `name`, whose weights have `expected_digest`."""
    directory = fetch_verified_model("--pictures", name, expected_digest).absolute()
    encoder = _load_encoder(directory, expected_digest, resolve_devices(device)[0])
    return encoder.embed_texts(texts)


def _select_autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the 16-bit type that `device` computes natively, or None for fp32."""
    if device != CPU:
        return torch.float16
    return torch.bfloat16 if has_native_bf16() else None


@cache
def _load_encoder(directory: Path, weights_digest: str | None, device: torch.device) -> ImageTextEncoder:
    """`weights_digest` is only part of the cache key."""
    return ImageTextEncoder(directory, load_model(directory), [device])


@cache
def _load_tokenizer(directory: Path) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
