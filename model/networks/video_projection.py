"""The video term of the default models' logits.

Shapes: b questions, c choices, k subshots per question, 2 cross-fitting folds, r projection rank.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from model.base import IGNORE_INDEX
from model.data.corpus import Corpus
from pipeline.records import Question
from pipeline.runtime.digests import compute_digest

MAX_SUBSHOTS = 8
RANK = 16
FOLD_COUNT = 2
INITIAL_VIDEO_WEIGHT_STD = 0.5
RELEVANCE_INVERSE_TEMPERATURE = 5.0
LOGIT_SCALE = 10.0
MASKED_LOGIT = -1e4  # finite, so that a question without video has a defined softmax
# Multiples of the golden ratio spread tied subshots evenly over the movie, for example if it has no dialogue.
GOLDEN_RATIO_FRACTION = 0.618
TIE_BREAK_SCALE = 1e-4


class VideoProjection(nn.Module):
    """Compares each choice with the subshots of the lines that best match the question, in a learned joint space.

    The projection overfits, and its training logits would dominate the text logits. It is therefore cross-fitted: the
    movies form two folds, and each fold trains a separate projection with `compute_loss`. During training, `forward`
    scores a movie with the other fold's projection, so `gate` grows from 0 only if the projections generalize.
    """

    row_mean: Tensor
    row_count: Tensor

    def __init__(self, fused_width: int, visual_width: int, word_width: int) -> None:
        super().__init__()
        row_width = fused_width + visual_width
        # Per fold, one column for the attention logit and `RANK` for the embedding.
        self.video_weight = nn.Parameter(INITIAL_VIDEO_WEIGHT_STD * torch.randn(row_width, FOLD_COUNT * (1 + RANK)))
        self.text_weight = nn.Parameter(torch.randn(word_width, FOLD_COUNT * RANK))
        self.gate = nn.Parameter(torch.zeros(()))
        # The rows have a large common component, so they are centered by their running mean.
        self.register_buffer("row_mean", torch.zeros(row_width))
        self.register_buffer("row_count", torch.zeros(()))

    def read_inputs(
        self, corpus: Corpus, key: str | None, questions: Sequence[Question], line_relevance: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the arguments of `forward`. `line_relevance` (b, lines) scores each line for each question."""
        rows, relevance = self._select_subshots(corpus, key, line_relevance)
        _, choices = corpus.encode_questions(questions, use_idf=True)
        fold = int(compute_digest(questions[0].movie), 16) % FOLD_COUNT
        return rows.half(), relevance, normalize(choices, dim=-1), torch.full((len(questions), 1, 1), fold)

    def forward(self, rows: Tensor, relevance: Tensor, choices: Tensor, folds: Tensor) -> Tensor:
        """Return the logits (b, c). `relevance` (b, k) is 0 where `rows` (b, k, row width) is padding."""
        rows = rows.float()
        if not self.training:
            return self.gate.clamp(min=0) * self._score_choices(rows, relevance, choices).mean(2)
        with torch.no_grad():  # the projections learn only from `compute_loss`
            batch_row_count = (relevance > 0).sum()
            self.row_count += batch_row_count
            self.row_mean += (rows.sum((0, 1)) - batch_row_count * self.row_mean) / self.row_count.clamp(min=1)
            held_out_logits = self._score_choices(rows, relevance, choices).take_along_dim(1 - folds, 2)[..., 0]
        return self.gate * held_out_logits

    def compute_loss(self, targets: Tensor, rows: Tensor, relevance: Tensor, choices: Tensor, folds: Tensor) -> Tensor:
        """Return the summed cross entropy of each projection on the questions of its fold."""
        logits = self._score_choices(rows.float(), relevance, choices).take_along_dim(folds, 2)[..., 0]  # (b, c)
        return cross_entropy(logits, targets, ignore_index=IGNORE_INDEX, reduction="sum")

    def _select_subshots(self, corpus: Corpus, key: str | None, line_relevance: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows (b, k, row width) and the positive relevance (b, k) of each question's top subshots."""
        has_video = torch.from_numpy(corpus.cache.read_fused(key, "has_footage")) if key else torch.empty(0)
        video_lines = has_video.nonzero()[:, 0]
        if key is None or len(video_lines) == 0:
            question_count = len(line_relevance)
            return torch.zeros(question_count, 1, len(self.row_mean)), torch.zeros(question_count, 1)
        tie_break = TIE_BREAK_SCALE * (GOLDEN_RATIO_FRACTION * torch.arange(len(video_lines))).frac()
        relevance = 1 + normalize(line_relevance[:, video_lines], p=torch.inf) + tie_break  # (b, lines with video)
        top_relevance, top_indices = relevance.topk(min(MAX_SUBSHOTS, len(video_lines)))  # (b, k)
        top_lines = video_lines[top_indices]
        visual_rows = normalize(torch.from_numpy(corpus.cache.read_fused(key, "visual"))[top_lines], dim=2)
        return torch.cat([corpus.rows(key)[top_lines], visual_rows], 2), top_relevance

    def _score_choices(self, rows: Tensor, relevance: Tensor, choices: Tensor) -> Tensor:
        """Return the logits (b, c, 2) of both projections."""
        relevance = relevance[..., None, None]  # (b, k, 1, 1)
        mask = relevance > 0
        projected = rows @ self.video_weight - self.row_mean @ self.video_weight
        projected = projected.unflatten(2, (FOLD_COUNT, -1)) * mask  # (b, k, 2, 1 + r)
        salience, subshot_embeddings = projected.split([1, RANK], 3)
        attention_logits = RELEVANCE_INVERSE_TEMPERATURE * relevance + salience
        attention = attention_logits.masked_fill(~mask, MASKED_LOGIT).softmax(1)  # (b, k, 2, 1)
        video_embedding = (attention * normalize(subshot_embeddings, dim=3)).sum(1, keepdim=True)  # (b, 1, 2, r)
        projected_choices = (choices @ self.text_weight).unflatten(2, (FOLD_COUNT, -1))  # (b, c, 2, r)
        return LOGIT_SCALE * torch.linalg.vecdot(video_embedding, normalize(projected_choices, dim=3))
