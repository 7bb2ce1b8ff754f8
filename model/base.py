"""The base class of all models, and the hyperparameters that train one. docs/architecture.md has an example.

A subclass must define `forward(story, *inputs)`, which returns logits of shape (b, choices) for b questions. Every
other method has a default. Training calls them in this order:

    settings = ModelClass.configure(corpus, movies, recipe)   # once per fold
    model = ModelClass(**settings)
    story = model.read_story(corpus, key)                     # once per movie, then cached
    inputs = model.read_questions(corpus, key, questions)     # once per movie, then cached
    model.initialize_weights(corpus, batches)                 # once, before the first epoch
    logits = model(story, *inputs)                            # at each step, on some rows of `inputs`

`key` identifies a movie. It is None for the question-only control, which is the same model trained without a story.
"""

import pkgutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from model.data.batching import Batch
from model.data.corpus import Columns, Corpus, get_choice_mask
from model.registry import MODELS
from pipeline.records import Question

IGNORE_INDEX = -1  # a target that the loss skips: the `ignore_index` of the cross entropy


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of training."""

    optimizer: str = "adam"  # or "adagrad"
    learning_rate: float = 1e-3
    weight_decay: float = 0.0  # decoupled, as in AdamW; applies to matrices only
    l2: float = 0.0  # coefficient of the matrices' squared norm, relative to a batch's summed loss
    label_smoothing: float = 0.0
    max_gradient_norm: float | None = None
    batch: int = 32  # the maximum number of questions per step
    epochs: int = 100  # the maximum
    patience: int = 10  # training stops after this many epochs without a lower validation loss
    ema_decay: float = 0.0  # per step; if nonzero, the weights' moving average is validated and saved
    restarts: int = 1  # the maximum number of initializations; the lowest validation loss selects one
    target_accuracy: float = 100.0  # the validation accuracy, in percent, that ends the restarts


class Loss(NamedTuple):
    """A batch's loss, summed over its questions. Training minimizes the sum of both terms."""

    cross_entropy: Tensor  # the term that learning curves show
    auxiliary: Tensor | float = 0.0


class Model(nn.Module):
    """Scores the choices of questions about a story. `__init__` takes the settings that `configure` returns."""

    # The values that --recipe accepts.
    recipes: ClassVar[dict[str, Recipe]] = {"default": Recipe()}
    # The settings that `read_story` and `read_questions` do not use. Folds that differ only in these share inputs.
    forward_only: ClassVar[tuple[str, ...]] = ()
    # Whether a batch may mix movies. If so, `forward` must ignore zero padding on any axis of its inputs, and
    # `story` too, unless the model sets `stacks_stories`.
    shares_batches: ClassVar[bool] = False
    # Whether `read_story` returns columns with one row. A batch that mixes movies then has a row for each story.
    stacks_stories: ClassVar[bool] = False
    # The cache key of the inputs. The run sets it to a digest of the settings that are not in `forward_only`.
    input_digest = ""

    # Configuration

    @classmethod
    def configure(cls, corpus: Corpus, movies: Sequence[str], recipe: str) -> dict[str, Any]:
        """Return the keyword arguments of `__init__`. The run stores them, so they must be JSON-serializable.

        `movies` has the keys of one fold's training and validation sets. Compute statistics, such as a vocabulary,
        from those alone: the rest of `corpus` includes the held-out split.
        """
        return {}

    @classmethod
    def get_recipe(cls, name: str, settings: dict[str, Any]) -> Recipe:
        """Return the recipe `name`. Override this if the hyperparameters depend on `settings`."""
        return cls.recipes[name]

    # Inputs. They are cached across epochs and folds, so they must not depend on the model's parameters.

    def read_story(self, corpus: Corpus, key: str | None) -> Any:
        """Return the first argument of `forward`, which all questions about the movie `key` share."""
        return torch.empty(0)

    def read_questions(self, corpus: Corpus, key: str | None, questions: Sequence[Question]) -> Columns:
        """Return the remaining arguments of `forward`, each with one row per question.

        The default is the embeddings of the questions, (b, d), and of their choices, (b, choices, d). Tensors are
        moved to the device. NumPy arrays stay on the host, where a loop can read them without a GPU synchronization.

        With open answers, `key` is None and each question refers to its story.
        """
        return corpus.encode_questions(questions)

    # Training

    def initialize_weights(self, corpus: Corpus, batches: Iterable[Batch]) -> None:
        """Set initial weights that depend on data. `batches` yields the training set, and loads it on demand."""

    def get_learning_rate_scale(self, parameter_name: str) -> float:
        """Return the factor between the parameter's learning rate and the recipe's."""
        return 1.0

    def get_targets(self, questions: Sequence[Question]) -> Tensor:
        """Return class indices: (b,) for logits of shape (b, choices), or (b, words) for (b, classes, words)."""
        return torch.tensor([_get_choice_target(question) for question in questions])

    def get_auxiliary_targets(self, questions: Sequence[Question]) -> Tensor | None:
        """Return additional labels for `compute_loss`, one row per question. `forward` never receives them."""
        return None

    def compute_loss(self, batch: Batch, label_smoothing: float = 0.0) -> Loss:
        """Return the training loss: by default, the summed cross entropy of `forward`'s logits."""
        logits = self(batch.story, *batch.inputs)
        return Loss(compute_cross_entropy(logits, batch, label_smoothing))

    # Prediction

    def rerank_choices(
        self, corpus: Corpus, key: str | None, questions: Sequence[Question], probabilities: Tensor
    ) -> Tensor:
        """Return the final (b, choices) probabilities, given the ensemble's mean. Training never calls this."""
        return probabilities

    def decode_answers(self, probabilities: Tensor) -> list[Any]:
        """Return each question's answer: the index of a choice or, with open answers, a list of words."""
        return probabilities.argmax(1).tolist()

    def predict_choice(self, corpus: Corpus, key: str, question: Question) -> int:
        """Return the index of the choice that this model selects, without the ensemble or reranking."""
        story = self.read_story(corpus, key)
        inputs = self.read_questions(corpus, key, [question])
        logits = self(story, *inputs)  # (1, choices)
        choice_mask = get_choice_mask([question])
        return int(logits.masked_fill(~choice_mask, -torch.inf).argmax())

    # Explanations, which `ask`, `report` and the printed result show

    def attention(self, corpus: Corpus, key: str, question: Question) -> Tensor | None:
        """Return the attention weights over the story's lines, (passes, lines), or None if the model has none."""
        return None

    def get_keyframe_attention(self, corpus: Corpus, key: str, question: Question) -> Tensor | None:
        """Return the attention weights over the movie's keyframes, or None if the model uses no keyframes."""
        return None

    def compute_feature_contributions(self, corpus: Corpus, key: str, question: Question) -> dict[str, float]:
        """Return each feature's contribution to the answer to `question`, by feature name."""
        return {}

    def get_learned_scalars(self) -> dict[str, float]:
        """Return learned scalars to print with the accuracy, by name."""
        return {}


def compute_cross_entropy(logits: Tensor, batch: Batch, label_smoothing: float) -> Tensor:
    """Return the cross entropy of `logits` with the batch's targets, summed over questions and answer words."""
    logits, targets = flatten_answer_words(batch.mask_logits(logits), batch.targets)
    return cross_entropy(logits, targets, ignore_index=IGNORE_INDEX, reduction="sum", label_smoothing=label_smoothing)


def flatten_answer_words(scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return both tensors with one row per answer word. With a third axis, CUDA's loss is nondeterministic."""
    flat_scores = scores.movedim(1, -1).flatten(0, -2)  # (b * words, classes)
    return flat_scores, targets.flatten()


def load_model_class(name: str, recipe: str = "default", has_open_answers: bool = False) -> type[Model]:
    """Import and return the class that the registry gives for the model `name` and `recipe`."""
    return pkgutil.resolve_name(MODELS[name].get_location(recipe, has_open_answers))


def _get_choice_target(question: Question) -> int:
    """Return the index of the correct choice, or IGNORED if there is no label or that choice is empty."""
    if question.answer is None or not question.choices[question.answer]:
        return IGNORE_INDEX
    return question.answer
