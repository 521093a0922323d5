"""The checkpoint file. docs/checkpoint.md describes the format."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from raygrid.encoding.grid_layout import GridLevel
from raygrid.nerf.cameras.views import rolled
from raygrid.nerf.model.field import FieldShape, RadianceField
from raygrid.nerf.model.space import SceneSpace
from raygrid.nerf.runtime.devices import lacking_memory
from raygrid.nerf.runtime.errors import CheckpointError
from raygrid.nerf.runtime.files import replacing
from raygrid.nerf.training.exposure import EXPOSURE_WORDS, are_sound
from raygrid.nerf.training.settings import Settings
from raygrid.nerf.training.trainer import Budget, StepFigures
from raygrid.rendering.camera import Camera

FILE_NAME = "checkpoint.safetensors"
FORMAT = "raygrid-field"
FORMAT_VERSION = 1
_MAX_STEPS_ACROSS = 2**17
_LONGEST_STEP = 256


@dataclass(frozen=True)
class RunRecord:
    """How a field was trained, and how far."""

    capture: str
    downscale: int
    test_every: int
    settings: Settings
    budget: Budget
    steps: int
    seconds: float
    device: str
    held_out: bool = True

    def __post_init__(self) -> None:
        counts = self.downscale - 1, self.test_every, self.steps
        if not all(isinstance(count, int) and count >= 0 for count in counts) or self.seconds < 0:
            raise ValueError("its record of the run has an impossible number")
        if not isinstance(self.capture, str):
            raise ValueError("its record of the run names no capture")


@dataclass(frozen=True)
class Checkpoint:
    field: RadianceField
    train_cameras: list[Camera]
    test_cameras: list[Camera]
    record: RunRecord
    state: dict[str, Tensor]
    """`Trainer.state`; empty unless it was asked for."""
    train_turns: Sequence[int] = ()
    """Each training view's `Frame.turns`, or nothing if all are zero."""

    @property
    def upright_cameras(self) -> list[Camera]:
        """The training cameras, rolled to the way up that their photos are shown."""
        turns = self.train_turns or [0] * len(self.train_cameras)
        return list(map(rolled, self.train_cameras, turns))


def checkpoint_path(run: str | Path) -> Path:
    """`run` is a run's folder, or the file itself."""
    path = Path(run)
    is_file = path.is_file() or (path.suffix == ".safetensors" and not path.is_dir())
    return path if is_file else path / FILE_NAME


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    field = checkpoint.field
    tensors = {
        "parameters": field.parameters,
        "bricks": field.bricks,
        "train_cameras": _pack_cameras(checkpoint.train_cameras),
        "test_cameras": _pack_cameras(checkpoint.test_cameras),
        **{f"training.{name}": tensor for name, tensor in checkpoint.state.items()},
    }
    if any(checkpoint.train_turns):
        tensors["train_turns"] = torch.tensor(checkpoint.train_turns, dtype=torch.uint8)
    parts = {"space": field.space, "shape": field.shape, "run": checkpoint.record}
    metadata = {"format": FORMAT, "format_version": str(FORMAT_VERSION)}
    metadata |= {name: json.dumps(asdict(part)) for name, part in parts.items()}  # type: ignore[call-overload]
    try:
        with replacing(path) as partial:
            save_file({name: tensor.cpu() for name, tensor in tensors.items()}, partial, metadata)
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path}: cannot write the checkpoint: {error}") from error


def load_checkpoint(
    run: str | Path, device: torch.device | str = "cpu", with_state: bool = False
) -> Checkpoint:
    path = checkpoint_path(run)
    if not path.is_file():
        raise CheckpointError(f"{path}: no such checkpoint")
    try:
        # safetensors reports every failure to open a file as its absence.
        with path.open("rb") as opened, safe_open(_utf8_path(path, opened.fileno()), "pt") as file:
            metadata = file.metadata() or {}
            _check_format(path, metadata)
            names = [n for n in file.keys() if with_state or not n.startswith("training.")]  # noqa: SIM118
            # A copy is aligned, and outlives the file's replacement.
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except OSError as error:
        raise CheckpointError(f"{path}: cannot read it: {error.strerror or error}") from None
    except SafetensorError as error:
        cause = f"truncated, damaged or not a checkpoint: {error}"
        raise CheckpointError(f"{path}: {cause}") from None
    try:
        checkpoint = _assemble(metadata, tensors, with_state)
    except (
        LookupError,
        TypeError,
        ValueError,
        ArithmeticError,
        AttributeError,
        RuntimeError,
    ) as error:
        if lacking_memory(error):
            raise
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).split("\n")[0]
        raise CheckpointError(f"{path}: the checkpoint is damaged: {cause}") from None
    return replace(checkpoint, field=checkpoint.field.to(device))


def _utf8_path(path: Path, descriptor: int) -> str:
    """safetensors writes to any path, but opens only those that are UTF-8."""
    is_utf8 = str(path) == str(path).encode(errors="replace").decode()
    return str(path) if is_utf8 else f"/dev/fd/{descriptor}"


def _check_format(path: Path, metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise CheckpointError(f"{path}: not a raygrid checkpoint")
    version = metadata.get("format_version", "")
    if not version.isdecimal() or len(version) > 9 or int(version) < 1:
        raise CheckpointError(f"{path}: the checkpoint is damaged: it has no format version")
    if int(version) > FORMAT_VERSION:
        raise CheckpointError(
            f"{path}: the checkpoint has format version {version}, and this raygrid reads "
            f"{FORMAT_VERSION}: upgrade raygrid"
        )


def _assemble(metadata: dict[str, str], tensors: dict[str, Tensor], with_state: bool) -> Checkpoint:
    space_values, shape_values, run = (_read_json(metadata[k]) for k in ("space", "shape", "run"))
    space = SceneSpace(**space_values)
    if len(space.centre) != 3 or not min(space.scale, space.camera_distance) > 0:
        raise ValueError("its scene has no centre or no size")
    if type(space.levels) is not int:
        raise ValueError("its count of occupancy levels is not a whole number")
    levels = tuple(GridLevel(**level) for level in shape_values["levels"])
    shape = FieldShape(**shape_values | {"levels": levels})
    side = shape.occupancy_resolution
    expected: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {
        "parameters": (torch.float32, (shape.parameter_count,)),
        "bricks": (torch.int64, (space.levels * math.ceil(side / 4) ** 3,)),
    }
    if "train_turns" in tensors:
        expected["train_turns"] = torch.uint8, (len(tensors["train_cameras"]),)
    if with_state:
        expected |= {
            "training.first_moments": expected["parameters"],
            "training.second_moments": expected["parameters"],
            "training.density": (torch.float32, (space.levels, side, side, side)),
            "training.figures": (torch.int32, (len(StepFigures._fields),)),
        }
    if "training.exposures" in tensors:
        rows = len(tensors["train_cameras"])
        expected["training.exposures"] = torch.float32, (rows, EXPOSURE_WORDS)
    for name, (dtype, size) in expected.items():
        if (tensors[name].dtype, tensors[name].shape) != (dtype, size):
            raise ValueError(f"{name} is not {dtype} of shape {list(size)}")
    if not tensors["parameters"].isfinite().all():
        raise ValueError("its parameters are not all finite")
    # Rendering would seem to hang.
    extent = max(space.half_size) * 2.0**space.levels
    if extent > _MAX_STEPS_ACROSS * max(shape.step, shape.cone * extent):
        raise ValueError("its marching step is too short for its scene")
    if shape.step > _LONGEST_STEP:
        raise ValueError("its marching step is too long for its scene")
    field = RadianceField(space, shape, tensors["parameters"], tensors["bricks"])
    cameras = _unpack_cameras(tensors["train_cameras"]), _unpack_cameras(tensors["test_cameras"])
    field.render(cameras[0][0].resized(1, 1))  # The kernels check the rest.
    if with_state:
        _check_state(tensors)
    settings, budget = _read_settings(run["settings"]), Budget(**_known(Budget, run["budget"]))
    record = replace(RunRecord(**_known(RunRecord, run)), settings=settings, budget=budget)
    state = {name.split(".")[1]: tensors[name] for name in expected if "." in name}
    turns = (tensors["train_turns"] % 4).tolist() if "train_turns" in tensors else ()
    return Checkpoint(field, *cameras, record, state, turns)


def _check_state(tensors: dict[str, Tensor]) -> None:
    figures = StepFigures.read(tensors["training.figures"])
    moments = tensors["training.first_moments"], tensors["training.second_moments"]
    counts_hold = 0 <= figures.skipped_steps <= figures.step < 2**31 - 1 and figures.ray_count > 0
    counts_hold &= 0 < figures.loss_scale < math.inf
    if not (counts_hold and all(m.isfinite().all() for m in moments) and moments[1].min() >= 0):
        raise ValueError("its training state has an impossible number")
    if (exposures := tensors.get("training.exposures")) is not None and not are_sound(exposures):
        raise ValueError("its exposures have an impossible number")


def _known(kind: type, values: dict[str, Any]) -> dict[str, Any]:
    names = {field.name for field in fields(kind)}
    return {name: value for name, value in values.items() if name in names}


def _read_settings(stored: dict[str, Any]) -> Settings:
    """Settings change between releases and rendering needs none, so one that is absent, unknown
    or no longer allowed gives way to the default rather than locking the file."""
    settings = Settings()
    for name, value in _known(Settings, stored).items():
        if _same_form(value, getattr(settings, name)):
            with suppress(TypeError, ValueError):
                settings = replace(settings, **{name: value})
    return settings


def _same_form(value: Any, default: Any) -> bool:
    if isinstance(default, tuple):
        same_length = isinstance(value, tuple) and len(value) == len(default)
        return same_length and all(map(_same_form, value, default))
    if isinstance(default, float):
        return type(value) in (int, float)
    return type(value) is (int if default is None else type(default))


def _read_json(text: str) -> Any:
    def finite(number: str) -> float:
        if not math.isfinite(float(number)):
            raise ValueError(f"its description holds {number[:40]}")
        return float(number)

    def with_tuples(values: dict[str, Any]) -> dict[str, Any]:
        return {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()}

    def whole(number: str) -> int | float:
        return int(number) if abs(int(number)) < 2**63 else finite(number)

    numbers: dict[str, Any] = {"parse_constant": finite, "parse_float": finite, "parse_int": whole}
    return json.loads(text, object_hook=with_tuples, **numbers)


def _pack_cameras(cameras: list[Camera]) -> Tensor:
    rows = [
        [*c.camera_to_world[:3].flatten().tolist(), c.width, c.height, *c.full_lens()]
        for c in cameras
    ]
    columns = 25 if any(camera.fisheye for camera in cameras) else 23
    return torch.tensor(rows, dtype=torch.float64).view(len(cameras), 25)[:, :columns].contiguous()


def _unpack_cameras(rows: Tensor) -> list[Camera]:
    if rows.dim() != 2 or rows.shape[1] not in (23, 25) or len(rows) == 0:
        raise ValueError("its cameras are not rows of 23 numbers, or of 25")
    cameras = []
    for row in rows:
        width, height, fx, fy, cx, cy, *lens = row[12:].tolist()
        fisheye = any(lens[6:])
        distortion = tuple(lens[: 5 + fisheye])
        pose = row[:12].unflatten(0, (3, -1))
        cameras.append(Camera(pose, int(width), int(height), fx, fy, cx, cy, distortion, fisheye))
    return cameras
