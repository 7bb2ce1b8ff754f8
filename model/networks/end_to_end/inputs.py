"""The cached inputs of the end-to-end networks.

Shapes: s stories, b questions, c choices, t tokens, m slots, f fixed similarities, e stem bag entries.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor


class StoryInputs(NamedTuple):
    """The distinct stories of a batch."""

    story_ids: np.ndarray  # (s,)
    slot_counts: np.ndarray  # (s,)
    stem_ids: Tensor  # (s, e)
    stem_weights: Tensor  # (s, e)
    bag_sizes: Tensor  # (s, m): how many of the entries belong to each slot
    rows: Tensor  # (s, m, row width): the cached rows of each slot, summed and normalized


class QuestionInputs(NamedTuple):
    story_ids: np.ndarray  # (b,)
    choice_mask: Tensor  # (b, c)
    choice_features: Tensor  # (b, c, choice features)
    sentence_embeddings: Tensor  # (b, 1 + c, encoder width); the width is 0 without a sentence encoder
    similarity: Tensor  # (b, c, m, 3f), or empty without fixed similarities
    token_ids: Tensor  # (b, t)
    text_indices: Tensor  # (b, t)
    token_features: Tensor  # (b, t, token features)
    match_codes: Tensor  # (b, t, m)
