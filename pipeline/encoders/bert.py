"""A BERT sentence encoder in numpy, which encodes a query in a fraction of the time that importing torch takes.

Shapes: t tokens, d hidden dimensions, h attention heads.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from tokenizers import Tokenizer

SUPPORTED_MODULES: tuple[list[str], ...] = ([], ["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
SQRT_2_OVER_PI = 0.7978846
GELU_CUBIC_COEFFICIENT = 0.044715


def is_supported_bert(directory: Path) -> bool:
    """Return True if `Bert` computes the same embeddings as sentence-transformers for the model in `directory`."""
    return (
        _has_standard_architecture(directory)
        and _uses_mean_pooling(directory)
        and _uses_tokenizer_only(directory)
        and _has_fp32_weights(directory)
    )


class Bert:
    """A BERT encoder with mean pooling."""

    def __init__(self, directory: Path) -> None:
        self.config = _read_config(directory / "config.json")
        max_length = _read_config(directory / "sentence_bert_config.json").get("max_seq_length")
        self.tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(max_length or self.config["max_position_embeddings"])
        with safe_open(directory / "model.safetensors", "numpy") as checkpoint:
            names = checkpoint.keys()
            self.weights = {name: checkpoint.get_tensor(name) for name in names}

    def encode_text(self, text: str) -> np.ndarray:
        """Return the embedding of `text`, as a unit vector."""
        hidden = self._embed_tokens(self.tokenizer.encode(text).ids)  # (t, d)
        for layer_index in range(self.config["num_hidden_layers"]):
            hidden = self._apply_layer(f"encoder.layer.{layer_index}", hidden)
        pooled = hidden.sum(0)  # (d,)
        return pooled / max(np.linalg.norm(pooled), 1e-12)

    def _embed_tokens(self, token_ids: list[int]) -> np.ndarray:
        word_embeddings = self.weights["embeddings.word_embeddings.weight"][token_ids]  # (t, d)
        position_embeddings = self.weights["embeddings.position_embeddings.weight"][: len(token_ids)]  # (t, d)
        segment_embedding = self.weights["embeddings.token_type_embeddings.weight"][0]  # (d,)
        return self._apply_layer_norm("embeddings", word_embeddings + position_embeddings + segment_embedding)

    def _apply_layer(self, prefix: str, hidden: np.ndarray) -> np.ndarray:
        context = self._apply_self_attention(f"{prefix}.attention.self", hidden)
        attention_output = self._apply_linear(f"{prefix}.attention.output.dense", context)
        hidden = self._apply_layer_norm(f"{prefix}.attention.output", hidden + attention_output)
        intermediate = _apply_gelu(self._apply_linear(f"{prefix}.intermediate.dense", hidden))
        feed_forward_output = self._apply_linear(f"{prefix}.output.dense", intermediate)
        return self._apply_layer_norm(f"{prefix}.output", hidden + feed_forward_output)

    def _apply_self_attention(self, prefix: str, hidden: np.ndarray) -> np.ndarray:
        query = self._project_to_heads(f"{prefix}.query", hidden)  # (h, t, d / h)
        key = self._project_to_heads(f"{prefix}.key", hidden)
        value = self._project_to_heads(f"{prefix}.value", hidden)
        logits = query @ key.mT * key.shape[2] ** -0.5  # (h, t, t)
        attention = np.exp(logits - logits.max(2, keepdims=True))
        attention /= attention.sum(2, keepdims=True)
        return (attention @ value).swapaxes(0, 1).reshape(hidden.shape)  # (t, d)

    def _project_to_heads(self, prefix: str, hidden: np.ndarray) -> np.ndarray:
        projected = self._apply_linear(prefix, hidden)
        return projected.reshape(len(hidden), self.config["num_attention_heads"], -1).swapaxes(0, 1)

    def _apply_linear(self, prefix: str, inputs: np.ndarray) -> np.ndarray:
        return (self.weights[f"{prefix}.weight"] @ inputs.T).T + self.weights[f"{prefix}.bias"]

    def _apply_layer_norm(self, prefix: str, inputs: np.ndarray) -> np.ndarray:
        std = np.sqrt(inputs.var(1, keepdims=True) + self.config["layer_norm_eps"])
        normalized = (inputs - inputs.mean(1, keepdims=True)) / std
        return normalized * self.weights[f"{prefix}.LayerNorm.weight"] + self.weights[f"{prefix}.LayerNorm.bias"]


def _apply_gelu(x: np.ndarray) -> np.ndarray:
    """Return the tanh approximation of GELU (error below 0.0005): numpy has no erf, and scipy is slow to import."""
    return 0.5 * x * (1 + np.tanh(SQRT_2_OVER_PI * x * (1 + GELU_CUBIC_COEFFICIENT * x * x)))


def _has_standard_architecture(directory: Path) -> bool:
    config = _read_config(directory / "config.json")
    return (
        config.get("model_type") == "bert"
        and config.get("hidden_act") == "gelu"
        and config.get("position_embedding_type", "absolute") == "absolute"
        and not config.get("is_decoder")
    )


def _uses_mean_pooling(directory: Path) -> bool:
    """Return True if the embedding is the mean over all tokens, with no projection after it."""
    module_types = [module["type"].rpartition(".")[2] for module in _read_config(directory / "modules.json")]
    config = _read_config(directory / "1_Pooling/config.json")
    enabled_modes = {name for name, is_enabled in config.items() if name.startswith("pooling_mode_") and is_enabled}
    return (
        module_types in SUPPORTED_MODULES
        and enabled_modes <= {"pooling_mode_mean_tokens"}
        and config.get("pooling_mode", "mean") == "mean"
        and config.get("include_prompt", True)
    )


def _uses_tokenizer_only(directory: Path) -> bool:
    """Return True if tokenizer.json does all of the preprocessing."""
    return (
        (directory / "tokenizer.json").is_file()
        and not _read_config(directory / "sentence_bert_config.json").get("do_lower_case")
        and not _read_config(directory / "config_sentence_transformers.json").get("default_prompt_name")
    )


def _has_fp32_weights(directory: Path) -> bool:
    path = directory / "model.safetensors"
    if not path.is_file():
        return False
    sample_name = "embeddings.LayerNorm.weight"
    with safe_open(path, "numpy") as checkpoint:
        names = checkpoint.keys()
        return sample_name in names and checkpoint.get_slice(sample_name).get_dtype() == "F32"


def _read_config(path: Path) -> Any:
    """Return the parsed JSON file, or an empty dict if it does not exist."""
    return json.loads(path.read_bytes()) if path.is_file() else {}
