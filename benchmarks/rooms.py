"""Trains on a ray-traced room, and scores colour and depth at views between the cameras.

    python benchmarks/rooms.py [--seconds 2] [--seeds 3] [--stops 0.25] [--picture FILE]

Each figure is the median over seeds. A pixel is too near below 0.8 of its true depth, as with a
floater or fog, and too far above 1.25.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import torch
from room_scene import WALKS, Room, camera_on, photograph
from torch import Tensor
from torch.nn.functional import interpolate

from raygrid import nerf
from raygrid.nerf.runs.scoring import psnr
from raygrid.nerf.runtime.devices import choose_device, describe_device
from raygrid.nerf.runtime.pictures import encode_png

PHOTOS, TEST_VIEWS = 120, 12


def measure(
    room: Room, walk: str, stops: float, arguments: argparse.Namespace
) -> tuple[list[float], Tensor]:
    """The table's row, and a strip of the worst view of any seed beside the truth."""
    with tempfile.TemporaryDirectory() as folder:
        cameras = [camera_on(walk, index / PHOTOS, arguments.width) for index in range(PHOTOS)]
        capture = photograph(room, cameras, Path(folder) / walk, stops)
        photos = nerf.PhotoSet(nerf.load_capture(capture).frames)
    shares = (index / TEST_VIEWS + 0.5 / PHOTOS for index in range(TEST_VIEWS))
    cameras = [camera_on(walk, share, arguments.width) for share in shares]
    colours, depths = map(torch.stack, zip(*map(room.look, cameras), strict=True))
    colours = colours.clamp(0, 1)
    rows, strips = [], {}
    for seed in range(arguments.seeds):
        trainer = nerf.Trainer(photos, colours.device, nerf.Settings(seed=seed))
        trainer.train(arguments.seconds)
        views = [trainer.field.render(camera) for camera in cameras]
        scores = [psnr(view.colour, colour) for view, colour in zip(views, colours, strict=True)]
        found = torch.stack([view.depth / view.opacity.clamp_min(1e-3) for view in views])
        ratios = found / depths
        errors = (
            (ratios - 1).abs().median(),
            *(m.float().mean() for m in (ratios < 0.8, ratios > 1.25)),
        )
        rows.append([statistics.fmean(scores), *(100 * float(error) for error in errors)])
        worst = int((ratios < 0.8).sum((1, 2)).argmax())
        greys = [(1 - d[worst, ..., None] / 6).expand(-1, -1, 3) for d in (found, depths)]
        strips[rows[-1][2]] = torch.cat([views[worst].colour, colours[worst], *greys], 1)
    return [statistics.median(column) for column in zip(*rows, strict=True)], strips[max(strips)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--width", type=int, default=960)
    parser.add_argument("--stops", type=float, default=0.25, help="how much exposures vary")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--picture", type=Path, help="draw the view that is most often too near")
    arguments = parser.parse_args()
    device = choose_device(arguments.device)
    room, strips = Room(device), []
    print(f"{describe_device(device)}, torch {torch.__version__}\n")
    print("| walk | stops | PSNR, dB | median depth error, % | too near, % | too far, % |")
    print("|---" * 6 + "|")
    for walk in WALKS:
        for stops in (0, arguments.stops):
            row, strip = measure(room, walk, stops, arguments)
            print(f"| {walk} | {stops} | {' | '.join(f'{x:.1f}' for x in row)} |", flush=True)
        strips.append(strip)
    if arguments.picture:
        sheet = torch.cat(strips).permute(2, 0, 1)[None]
        small = interpolate(sheet, scale_factor=240 / arguments.width, mode="area")
        arguments.picture.write_bytes(encode_png(small[0].permute(1, 2, 0)))


if __name__ == "__main__":
    main()
