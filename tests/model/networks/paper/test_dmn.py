"""The papers' DMN variants against their equations, for each input module."""

import random

import numpy as np
import pytest
import torch

from model.networks.ops import fact_batches
from model.networks.paper.dmn import PaperDMN
from model.registry import MODELS
from tests.model import reference

HIDDEN_SIZE = 6
DMN_PLUS_SETTINGS = {"fusion": True, "attention_gru": True, "update": "relu", "skip_connections": False, "top_facts": 0}
VARIANTS = [
    *(MODELS[name].fixed_settings for name in ("dmn+", "dmn3", "dmn2", "odmn")),
    {"skip_connections": True, "update": "add"},
    {"skip_connections": True, "update": "add", "top_facts": 4},
]


def create_model(input_kind, input_settings, device, **settings):
    torch.manual_seed(0)
    model = PaperDMN("", input_kind, input_settings, HIDDEN_SIZE, dropout=0.0, **DMN_PLUS_SETTINGS | settings)
    reference.perturb_parameters(model, 0.2)
    return model.to(device)


def count_tokens(token_ids):
    return (token_ids > 0).sum(2).cpu().numpy()


def embed_without_padding(input_module, token_ids):
    return input_module.embedding(token_ids[token_ids > 0])


def compute_position_weights(input_module, length):
    """Return (length, d): the learned weights, or the position encoding of Sukhbaatar et al."""
    if input_module.position_weights is not None:
        return reference.BAG_OF_WORDS_SCALE * input_module.position_weights[:length]
    rows = [
        [(1 - j / length) - d / HIDDEN_SIZE * (1 - 2 * j / length) for d in range(1, HIDDEN_SIZE + 1)]
        for j in range(1, length + 1)
    ]
    return torch.tensor(rows).to(input_module.embedding.weight)


def compute_expected_facts(input_module, token_ids):
    """Return the facts (sentences, 1, d) of one story's `token_ids` (sentences, tokens)."""
    sentences = [embed_without_padding(input_module, row) for row in token_ids]
    if input_module.is_word_level:
        end_indices = np.cumsum([len(sentence) for sentence in sentences]) - 1
        return reference.run_gru(input_module.fusion, torch.cat(sentences)[:, None])[end_indices.tolist()]
    sums = [(sentence * compute_position_weights(input_module, len(sentence))).sum(0) for sentence in sentences]
    return reference.compute_facts(input_module, torch.stack(sums)[:, None])


def compute_expected_logits(model, facts, question_ids):
    """Return the logits (1, classes, answer length) of a single question, which needs no padding mask."""
    question = reference.encode_text(model.input, embed_without_padding(model.input, question_ids))[None]
    memory, _ = reference.run_episodic_memory(model.memory, facts, question)
    state = torch.cat([question, memory], 1)
    logits = [model.answer(state)]
    while len(logits) < model.answer_length:
        state = reference.step_gru(model.decoder, torch.cat([logits[-1].softmax(1), question], 1), state)
        logits.append(model.answer(state))
    return torch.stack(logits, 2)


@pytest.mark.parametrize("variant", VARIANTS)
def test_movie_input_matches_reference(variant, device, monkeypatch):
    monkeypatch.setattr(fact_batches, "MAX_CPU_CHUNK_PAIRS", 20)
    model = create_model("rows", {"story_width": 9, "word_width": 5}, device, **variant)
    story = torch.randn(23, 9).to(device)
    tokens = torch.randn(3, 4, 5, 5).to(device)  # (questions, 1 + choices, tokens, word width)
    token_counts = torch.randint(1, 6, (3, 4)).numpy()
    actual = model(story, tokens, token_counts)
    expected = reference.run_paper_dmn(model, story, tokens, token_counts)
    reference.assert_outputs_and_gradients_close(model, actual, expected)


@pytest.mark.parametrize("variant", VARIANTS)
def test_stories_of_unequal_length_match_reference(variant, device):
    input_settings = {"max_sentences": 70, "vocabulary": list("abcde")}
    model = create_model("sentences", input_settings, device, classes=["x", "y", ""], answer_length=3, **variant)
    rng = random.Random(0)
    texts = [" ".join(rng.choices("abcde", k=rng.randint(1, 5))) for _ in range(24)]
    story = model.input.tokenize_texts(texts[:20]).to(device)
    questions = model.input.tokenize_texts(texts[20:])[:, None].to(device)
    start_rows = np.array([0, 3, 3, 11])
    sentence_counts = np.array([2, 7, 1, 9])
    expected = []
    for start, count, question_ids in zip(start_rows, sentence_counts, questions[:, 0], strict=True):
        facts = compute_expected_facts(model.input, story[start : start + count])
        expected.append(compute_expected_logits(model, facts, question_ids))
    actual = model(story.cpu().numpy(), questions, count_tokens(questions), start_rows, sentence_counts)
    reference.assert_outputs_and_gradients_close(model, actual, torch.cat(expected))


def test_image_regions_in_snake_order_match_reference(device):
    model = create_model("grids", {"story_width": 4, "vocabulary": list("ab")}, device, classes=["x", "y"])
    grids = np.random.RandomState(0).randn(2, 14, 14, 4).astype(np.float16)
    questions = model.input.tokenize_texts(["a b", "b", "a"])[:, None].to(device)
    image_indices = np.array([1, 0, 1])
    expected = []
    for grid, question_ids in zip(grids[image_indices], questions[:, 0], strict=True):
        features = np.concatenate([row[::-1] if index % 2 else row for index, row in enumerate(grid)])
        regions = model.input.project(torch.from_numpy(features).float().to(device)).tanh()
        facts = reference.compute_facts(model.input, regions[:, None])
        expected.append(compute_expected_logits(model, facts, question_ids))
    actual = model(grids.__getitem__, questions, count_tokens(questions), image_indices)
    reference.assert_outputs_and_gradients_close(model, actual, torch.cat(expected))
