"""The Read-Write Memory Network (Na, Lee, Kim and Kim, ICCV 2017). Equation numbers are the paper's.

Shapes: n story lines, m slots of the write memory, c slots of the read memory, b questions, d embedding width.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from model.base import Model, Recipe
from model.data.corpus import Corpus
from model.networks.ops.convolution import WideConv
from model.networks.ops.long_stories import apply_in_chunks
from model.networks.ops.operations import apply_attention, matmul
from pipeline.encoders.cbp import CBP
from pipeline.records import Question

# A layer is [height, stride, channels].
PAPER_WRITE = [40, 30, 3]
PAPER_READ = [3, 1, 3]
POINTWISE_READ = [1, 1, 3]
PAPER_SLOT_COUNT = 52  # m for the paper's average movie of 1,558 lines

PAPER_RECIPE = Recipe("adagrad", learning_rate=1e-3, epochs=200)
ADAM_RECIPE = Recipe(learning_rate=3e-4, epochs=60, patience=5)
# With fused rows, W_c is not square and cannot start as the identity, so training takes longer.
ADAM_VIDEO_RECIPE = replace(ADAM_RECIPE, learning_rate=1e-3, patience=10)
TUNED_LOGIT_SCALE = 10.0  # unscaled logits are in [-1, 1], too narrow for a confident softmax
TUNED_KERNEL_NOISE = 0.1  # relative to Xavier initialization


class PaperRWMN(Model):
    """The paper's network, with the paper's recipe or with `paper-adam`, which suits small training sets.

    `paper-adam` sets `tuned`: identity initialization, unit-length story rows, SIF-weighted words and scaled logits.
    """

    recipes = {"paper": PAPER_RECIPE, "paper-adam": ADAM_RECIPE}

    @classmethod
    def configure(cls, corpus: Corpus, movies: Sequence[str], recipe: str) -> dict[str, Any]:
        tuned = recipe == "paper-adam"
        write_layer = PAPER_WRITE
        read_layer = PAPER_READ
        if tuned:
            write_layer, read_layer = scale_layers(median(corpus.get_line_count(key) for key in movies))
        return {
            "story_width": corpus.rows(None).shape[1],
            "width": corpus.cache.encoder(corpus.source).width,
            "write": [write_layer],
            "read": [read_layer],
            "query_memory": True,
            "tuned": tuned,
        }

    @classmethod
    def get_recipe(cls, name: str, settings: dict[str, Any]) -> Recipe:
        if cls.recipes[name] is ADAM_RECIPE and settings["story_width"] != settings["width"]:
            return ADAM_VIDEO_RECIPE
        return cls.recipes[name]

    def __init__(
        self,
        story_width: int,
        width: int,
        write: list[list[int]],
        read: list[list[int]],
        query_memory: bool,
        tuned: bool,
    ) -> None:
        super().__init__()
        self.tuned = tuned
        self.logit_scale = TUNED_LOGIT_SCALE if tuned else 1.0
        self.project = nn.Linear(story_width, width)  # W_c
        self.embed = nn.Linear(width, width)  # W_q
        convolutions = []
        input_channels = 1
        for depth, layer in enumerate(write + read):
            follows_pooling = query_memory and depth == len(write)
            convolutions.append(WideConv(input_channels, layer, width, follows_pooling))
            input_channels = layer[2]
        self.write: Any = nn.Sequential(*convolutions[: len(write)])
        self.read: Any = nn.Sequential(*convolutions[len(write) :])
        self.cbp = CBP(width, width, width, seed=0) if query_memory else None
        self.alpha_logit = nn.Parameter(torch.zeros(()))  # the sigmoid keeps α in [0, 1]

        for linear in (self.project, self.embed):
            if tuned and linear.in_features == width:
                nn.init.eye_(linear.weight)
            else:
                nn.init.xavier_uniform_(linear.weight)
            nn.init.zeros_(linear.bias)
        if tuned:
            for convolution in convolutions:
                _initialize_as_average(convolution.weight)

    def read_story(self, corpus: Corpus, key: str | None) -> Tensor:
        rows = corpus.rows(key)  # (n, story width), eq. 1
        return normalize(rows) if self.tuned else rows

    def read_questions(self, corpus: Corpus, key: str | None, questions: Sequence[Question]) -> tuple[Tensor, ...]:
        return corpus.encode_questions(questions, use_idf=self.tuned and not corpus.uses_video)

    def forward(self, story: Tensor, question: Tensor, answers: Tensor) -> Tensor:
        memory = self.write_memory(story)  # (d, 3, m, 1), eq. 2-3
        query = self.embed_text(question)  # (b, d), eq. 4
        output = apply_in_chunks(lambda chunk: self.read_memory(memory, chunk)[0], query, memory[0].numel())  # eq. 5-8
        choices = self.embed_text(answers)  # (b, 5, d)
        alpha = self.alpha_logit.sigmoid()
        mixture = alpha * normalize(output) + (1 - alpha) * query  # (b, d)
        return self.logit_scale * torch.linalg.vecdot(mixture[:, None], choices)  # (b, 5), eq. 9

    def embed_text(self, vectors: Tensor) -> Tensor:
        """Return the unit-length embeddings (..., d) of questions or answers, which share W_q."""
        return normalize(self.embed(vectors), dim=-1)

    def write_memory(self, story: Tensor) -> Tensor:
        """Return the memory (d, channels, m, 1) of `story`, which all of its questions share."""
        rows = matmul(self.project.weight, story.T) + self.project.bias[:, None]  # (d, n)
        return self.write(rows[:, None, :, None])

    def read_memory(self, memory: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output vector (b, d), and the attention (b, c) summed over the channels."""
        if not self.cbp:
            cells = self.read(memory).expand(-1, -1, -1, len(query))  # (d, 3, c, b), eq. 6
        elif not self.read:
            cells = self.cbp(memory.movedim(0, -1), query).movedim(-1, 0)  # (d, 3, m, b), eq. 5
        else:
            cells = self.read[0].convolve_bilinear_pooling(self.cbp, memory, query)  # eq. 5-6
            cells = self.read[1:](cells)  # (d, 3, c, b)
        output, weights = apply_attention(cells.flatten(1, 2), query.T)  # (d, b), (3·c, b), eq. 7-8
        return output.T, weights.view(cells.shape[1:]).sum(0).T

    def attention(self, corpus: Corpus, key: str, question: Question) -> Tensor:
        story = self.read_story(corpus, key)
        question_vector, _ = self.read_questions(corpus, key, [question])
        _, weights = self.read_memory(self.write_memory(story), self.embed_text(question_vector))  # (1, c)
        convolutions: list[WideConv] = [*self.write, *self.read]
        for depth in reversed(range(len(convolutions))):
            input_stride = math.prod(convolution.stride for convolution in convolutions[:depth])
            weights = convolutions[depth].map_weights_to_input_rows(weights, math.ceil(len(story) / input_stride))
        return weights  # (1, n)

    def get_learned_scalars(self) -> dict[str, float]:
        return {"alpha": self.alpha_logit.sigmoid().item()}


def scale_layers(line_count: float) -> tuple[list[int], list[int]]:
    """Return a write and a read layer that give a story of `line_count` lines about as many slots as the paper has.

    The paper's stride would reduce a plot synopsis to one or two slots.
    """
    paper_height, paper_stride, channels = PAPER_WRITE
    stride = min(max(round(line_count / PAPER_SLOT_COUNT), 1), paper_stride)
    write_layer = [stride * paper_height // paper_stride, stride, channels]
    return write_layer, PAPER_READ if stride > 1 else POINTWISE_READ


@torch.no_grad()
def _initialize_as_average(kernel: Tensor) -> None:
    """Make `kernel` (out, in, height, d) the identity along d and the mean over rows and channels, plus noise."""
    _, input_channels, height, width = kernel.shape
    center_column = (width - 1) // 2
    kernel *= TUNED_KERNEL_NOISE
    kernel[..., center_column] += 1 / (input_channels * height)
