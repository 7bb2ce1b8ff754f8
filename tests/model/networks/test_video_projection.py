import pytest
import torch
from torch.nn.functional import cross_entropy, normalize

from model.networks.video_projection import VideoProjection

QUESTION_COUNT = 400
CHOICE_COUNT = 4
FUSED_WIDTH = 500
VISUAL_WIDTH = 12


@pytest.mark.parametrize("is_informative", [True, False])
def test_gate_opens_only_if_video_predicts_held_out_answers(is_informative):
    torch.manual_seed(0)
    targets = torch.randint(CHOICE_COUNT, (QUESTION_COUNT,))
    noise = torch.randn(QUESTION_COUNT, 1, FUSED_WIDTH + VISUAL_WIDTH)
    signal = 3 * torch.randn(CHOICE_COUNT, FUSED_WIDTH + VISUAL_WIDTH)[targets, None]
    rows = normalize(noise + signal if is_informative else noise, dim=2)
    relevance = torch.ones(QUESTION_COUNT, 1)
    choices = torch.eye(CHOICE_COUNT).expand(QUESTION_COUNT, -1, -1)
    folds = torch.arange(QUESTION_COUNT)[:, None, None] % 2

    model = VideoProjection(FUSED_WIDTH, VISUAL_WIDTH, word_width=CHOICE_COUNT)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for _ in range(40):
        logits = model(rows, relevance, choices, folds)
        projection_loss = model.compute_loss(targets, rows, relevance, choices, folds)
        optimizer.zero_grad()
        (cross_entropy(logits, targets, reduction="sum") + projection_loss).backward()
        optimizer.step()

    assert projection_loss < 40  # each projection fits its training fold, even on noise
    if is_informative:
        assert model.gate > 0.5
    else:
        assert abs(model.gate) < 0.1
