import numpy as np
import pytest

from pipeline.encoders.bert import is_supported_bert
from pipeline.encoders.sentence import encode_texts, load_encoder, load_query_encoder
from pipeline.errors import RwmnError
from tests.inputs import write_file
from tests.pretrained import write_encoder

TEXTS = ["Ann hides the key under the mat.", "Who?", "red door " * 100]


@pytest.fixture
def bert_directory(tmp_path):
    return write_encoder(tmp_path / "transformers_model", is_bag_of_words=False)


def encode_queries(directory):
    encoder = load_query_encoder(str(directory), None)
    return [encoder.encode_text(text) for text in TEXTS]


def test_numpy_embeddings_match_sentence_transformers(bert_directory, tmp_path):
    saved_directory = tmp_path / "sentence_transformers_model"
    load_encoder(str(bert_directory)).save(str(saved_directory))
    for directory in (bert_directory, saved_directory):
        assert is_supported_bert(directory)
        np.testing.assert_allclose(encode_queries(directory), encode_texts(str(directory), TEXTS), atol=1e-3)


def test_cls_pooling_uses_sentence_transformers(bert_directory, tmp_path):
    directory = tmp_path / "cls"
    load_encoder(str(bert_directory)).save(str(directory))
    write_file(directory / "1_Pooling/config.json", {"embedding_dimension": 200, "pooling_mode": "cls"})
    expected = encode_texts(str(directory), TEXTS)
    np.testing.assert_allclose(encode_queries(directory), expected, atol=1e-3)
    mean_pooled = encode_texts(str(bert_directory), TEXTS)
    assert np.abs(expected - mean_pooled).max() > 0.03


def test_the_error_names_a_damaged_encoder(tmp_path):
    directory = write_encoder(tmp_path / "damaged")
    write_file(directory / "model.safetensors", "truncated")
    with pytest.raises(RwmnError, match="damaged: cannot load it"):
        load_query_encoder(str(directory), None)
