import copy

import pytest
import torch
from helpers import assert_near

from raygrid import FusedAdam, reference


@pytest.mark.parametrize("size", [1, 4, 3_000_003])
def test_matches_oracle_and_clears_gradients(device, size):
    parameter = torch.randn(size, device=device, requires_grad=True)
    optimiser = FusedAdam([parameter], lr=0.1)
    expected = parameter.detach().double()
    moments = torch.zeros_like(expected), torch.zeros_like(expected)
    for step in range(1, 5):
        gradient = torch.randn_like(parameter) * (torch.rand_like(parameter) < 0.5)
        expected, moments = reference.adam_step(expected, gradient.double(), moments, step, 0.1)
        parameter.grad = gradient
        optimiser.step()
        assert not parameter.grad.any()
    assert_near(parameter, expected)


def test_without_skipping_it_is_torchs_adam(device):
    ours = torch.randn(7, 9, device=device, requires_grad=True)
    theirs = ours.detach().clone().requires_grad_()
    settings = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3}
    optimisers = (
        FusedAdam([ours], **settings, skip_zeros=False),
        torch.optim.Adam([theirs], **settings),
    )
    for _ in range(4):
        theirs.grad = torch.randn_like(ours).relu()
        ours.grad = theirs.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    assert_near(ours, theirs)


def test_goes_on_from_torchs_state(device):
    theirs = torch.randn(9, device=device, requires_grad=True)
    adam = torch.optim.Adam([theirs], lr=0.1)
    theirs.grad = torch.randn_like(theirs)
    adam.step()
    ours = theirs.detach().clone().requires_grad_()
    ours.grad = theirs.grad.clone()
    fused = FusedAdam([ours])
    fused.load_state_dict(copy.deepcopy(adam.state_dict()))
    adam.step()
    fused.step()
    assert_near(ours, theirs)
