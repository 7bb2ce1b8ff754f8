"""A linear model over features of how each choice, with its question, matches the story.

Shapes: b questions, c choices, f features.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from model.base import Loss, Model, Recipe
from model.data.batching import Batch
from model.data.corpus import Corpus, get_choice_mask
from model.features.keyframes import POOLING_MODES, get_image_text_digest, pool_keyframes
from model.features.matching import Features, LexicalMatch, compute_cosine_features, prefix_feature_names
from model.features.sentence_embeddings import load_sentence_embeddings
from model.features.stems import detect_language
from model.features.story_index import StoryIndex
from pipeline.records import Question

# Memory use is proportional to question tokens times story tokens, so longer stories get smaller chunks.
MAX_CHUNK_QUESTIONS = 64  # questions per chunk, for a story of up to `REFERENCE_TOKEN_COUNT` tokens
REFERENCE_TOKEN_COUNT = 20_000

# L2 coefficients, relative to the loss summed over all training questions.
FEATURE_L2 = 40.0
VIDEO_L2 = 0.1
VIDEO_RANK = 16
INITIAL_VIDEO_WEIGHT_STD = 0.3
VARIANCE_SMOOTHING = 0.05  # the fraction of a feature's overall variance that is added to its per-question variance
EPSILON = 1e-6


class Matcher(Model):
    """A choice's logit is a weighted sum of its features, plus a low-rank video–choice term if `video_widths` is set.

    `uses_word_vectors` has a key for each story source. `features` is the number of features, and `pictures` is the
    image–text model's digest.
    """

    mean_square: Tensor
    batch_count: Tensor
    shares_batches = True  # a movie may have only one or two questions, whose gradient is too noisy
    forward_only = ("question_count",)
    recipes = {"default": Recipe(learning_rate=3e-3, epochs=40, patience=5, ema_decay=0.95)}

    @classmethod
    def configure(cls, corpus: Corpus, movies: Sequence[str], recipe: str) -> dict[str, Any]:
        # Word vectors trained on the story's source leak the story into the question-only control, and do not
        # generalize to a movie that is added later.
        get_vectors_name = corpus.cache.settings.get_vectors_name
        uses_word_vectors = {
            source: source == "plot" or get_vectors_name(source) != source for source in corpus.sources
        }
        feature_settings: dict[str, Any] = {
            "uses_word_vectors": uses_word_vectors,
            "encoder": corpus.cache.settings.encoder,
            "stemmer": detect_language(corpus, movies),
            "pictures": get_image_text_digest(corpus),
        }
        sample_questions = corpus.questions[movies[0]][:1]
        feature_names, _ = Matcher(**feature_settings)._compute_features(corpus, None, sample_questions)
        video_widths = []
        # Given keyframe features, a projection of the subshots only adds overfitting.
        if corpus.has_fused_rows and not feature_settings["pictures"]:
            visual_width = corpus.cache.read_fused(movies[0], "visual").shape[1]
            video_widths = [visual_width, corpus.cache.encoder(corpus.source).width]
        return feature_settings | {
            "features": len(feature_names),
            "question_count": sum(len(corpus.questions[key]) for key in movies),
            "video_widths": video_widths,
        }

    def __init__(
        self,
        uses_word_vectors: dict[str, bool],
        encoder: str | None,
        features: int = 0,
        question_count: int = 0,
        video_widths: Sequence[int] = (),
        stemmer: str = "en",
        pictures: str | None = None,
    ) -> None:
        super().__init__()
        self.uses_word_vectors = uses_word_vectors
        self.encoder = encoder
        self.question_count = question_count
        self.stemmer = stemmer
        self.image_text_digest = pictures
        self.weight = nn.Parameter(torch.zeros(2, features))  # for the overall and the per-question standardization
        self.register_buffer("mean_square", torch.ones(features))  # a running mean over the training batches
        self.register_buffer("batch_count", torch.zeros(()))
        # One matrix for the subshots and one for the choices.
        self.video_projections: Any = nn.ParameterList(
            INITIAL_VIDEO_WEIGHT_STD * torch.randn(width, VIDEO_RANK) for width in video_widths
        )

    def read_questions(self, corpus: Corpus, key: str | None, questions: Sequence[Question]) -> tuple[Tensor, ...]:
        _, features = self._compute_features(corpus, key, questions)
        if not self.video_projections:
            return (features,)
        _, choices = corpus.encode_questions(questions, use_idf=True)
        return features, self._pool_subshots(corpus, key, questions), normalize(choices, dim=-1)

    def forward(self, story: Tensor, features: Tensor, *video_inputs: Tensor) -> Tensor:
        logits = self.compute_contributions(features).sum(2)  # (b, c)
        if not video_inputs:
            return logits
        video, choices = video_inputs  # (b, visual width), (b, c, word width)
        video_weight, text_weight = self.video_projections
        return logits + torch.linalg.vecdot((video @ video_weight)[:, None], choices @ text_weight)

    def compute_loss(self, batch: Batch, label_smoothing: float = 0.0) -> Loss:
        """Add the L2 penalty, scaled by the batch's fraction of the training questions."""
        loss = super().compute_loss(batch, label_smoothing)
        penalty = FEATURE_L2 * self.weight.square().sum()
        if self.video_projections:
            penalty = penalty + VIDEO_L2 * sum(matrix.square().sum() for matrix in self.video_projections)
        return Loss(loss.cross_entropy, penalty * len(batch.targets) / self.question_count)

    def compute_contributions(self, features: Tensor) -> Tensor:
        """Return each feature's term (b, c, f) of the logit. In training mode, also update `mean_square`."""
        question_mean_square = features.square().mean(1, keepdim=True)  # (b, 1, f)
        if self.training:
            self.batch_count += 1
            self.mean_square.lerp_(question_mean_square.mean((0, 1)), 1 / self.batch_count)
        overall_scale = (self.mean_square + EPSILON).rsqrt()  # (f,)
        question_scale = (question_mean_square + VARIANCE_SMOOTHING * self.mean_square + EPSILON).rsqrt()  # (b, 1, f)
        return features * (self.weight[0] * overall_scale + self.weight[1] * question_scale)

    def attention(self, corpus: Corpus, key: str, question: Question) -> Tensor:
        choice_indices = torch.tensor([self.predict_choice(corpus, key, question)]) if question.choices else None
        match: LexicalMatch = next(self._iterate_matches(corpus, key, corpus.source, [question]))
        return match.compute_line_relevance(choice_indices)

    def compute_feature_contributions(self, corpus: Corpus, key: str, question: Question) -> dict[str, float]:
        """Return each feature's contribution to the predicted choice's logit, in descending order."""
        names, features = self._compute_features(corpus, key, [question])
        contributions = self.compute_contributions(features)[0, self.predict_choice(corpus, key, question)]
        return dict(sorted(zip(names, contributions.tolist(), strict=True), key=lambda item: -item[1]))

    def get_keyframe_attention(self, corpus: Corpus, key: str, question: Question) -> Tensor | None:
        if not self.image_text_digest:
            return None
        line_relevance = self._compute_line_relevance(corpus, key, [question])
        keyframes = pool_keyframes(corpus, key, [question], line_relevance, self.image_text_digest)
        mode_weights = self.weight[:, -len(POOLING_MODES) :].sum(0)
        return keyframes.mix_attention(self.predict_choice(corpus, key, question), mode_weights)

    def _pool_subshots(self, corpus: Corpus, key: str | None, questions: Sequence[Question]) -> Tensor:
        """Return (b, visual width): the unit-length sum of the subshots, weighted by relevance. Zero without video."""
        if key:
            has_video = torch.from_numpy(corpus.cache.read_fused(key, "has_footage"))
            if has_video.any():
                subshots = normalize(torch.from_numpy(corpus.cache.read_fused(key, "visual"))[has_video])
                relevance = self._compute_line_relevance(corpus, key, questions)[:, has_video]
                return normalize(relevance @ (subshots - subshots.mean(0) / 2))
        return torch.zeros(len(questions), len(self.video_projections[0]))

    def _compute_line_relevance(self, corpus: Corpus, key: str | None, questions: Sequence[Question]) -> Tensor:
        """Return (b, lines): the relevance of each story line to each question."""
        return torch.cat(
            [match.compute_line_relevance() for match in self._iterate_matches(corpus, key, corpus.source, questions)]
        )

    def _iterate_matches(
        self, corpus: Corpus, key: str | None, source: str, questions: Sequence[Question]
    ) -> Iterator[LexicalMatch]:
        """Yield the lexical match of each chunk of `questions` with the story of `key` in `source`."""
        story_index = corpus.get_cached(
            ("index", key, source, self.stemmer),
            lambda: StoryIndex(corpus.story(key, source).lines, source, corpus.cache.encoder(source), self.stemmer),
            lambda index: index.nbytes,
        )
        choice_count = max(1, *(len(question.choices) for question in questions))
        token_count = max(REFERENCE_TOKEN_COUNT, len(story_index.tokens))
        chunk_size = max(1, MAX_CHUNK_QUESTIONS * REFERENCE_TOKEN_COUNT // token_count)
        for start in range(0, len(questions), chunk_size):
            yield LexicalMatch(story_index, questions[start : start + chunk_size], choice_count)

    def _compute_features(
        self, corpus: Corpus, key: str | None, questions: Sequence[Question]
    ) -> tuple[list[str], Tensor]:
        """Return the features' names, and their values (b, c, f) centered over each question's choices."""
        features: Features = {}
        for source, uses_word_vectors in self.uses_word_vectors.items():
            matches = self._iterate_matches(corpus, key, source, questions)
            chunks = [match.compute_features(uses_word_vectors) for match in matches]
            features |= prefix_feature_names(
                source, {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}
            )
        if self.encoder:
            for source in self.uses_word_vectors:
                features |= prefix_feature_names(
                    source, _compute_sentence_features(*load_sentence_embeddings(corpus, key, source, questions))
                )
        if self.image_text_digest:
            line_relevance = self._compute_line_relevance(corpus, key, questions)
            keyframes = pool_keyframes(corpus, key, questions, line_relevance, self.image_text_digest)
            features |= prefix_feature_names(
                "pictures", dict(zip(POOLING_MODES, keyframes.similarity.unbind(2), strict=True))
            )
        values = torch.stack(list(features.values()), 2)  # (b, c, f)
        mask = get_choice_mask(questions)[..., None]  # (b, c, 1)
        mean = (values * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)
        return list(features), (values - mean) * mask


def _compute_sentence_features(
    lines: Tensor, questions: Tensor, choices: Tensor, questions_with_choices: Tensor
) -> Features:
    """Return features of the sentence embeddings' cosines with each line, and with each pair of adjacent lines."""
    spans = {"1 line": lines, "2 lines": normalize(lines + lines.roll(1, 0))}
    queries = {"choice alone": choices, "choice after the question": questions_with_choices}
    features: Features = {}
    for span_name, span in spans.items():
        for query_name, query in queries.items():
            for name, values in compute_cosine_features(questions @ span.T, query @ span.T).items():
                features[f"sentence encoder: {span_name}, {query_name}: {name}"] = values
    return features
