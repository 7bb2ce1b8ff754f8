"""Train on a cache that `index` built from the sample, with a stub image–text model that encodes only colours."""

import json
from pathlib import Path

import numpy as np
import pytest

from model.answer import ask
from model.inference.attention import compute_attention
from model.train import train
from model.training.runs import Run
from pipeline.encoders.image_text import ImageTextEncoder
from pipeline.errors import RwmnError
from pipeline.extract import index
from pipeline.sample import COLOURS, write_sample
from tests.inputs import write_file


def embed_image_colours(self, images):
    center_pixels = np.array([image[len(image) // 2, len(image) // 2] for image in images], float)
    colour_indices = np.abs(center_pixels[:, None] - list(COLOURS.values())).sum(2).argmin(1)
    return np.eye(len(COLOURS) + 1, dtype=np.float32)[colour_indices]


def embed_text_colours(self, texts):
    embeddings = np.float32([[*(colour == text.lower() for colour in COLOURS), 5] for text in texts])
    return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)


def get_last_word(question):
    return question.text.split()[-1].removesuffix("?")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    from transformers import SiglipConfig, SiglipModel

    directory = tmp_path_factory.mktemp("keyframes")
    model_directory = directory / "tiny"
    sizes = {"hidden_size": 12, "intermediate_size": 4, "num_hidden_layers": 1}
    config = SiglipConfig(text_config=sizes | {"vocab_size": 4}, vision_config=sizes | {"image_size": 32})
    SiglipModel(config).save_pretrained(model_directory)
    write_file(model_directory / "preprocessor_config.json", json.dumps({"image_mean": [0] * 3, "image_std": [1] * 3}))
    options = {
        "speech": "none",
        "encoder": "none",
        "pictures": str(model_directory),
        "vectors": write_file(directory / "vectors.txt", "x 1 2 3 4 5 6 7 8"),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ImageTextEncoder, "embed_images", embed_image_colours)
        patch.setattr(ImageTextEncoder, "embed_texts", embed_text_colours)
        assert index(write_sample(directory / "data", 20), directory / "features", **options).ok
    return directory / "features"


@pytest.mark.parametrize("model", ["rwmn", "dmn+", "matcher"])
def test_model_answers_from_the_keyframe_of_the_aligned_line(cache, model, cli):
    result = train(cache, model=model, out="run")
    assert result.task == "video"
    assert result.accuracy >= 90
    assert max(result.controls.values()) < 50

    run = Run.load("run")
    key, questions = next(iter(run.corpus.get_labelled_questions("val").items()))
    story = run.corpus.story(key)
    _, timestamps = run.corpus.cache.read_keyframes(key)
    for question in questions:
        keyframe_index = run.get_members()[0].get_keyframe_attention(run.corpus, key, question).argmax()
        assert abs(timestamps[keyframe_index] - story.start[question.plot_alignment[0]]) < 0.7
        assert get_last_word(question) in story.lines[compute_attention(run, key, question).mean(0).argmax()]
    cli("report", "run", "--out", "page.html")
    assert Path("page.html").read_text().count('<img src="data:image/jpeg') >= 3


def test_only_uncached_texts_need_the_image_text_model(cache, monkeypatch):
    train(cache, out="run")
    key, (*_, question) = next(iter(Run.load("run").corpus.get_labelled_questions("val").items()))
    monkeypatch.setattr(ImageTextEncoder, "embed_texts", embed_text_colours)
    reply = ask("run", key, question.text.replace("What", "Which"), [choice.upper() for choice in question.choices])
    assert reply.best == question.answer
    assert get_last_word(question) in ask("run", key, question.text).lines[0].text


def test_error_for_missing_fused_rows_names_the_command(cache):
    with pytest.raises(RwmnError, match="rwmn-cli features"):
        train(cache, recipe="paper")
