"""GRUs over packed sequences of unequal length.

The recurrence has a hand-written backward pass, whose loop contains only the terms that depend on the next step.
`nn.GRU` cannot take the attention GRU's external update gate, and on a CPU both it and a loop under autograd make a
training step on long stories over 1.5 times slower.

Shapes: b sequences, n steps of the longest, d hidden size. A packed tensor has one row per (step, sequence) pair.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from model.networks.ops.operations import linear, matmul, pad_rows
from pipeline.runtime.devices import CPU, to_device

CANDIDATE, RESET, UPDATE = range(3)  # the order of the gates in the stored weights


class PackedLayout:
    """The indices of packed sequences: time-major, with longer sequences first within a step, as in `PackedSequence`.

    They are computed on the CPU from `lengths`, so that no loop over the steps synchronizes with a GPU.
    """

    def __init__(self, lengths: np.ndarray, device: torch.device = CPU) -> None:
        order = np.argsort(-lengths, kind="stable")
        is_active = np.arange(lengths.max())[:, None] < lengths[order]  # (n, b)
        steps, ranks = is_active.nonzero()
        sequences = order[ranks]
        row_indices = np.zeros(is_active.shape, np.int64)
        row_indices[steps, sequences] = np.arange(len(steps))

        def to_tensor(indices: np.ndarray) -> Tensor:
            return to_device(torch.from_numpy(indices), device)

        self.lengths = lengths
        self.batch_sizes: list[int] = is_active.sum(1).tolist()  # the number of sequences at each step
        self.step_indices = to_tensor(steps)  # (rows,)
        self.sequence_indices = to_tensor(sequences)  # (rows,)
        self.row_indices = to_tensor(row_indices)  # (n, b)
        self.last_rows = to_tensor(row_indices[lengths - 1, np.arange(len(lengths))])  # (b,): each sequence's final row
        # (rows,): the permutation that reverses every sequence. It is its own inverse.
        self.reversed_rows = to_tensor(row_indices[lengths[sequences] - 1 - steps, sequences])

    def pack(self, padded: Tensor) -> Tensor:
        """Convert (b, n, ...) to (rows, ...)."""
        return padded[self.sequence_indices, self.step_indices]

    def unpack(self, packed: Tensor, fill_value: float) -> Tensor:
        """Convert (rows,) to (b, n), padded with `fill_value`."""
        return packed.new_full(self.row_indices.T.shape, fill_value).index_put(
            (self.sequence_indices, self.step_indices), packed
        )


class GRU(nn.Module):
    """Equations 1-4 of Xiong et al. The attention GRU (eq. 11) takes its update gate as an input."""

    def __init__(
        self, input_size: int, hidden_size: int, is_bidirectional: bool = False, has_external_gate: bool = False
    ) -> None:
        super().__init__()
        direction_count = 2 if is_bidirectional else 1
        gate_count = 2 if has_external_gate else 3
        self.shape = (direction_count, gate_count, hidden_size)
        # `feed` (the input weights W) and `recur` (the recurrent weights U) are keys of stored state_dicts.
        self.feed = nn.Linear(input_size, math.prod(self.shape))
        self.recur = nn.Parameter(torch.empty(direction_count, hidden_size, gate_count * hidden_size))
        input_bound = math.sqrt(6 / (input_size + hidden_size))  # Xavier initialization, per gate
        recurrent_bound = math.sqrt(3 / hidden_size)
        nn.init.uniform_(self.feed.weight, -input_bound, input_bound)
        nn.init.uniform_(self.recur, -recurrent_bound, recurrent_bound)
        nn.init.zeros_(self.feed.bias)

    def project(self, inputs: Tensor) -> Tensor:
        """Return the input terms W x + b, (rows, directions, gates, d)."""
        return (linear(inputs, self.feed.weight) + self.feed.bias).unflatten(-1, self.shape)

    def scan(self, projected: Tensor, batch_sizes: list[int], update_gate: Tensor | None = None) -> Tensor:
        """Return the states (rows, directions, d) from packed `projected` inputs. `update_gate` is (rows, 1)."""
        return _Recurrence.apply(projected, self.recur, update_gate, batch_sizes)

    def forward(self, inputs: Tensor, layout: PackedLayout) -> Tensor:
        """Return the state (rows, d) at each row of the packed `inputs`, summed over the directions."""
        projected = self.project(inputs)
        if self.shape[0] == 1:
            return self.scan(projected, layout.batch_sizes).squeeze(1)
        forward_inputs, backward_inputs = projected.unbind(1)
        projected = torch.stack([forward_inputs, backward_inputs.index_select(0, layout.reversed_rows)], 1)
        forward_states, backward_states = self.scan(projected, layout.batch_sizes).unbind(1)
        return forward_states + backward_states.index_select(0, layout.reversed_rows)

    def step(self, inputs: Tensor, state: Tensor) -> Tensor:
        """Return the state (b, d) after one step of a unidirectional GRU."""
        input_terms = self.project(inputs)[:, 0].unbind(1)
        state_terms = (state @ self.recur[0]).chunk(3, 1)
        reset = (input_terms[RESET] + state_terms[RESET]).sigmoid()
        update = (input_terms[UPDATE] + state_terms[UPDATE]).sigmoid()
        candidate = (input_terms[CANDIDATE] + reset * state_terms[CANDIDATE]).tanh()
        return torch.lerp(state, candidate, update)


class _Recurrence(torch.autograd.Function):
    """h' = z·c + (1 − z)·h, with c = tanh(x_c + r·(h U_c)), r = σ(x_r + h U_r), and z = σ(x_z + h U_z) or given.

    `projected` is x, (rows, directions, gates, d). `weight` is U, (directions, d, gates·d). Both loops write in place
    to views that are split beforehand, because creating a view costs as much as a step's arithmetic.
    """

    @staticmethod
    def forward(
        ctx: Any, projected: Tensor, weight: Tensor, update_gate: Tensor | None, batch_sizes: list[int]
    ) -> Tensor:
        row_count, direction_count, _, hidden_size = projected.shape
        activations = projected.clone(memory_format=torch.contiguous_format)  # x, overwritten by c, r and z
        state_terms = torch.empty_like(activations)  # h U
        states = projected.new_empty(row_count, direction_count, hidden_size)
        updates = activations[:, :, UPDATE] if update_gate is None else update_gate[:, None]
        multiply: Callable[..., Tensor]
        if direction_count == 1:
            multiply = torch.mm
        elif hidden_size == 1:
            multiply = torch.mul  # on a GPU, a batched outer product needs a C compiler
        else:
            multiply = torch.bmm
        matrices = weight.squeeze(0)

        steps = zip(
            _view_as_matrices(state_terms).split(batch_sizes, -2),
            state_terms[:, :, RESET:].split(batch_sizes),
            state_terms[:, :, CANDIDATE].split(batch_sizes),
            activations[:, :, RESET:].split(batch_sizes),
            activations[:, :, RESET].split(batch_sizes),
            activations[:, :, CANDIDATE].split(batch_sizes),
            updates.split(batch_sizes),
            states.split(batch_sizes),
            strict=True,
        )
        state = projected.new_zeros(batch_sizes[0], direction_count, hidden_size)
        for product, gate_terms, candidate_term, gates, reset, candidate, update, next_state in steps:
            if len(state) > len(next_state):
                state = state[: len(next_state)]
            multiply(_view_as_matrices(state), matrices, out=product)
            gates.add_(gate_terms).sigmoid_()
            candidate.addcmul_(reset, candidate_term).tanh_()
            state = torch.lerp(state, candidate, update, out=next_state)
        ctx.save_for_backward(activations, state_terms, states, weight, updates)
        ctx.batch_sizes = batch_sizes
        return states

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        activations, state_terms, states, weight, updates = ctx.saved_tensors
        has_external_gate = activations.shape[2] == 2
        candidates = activations[:, :, CANDIDATE]
        resets = activations[:, :, RESET]
        previous_states = _get_previous_states(states, ctx.batch_sizes)

        # The local derivatives of h', for all steps at once.
        carry = 1 - updates  # ∂h'/∂h, apart from the path through U
        candidate_derivative = torch.addcmul(updates, updates * candidates, candidates, value=-1)  # ∂h'/∂x_c
        update_derivative = candidates - previous_states  # ∂h'/∂z
        grad_terms = torch.empty_like(activations)  # ∂h'/∂(h U), until `_backpropagate_steps`
        torch.mul(candidate_derivative, resets, out=grad_terms[:, :, CANDIDATE])
        torch.mul(grad_terms[:, :, CANDIDATE], state_terms[:, :, CANDIDATE], out=grad_terms[:, :, RESET])
        grad_terms[:, :, RESET].mul_(1 - resets)
        if not has_external_gate:
            torch.mul(update_derivative, updates, out=grad_terms[:, :, UPDATE]).mul_(carry)

        grad_states = grad_output.clone(memory_format=torch.contiguous_format)
        _backpropagate_steps(grad_states, grad_terms, carry, weight, ctx.batch_sizes)

        directions = zip(previous_states.unbind(1), grad_terms.flatten(2).unbind(1), strict=True)
        grad_weight = torch.stack([matmul(pad_rows(state).T, pad_rows(grad)) for state, grad in directions])
        # x and h U have the same gradient, except at the candidate, where only h U is multiplied by r.
        torch.mul(candidate_derivative, grad_states, out=grad_terms[:, :, CANDIDATE])
        grad_gate = None
        if has_external_gate:
            grad_gate = update_derivative.mul_(grad_states)[:, 0].sum_to_size(updates[:, 0].shape)
        return grad_terms, grad_weight, grad_gate, None


def _backpropagate_steps(
    grad_states: Tensor, grad_terms: Tensor, carry: Tensor, weight: Tensor, batch_sizes: list[int]
) -> None:
    """Backpropagate through time, in place.

    `grad_states` accumulates the gradients from later steps. `grad_terms` changes from ∂h'/∂(h U) to ∂loss/∂(h U).
    """
    transposed_weight = weight.mT.contiguous().squeeze(0)
    add_product = Tensor.addmm_ if len(weight) == 1 else Tensor.baddbmm_
    state_steps = grad_states.split(batch_sizes)
    broadcast_steps = grad_states[:, :, None].split(batch_sizes)
    term_steps = grad_terms.split(batch_sizes)
    carry_steps = carry.split(batch_sizes)
    state_matrices = _view_as_matrices(grad_states).split(batch_sizes, -2)
    term_matrices = _view_as_matrices(grad_terms).split(batch_sizes, -2)
    for step in range(len(batch_sizes) - 1, 0, -1):
        term_steps[step].mul_(broadcast_steps[step])
        previous = state_steps[step - 1]
        previous_matrices = state_matrices[step - 1]
        if batch_sizes[step] < batch_sizes[step - 1]:
            previous = previous[: batch_sizes[step]]
            previous_matrices = previous_matrices[..., : batch_sizes[step], :]
        previous.addcmul_(state_steps[step], carry_steps[step])
        add_product(previous_matrices, term_matrices[step], transposed_weight)
    term_steps[0].mul_(broadcast_steps[0])


def _get_previous_states(states: Tensor, batch_sizes: list[int]) -> Tensor:
    """Return the state before each row of the packed `states`, which is zero at the first step."""
    sizes = torch.tensor(batch_sizes)
    previous_rows = torch.arange(batch_sizes[0], len(states)) - sizes[:-1].repeat_interleave(sizes[1:])
    previous_states = states.index_select(0, to_device(previous_rows, states.device))
    return pad(previous_states, (0, 0, 0, 0, batch_sizes[0], 0))


def _view_as_matrices(values: Tensor) -> Tensor:
    """View (rows, directions, ...) as (directions, rows, features), or as (rows, features) for one direction."""
    if values.shape[1] == 1:
        return values.view(len(values), -1)
    return values.flatten(2).transpose(0, 1)
