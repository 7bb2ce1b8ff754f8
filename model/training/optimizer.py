"""Adam and Adagrad through the functional API: the classes in torch.optim import torch._dynamo, which is slow."""

from collections import defaultdict
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam

from model.base import Model, Recipe

ADAGRAD_INITIAL_ACCUMULATOR = 0.1  # TensorFlow's default, which the RWMN paper used


class ParameterState(NamedTuple):
    first_moment: Tensor  # Adagrad does not use it
    second_moment: Tensor  # for Adagrad, the sum of the squared gradients
    step_count: Tensor


class Optimizer:
    """The optimizer that `recipe` describes. Weight decay applies only to matrices."""

    def __init__(self, model: Model, recipe: Recipe) -> None:
        self.parameters = list(model.parameters())
        self.recipe = recipe
        # The parameters' indices, by learning rate and weight decay.
        self.groups: dict[tuple[float, float], list[int]] = defaultdict(list)
        l2_decay = 2 * recipe.l2 / recipe.batch  # the derivative of the L2 penalty, per question
        for index, (name, parameter) in enumerate(model.named_parameters()):
            learning_rate = recipe.learning_rate * model.get_learning_rate_scale(name)
            weight_decay = (recipe.weight_decay or l2_decay) if parameter.ndim > 1 else 0.0
            self.groups[learning_rate, weight_decay].append(index)
        self.states = [self._create_state(parameter) for parameter in self.parameters]

    @torch.no_grad()
    def step(self) -> None:
        """Update the parameters that have a gradient, and clear the gradients."""
        for (learning_rate, weight_decay), indices in self.groups.items():
            active_indices = [index for index in indices if self.parameters[index].grad is not None]
            self._update_parameters(active_indices, learning_rate, weight_decay)
        for parameter in self.parameters:
            parameter.grad = None

    def state_dict(self) -> list[tuple[Tensor, ...]]:
        """Return the states as plain tuples, which `torch.load` accepts with `weights_only`."""
        return [tuple(state) for state in self.states]

    def load_state_dict(self, saved_states: list[tuple[Tensor, ...]]) -> None:
        for tensor, saved_tensor in zip(chain(*self.states), chain(*saved_states), strict=True):
            tensor.copy_(saved_tensor)

    def _create_state(self, parameter: Tensor) -> ParameterState:
        is_adagrad = self.recipe.optimizer == "adagrad"
        return ParameterState(
            first_moment=torch.zeros_like(parameter),
            second_moment=torch.full_like(parameter, ADAGRAD_INITIAL_ACCUMULATOR if is_adagrad else 0.0),
            # Adagrad reads the step count on the host, and fused Adam on the device.
            step_count=torch.zeros((), device="cpu" if is_adagrad else parameter.device),
        )

    def _update_parameters(self, indices: list[int], learning_rate: float, weight_decay: float) -> None:
        if not indices:
            return
        parameters: list[Tensor] = [self.parameters[index] for index in indices]
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        states = [self.states[index] for index in indices]
        second_moments = [state.second_moment for state in states]
        step_counts = [state.step_count for state in states]
        if self.recipe.optimizer == "adagrad":
            adagrad(
                parameters,
                gradients,
                state_sums=second_moments,
                state_steps=step_counts,
                lr=learning_rate,
                lr_decay=0.0,
                eps=1e-10,
                weight_decay=weight_decay,
                maximize=False,
            )
        else:
            adam(
                parameters,
                gradients,
                exp_avgs=[state.first_moment for state in states],
                exp_avg_sqs=second_moments,
                max_exp_avg_sqs=[],
                state_steps=step_counts,
                lr=learning_rate,
                beta1=0.9,
                beta2=0.999,
                eps=1e-8,
                weight_decay=weight_decay,
                decoupled_weight_decay=bool(self.recipe.weight_decay),
                amsgrad=False,
                maximize=False,
                fused=True,
            )
