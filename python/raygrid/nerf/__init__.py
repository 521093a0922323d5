"""Posed photos in, a radiance field and new views out."""

from raygrid.nerf import _fakes  # noqa: F401
from raygrid.nerf.camera_file import read_cameras
from raygrid.nerf.capture import Capture, load_capture
from raygrid.nerf.checkpoint import load_checkpoint
from raygrid.nerf.demo import make_demo_capture
from raygrid.nerf.depth import surface_normals
from raygrid.nerf.errors import CaptureError, CaptureWarning, CheckpointError, RaygridError
from raygrid.nerf.field import RadianceField, Render
from raygrid.nerf.mesh import Mesh
from raygrid.nerf.mesh_files import save_mesh
from raygrid.nerf.mesh_reader import load_mesh
from raygrid.nerf.output import render_views
from raygrid.nerf.paths import interpolate, path_through
from raygrid.nerf.photos import Frame, Mask, PhotoSet
from raygrid.nerf.ranks import Ranks, join_ranks
from raygrid.nerf.run import Progress, Run, evaluate, load_field, train
from raygrid.nerf.settings import Settings
from raygrid.nerf.staging import Stage
from raygrid.nerf.surface import extract_mesh
from raygrid.nerf.trainer import Trainer
from raygrid.nerf.viewer import Viewer
from raygrid.nerf.views import orbit, up_direction

__all__ = [
    "Capture",
    "CaptureError",
    "CaptureWarning",
    "CheckpointError",
    "Frame",
    "Mask",
    "Mesh",
    "PhotoSet",
    "Progress",
    "RadianceField",
    "Ranks",
    "RaygridError",
    "Render",
    "Run",
    "Settings",
    "Stage",
    "Trainer",
    "Viewer",
    "evaluate",
    "extract_mesh",
    "interpolate",
    "join_ranks",
    "load_capture",
    "load_checkpoint",
    "load_field",
    "load_mesh",
    "make_demo_capture",
    "orbit",
    "path_through",
    "read_cameras",
    "render_views",
    "save_mesh",
    "surface_normals",
    "train",
    "up_direction",
]
