"""The end-to-end RWMN and DMN+, with the settings for small and for large training sets."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from model.data.batching import create_batcher
from model.data.context import TensorCache
from model.networks.end_to_end import base
from model.train import train
from model.training.runs import Run
from pipeline.extract import extract
from tests.inputs import write_file
from tests.model.conftest import write_subtitles
from tests.model.reference import perturb_parameters

train_end_to_end = partial(train, recipe="end-to-end")

RWMN_VARIANTS = ["rwmn", "rwmn-norw", "rwmn-nor", "rwmn-noq", "rwmn-learned", "rwmn-exact"]
DMN_VARIANTS = ["dmn+", "dmn3", "dmn2", "odmn"]


@pytest.fixture(params=["small", "large"])
def set_size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(base, "LARGE_SET_QUESTION_COUNT", 1)


@pytest.fixture(scope="module")
def ragged_cache(tmp_path_factory):
    """Movies whose stories, questions and choices all differ in length, and whose questions differ in choice count."""
    root = tmp_path_factory.mktemp("ragged")
    words = "Ann: hides the red key under a stone before Bob returns with two dogs and no coat".split()
    questions = []
    for index, line_count in enumerate([1, 2, 7, 14, 3]):
        lines = [" ".join([*words[(index * row) % 12 :][: 2 + row % 5], f"m{index}"]) for row in range(line_count)]
        write_subtitles(root / f"movies/m{index}.srt", lines, interval=2)
        for start in range(2):
            choices = [" ".join(words[start + 2 * choice :][: 1 + choice]) for choice in range(2 + (index + start) % 4)]
            question = {"question": " ".join(words[start : 3 + 2 * index]), "answers": choices, "answer": start}
            questions.append(question | {"movie": f"m{index}", "split": "val" if index == 4 else "train"})
    write_file(root / "movies/qa.json", questions)
    vectors = "".join(f"{word.lower()} {index % 3} {index % 5} 1\n" for index, word in enumerate(words[1:]))
    assert extract(root / "movies", root / "features", vectors=write_file(root / "vectors.txt", vectors)).ok
    return root / "features"


def load_perturbed_model(cache, name, **flags):
    """Return a model whose zero-initialized layers are not zero, its corpus, and a batch of all movies."""
    run = Run.load(train_end_to_end(cache, model=name, epochs=0, **flags).run)
    model = run.get_members()[0]
    torch.manual_seed(0)
    perturb_parameters(model, 0.1)
    questions = run.corpus.get_labelled_questions("train", "val")
    return model, run.corpus, create_batcher(run.corpus, TensorCache(), questions).load_group(model, tuple(questions))


@pytest.mark.parametrize(
    ("name", "flags"),
    [*((name, {}) for name in RWMN_VARIANTS + DMN_VARIANTS), ("rwmn", {"write": [(5, 2, 2)], "read": [(4, 2, 5)]})],
)
def test_a_question_has_the_same_logits_alone_as_in_a_mixed_batch(ragged_cache, set_size, name, flags):
    model, corpus, batch = load_perturbed_model(ragged_cache, name, **flags)
    questions = [question for key in sorted(corpus.questions) for question in corpus.questions[key]]
    for question, batched_logits in zip(questions, model(batch.story, *batch.inputs), strict=True):
        story = model.read_story(corpus, question.movie)
        (logits,) = model(story, *model.read_questions(corpus, question.movie, [question]))
        assert_close(batched_logits[: len(logits)], logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["rwmn", "dmn+"])
def test_every_weight_matrix_affects_the_loss(ragged_cache, set_size, name):
    model, _, batch = load_perturbed_model(ragged_cache, name)
    model.compute_loss(batch).cross_entropy.backward()
    gradients = {key: parameter.grad for key, parameter in model.named_parameters() if parameter.ndim > 1}
    assert [key for key, gradient in gradients.items() if gradient is None or not gradient.any()] == []


def test_the_learned_ablation_reads_no_exact_match(ragged_cache):
    model, _, batch = load_perturbed_model(ragged_cache, "rwmn-learned")
    inputs = base.QuestionInputs(*batch.inputs)
    without_matches = inputs._replace(match_codes=torch.zeros_like(inputs.match_codes))
    assert inputs.similarity.numel() == 0
    assert model(batch.story, *without_matches).equal(model(batch.story, *inputs))


def test_an_untrained_dmn_has_the_logits_of_the_default_network(text_cache):
    def compute_logits(recipe):
        run = Run.load(train(text_cache, model="dmn+", recipe=recipe, task="subtitles", epochs=0).run)
        model = run.get_members()[0]
        story = model.read_story(run.corpus, "tt03")
        return model(story, *model.read_questions(run.corpus, "tt03", run.corpus.questions["tt03"]))

    assert_close(compute_logits("end-to-end"), compute_logits("default"), atol=0.01, rtol=0)


def test_the_learned_memory_alone_learns_to_read_the_story(text_cache, monkeypatch):
    monkeypatch.setattr(base, "LARGE_SET_QUESTION_COUNT", 1)
    monkeypatch.setattr(base, "LARGE_SET_RECIPE", replace(base.LARGE_SET_RECIPE, batch=16, patience=10, ema_decay=0.5))
    assert train_end_to_end(text_cache, model="rwmn-learned", task="plot", epochs=0).accuracy < 45
    assert train_end_to_end(text_cache, model="rwmn-learned", task="plot", epochs=20, force=True).accuracy >= 80


def test_flags_set_the_sizes(text_cache):
    rwmn = Run.load(
        train_end_to_end(text_cache, write=[(5, 1, 2)], read=[(7, 1, 4)], hidden=6, epochs=0).run
    ).get_members()[0]
    assert rwmn.write.channel_count == 2
    assert rwmn.write.kernel.shape[-1] == 5
    assert rwmn.read.layers[0].weight.shape == (4, 6, 1, 7)

    run = Run.load(train_end_to_end(text_cache, model="dmn+", task="subtitles", hidden=7, top_facts=2, epochs=0).run)
    dmn = run.get_members()[0]
    question = run.corpus.questions["tt03"][0]
    assert dmn.sentence_layer.out_features == 7
    assert dmn.attention(run.corpus, "tt03", question).count_nonzero(1).tolist() == [2, 2, 2]
