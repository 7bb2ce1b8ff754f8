import pytest
import torch

from model.data.batching import MultipleChoiceBatcher
from model.data.context import TensorCache
from model.data.tasks import load_corpus
from model.networks.baselines.rules import LongestAnswer
from pipeline.cache.reader import Cache
from pipeline.records import Question


def create_questions(count):
    """Return `count` questions, whose number and lengths of choices also depend on `count`."""
    choices = ["x" * (index * count % 5 + 1) for index in range(2 + count)]
    return [Question(str(index), "", "?", choices, 1) for index in range(count)]


def predict_probabilities(batcher, model, groups):
    predictions = [prediction for group in groups for prediction in batcher.predict([model], group)]
    return [probability for prediction in predictions for probability in prediction.probabilities]


def test_sharing_a_batch_does_not_change_predictions(text_cache):
    questions = {f"tt0{count}": create_questions(count) for count in range(1, 6)}
    batcher = MultipleChoiceBatcher(load_corpus(Cache(text_cache)), TensorCache(), questions)
    model = LongestAnswer()
    expected = predict_probabilities(batcher, model, [(key,) for key in questions])

    model.shares_batches = True
    groups = batcher.create_groups(questions, model, batch_size=7)
    assert list(map(len, groups)) == [3, 1, 1]
    assert predict_probabilities(batcher, model, groups) == pytest.approx(expected)

    first_question_twice = {(key,): torch.tensor([0, 0]) for key in questions}
    regrouped = batcher.regroup_for_epoch(model, first_question_twice, batch_size=7)
    question_ids = [batcher.get_questions(group)[index].id for group, indices in regrouped.items() for index in indices]
    assert question_ids == ["0"] * 10
