"""The projection of the cached rows into the memory's space.

Shapes: s stories, m slots, n examples, w row width, d embedding width.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from model.networks.end_to_end.inputs import StoryInputs
from pipeline.runtime.devices import to_device

FOLD_COUNT = 5
RIDGE_PENALTY = 1.0


class RowProjection(nn.Module):
    """A linear layer that starts at zero, so that it does no harm on a small training set."""

    def __init__(self, row_width: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(row_width, width))

    def forward(self, stories: StoryInputs) -> Tensor:
        return stories.rows.float() @ self.weight  # (s, m, d)


class FusedRowProjection(RowProjection):
    """Adds a ridge regression from the fused rows to the correct choices, which needs far fewer examples than SGD.

    A regression fits its own examples almost exactly, and the rest of the network would learn to rely on it alone.
    In training mode, each story is therefore projected by a regression that was fitted to the other folds' stories.
    """

    row_mean: Tensor
    regression: Tensor
    held_out_regressions: Tensor

    def __init__(self, row_width: int, width: int) -> None:
        super().__init__(row_width, width)
        self.register_buffer("row_mean", torch.zeros(row_width))
        self.register_buffer("regression", torch.zeros(row_width, width))
        self.register_buffer("held_out_regressions", torch.zeros(FOLD_COUNT, row_width, width), persistent=False)

    def fit_regressions(self, rows: Tensor, targets: Tensor, story_ids: np.ndarray) -> None:
        """Fit the regressions from `rows` (n, w) to `targets` (n, d). `story_ids` (n,) determines the folds."""
        self.row_mean.copy_(rows.mean(0))
        rows = rows - self.row_mean
        targets = targets - targets.mean(0)
        self.regression.copy_(_solve_ridge(rows, targets))
        for fold, regression in enumerate(self.held_out_regressions):
            is_training = torch.from_numpy(story_ids % FOLD_COUNT != fold)
            regression.copy_(_solve_ridge(rows[is_training], targets[is_training]))

    def forward(self, stories: StoryInputs) -> Tensor:
        has_video = stories.rows.any(2, keepdim=True)
        rows = (stories.rows - self.row_mean) * has_video
        predictions = self._predict_held_out(rows, stories.story_ids) if self.training else rows @ self.regression
        return rows @ self.weight + normalize(predictions, dim=2)

    def _predict_held_out(self, rows: Tensor, story_ids: np.ndarray) -> Tensor:
        predictions = rows.new_empty(*rows.shape[:2], self.regression.shape[1])
        for fold, regression in enumerate(self.held_out_regressions):
            indices = to_device(torch.from_numpy(np.flatnonzero(story_ids % FOLD_COUNT == fold)), rows.device)
            predictions[indices] = rows[indices] @ regression
        return predictions


def _solve_ridge(rows: Tensor, targets: Tensor) -> Tensor:
    """Return the weights (w, d), from the dual form, because there are fewer examples than columns."""
    gram = rows @ rows.T
    gram.diagonal().add_(RIDGE_PENALTY)
    return rows.T @ torch.linalg.solve(gram, targets)
