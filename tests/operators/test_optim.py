import copy
import math

import pytest
import torch
from helpers import assert_near

from raygrid import FusedAdam, reference
from raygrid.nn import optim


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


def twins(device):
    """Equal parameters, for FusedAdam and for torch's Adam at the same settings."""
    ours = torch.randn(11, device=device, requires_grad=True)
    theirs = ours.detach().clone().requires_grad_()
    # An eps this large makes the update depend on the gradient's scale.
    settings = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.5}
    return ours, theirs, FusedAdam([ours], **settings), torch.optim.Adam([theirs], **settings)


def descend(optimiser, parameter):
    parameter.square().sum().backward()
    optimiser.step()


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("skip_zeros", [False, True])
def test_it_learns_on_after_overflows_without_zero_grad(device, unscale, skip_zeros):
    ours, theirs, fused, adam = twins(device)
    fused.param_groups[0]["skip_zeros"] = skip_zeros
    unused = torch.ones(3, device=device, requires_grad=True)
    fused.param_groups[0]["params"].insert(0, unused)
    scaler = torch.amp.GradScaler(device, init_scale=1024.0)
    for factor in (math.inf, 1, 1, math.nan, 1, 1):
        scaler.scale(ours.square().sum() + (factor - 1) * ours[3]).backward()
        if unscale:
            scaler.unscale_(fused)
        scaler.step(fused)
        scaler.update()
        assert not ours.grad.any()
        if factor == 1:
            adam.zero_grad()
            descend(adam, theirs)
        assert_near(ours, theirs)
    assert scaler.get_scale() == 256
    assert unused.tolist() == [1, 1, 1]
    # The scaler's last factor does not outlive it.
    adam.zero_grad()
    descend(adam, theirs)
    descend(fused, ours)
    assert_near(ours, theirs)


@pytest.mark.cuda
def test_a_scaled_step_does_not_wait_for_the_gpu():
    ours, _, fused, _ = twins("cuda")
    scaler, before = torch.amp.GradScaler(), ours.detach().clone()
    scaler.scale(ours.sum()).backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        scaler.step(fused)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_near(ours, before - 0.1 / 1.5)


def test_a_tensor_rate_follows_a_schedule(device):
    x = torch.zeros(3, device=device, requires_grad=True)
    optimiser = FusedAdam([x], lr=torch.tensor([0.5], device=device))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.5)
    for _ in range(3):
        x.sum().backward()
        optimiser.step()
        schedule.step()
    assert x.tolist() == pytest.approx([-0.875] * 3)


@pytest.mark.cuda
def test_a_cuda_graph_follows_a_schedule_and_a_loaded_state():
    x = torch.zeros(3, device="cuda", requires_grad=True)
    optimiser = FusedAdam([x], lr=torch.tensor(0.5, device="cuda"))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.5)
    x.grad = torch.ones_like(x)
    optimiser.step()
    saved = copy.deepcopy(optimiser.state_dict())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.grad.fill_(1)
        optimiser.step()
    for _ in range(2):
        schedule.step()
        graph.replay()
    assert x.tolist() == pytest.approx([-0.875] * 3)
    optimiser.load_state_dict(saved)
    graph.replay()
    assert x.tolist() == pytest.approx([-1.375] * 3)
    assert optimiser.state[x]["control"][1] == 2


def test_a_capture_that_would_replay_wrongly_is_refused(monkeypatch):
    x, _, optimiser, _ = twins("cpu")
    with monkeypatch.context() as capturing:
        capturing.setattr(optim, "_is_capturing", lambda _: True)
        with pytest.raises(RuntimeError, match="one step before capturing"):
            descend(optimiser, x)
    descend(optimiser, x)
    monkeypatch.setattr(optim, "_is_capturing", lambda _: True)
    descend(optimiser, x)
    torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.5)
    with pytest.raises(RuntimeError, match="replay one learning rate"):
        descend(optimiser, x)


def test_loading_fills_the_tensors_that_a_graph_holds(monkeypatch):
    x, _, optimiser, _ = twins("cpu")
    descend(optimiser, x)
    saved, held = copy.deepcopy(optimiser.state_dict()), dict(optimiser.state[x])
    monkeypatch.setattr(optim, "_is_capturing", lambda _: True)
    descend(optimiser, x)
    optimiser.load_state_dict(saved)
    for name, tensor in held.items():
        assert optimiser.state[x][name] is tensor
        assert torch.equal(tensor, saved["state"][0][name])


def test_a_loaded_state_resumes_and_shares_nothing(device):
    x, _, first, _ = twins(device)
    descend(first, x)
    y, rate = x.detach().clone().requires_grad_(), torch.tensor(7.0, device=device)
    second = FusedAdam([y], rate)
    second.load_state_dict(first.state_dict())
    for _ in range(2):
        descend(first, x)
        descend(second, y)
    assert torch.equal(x, y)
    rate.zero_()
    descend(second, y)
    assert torch.equal(x, y)


def test_groups_that_share_a_tensor_rate_load_their_own():
    x, y = (torch.zeros(1, requires_grad=True) for _ in range(2))
    saved = FusedAdam([{"params": [x], "lr": 0.5}, {"params": [y], "lr": 0.25}]).state_dict()
    optimiser = FusedAdam([{"params": [x]}, {"params": [y]}], torch.tensor(1.0))
    optimiser.load_state_dict(saved)
    (x + y).backward()
    optimiser.step()
    assert [x.item(), y.item()] == pytest.approx([-0.5, -0.25])


@pytest.mark.parametrize("setting", [{"weight_decay": 0.1}, {"amsgrad": True}, {"maximize": True}])
def test_settings_that_it_lacks_are_refused(setting):
    x, (name,) = torch.ones(2, requires_grad=True), setting
    with pytest.raises(ValueError, match=name):
        FusedAdam([x]).load_state_dict(torch.optim.Adam([x], **setting).state_dict())
    with pytest.raises(ValueError, match=name):
        descend(FusedAdam([{"params": [x], **setting}]), x)


def test_a_refused_step_moves_no_parameter():
    good, bad = (torch.ones(2, dtype=t, requires_grad=True) for t in (torch.float32, torch.half))
    (good + bad).sum().backward()
    with pytest.raises(ValueError, match="float32"):
        FusedAdam([good, bad]).step()
    assert good.tolist() == good.grad.tolist() == [1, 1]
