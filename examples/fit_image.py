"""Fits a hash grid and a small MLP to one picture.

This is the image task of Müller et al., "Instant Neural Graphics Primitives with a Multiresolution
Hash Encoding" (2022).

python examples/fit_image.py [photo.jpg] --out fitted.png
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

import raygrid


def load_picture(path: Path | None) -> Tensor:
    """[height, width, 3] in [0, 1]. Without a path, a part of the Mandelbrot set."""
    if path is not None:
        return torch.from_numpy(np.array(Image.open(path).convert("RGB"))) / 255
    extent = Image.effect_mandelbrot((256, 256), (-0.95, 0.05, -0.65, 0.35), 100)
    escape = torch.from_numpy(np.array(extent))[..., None] / 255
    return torch.sin(escape.sqrt() * torch.tensor([3.0, 5.0, 8.0])).square()


def fit(picture: Tensor, steps: int, batch: int) -> Tensor:
    """The picture as the trained model draws it."""
    device, (height, width, _) = picture.device, picture.shape
    axes = [(torch.arange(n, device=device) + 0.5) / n for n in (height, width)]
    positions, colours = torch.cartesian_prod(*axes), picture.reshape(-1, 3)

    finest = max(height, width, 16)
    grid = raygrid.HashGrid(dim=2, levels=8, log2_table_size=16, max_resolution=finest)
    model = nn.Sequential(grid, raygrid.FusedMLP(grid.out_features, 3)).to(device)
    optimizer = raygrid.FusedAdam(model.parameters(), lr=1e-2)
    # The MLP runs on tensor cores in 16 bits, and bfloat16 needs no loss scaling.
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")

    for _ in range(steps):
        chosen = torch.randint(len(positions), (batch,), device=device)
        with autocast:
            predicted = model(positions[chosen])
        (predicted - colours[chosen]).square().mean().backward()
        optimizer.step()  # This also zeroes the gradients.

    with torch.no_grad():
        drawn = torch.cat([model(part) for part in positions.split(2**18)])
    return drawn.clamp(0, 1).view(picture.shape)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Fits a hash grid and an MLP to one picture.")
    parser.add_argument("picture", type=Path, nargs="?")
    parser.add_argument("--out", type=Path, default="fitted.png")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch", type=int, default=2**14)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)

    picture = load_picture(args.picture).to(args.device)
    drawn = fit(picture, args.steps, args.batch)
    Image.fromarray((drawn * 255).round().byte().cpu().numpy()).save(args.out)
    print(f"{args.out}: PSNR {-10 * (drawn - picture).square().mean().log10():.1f} dB")


if __name__ == "__main__":
    main()
