"""Batches of a model's inputs and labels: one batcher for multiple choice, and one for open answers."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from model.data.context import TensorCache
from model.data.corpus import Columns, Corpus, get_choice_mask
from model.data.open_answers import OpenAnswerCorpus
from pipeline.records import Question
from pipeline.runtime.devices import to_device

LENGTH_NOISE = 0.05  # the standard deviation of the logarithm; it varies the batches between epochs

# The keys of the stories whose questions may share a batch.
type Group = tuple[str, ...]
# For each group, indices into its list of questions.
type GroupIndices = dict[Group, Tensor]


class BatchedModel(Protocol):
    """The part of `model.base.Model` that a batcher calls."""

    shares_batches: ClassVar[bool]
    stacks_stories: ClassVar[bool]
    input_digest: str

    def __call__(self, *inputs: Any) -> Any: ...
    def eval(self) -> Any: ...
    def to(self, device: torch.device, /) -> Any: ...
    def read_story(self, corpus: Corpus, key: str | None) -> Any: ...
    def read_questions(self, corpus: Corpus, key: str | None, questions: Sequence[Question]) -> Columns: ...
    def get_targets(self, questions: Sequence[Question]) -> Tensor: ...
    def get_auxiliary_targets(self, questions: Sequence[Question]) -> Tensor | None: ...
    def decode_answers(self, probabilities: Tensor) -> list[Any]: ...
    def rerank_choices(
        self, corpus: Corpus, key: str | None, questions: Sequence[Question], probabilities: Tensor
    ) -> Tensor: ...


class Prediction(NamedTuple):
    answer: Any  # the index of a choice, or a list of words
    probabilities: list[float]  # one per choice; with open answers, one for the whole answer


@dataclass(frozen=True)
class Batch:
    """The arguments of a model's `forward`, and the labels. Every field except `story` has one row per question."""

    story: Any
    inputs: Columns
    targets: Tensor
    auxiliary_targets: Tensor | None
    choice_mask: Tensor | None  # (questions, choices); None for open answers

    def select_rows(self, indices: Tensor, device: torch.device) -> Batch:
        """Return the rows at `indices`, a tensor on the host."""
        device_indices = to_device(indices, device)

        def select_column(column: Any) -> Any:
            if column is None:
                return None
            return column[device_indices if isinstance(column, Tensor) else indices.numpy()]

        return Batch(
            story=self.story,
            inputs=tuple(map(select_column, self.inputs)),
            targets=select_column(self.targets),
            auxiliary_targets=select_column(self.auxiliary_targets),
            choice_mask=select_column(self.choice_mask),
        )

    def mask_logits(self, logits: Tensor) -> Tensor:
        """Return `logits` with -inf for padding and for empty choices."""
        if self.choice_mask is None:
            return logits
        expected_shape = tuple(self.choice_mask.shape)
        if logits.shape != expected_shape:
            raise ValueError(f"forward must return (questions, choices) = {expected_shape}, not {tuple(logits.shape)}")
        return logits.masked_fill(~self.choice_mask, -torch.inf)


class Batcher[CorpusType: Corpus](ABC):
    """Loads `questions`, which are listed by story key.

    For the controls, `story_overrides` maps a key to the key of a substitute story, or to None for no story.
    Batchers that share `tensor_cache` share its entries, so they must have the same questions for each key.
    """

    scoring_batch_size: ClassVar[int]

    def __init__(
        self,
        corpus: CorpusType,
        tensor_cache: TensorCache,
        questions: Mapping[str, Sequence[Question]],
        story_overrides: Mapping[str, str | None] | None = None,
    ) -> None:
        self.corpus = corpus
        self.tensor_cache = tensor_cache
        self.device = tensor_cache.device
        self.questions = questions
        self.story_overrides = story_overrides or {}

    @abstractmethod
    def create_groups(self, keys: Iterable[str], model: BatchedModel | None = None, batch_size: int = 0) -> list[Group]:
        """Partition `keys`, in order, into groups whose questions `model` can read in one batch."""

    @abstractmethod
    def load_group(self, model: BatchedModel, group: Group) -> Batch:
        """Return all of the group's questions as one batch."""

    @abstractmethod
    def predict(self, models: Sequence[BatchedModel], group: Group) -> list[Prediction]:
        """Return the ensemble's answer to each of the group's questions."""

    def regroup_for_epoch(self, model: BatchedModel, indices: GroupIndices, batch_size: int) -> GroupIndices:
        """Return the same questions as `indices`, in the groups that one training epoch uses."""
        return indices

    def get_questions(self, group: Group) -> list[Question]:
        return [question for key in group for question in self.questions[key]]

    @torch.no_grad()
    def compute_log_probabilities(self, model: BatchedModel, group: Group) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the log-probabilities and the targets of the group's questions, batch by batch."""
        model.eval()
        full_batch = self.load_group(model, group)
        for indices in torch.arange(len(full_batch.targets)).split(self.scoring_batch_size):
            batch = full_batch.select_rows(indices, self.device)
            logits = batch.mask_logits(model(batch.story, *batch.inputs))
            yield logits.log_softmax(1), batch.targets

    def _average_probabilities(self, models: Sequence[BatchedModel], group: Group) -> Iterator[Tensor]:
        iterators = [self.compute_log_probabilities(model.to(self.device), group) for model in models]
        for outputs in zip(*iterators, strict=True):
            yield torch.stack([log_probabilities.exp() for log_probabilities, _ in outputs]).mean(0).cpu()

    def _load_batch(self, model: BatchedModel, group: Group, story_key: str | None) -> Batch:
        def read_columns() -> tuple[Any, ...]:
            questions = self._get_model_questions(group)
            inputs = tuple(model.read_questions(self.corpus, story_key, questions))
            auxiliary_targets = model.get_auxiliary_targets(questions)
            return inputs, model.get_targets(questions), auxiliary_targets, self._get_choice_mask(questions)

        model_key = (type(model).__name__, model.input_digest)
        story_keys = tuple(map(self._get_story_key, group))
        story = self.tensor_cache.get_on_device(
            (model_key, story_key), partial(model.read_story, self.corpus, story_key)
        )
        columns = self.tensor_cache.get_on_device((model_key, group, story_keys), read_columns)
        return Batch(story, *columns)

    def _get_story_key(self, key: str) -> str | None:
        return self.story_overrides.get(key, key)

    def _get_model_questions(self, group: Group) -> list[Question]:
        return self.get_questions(group)

    def _get_choice_mask(self, questions: Sequence[Question]) -> Tensor | None:
        return None


class MultipleChoiceBatcher(Batcher[Corpus]):
    """Stories are long, so a group is one movie, unless the model sets `shares_batches`."""

    scoring_batch_size = 64

    def create_groups(self, keys: Iterable[str], model: BatchedModel | None = None, batch_size: int = 0) -> list[Group]:
        """Merge consecutive movies up to `batch_size` questions (default: a scoring batch), if `model` allows it."""
        can_merge = model is not None and model.shares_batches
        groups: list[list[str]] = []
        capacity = 0
        for key in keys:
            question_count = len(self.questions[key])
            if question_count > capacity or not can_merge:
                groups.append([])
                capacity = batch_size or self.scoring_batch_size
            groups[-1].append(key)
            capacity -= question_count
        return list(map(tuple, groups))

    def regroup_for_epoch(self, model: BatchedModel, indices: GroupIndices, batch_size: int) -> GroupIndices:
        """Merge movies with few questions at random, so that batches are full."""
        if not model.shares_batches:
            return indices
        keys = [key for (key,) in indices]
        shuffled_keys = [keys[index] for index in torch.randperm(len(keys)).tolist()]
        if model.stacks_stories:
            shuffled_keys = self._sort_by_noisy_length(shuffled_keys)
        merged = {}
        for group in self.create_groups(shuffled_keys, model, batch_size):
            offsets = accumulate((len(self.questions[key]) for key in group), initial=0)
            merged[group] = torch.cat([indices[key,] + offset for key, offset in zip(group, offsets, strict=False)])
        return merged

    def load_group(self, model: BatchedModel, group: Group) -> Batch:
        batches = [self._load_batch(model, (key,), self._get_story_key(key)) for key in group]
        if len(batches) == 1:
            return batches[0]
        story = batches[0].story
        if model.stacks_stories:
            stories_by_key = {self._get_story_key(key): batch.story for key, batch in zip(group, batches, strict=True)}
            story = _concatenate_columns(stories_by_key.values())
        return Batch(
            story=story,
            inputs=_concatenate_columns(batch.inputs for batch in batches),
            targets=_concatenate_padded([batch.targets for batch in batches]),
            auxiliary_targets=_concatenate_padded([batch.auxiliary_targets for batch in batches]),
            choice_mask=_concatenate_padded([batch.choice_mask for batch in batches]),
        )

    def predict(self, models: Sequence[BatchedModel], group: Group) -> list[Prediction]:
        probabilities = torch.cat(list(self._average_probabilities(models, group)))
        question_counts = [len(self.questions[key]) for key in group]
        predictions = []
        for key, movie_probabilities in zip(group, probabilities.split(question_counts), strict=True):
            predictions += self._select_choices(models[0], key, movie_probabilities)
        return predictions

    def _sort_by_noisy_length(self, keys: list[str]) -> list[str]:
        """Return `keys` with stories of similar length next to each other, so that a batch has little padding."""
        line_counts = torch.tensor([self.corpus.get_line_count(key) for key in keys])
        noisy_counts = line_counts * (LENGTH_NOISE * torch.randn(len(keys))).exp()
        return [keys[index] for index in noisy_counts.argsort().tolist()]

    def _select_choices(self, model: BatchedModel, key: str, probabilities: Tensor) -> list[Prediction]:
        questions = self.questions[key]
        probabilities = probabilities[:, : max(len(question.choices) for question in questions)]
        probabilities = model.rerank_choices(self.corpus, self._get_story_key(key), questions, probabilities)
        rows = zip(questions, model.decode_answers(probabilities), probabilities.tolist(), strict=True)
        return [Prediction(answer, row[: len(question.choices)]) for question, answer, row in rows]

    def _get_choice_mask(self, questions: Sequence[Question]) -> Tensor:
        return get_choice_mask(questions)


class OpenAnswerBatcher(Batcher[OpenAnswerCorpus]):
    """Stories are short and each question refers to its story, so all stories form one group."""

    scoring_batch_size = 256

    def create_groups(self, keys: Iterable[str], model: BatchedModel | None = None, batch_size: int = 0) -> list[Group]:
        return [tuple(keys)]

    def load_group(self, model: BatchedModel, group: Group) -> Batch:
        return self._load_batch(model, group, story_key=None)

    def predict(self, models: Sequence[BatchedModel], group: Group) -> list[Prediction]:
        """Use a vote weighted by probability, because folds may have different answer vocabularies."""
        votes: list[dict[tuple[str, ...], float]] = [defaultdict(float) for _ in self.get_questions(group)]
        for _, matching_models in groupby(models, lambda model: model.input_digest):
            voters = list(matching_models)
            for totals, (words, probability) in zip(votes, self._decode_answers(voters, group), strict=True):
                totals[words] += probability * len(voters) / len(models)
        predictions = []
        for totals in votes:
            best_answer = max(totals, key=totals.__getitem__)
            predictions.append(Prediction(list(best_answer), [totals[best_answer]]))
        return predictions

    def _decode_answers(self, models: Sequence[BatchedModel], group: Group) -> Iterator[tuple[tuple[str, ...], float]]:
        """Yield each answer's words, and their joint probability including the end token."""
        for probabilities in self._average_probabilities(models, group):
            answers = models[0].decode_answers(probabilities)
            for words, word_probabilities in zip(answers, probabilities.amax(1).tolist(), strict=True):
                yield tuple(words), math.prod(word_probabilities[: len(words) + 1])

    def _get_model_questions(self, group: Group) -> list[Question]:
        if not self.story_overrides:
            return self.get_questions(group)
        return [
            self.corpus.replace_story(question, self.story_overrides[key])
            for key in group
            for question in self.questions[key]
        ]


def create_batcher(
    corpus: Corpus,
    tensor_cache: TensorCache,
    questions: Mapping[str, Sequence[Question]],
    story_overrides: Mapping[str, str | None] | None = None,
) -> Batcher[Any]:
    """Return the batcher for the corpus's type of answer."""
    if isinstance(corpus, OpenAnswerCorpus):
        return OpenAnswerBatcher(corpus, tensor_cache, questions, story_overrides)
    return MultipleChoiceBatcher(corpus, tensor_cache, questions, story_overrides)


def _concatenate_columns(tables: Iterable[Columns]) -> Columns:
    return tuple(map(_concatenate_padded, zip(*tables, strict=True)))


def _concatenate_padded(columns: Sequence[Any]) -> Any:
    """Concatenate the rows of `columns`, zero-padding tensors to the largest shape. Arrays are one-dimensional."""
    if columns[0] is None:
        return None
    if not isinstance(columns[0], Tensor):
        return np.concatenate(columns)
    shape = [max(sizes) for sizes in zip(*(column.shape[1:] for column in columns), strict=True)]
    if all([*column.shape[1:]] == shape for column in columns):
        return torch.cat(list(columns))
    result = columns[0].new_zeros(sum(map(len, columns)), *shape)
    for destination, column in zip(result.split(list(map(len, columns))), columns, strict=True):
        destination[*map(slice, column.shape)] = column
    return result
