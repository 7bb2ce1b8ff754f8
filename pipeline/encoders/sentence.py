"""Sentence embeddings from a pretrained encoder.

An encoder's digest is that of its weights, followed by `+` and a digest of its prompts if it has any. Prompts are
applied only if the digest covers them, so that queries match the vectors of a cache that was encoded without them.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from pipeline.encoders.hub import fetch_verified_model
from pipeline.errors import RwmnError
from pipeline.records import Question
from pipeline.runtime.digests import compute_digest
from pipeline.runtime.progress import report_progress
from pipeline.runtime.worker_threads import use_worker_threads

TEXTS_PER_CHUNK = 1024  # between two progress reports
CPU_BATCH_CHARACTERS = 1200
MIN_CPU_BATCH_SIZE = 4
GPU_BATCH_SIZE = 256
DOCUMENT_PROMPT_NAMES = ("document", "passage", "corpus")
UNRELATED_TEXTS = ("The train was late again.", "Add two cups of flour.", "She won the election.")
MAX_BASELINE_SIMILARITY = 0.99

_encoder_lock = Lock()  # the encoder uses every core, and its tokenizer is not thread-safe


class Prompts(NamedTuple):
    query: str
    document: str


@dataclass(frozen=True)
class DeviceEncoder:
    """An encoder on one device: the network of the `encode` stage."""

    name: str
    device: str
    encoder_digest: str | None

    def encode_texts(self, texts: Sequence[str], is_query: bool) -> np.ndarray:
        return encode_texts(self.name, texts, self.device, self.encoder_digest, is_query)

    def close(self) -> None:
        if self.device != "cpu":
            load_encoder.cache_clear()


class QueryEncoder:
    """Encodes one text at a time on the CPU. For a standard BERT, such as the default encoder, it imports no torch."""

    def __init__(self, name: str, encoder_digest: str | None) -> None:
        from pipeline.encoders.bert import Bert, is_supported_bert

        self._reference_encoder = DeviceEncoder(name, "cpu", encoder_digest)
        directory, self._prompts = _fetch_encoder(name, encoder_digest)
        try:
            self._bert = Bert(directory) if is_supported_bert(directory) else None
        except Exception as error:  # the loaders' errors share no base class
            raise _create_load_error(name, error) from error

    def encode_text(self, text: str, is_query: bool = True) -> np.ndarray:
        """Return the embedding of `text` as a unit vector in fp32. `is_query` selects the prompt."""
        if self._bert is None:
            return self._reference_encoder.encode_texts([text], is_query)[0].astype(np.float32)
        if self._prompts:
            prompt = self._prompts.query if is_query else self._prompts.document
            text = prompt + text
        return self._bert.encode_text(text)

    @cached_property
    def baseline_similarity(self) -> float:
        """The mean cosine similarity of a query to an unrelated document: 0.1 for some encoders, 0.7 for others."""
        queries = np.stack([self.encode_text(text) for text in UNRELATED_TEXTS])
        documents = queries
        if self._prompts:
            documents = np.stack([self.encode_text(text, is_query=False) for text in UNRELATED_TEXTS])
        similarities = (queries * np.roll(documents, 1, axis=0)).sum(1)
        return float(np.clip(similarities.mean(), 0, MAX_BASELINE_SIMILARITY))


def list_question_texts(question: Question) -> list[str]:
    """Return the question, its choices, and the question concatenated with each choice."""
    return [question.text, *question.choices, *(f"{question.text} {choice}" for choice in question.choices)]


def read_prompts(directory: Path) -> Prompts | None:
    """Return the prompts that the model was trained with, or None if it declares none."""
    path = directory / "config_sentence_transformers.json"
    if not path.is_file():
        return None
    try:
        declared_prompts = json.loads(path.read_bytes()).get("prompts") or {}
        document_prompt = next(filter(None, map(declared_prompts.get, DOCUMENT_PROMPT_NAMES)), "")
    except (ValueError, AttributeError) as error:
        raise RwmnError(f"{path} is damaged ({error}).") from error
    prompts = Prompts(declared_prompts.get("query") or "", document_prompt)
    return prompts if any(prompts) else None


def add_prompts_digest(weights_digest: str, directory: Path) -> str:
    """Return the digest of the encoder in `directory`, whose weights have `weights_digest`."""
    prompts = read_prompts(directory)
    return f"{weights_digest}+{compute_digest(prompts)}" if prompts else weights_digest


def remove_prompts_digest(encoder_digest: str | None) -> str | None:
    """Return the digest of the same weights without prompts."""
    return encoder_digest and encoder_digest.partition("+")[0]


@lru_cache(maxsize=2)
def load_encoder(name: str, device: str = "cpu", encoder_digest: str | None = None) -> Any:
    """Return the `SentenceTransformer` from the hub or a directory, after checking it against `encoder_digest`."""
    from sentence_transformers import SentenceTransformer
    from transformers.utils.logging import disable_progress_bar

    from pipeline.runtime.devices import resolve_devices

    directory, _ = _fetch_encoder(name, encoder_digest)
    selected_device = str(resolve_devices(device)[0])
    disable_progress_bar()
    try:
        return SentenceTransformer(str(directory), device=selected_device, trust_remote_code=False)
    except Exception as error:  # the loaders' errors share no base class
        raise _create_load_error(name, error) from error


def encode_texts(
    name: str, texts: Sequence[str], device: str = "cpu", encoder_digest: str | None = None, is_query: bool = False
) -> np.ndarray:
    """Return a unit vector in fp16 for each text. `encoder_digest` is the encoder's expected digest."""
    _, prompts = _fetch_encoder(name, encoder_digest)
    embeddings = []
    for start in range(0, len(texts), TEXTS_PER_CHUNK):
        chunk = list(texts[start : start + TEXTS_PER_CHUNK])
        with _encoder_lock, use_worker_threads():
            report_progress()
            encoder = load_encoder(name, device, encoder_digest)
            embeddings.append(_encode_chunk(encoder, chunk, prompts, is_query))
        report_progress(len(chunk) / len(texts))
    return np.concatenate(embeddings).astype(np.float16)


@lru_cache(maxsize=2)
def load_query_encoder(name: str, encoder_digest: str | None) -> QueryEncoder:
    return QueryEncoder(name, encoder_digest)


def _fetch_encoder(name: str, encoder_digest: str | None) -> tuple[Path, Prompts | None]:
    """Return the encoder's directory and the prompts to apply, after checking both against `encoder_digest`."""
    weights_digest = remove_prompts_digest(encoder_digest)
    directory = fetch_verified_model("--encoder", name, weights_digest)
    if not weights_digest or encoder_digest == weights_digest:
        return directory, None
    if add_prompts_digest(weights_digest, directory) != encoder_digest:
        raise RwmnError(
            f"{name} has other prompts than the cache was built with. Restore them, "
            f"or rebuild the cache with --encoder {name} --force."
        )
    return directory, read_prompts(directory)


def _encode_chunk(encoder: Any, texts: list[str], prompts: Prompts | None, is_query: bool) -> np.ndarray:
    batch_size = GPU_BATCH_SIZE
    if encoder.device.type == "cpu":  # where padding to the longest text costs more than small batches do
        character_count = sum(map(len, texts))
        batch_size = max(MIN_CPU_BATCH_SIZE, CPU_BATCH_CHARACTERS * len(texts) // (character_count + 1))
    options = {"batch_size": batch_size, "normalize_embeddings": True, "show_progress_bar": False}
    if prompts is None:
        return encoder.encode(texts, **options)
    if is_query:
        return encoder.encode_query(texts, prompt=prompts.query, **options)
    return encoder.encode_document(texts, prompt=prompts.document, **options)


def _create_load_error(name: str, error: Exception) -> RwmnError:
    first_line = str(error).partition("\n")[0]
    return RwmnError(f"--encoder {name}: cannot load it ({first_line})")
