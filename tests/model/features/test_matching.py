"""Compare the matcher's features with a reference implementation that loops over words and lines."""

import math
import random

import numpy as np
import pytest
import torch

from model.features.matching import LexicalMatch
from model.features.story_index import StoryIndex
from model.train import train
from model.training.runs import Run
from pipeline.records import Question
from pipeline.text.sentences import WordVectors

WORDS = "cat dog fox hen owl pig ram yak elk".split()  # each is its own stem
COUNTS = dict(zip(WORDS, range(3, 300, 33), strict=True))
VECTORS = dict(zip(WORDS, np.random.RandomState(0).randn(9, 3).astype(np.float32), strict=True))
ENCODER = WordVectors(WORDS, np.array(list(COUNTS.values())), np.stack(list(VECTORS.values())))


def compute_features(lines, question_texts, source="subtitles"):
    questions = [Question("", "", text, choices) for text, choices in question_texts]
    return LexicalMatch(StoryIndex(lines, source, ENCODER, "en"), questions, 3).compute_features(by_vectors=True)


def compute_sif_weight(word):
    return 1e-3 / (1e-3 + COUNTS[word] / sum(COUNTS.values()))


def compute_cosine(left, right):
    return left @ right / np.linalg.norm(left) / np.linalg.norm(right)


def compute_sif_embedding(words):
    return sum(VECTORS[word] * compute_sif_weight(word) for word in words)


def compute_term_weight(lines, word):
    document_frequency = sum(word in line for line in lines)
    idf = math.log((len(lines) + 1) / (document_frequency + 0.5)) / math.log(2 * len(lines) + 2)
    return idf * math.sqrt(compute_sif_weight(word))


def compute_stem_proximity(lines, word, line_index):
    distances = [abs(line_index - index) for index, line in enumerate(lines) if word in line]
    return math.exp(-min(distances, default=math.inf) / 1.5)


def compute_vector_proximity(lines, word, line_index):
    neighbors = [neighbor for line in lines[max(0, line_index - 2) : line_index + 3] for neighbor in line]
    return max(0, *((compute_cosine(VECTORS[word], VECTORS[neighbor]) - 0.3) / 0.7 for neighbor in neighbors))


def score_lines(lines, weights, compute_proximity):
    """Return each line's mean proximity to the words of `weights`, a dict from word to weight."""
    totals = [
        sum(weight * compute_proximity(lines, word, index) for word, weight in weights.items())
        for index in range(len(lines))
    ]
    return np.array(totals) / (sum(weights.values()) + 1e-6)


def compute_reference_features(lines, question, choices, choice_index):
    novel_words = set(choices[choice_index]) - set(question)
    tokens = [word for line in lines for word in line]
    specificity = {word: 1 - (sum(word in choice for choice in choices) - 1) / len(choices) for word in novel_words}
    features = {
        "choice: words": math.log1p(len(set(choices[choice_index]))),
        "choice: mean rarity": sum(map(compute_sif_weight, novel_words)) / len(novel_words),
        "whole story: count of other words absent": sum(specificity[word] for word in novel_words - set(tokens)),
        "whole story: count of other words frequent": sum(
            specificity[word] * math.log1p(tokens.count(word)) for word in novel_words
        ),
        "whole story: other words used 2-3 times": math.log1p(
            sum(specificity[word] * compute_sif_weight(word) for word in novel_words if tokens.count(word) in (2, 3))
        ),
        "word vectors: like the question": compute_cosine(
            compute_sif_embedding(set(question)), compute_sif_embedding(novel_words)
        ),
    }
    question_weights = {word: compute_term_weight(lines, word) for word in question}
    choice_weights = {word: compute_term_weight(lines, word) for word in novel_words}
    discriminative_weights = {word: choice_weights[word] * specificity[word] for word in novel_words}
    proximities = {
        "stems within 1.5 lines": compute_stem_proximity,
        "like words within 2 lines": compute_vector_proximity,
    }
    for name, compute_proximity in proximities.items():
        question_scores = score_lines(lines, question_weights, compute_proximity)
        choice_scores = score_lines(lines, choice_weights, compute_proximity)
        discriminative_scores = score_lines(lines, discriminative_weights, compute_proximity)
        features[f"{name}: best place, by sum"] = max(question_scores + choice_scores)
        features[f"{name}: best place, by product"] = max(question_scores * discriminative_scores)
        features[f"{name}: good places"] = math.log(np.exp(10 * question_scores + 5 * discriminative_scores).sum())
    return features


@pytest.mark.parametrize("seed", range(5))
def test_features_match_the_reference(seed):
    rng = random.Random(seed)
    lines = [rng.choices(WORDS[:-1], k=rng.randint(1, 3)) for _ in range(12)]
    questions = [(rng.sample(WORDS, 2), [rng.sample(WORDS, 3) for _ in range(3)]) for _ in range(3)]
    question_texts = [(" ".join(question), list(map(" ".join, choices))) for question, choices in questions]
    features = compute_features(list(map(" ".join, lines)), question_texts)
    for row, (question, choices) in enumerate(questions):
        for choice_index in range(3):
            expected = compute_reference_features(lines, question, choices, choice_index)
            actual = {name: features[name][row, choice_index].item() for name in expected}
            assert actual == pytest.approx(expected, abs=1e-3)


def test_ngrams_depend_on_word_order_and_proper_nouns_on_capitalization():
    question = ("Who bites?", ["fox biting dog", "dog bites fox", "owl"])
    features = compute_features(["then Fox bites dogs", "owl"], [question])
    assert features["phrases: share of triples"][0].tolist() == pytest.approx([1, 0, 0], abs=1e-4)
    assert features["choice: names"][0].tolist() == [1, 1, 0]


def test_features_are_independent_of_other_questions_in_the_batch():
    lines = ["cat dog", "fox", "hen owl cat"]
    question = ("cat", ["dog", "owl pig", ""])
    single = compute_features(lines, [question], "plot")
    batched = compute_features(lines, [question, ("fox", ["dog", "yak", "hen"])], "plot")
    torch.testing.assert_close(single, {name: value[:1] for name, value in batched.items()})


def test_feature_contributions_sum_to_the_predicted_logit(synthetic_movieqa):
    run = Run.load(train(synthetic_movieqa / "features", model="matcher", task="open", epochs=1).run)
    model = run.get_members()[0]
    question = run.corpus.questions["tt03"][0]
    contributions = model.compute_feature_contributions(run.corpus, "tt03", question)
    logits = model(None, *model.read_questions(run.corpus, "tt03", [question]))
    assert len(contributions) == run.record.settings["features"]
    assert sum(contributions.values()) == pytest.approx(logits.max().item(), abs=1e-4)
