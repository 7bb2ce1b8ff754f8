import numpy as np
import pytest
import torch

from model.networks.ops.recurrence import GRU, PackedLayout


@pytest.mark.parametrize(
    ("hidden_size", "is_bidirectional", "has_external_gate"),
    [(3, False, False), (3, True, False), (1, True, False), (3, False, True)],
)
@pytest.mark.parametrize("lengths", [[1], [2, 4, 1, 4]])
def test_backward_pass_matches_finite_differences(hidden_size, is_bidirectional, has_external_gate, lengths):
    torch.manual_seed(0)
    gru = GRU(2, hidden_size, is_bidirectional, has_external_gate).double()
    layout = PackedLayout(np.array(lengths))
    projected = gru.project(torch.randn(sum(lengths), 2).double()).detach().requires_grad_()
    update_gate = torch.rand(sum(lengths), 1).double().requires_grad_() if has_external_gate else None

    def compute_states(projected, update_gate, _recurrent_weight):
        # gradcheck perturbs the parameter in place, so `gru` sees each change.
        return gru.scan(projected, layout.batch_sizes, update_gate)

    assert torch.autograd.gradcheck(compute_states, (projected, update_gate, gru.recur))
