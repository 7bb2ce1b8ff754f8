"""What the end-to-end RWMN and DMN+ share: their inputs, the embeddings, the answer's terms and the training recipe.

Shapes: s stories, b questions, c choices, m slots, d embedding width.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from model.base import IGNORE_INDEX, Recipe
from model.data.batching import Batch
from model.data.corpus import Columns, Corpus, get_choice_mask
from model.features.sentence_embeddings import load_sentence_embeddings
from model.features.slots import CHOICE_FEATURE_COUNT
from model.features.tokens import Vocabulary, build_stem_bags, encode_question_tokens, get_vocabulary
from model.networks.end_to_end.cells import MATCH_KIND_COUNT, WINDOW_RADII, ExactMatches, derive_similarity
from model.networks.end_to_end.embeddings import (
    CONTEXT_WIDTH,
    DROPOUT,
    EncodedTexts,
    QuestionEncoder,
    StemEmbedding,
    compute_principal_axes,
)
from model.networks.end_to_end.inputs import QuestionInputs, StoryInputs
from model.networks.end_to_end.projection import FusedRowProjection, RowProjection
from model.networks.similarity_model import INVERSE_TEMPERATURE, RECIPE, SimilarityModel, encode_queries, scale_recipe
from pipeline.errors import RwmnError
from pipeline.records import Question
from pipeline.runtime.devices import to_device
from pipeline.runtime.digests import compute_digest

LARGE_SET_QUESTION_COUNT = 15_000
SMALL_SET_SIZES = {"vocabulary_size": 2000, "width": 32, "hidden": 8, "gate_count": 1, "rank": 1}
LARGE_SET_SIZES = {"vocabulary_size": 12_000, "width": 128, "hidden": 32, "gate_count": 4, "rank": 2}
VIDEO_WIDTH = 128
LARGE_SET_RECIPE = Recipe(learning_rate=3e-3, weight_decay=0.1, batch=128, epochs=3, patience=1, ema_decay=0.995)

ANSWER_WIDTH = 64
OUTPUT_SCALE = 10.0  # multiplies `output_weight`, whose optimum on video is far from 0
MAX_REGRESSION_QUESTIONS = 4000
STORY_ID_HEX_DIGITS = 15


class Query(NamedTuple):
    """A batch's questions, and how they relate to its stories."""

    texts: EncodedTexts
    inputs: QuestionInputs
    story_indices: Tensor  # (b,)
    slot_counts: np.ndarray  # (b,)
    slot_mask: Tensor  # (b, m)
    matches: Tensor  # (b, 1 + c, m, match channels)
    similarity: Tensor  # (b, c, m, 3f): to the question, to the choice, and their products


class Readout(NamedTuple):
    similarity: Tensor  # (b, c): the attended fixed similarity, which alone decides the answer before training
    logits: Tensor  # (b, c): the learned evidence for each choice
    output: Tensor  # (b, c, d): the attended memory
    attention: Tensor  # (b, c, passes, m)


class EndToEndModel(SimilarityModel):
    """A subclass implements `read_memory`.

    Every learned term of the logits starts at zero, and its learning rate is proportional to the number of training
    questions. On a small set the model therefore stays near the fixed similarities, which it could not learn there.
    """

    recipes = dict.fromkeys(("default", "end-to-end"), RECIPE)
    stacks_stories = True
    # The parameters that weight the fixed similarities. They are few, and always have the full learning rate.
    calibration_parameters = ("log_scale", "choice_weights", "output_weight", "similarity_layer")

    @classmethod
    def configure(cls, corpus: Corpus, movies: Sequence[str], recipe: str) -> dict[str, Any]:
        if corpus.has_open_answers:
            raise RwmnError(f"--recipe {recipe} needs multiple-choice questions, and --task {corpus.task} has none.")
        settings = super().configure(corpus, movies, recipe)
        has_many_questions = is_large_set(settings["question_count"])
        settings |= LARGE_SET_SIZES if has_many_questions else SMALL_SET_SIZES
        if corpus.has_fused_rows:
            settings["width"] = VIDEO_WIDTH
        sentence_width = 0
        if settings["encoder"]:
            sample_questions = corpus.questions[movies[0]][:1]
            sentence_width = load_sentence_embeddings(corpus, None, corpus.source, sample_questions).choices.shape[2]
        return settings | {
            "row_width": _read_rows(corpus, None).shape[1],
            "sentence_width": sentence_width,
            "fused_rows": corpus.has_fused_rows,
            # A large set learns as much from the gated exact matches, which cost far less time and memory.
            "fixed_similarities": bool(settings["encoder"]) or not has_many_questions,
            "exact_matches": True,
            "learned_memory": True,
        }

    @classmethod
    def get_default_recipe(cls, settings: dict[str, Any]) -> Recipe:
        if is_large_set(settings["question_count"]):
            return LARGE_SET_RECIPE
        return scale_recipe(settings["question_count"], bool(settings["fused_rows"] or settings["pictures"]))

    def __init__(
        self,
        vocabulary_size: int,
        width: int,
        gate_count: int,
        row_width: int,
        sentence_width: int,
        fused_rows: bool,
        fixed_similarities: bool,
        exact_matches: bool,
        learned_memory: bool,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self.fixed_similarities = fixed_similarities and exact_matches
        if not self.fixed_similarities:
            self.similarity_count = len(WINDOW_RADII) if exact_matches else 0
        self.match = ExactMatches() if exact_matches else None
        self.match_channel_count = MATCH_KIND_COUNT * gate_count if exact_matches else 0
        self.learned_memory = learned_memory
        self.stems = StemEmbedding(vocabulary_size, width)
        self.project = (FusedRowProjection if fused_rows else RowProjection)(row_width, width)
        self.encode = QuestionEncoder(vocabulary_size, width, sentence_width, gate_count)
        self.output_weight = nn.Parameter(torch.zeros(()))
        self.question_term = nn.Sequential(
            nn.Dropout(DROPOUT),
            nn.Linear(3 * CONTEXT_WIDTH + CHOICE_FEATURE_COUNT + width, ANSWER_WIDTH),
            nn.ReLU(),
            create_zero_linear(ANSWER_WIDTH, 1),
        )

    def read_memory(self, rows: Tensor, query: Query) -> Readout:
        """Attend to the stories' embedded `rows` (s, m, d), once for each choice of each question."""
        raise NotImplementedError

    def forward(self, story: Columns, *columns: Any) -> Tensor:
        readout, query = self._run_network(story, columns)
        texts = query.texts
        choice_features = query.inputs.choice_features
        logits = self.compute_fixed_logits(readout.similarity, choice_features) + readout.logits
        if self.learned_memory:
            logits = logits + OUTPUT_SCALE * self.output_weight * torch.linalg.vecdot(readout.output, texts.choices)
        question_features = [
            texts.summary_pairs,
            texts.summaries[:, :1] * texts.summaries[:, 1:],
            choice_features[..., :CHOICE_FEATURE_COUNT],
            4 * texts.question * texts.choices,
        ]
        return logits + self.question_term(torch.cat(question_features, 2))[..., 0]  # (b, c)

    def get_learning_rate_scale(self, parameter_name: str) -> float:
        if parameter_name.startswith(self.calibration_parameters) or is_large_set(self.question_count):
            return 1.0
        learning_rate = LARGE_SET_RECIPE.learning_rate * self.question_count / LARGE_SET_QUESTION_COUNT
        return learning_rate / scale_recipe(self.question_count, has_video=False).learning_rate

    def read_story(self, corpus: Corpus, key: str | None) -> Columns:
        slots = self.load_slots(corpus, key)
        bags = build_stem_bags(slots, self._get_vocabulary(corpus))
        rows = normalize(slots.sum_rows_by_slot(_read_rows(corpus, key))).half()
        return StoryInputs(
            story_ids=np.array([_compute_story_id(key)]),
            slot_counts=np.array([slots.slot_count]),
            stem_ids=bags.ids[None],
            stem_weights=bags.weights[None],
            bag_sizes=bags.sizes[None],
            rows=rows[None],
        )

    def read_questions(self, corpus: Corpus, key: str | None, questions: Sequence[Question]) -> Columns:
        slots = self.load_slots(corpus, key)
        queries = encode_queries(slots, questions)
        choice_features = self.compute_choice_features(corpus, key, slots, queries, questions)
        tokens = encode_question_tokens(questions, corpus.story(key).lines, slots, self._get_vocabulary(corpus))
        similarity = torch.empty(len(questions), 0, 0, 0)
        if self.fixed_similarities:
            similarity = self.compute_similarity(corpus, key, slots, queries, questions)
        if not self.match:
            choice_features[..., 1:CHOICE_FEATURE_COUNT] = 0  # the first feature is the choice's length
            tokens.features[..., -1] = 0  # the stem's frequency in the story
        sentence_embeddings = torch.empty(len(questions), 1 + choice_features.shape[1], 0)
        if self.encoder:
            sentences = load_sentence_embeddings(corpus, None, corpus.source, questions)
            sentence_embeddings = torch.cat([sentences.questions, sentences.choices], 1)
        return QuestionInputs(
            np.full(len(questions), _compute_story_id(key)),
            get_choice_mask(questions),
            choice_features,
            sentence_embeddings.half(),
            similarity.half(),
            *tokens,
        )

    @torch.no_grad()
    def initialize_weights(self, corpus: Corpus, batches: Iterable[Batch]) -> None:
        """Start the embeddings from the cache's vectors, and the projection of fused rows from a regression."""
        self.eval()
        self.stems.initialize_weights(self._get_vocabulary(corpus))
        if not self.encoder and not isinstance(self.project, FusedRowProjection):
            return
        sample = []
        question_count = 0
        for batch in batches:
            sample.append(batch)
            question_count += len(batch.targets)
            if question_count >= MAX_REGRESSION_QUESTIONS:
                break
        if self.encode.sentence_projection is not None:
            embeddings = torch.cat(
                [QuestionInputs(*batch.inputs).sentence_embeddings.flatten(0, 1) for batch in sample]
            )
            axes = compute_principal_axes(embeddings.float(), len(self.encode.sentence_projection))
            self.encode.sentence_projection.copy_(axes)
        if isinstance(self.project, FusedRowProjection):
            rows, targets, story_ids = zip(*map(self._get_regression_examples, sample), strict=True)
            self.project.fit_regressions(torch.cat(rows), torch.cat(targets), np.concatenate(story_ids))

    def attention(self, corpus: Corpus, key: str, question: Question) -> Tensor:
        choice_index = self.predict_choice(corpus, key, question) if question.choices else 0
        question = replace(question, choices=question.choices or [""])
        readout, _ = self._run_network(self.read_story(corpus, key), self.read_questions(corpus, key, [question]))
        slots = self.load_slots(corpus, key)
        coverage = slots.compute_line_coverage(encode_queries(slots, [question]))[0]  # (1 + c, lines)
        return slots.map_attention_to_lines(
            readout.attention[0, choice_index], coverage[0] + coverage[1 + choice_index]
        )

    def _run_network(self, story: Columns, columns: Sequence[Any]) -> tuple[Readout, Query]:
        stories = StoryInputs(*story)
        query = self._build_query(stories, QuestionInputs(*columns))
        rows = normalize(self.stems.embed_slots(stories), dim=2) + self.project(stories)  # (s, m, d)
        return self.read_memory(rows, query), query

    def _build_query(self, stories: StoryInputs, inputs: QuestionInputs) -> Query:
        device = stories.rows.device
        story_indices = (inputs.story_ids[:, None] == stories.story_ids).argmax(1)
        slot_counts = stories.slot_counts[story_indices]
        slot_mask = np.arange(stories.rows.shape[1]) < slot_counts[:, None]
        texts = self.encode(self.stems, inputs)
        matches = texts.gates.new_zeros(*texts.gates.shape[:2], slot_mask.shape[1], 0)
        if self.match:
            matches = self.match(inputs.match_codes, texts.gates)
        return Query(
            texts=texts,
            inputs=inputs,
            story_indices=to_device(torch.from_numpy(story_indices), device),
            slot_counts=slot_counts,
            slot_mask=to_device(torch.from_numpy(slot_mask), device),
            matches=matches,
            similarity=inputs.similarity.float() if self.fixed_similarities else derive_similarity(matches),
        )

    def _get_regression_examples(self, batch: Batch) -> tuple[Tensor, Tensor, np.ndarray]:
        """Return each labelled question's most relevant rows, its correct choice's embedding, and its story's ID."""
        stories = StoryInputs(*batch.story)
        query = self._build_query(stories, QuestionInputs(*batch.inputs))
        relevance = INVERSE_TEMPERATURE * query.similarity[:, 0, :, : self.similarity_count].mean(2).nan_to_num()
        attention = relevance.masked_fill(~query.slot_mask, -torch.inf).softmax(1)
        rows = [
            weights @ stories.rows[index].float() for weights, index in zip(attention, query.story_indices, strict=True)
        ]
        choices = query.texts.choices[torch.arange(len(rows)), batch.targets]
        is_labelled = batch.targets != IGNORE_INDEX
        return torch.stack(rows)[is_labelled], choices[is_labelled], query.inputs.story_ids[is_labelled.cpu().numpy()]

    def _get_vocabulary(self, corpus: Corpus) -> Vocabulary:
        return get_vocabulary(corpus.cache.encoder(corpus.source), self.stemmer, self.stems.vocabulary_size)


def is_large_set(question_count: int) -> bool:
    return question_count >= LARGE_SET_QUESTION_COUNT


def create_zero_linear(input_width: int, output_width: int) -> nn.Linear:
    """Return a linear layer without a bias, whose output is zero until it is trained."""
    layer = nn.Linear(input_width, output_width, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


def _read_rows(corpus: Corpus, key: str | None) -> Tensor:
    """Return the fused rows if the task has them, and otherwise the rows of the text."""
    return corpus.rows(key) if corpus.has_fused_rows else corpus.read_text_rows(key)


def _compute_story_id(key: str | None) -> int:
    return int(compute_digest(key)[:STORY_ID_HEX_DIGITS], 16)
