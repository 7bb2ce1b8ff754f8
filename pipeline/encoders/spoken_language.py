"""Identification of the language of each utterance, with Whisper's language head."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.encoders.voice_activity import Utterance
from pipeline.errors import RwmnError
from pipeline.media.audio import SAMPLE_RATE
from pipeline.runtime.progress import report_progress

# The ISO 639 codes that Whisper spells differently. Only large-v3 and later models have a token for `yue`.
WHISPER_CODES = {"nb": "no", "jv": "jw", "yue": "zh"}
# Whisper mistakes these for one another with high confidence, so a detection within a group changes nothing.
CONFUSABLE_GROUPS = ({"no", "nn"}, {"hi", "ur"}, {"sr", "hr", "bs"}, {"id", "ms", "jw", "su"}, {"zh", "yue"})
SCREENING_SECONDS = 6
MIN_SWITCH_SECONDS = 1.5  # with padding; the detection is unreliable on a shorter utterance
MIN_DEFAULT_PROBABILITY = 0.05
CONFIDENT_PROBABILITY = 0.5
MIN_SWITCH_RATIO = 2.0

type Probabilities = dict[str, float]  # by Whisper's language code


class LanguageIdentifier:
    def __init__(self, model: Any) -> None:
        """`model` is a faster_whisper.WhisperModel."""
        self._model = model

    def get_hint(self, track_language: str | None, option_language: str | None) -> str | None:
        """Return Whisper's code for the track's language tag, or for --language if the track has no tag."""
        language = track_language or option_language
        if language is None:
            return None
        for code in (language, WHISPER_CODES.get(language, language)):
            if code in self._model.supported_languages and self._has_token(code):
                return code
        if language == option_language:
            raise RwmnError(f"--language {language}: the --speech model does not support this language.")
        return None

    def identify_languages(self, utterances: Sequence[Utterance], hint: str | None) -> list[str]:
        """Return the language of each utterance. `hint` is the default, which clear evidence overrides."""
        if not self._model.model.is_multilingual:
            return ["en"] * len(utterances)
        informative = [item for item in utterances if item.duration >= MIN_SWITCH_SECONDS and item.is_voiced]
        screenings = {item: self._detect(item.samples[: SCREENING_SECONDS * SAMPLE_RATE]) for item in informative}
        total_duration = sum(item.duration for item in informative)
        mean_probabilities: Probabilities = defaultdict(float)
        for utterance, probabilities in screenings.items():
            for code, probability in probabilities.items():
                mean_probabilities[code] += probability * utterance.duration / total_duration
        if informative:
            samples = np.concatenate([item.samples for item in informative])
            default = self._select_language(samples, mean_probabilities, hint)
        else:
            samples = np.concatenate([item.samples for item in utterances])
            default = hint or self._select_language(samples, self._detect(samples), None)
        return [
            self._select_language(item.samples, screenings[item], default) if item in screenings else default
            for item in utterances
        ]

    def _select_language(self, samples: np.ndarray, probabilities: Probabilities, default: str | None) -> str:
        """Return `default` unless the screening `probabilities` reject it. An unsure screening is repeated in full."""
        if default and probabilities[default] >= MIN_DEFAULT_PROBABILITY:
            return default
        if max(probabilities.values()) < CONFIDENT_PROBABILITY:
            probabilities = self._detect(samples, use_full_window=True)
        best = max(probabilities, key=probabilities.__getitem__)
        if default is None:
            return best
        is_confusable = any({best, default} <= group for group in CONFUSABLE_GROUPS)
        is_clear = probabilities[best] >= MIN_SWITCH_RATIO * probabilities[default]
        return best if is_clear and not is_confusable else default

    def _detect(self, samples: np.ndarray, use_full_window: bool = False) -> Probabilities:
        """Without `use_full_window` the encoder gets no padding to 30 s: less accurate, but its cost is linear."""
        from faster_whisper.audio import pad_or_trim

        report_progress()
        extractor = self._model.feature_extractor
        features = extractor(samples[: extractor.n_samples])[:, :-1]
        if use_full_window:
            features = pad_or_trim(features)
        (ranking,) = self._model.model.detect_language(self._model.encode(features))
        return {token.strip("<|>"): probability for token, probability in ranking}

    def _has_token(self, code: str) -> bool:
        return self._model.hf_tokenizer.token_to_id(f"<|{code}|>") is not None
