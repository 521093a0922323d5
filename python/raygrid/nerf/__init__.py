"""Posed photos in, a radiance field and new views out."""

from raygrid.nerf.cameras.camera_file import read_cameras
from raygrid.nerf.cameras.paths import interpolate, path_through
from raygrid.nerf.cameras.up import up_direction
from raygrid.nerf.cameras.views import orbit
from raygrid.nerf.data.capture import Capture, load_capture
from raygrid.nerf.data.demo import make_demo_capture
from raygrid.nerf.data.photos import Frame, Mask, PhotoSet
from raygrid.nerf.export.mesh_files import save_mesh
from raygrid.nerf.export.mesh_reader import load_mesh
from raygrid.nerf.geometry.surface import extract_mesh
from raygrid.nerf.geometry.upright import UprightFrame, upright_frame
from raygrid.nerf.model import _fakes  # noqa: F401
from raygrid.nerf.model.base import Field, Render
from raygrid.nerf.model.calibration import Calibration
from raygrid.nerf.model.config import FieldConfig, FieldLayout
from raygrid.nerf.model.field import RadianceField
from raygrid.nerf.model.mesh import Mesh
from raygrid.nerf.model.module_field import ModuleField
from raygrid.nerf.model.space import SceneSpace
from raygrid.nerf.render.depth import surface_normals
from raygrid.nerf.render.output import render_views
from raygrid.nerf.render.staging import Stage
from raygrid.nerf.runs.checkpoint import Checkpoint, load_checkpoint
from raygrid.nerf.runs.evaluation import evaluate, load_field
from raygrid.nerf.runs.refined_cameras import save_refined_cameras
from raygrid.nerf.runs.saving import Progress
from raygrid.nerf.runs.training import Run, train
from raygrid.nerf.runtime.errors import CaptureError, CaptureWarning, CheckpointError, RaygridError
from raygrid.nerf.runtime.ranks import Ranks, join_ranks
from raygrid.nerf.training.batch import Batch
from raygrid.nerf.training.settings import Settings
from raygrid.nerf.training.trainer import Trainer
from raygrid.nerf.viewer import Viewer

__all__ = [
    "Batch",
    "Calibration",
    "Capture",
    "CaptureError",
    "CaptureWarning",
    "Checkpoint",
    "CheckpointError",
    "Field",
    "FieldConfig",
    "FieldLayout",
    "Frame",
    "Mask",
    "Mesh",
    "ModuleField",
    "PhotoSet",
    "Progress",
    "RadianceField",
    "Ranks",
    "RaygridError",
    "Render",
    "Run",
    "SceneSpace",
    "Settings",
    "Stage",
    "Trainer",
    "UprightFrame",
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
    "save_refined_cameras",
    "surface_normals",
    "train",
    "up_direction",
    "upright_frame",
]
