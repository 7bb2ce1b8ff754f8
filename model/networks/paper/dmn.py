"""The Dynamic Memory Network family (Kumar et al. 2015; Xiong, Merity and Socher, ICML 2016).

Equation numbers are those of Xiong et al. Shapes: b questions, c choices, n facts, d hidden size.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from model.base import IGNORE_INDEX, Loss, Model, Recipe, compute_cross_entropy
from model.data.batching import Batch
from model.data.corpus import Columns, Corpus
from model.networks.episodes import EpisodicMemory, create_xavier_linear
from model.networks.ops.fact_batches import SharedFacts
from model.networks.ops.long_stories import apply_in_chunks
from model.networks.ops.recurrence import GRU
from model.networks.paper.dmn_inputs import ImageInput, InputModule, MovieInput, SentenceInput
from pipeline.records import Question
from pipeline.text.sentences import tokenize

END_TOKEN = ""  # ends an answer of several words
MAX_CLASSES = 3000  # the most frequent answer words; most of VQA's answers occur once
MAX_SENTENCES = 70
MAX_SENTENCES_BY_TASK = {"qa3": 130}
CHOICE_OUTPUT_GAIN = 0.1
IMAGE_WEIGHT_BOUND = 0.08  # the paper's uniform initialization for VQA
IMAGE_GATE_BIAS = 0.5  # with skip connections, makes the initial context the mean of the regions
INPUT_MODULES: dict[str, type[InputModule]] = {"rows": MovieInput, "sentences": SentenceInput, "grids": ImageInput}

PAPER_RECIPE = Recipe(l2=1e-3, epochs=256, patience=20)
PAPER_BABI_RECIPE = replace(PAPER_RECIPE, batch=128, restarts=10)
PAPER_IMAGE_RECIPE = replace(PAPER_RECIPE, learning_rate=3e-3, l2=0.0, batch=100, patience=10)
# The paper does not state its L2 coefficient. With that of `PAPER_RECIPE`, task 2 overfits.
L2_BY_TASK = {"qa2": 0.02, "qa6": 0.0, "qa19": 0.0}


class Hyperparameters(NamedTuple):
    hidden_size: int
    dropout: float
    recipe: Recipe


class PaperDMN(Model):
    """Scores choices or, given `classes`, classifies. If `answer_length` exceeds 1, it decodes a sequence."""

    recipes = {"paper": PAPER_RECIPE}
    # Keyed by the corpus's `input_kind`.
    hyperparameters: ClassVar[dict[str, Hyperparameters]] = {
        "rows": Hyperparameters(hidden_size=128, dropout=0.1, recipe=PAPER_RECIPE),
        "sentences": Hyperparameters(hidden_size=80, dropout=0.1, recipe=PAPER_BABI_RECIPE),
        "grids": Hyperparameters(hidden_size=512, dropout=0.5, recipe=PAPER_IMAGE_RECIPE),
    }

    @classmethod
    def configure(cls, corpus: Corpus, movies: Sequence[str], recipe: str) -> dict[str, Any]:
        hyperparameters = cls.hyperparameters[corpus.input_kind]
        settings: dict[str, Any] = {
            "task": corpus.task,
            "input_kind": corpus.input_kind,
            "hidden": hyperparameters.hidden_size,
            "dropout": hyperparameters.dropout,
            "fusion": True,
            "attention_gru": True,
            "update": "relu",
            "skip_connections": False,
            "top_facts": 0,
        }
        if corpus.input_kind != "rows":
            return settings | _configure_open_answers(corpus, movies)
        settings["input_settings"] = {
            "story_width": corpus.rows(None).shape[1],
            "word_width": corpus.cache.encoder(corpus.source).width,
        }
        return settings

    @classmethod
    def get_recipe(cls, name: str, settings: dict[str, Any]) -> Recipe:
        if cls.recipes[name] is not PAPER_RECIPE:  # a subclass's recipe is used unchanged
            return cls.recipes[name]
        recipe = cls.hyperparameters[settings["input_kind"]].recipe
        return replace(recipe, l2=L2_BY_TASK.get(settings["task"], recipe.l2))

    def __init__(
        self,
        task: str,
        input_kind: str,
        input_settings: dict[str, Any],
        hidden: int,
        dropout: float,
        fusion: bool,
        attention_gru: bool,
        update: str,
        skip_connections: bool,
        top_facts: int,
        classes: Sequence[str] = (),
        answer_length: int = 1,
        supervise_gates: bool = False,
    ) -> None:
        """`task` is used only by `recipe`. `answer_length` includes the end token of a sequence."""
        super().__init__()
        self.classes = list(classes)
        self.answer_length = answer_length
        self.supervise_gates = supervise_gates
        self.input = INPUT_MODULES[input_kind](
            **input_settings, hidden_size=hidden, fusion=fusion, skip_connections=skip_connections, dropout=dropout
        )
        self.memory = EpisodicMemory(hidden, attention_gru, update, skip_connections, top_facts)
        self.dropout = nn.Dropout(dropout)
        if classes:
            self.answer = create_xavier_linear(2 * hidden, len(classes))
        else:
            self.answer = create_xavier_linear(2 * hidden, hidden, CHOICE_OUTPUT_GAIN)
        if answer_length > 1:
            self.decoder = GRU(len(classes) + hidden, 2 * hidden)

        if input_kind == "grids" and skip_connections:
            nn.init.constant_(self.memory.attention_output.bias, IMAGE_GATE_BIAS)
        elif input_kind == "grids":
            for parameter in self.parameters():
                nn.init.uniform_(parameter, -IMAGE_WEIGHT_BOUND, IMAGE_WEIGHT_BOUND)

    def read_story(self, corpus: Corpus, key: str | None) -> Any:
        return self.input.read_story(corpus, key)

    def read_questions(self, corpus: Corpus, key: str | None, questions: Sequence[Question]) -> Columns:
        return tuple(self.input.read_questions(corpus, questions))

    def forward(self, story: Any, *inputs: Any) -> Tensor:
        logits, _ = self.compute_logits_and_gates(story, *inputs)
        return logits

    def compute_logits_and_gates(
        self, story: Any, tokens: Tensor, token_counts: np.ndarray, *story_indices: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        """Return the answer logits, and the gate logits (b, passes, n), which are empty for a shared story."""
        texts = self.input.encode_texts(tokens, token_counts)  # (b, 1 + c, d)
        question = texts[:, 0]  # (b, d)
        facts = self.input(story, len(question), *story_indices)  # (n, d) per question, eq. 5-7
        if isinstance(facts, SharedFacts):
            memory = self._attend_to_shared_story(facts.values, question)  # (b, d), eq. 8-13
            gate_logits = memory.new_empty(0)
        else:
            memory, gate_logits = self.memory(facts, question)  # (b, d), (b, passes, n), eq. 8-13
        state = self.dropout(torch.cat([question, memory], 1))  # (b, 2d)
        if self.classes:
            return self._decode_answer(state, question), gate_logits  # (b, classes, answer length)
        return torch.linalg.vecdot(self.answer(state)[:, None], texts[:, 1:]), gate_logits  # (b, c)

    def compute_loss(self, batch: Batch, label_smoothing: float = 0.0) -> Loss:
        supporting = batch.auxiliary_targets  # (b, supporting facts); negative for padding
        if supporting is None:
            return super().compute_loss(batch, label_smoothing)
        logits, gate_logits = self.compute_logits_and_gates(batch.story, *batch.inputs)
        indices = supporting.clamp(min=0)[:, None].expand(-1, gate_logits.shape[1], -1)  # (b, passes, supporting facts)
        # The labels do not assign facts to passes, so a fact's gates are summed over the passes.
        log_probabilities = gate_logits.log_softmax(2).gather(2, indices).logsumexp(1).clamp(max=0)
        gate_loss = -(log_probabilities * (supporting >= 0)).sum()
        return Loss(compute_cross_entropy(logits, batch, label_smoothing), gate_loss)

    def get_targets(self, questions: Sequence[Question]) -> Tensor:
        if not self.classes:
            return super().get_targets(questions)
        class_ids = {word: class_id for class_id, word in enumerate(self.classes)}
        suffix = [END_TOKEN] if self.answer_length > 1 else []
        rows = []
        for question in questions:
            row = [class_ids.get(word, IGNORE_INDEX) for word in question.words + suffix]
            is_representable = len(row) <= self.answer_length and IGNORE_INDEX not in row
            rows.append(row if is_representable else [])
        return _pad_targets(rows, self.answer_length)

    def get_auxiliary_targets(self, questions: Sequence[Question]) -> Tensor | None:
        """Return the indices of each question's supporting facts, if the gates are supervised."""
        if not (self.supervise_gates and isinstance(self.input, SentenceInput)):
            return None
        rows = []
        for question in questions:
            truncated_count = max(0, question.context_length - self.input.max_sentences)
            rows.append([index - truncated_count for index in question.supporting])
        return _pad_targets(rows, max(map(len, rows))) if any(rows) else None

    def decode_answers(self, probabilities: Tensor) -> list[Any]:
        if not self.classes:
            return super().decode_answers(probabilities)
        answers = []
        for class_ids in probabilities.argmax(1).tolist():
            words = [*(self.classes[class_id] for class_id in class_ids), END_TOKEN]
            answers.append(words[: words.index(END_TOKEN)])
        return answers

    def attention(self, corpus: Corpus, key: str, question: Question) -> Tensor:
        tokens, token_counts, *story_indices = self.input.read_questions(corpus, [question])
        facts = self.input(self.read_story(corpus, key), 1, *story_indices)
        _, gate_logits = self.memory(facts, self.input.encode_texts(tokens, token_counts)[:, 0])
        return self.input.map_gates_to_story(gate_logits[0].softmax(1), question)

    def _attend_to_shared_story(self, facts: Tensor, question: Tensor) -> Tensor:
        """Return the final memory (b, d) over `facts` (n, d), in chunks of questions if the story is long."""

        def compute_memory(chunk: Tensor) -> Tensor:
            memory, _ = self.memory(SharedFacts(facts, len(chunk)), chunk)
            return memory

        return apply_in_chunks(compute_memory, question, len(facts))

    def _decode_answer(self, state: Tensor, question: Tensor) -> Tensor:
        """Return the logits (b, classes, answer length). Each step's input is the previous word's distribution."""
        logits = [self.answer(state)]
        for _ in range(1, self.answer_length):
            state = self.decoder.step(torch.cat([logits[-1].softmax(1), question], 1), state)
            logits.append(self.answer(state))
        return torch.stack(logits, 2)


def _configure_open_answers(corpus: Corpus, movies: Sequence[str]) -> dict[str, Any]:
    """Return the settings that depend on the labelled questions of `movies`: the vocabulary and the answer classes."""
    questions = [question for key in movies for question in corpus.questions[key] if question.is_labelled]
    word_counts = Counter(word for question in questions for word in question.words)
    classes = sorted(word for word, _ in word_counts.most_common(MAX_CLASSES))
    answer_length = max(len(question.words) for question in questions)
    if answer_length > 1:
        classes.append(END_TOKEN)
        answer_length += 1

    settings: dict[str, Any] = {}
    input_settings: dict[str, Any] = {}
    texts = {question.text for question in questions}
    if corpus.input_kind == "sentences":
        texts.update(line for key in movies for line in corpus.story(key).lines)
        input_settings["max_sentences"] = MAX_SENTENCES_BY_TASK.get(corpus.task, MAX_SENTENCES)
        settings["supervise_gates"] = False
    else:
        input_settings["story_width"] = corpus.cache.read_grids(movies[:1]).shape[-1]
    input_settings["vocabulary"] = sorted({word for text in texts for word in tokenize(text)})
    return settings | {"classes": classes, "answer_length": answer_length, "input_settings": input_settings}


def _pad_targets(rows: list[list[int]], length: int) -> Tensor:
    return torch.tensor([row + [IGNORE_INDEX] * (length - len(row)) for row in rows], dtype=torch.long)
