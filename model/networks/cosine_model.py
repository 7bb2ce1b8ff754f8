"""The base of the default RWMN and DMN+: a memory of cosine similarities, per-choice features and video logits.

Shapes: b questions, c choices, m memory slots, f similarity features.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from model.base import Loss, Recipe
from model.data.batching import Batch
from model.data.corpus import Columns, Corpus
from model.features.keyframes import LINE_RELEVANCE_INVERSE_TEMPERATURE
from model.features.slots import CHOICE_FEATURE_COUNT
from model.networks.similarity_model import LEARNING_RATE_MULTIPLIER, SimilarityModel, encode_queries, scale_recipe
from model.networks.video_projection import VideoProjection
from pipeline.records import Question


class CosineModel(SimilarityModel):
    """A subclass implements `build_memory`, `score_choices` and `map_attention_to_slots`."""

    @classmethod
    def configure(cls, corpus: Corpus, movies: Sequence[str], recipe: str) -> dict[str, Any]:
        video_widths = []
        if corpus.has_fused_rows:
            fused_width = corpus.rows(None).shape[1]
            visual_width = corpus.cache.read_fused(movies[0], "visual").shape[1]
            video_widths = [fused_width, visual_width, corpus.cache.encoder(corpus.source).width]
        return super().configure(corpus, movies, recipe) | {"video_widths": video_widths}

    @classmethod
    def get_default_recipe(cls, settings: dict[str, Any]) -> Recipe:
        return scale_recipe(settings["question_count"], bool(settings["video_widths"] or settings["pictures"]))

    def __init__(self, video_widths: list[int], **settings: Any) -> None:
        super().__init__(**settings)
        self.video_projection = VideoProjection(*video_widths) if video_widths else None

    def build_memory(self, similarity: Tensor) -> Columns:
        """Return the two arguments of `score_choices`, from `similarity` (b, c, m, 3f)."""
        raise NotImplementedError

    def score_choices(self, memory: Tensor, valid_slots: Any, /) -> tuple[Tensor, Tensor]:
        """Return the scores (b, c), on the scale of a cosine, and the attention (b, c, passes, positions).

        `valid_slots` distinguishes the slots of `memory` from its padding, as a mask or as counts.
        """
        raise NotImplementedError

    def map_attention_to_slots(self, attention: Tensor, similarity: Tensor, choice_index: int) -> Tensor:
        """Convert one choice's `attention` (passes, positions) to (passes, m)."""
        raise NotImplementedError

    def read_questions(self, corpus: Corpus, key: str | None, questions: Sequence[Question]) -> Columns:
        slots = self.load_slots(corpus, key)
        queries = encode_queries(slots, questions)
        similarity = self.compute_similarity(corpus, key, slots, queries, questions)
        choice_features = self.compute_choice_features(corpus, key, slots, queries, questions)
        columns = (choice_features, *self.build_memory(similarity))
        if not self.video_projection:
            return columns
        line_relevance = slots.compute_line_coverage(queries, 1)[:, 0]  # (b, lines)
        return *columns, *self.video_projection.read_inputs(corpus, key, questions, line_relevance)

    def forward(
        self, story: Tensor, choice_features: Tensor, memory: Tensor, valid_slots: Any, *video_inputs: Tensor
    ) -> Tensor:
        scores, _ = self.score_choices(memory, valid_slots)  # (b, c)
        logits = self.compute_fixed_logits(scores, choice_features)
        if self.video_projection:
            logits = logits + self.video_projection(*video_inputs)
        return logits  # (b, c)

    def compute_loss(self, batch: Batch, label_smoothing: float = 0.0) -> Loss:
        loss = super().compute_loss(batch, label_smoothing)
        if not self.video_projection:
            return loss
        _choice_features, _memory, _valid_slots, *video_inputs = batch.inputs
        return Loss(loss.cross_entropy, self.video_projection.compute_loss(batch.targets, *video_inputs))

    def attention(self, corpus: Corpus, key: str, question: Question) -> Tensor:
        choice_index = self.predict_choice(corpus, key, question) if question.choices else 0
        question = replace(question, choices=question.choices or [""])
        slots = self.load_slots(corpus, key)
        queries = encode_queries(slots, [question])
        similarity = self.compute_similarity(corpus, key, slots, queries, [question])
        _, attention = self.score_choices(*self.build_memory(similarity))
        slot_attention = self.map_attention_to_slots(attention[0, choice_index], similarity, choice_index)
        coverage = slots.compute_line_coverage(queries)[0]  # (1 + c, lines)
        question_coverage = coverage[0]
        text_attention = slots.map_attention_to_lines(slot_attention, question_coverage + coverage[1 + choice_index])
        # Video features are pooled at the lines that match the question.
        video_logits = LINE_RELEVANCE_INVERSE_TEMPERATURE * normalize(question_coverage, p=torch.inf, dim=0)
        return text_attention.lerp(video_logits.softmax(0), self._compute_video_weight())  # (passes, lines)

    def get_learned_scalars(self) -> dict[str, float]:
        if not self.video_projection:
            return {}
        return {"trust in footage": max(0.0, self.video_projection.gate.item())}

    def _compute_video_weight(self) -> float:
        """Return how much the logits depend on video and keyframes, clamped to [0, 1]."""
        weight = LEARNING_RATE_MULTIPLIER * self.choice_weights[CHOICE_FEATURE_COUNT:].sum().item()
        if self.video_projection:
            weight += self.video_projection.gate.item()
        return min(max(weight, 0.0), 1.0)
