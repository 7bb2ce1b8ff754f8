"""The base of every network whose memory includes fixed similarities of the story's slots to a question.

Shapes: b questions, c choices, m memory slots, f similarity features.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from model.base import Model, Recipe
from model.data.corpus import Corpus, tokenize_questions
from model.features.keyframes import POOLING_MODES, KeyframePooling, get_image_text_digest, pool_keyframes
from model.features.sentence_embeddings import load_sentence_embeddings
from model.features.slots import (
    CHOICE_FEATURE_COUNT,
    LEXICAL_FEATURE_COUNT,
    SENTENCE_FEATURE_COUNT,
    Queries,
    SlotMemory,
    compute_window_geometry,
)
from model.features.stems import detect_language
from model.networks.ops.convolution import apply_narrow_convolution
from pipeline.records import Question

# A layer is [height, stride, channels]. One line of a plot synopsis covers several lines of dialogue.
SHORT_STORY_WRITE = [9, 1, 3]
LONG_STORY_WRITE = [41, 8, 3]
MAX_SHORT_STORY_LINES = 200
STORY_SAMPLE_SIZE = 100  # the most stories that are read to estimate the median length

SIMILARITY_GROUP_COUNT = 3  # similarity to the question, similarity to the choice, and their product
INVERSE_TEMPERATURE = 40.0  # of the attention, whose logits are means of cosines
INITIAL_LOGIT_SCALE = 5.0
INITIAL_OFFSET_STD = 0.1
LEARNING_RATE_MULTIPLIER = 3.0  # for `log_scale` and `choice_weights`, whose optima are far from their initial values
KEYFRAME_FEATURE_SCALE = 10.0

RECIPE = Recipe(learning_rate=0.03, batch=48, epochs=8, patience=3, ema_decay=0.9)
# Above this many training questions, the learning rate is inversely proportional to the steps per epoch.
REFERENCE_QUESTION_COUNT = 1500
VIDEO_EPOCHS = 40
VIDEO_PATIENCE = 10


class SimilarityLayer(nn.Module):
    """A convolution along the slots and a ReLU, parameterized as an offset from average pooling."""

    def __init__(self, input_channels: int, height: int, stride: int, output_channels: int) -> None:
        super().__init__()
        self.height = height
        self.stride = stride
        self.weight_offset = nn.Parameter(INITIAL_OFFSET_STD * torch.randn(height, output_channels, input_channels))

    @property
    def kernel(self) -> Tensor:
        """(height, output channels, input channels). A zero offset averages the channels and slots of one stride."""
        top_padding = (self.height - 1) // 2
        window = pad(self.weight_offset.new_ones(self.stride), (top_padding, self.height))[: self.height, None, None]
        input_channels = self.weight_offset.shape[2]
        return (window / window.sum() + self.weight_offset) / input_channels

    def forward(self, cells: Tensor) -> Tensor:
        """Map (b, c, slots, input channels) to (b, c, ceil(slots / stride), output channels)."""
        return apply_narrow_convolution(cells, self.kernel, self.stride).relu()


class SimilarityModel(Model):
    recipes = {"default": RECIPE}
    shares_batches = True
    forward_only = ("question_count",)

    @classmethod
    def configure(cls, corpus: Corpus, movies: Sequence[str], recipe: str) -> dict[str, Any]:
        sampled_keys = movies[:: 1 + len(movies) // STORY_SAMPLE_SIZE]
        line_count = median(sum(1 for line in corpus.story(key).lines if line) for key in sampled_keys)
        return {
            "write": [SHORT_STORY_WRITE if line_count <= MAX_SHORT_STORY_LINES else LONG_STORY_WRITE],
            "stemmer": detect_language(corpus, movies),
            "encoder": corpus.cache.settings.encoder,
            "pictures": get_image_text_digest(corpus),
            "question_count": sum(len(corpus.questions[key]) for key in movies),
        }

    @classmethod
    def get_recipe(cls, name: str, settings: dict[str, Any]) -> Recipe:
        if cls.recipes[name] is not RECIPE:  # a subclass's recipe is used unchanged
            return cls.recipes[name]
        return cls.get_default_recipe(settings)

    @classmethod
    def get_default_recipe(cls, settings: dict[str, Any]) -> Recipe:
        raise NotImplementedError

    def __init__(
        self, write: list[list[int]], stemmer: str, encoder: str | None, pictures: str | None, question_count: int = 0
    ) -> None:
        """`pictures` is the image–text model's digest. `question_count` affects only the learning rates."""
        super().__init__()
        self.write_layers = write
        self.stemmer = stemmer
        self.encoder = encoder
        self.image_text_digest = pictures
        self.question_count = question_count
        window_heights, _ = compute_window_geometry(write)
        features_per_window = LEXICAL_FEATURE_COUNT + (SENTENCE_FEATURE_COUNT if encoder else 0)
        self.similarity_count = features_per_window * len(window_heights)  # f
        keyframe_feature_count = len(POOLING_MODES) if pictures else 0
        self.log_scale = nn.Parameter(torch.zeros(()))
        self.choice_weights = nn.Parameter(torch.zeros(CHOICE_FEATURE_COUNT + keyframe_feature_count))

    def compute_fixed_logits(self, scores: Tensor, choice_features: Tensor) -> Tensor:
        """Return the logits (b, c) of `scores` (b, c), which are on the scale of a cosine, and of the features."""
        logits = INITIAL_LOGIT_SCALE * (LEARNING_RATE_MULTIPLIER * self.log_scale).exp() * scores
        return logits + LEARNING_RATE_MULTIPLIER * (choice_features * self.choice_weights).sum(2)

    def load_slots(self, corpus: Corpus, key: str | None) -> SlotMemory:
        def build_slots() -> SlotMemory:
            lines = corpus.story(key).lines
            return SlotMemory(lines, corpus.cache.encoder(corpus.source), self.stemmer, self.write_layers)

        return corpus.get_latest(("slots", key, self.stemmer, str(self.write_layers)), build_slots)

    def compute_similarity(
        self, corpus: Corpus, key: str | None, slots: SlotMemory, queries: Queries, questions: Sequence[Question]
    ) -> Tensor:
        """Return the similarity (b, c, m, 3f) of each of the `slots` to `queries`, which encode `questions`."""
        sentence_embeddings = load_sentence_embeddings(corpus, key, corpus.source, questions) if self.encoder else ()
        return slots.compute_similarity(queries, sentence_embeddings)

    def compute_choice_features(
        self, corpus: Corpus, key: str | None, slots: SlotMemory, queries: Queries, questions: Sequence[Question]
    ) -> Tensor:
        """Return (b, c, features): the features that depend on no slot, followed by those of the keyframes."""
        if not self.image_text_digest:
            return queries.choice_features
        keyframes = self._pool_keyframes(corpus, key, slots, queries, questions)
        return torch.cat([queries.choice_features, KEYFRAME_FEATURE_SCALE * keyframes.similarity], 2)

    def get_keyframe_attention(self, corpus: Corpus, key: str, question: Question) -> Tensor | None:
        if not self.image_text_digest:
            return None
        slots = self.load_slots(corpus, key)
        keyframes = self._pool_keyframes(corpus, key, slots, encode_queries(slots, [question]), [question])
        choice_index = self.predict_choice(corpus, key, question)
        return keyframes.mix_attention(choice_index, self.choice_weights[CHOICE_FEATURE_COUNT:])

    def _pool_keyframes(
        self, corpus: Corpus, key: str | None, slots: SlotMemory, queries: Queries, questions: Sequence[Question]
    ) -> KeyframePooling:
        line_relevance = slots.compute_line_coverage(queries, 1)[:, 0]  # (b, lines)
        return pool_keyframes(corpus, key, questions, line_relevance, str(self.image_text_digest))


def encode_queries(slots: SlotMemory, questions: Sequence[Question]) -> Queries:
    return slots.encode_queries(tokenize_questions(questions), len(questions))


def scale_recipe(question_count: int, has_video: bool) -> Recipe:
    """Return the recipe for the few parameters that weight the fixed similarities."""
    recipe = replace(RECIPE, learning_rate=RECIPE.learning_rate * min(1, REFERENCE_QUESTION_COUNT / question_count))
    return replace(recipe, epochs=VIDEO_EPOCHS, patience=VIDEO_PATIENCE) if has_video else recipe
