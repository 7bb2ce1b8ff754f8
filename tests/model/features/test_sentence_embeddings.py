import pytest
import torch
from transformers import BertConfig, BertModel, BertTokenizer

from model.answer import ask
from model.evaluate import evaluate
from model.train import train
from pipeline.errors import RwmnError
from pipeline.extract import extract
from tests.model.conftest import NAMES
from tests.model.run_fixtures import dataset_copy  # noqa: F401

# ruff: noqa: F811


def write_random_bert(directory):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str.lower, NAMES), "key", "map"]
    torch.manual_seed(0)
    BertTokenizer({token: index for index, token in enumerate(vocabulary)}).save_pretrained(directory)
    config = BertConfig(vocab_size=len(vocabulary), hidden_size=12, num_hidden_layers=1, intermediate_size=8)
    BertModel(config).save_pretrained(directory)


def test_embeddings_are_cached_and_training_does_not_load_the_encoder(dataset_copy, monkeypatch):
    write_random_bert("encoder")
    cache = dataset_copy / "features"
    assert len(extract(dataset_copy / "data", cache, encoder="encoder").stages["encode"].computed) == 30
    assert not extract(None, cache).stages["encode"].computed

    with monkeypatch.context() as patch:
        patch.setattr("pipeline.encoders.sentence.load_encoder", None)
        assert train(cache, model="matcher", task="plot", out="run").accuracy >= 90

    first_line = (dataset_copy / "data/story/split_plot/tt03.split.wiki").read_text().splitlines()[0]
    _, name, _, _, item = first_line.split()  # "So NAME has the ITEM."
    assert NAMES[ask("run", "tt03", f"So who has the {item}", NAMES).best] == name

    extract(None, cache, encoder="none")
    with pytest.raises(RwmnError, match="needs --encoder"):
        evaluate("run")
