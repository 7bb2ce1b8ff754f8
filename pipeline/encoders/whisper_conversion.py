"""Conversion of a Whisper model from the format of transformers to that of CTranslate2."""

import json
import re
from functools import partial
from pathlib import Path

from pipeline.encoders.hub import compute_weights_digest, get_converted_model
from pipeline.errors import RwmnError

LANGUAGE_TOKEN = re.compile(r"<\|[a-z]{2,3}\|>")


def convert_whisper(model_directory: Path) -> Path:
    """Return the directory of the converted model. The conversion is cached."""
    return get_converted_model(
        "whisper", compute_weights_digest(model_directory), partial(_write_conversion, model_directory)
    )


def _write_conversion(model_directory: Path, output_directory: Path) -> None:
    from ctranslate2.converters import TransformersConverter
    from transformers import WhisperProcessor
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    try:
        model_type = json.loads((model_directory / "config.json").read_bytes()).get("model_type")
        if model_type != "whisper":
            raise ValueError(f"its model_type is {model_type}")
        processor = WhisperProcessor.from_pretrained(model_directory)
        TransformersConverter(str(model_directory)).convert(str(output_directory), quantization="float16")
    except Exception as error:  # the loaders' errors share no base class
        raise RwmnError(f"--speech {model_directory}: cannot convert it as a Whisper model ({error!s:.200})") from error
    # faster-whisper reads these two files, which not every version of transformers saves.
    processor.feature_extractor.to_json_file(output_directory / "preprocessor_config.json")
    processor.tokenizer.backend_tokenizer.save(str(output_directory / "tokenizer.json"))
    _add_language_ids(output_directory / "config.json", processor.tokenizer.get_vocab())


def _add_language_ids(config_path: Path, vocabulary: dict[str, int]) -> None:
    """The converter finds no language tokens in a model whose generation_config.json has no `lang_to_id`."""
    config = json.loads(config_path.read_bytes())
    if not config.get("lang_ids"):
        config["lang_ids"] = sorted(index for token, index in vocabulary.items() if LANGUAGE_TOKEN.fullmatch(token))
        config_path.write_text(json.dumps(config))
