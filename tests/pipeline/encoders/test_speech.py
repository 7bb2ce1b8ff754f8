"""Whisper's retries, language identification, devices and conversion. No test needs pretrained weights."""

import json
from threading import Semaphore
from types import SimpleNamespace

import ctranslate2
import numpy as np
import pytest
import torch
from scipy.ndimage import find_objects, label

from pipeline.encoders.spoken_language import LanguageIdentifier
from pipeline.encoders.voice_activity import FRAME_SAMPLES, Utterance, detect_utterances
from pipeline.encoders.whisper import GREEDY_OPTIONS, Whisper, select_gpus
from pipeline.encoders.whisper_conversion import convert_whisper
from pipeline.errors import RwmnError
from pipeline.media.audio import SAMPLE_RATE
from pipeline.media.labels import to_language_code
from pipeline.text.transcripts import Word

SENTENCES = {1: "Happy birthday, Ann.", 2: "Blow out the candles.", 3: "Make a wish first."}
LANGUAGES = ["en", "es", "fr", "no", "nn", "jw", "tl", "zh"]


def make_utterance(start_seconds, value, voiced_frames=40):
    """Return an utterance whose voiced samples equal `value`, with 10 frames of padding on each side."""
    probabilities = np.pad(np.ones(voiced_frames, np.float32), 10)
    return Utterance(start_seconds * SAMPLE_RATE, value * probabilities.repeat(FRAME_SAMPLES), probabilities)


def list_sentences(samples):
    """Return (start, end, text) for each run of nonzero samples, whose value is a key of SENTENCES."""
    runs = [run for (run,) in find_objects(label(samples)[0])]
    return [(run.start / SAMPLE_RATE, run.stop / SAMPLE_RATE, SENTENCES[samples[run.start]]) for run in runs]


def spread_words(start, end, text):
    times = np.linspace(start, end, len(text.split()) + 1)
    return [Word(*times[index : index + 2], f" {word}") for index, word in enumerate(text.split())]


def transcribe(values, decode_sentences):
    """Transcribe an utterance for each of `values`, 10 s apart. `decode_sentences` stands in for the decoder."""
    whisper = Whisper.__new__(Whisper)
    whisper._worker_slots = Semaphore()
    whisper._identifier = SimpleNamespace(
        get_hint=lambda *languages: None, identify_languages=lambda utterances, hint: ["en"] * len(utterances)
    )
    whisper._decode_samples = lambda samples, language, options: [
        word for sentence in decode_sentences(list_sentences(samples), options) for word in spread_words(*sentence)
    ]
    utterances = [make_utterance(10 * index, value) for index, value in enumerate(values)]
    return whisper.transcribe_utterances(utterances, None, None)


def skip_all_but_first(sentences, options):
    return sentences[:1]


def merge_repetitions(sentences, options):
    """Give each text once, spread over all its occurrences, as Whisper's alignment does."""
    starts = {text: start for start, _, text in reversed(sentences)}
    ends = {text: end for _, end, text in sentences}
    return [(starts[text], end, text) for text, end in ends.items()]


def loop_when_greedy(sentences, options):
    end = sentences[-1][1]
    return [*sentences, (end, end, "candles " * 40)] if options is GREEDY_OPTIONS else sentences


@pytest.mark.parametrize("decoder", [skip_all_but_first, merge_repetitions, loop_when_greedy])
@pytest.mark.parametrize("values", [[1, 1], [1, 1, 1, 1, 2], [3, 1, 1, 2]])
def test_every_sentence_is_recovered_at_its_original_time(decoder, values):
    transcript = transcribe(values, decoder)
    assert [line.text for line in transcript.lines] == [SENTENCES[value] for value in values]
    assert [line.start for line in transcript.lines] == pytest.approx(10 * np.arange(len(values)) + 0.32, abs=0.02)
    assert not transcript.gaps


def test_correct_window_is_decoded_once():
    calls = []
    transcript = transcribe([1, 1, 2, 3], lambda sentences, options: calls.append(options) or sentences)
    assert len(transcript.lines) == 4
    assert calls == [GREEDY_OPTIONS]


def test_utterance_that_never_gives_words_is_a_gap():
    transcript = transcribe([1, 2, 3], lambda sentences, options: [row for row in sentences if row[2] != SENTENCES[2]])
    assert [line.text for line in transcript.lines] == [SENTENCES[1], SENTENCES[3]]
    np.testing.assert_allclose(transcript.gaps, [(10.32, 11.6)])


def test_silence_and_a_tone_have_no_utterances():
    samples = np.float32(np.r_[np.zeros(SAMPLE_RATE), np.sin(np.arange(SAMPLE_RATE) / 5) / 2])
    assert detect_utterances(np.stack([samples, np.zeros_like(samples)], axis=1)) == []


@pytest.fixture
def identifier():
    """The value of a sample is 1 + the index of its language in LANGUAGES."""

    def detect_language(samples, use_full_window=False):
        counts = np.bincount(samples.astype(int), minlength=len(LANGUAGES) + 1)[1:]
        return dict(zip(LANGUAGES, counts / counts.sum(), strict=True))

    tokenizer = SimpleNamespace(token_to_id={f"<|{code}|>": 1 for code in LANGUAGES}.get)
    model = SimpleNamespace(supported_languages=[*LANGUAGES, "yue"], hf_tokenizer=tokenizer)
    model.model = SimpleNamespace(is_multilingual=True)
    identifier = LanguageIdentifier(model)
    identifier._detect = detect_language
    return identifier


@pytest.mark.parametrize(
    ("spoken", "hint", "expected"),
    [
        ("en es en", None, "en es en en"),
        ("en en es", "fr", "en en es en"),
        ("es fr es", "fr", "es fr es fr"),
        ("nn nn en", "no", "no no en no"),
    ],
)
def test_each_utterance_has_its_language_and_a_short_one_has_the_default(identifier, spoken, hint, expected):
    utterances = [make_utterance(0, 1 + LANGUAGES.index(code)) for code in spoken.split()]
    utterances.append(make_utterance(0, 1 + LANGUAGES.index("zh"), voiced_frames=10))
    assert identifier.identify_languages(utterances, hint) == expected.split()


def test_hint_is_the_tracks_tag_or_else_the_option_as_a_whisper_code(identifier):
    expected = {"nb": "no", "nob": "no", "jv": "jw", "yue": "zh", "fil": "tl", "cmn": "zh", "cmn-Hans": "zh"}
    assert {tag: identifier.get_hint(None, to_language_code(tag)) for tag in expected} == expected
    assert identifier.get_hint("en", "fr") == "en"
    assert identifier.get_hint("zu", None) is None
    with pytest.raises(RwmnError, match="--language zu"):
        identifier.get_hint(None, "zu")


def test_gpu_that_ctranslate2_lacks_is_an_error_or_with_auto_a_warning(monkeypatch, caplog):
    devices = [torch.device("cuda", 0), torch.device("cuda", 1)]
    monkeypatch.setattr(ctranslate2, "get_cuda_device_count", lambda: 2)
    assert select_gpus(devices, "cuda") == [0, 1]
    assert not caplog.text
    monkeypatch.setattr(ctranslate2, "get_cuda_device_count", lambda: 0)
    assert select_gpus(devices, "auto") == []
    assert "runs on the CPU" in caplog.text
    with pytest.raises(RwmnError, match="--device cuda: ctranslate2 .* without CUDA"):
        select_gpus(devices, "cuda")


def write_whisper(directory):
    """Save a multilingual Whisper with random weights and 128 mel bins, as transformers 5 does."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    tokens = sorted(ByteLevel.alphabet())
    tokens += [f"token{index}" for index in range(50256 - len(tokens))]
    tokens.append("")  # by which CTranslate2 recognizes a multilingual vocabulary
    names = "startoftranscript en es translate transcribe startoflm startofprev nospeech notimestamps"
    tokenizer = transformers.WhisperTokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=[])
    tokenizer.add_tokens([f"<|{name}|>" for name in names.split()], special_tokens=True)
    sizes = {"d_model": 8, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "num_mel_bins": 128}
    sizes |= {f"{part}_{name}": 1 for part in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    torch.manual_seed(0)
    transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes)).save_pretrained(directory)
    transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(128), tokenizer).save_pretrained(directory)


def test_directory_saved_by_transformers_5_is_converted_and_runs(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    write_whisper(tmp_path / "model")
    assert not (tmp_path / "model/preprocessor_config.json").exists()
    converted = convert_whisper(tmp_path / "model")
    assert json.loads((converted / "preprocessor_config.json").read_text())["feature_size"] == 128
    whisper = Whisper(converted, "cpu", [torch.device("cpu")], 1)
    assert set(whisper._identifier._detect(np.zeros(SAMPLE_RATE, np.float32))) == {"en", "es"}
    transcript = whisper.transcribe_utterances([make_utterance(0, 0.5)], None, None)
    assert not transcript.lines  # random weights have no confidence
    np.testing.assert_allclose(transcript.gaps, [(0.32, 1.6)])


def test_another_kind_of_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(RwmnError, match="Whisper model .*bert"):
        convert_whisper(tmp_path)
