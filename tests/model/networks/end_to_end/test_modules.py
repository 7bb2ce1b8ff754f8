"""The shared modules, against loops over their definitions."""

from itertools import product
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from model.networks.end_to_end import projection
from model.networks.end_to_end.cells import CHANNEL_SCALE, BilinearPooling, ExactMatches
from model.networks.end_to_end.embeddings import StemEmbedding
from model.networks.end_to_end.rwmn import WriteNetwork
from tests.model.reference import perturb_parameters


def test_slot_embeddings_are_weighted_sums_that_ignore_padding():
    torch.manual_seed(0)
    stems = StemEmbedding(vocabulary_size=5, width=3)
    perturb_parameters(stems, 0.3)
    ids = torch.tensor([[1, 4, 90], [2, 0, 0]])
    weights = torch.tensor([[0.5, 1, 2], [3, 0, 0]])
    stories = SimpleNamespace(stem_ids=ids, stem_weights=weights, bag_sizes=torch.tensor([[1, 2], [1, 0]]))
    terms = stems(ids) * weights[..., None] * stems.log_weights[ids.clamp(max=6)].exp()
    expected = torch.stack([terms[0, 0], terms[0, 1] + terms[0, 2], terms[1, 0], torch.zeros(3)])
    assert_close(stems.embed_slots(stories).flatten(0, 1), expected)


def test_the_write_network_starts_as_triangular_windows():
    rows = torch.randn(1, 12, 4, generator=torch.Generator().manual_seed(0))
    memory = WriteNetwork([[9, 1, 3]], width=4)(rows)[0]
    for slot, (channel, radius) in product(range(12), enumerate([0, 1, 4])):
        window = sum(max(0, 1 - abs(slot - line) / (radius + 1)) * rows[0, line] for line in range(12))
        assert_close(memory[slot, channel], normalize(window, dim=0))


def test_bilinear_pooling_starts_with_the_dot_product_and_weights_each_dimension():
    torch.manual_seed(0)
    pool = BilinearPooling(width=4, rank=2)
    memory = torch.randn(1, 3, 2, 4)
    queries = torch.randn(1, 2, 4)
    channels = pool(memory, queries)[0] / CHANNEL_SCALE
    for text, slot, channel in product(range(2), range(3), range(2)):
        products = memory[0, slot, channel] * queries[0, text]
        expected = torch.stack([products.sum(), products @ pool.weight_offset[1]])
        assert_close(channels[text, slot, 2 * channel : 2 * channel + 2], expected)


def test_exact_matches_decode_the_windows_and_the_flags():
    codes = torch.tensor([[[5 + 8, 4, 1, 0], [0, 0, 5 + 16, 4]]])  # (1, 2 tokens, 4 slots)
    matches = ExactMatches()(codes, gates=torch.tensor([0.75, 0.25]).view(1, 1, 1, 2))[0, 0] / CHANNEL_SCALE
    expected = [[0.75, 0.75, 0.75, 0.75, 0], [0, 0.375, 0.6, 0, 0], [0.25, 0.25, 0.4, 0, 0.25], [0, 0.125, 0.2, 0, 0]]
    assert_close(matches, torch.tensor(expected))


def test_fused_rows_are_projected_by_the_other_folds_regression_only_in_training():
    generator = np.random.default_rng(0)
    rows = generator.normal(size=(10, 20)).astype(np.float32)
    targets = generator.normal(size=(10, 3)).astype(np.float32)
    story_ids = np.arange(10)
    project = projection.FusedRowProjection(20, 3)
    project.fit_regressions(torch.from_numpy(rows), torch.from_numpy(targets), story_ids)

    def predict_first_story(is_used):
        inputs = (rows - rows.mean(0))[is_used]
        gram = inputs.T @ inputs + projection.RIDGE_PENALTY * np.eye(20)
        weights = np.linalg.solve(gram, inputs.T @ (targets - targets.mean(0))[is_used])
        return normalize(torch.tensor((rows[0] - rows.mean(0)) @ weights).float(), dim=0)

    stories = SimpleNamespace(rows=torch.from_numpy(rows)[:, None], story_ids=story_ids)
    assert_close(project.train()(stories)[0, 0], predict_first_story(story_ids % projection.FOLD_COUNT != 0))
    assert_close(project.eval()(stories)[0, 0], predict_first_story(story_ids >= 0))
