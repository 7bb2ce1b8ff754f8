"""Trains all models of a run: in each fold, the ensemble members with their restarts, and the question-only control."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from model.base import Model, Recipe
from model.data.batching import create_batcher
from model.data.context import TensorCache
from model.networks.baselines.rules import NearestAnswer
from model.training.loop import FitResult, fit_model, validate_model
from model.training.record import RETRAINED_CONTROL, VALIDATION_ACCURACY, deserialize_fields
from model.training.run_directory import get_checkpoint_directory
from model.training.runs import QUESTION_ONLY_MEMBER, Run
from pipeline.runtime.allocator import retain_freed_memory
from pipeline.runtime.escaping import escape_control_characters
from pipeline.runtime.progress import create_progress_bar

MAX_CONTROL_PATIENCE = 10  # epochs; without a story, the loss has no late drop after a plateau


def fit_folds(run: Run, tensor_cache: TensorCache, run_directory: Path, show_progress: bool) -> None:
    """Add the weights and learning curves of every fold to `run`, resuming from checkpoints in `run_directory`."""
    retain_freed_memory()
    trainer = FoldTrainer(run, tensor_cache, run_directory, show_progress)
    with trainer.progress_bar:
        for fold_index in range(len(run.record.folds)):
            trainer.fit_fold(fold_index)


class FoldTrainer:
    """Trains the folds of `run`, which share their batchers and one progress bar."""

    def __init__(self, run: Run, tensor_cache: TensorCache, run_directory: Path, show_progress: bool) -> None:
        self.run = run
        self.config = run.record.training
        self.recipe = deserialize_fields(Recipe, self.config)
        self.member_count = self.config["bag"] or self.config["ensemble"] or 1
        self.checkpoint_directory = get_checkpoint_directory(run_directory, run.record)

        questions = run.corpus.get_labelled_questions("train", "val")
        self.story_batcher = create_batcher(run.corpus, tensor_cache, questions)
        self.question_only_batcher = create_batcher(run.corpus, tensor_cache, questions, dict.fromkeys(questions))

        self.max_fits_per_fold = self.member_count * self.recipe.restarts + 1  # the last is the control
        max_fit_count = len(run.record.folds) * self.max_fits_per_fold
        label = escape_control_characters(run.record.model)
        self.progress_bar = create_progress_bar(label, max_fit_count, show_progress, unit="fit")

    def fit_fold(self, fold_index: int) -> None:
        """Train the fold's members and its question-only control, and store them in the run."""
        fold = self.run.record.folds[fold_index]
        for member in range(self.member_count):
            result = self._fit_with_restarts(fold_index, member)
            self.run.set_member_weights(fold_index, member, result.weights)
            fold.histories.append(result.history)

        control = self._fit(fold_index, (QUESTION_ONLY_MEMBER,), has_story=False)
        if not self._is_rule_sufficient(control, fold.validation_keys):
            fold.question_only = RETRAINED_CONTROL
            self.run.set_member_weights(fold_index, QUESTION_ONLY_MEMBER, control.weights)

        skipped_restart_count = (fold_index + 1) * self.max_fits_per_fold - self.progress_bar.n
        self.progress_bar.update(skipped_restart_count)

    def _fit_with_restarts(self, fold_index: int, member: int) -> FitResult:
        """Return the restart with the lowest validation loss. Restarts end at the recipe's `target_accuracy`."""
        best_result = self._fit(fold_index, (member, 0), has_story=True)
        for restart in range(1, self.recipe.restarts):
            if best_result.validation_accuracy >= self.recipe.target_accuracy:
                break
            result = self._fit(fold_index, (member, restart), has_story=True)
            if result.validation_loss < best_result.validation_loss:
                best_result = result
        return best_result

    def _fit(self, fold_index: int, fit_id: tuple[int | str, ...], has_story: bool) -> FitResult:
        """Train one model. `fit_id` is unique in the fold, and determines the seed and the checkpoint's name."""
        fold = self.run.record.folds[fold_index]
        recipe = self.recipe
        if not has_story:
            recipe = replace(recipe, patience=min(recipe.patience, MAX_CONTROL_PATIENCE))
        # With --seeds, each seed's folds get the random numbers of a separate run with that --seed.
        split_index = fold_index % (self.config["folds"] or 1)
        checkpoint_name = "-".join(map(str, (fold_index, *fit_id)))
        return fit_model(
            partial(self.run.create_model, fold_index),
            self.story_batcher if has_story else self.question_only_batcher,
            recipe,
            training_keys=fold.training_keys,
            validation_keys=fold.validation_keys,
            seed=(self.config["seed"] + fold.seed_offset, split_index, *fit_id),
            checkpoint_path=self.checkpoint_directory / f"{checkpoint_name}.pt",
            bootstrap=has_story and bool(self.config["bag"]),
            on_epoch_end=self._report_progress,
        )

    def _is_rule_sufficient(self, control: FitResult, validation_keys: list[str]) -> bool:
        """Return True if the nearest-answer rule is as strong a question-only control as the trained `control`."""
        # The rule needs choices, and validation does not measure a model's reranking.
        has_reranking = self.run.get_model_class().rerank_choices is not Model.rerank_choices
        if self.run.corpus.has_open_answers or has_reranking:
            return False
        rule = NearestAnswer().to(self.question_only_batcher.device)
        rule_metrics = validate_model(rule, self.question_only_batcher, validation_keys)
        return rule_metrics[VALIDATION_ACCURACY] >= control.validation_accuracy

    def _report_progress(self, result: FitResult) -> None:
        status = f"epoch {len(result.history) - 1}, validation accuracy {result.validation_accuracy:.1f}%"
        self.progress_bar.set_postfix_str(status, refresh=False)
        self.progress_bar.update(result.is_done(self.recipe))


@contextmanager
def ensure_reproducibility(device: torch.device) -> Iterator[None]:
    """Use deterministic kernels on a GPU and flush denormals, and restore the caller's random state on exit."""
    is_gpu = device.type == "cuda"
    enables_determinism = is_gpu and not torch.are_deterministic_algorithms_enabled()
    with torch.random.fork_rng([device] if is_gpu else []):
        if enables_determinism:
            torch.use_deterministic_algorithms(True, warn_only=True)
        torch.set_flush_denormal(True)  # weight decay and saturated gates produce denormals, which slow Intel CPUs
        try:
            yield
        finally:
            torch.set_flush_denormal(False)
            if enables_determinism:
                torch.use_deterministic_algorithms(False)
