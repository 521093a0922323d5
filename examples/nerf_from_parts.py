"""A radiance field in plain PyTorch, from raygrid's operators, trained on a generated scene.

The model is a small Instant NGP (Müller et al., "Instant Neural Graphics Primitives with a
Multiresolution Hash Encoding", 2022).

python examples/nerf_from_parts.py --out view.png
"""

import argparse
import tempfile
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn

import raygrid
from raygrid import nerf

BOUND = 1.25
STEP = 0.02


class Field(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.grid = raygrid.HashGrid(levels=8, log2_table_size=15, max_resolution=128)
        self.geometry = raygrid.FusedMLP(self.grid.out_features, 16, hidden_layers=1)
        self.colour = raygrid.FusedMLP(16 + 9, 3, output_activation="sigmoid")

    def features(self, positions: Tensor) -> Tensor:
        features: Tensor = self.geometry(self.grid(positions / (2 * BOUND) + 0.5))
        return features

    def density(self, positions: Tensor) -> Tensor:
        return raygrid.truncated_exp(self.features(positions)[:, 0])

    def forward(self, positions: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        features = self.features(positions)
        harmonics = raygrid.spherical_harmonics(directions, 3).to(features.dtype)
        colour = self.colour(torch.cat([features, harmonics], 1))
        return raygrid.truncated_exp(features[:, 0]), colour


def over(background: Tensor | float, rgba: Tensor) -> Tensor:
    return rgba[..., :3] * rgba[..., 3:] + background * (1 - rgba[..., 3:])


def train(
    photos: nerf.PhotoSet, device: torch.device, steps: int, batch: int
) -> tuple[Field, raygrid.OccupancyGrid]:
    rays = torch.cat([torch.cat(c.rays(device), -1).view(-1, 6) for c in photos.cameras])
    pixels = photos.pixels.to(device) / 255
    field = Field().to(device)
    occupancy = raygrid.OccupancyGrid([-BOUND] * 3 + [BOUND] * 3, resolution=32, device=device)
    optimizer = raygrid.FusedAdam(field.parameters(), lr=1e-2)
    # The MLPs run on tensor cores in 16 bits, and bfloat16 needs no loss scaling.
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")

    for step in range(1, steps + 1):
        chosen = torch.randint(len(rays), (batch,), device=device)
        origins, directions = rays[chosen].chunk(2, 1)
        samples = occupancy.march(origins, directions, STEP, jitter=True)
        with autocast:
            positions = samples.positions(origins, directions)
            density, colour = field(positions, samples.per_sample(directions))
        result = raygrid.composite(samples, density, colour)
        # A random background stops the field from filling empty space with the background's colour.
        background = torch.rand_like(result.values)
        predicted = result.values + background * (1 - result.opacity[:, None])
        (predicted - over(background, pixels[chosen])).square().mean().backward()
        optimizer.step()  # This also zeroes the gradients.
        if step % 16 == 0:
            occupancy.update(field.density, threshold=0.01 / STEP, decay=0.8)
    return field, occupancy


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Trains a radiance field on a generated scene.")
    parser.add_argument("--out", type=Path, default="view.png")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch", type=int, default=1024, help="rays a step")
    parser.add_argument("--size", type=int, default=128, help="the photos' side, in pixels")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)

    with tempfile.TemporaryDirectory() as folder:
        capture = nerf.load_capture(nerf.make_demo_capture(folder, size=args.size))
        photos, held_out = nerf.PhotoSet(capture.train), nerf.PhotoSet(capture.test[:1])
    field, occupancy = train(photos, torch.device(args.device), args.steps, args.batch)

    with torch.no_grad():
        view = raygrid.render_rays(occupancy, *held_out.cameras[0].rays(args.device), field, STEP)
    drawn = (view.values + 1 - view.opacity[..., None]).clamp(0, 1).cpu()
    Image.fromarray((drawn * 255).round().byte().numpy()).save(args.out)
    error = (drawn - over(1.0, held_out[0] / 255)).square().mean()
    print(f"{args.out}: PSNR {-10 * error.log10():.1f} dB on a held-out view")


if __name__ == "__main__":
    main()
