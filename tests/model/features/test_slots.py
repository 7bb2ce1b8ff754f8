"""Compare the write network with a reference implementation that loops over words and lines."""

import math
import random

import numpy as np
import pytest
import torch

from model.features import slots
from model.features.slots import SlotMemory, compute_window_geometry
from pipeline.text.sentences import WordVectors

WORDS = "cat dog fox hen owl pig ram yak elk".split()  # each is its own stem
COUNTS = np.arange(3, 300, 33)
VECTORS = np.random.RandomState(0).randn(9, 3).astype(np.float32)


def normalize(vector):
    return vector / (np.linalg.norm(vector) + 1e-9)


def compute_reference_similarity(lines, question, choice, heights, stride):
    """Return (slots, 3 for question, choice and product, channels, 3 features)."""
    presence = np.array([[word in line for word in WORDS] for line in lines], float)
    sif_weights = (5 / 9) / (5 / 9 + COUNTS / COUNTS.sum())
    idf = np.log((len(lines) + 1) / (presence.sum(0) + 0.5)) / math.log(2 * len(lines) + 2)
    weights = sif_weights**0.75 * idf**0.5
    vectors = np.array(list(map(normalize, VECTORS)))
    line_embeddings = np.array([normalize((row * weights) @ vectors) for row in presence])
    question_weights = np.isin(WORDS, question) * weights
    choice_weights = (np.isin(WORDS, choice) & ~np.isin(WORDS, question)) * weights

    def compute_features(query, stem_mask, center, height):
        kernel = np.array([max(0, 1 - abs(index - center) / (height // 2 + 1)) for index in range(len(lines))])
        window_stems = np.minimum(kernel @ presence, 1)
        query_stems = normalize(query * stem_mask)
        stem_cosine = query_stems @ normalize(window_stems * weights)
        vector_cosine = normalize(query @ vectors) @ normalize(kernel @ line_embeddings)
        return np.array([stem_cosine, 0.5 * query_stems @ window_stems, 0.4 * vector_cosine])

    def compute_slot(start, height):
        is_pooled = height < 2 * stride
        centers = range(start, min(start + stride, len(lines))) if is_pooled else [start + (stride - 1) // 2]
        windows = []
        for center in centers:
            question_features = compute_features(question_weights, presence.any(0), center, height)
            choice_features = compute_features(choice_weights, 1, center, height)
            windows.append((question_features, choice_features, 2 * question_features * choice_features))
        return np.max(windows, 0)

    starts = range(0, len(lines), stride)
    return np.array([[compute_slot(start, height) for height in heights] for start in starts]).swapaxes(1, 2)


@pytest.mark.parametrize(
    ("write_layers", "heights", "stride"), [([], [1], 1), ([[9, 1, 3]], [1, 3, 9], 1), ([[41, 8, 3]], [1, 7, 41], 8)]
)
def test_similarity_matches_the_reference(write_layers, heights, stride, monkeypatch):
    monkeypatch.setattr(slots, "MAX_CHUNK_PAIRS", 30)
    rng = random.Random(stride)
    lines = [rng.choices(WORDS[:-1], k=rng.randint(1, 3)) for _ in range(19)]
    texts = [rng.sample(WORDS, 3) for _ in range(3 * 3)]
    with_empty_lines = [text for line in lines for text in (" ".join(line), "")]
    memory = SlotMemory(with_empty_lines, WordVectors(WORDS, COUNTS, VECTORS), "en", write_layers)
    actual = memory.compute_similarity(memory.encode_queries(texts, 3))
    for question_index, choice_index in np.ndindex(3, 2):
        question, *choices = texts[3 * question_index : 3 * question_index + 3]
        expected = compute_reference_similarity(lines, question, choices[choice_index], heights, stride)
        np.testing.assert_allclose(actual[question_index, choice_index], expected.reshape(len(expected), -1), atol=1e-4)


def test_stacked_layers_give_their_receptive_field():
    assert compute_window_geometry([[4, 2, 3], [4, 2, 1]]) == ([11], 4)


def test_attention_maps_to_the_matching_line_when_slots_are_capped(monkeypatch):
    monkeypatch.setattr(slots, "MAX_SLOTS", 5)
    lines = ["cat"] * 70 + ["", "yak"] + ["dog"] * 29
    memory = SlotMemory(lines, WordVectors(WORDS, COUNTS, VECTORS), "en", [[9, 1, 3]])
    queries = memory.encode_queries([["yak"], ["elk"]], 1)
    slot_attention = (50 * memory.compute_similarity(queries)[0, :, :, 0]).softmax(1)
    line_attention = memory.map_attention_to_lines(slot_attention, memory.compute_line_coverage(queries)[0, 0])
    assert slot_attention.shape == (1, 5)
    assert line_attention.argmax() == 71
    assert torch.isclose(line_attention.sum(), torch.tensor(1.0))
