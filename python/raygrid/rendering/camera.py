"""Pinhole and fisheye cameras with lens distortion. They look along -z with +y up, as in OpenGL."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from raygrid._core.checks import broadcast_batches, check_rows, working_dtype
from raygrid._core.native import refusing_backward, wants_gradient
from raygrid._core.row_map import row_map

# A view that reaches further from its axis than this cosine has no useful bounding planes.
_WIDEST_FRUSTUM = 0.2


def camera_rays(
    camera_to_world: Tensor,
    intrinsics: Tensor,
    pixels: Tensor,
    distortion: Tensor | None = None,
    fisheye: bool = False,
) -> tuple[Tensor, Tensor]:
    """Makes the rays through pixels, with gradients to the pose, the lens and the pixels.

    The leading dimensions broadcast.

    Args:
        camera_to_world: `[..., 3 or 4, 4]`. The camera looks along -z with +y up.
        intrinsics: `[..., 4]`: fx, fy, cx, cy.
        pixels: `[..., 2]`: x to the right and y down. The first pixel's centre is (0.5, 0.5).
        distortion: `[..., 5]`: OpenCV's k1, k2, p1, p2, k3. A fisheye may have a sixth, k4.
        fisheye: whether the lens is equidistant. An undistorted point's distance from the principal
            point, in focal lengths, is then its ray's angle from the axis, not that angle's
            tangent.

    Returns:
        Origins and unit directions, each `[..., 3]`.

    Examples:
        >>> intrinsics = torch.tensor([4.0, 4, 0, 0])
        >>> camera_rays(torch.eye(4), intrinsics, torch.tensor([0.0, 3]))[1]
        tensor([ 0.0000, -0.6000, -0.8000])
    """
    if camera_to_world.shape[-2:] not in ((3, 4), (4, 4)):
        shape = list(camera_to_world.shape)
        raise ValueError(f"camera_to_world must have shape [..., 3 or 4, 4], not {shape}")
    distortion = intrinsics.new_zeros(5) if distortion is None else distortion
    check_rows("intrinsics", intrinsics, 4)
    has_k4 = fisheye and distortion.shape[-1:] == (6,)
    check_rows("distortion", distortion, 6 if has_k4 else 5)
    check_rows("pixels", pixels, 2)
    distortion = distortion if has_k4 else pad(distortion, (0, 1))
    parts = broadcast_batches(
        camera_to_world=camera_to_world[..., :3, :].flatten(-2),
        intrinsics=intrinsics,
        distortion=pad(distortion, (0, 1), value=float(fisheye)),
        pixels=pixels,
    )
    directions = row_map("camera_directions", torch.cat(parts, -1), 3)
    return parts[0][..., 3::4].to(directions.dtype), directions


@dataclass(frozen=True, eq=False)
class Camera:
    """One photo's pose and lens, checked and immutable.

    The pose and the lens are copied and detached. If either required a gradient, a backward pass
    through the camera's rays or projections raises: learn them through `camera_rays`.

    Args:
        camera_to_world: `[3 or 4, 4]`, kept as float64 `[4, 4]` on the CPU. The camera looks along
            -z with +y up.
        width: of the picture, in pixels.
        height: of the picture, in pixels.
        fx: the horizontal focal length, in pixels.
        fy: the vertical focal length, in pixels.
        cx: the principal point's distance from the left edge, in pixels.
        cy: the principal point's distance from the top edge, in pixels.
        distortion: OpenCV's k1, k2, p1, p2, k3, and for a fisheye also k4, which is zero if left
            out.
        fisheye: whether the lens is equidistant, as in `camera_rays`.

    Examples:
        >>> camera = Camera(torch.eye(4), width=8, height=6, fx=4, fy=4, cx=4, cy=3)
        >>> camera.project(torch.tensor([1.0, 0, -2]))
        tensor([6., 3.])
    """

    camera_to_world: Tensor
    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    distortion: tuple[float, ...] = (0.0,) * 5
    fisheye: bool = False
    # Not a field: whether the pose or the lens was given as a tensor that requires a gradient.
    _was_detached = False

    def __post_init__(self) -> None:
        if wants_gradient(self.camera_to_world, *self.lens()):
            object.__setattr__(self, "_was_detached", True)
        with torch.no_grad():
            for name in ("fx", "fy", "cx", "cy"):
                object.__setattr__(self, name, float(getattr(self, name)))
            object.__setattr__(self, "distortion", tuple(map(float, self.distortion)))
        pose = torch.as_tensor(self.camera_to_world, dtype=torch.float64, device="cpu").detach()
        if pose.shape not in ((3, 4), (4, 4)):
            raise ValueError(f"the pose must be a 4x4 or 3x4 matrix, not {list(pose.shape)}")
        if not pose.isfinite().all():
            raise ValueError("the pose has a number that is not finite")
        stretch = torch.linalg.svdvals(pose[:3, :3])
        if stretch[2] <= 1e-6 * stretch[0]:
            raise ValueError("the pose's rotation is singular")
        if self.fisheye and len(self.distortion) == 5:
            object.__setattr__(self, "distortion", (*self.distortion, 0.0))
        if len(self.distortion) != 5 + self.fisheye:
            raise ValueError(
                "distortion must have five numbers, k1, k2, p1, p2, k3, or for a fisheye also k4"
            )
        if not torch.tensor(self.lens(), dtype=torch.float32).isfinite().all():
            raise ValueError("the lens has a number that is not finite")
        if min(self.fx, self.fy) <= 0 or min(self.width, self.height) < 1:
            raise ValueError("the focal lengths, width and height must be positive")
        last_row = pose.new_tensor([[0, 0, 0, 1]])
        object.__setattr__(self, "camera_to_world", torch.cat([pose[:3], last_row]))

    @property
    def position(self) -> Tensor:
        """The camera's centre in the world, `[3]`."""
        return self._guarded(self.camera_to_world[:3, 3])

    @property
    def forward(self) -> Tensor:
        """The unit direction of the optical axis in the world, `[3]`."""
        return self._guarded(-normalize(self.camera_to_world[:3, 2], dim=0))

    def lens(self) -> list[float]:
        """fx, fy, cx, cy, and then the distortion."""
        return [self.fx, self.fy, self.cx, self.cy, *self.distortion]

    def full_lens(self) -> list[float]:
        """The 11 numbers after the pose in a kernel's camera: `lens`, up to k4, and `fisheye`."""
        return [*self.lens(), 1.0] if self.fisheye else [*self.lens(), 0.0, 0.0]

    def resized(self, width: int, height: int) -> "Camera":
        """The same view at another resolution, stretched if the proportions differ.

        Args:
            width: the new width, in pixels.
            height: the new height, in pixels.
        """
        x, y = width / self.width, height / self.height
        fx, fy, cx, cy = self.fx * x, self.fy * y, self.cx * x, self.cy * y
        return self._replaced(width=width, height=height, fx=fx, fy=fy, cx=cx, cy=cy)

    def framed(self, width: int | None = None, height: int | None = None) -> "Camera":
        """The whole view, unstretched, centred in a picture of another size.

        Args:
            width: the new width. By default, the one that keeps the proportions.
            height: the new height, likewise.
        """
        sides = ((width, self.width), (height, self.height))
        zoom = min((new / old for new, old in sides if new), default=1.0)
        width, height = (new or max(round(old * zoom), 1) for new, old in sides)
        cx = (self.cx - self.width / 2) * zoom + width / 2
        cy = (self.cy - self.height / 2) * zoom + height / 2
        fx, fy = self.fx * zoom, self.fy * zoom
        return self._replaced(width=width, height=height, fx=fx, fy=fy, cx=cx, cy=cy)

    def downscaled(self, factor: int) -> "Camera":
        """The same view with fewer pixels.

        Args:
            factor: divides the width and the height, which are rounded down.
        """
        if factor == 1:
            return self
        return self.resized(max(self.width // factor, 1), max(self.height // factor, 1))

    def rays(
        self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
    ) -> tuple[Tensor, Tensor]:
        """Makes the ray through every pixel's centre.

        Args:
            device: of the results.
            dtype: of the results.

        Returns:
            Origins and unit directions, each `[height, width, 3]`.
        """
        real = torch.float64 if dtype == torch.float64 else torch.float32
        axes = [torch.arange(n, device=device, dtype=real) for n in (self.width, self.height)]
        pixels = torch.stack(torch.meshgrid(*axes, indexing="xy"), -1) + 0.5
        origins, directions = self.rays_through(pixels)
        return origins.to(dtype), directions.to(dtype)

    def frustum(self, near: float = 0.0) -> Tensor:
        """The planes that enclose the view. Those of a wide fisheye enclose all of space.

        Args:
            near: the distance along each ray at which the view begins.

        Returns:
            `[5, 4]`. A point is inside where `plane @ (x, y, z, 1) >= 0` for every plane.
        """
        extent = _view_extent(self.width, self.height, self.fisheye, *self.lens())
        left, right, bottom, top, cosine = extent
        if self.fisheye and cosine < _WIDEST_FRUSTUM:
            return self.camera_to_world.new_tensor([[0, 0, 0, 1]] * 5)
        # `near` is measured along rays, so the plane stands where the most slanted one begins.
        depth = near * cosine / float(self.camera_to_world[:3, 2].norm())
        planes = [[1, 0, left, 0], [-1, 0, -right, 0], [0, 1, bottom, 0], [0, -1, -top, 0]]
        pose = self.camera_to_world
        return pose.new_tensor([*planes, [0, 0, -1, -depth]]) @ pose.inverse()

    def rays_through(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Makes the rays through points of the picture.

        Args:
            pixels: `[..., 2]`: x to the right and y down. The first pixel's centre is (0.5, 0.5).

        Returns:
            Origins and unit directions, each `[..., 3]`.
        """
        pixels = pixels.to(working_dtype(pixels))
        lens = pixels.new_tensor(self.lens())
        pose = self.camera_to_world.to(pixels)
        origins, directions = camera_rays(pose, lens[:4], pixels, lens[4:], self.fisheye)
        return self._guarded(origins), self._guarded(directions)

    def project(self, points: Tensor) -> Tensor:
        """Finds where points of the world fall in the picture.

        Far off the axis, a lens's radial polynomial may turn back towards the centre. From that
        radius on it is continued linearly, so that points outside the view stay outside.

        Args:
            points: `[..., 3]`.

        Returns:
            Pixel coordinates `[..., 2]`, which are NaN behind a pinhole camera.
        """
        to_camera = self.camera_to_world.inverse().to(points.device, working_dtype(points))
        x, y, z = (points.to(to_camera) @ to_camera[:3, :3].T + to_camera[:3, 3]).unbind(-1)
        if self.fisheye:
            across = torch.hypot(x, y)
            zoom = torch.atan2(across, -z) / across.clamp_min(1e-30)
        else:
            zoom = torch.where(z < 0, -1 / z, torch.nan)
        x, y = x * zoom, -y * zoom
        k1, k2, p1, p2, k3, k4 = self.full_lens()[4:10]
        # Beyond the fold, distort the point on the fold, and scale that outwards.
        fold = _inverse_fold_radius2(k1, k2, k3, k4).to(x.dtype)
        beyond = ((x * x + y * y) * fold).clamp_min(1).sqrt()
        x, y = x / beyond, y / beyond
        r2 = x * x + y * y
        gain = 1 + r2 * (k1 + r2 * (k2 + r2 * (k3 + r2 * k4))) + 2 * (p1 * y + p2 * x)
        column, row = self.fx * (x * gain + p2 * r2), self.fy * (y * gain + p1 * r2)
        return self._guarded(torch.stack([column * beyond + self.cx, row * beyond + self.cy], -1))

    def _replaced(self, **changes: Any) -> "Camera":
        camera = replace(self, **changes)
        if self._was_detached:
            object.__setattr__(camera, "_was_detached", True)
        return camera

    def _guarded(self, result: Tensor) -> Tensor:
        if not self._was_detached:
            return result
        what = "gradients for a Camera's pose or lens: use camera_rays, or detach them"
        return refusing_backward(result, what)


def _inverse_fold_radius2(k1: float, k2: float, k3: float, k4: float) -> Tensor:
    """1 / r^2 at the first radius where radial distortion stops increasing, or 0 if it never does.

    The derivative of r (1 + k1 r^2 + k2 r^4 + ...) is zero at the roots of a monic polynomial in
    1 / r^2, which are the eigenvalues of its companion matrix.
    """
    rows = [[-3 * k1, -5 * k2, -7 * k3, -9 * k4], [1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0]]
    roots: Tensor = torch.linalg.eigvals(torch.tensor(rows, dtype=torch.float64, device="cpu"))
    return roots.real.where(roots.imag == 0, 0).amax().clamp_min(0)


@functools.lru_cache(maxsize=64)
def _view_extent(width: int, height: int, fisheye: bool, *lens: float) -> tuple[float, ...]:
    """The least and greatest slopes of a view's rays in x and y, and their least cosine."""
    steps = torch.linspace(0, 1, 17, dtype=torch.float64)
    pixels, numbers = torch.cartesian_prod(steps * width, steps * height), steps.new_tensor(lens)
    local = camera_rays(torch.eye(4), numbers[:4], pixels, numbers[4:], fisheye)[1]
    slopes = local[:, :2] / -local[:, 2:]
    (left, bottom), (right, top) = slopes.amin(0).tolist(), slopes.amax(0).tolist()
    return left, right, bottom, top, float(-local[:, 2].max())
