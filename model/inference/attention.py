"""A run's attention over the lines of a story."""

import torch
from torch import Tensor

from model.reporting.replies import Line
from model.training.runs import Run
from pipeline.records import Question


@torch.no_grad()
def compute_attention(run: Run, key: str, question: Question) -> Tensor | None:
    """Return the (passes, lines) attention, averaged over the models that answer for movie `key`.

    Return None if the models do not use the story.
    """
    attentions = [model.cpu().attention(run.corpus, key, question) for model in run.get_ensemble(key)]
    available = [weights for weights in attentions if weights is not None]
    return torch.stack(available).mean(0) if available else None


def select_top_indices(weights: Tensor, max_count: int) -> list[int]:
    """Return the indices of up to `max_count` positive `weights`, in descending order of weight."""
    indices = weights.argsort(descending=True, stable=True)[:max_count].tolist()
    return [index for index in indices if weights[index] > 0]


def select_top_lines(run: Run, key: str, weights: Tensor, max_count: int) -> list[Line]:
    """Return up to `max_count` lines of the story of movie `key`, in descending order of `weights`."""
    story = run.corpus.story(key)
    indices = select_top_indices(weights, max_count)
    return [Line.from_story(story, run.corpus.source, index, weights[index].item()) for index in indices]
