"""Adds a loss to the trainer: python examples/extra_loss.py CAPTURE RUN [STEPS]"""

import sys

import torch

from raygrid import nerf


def solid_or_clear(batch: nerf.Batch) -> torch.Tensor:
    """The entropy of each ray's opacity, which is least when no ray is half transparent."""
    opacity = batch.opacity.clamp(1e-4, 1 - 1e-4)
    entropy = torch.special.entr(opacity) + torch.special.entr(1 - opacity)
    return 1e-3 * entropy.mean()


if __name__ == "__main__":
    capture, out, *rest = sys.argv[1:]
    steps = int(rest[0]) if rest else 2000
    run = nerf.train(capture, out, steps=steps, extra_loss=solid_or_clear)
    print(f"{run.metrics['psnr']:.2f} dB on the held-out views")
