"""Turns a checkpoint of format version 1 into version 2. Its numbers describe that format, and
never follow the code."""

import json

import torch
from torch import Tensor

from raygrid.nerf.runs.tensor_file import parse_entry

_ARCHITECTURE = {
    "levels": 8,
    "features": 4,
    "width": 64,
    "latent": 16,
    "density_layers": 1,
    "colour_layers": 2,
    "view_degree": 4,
}
_DENSITY_WEIGHTS, _WEIGHTS = 3072, 9408


def from_version_1(
    metadata: dict[str, str], tensors: dict[str, Tensor]
) -> tuple[dict[str, str], dict[str, Tensor]]:
    """Photos had no names, so the result has none either."""
    shape = parse_entry(metadata["shape"])
    levels = shape.pop("levels")
    config = _ARCHITECTURE | {"log2_table_size": max((levels[-1]["rows"] - 1).bit_length(), 3)}
    layout = shape | {
        "config": config,
        "space": parse_entry(metadata["space"]),
        "grid_levels": levels,
    }
    migrated = {"field.occupancy": tensors["bricks"], **_named("field", tensors["parameters"])}
    for split in ("train", "test"):
        migrated |= _cameras(split, tensors[f"{split}_cameras"])
    if "train_turns" in tensors:
        migrated["train.turns"] = tensors["train_turns"]
    for moments in ("training.first_moments", "training.second_moments"):
        migrated |= _named(moments, tensors[moments]) if moments in tensors else {}
    if "training.density" in tensors:
        migrated["training.occupancy_density"] = tensors["training.density"]
    if (words := tensors.get("training.figures")) is not None:
        counters = "training.step", "training.ray_count", "training.skipped_steps"
        migrated |= dict(zip(counters, words[:3], strict=True))
        migrated["training.loss_scale"] = words[3].view(torch.float32)
    if (table := tensors.get("training.exposures")) is not None:
        for member, values in zip(("gain", "slope", "curvature"), table.split(3, 1), strict=True):
            migrated[f"training.exposure.{member}"] = values
    return {"kind": "field", "config": json.dumps(layout), "run": metadata["run"]}, migrated


def _named(prefix: str, flat: Tensor) -> dict[str, Tensor]:
    return {
        f"{prefix}.density_network.weights": flat[:_DENSITY_WEIGHTS],
        f"{prefix}.colour_network.weights": flat[_DENSITY_WEIGHTS:_WEIGHTS],
        f"{prefix}.grid.table": flat[_WEIGHTS:].view(-1, 4),
    }


def _cameras(split: str, rows: Tensor) -> dict[str, Tensor]:
    if rows.dim() != 2 or rows.shape[1] not in (23, 25):
        raise ValueError("its cameras are not rows of 23 numbers, or of 25")
    rows = torch.nn.functional.pad(rows, (0, 25 - rows.shape[1]))
    return {
        f"{split}.camera_to_world": rows[:, :12].unflatten(1, (3, 4)),
        f"{split}.size": rows[:, 12:14].long(),
        f"{split}.intrinsics": rows[:, 14:18],
        f"{split}.distortion": rows[:, 18:24],
        f"{split}.fisheye": rows[:, 24] != 0,
    }
