from copy import deepcopy
from functools import partial

import pytest
import torch

from model.base import Model, Recipe
from model.training.optimizer import Optimizer


class LinearModel(Model):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(3, 4))
        self.bias = torch.nn.Parameter(torch.randn(3))

    def forward(self, inputs):
        return inputs @ self.weight.T + self.bias


@pytest.mark.parametrize(
    ("recipe", "reference_class", "weight_decay"),
    [
        (Recipe(weight_decay=0.3), torch.optim.AdamW, 0.3),
        (Recipe(l2=1.6), torch.optim.Adam, 0.1),
        (Recipe("adagrad"), partial(torch.optim.Adagrad, initial_accumulator_value=0.1), 0),
    ],
)
def test_updates_match_torch_optim(recipe, reference_class, weight_decay, device):
    torch.manual_seed(0)
    model = LinearModel().to(device)
    inputs = torch.randn(5, 4).to(device)
    optimizer = Optimizer(model, recipe)
    reference_model = deepcopy(model)
    parameter_groups = [
        {"params": [reference_model.weight], "weight_decay": weight_decay},
        {"params": [reference_model.bias], "weight_decay": 0},
    ]
    reference_optimizer = reference_class(parameter_groups, recipe.learning_rate)
    for _ in range(20):
        model(inputs).square().sum().backward()
        optimizer.step()
        reference_optimizer.zero_grad()
        reference_model(inputs).square().sum().backward()
        reference_optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference_model.state_dict(), atol=1e-6, rtol=0)
