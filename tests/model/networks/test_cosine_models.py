"""The default RWMN and DMN+ against their equations, and on questions that need the story."""

import numpy as np
import pytest
import torch
from torch.nn.functional import pad

from model.networks.dmn import DMN
from model.networks.rwmn import RWMN
from model.registry import MODELS
from model.train import train
from model.training.runs import Run
from tests.model import reference

BASE_SETTINGS = {"write": [[3, 1, 2]], "stemmer": "en", "encoder": None, "video_widths": [], "pictures": None}
DMN_PLUS_SETTINGS = {"fusion": True, "attention_gru": True, "update": "relu"}
CHOICE_COUNT = 4
FEATURE_COUNT = 18  # for `BASE_SETTINGS`
SLOT_COUNTS = [7, 2, 1]  # of three stories that share a batch


def prepare_model(model, device):
    torch.manual_seed(0)
    reference.perturb_parameters(model.to(device), 0.3)
    return model


def create_similarities(device):
    """Return each question's similarities (choices, slots, features), and their zero-padded batch."""
    similarities = [torch.rand(CHOICE_COUNT, slot_count, FEATURE_COUNT).to(device) / 2 for slot_count in SLOT_COUNTS]
    padded = [pad(similarity, (0, 0, 0, max(SLOT_COUNTS) - similarity.shape[1])) for similarity in similarities]
    return similarities, torch.stack(padded)


@pytest.mark.parametrize("query_memory", [True, False])
@pytest.mark.parametrize("read", [[], [[3, 1, 3]], [[4, 2, 2], [3, 1, 1]], [[1, 3, 1]]])
def test_rwmn_matches_reference(read, query_memory, device):
    model = prepare_model(RWMN(read, query_memory, **BASE_SETTINGS), device)
    similarities, batch = create_similarities(device)
    mask = batch.any(3)[:, :1, :, None]
    actual, _ = model.score_choices(batch, mask)
    expected = torch.stack([reference.run_cosine_rwmn(model, similarity) for similarity in similarities])
    # Without read layers the scores depend on no parameter, and would have no gradient.
    reference.assert_outputs_and_gradients_close(model, actual + model.log_scale, expected + model.log_scale)


@pytest.mark.parametrize("name", ["dmn+", "dmn3", "dmn2", "odmn"])
def test_dmn_matches_reference(name, device):
    settings = BASE_SETTINGS | DMN_PLUS_SETTINGS | MODELS[name].fixed_settings
    model = prepare_model(DMN(hidden=5, top_facts=0, **settings), device)
    similarities, batch = create_similarities(device)
    actual, _ = model.score_choices(batch, np.array(SLOT_COUNTS))
    expected = torch.stack([reference.run_cosine_dmn(model, similarity) for similarity in similarities])
    reference.assert_outputs_and_gradients_close(model, actual, expected)


def test_dmn_selects_the_most_similar_facts_in_story_order():
    model = DMN(hidden=5, top_facts=3, **DMN_PLUS_SETTINGS, **BASE_SETTINGS)
    facts, fact_counts = model.build_memory(torch.tensor([1.0, 5, 2, 9, 7]).view(1, 1, 5, 1))
    assert facts.flatten().tolist() == [5, 9, 7]
    assert fact_counts.tolist() == [3]


@pytest.mark.parametrize(
    ("recipe", "task"), [("default", "subtitles"), ("default", "plot"), ("end-to-end", "subtitles")]
)
@pytest.mark.parametrize("name", ["rwmn", "dmn+"])
def test_model_answers_from_the_story_and_attends_to_the_evidence(synthetic_movieqa, name, recipe, task):
    result = train(synthetic_movieqa / "features", model=name, recipe=recipe, task=task)
    assert result.accuracy >= 90
    assert max(result.controls.values()) < 45
    run = Run.load(result.run)
    model = run.get_members()[0]
    for question in run.corpus.questions["tt03"]:
        line_index = model.attention(run.corpus, "tt03", question).mean(0).argmax()
        queried_object = question.text.split()[-1].removesuffix("?")
        assert queried_object in run.corpus.story("tt03").lines[line_index]


def test_write_and_read_flags_set_the_rwmn_kernel_shape(synthetic_movieqa):
    result = train(synthetic_movieqa / "features", write=[(5, 2, 2)], read=[(5, 1, 4)], epochs=1)
    model = Run.load(result.run).get_members()[0]
    assert model.read[0].kernel.shape == (5, 4, FEATURE_COUNT)


def test_hidden_and_top_facts_flags_set_the_dmn_sizes(synthetic_movieqa):
    run = Run.load(train(synthetic_movieqa / "features", model="dmn+", hidden=7, top_facts=2, epochs=1).run)
    model = run.get_members()[0]
    _, facts, _ = model.read_questions(run.corpus, "tt03", run.corpus.questions["tt03"])
    assert facts.shape[2] == 2
    assert model.project.out_features == 7
