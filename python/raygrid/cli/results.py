"""The commands that turn a run into something to show."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from raygrid import nerf
from raygrid.cli import options
from raygrid.cli.progress import work_display
from raygrid.cli.terminal import say
from raygrid.nerf.cameras.paths import Flight, flight_among, flight_around, flight_through
from raygrid.nerf.export.mesh_files import claim_mesh_file, write_mesh
from raygrid.nerf.geometry.surface import MAX_RESOLUTION
from raygrid.nerf.model.base import Renderer
from raygrid.nerf.render.output import check_fps, is_video
from raygrid.nerf.runs.checkpoint import Checkpoint, checkpoint_path
from raygrid.nerf.runtime.devices import choose_device, explaining_memory
from raygrid.nerf.runtime.ranks import launched_rank
from raygrid.nerf.viewer.server import LOOPBACK
from raygrid.rendering.camera import Camera

_OTHER_DEVICE = "try another --device"
_ORBIT_PICTURES = 30
_ORBIT_SECONDS = 6
_RELOAD_SECONDS = 1.0
# A small surface has about one vertex for each voxel of the grid's side.
_VERTEX_BYTES = 27

Side = Annotated[
    int | None, typer.Option(min=1, max=65536, help="Else in proportion, or as trained.")
]
Meshes = Annotated[
    list[Path] | None, typer.Option("--mesh", help="Put this mesh in the field. May be repeated.")
]
MeshAt = Annotated[
    tuple[float, float, float] | None,
    typer.Option(metavar="X Y Z", help="Move the mesh's centre to this point of the capture."),
]
MeshSize = Annotated[float | None, typer.Option(help="Scale the mesh's longest side to this.")]


class Views(str, Enum):
    orbit = "orbit"
    path = "path"
    test = "test"
    train = "train"


class Axis(str, Enum):
    x = "x"
    y = "y"
    z = "z"


MeshUp = Annotated[
    Axis | None, typer.Option(help="Turn the mesh so that this axis points up in the capture.")
]


def _load_meshes(
    checkpoint: Checkpoint,
    paths: list[Path] | None,
    at: tuple[float, float, float] | None,
    size: float | None,
    up: Axis | None,
) -> list[nerf.Mesh]:
    meshes = [nerf.load_mesh(path) for path in paths or ()]
    if at is None and size is None and up is None:
        return meshes
    if len(meshes) != 1:
        raise ValueError("--mesh-at, --mesh-size and --mesh-up need exactly one --mesh")
    mesh = meshes[0].placed(at, size)
    if up is None:
        return [mesh]
    axis = [float(axis is up) for axis in Axis]
    return [mesh.turned(axis, nerf.up_direction(checkpoint.upright_cameras))]


def _stage(checkpoint: Checkpoint, meshes: list[nerf.Mesh]) -> Renderer:
    return nerf.Stage(checkpoint.field, meshes) if meshes else checkpoint.field


def _choose_cameras(
    checkpoint: Checkpoint, views: Views | Path, count: int | None, orbit_count: int
) -> Sequence[Camera]:
    space, train = checkpoint.field.space, checkpoint.upright_cameras
    distance = space.camera_distance * space.scale
    if isinstance(views, Path):
        keys = nerf.read_cameras(views, train[0])
        return keys if count is None else flight_through(keys, distance, count)
    if views == Views.orbit:
        return flight_around(train, space.centre, count or orbit_count)
    if views == Views.path:
        return flight_among(train, distance, count)
    if count is not None:
        warnings.warn(f"--frames does not apply to --views {views.value}", stacklevel=2)
    return checkpoint.test_cameras if views == Views.test else checkpoint.train_cameras


def render(
    run: options.RunPath,
    out: Annotated[
        Path | None, typer.Option(help="A folder for pictures, or an .mp4 file; else RUN/renders.")
    ] = None,
    views: Annotated[
        Views | None, typer.Option(help="An orbit (the default), a path, or the run's cameras.")
    ] = None,
    cameras: Annotated[Path | None, typer.Option(help="A JSON file of cameras instead.")] = None,
    frames: Annotated[
        int | None,
        typer.Option(min=1, max=10**6, help="How many views an orbit, path or camera file gets."),
    ] = None,
    width: Side = None,
    height: Side = None,
    fps: Annotated[float, typer.Option(help="A video's frames a second.")] = 30.0,
    depth: Annotated[bool, typer.Option("--depth", help="Also write depth and opacity.")] = False,
    normals: Annotated[bool, typer.Option("--normals", help="Also write normals.")] = False,
    background: options.Background = "white",
    mesh: Meshes = None,
    mesh_at: MeshAt = None,
    mesh_size: MeshSize = None,
    mesh_up: MeshUp = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    field: options.OwnField = None,
) -> None:
    """Render new views from a run's checkpoint. The capture is not needed."""
    if views is not None and cameras is not None:
        raise ValueError("choose one of --views and --cameras")
    check_fps(fps)
    colour, views = options.parse_colour(background), views or Views.orbit
    out, ranks = out or checkpoint_path(run).parent / "renders", nerf.join_ranks(device)
    orbit_count = max(round(_ORBIT_SECONDS * fps), 1) if is_video(out) else _ORBIT_PICTURES
    with ranks.failing_together(), explaining_memory(run, "the field", _OTHER_DEVICE):
        checkpoint = nerf.load_checkpoint(run, ranks.device, field=options.load_own_field(field))
        chosen = _choose_cameras(checkpoint, cameras or views, frames, orbit_count)
        with explaining_memory(run, "the meshes", "try a smaller --mesh"):
            stage = _stage(checkpoint, _load_meshes(checkpoint, mesh, mesh_at, mesh_size, mesh_up))
    # Flights keep one exposure, so that they do not flicker.
    if views in (Views.test, Views.train):
        stage = checkpoint.as_photographed(stage)
    with work_display("rendering", ranks.is_first) as show:
        written = nerf.render_views(
            stage,
            Flight(range(len(chosen)), lambda index: chosen[index].framed(width, height)),
            out,
            name=views.value if cameras is None else "camera",
            depth=depth,
            normals=normals,
            background=colour,
            fps=fps,
            overwrite=overwrite,
            ranks=ranks,
            on_progress=show,
        )
    if ranks.is_first:
        count = f"{len(chosen)} {'view is' if len(chosen) == 1 else 'views are'}"
        say(f"{count} in {', '.join(map(str, written))}")


def export(
    run: options.RunPath,
    out: Annotated[
        Path | None, typer.Option(help="A .ply, .obj or .glb file; else RUN/mesh.ply.")
    ] = None,
    points: Annotated[bool, typer.Option("--points", help="A point cloud, with no faces.")] = False,
    resolution: Annotated[
        int | None,
        typer.Option(min=8, max=MAX_RESOLUTION, help="Voxels along the longest side."),
    ] = None,
    bounds: Annotated[
        tuple[float, float, float, float, float, float] | None,
        typer.Option(
            metavar="X0 Y0 Z0 X1 Y1 Z1",
            help="Only this box of the capture, or of --upright's frame.",
        ),
    ] = None,
    closed: Annotated[
        bool, typer.Option("--closed", help="Make it watertight where no camera looks.")
    ] = False,
    min_piece: Annotated[
        float, typer.Option(help="Drop loose pieces smaller than this share of the largest.")
    ] = 0.01,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    upright: Annotated[
        bool, typer.Option("--upright", help="Stand it on the origin, for Blender and the like.")
    ] = False,
    field: options.OwnField = None,
    cameras: Annotated[
        bool, typer.Option("--cameras", help="The refined cameras instead, as a transforms file.")
    ] = False,
) -> None:
    """Write a run's surface as a coloured mesh or point cloud, in the capture's coordinates."""
    if launched_rank() > 0:
        return
    if cameras and (points or resolution or bounds or closed or upright):
        raise ValueError("--cameras writes no surface, so it takes only --out and --overwrite")
    name = "cameras.json" if cameras else "points.ply" if points else "mesh.ply"
    out = out or checkpoint_path(run).parent / name
    with explaining_memory(run, "the field", _OTHER_DEVICE):
        checkpoint = nerf.load_checkpoint(
            run, choose_device(device), field=options.load_own_field(field)
        )
    if cameras:
        count = nerf.save_refined_cameras(checkpoint, out, overwrite=overwrite)
        say(f"{count} cameras are in {out}")
        return
    with claim_mesh_file(out, overwrite) as output, work_display("finding the surface") as show:
        least = _VERTEX_BYTES * (resolution or 64) ** 2
        output.require_room(least, least)
        frame = (
            nerf.upright_frame(checkpoint.field, checkpoint.upright_cameras) if upright else None
        )
        mesh = nerf.extract_mesh(
            checkpoint.field,
            checkpoint.train_cameras,
            resolution=resolution,
            bounds=bounds,
            frame=frame,
            closed=closed,
            min_piece=min_piece,
            on_progress=show,
        )
        with explaining_memory(out, f"{len(mesh.faces)} faces", "try a lower --resolution"):
            write_mesh(output, mesh, points, frame)
    counts = f"{len(mesh.vertices)} vertices and {len(mesh.faces)} faces"
    say(f"{f'{len(mesh.vertices)} points' if points else counts} are in {out}")
    vertices = frame.from_capture(mesh.vertices) if frame else mesh.vertices
    low, high = (" ".join(f"{x:.10g}" for x in end.tolist()) for end in vertices.aminmax(dim=0))
    say(f"In the {'upright frame' if frame else 'capture'}, they reach from {low} to {high}")


def view(
    run: options.RunPath,
    host: options.Host = LOOPBACK,
    port: options.Port = None,
    mesh: Meshes = None,
    mesh_at: MeshAt = None,
    mesh_size: MeshSize = None,
    mesh_up: MeshUp = None,
    device: options.Device = "auto",
    field: options.OwnField = None,
) -> None:
    """Look around a run in the browser. The page follows the checkpoint when it is saved anew."""
    if launched_rank() > 0:
        return
    path, chosen, own = checkpoint_path(run), choose_device(device), options.load_own_field(field)
    with explaining_memory(run, "the field", _OTHER_DEVICE):
        stamp, checkpoint = _stamp(path), nerf.load_checkpoint(path, chosen, field=own)
        meshes = _load_meshes(checkpoint, mesh, mesh_at, mesh_size, mesh_up)
        with nerf.Viewer(host, port) as viewer, suppress(KeyboardInterrupt):
            _show(viewer, checkpoint, meshes)
            say(f"Open {viewer.url} to look around, and press Ctrl-C here to stop")
            while True:
                viewer.serve(_RELOAD_SECONDS)
                if (latest := _stamp(path)) != stamp:
                    stamp = latest
                    # The page keeps the field that it has while the file is gone or half copied.
                    with suppress(nerf.CheckpointError):
                        _show(viewer, nerf.load_checkpoint(path, chosen, field=own), meshes)


def _show(viewer: nerf.Viewer, checkpoint: Checkpoint, meshes: list[nerf.Mesh]) -> None:
    record = checkpoint.record
    test = checkpoint.test_cameras if record.held_out else []
    status = f"Trained for {record.steps} steps in {record.seconds:.0f} s"
    viewer.show(_stage(checkpoint, meshes), checkpoint.upright_cameras, test, status)


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size
