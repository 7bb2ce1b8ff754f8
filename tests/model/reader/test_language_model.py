import numpy as np
import pytest
import safetensors.torch
import torch

from model.reader import t5
from model.reader.language_model import resolve_device_name
from model.reader.reader import Reader, load_reader
from model.reader.t5 import T5
from model.reader.transformers_model import TransformersModel
from pipeline.errors import RwmnError
from tests.pretrained import write_encoder, write_language_model

PROMPT = "Ann hides the key. Where is the key?"
OVERLONG_PROMPT = "Bob finds the unheard-of map. " * 400 + PROMPT
ANSWERS = ["under the mat", "a", "b", "under the red door"]
IGNORED_LABEL = -100


def compute_reference_loss(model, answer, is_causal):
    input_ids = model.tokenizer(PROMPT).input_ids
    answer_ids = model.tokenizer(answer, add_special_tokens=False).input_ids
    labels = answer_ids
    if is_causal:
        labels = [IGNORED_LABEL] * len(input_ids) + answer_ids
        input_ids = input_ids + answer_ids
    output = model.network(
        input_ids=torch.tensor([input_ids], device=model.device), labels=torch.tensor([labels], device=model.device)
    )
    return output.loss.item()


@pytest.mark.parametrize("model_type", ["t5", "bart", "gpt2"])
def test_log_likelihoods_match_the_loss_of_transformers(tmp_path, model_type, device):
    model = TransformersModel(model_type, write_language_model(tmp_path, model_type), device)
    expected = [-compute_reference_loss(model, answer, is_causal=model_type == "gpt2") for answer in ANSWERS]
    assert model.compute_log_likelihoods(PROMPT, ANSWERS).tolist() == pytest.approx(expected, abs=1e-3)
    # These exceed the context length of the tiny GPT-2.
    assert np.isfinite(model.compute_log_likelihoods(PROMPT * 20, [ANSWERS[0] * 50, ""])).all()
    assert "[" not in model.generate_answer(PROMPT * 20, "Answer:")


@pytest.mark.parametrize("prompt", [PROMPT, OVERLONG_PROMPT], ids=["short", "overlong"])
# The quantization error of such a narrow model is large.
@pytest.mark.parametrize(("compute_type", "tolerance"), [("float32", 1e-4), ("int8", 0.5)])
def test_ctranslate2_t5_matches_transformers(tmp_path, monkeypatch, prompt, compute_type, tolerance):
    monkeypatch.setattr(t5, "COMPUTE_TYPE", compute_type)
    model = T5("t5", write_language_model(tmp_path), tmp_path.name)
    reference = TransformersModel("t5", tmp_path, "cpu")
    for answers in (list("abcd"), [*ANSWERS, ""]):
        expected = reference.compute_log_likelihoods(prompt, answers)
        np.testing.assert_allclose(model.compute_log_likelihoods(prompt, answers), expected, atol=tolerance)
    if compute_type == "float32":
        assert model.generate_answer(prompt, "") == reference.generate_answer(prompt, "")


def test_a_t5_with_missing_weights_is_not_converted(tmp_path):
    path = write_language_model(tmp_path) / "model.safetensors"
    weights = safetensors.torch.load_file(path)
    safetensors.torch.save_file({name: value.clone() for name, value in weights.items() if "wo" not in name}, path)
    with pytest.raises(RwmnError, match="weights are missing"):
        T5("custom", tmp_path, tmp_path.name)


def test_a_model_that_cannot_generate_is_rejected(tmp_path):
    for directory in (write_encoder(tmp_path / "bert"), tmp_path):
        with pytest.raises(RwmnError, match="--reader custom: .*seq2seq or causal"):
            TransformersModel("custom", directory, "cpu")


def test_scores_are_cached_by_weights_and_survive_a_truncated_line(tmp_path):
    directory = write_language_model(tmp_path / "t5")
    arguments = (PROMPT, "Where?", ["red door", "", "mat", "red door"])
    scores = load_reader(str(directory), "cpu", tmp_path).score_choices(*arguments)
    assert scores[0] == scores[3] != scores[2]
    assert scores[1] == -np.inf
    assert np.exp(scores).sum() == pytest.approx(1)

    (scores_path,) = tmp_path.glob(".reader-scores/*")
    scores_path.write_text(scores_path.read_text() + '\n{"truncated')
    reloaded_reader = Reader("t5", directory, "cpu", tmp_path)
    assert (reloaded_reader.score_choices(*arguments) == scores).all()
    assert "_model" not in vars(reloaded_reader)

    write_language_model(directory, seed=1)
    assert (load_reader(str(directory), "cpu", tmp_path).score_choices(*arguments) != scores).any()


def test_thinking_is_disabled_in_a_chat_template(tmp_path):
    template = "{{ messages[0].content }}{% if enable_thinking is not false %} door{% endif %}"
    (write_language_model(tmp_path, "gpt2") / "chat_template.jinja").write_text(template)
    model = TransformersModel("chat", tmp_path, "cpu")
    assert model.tokenizer.decode(model._tokenize_prompt("ann")[0]) == "ann"


def test_int8_scores_are_computed_again_after_a_converter_upgrade(tmp_path, monkeypatch):
    directory = write_language_model(tmp_path / "t5")
    Reader("t5", directory, "cpu", tmp_path).score_choices(PROMPT, "Where?", ["door", "mat"])
    assert Reader("t5", directory, "cpu", tmp_path).cached_scores
    monkeypatch.setattr("importlib.metadata.version", lambda library: "99")
    assert not Reader("t5", directory, "cpu", tmp_path).cached_scores


def test_auto_selects_a_gpu_that_ctranslate2_does_not_detect(monkeypatch):
    monkeypatch.setattr("ctranslate2.get_cuda_device_count", lambda: 0)
    monkeypatch.setattr("pipeline.runtime.devices.resolve_devices", lambda name: [torch.device("cuda", 1)])
    assert resolve_device_name("auto") == "cuda:1"
