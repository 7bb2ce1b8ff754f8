"""Memory use is linear in the length of the story."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from model.answer import ask
from model.networks import matcher
from model.networks.ops import long_stories
from model.registry import MODELS
from model.train import train
from model.training.record import read_record
from pipeline.extract import extract
from tests.inputs import write_file

LINE_COUNT = 1500
MODEL_RECIPES = [
    *((name, "default") for name in ("rwmn", "dmn+", "matcher", "memn2n", "sscb")),
    *((name, "paper") for name in ("rwmn", "dmn+")),
]


class OperatorMonitor(TorchDispatchMode):
    """Records the largest tensor size, and counts batched outer products, which need Triton's compiler on a GPU."""

    max_tensor_size = 0
    outer_product_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.overloadpacket is torch.ops.aten.bmm and args[0].shape[2] == 1:
            self.outer_product_count += 1
        for output in filter(torch.is_tensor, tree_leaves(result)):
            self.max_tensor_size = max(self.max_tensor_size, output.numel())
        return result


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """Three one-line plots with one or two questions each, and a long plot without questions."""
    directory = tmp_path_factory.mktemp("long")
    plot_directory = directory / "data/story/split_plot"
    question = {"question": "Who has the key?", "answers": ["Ann", "Bob"], "correct_index": 0}
    keys = ["train", "train2", "train2", "val"]
    for key in keys:
        write_file(plot_directory / f"{key}.split.wiki", f"Ann has the key of {key}.")
    write_file(plot_directory / "long.split.wiki", "Nothing happens.\n" * LINE_COUNT + "Bob has the key.")
    rows = [question | {"qid": f"{key.rstrip('2')}:{index}", "imdb_key": key} for index, key in enumerate(keys)]
    write_file(directory / "data/data/qa.json", rows)
    vectors_path = write_file(directory / "vectors.txt", "key 1 2 3 4\n")
    assert extract(directory / "data", directory / "features", vectors=vectors_path).ok
    return directory / "features"


@pytest.mark.parametrize(("model", "recipe"), MODEL_RECIPES)
def test_no_tensor_is_quadratic_in_story_length_and_no_product_needs_a_compiler(cache, model, recipe):
    options = {"hidden": 1} if "dmn" in MODELS[model].location else {}
    with OperatorMonitor() as monitor:
        train(cache, model=model, recipe=recipe, epochs=1, restarts=1, out="run", **options)
        if (model, recipe) != ("dmn+", "paper"):  # its loop over the lines is slow under a dispatch mode
            assert ask("run", "long", "Who has the key?", ["Ann", "Bob"]).lines
    assert monitor.max_tensor_size < 100 * LINE_COUNT
    assert monitor.outer_product_count == 0


@pytest.mark.parametrize(
    ("model", "recipe"), [("rwmn", "paper"), ("dmn+", "paper"), ("sscb", "default"), ("matcher", "default")]
)
def test_chunking_does_not_change_the_validation_loss(cache, model, recipe, monkeypatch, tmp_path):
    def train_and_read_losses(run_name):
        train(cache, model=model, recipe=recipe, epochs=2, out=run_name)
        return [epoch["stop_loss"] for epoch in read_record(tmp_path / run_name).folds[0].histories[0]]

    expected = train_and_read_losses("unchunked")
    monkeypatch.setattr(long_stories, "MAX_CHUNK_PAIRS", 1)
    monkeypatch.setattr(matcher, "MAX_CHUNK_QUESTIONS", 1)
    assert train_and_read_losses("chunked") == pytest.approx(expected, abs=1e-4)


def test_chunking_does_not_change_the_gradient():
    weight = torch.randn(3, 2, requires_grad=True)
    questions = torch.randn(5, 3, requires_grad=True)

    def compute_gradients(row_count):
        output = long_stories.apply_in_chunks(lambda chunk: (chunk @ weight).sin(), questions, row_count)
        return torch.autograd.grad(output.square().sum(), (weight, questions))

    torch.testing.assert_close(compute_gradients(100_000), compute_gradients(1))


def test_window_weights_are_distributed_over_in_range_rows_only():
    window_weights = torch.tensor([[3.0, 8.0]])
    row_weights = long_stories.distribute_window_weights(
        window_weights, torch.tensor([-1, 0]), torch.tensor([1.0, 2.0, 1.0]), 4
    )
    assert row_weights.tolist() == [[2 + 2, 1 + 4, 2, 0]]
