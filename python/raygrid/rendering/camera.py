"""Pinhole and fisheye cameras with lens distortion. They look along -z with +y up, as in OpenGL."""

import functools
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from raygrid._core.checks import broadcast_batches, check_rows, working_dtype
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
    """Origins and unit directions [..., 3], differentiable in every argument.

    The leading dimensions broadcast.

    Args:
        camera_to_world: [..., 3 or 4, 4].
        intrinsics: [..., 4]: fx, fy, cx, cy.
        pixels: [..., 2]: x to the right and y down. The first pixel's centre is (0.5, 0.5).
        distortion: [..., 5]: k1, k2, p1, p2, k3. A fisheye may have a sixth, k4.
        fisheye: whether an undistorted point's distance from the principal point, in focal
            lengths, is its ray's angle from the axis rather than that angle's tangent.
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
    """One photo's pose, as a float64 matrix [4, 4] on the CPU, and its lens, in pixels."""

    camera_to_world: Tensor
    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    distortion: tuple[float, ...] = (0.0,) * 5
    """OpenCV's k1, k2, p1, p2, k3, and for a fisheye also k4, which is zero if left out."""
    fisheye: bool = False

    def __post_init__(self) -> None:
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
        return self.camera_to_world[:3, 3]

    @property
    def forward(self) -> Tensor:
        return -normalize(self.camera_to_world[:3, 2], dim=0)

    def lens(self) -> list[float]:
        return [self.fx, self.fy, self.cx, self.cy, *self.distortion]

    def full_lens(self) -> list[float]:
        """The 11 numbers after the pose in a kernel's camera: `lens`, up to k4, and `fisheye`."""
        return [*self.lens(), 1.0] if self.fisheye else [*self.lens(), 0.0, 0.0]

    def resized(self, width: int, height: int) -> "Camera":
        """The same view on another number of pixels."""
        x, y = width / self.width, height / self.height
        fx, fy, cx, cy = self.fx * x, self.fy * y, self.cx * x, self.cy * y
        return replace(self, width=width, height=height, fx=fx, fy=fy, cx=cx, cy=cy)

    def framed(self, width: int | None = None, height: int | None = None) -> "Camera":
        """The whole view, unstretched, centred in a picture of this size. A side that is not given
        keeps the proportions."""
        sides = ((width, self.width), (height, self.height))
        zoom = min((new / old for new, old in sides if new), default=1.0)
        width, height = (new or max(round(old * zoom), 1) for new, old in sides)
        cx = (self.cx - self.width / 2) * zoom + width / 2
        cy = (self.cy - self.height / 2) * zoom + height / 2
        fx, fy = self.fx * zoom, self.fy * zoom
        return replace(self, width=width, height=height, fx=fx, fy=fy, cx=cx, cy=cy)

    def downscaled(self, factor: int) -> "Camera":
        if factor == 1:
            return self
        return self.resized(max(self.width // factor, 1), max(self.height // factor, 1))

    def rays(
        self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
    ) -> tuple[Tensor, Tensor]:
        """Origins and unit directions through every pixel's centre, each [height, width, 3]."""
        real = torch.float64 if dtype == torch.float64 else torch.float32
        axes = [torch.arange(n, device=device, dtype=real) for n in (self.width, self.height)]
        pixels = torch.stack(torch.meshgrid(*axes, indexing="xy"), -1) + 0.5
        origins, directions = self.rays_through(pixels)
        return origins.to(dtype), directions.to(dtype)

    def frustum(self, near: float = 0.0) -> Tensor:
        """Five planes [5, 4] that enclose the view, inside where `plane @ (x, y, z, 1) >= 0`.
        Those of a wide fisheye enclose all of space."""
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
        """Origins and unit directions through points [..., 2] of the picture."""
        pixels = pixels.to(working_dtype(pixels))
        lens = pixels.new_tensor(self.lens())
        pose = self.camera_to_world.to(pixels)
        return camera_rays(pose, lens[:4], pixels, lens[4:], self.fisheye)

    def project(self, points: Tensor) -> Tensor:
        """Where points [..., 3] of the world fall in the picture, as [..., 2]. Those behind a
        pinhole give NaN, and far outside the view a strong lens may fold points back into it."""
        to_camera = self.camera_to_world.inverse().to(points.device, working_dtype(points))
        x, y, z = (points.to(to_camera) @ to_camera[:3, :3].T + to_camera[:3, 3]).unbind(-1)
        if self.fisheye:
            across = torch.hypot(x, y)
            zoom = torch.atan2(across, -z) / across.clamp_min(1e-30)
        else:
            zoom = torch.where(z < 0, -1 / z, torch.nan)
        x, y = x * zoom, -y * zoom
        k1, k2, p1, p2, k3, k4 = self.full_lens()[4:10]
        r2 = x * x + y * y
        gain = 1 + r2 * (k1 + r2 * (k2 + r2 * (k3 + r2 * k4))) + 2 * (p1 * y + p2 * x)
        column, row = self.fx * (x * gain + p2 * r2), self.fy * (y * gain + p1 * r2)
        return torch.stack([column + self.cx, row + self.cy], -1)


@functools.lru_cache(maxsize=64)
def _view_extent(width: int, height: int, fisheye: bool, *lens: float) -> tuple[float, ...]:
    """The least and greatest slopes of a view's rays in x and y, and their least cosine."""
    steps = torch.linspace(0, 1, 17, dtype=torch.float64)
    pixels, numbers = torch.cartesian_prod(steps * width, steps * height), steps.new_tensor(lens)
    local = camera_rays(torch.eye(4), numbers[:4], pixels, numbers[4:], fisheye)[1]
    slopes = local[:, :2] / -local[:, 2:]
    (left, bottom), (right, top) = slopes.amin(0).tolist(), slopes.amax(0).tolist()
    return left, right, bottom, top, float(-local[:, 2].max())
