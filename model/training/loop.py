"""The training loop that every model shares, with early stopping and checkpoints."""

import math
import pickle
import time
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import nll_loss

from model.base import IGNORE_INDEX, Model, Recipe, flatten_answer_words
from model.data.batching import Batcher, Group, GroupIndices
from model.training.averaging import MovingAverage
from model.training.optimizer import Optimizer
from model.training.record import TRAINING_LOSS, VALIDATION_ACCURACY, VALIDATION_LOSS, EpochMetrics
from pipeline.errors import RwmnError
from pipeline.runtime.atomic import open_atomic
from pipeline.runtime.digests import compute_digest

CHECKPOINT_INTERVAL_SECONDS = 10.0
MIN_LOSS_IMPROVEMENT = 1e-3  # of the validation loss, for an epoch to become the best
SEED_HEX_DIGITS = 15  # 60 bits fit torch's 64-bit seed
# Keys in a checkpoint file.
FIT_RESULT_KEY = "fitted"
VALIDATED_MODEL_KEY = "kept"


def find_best_epoch(history: Sequence[EpochMetrics]) -> int:
    """Return the last epoch that lowered the best validation loss by more than MIN_LOSS_IMPROVEMENT."""
    best_epoch = 0
    for epoch, metrics in enumerate(history):
        if metrics[VALIDATION_LOSS] < history[best_epoch][VALIDATION_LOSS] - MIN_LOSS_IMPROVEMENT:
            best_epoch = epoch
    return best_epoch


@dataclass
class FitResult:
    """The weights of the best epoch, and the metrics of every epoch. Epoch 0 evaluates the initial weights."""

    weights: dict[str, Tensor] = field(default_factory=dict)
    history: list[EpochMetrics] = field(default_factory=list)

    @property
    def validation_loss(self) -> float:
        """The validation loss of the best epoch."""
        return self.history[find_best_epoch(self.history)][VALIDATION_LOSS]

    @property
    def validation_accuracy(self) -> float:
        """The validation accuracy of the best epoch, in percent."""
        return self.history[find_best_epoch(self.history)][VALIDATION_ACCURACY]

    def is_done(self, recipe: Recipe) -> bool:
        """Return True at the epoch limit, on early stopping, or if the loss is too low to improve."""
        if not self.history:
            return False
        last_epoch = min(recipe.epochs, find_best_epoch(self.history) + recipe.patience)
        return len(self.history) > last_epoch or self.validation_loss < MIN_LOSS_IMPROVEMENT


def fit_model(
    create_model: Callable[[], Model],
    batcher: Batcher[Any],
    recipe: Recipe,
    *,
    training_keys: Sequence[str],
    validation_keys: Sequence[str],
    seed: object,
    checkpoint_path: Path,
    bootstrap: bool,
    on_epoch_end: Callable[[FitResult], None],
) -> FitResult:
    """Train one model, resuming from `checkpoint_path` if that exists.

    Each epoch is seeded separately, so resuming does not change the result. With `bootstrap`, the training questions
    are sampled with replacement.
    """
    _set_seed(seed)
    model = create_model().to(batcher.device)
    training_batches = (batcher.load_group(model, group) for group in batcher.create_groups(training_keys, model))
    model.initialize_weights(batcher.corpus, training_batches)
    if not list(model.parameters()):
        recipe = replace(recipe, epochs=0)
    average = MovingAverage(model, recipe.ema_decay) if recipe.ema_decay else None
    validated_model = average.model if average else model
    training_indices = _sample_training_indices(batcher, training_keys, bootstrap)
    optimizer = Optimizer(model, recipe)
    components = {"model": model, VALIDATED_MODEL_KEY: validated_model, "optimizer": optimizer}
    result = _load_checkpoint(checkpoint_path, components)

    last_save_time = time.monotonic()
    while not result.is_done(recipe):
        epoch = len(result.history)
        _set_seed(seed, epoch)
        training_loss = None
        if epoch > 0:
            training_loss = _train_epoch(model, average, batcher, training_indices, optimizer, recipe, epoch)
        validation_metrics = validate_model(validated_model, batcher, validation_keys)
        result.history.append({TRAINING_LOSS: training_loss, **validation_metrics})
        if find_best_epoch(result.history) == epoch:
            result.weights = deepcopy(validated_model.state_dict())
        on_epoch_end(result)
        if result.is_done(recipe):
            _save_checkpoint(checkpoint_path, result, components={})
        elif time.monotonic() - last_save_time > CHECKPOINT_INTERVAL_SECONDS:
            _save_checkpoint(checkpoint_path, result, components)
            last_save_time = time.monotonic()
    return result


def validate_model(model: Model, batcher: Batcher[Any], keys: Sequence[str]) -> EpochMetrics:
    """Return the mean loss and the accuracy, in percent, on the questions of the movies `keys`."""
    # Summed in place: keeping a small tensor for each movie would fragment the memory that its story frees.
    total_loss = torch.zeros((), dtype=torch.float64, device=batcher.device)
    correct_count = torch.zeros_like(total_loss)
    question_count = 0
    for group in batcher.create_groups(keys, model):
        for log_probabilities, targets in batcher.compute_log_probabilities(model, group):
            flat_log_probabilities, flat_targets = flatten_answer_words(log_probabilities, targets)
            total_loss += nll_loss(flat_log_probabilities, flat_targets, ignore_index=IGNORE_INDEX, reduction="sum")
            correct_count += _count_correct_answers(log_probabilities, targets)
            question_count += len(targets)
    mean_loss = total_loss.item() / question_count
    if not math.isfinite(mean_loss):
        raise RwmnError(f"Training diverged: the validation loss is {mean_loss}. Try another --seed or --recipe.")
    return {VALIDATION_LOSS: mean_loss, VALIDATION_ACCURACY: 100 * correct_count.item() / question_count}


def _count_correct_answers(log_probabilities: Tensor, targets: Tensor) -> Tensor:
    """Return the number of labelled questions for which every answer word is predicted. A choice is one word."""
    is_correct = (log_probabilities.argmax(1) == targets).view(len(targets), -1)  # (b, words)
    has_target = (targets != IGNORE_INDEX).view(len(targets), -1)  # (b, words)
    return ((is_correct == has_target).all(1) & has_target[:, 0]).sum()


def _train_epoch(
    model: Model,
    average: MovingAverage[Model] | None,
    batcher: Batcher[Any],
    training_indices: GroupIndices,
    optimizer: Optimizer,
    recipe: Recipe,
    epoch: int,
) -> float:
    """Train for one epoch, and return the mean cross entropy. Only that final read synchronizes a GPU."""
    model.train()
    batches = _create_shuffled_batches(batcher.regroup_for_epoch(model, training_indices, recipe.batch), recipe.batch)
    question_count = sum(len(indices) for _, indices in batches)
    # Dividing by the mean batch size, and not by each batch's size, gives every question the same weight.
    loss_scale = len(batches) / question_count
    total_loss = torch.zeros((), device=batcher.device)
    # Consecutive batches of one group load it once, even if the tensor cache is full.
    load_group = lru_cache(maxsize=1)(partial(batcher.load_group, model))
    first_step_index = (epoch - 1) * len(batches)  # checkpoints do not store the step count
    for step_index, (group, indices) in enumerate(batches, first_step_index):
        batch = load_group(group).select_rows(indices, batcher.device)
        loss = model.compute_loss(batch, recipe.label_smoothing)
        ((loss.cross_entropy + loss.auxiliary) * loss_scale).backward()
        if recipe.max_gradient_norm:
            torch.nn.utils.clip_grad_norm_(optimizer.parameters, recipe.max_gradient_norm, foreach=True)
        optimizer.step()
        if average:
            average.update(step_index)
        total_loss += loss.cross_entropy.detach()
    return total_loss.item() / question_count


def _create_shuffled_batches(indices_by_group: GroupIndices, max_batch_size: int) -> list[tuple[Group, Tensor]]:
    """Split each group's questions at random into batches of nearly equal size, and return those in random order."""
    batches = []
    for group, indices in indices_by_group.items():
        shuffled_indices = indices[torch.randperm(len(indices))]
        batch_count = math.ceil(len(indices) / max_batch_size)
        batches += [(group, batch_indices) for batch_indices in shuffled_indices.tensor_split(batch_count)]
    return [batches[index] for index in torch.randperm(len(batches)).tolist()]


def _sample_training_indices(batcher: Batcher[Any], keys: Sequence[str], bootstrap: bool) -> GroupIndices:
    """Return each group's question indices: all of them or, with `bootstrap`, a sample over all groups."""
    groups = batcher.create_groups(keys)
    group_sizes = [len(batcher.get_questions(group)) for group in groups]
    question_count = sum(group_sizes)
    sample = torch.randint(question_count, (question_count,)) if bootstrap else torch.arange(question_count)
    counts_by_group = sample.bincount(minlength=question_count).split(group_sizes)  # how often each question occurs
    return {
        group: torch.repeat_interleave(counts)
        for group, counts in zip(groups, counts_by_group, strict=True)
        if counts.any()
    }


def _set_seed(*seed_parts: object) -> None:
    seed = int(compute_digest(*seed_parts)[:SEED_HEX_DIGITS], 16)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


def _save_checkpoint(path: Path, result: FitResult, components: dict[str, Any]) -> None:
    states = {name: component.state_dict() for name, component in components.items()}
    with open_atomic(path) as file:
        torch.save({FIT_RESULT_KEY: vars(result), **states}, file)


def _load_checkpoint(path: Path, components: dict[str, Any]) -> FitResult:
    """Restore the state of `components` from `path`, and return the result so far. It is empty without a checkpoint."""
    if not path.exists():
        return FitResult()
    try:
        checkpoint = torch.load(path, "cpu", weights_only=True)
    except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise RwmnError(f"{path}: the checkpoint is damaged. Delete it, and train again.") from error
    result = FitResult(**checkpoint.pop(FIT_RESULT_KEY))
    for name, state in checkpoint.items():
        components[name].load_state_dict(state)
    return result
