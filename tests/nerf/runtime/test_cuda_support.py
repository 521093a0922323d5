"""A card or driver that will not do is named, with what to do about it."""

import re

import pytest
import torch

from raygrid.nerf.runtime import cuda_support, devices
from raygrid.nerf.runtime.cuda_support import kernel_obstacle, torch_obstacle
from raygrid.nerf.runtime.errors import RaygridError


@pytest.mark.parametrize(
    ("card", "driver", "architectures"),
    [
        (90, (13, 0), "90-real"),
        (89, (13, 0), "75-real 80-real"),
        (86, (13, 2), "75-virtual 90"),
        (120, (14, 0), "90"),
        (90, None, "native"),
    ],
)
def test_what_can_run(card, driver, architectures):
    assert kernel_obstacle(card, driver, (13, 2), architectures) is None


@pytest.mark.parametrize(
    ("card", "driver", "architectures", "advice"),
    [
        (70, (13, 2), "75", "needs sm_75 .* `device='cpu'`"),
        (90, (12, 4), "90", "driver to 580 or later, or .* nvcc of CUDA 12.4"),
        (90, (11, 8), "90", "driver to 580 or later$"),
        (80, (13, 2), "86 90", "built for 86 90; .*CUDAARCHS=80"),
        (120, (13, 2), "90-real", "CUDAARCHS=120"),
        (86, (13, 0), "80-virtual 90", "only PTX .* update the driver, or .*CUDAARCHS=86"),
    ],
)
def test_what_cannot(card, driver, architectures, advice):
    assert re.search(advice, kernel_obstacle(card, driver, (13, 2), architectures))


def test_why_torch_finds_no_card():
    assert "580 or later, or install a PyTorch for CUDA 12" in torch_obstacle((12, 8), "13.0")
    assert "built without CUDA" in torch_obstacle((13, 0), None)
    assert torch_obstacle((13, 0), "13.2") is None
    assert torch_obstacle(None, "13.2") is None


def test_an_old_card_is_an_error_if_named_and_else_a_warning(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (6, 1))
    monkeypatch.setattr(cuda_support, "driver_version", lambda: (13, 0))
    monkeypatch.setattr(devices, "toolkit_version", lambda: (13, 0))
    with pytest.raises(RaygridError, match="cannot use cuda:0: the card is sm_61"):
        devices.choose_device("cuda:0")
    with pytest.warns(UserWarning, match="using the CPU: the card is sm_61"):
        assert devices.choose_device() == torch.device("cpu")
