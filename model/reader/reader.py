"""The reader: a pretrained language model that answers a question about a passage, with a cache of its scores."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from string import ascii_uppercase

import numpy as np

from model.reader.language_model import LanguageModel, supports_int8
from pipeline.encoders.hub import MODEL_FILE_PATTERNS, compute_weights_digest, fetch_model, get_converter_versions
from pipeline.runtime.digests import compute_digest

DEFAULT_READER = "google/flan-t5-base"
SCORES_DIRECTORY = ".reader-scores"  # beside the run directories
SCORES_VERSION = 3  # increment it when a prompt or a runtime changes
UNANSWERABLE = "unanswerable"
# Flan-T5 is overconfident. Fitted on the training questions of MovieQA, MCTest and DREAM.
INVERSE_TEMPERATURE = 0.7

# A trivial question, which shows whether a model can answer with a choice's letter. The first choice is correct.
PROBE_PASSAGE = "Ann has a red hat. Bob has a green coat."
PROBE_QUESTION = "What colour is Bob's coat?"
PROBE_CHOICES = ["green", "red", "blue"]


class Reader:
    """Loads its model on first use. With a `runs_directory`, scores are cached on disk there."""

    def __init__(self, name: str, model_directory: Path, device: str, runs_directory: Path | None = None) -> None:
        self.name = name
        self.model_directory = model_directory
        self.device = device
        self.is_int8 = supports_int8(model_directory, device)
        self.scores_path: Path | None = None
        self.cached_scores: dict[str, list[float]] = {}
        if runs_directory:
            self.scores_path = get_scores_path(runs_directory, compute_weights_digest(model_directory), self.is_int8)
            self.cached_scores = read_scores(self.scores_path)

    def score_choices(self, passage: str, question: str, choices: Sequence[str]) -> np.ndarray:
        """Return the log-probability of each of `choices`. An empty choice gets -inf."""
        unique_choices = [choice for choice in dict.fromkeys(choices) if choice]
        cache_key = compute_digest(passage, question, unique_choices)
        if cache_key not in self.cached_scores:
            self._store_scores(cache_key, self._compute_scores(passage, question, unique_choices).tolist())
        score_by_choice = dict(zip(unique_choices, self.cached_scores[cache_key], strict=True))
        logits = INVERSE_TEMPERATURE * np.array([score_by_choice.get(choice, -np.inf) for choice in choices])
        return logits - np.logaddexp.reduce(logits)

    def answer_question(self, passage: str, question: str) -> str | None:
        """Return a free-form answer, or None if the model finds `question` unanswerable from `passage`."""
        instruction = f'Read this and answer the question. If the question is unanswerable, say "{UNANSWERABLE}".'
        output = self._model.generate_answer(f"{instruction}\n\n{passage}\n\n{question}", "\nAnswer:")
        first_line = output.strip().partition("\n")[0].strip()
        if not first_line or UNANSWERABLE in first_line.lower():
            return None
        return first_line

    def _compute_scores(self, passage: str, question: str, choices: Sequence[str]) -> np.ndarray:
        if not choices:
            return np.empty(0)
        if len(choices) <= len(ascii_uppercase) and self._can_answer_by_letter:
            return self._score_letters(passage, question, choices)
        return self._model.compute_log_likelihoods(f"{passage}\n\nQuestion: {question}\nAnswer:", choices)

    def _score_letters(self, passage: str, question: str, choices: Sequence[str]) -> np.ndarray:
        letters = ascii_uppercase[: len(choices)]
        options = "\n".join(f"{letter}. {choice}" for letter, choice in zip(letters, choices, strict=True))
        prompt = f"{passage}\n\nQuestion: {question}\nOptions:\n{options}\nAnswer:"
        return self._model.compute_log_likelihoods(prompt, letters)

    @cached_property
    def _can_answer_by_letter(self) -> bool:
        """Scoring letters is faster and more accurate than scoring texts, but small base models cannot do it."""
        for correct_index in range(len(PROBE_CHOICES)):
            rotated_choices = PROBE_CHOICES[-correct_index:] + PROBE_CHOICES[:-correct_index]
            if self._score_letters(PROBE_PASSAGE, PROBE_QUESTION, rotated_choices).argmax() != correct_index:
                return False
        return True

    @cached_property
    def _model(self) -> LanguageModel:
        if self.is_int8:
            from model.reader.t5 import T5

            return T5(self.name, self.model_directory, _get_directory_version(self.model_directory))
        from model.reader.transformers_model import TransformersModel

        return TransformersModel(self.name, self.model_directory, self.device)

    def _store_scores(self, cache_key: str, scores: list[float]) -> None:
        self.cached_scores[cache_key] = scores
        if self.scores_path is None:
            return
        with suppress(OSError):  # a run in a read-only directory can still be evaluated
            self.scores_path.parent.mkdir(exist_ok=True)
            with self.scores_path.open("a") as file:
                # The newline comes first, in case an interrupted write has left the last line unterminated.
                file.write("\n" + json.dumps({cache_key: scores}))


def get_scores_path(runs_directory: Path, weights_digest: str, is_int8: bool) -> Path:
    """Return the file that caches the scores of the reader with `weights_digest`."""
    runtime = get_converter_versions() if is_int8 else "torch"
    return runs_directory / SCORES_DIRECTORY / f"{compute_digest(weights_digest, runtime, SCORES_VERSION)}.jsonl"


def read_scores(path: Path) -> dict[str, list[float]]:
    """Return the scores that are cached in `path`, by the digest of their passage, question and choices."""
    if not path.exists():
        return {}
    scores: dict[str, list[float]] = {}
    for line in path.read_bytes().splitlines():
        with suppress(ValueError, TypeError):  # a truncated line is computed again
            scores |= json.loads(line)
    return scores


def fetch_reader(name: str) -> Path:
    """Return the absolute path of the directory of the model that --reader names."""
    return fetch_model("--reader", name, (*MODEL_FILE_PATTERNS, "*.jinja")).absolute()


def load_reader(name: str, device: str, runs_directory: Path | None = None) -> Reader:
    """Return the reader from a directory or the hub. The most recent one stays loaded until its files change."""
    model_directory = fetch_reader(name)
    if runs_directory:
        runs_directory = runs_directory.absolute()
    return _load_reader_once(name, model_directory, device, runs_directory, _get_directory_version(model_directory))


def _get_directory_version(directory: Path) -> str:
    """Return a digest of the names, sizes and change times of the files in `directory`."""
    statuses = {path.name: path.stat() for path in sorted(directory.iterdir()) if path.is_file()}
    return compute_digest([(name, status.st_size, status.st_ctime_ns) for name, status in statuses.items()])


@lru_cache(maxsize=1)
def _load_reader_once(
    name: str, model_directory: Path, device: str, runs_directory: Path | None, version: str
) -> Reader:
    """`version` is only part of the cache key."""
    return Reader(name, model_directory, device, runs_directory)
