"""T5 in int8 on a CPU, through CTranslate2, which starts much faster than torch and transformers."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import ctranslate2
import numpy as np
from tokenizers import Tokenizer

from model.reader.language_model import EMPTY_ANSWER_LOG_LIKELIHOOD, MAX_ANSWER_TOKENS, MAX_CONTEXT_TOKENS
from pipeline.encoders.hub import get_converted_model
from pipeline.errors import RwmnError

COMPUTE_TYPE = "int8"
MAX_THREADS = 8
MAX_PROMPT_TOKENS = MAX_CONTEXT_TOKENS - MAX_ANSWER_TOKENS
# A `max_input_length` of 0 disables CTranslate2's truncation, which would remove the question.
GREEDY_OPTIONS = {"beam_size": 1, "min_decoding_length": 0, "max_input_length": 0}


class T5:
    """A `LanguageModel`. `version` identifies the files in `directory`, and selects the cached conversion."""

    def __init__(self, name: str, directory: Path, version: str) -> None:
        converted_directory = get_converted_model("t5", version, partial(_convert_model, name, directory))
        thread_count = min(os.process_cpu_count() or 1, MAX_THREADS)
        try:
            self._tokenizer = Tokenizer.from_file(str(converted_directory / "tokenizer.json"))
            self._translator = ctranslate2.Translator(
                str(converted_directory), compute_type=COMPUTE_TYPE, intra_threads=thread_count
            )
        except Exception as error:  # the loaders' errors share no base class
            raise RwmnError(
                f"{converted_directory}: cannot load this conversion of {name}. Delete it to convert the model again."
            ) from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def compute_log_likelihoods(self, prompt: str, answers: Sequence[str]) -> np.ndarray:
        prompt_tokens = self._tokenize_prompt(prompt)
        answer_ids = [
            self._tokenizer.encode(answer, add_special_tokens=False).ids[:MAX_ANSWER_TOKENS] for answer in answers
        ]
        if all(len(token_ids) == 1 for token_ids in answer_ids):  # such as letters, which share one forward pass
            return self._predict_first_token(prompt_tokens)[np.ravel(answer_ids)]
        answer_tokens = [self._convert_to_tokens(token_ids) for token_ids in answer_ids]
        results = self._translator.score_batch(
            [prompt_tokens] * len(answers), answer_tokens, max_batch_size=1, max_input_length=0
        )
        token_scores = [result.log_probs[:-1] for result in results]  # without the end-of-sequence token
        return np.array([fmean(scores) if scores else EMPTY_ANSWER_LOG_LIKELIHOOD for scores in token_scores])

    def generate_answer(self, prompt: str, answer_prefix: str) -> str:
        prompt_tokens = self._tokenize_prompt(prompt)
        (result,) = self._translator.translate_batch(
            [prompt_tokens], max_decoding_length=MAX_ANSWER_TOKENS, **GREEDY_OPTIONS
        )
        token_ids = map(self._tokenizer.token_to_id, result.hypotheses[0])
        return self._tokenizer.decode([token_id for token_id in token_ids if token_id is not None])

    def _predict_first_token(self, prompt_tokens: list[str]) -> np.ndarray:
        """Return the log-probability of each token of the vocabulary as the first of the answer."""
        (result,) = self._translator.translate_batch(
            [prompt_tokens], max_decoding_length=1, return_logits_vocab=True, **GREEDY_OPTIONS
        )
        logits = np.array(result.logits[0][0], float)  # (vocabulary,)
        return logits - np.logaddexp.reduce(logits)

    def _tokenize_prompt(self, prompt: str) -> list[str]:
        return self._convert_to_tokens(self._tokenizer.encode(prompt).ids[-MAX_PROMPT_TOKENS:])

    def _convert_to_tokens(self, token_ids: list[int]) -> list[str]:
        return [str(self._tokenizer.id_to_token(token_id)) for token_id in token_ids]


def _convert_model(name: str, model_directory: Path, output_directory: Path) -> None:
    from model.reader.transformers_model import TransformersModel

    # Unlike the converter, `TransformersModel` raises if weights are missing.
    tokenizer = TransformersModel(name, model_directory, "cpu").tokenizer
    try:
        converter = ctranslate2.converters.TransformersConverter(str(model_directory))
        converter.convert(str(output_directory), quantization=COMPUTE_TYPE)
    except (ValueError, KeyError, NotImplementedError) as error:
        raise RwmnError(f"--reader {name}: cannot convert it to int8 ({error})") from error
    tokenizer.backend_tokenizer.save(str(output_directory / "tokenizer.json"))
