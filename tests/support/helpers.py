import importlib.util
import os
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
import torch

import raygrid

CUBE = [-1, -1, -1, 1, 1, 1]
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def assert_near(actual, expected, tolerance=None):
    """The error's norm is a small share of the expected value's. NaN never passes."""
    tolerance = tolerance or TOLERANCE[actual.dtype]
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert (actual - expected).norm() <= tolerance * expected.norm(), (
        f"relative error {(actual - expected).norm() / expected.norm():.3g}"
    )


def exact(tensor):
    """A float64 leaf on the CPU, for an oracle."""
    return tensor.detach().cpu().double().requires_grad_()


def gradients(output, inputs, incoming):
    return torch.autograd.grad(output, inputs, incoming.to(output))


def ray_along_z(device, x=0.0, y=0.0, z=-3.0):
    return torch.tensor([[x, y, z]], device=device), torch.tensor([[0.0, 0, 1]], device=device)


def random_samples(counts, device, dtype=torch.float64):
    counts = torch.tensor(counts)
    ray_index = torch.arange(len(counts)).repeat_interleave(counts)
    edges = (torch.rand(2 * len(ray_index), dtype=dtype) * 0.1 + 0.01).cumsum(0).view(-1, 2)
    edges = edges - edges[(counts.cumsum(0) - counts)[ray_index], :1] + 1
    parts = (part.contiguous().to(device) for part in (ray_index, *edges.T))
    return raygrid.Samples.from_ray_index(*parts, len(counts))


def exact_samples(samples):
    times = exact(samples.t_start), exact(samples.t_end)
    return raygrid.Samples(samples.ray_index.cpu(), *times, samples.offsets.cpu(), samples.dropped)


def load_peer(variable, name):
    """A compiled module from the folder that an environment variable names."""
    folder = os.environ.get(variable)
    if not folder:
        pytest.skip(f"{variable} is not set")
    paths = sorted(Path(folder).glob(f"{name}*.so"))
    assert paths, f"{folder} has no {name}.so"
    # By path, since raygrid's own modules may have the same names.
    spec = importlib.util.spec_from_file_location(name, paths[0])
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def read_video(path):
    """The frames, as uint8 [height, width, 3], and what ffmpeg says of the file."""
    facts, *frames = imageio_ffmpeg.read_frames(str(path))
    width, height = facts["size"]
    return [np.frombuffer(frame, np.uint8).reshape(height, width, 3) for frame in frames], facts
