"""The capture's cameras on the page, and moving a browser to one of them."""

from collections.abc import Sequence
from typing import Any

import torch

from raygrid.nerf.cameras.up import up_direction
from raygrid.nerf.cameras.views import spread_over
from raygrid.nerf.model.space import SceneSpace
from raygrid.nerf.viewer.poses import BrowserPose
from raygrid.rendering.camera import Camera

_TRAIN_COLOUR, _TEST_COLOUR = (40, 110, 230), (240, 130, 20)
_MOST_CAMERAS = 200
_SIZE = 0.02  # Of the typical camera distance.


class CameraOutlines:
    def __init__(self, server: Any) -> None:
        self._server, self._visible = server, True
        self._outlines: list[Any] = []
        self._targets: list[tuple[SceneSpace, Camera]] = []
        server.scene.on_click()(self._follow_click)

    def show(self, visible: bool) -> None:
        self._visible = visible
        for outline in self._outlines:
            outline.visible = visible

    def place(self, space: SceneSpace, train: Sequence[Camera], test: Sequence[Camera]) -> None:
        """Draws these in place of any others, and takes every browser to a typical one."""
        server, up = self._server, up_direction(train).numpy()
        server.scene.set_up_direction(up)
        old, self._outlines, self._targets = self._outlines, [], []
        for outline in old:
            outline.remove()
        for colour, cameras in ((_TRAIN_COLOUR, train), (_TEST_COLOUR, test)):
            for camera in spread_over(cameras, _MOST_CAMERAS):
                self._add(space, camera, colour)
        start = _central(train)
        # Just ahead of it, so that its own outline is not in the way.
        _visit(server.initial_camera, space, start, 2.5 * _SIZE)
        for client in server.get_clients().values():
            _visit(client.camera, space, start, 2.5 * _SIZE)
            client.camera.up_direction = up

    def _add(self, space: SceneSpace, camera: Camera, colour: tuple[int, int, int]) -> None:
        pose = BrowserPose.of_camera(camera, space)
        outline = self._server.scene.add_camera_frustum(
            f"/cameras/{len(self._outlines)}",
            pose.fov,
            pose.width / pose.height,
            scale=_SIZE * space.camera_distance,
            thickness=1.5,
            thickness_units="screen",
            color=colour,
            wxyz=tuple(pose.wxyz),
            position=tuple(pose.position),
            visible=self._visible,
        )
        self._outlines.append(outline)
        self._targets.append((space, camera))

    def _follow_click(self, event: Any) -> None:
        """Goes to the nearest camera under the pointer. viser's outlines take clicks only on their
        thin lines."""
        origin, direction = torch.tensor(
            [event.ray_origin, event.ray_direction], dtype=torch.float64
        )
        found = []
        for space, camera in self._targets if self._visible else ():
            size = _SIZE * space.camera_distance
            offset = space.to_scene(camera).position + 2 * size * camera.forward - origin
            ahead = float(offset @ direction)
            # One that the browser is in or beside would fill the window.
            if ahead > 10 * size and (offset - ahead * direction).norm() < 2 * size:
                found.append((ahead, space, camera))
        if found:
            _visit(event.client.camera, *min(found, key=lambda entry: entry[0])[1:])


def _visit(view: Any, space: SceneSpace, camera: Camera, advance: float = 0.0) -> None:
    position = space.to_scene(camera).position + advance * space.camera_distance * camera.forward
    # The point to orbit is on the camera's axis, as near to the scene's centre as can be.
    ahead = max(-float(position @ camera.forward), space.camera_distance / 4)
    view.position, view.fov = position.numpy(), BrowserPose.of_camera(camera, space).fov
    view.look_at = (position + ahead * camera.forward).numpy()


def _central(cameras: Sequence[Camera]) -> Camera:
    """The one whose heading and tilt are the most typical."""
    forwards, up = torch.stack([camera.forward for camera in cameras]), up_direction(cameras)
    tilts, mean = forwards @ up, forwards.mean(0)
    level = mean - (mean @ up) * up
    return cameras[int((forwards @ level - (tilts - tilts.median()).abs()).argmax())]
