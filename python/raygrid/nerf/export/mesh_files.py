"""Writes meshes and point clouds as PLY, OBJ and GLB files."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raygrid.nerf.geometry.upright import UprightFrame
from raygrid.nerf.model.mesh import Mesh, axes_about, to_linear
from raygrid.nerf.runtime.outputs import Output, claim_file
from raygrid.nerf.runtime.pictures import as_bytes

_WRITTEN = ".ply", ".obj", ".glb"
# Beyond this many of its own sizes from the origin, float32 would visibly move a mesh's vertices.
_FAR = 64


def claim_mesh_file(path: Path, overwrite: bool) -> AbstractContextManager[Output]:
    """Claims a file for `write_mesh`, if its format can be written."""
    if path.suffix.lower() not in _WRITTEN:
        raise ValueError(f"{path}: the name must end with {', '.join(_WRITTEN[:-1])} or .glb")
    return claim_file(path, overwrite)


def save_mesh(
    mesh: Mesh,
    path: str | Path,
    *,
    points: bool = False,
    overwrite: bool = False,
    up: Sequence[float] | Tensor | None = None,
    frame: UprightFrame | None = None,
) -> None:
    """Writes a mesh or a point cloud.

    With `frame` or `up`, up is along z in PLY, and along y in OBJ and GLB, as Blender expects.

    Args:
        mesh: what to write.
        path: a name that ends with .ply, .obj or .glb.
        points: leaves out the faces.
        overwrite: replaces a file that is there.
        up: stands this one mesh on the origin, with this direction upward.
        frame: writes it in a run's upright frame, where all that run's meshes line up.
    """
    if up is not None and frame is not None:
        raise ValueError("a mesh can be written in one frame only; give `up` or `frame`")
    frame = frame if up is None else _own_frame(mesh, up)
    with claim_mesh_file(Path(path), overwrite) as output:
        write_mesh(output, mesh, points, frame)


def write_mesh(output: Output, mesh: Mesh, points: bool, frame: UprightFrame | None) -> None:
    """As `save_mesh`, into a file that was claimed before the work."""
    suffix = output.subject.suffix.lower()
    if frame is not None:
        vertices = frame.from_capture(mesh.vertices)
        if suffix != ".ply":
            vertices = vertices[:, [0, 2, 1]] * vertices.new_tensor([1, 1, -1])
        mesh = replace(mesh, vertices=vertices)
    encode = {".ply": _ply, ".obj": _obj, ".glb": _glb}[suffix]
    output.write(output.subject.name, encode(mesh, points))


def _own_frame(mesh: Mesh, up: Sequence[float] | Tensor) -> UprightFrame:
    axes = axes_about(up, "up")
    low, high = (mesh.vertices @ axes).aminmax(dim=0)
    return UprightFrame(axes, axes @ low.lerp(high, low.new_tensor([0.5, 0.5, 0])))


def _offset(mesh: Mesh) -> Tensor:
    """What must be taken from the vertices for float32 to hold them."""
    low, high = mesh.vertices.aminmax(dim=0)
    middle = (low + high) / 2
    return middle if middle.abs().max() > _FAR * (high - low).max() else torch.zeros_like(middle)


def _ply(mesh: Mesh, points: bool) -> bytes:
    """Written here because trimesh has only float32, which is coarse in map coordinates."""
    groups = [
        ("x y z", "double" if _offset(mesh).any() else "float", mesh.vertices),
        ("nx ny nz", "float", mesh.normals()),
        *([] if mesh.colours is None else [("red green blue", "uchar", as_bytes(mesh.colours))]),
    ]
    lines = ["ply", "format binary_little_endian 1.0", f"element vertex {len(mesh.vertices)}"]
    lines += [f"property {kind} {name}" for names, kind, _ in groups for name in names.split()]
    codes = {"double": "<f8", "float": "<f4", "uchar": "u1"}
    tables = [[values.numpy().astype(codes[kind], "C") for _, kind, values in groups]]
    if not points:
        lines += [f"element face {len(mesh.faces)}", "property list uchar int vertex_indices"]
        tables += [[np.full((len(mesh.faces), 1), 3, "u1"), mesh.faces.numpy().astype("<i4", "C")]]
    rows = (np.hstack([column.view("u1") for column in table]).tobytes() for table in tables)
    return "\n".join([*lines, "end_header\n"]).encode() + b"".join(rows)


def _geometry(mesh: Mesh, vertices: Tensor, colours: Tensor | None, points: bool) -> Any:
    import trimesh  # noqa: PLC0415  Slow to import.

    paint = None if colours is None else as_bytes(colours).numpy()
    if points:
        return trimesh.PointCloud(vertices.numpy(), paint)
    arrays = {"vertex_normals": mesh.normals().numpy(), "vertex_colors": paint}
    return trimesh.Trimesh(vertices.numpy(), mesh.faces.numpy(), process=False, **arrays)


def _obj(mesh: Mesh, points: bool) -> bytes:
    size = float((mesh.vertices.amax(0) - mesh.vertices.amin(0)).max())
    digits = int(np.clip(7 - np.log10(size or 1), 4, 30))
    geometry = _geometry(mesh, mesh.vertices, mesh.colours, points)
    return str(geometry.export(file_type="obj", digits=digits, header=None)).encode()


def _glb(mesh: Mesh, points: bool) -> bytes:
    import trimesh  # noqa: PLC0415

    offset = _offset(mesh)
    linear = None if mesh.colours is None else to_linear(mesh.colours)
    geometry = _geometry(mesh, mesh.vertices - offset, linear if points else None, points)
    if linear is not None and not points:
        # glTF's colours are linear, and trimesh's 8 bits would band in the shadows.
        geometry.vertex_attributes["_COLOR"] = linear.numpy()

    def finish(tree: dict[str, Any]) -> None:
        (primitive,) = tree["meshes"][0]["primitives"]
        if "_COLOR" in primitive["attributes"]:
            primitive["attributes"]["COLOR_0"] = primitive["attributes"].pop("_COLOR")
        # The default material is a metal, which viewers show nearly black.
        tree["materials"] = [{"pbrMetallicRoughness": {"metallicFactor": 0}, "doubleSided": True}]
        primitive["material"] = 0

    scene = trimesh.Scene()
    scene.add_geometry(
        geometry, transform=trimesh.transformations.translation_matrix(offset.numpy())
    )
    return bytes(scene.export(file_type="glb", include_normals=True, tree_postprocessor=finish))
