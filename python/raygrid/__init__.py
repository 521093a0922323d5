"""Spatial operators for PyTorch. `raygrid.nerf` trains radiance fields with them."""

from raygrid.attention import (
    QuadTreeAttention,
    aggregate_values,
    apply_rotary,
    indexed_scores,
    window_attention,
    window_index,
    window_layout,
)
from raygrid.encoding.bits import morton_decode, morton_encode, pack_bits
from raygrid.encoding.functions import frequency_encode, spherical_harmonics, truncated_exp
from raygrid.encoding.hash_grid import HashGrid
from raygrid.mesh import Scene
from raygrid.nn.mlp import FusedMLP
from raygrid.nn.optim import FusedAdam
from raygrid.rendering.camera import Camera, camera_rays
from raygrid.rendering.occupancy import OccupancyGrid
from raygrid.rendering.rays import contract, intersect_box, sphere_coordinates
from raygrid.rendering.render import RenderedRays, render_rays
from raygrid.rendering.samples import Samples
from raygrid.rendering.volume import Composited, composite, distortion_loss

__version__ = "0.1.0"

__all__ = [
    "Camera",
    "Composited",
    "FusedAdam",
    "FusedMLP",
    "HashGrid",
    "OccupancyGrid",
    "QuadTreeAttention",
    "RenderedRays",
    "Samples",
    "Scene",
    "aggregate_values",
    "apply_rotary",
    "camera_rays",
    "composite",
    "contract",
    "distortion_loss",
    "frequency_encode",
    "indexed_scores",
    "intersect_box",
    "morton_decode",
    "morton_encode",
    "pack_bits",
    "render_rays",
    "sphere_coordinates",
    "spherical_harmonics",
    "truncated_exp",
    "window_attention",
    "window_index",
    "window_layout",
]
