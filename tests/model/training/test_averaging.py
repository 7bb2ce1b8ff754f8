import pytest
import torch

from model.training.averaging import MovingAverage


def test_the_average_is_a_mean_and_then_decays_exponentially(device):
    model = torch.nn.BatchNorm1d(1).to(device)
    average = MovingAverage(model, decay=0.75)
    averages = []
    for step_index, value in enumerate([2.0, 4.0, 6.0, 8.0, 13.0]):
        torch.nn.init.constant_(model.weight, value)
        model.running_mean.fill_(value)
        average.update(step_index)
        averages.append(average.model.weight.item())
    assert averages == pytest.approx([2, 3, 4, 5, 0.75 * 5 + 0.25 * 13])
    assert average.model.running_mean.item() == 13


def test_a_frozen_integer_parameter_is_unchanged():
    model = torch.nn.Linear(1, 1)
    model.indices = torch.nn.Parameter(torch.arange(3), requires_grad=False)
    average = MovingAverage(model, decay=0.9)
    for step_index in range(2):
        average.update(step_index)
    assert average.model.indices.tolist() == [0, 1, 2]
