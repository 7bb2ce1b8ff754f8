"""Stem embeddings, and the encoder of a question and its choices.

Shapes: s stories, b questions, c choices, t tokens, m slots, d embedding width, h context width, g gates.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, embedding, embedding_bag, normalize

from model.features.tokens import HASH_BUCKET_COUNT, TokenFeatures, Vocabulary
from model.networks.end_to_end.inputs import QuestionInputs, StoryInputs

CONTEXT_WIDTH = 24
DROPOUT = 0.1
WORD_VECTOR_FRACTION = 0.6  # of an initial stem embedding; the random rest keeps similar stems distinct
REPEATED_STEM_DISCOUNT = 0.7  # for a choice's stem that the question also has
SENTENCE_FRACTION = 0.7  # of a text's embedding, if the cache has a sentence encoder
MIN_GATE_WEIGHT = 0.05  # lets a gate select a stop word, such as "before"
GATE_SMOOTHING = 0.5
SUM_SCALE = 0.25  # brings a sum over a text to the scale of one token


class StemEmbedding(nn.Module):
    """A fixed vector plus a learned offset, so that weight decay returns a rare stem to its initial vector."""

    initial_vectors: Tensor

    def __init__(self, vocabulary_size: int, width: int) -> None:
        super().__init__()
        self.vocabulary_size = vocabulary_size
        self.register_buffer("initial_vectors", normalize(torch.randn(1 + vocabulary_size + HASH_BUCKET_COUNT, width)))
        # The last row is shared by all hashed stems.
        self.offsets = nn.Parameter(torch.zeros(2 + vocabulary_size, width))
        self.log_weights = nn.Parameter(torch.zeros(2 + vocabulary_size, 1))

    def initialize_weights(self, vocabulary: Vocabulary) -> None:
        """Add the principal components of the cache's word vectors to the random vectors."""
        word_vectors = vocabulary.average_word_vectors()
        vectors = self.initial_vectors[1 : 1 + self.vocabulary_size]
        components = compute_principal_axes(word_vectors, vectors.shape[1])
        vectors.copy_(normalize(vectors.lerp(normalize(word_vectors @ components.T), WORD_VECTOR_FRACTION)))

    def get_learned_ids(self, ids: Tensor) -> Tensor:
        return ids.clamp(max=1 + self.vocabulary_size)

    def forward(self, ids: Tensor) -> Tensor:
        return embedding(ids, self.initial_vectors) + embedding(self.get_learned_ids(ids), self.offsets)

    def embed_slots(self, stories: StoryInputs) -> Tensor:
        """Return (s, m, d): the weighted sum of each slot's stem embeddings."""
        story_count, entry_count = stories.stem_ids.shape
        ids = stories.stem_ids.flatten().long()
        learned_ids = self.get_learned_ids(ids)
        weights = stories.stem_weights.flatten() * embedding(learned_ids, self.log_weights)[:, 0].exp()
        story_offsets = entry_count * torch.arange(story_count, device=ids.device)[:, None]
        bag_offsets = (story_offsets + stories.bag_sizes.cumsum(1) - stories.bag_sizes).flatten()
        sums = embedding_bag(ids, self.initial_vectors, bag_offsets, mode="sum", per_sample_weights=weights)
        sums = sums + embedding_bag(learned_ids, self.offsets, bag_offsets, mode="sum", per_sample_weights=weights)
        return sums.unflatten(0, (story_count, -1))


class EncodedTexts(NamedTuple):
    """A question, at index 0 of the second axis, and its choices."""

    embeddings: Tensor  # (b, 1 + c, d), unit length, in the space of the memory
    summaries: Tensor  # (b, 1 + c, h): from the sum of the tokens' context vectors
    gates: Tensor  # (b, 1 + c, g, t): several weightings of each text's tokens

    @property
    def question(self) -> Tensor:
        return self.embeddings[:, :1]

    @property
    def choices(self) -> Tensor:
        return self.embeddings[:, 1:]

    @property
    def summary_pairs(self) -> Tensor:
        """(b, c, 2h): the question's summary beside each choice's."""
        return torch.cat(torch.broadcast_tensors(self.summaries[:, :1], self.summaries[:, 1:]), 2)


class QuestionEncoder(nn.Module):
    """Weights each token by its context, so that "before" and "after" can select different parts of a question."""

    def __init__(self, vocabulary_size: int, width: int, sentence_width: int, gate_count: int) -> None:
        super().__init__()
        self.token_embedding = nn.Parameter(0.1 * torch.randn(2 + vocabulary_size, CONTEXT_WIDTH))
        self.feature_projection = nn.Linear(len(TokenFeatures._fields) + 1, CONTEXT_WIDTH)
        self.convolution = nn.Conv2d(CONTEXT_WIDTH, CONTEXT_WIDTH, (1, 3), padding=(0, 1))  # 2-D for channels-last
        self.context_layer = nn.Linear(3 * CONTEXT_WIDTH, CONTEXT_WIDTH)
        self.gate_layer = nn.Linear(CONTEXT_WIDTH, 1 + gate_count)
        nn.init.normal_(self.gate_layer.weight, std=0.05)
        self.sentence_projection = nn.Parameter(torch.zeros(width, sentence_width)) if sentence_width else None

    def forward(self, stems: StemEmbedding, inputs: QuestionInputs) -> EncodedTexts:
        ids = inputs.token_ids.long()
        features = inputs.token_features.float()
        text_indices = inputs.text_indices.long()
        text_count = 1 + inputs.choice_mask.shape[1]
        is_in_text = (text_indices[:, None] == torch.arange(1, 1 + text_count, device=ids.device)[:, None]).float()
        contexts = self._compute_contexts(stems.get_learned_ids(ids), features, is_in_text)  # (b, t, h)
        summaries = (SUM_SCALE * is_in_text @ contexts).tanh()  # (b, 1 + c, h)

        gates = 2 * self.gate_layer(contexts).sigmoid().mT.contiguous()  # (b, 1 + g, t)
        token = TokenFeatures(*features[:, None].unbind(3))  # (b, 1, t) each
        embedding_weights = gates[:, :1] * token.weight * (1 - REPEATED_STEM_DISCOUNT * token.is_in_question)
        embeddings = normalize((is_in_text * embedding_weights) @ stems(ids), dim=2)  # (b, 1 + c, d)
        if self.sentence_projection is not None:
            sentences = normalize(inputs.sentence_embeddings.float() @ self.sentence_projection.T, dim=2)
            embeddings = normalize(embeddings.lerp(sentences, SENTENCE_FRACTION), dim=2)
        match_weights = gates[:, 1:] * (token.weight + MIN_GATE_WEIGHT)  # (b, g, t)
        totals = is_in_text.mT @ (is_in_text @ match_weights.mT)  # (b, t, g): the sum over the token's text
        match_gates = is_in_text[:, :, None] * (match_weights / (totals.mT + GATE_SMOOTHING))[:, None]
        return EncodedTexts(embeddings, summaries, match_gates)

    def _compute_contexts(self, ids: Tensor, features: Tensor, is_in_text: Tensor) -> Tensor:
        """Return (b, t, h): each token with its neighbours, and with the sums of its text before and after it.

        `is_in_text` (b, 1 + c, t) is 1 where a token belongs to a text.
        """
        is_token = is_in_text.sum(1)[..., None]
        is_question = is_in_text[:, 0, :, None]
        vectors = embedding(ids, self.token_embedding) * dropout(is_token, DROPOUT, self.training)  # drops whole words
        vectors = vectors + self.feature_projection(torch.cat([features, is_question], 2))
        vectors = vectors * is_token
        neighbours = self.convolution(vectors.mT[:, :, None]).relu()[:, :, 0].mT
        vectors = torch.addcmul(vectors, neighbours, is_token)

        running_sums = SUM_SCALE * vectors.cumsum(1)
        text_sums = SUM_SCALE * is_in_text @ vectors  # (b, 1 + c, h)
        sums_at_text_ends = text_sums.cumsum(1)
        prefix_sums = running_sums - is_in_text.mT @ (sums_at_text_ends - text_sums)
        suffix_sums = is_in_text.mT @ sums_at_text_ends - running_sums
        return vectors + self.context_layer(torch.cat([vectors, prefix_sums, suffix_sums], 2)).relu()


def compute_principal_axes(vectors: Tensor, count: int) -> Tensor:
    """Return (count, width): the uncentered principal axes of `vectors`, followed by zeros if there are too few."""
    axes = torch.linalg.eigh(vectors.T @ vectors).eigenvectors.T.flip(0)[:count]
    return torch.cat([axes, axes.new_zeros(count - len(axes), axes.shape[1])])
