"""Scene space: the coordinates in which a field is trained and rendered."""

from dataclasses import dataclass, replace

from raygrid.rendering.camera import Camera


@dataclass(frozen=True)
class SceneSpace:
    """A point of the capture's world is `centre + scale * p` for `p` in scene space, where the
    innermost occupancy level spans `+-half_size` and its longest side is 2."""

    centre: tuple[float, ...]
    scale: float
    half_size: tuple[float, ...]
    levels: int
    camera_distance: float
    """The typical distance from a camera to the centre, in scene space."""

    @property
    def aabb(self) -> list[float]:
        return [*(-side for side in self.half_size), *self.half_size]

    def to_scene(self, camera: Camera) -> Camera:
        pose = camera.camera_to_world.clone()
        pose[:3, 3] = (pose[:3, 3] - pose.new_tensor(self.centre)) / self.scale
        return replace(camera, camera_to_world=pose)

    def camera_row(self, camera: Camera) -> list[float]:
        """A camera as the kernels take it. Scaled in float64, it keeps its precision."""
        rows = camera.camera_to_world[:3].tolist()
        for row, centre in zip(rows, self.centre, strict=True):
            row[3] = (row[3] - centre) / self.scale
        return [*rows[0], *rows[1], *rows[2], *camera.full_lens()]
