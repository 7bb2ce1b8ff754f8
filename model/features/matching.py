"""The matcher's features: how well each choice, with its question, matches a story. Nothing here is learned.

`ask` prints the feature names, and stored weights follow their order, so neither may change.

Shapes: b questions, c choices, w distinct words of those, n positions (lines or tokens) in the story, d vector width.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain, product

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, embedding_bag, max_pool1d, normalize

from model.data.corpus import tokenize_questions
from model.features.story_index import Ngram, StoryIndex, find_capitalized_words, list_ngrams
from pipeline.records import Question
from pipeline.text.weighting import compute_normalized_idf

# Short, medium and long decay lengths of word proximity, in lines. One plot line covers about 20 lines of dialogue.
LINE_DECAY_LENGTHS = {
    "plot": (0.2, 1.0, 3.0),
    "dvs": (0.5, 3.0, 12.0),
    "subtitles": (1.5, 6.0, 25.0),
    "script": (1.5, 6.0, 25.0),
}
TOKEN_DECAY_LENGTHS = (3.0, 8.0, 20.0)  # in tokens, for plots only
MAX_DECAY_EXPONENT = 50  # beyond it, products with exp(-x) become denormal floats, which are slow
FREQUENCY_BINS = {  # half-open ranges of a word's count in the story
    "once": (1, 2),
    "2-3 times": (2, 4),
    "4-9 times": (4, 10),
    "10-29 times": (10, 30),
    "30 times or more": (30, math.inf),
}
NGRAM_FEATURE_NAMES = ("share of pairs", "share of triples", "pairs", "triples", "joined to the question")
MIN_WORD_COSINE = 0.3  # words with a lower cosine count as unrelated
# Sentinel positions, for a word with no earlier or no later occurrence.
NO_PREVIOUS_POSITION = -1e4
NO_NEXT_POSITION = 1e7
INVERSE_TEMPERATURE = 10
ARGMAX_INVERSE_TEMPERATURE = 30
PROXIMITY_INVERSE_TEMPERATURE = 12
EPSILON = 1e-6

type Features = dict[str, Tensor]  # by name, each (b, c)


def prefix_feature_names(prefix: str, features: Features) -> Features:
    """Return `features` with `prefix` prepended to each name."""
    return {f"{prefix}: {name}": value for name, value in features.items()}


def compute_cosine_features(question: Tensor, choice: Tensor) -> Features:
    """Pool the cosines of the question (b, 1, n) and of the choices (b, c, n) over the story's positions."""
    soft_attention = (INVERSE_TEMPERATURE * question).softmax(-1)
    hard_attention = (ARGMAX_INVERSE_TEMPERATURE * question).softmax(-1)
    return {
        "best place for the choice": choice.amax(-1),
        "best place for question and choice": (question + choice).amax(-1),
        "good places for question and choice": (INVERSE_TEMPERATURE * (question + choice)).logsumexp(-1),
        "the choice at the question's good places": (soft_attention * choice).sum(-1),
        "the choice at the question's best place": (hard_attention * choice).sum(-1),
    }


class LexicalMatch:
    """A batch of questions matched against one story. Each question's features are independent of the others."""

    def __init__(self, story: StoryIndex, questions: Sequence[Question], choice_count: int) -> None:
        self.story = story
        texts = tokenize_questions(questions, choice_count)
        self.text_groups = list(batched(texts, 1 + choice_count, strict=True))  # a question, then its choices
        words = list(dict.fromkeys(chain.from_iterable(texts))) or ["-"]  # reductions need at least one column

        bags, is_in_question, is_proper_noun = self._build_bags(questions, words)
        self.question_bags = bags[:, :1]  # (b, 1, w)
        self.choice_bags = bags[:, 1:]  # (b, c, w)
        self.word_class_masks = {"names": is_proper_noun, "other words": 1 - is_proper_noun}
        self.novel_bags = self.choice_bags * (1 - is_in_question)  # (b, c, w): without the question's stems
        self.nonempty_choice_count = self.choice_bags.amax(-1, keepdim=True).sum(1, keepdim=True).clamp(min=1)
        other_choice_count = self.novel_bags.sum(1, keepdim=True) - 1  # (b, 1, w): other choices with the word
        self.discriminative_bags = self.novel_bags * (1 - other_choice_count / self.nonempty_choice_count)

        self.raw_vectors = torch.from_numpy(story.encoder.get_vectors(words))  # (w, d)
        self.unit_vectors = normalize(self.raw_vectors)
        self.sif_weights = torch.from_numpy(story.encoder.get_sif_weights(words))  # (w,)

        stems = list(map(story.stem_word, words))
        positions = [story.stem_positions.get(stem, []) for stem in stems]
        self.story_counts = torch.tensor(list(map(len, positions)), dtype=torch.float32)  # (w,)
        corpus_counts = torch.tensor([story.corpus_counts[stem] for stem in stems], dtype=torch.float32)
        self.background_counts = (corpus_counts - self.story_counts).clamp(min=0)  # (w,): in all other stories
        # One entry per occurrence of a word in the story.
        self.occurrence_words = torch.repeat_interleave(self.story_counts.long())
        self.occurrence_positions = torch.tensor(list(chain.from_iterable(positions)), dtype=torch.long)

        self.is_in_line = torch.zeros(len(words), story.line_count, dtype=torch.bool)  # (w, n)
        self.is_in_line[self.occurrence_words, story.token_lines[self.occurrence_positions]] = True
        self.line_distances = _compute_distances(self.is_in_line)  # (w, n)
        idf = compute_normalized_idf(self.is_in_line.sum(1).float().numpy(), story.line_count)
        self.term_weights = torch.from_numpy(idf) * self.sif_weights.sqrt()  # (w,)

    def compute_features(self, by_vectors: bool) -> Features:
        """Return all features. `by_vectors` adds those that score a choice by word vectors, without the story."""
        features = prefix_feature_names("choice", self._compute_choice_features())
        features |= prefix_feature_names("whole story", self._compute_frequency_features())
        features |= prefix_feature_names("phrases", self._compute_ngram_features())
        features |= prefix_feature_names("mean vectors", self._compute_mean_vector_features())
        if by_vectors:
            features |= prefix_feature_names("word vectors", self._compute_word_vector_features())
        for name, proximity in self._iterate_proximities():
            features |= prefix_feature_names(name, self._compute_cooccurrence_features(proximity))
        return features

    def compute_line_relevance(self, choice_indices: Tensor | None = None) -> Tensor:
        """Return a distribution (b, n) over the lines, by proximity to the words of each question.

        `choice_indices` (b,) adds the words of one choice per question, at half the weight.
        """
        weights = self.term_weights * (self.story_counts > 0)
        query = 2 * _normalize_sum(self.question_bags * weights)[:, 0]  # (b, w)
        if choice_indices is not None:
            query = query + _normalize_sum(self.novel_bags * weights)[torch.arange(len(query)), choice_indices]
        proximity = self.is_in_line + self._compute_medium_proximity() / 2
        return (INVERSE_TEMPERATURE * query @ proximity).softmax(-1)

    def _build_bags(self, questions: Sequence[Question], words: Sequence[str]) -> tuple[Tensor, Tensor, Tensor]:
        """Return binary bags (b, 1 + c, w), and masks (b, 1, w) of the question's stems and of proper nouns."""
        columns = {word: index for index, word in enumerate(words)}
        bags = np.zeros((len(questions), len(self.text_groups[0]), len(words)), np.float32)
        is_in_question = np.zeros((len(questions), 1, len(words)), np.float32)
        is_proper_noun = np.zeros_like(is_in_question)
        for row, (question, texts) in enumerate(zip(questions, self.text_groups, strict=True)):
            for text_index, text in enumerate(texts):
                bags[row, text_index, [columns[word] for word in text]] = 1
            question_stems = set(map(self.story.stem_word, texts[0]))
            capitalized = find_capitalized_words("\n".join([question.text, *question.choices]))
            for word in set(chain.from_iterable(texts)):
                is_in_question[row, 0, columns[word]] = self.story.stem_word(word) in question_stems
                is_proper_noun[row, 0, columns[word]] = word in capitalized or word in self.story.proper_nouns
        return torch.from_numpy(bags), torch.from_numpy(is_in_question), torch.from_numpy(is_proper_noun)

    def _compute_medium_proximity(self) -> Tensor:
        """Return each word's proximity (w, n) to each line, at the medium decay length."""
        return torch.exp(-self.line_distances / LINE_DECAY_LENGTHS[self.story.source][1])

    def _compute_choice_features(self) -> Features:
        """Return the features that use neither the story's text nor word vectors."""
        novel = self.novel_bags
        is_proper_noun = self.word_class_masks["names"]
        log_lengths = [[math.log1p(sum(map(len, choice))) for choice in texts[1:]] for texts in self.text_groups]
        return {
            "words": self.choice_bags.sum(-1).log1p(),
            "new words": novel.sum(-1).log1p(),
            "summed rarity": (novel @ self.sif_weights).log1p(),
            "mean rarity": _normalize_sum(novel) @ self.sif_weights,
            "words of the question": (self.choice_bags - novel) @ self.sif_weights,
            "letters": torch.tensor(log_lengths),
            "share of names": (_normalize_sum(novel * self.sif_weights) * is_proper_noun).sum(-1),
            "names": (novel * is_proper_noun).sum(-1),
            **self._compare_choices(self.choice_bags * self.sif_weights),
            "words shared with other choices": (_normalize_sum(novel) * novel.sum(1, keepdim=True)).sum(-1),
        }

    def _compare_choices(self, choice_vectors: Tensor) -> Features:
        """Return each choice's mean and maximum cosine with the others. Distractors often vary the correct answer."""
        unit_vectors = normalize(choice_vectors, dim=-1)
        cosines = unit_vectors @ unit_vectors.mT * (1 - torch.eye(choice_vectors.shape[1]))  # (b, c, c)
        return {
            "like the other choices": cosines.sum(-1) / self.nonempty_choice_count[..., 0],
            "like one other": cosines.amax(-1),
        }

    def _compute_word_vector_features(self) -> Features:
        """Return the features that compare a choice with its question and the other choices by word vectors."""
        question = self.question_bags * self.sif_weights  # (b, 1, w)
        choice = self.novel_bags * self.sif_weights  # (b, c, w)
        word_cosines = self.unit_vectors @ self.unit_vectors.T  # (w, w)
        max_cosines = torch.zeros_like(question)  # each word's highest weighted cosine with a question word
        for row, weights in enumerate(question[:, 0]):
            is_present = weights > 0
            if is_present.any():
                max_cosines[row, 0] = (word_cosines[is_present] * weights[is_present, None]).amax(0)
        mean_cosines = _normalize_sum(question) @ word_cosines  # (b, 1, w)
        is_unknown = self.background_counts + self.story_counts == 0
        choice_vectors = choice @ self.unit_vectors  # (b, c, d)
        raw_cosine = torch.cosine_similarity(question @ self.raw_vectors, choice @ self.raw_vectors, dim=-1)
        unit_cosine = torch.cosine_similarity(question @ self.unit_vectors, choice_vectors, dim=-1)
        return {
            "share of unknown words": _normalize_sum(self.novel_bags) @ is_unknown.float(),
            **self._compare_choices(choice_vectors),
            "like the question": raw_cosine,
            "like the question, at length 1": unit_cosine,
            "nearest word of the question, mean": (_normalize_sum(choice) * max_cosines).sum(-1),
            "nearest word of the question, best": (choice * max_cosines).amax(-1),
            "all words of the question, mean": (_normalize_sum(choice) * mean_cosines).sum(-1),
        }

    def _compute_frequency_features(self) -> Features:
        """Return features of the choice's word counts in the story, absolute and relative to other stories."""
        token_count = len(self.story.tokens)
        corpus_size = max(token_count, int(self.story.encoder.counts.sum()))
        expected_counts = (self.background_counts + 0.5) * token_count / corpus_size
        log_ratio = ((self.story_counts + 0.5) / (expected_counts + 0.5)).log()
        is_present = (self.story_counts > 0).float()
        statistics = {
            "commoner than in other stories": log_ratio.clamp(min=0),
            "rarer than in other stories": log_ratio.clamp(max=0),
            "present": is_present,
            "absent": 1 - is_present,
            "frequent": self.story_counts.log1p(),
        }
        weighted_bags = self.discriminative_bags * self.sif_weights
        aggregations = {"count": self.discriminative_bags, "share": _normalize_sum(weighted_bags)}
        features = {}
        for (name, values), (word_class, mask) in product(statistics.items(), self.word_class_masks.items()):
            for aggregation, bags in aggregations.items():
                features[f"{aggregation} of {word_class} {name}"] = (bags * mask * values).sum(-1)
        for name, (min_count, end_count) in FREQUENCY_BINS.items():
            is_in_bin = (self.story_counts >= min_count) & (self.story_counts < end_count)
            for word_class, mask in self.word_class_masks.items():
                features[f"{word_class} used {name}"] = (weighted_bags * is_in_bin * mask).sum(-1).log1p()
        return features

    def _compute_mean_vector_features(self) -> Features:
        """Return cosines of mean word vectors with the whole story, and with sliding windows of its lines."""
        line_embeddings = self.story.line_embeddings  # (n, d)
        story_vector = normalize(line_embeddings.sum(0), dim=0)  # (d,)
        choice_weights = self.discriminative_bags * self.sif_weights
        question = normalize((self.question_bags * self.sif_weights) @ self.unit_vectors, dim=-1)  # (b, 1, d)
        choice = normalize(choice_weights @ self.unit_vectors, dim=-1)  # (b, c, d)
        word_cosines = self.unit_vectors @ story_vector  # (w,)
        features = {"like the story": choice @ story_vector}
        for name, mask in (("present", self.story_counts > 0), ("absent", self.story_counts == 0)):
            features[f"{name} words like the story"] = _normalize_sum(choice_weights) @ (word_cosines * mask)
        for radius in self._get_window_radii():
            height = 2 * radius + 1
            windows = normalize(avg_pool1d(line_embeddings.T, height, stride=1, padding=radius), dim=0)  # (d, n)
            features |= prefix_feature_names(
                f"{height} lines", compute_cosine_features(question @ windows, choice @ windows)
            )
        return features

    def _get_window_radii(self) -> list[int]:
        """Return the short and medium decay lengths, rounded to whole lines."""
        return [round(length) for length in LINE_DECAY_LENGTHS[self.story.source][:2]]

    def _compute_ngram_features(self) -> Features:
        """Return features of the choice's n-grams in the story, weighted by their lines' relevance to the question."""
        line_scores = _normalize_sum(self.question_bags * self.term_weights)[:, 0] @ self._compute_medium_proximity()
        relevance = (line_scores / (line_scores.amax(1, keepdim=True) + EPSILON)).numpy()  # (b, n)
        values = np.zeros((len(NGRAM_FEATURE_NAMES), *self.choice_bags.shape[:2]), np.float32)
        for row, texts in enumerate(self.text_groups):
            question, *choices = (list(map(self.story.stem_word, text)) for text in texts)
            for choice_index, choice in enumerate(choices):
                if not choice:
                    continue
                # Bigrams of a question word directly before or after the choice.
                boundary_bigrams = [*product(question, choice[:1]), *product(choice[-1:], question)]
                bigram_score = sum(self._score_ngrams(list_ngrams(choice, 2), relevance[row]))
                trigram_score = sum(self._score_ngrams(list_ngrams(choice, 3), relevance[row]))
                values[:, row, choice_index] = (
                    bigram_score / max(1, len(choice) - 1),
                    trigram_score / max(1, len(choice) - 2),
                    math.log1p(bigram_score),
                    math.log1p(trigram_score),
                    max(self._score_ngrams(boundary_bigrams, relevance[row]), default=0),
                )
        return dict(zip(NGRAM_FEATURE_NAMES, torch.from_numpy(values), strict=True))

    def _score_ngrams(self, ngrams: Iterable[Ngram], line_relevance: np.ndarray) -> list[float]:
        """Return, for each n-gram that the story contains, the highest `line_relevance` among its lines."""
        ngram_lines = self.story.ngram_lines
        return [line_relevance[ngram_lines[ngram]].max() for ngram in ngrams if ngram in ngram_lines]

    def _iterate_proximities(self) -> Iterator[tuple[str, Tensor]]:
        """Yield named matrices (w, n) of each word's proximity to each position, in [0, 1]."""
        story = self.story
        for decay_length in LINE_DECAY_LENGTHS[story.source]:
            yield f"stems within {decay_length:g} lines", _compute_proximity(self.line_distances, decay_length)

        cosines = story.unit_vectors @ self.unit_vectors.T  # (story words, w)
        word_similarity = ((cosines - MIN_WORD_COSINE) / (1 - MIN_WORD_COSINE)).clamp_(min=0)
        line_similarity = embedding_bag(story.tokens, word_similarity, story.line_offsets, mode="max").T  # (w, n)
        line_similarity = torch.maximum(line_similarity, self.is_in_line)
        for radius in self._get_window_radii():
            window_similarity = max_pool1d(line_similarity, 2 * radius + 1, stride=1, padding=radius)
            yield f"like words within {radius} lines", window_similarity

        if story.source == "plot":
            is_at_token = torch.zeros(len(self.unit_vectors), len(story.tokens), dtype=torch.bool)
            is_at_token[self.occurrence_words, self.occurrence_positions] = True
            token_distances = _compute_distances(is_at_token)
            for decay_length in TOKEN_DECAY_LENGTHS:
                yield f"stems within {decay_length:g} words", _compute_proximity(token_distances, decay_length)

    def _compute_cooccurrence_features(self, proximity: Tensor) -> Features:
        """Return features of how closely the question's and the choice's words co-occur under `proximity` (w, n)."""
        question_weights = self.question_bags * self.term_weights  # (b, 1, w)
        choice_weights = self.novel_bags * self.term_weights  # (b, c, w)
        discriminative_weights = self.discriminative_bags * self.term_weights  # (b, c, w)
        question_distribution = _normalize_sum(question_weights)
        discriminative_distribution = _normalize_sum(discriminative_weights)

        question_scores = question_distribution @ proximity  # (b, 1, n)
        choice_scores = _normalize_sum(choice_weights) @ proximity  # (b, c, n)
        discriminative_scores = discriminative_distribution @ proximity  # (b, c, n)
        question_mass = question_scores * question_weights.sum(-1, keepdim=True)
        choice_mass = choice_scores * choice_weights.sum(-1, keepdim=True)
        standardized = normalize(proximity - proximity.mean(1, keepdim=True))
        question_correlation = question_distribution @ standardized @ standardized.T  # (b, 1, w)
        joint_logits = INVERSE_TEMPERATURE * (question_scores + discriminative_scores / 2)
        features = {
            "best place, by sum": (question_scores + choice_scores).amax(-1),
            "best place, by product": (question_scores * discriminative_scores).amax(-1),
            "good places": joint_logits.logsumexp(-1),
            "most words in one place": (question_mass + choice_mass).amax(-1).log1p(),
            "occur with the question's": (discriminative_distribution * question_correlation).sum(-1),
        }
        question_attention = (PROXIMITY_INVERSE_TEMPERATURE * question_scores).softmax(-1)
        attended_proximity = question_attention @ proximity.T  # (b, 1, w)
        for word_class, mask in self.word_class_masks.items():
            fraction = (discriminative_distribution * mask * attended_proximity).sum(-1)
            features[f"share of {word_class} by the question"] = fraction
        for word_class, mask in self.word_class_masks.items():
            total = (discriminative_weights * mask * attended_proximity).sum(-1)
            features[f"count of {word_class} by the question"] = total.log1p()
        return features


def _normalize_sum(weights: Tensor) -> Tensor:
    """Scale the last axis to sum to 1. An all-zero row stays zero."""
    return weights / (weights.sum(-1, keepdim=True) + EPSILON)


def _compute_distances(is_present: Tensor) -> Tensor:
    """Return (w, n): the distance from each position to the word's nearest occurrence in `is_present` (w, n)."""
    positions = torch.arange(is_present.shape[1], dtype=torch.float32)
    previous_positions = torch.where(is_present, positions, NO_PREVIOUS_POSITION).cummax(1).values
    next_positions = torch.where(is_present, positions, NO_NEXT_POSITION).flip(1).cummin(1).values.flip(1)
    return torch.minimum(positions - previous_positions, next_positions - positions)


def _compute_proximity(distances: Tensor, decay_length: float) -> Tensor:
    return torch.exp(-distances.clamp(max=MAX_DECAY_EXPONENT * decay_length) / decay_length)
