"""torch-ngp's `raymarching` functions. Rays move to the device of the grid or box they meet."""

from typing import Any

import torch
from torch import Tensor

from raygrid._core.native import fake, ops, refuse_derivative, wants_gradient
from raygrid.compat.torch_ngp.extension import fill, leading
from raygrid.encoding.bits import morton_decode, morton_encode, pack_bits
from raygrid.rendering.rays import intersect_box, sphere_coordinates

for _name in ("march_train", "march", "composite_train", "composite_backward", "composite"):
    fake(f"torch_ngp_{_name}")(lambda *_: None)


def _rows(device: torch.device, rays_o: Tensor, rays_d: Tensor) -> tuple[Tensor, Tensor]:
    return rays_o.to(device).reshape(-1, 3), rays_d.to(device).reshape(-1, 3)


def near_far_from_aabb(
    rays_o: Tensor, rays_d: Tensor, aabb: Tensor, min_near: float = 0.2
) -> tuple[Tensor, Tensor]:
    """Finds where rays enter and leave a box.

    Args:
        rays_o: the origins, `[N, 3]`.
        rays_d: the directions, `[N, 3]`.
        aabb: `[6]`: the low corner, then the high one.
        min_near: the least t of an entry.

    Returns:
        Two tensors `[N]`. A miss gives the largest float32 in both.
    """
    device = aabb.device if aabb.is_cuda else rays_o.device
    with torch.no_grad():
        miss = torch.finfo(torch.float32).max
        nears, fars = intersect_box(*_rows(device, rays_o, rays_d), aabb.to(device), min_near, miss)
    return nears.clone(), fars.clone()


def sph_from_ray(rays_o: Tensor, rays_d: Tensor, radius: float) -> Tensor:
    """`sphere_coordinates`, which gives `[N, 2]`.

    Args:
        rays_o: the origins, `[N, 3]`.
        rays_d: the directions, `[N, 3]`.
        radius: the background sphere's radius.
    """
    return sphere_coordinates(*_rows(rays_o.device, rays_o, rays_d), radius)


def morton3D(coords: Tensor) -> Tensor:
    """Makes int32 Morton codes `[N]`.

    Args:
        coords: `[N, 3]`, each below 1024. Others raise on the CPU, and give -1 on CUDA.
    """
    codes = morton_encode(coords.long())
    if codes.is_cpu and bool((codes >= 2**30).any()):
        raise ValueError("coords must be below 1024")
    return codes.masked_fill(codes >= 2**30, -1).int()


def morton3D_invert(indices: Tensor) -> Tensor:
    """Makes int32 coordinates `[N, 3]`.

    Args:
        indices: Morton codes `[N]`.
    """
    return morton_decode(indices.long()).int()


def packbits(grid: Tensor, thresh: float, bitfield: Tensor | None = None) -> Tensor:
    """Packs `grid > thresh` into bytes, low bit first.

    Args:
        grid: the cells' densities.
        thresh: the density that an occupied cell exceeds.
        bitfield: a uint8 tensor to fill and return, in place of a new one.
    """
    bits = pack_bits(grid, thresh)
    if bitfield is None:
        return bits
    fill("bitfield", bitfield, bits)
    return bitfield


def ray_arguments(rays_o: Tensor, rays_d: Tensor, *per_ray: Tensor) -> list[Tensor]:
    tensors = rays_o, rays_d, *(values.flatten() for values in per_ray)
    return [tensor.detach().float() for tensor in tensors]


def sample_arguments(sigmas: Tensor, rgbs: Tensor, deltas: Tensor, count: int) -> list[Tensor]:
    named = {"sigmas": sigmas.flatten(), "rgbs": rgbs, "deltas": deltas}
    return [leading(name, tensor, count).float() for name, tensor in named.items()]


def check_counter(counter: Tensor) -> None:
    """On CUDA this would wait for the stream, and a used counter does no harm there either."""
    if counter.is_cpu and counter.shape == (2,) and counter[1] != 0:
        raise ValueError("step_counter has already counted rays: zero it before each call")


def _padded(count: int, align: int) -> int:
    return count + align - count % align if align > 0 else count


def _noises(count: int, perturb: bool, device: torch.device) -> Tensor:
    return torch.rand(count, device=device) if perturb else torch.zeros(count, device=device)


def _slots(count: int, device: torch.device) -> list[Tensor]:
    return [torch.zeros(count, width, device=device) for width in (3, 3, 2)]


def march_rays_train(
    rays_o: Tensor,
    rays_d: Tensor,
    bound: float,
    density_bitfield: Tensor,
    C: int,
    H: int,
    nears: Tensor,
    fars: Tensor,
    step_counter: Tensor | None = None,
    mean_count: int = -1,
    perturb: bool = False,
    align: int = -1,
    force_all_rays: bool = False,
    dt_gamma: float = 0,
    max_steps: int = 1024,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Samples whole rays for training, with gradients to the rays.

    Args:
        rays_o: the origins, `[N, 3]`.
        rays_d: the directions, `[N, 3]`.
        bound: half the side of the scene's box.
        density_bitfield: the occupancy grid, from `packbits`.
        C: its number of cascades.
        H: its side, in cells.
        nears: `[N]`: where the rays begin.
        fars: `[N]`: where they end.
        step_counter: int32 `[2]`, zeroed, which gains the numbers of samples and of rays.
        mean_count: if positive, the room for samples. A ray whose row of `rays` ends past M did not
            fit: leave it out of a loss.
        force_all_rays: whether to make room for every ray, whatever `mean_count` is.
        perturb: whether to shift each ray's start by a random fraction of a step.
        align: if positive, the samples are padded to a multiple of it.
        dt_gamma: a step's length as a fraction of t.
        max_steps: sets the shortest step, to `2 * sqrt(3) / max_steps`, and a ray's most samples.

    Returns:
        Positions `[M, 3]`, directions `[M, 3]`, `deltas` `[M, 2]`, and `rays` `[N, 3]`, whose rows
        are a ray's number, its first sample and its number of samples.
    """
    device = density_bitfield.device if density_bitfield.is_cuda else rays_o.device
    rays_o, rays_d = _rows(device, rays_o, rays_d)
    rays = torch.empty(len(rays_o), 3, dtype=torch.int32, device=device)
    counter = rays.new_zeros(2) if step_counter is None else step_counter
    check_counter(counter)
    noises = _noises(len(rays), perturb, device)
    inputs = ray_arguments(rays_o, rays_d, nears.to(device), fars.to(device), noises)
    grid = density_bitfield.to(device).flatten(), bound, dt_gamma, max_steps, C, H
    count = mean_count
    if force_all_rays or mean_count <= 0:
        counted = counter.clone()
        ops.torch_ngp_march_train(*inputs, *grid, *_slots(0, device), rays, counted)
        count = int(counted[0])
    xyzs, dirs, deltas = _slots(_padded(count, align), device)
    ops.torch_ngp_march_train(*inputs, *grid, xyzs, dirs, deltas, rays, counter)
    if wants_gradient(rays_o, rays_d) and len(rays):
        xyzs, dirs = _tied_to_rays(xyzs, dirs, rays, rays_o, rays_d)
    return xyzs, dirs, deltas, rays


def _tied_to_rays(
    xyzs: Tensor, dirs: Tensor, rays: Tensor, rays_o: Tensor, rays_d: Tensor
) -> tuple[Tensor, Tensor]:
    """The same values, with the gradients of origin + t * direction at a fixed t."""
    slots = torch.arange(len(xyzs), device=xyzs.device)
    owners = (torch.searchsorted(rays[:, 1].long(), slots, right=True) - 1).clamp_min(0)
    used = dirs.any(1, keepdim=True)
    origins, directions = (torch.where(used, part[owners].float(), 0) for part in (rays_o, rays_d))
    t = ((xyzs - origins.detach()) * dirs).sum(1) / dirs.square().sum(1).clamp_min(1e-30)
    moved = origins + t[:, None] * directions
    return xyzs + (moved - moved.detach()), directions


class _Composite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        sigmas, rgbs, deltas, ctx.threshold, rays = inputs
        pixels = tuple(sigmas.new_zeros(len(rays), *size) for size in ((), (), (3,)))
        ops.torch_ngp_composite_train(*inputs, *pixels)
        ctx.save_for_backward(sigmas, rgbs, deltas, rays, *pixels)
        return pixels

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            refuse_derivative("second derivatives of composite_rays_train")
        if ctx.needs_input_grad[2]:
            refuse_derivative("the gradient of composite_rays_train's deltas: use composite")
        sigmas, rgbs, deltas, *rest = ctx.saved_tensors
        found = torch.zeros_like(sigmas), torch.zeros_like(rgbs)
        ops.torch_ngp_composite_backward(
            sigmas, rgbs, deltas, ctx.threshold, *rest, *incoming, *found
        )
        return *found, None, None, None


def composite_rays_train(
    sigmas: Tensor, rgbs: Tensor, deltas: Tensor, rays: Tensor, T_thresh: float = 1e-4
) -> tuple[Tensor, Tensor, Tensor]:
    """Blends whole rays front to back, with gradients to the densities and colours.

    Args:
        sigmas: the densities, `[M]`.
        rgbs: the colours, `[M, 3]`.
        deltas: `[M, 2]`, from marching.
        rays: `[N, 3]`, from `march_rays_train`.
        T_thresh: a ray ends once its transmittance is below this.

    Returns:
        Opacities `[N]`, depths `[N]` from each ray's start, and colours `[N, 3]`.
    """
    samples = sample_arguments(sigmas, rgbs, deltas, len(sigmas))
    pixels: tuple[Tensor, Tensor, Tensor] = _Composite.apply(*samples, T_thresh, rays)
    return pixels


def march_rays(
    n_alive: int,
    n_step: int,
    rays_alive: Tensor,
    rays_t: Tensor,
    rays_o: Tensor,
    rays_d: Tensor,
    bound: float,
    density_bitfield: Tensor,
    C: int,
    H: int,
    near: Tensor,
    far: Tensor,
    align: int = -1,
    perturb: bool = False,
    dt_gamma: float = 0,
    max_steps: int = 1024,
) -> tuple[Tensor, Tensor, Tensor]:
    """Takes the next few samples of each ray that has not ended, for inference.

    Args:
        n_alive: the number of rays that have not ended.
        n_step: the slots of each.
        rays_alive: int32 `[n_alive]`: their numbers.
        rays_t: `[N]`: each ray's t so far.
        rays_o: the origins, `[N, 3]`.
        rays_d: the directions, `[N, 3]`.
        bound: half the side of the scene's box.
        density_bitfield: the occupancy grid, from `packbits`.
        C: its number of cascades.
        H: its side, in cells.
        near: unused, as in torch-ngp.
        far: `[N]`: where the rays end.
        perturb: whether to shift each ray's start by a random fraction of a step.
        align: if positive, the samples are padded to a multiple of it.
        dt_gamma: a step's length as a fraction of t.
        max_steps: sets the shortest step, to `2 * sqrt(3) / max_steps`.

    Returns:
        Positions `[M, 3]`, directions `[M, 3]` and `deltas` `[M, 2]`, with `n_step` slots a ray. A
        step of zero marks a ray's end.
    """
    device = density_bitfield.device
    xyzs, dirs, deltas = _slots(_padded(n_alive * n_step, align), device)
    noises = _noises(n_alive, perturb, device)
    ops.torch_ngp_march(
        *ray_arguments(*_rows(device, rays_o, rays_d), rays_t, far, noises),
        *(density_bitfield.flatten(), bound, dt_gamma, max_steps, C, H),
        *(xyzs, dirs, deltas, leading("rays_alive", rays_alive, n_alive), n_step),
    )
    return xyzs, dirs, deltas


@torch.no_grad()
def composite_rays(
    n_alive: int,
    n_step: int,
    rays_alive: Tensor,
    rays_t: Tensor,
    sigmas: Tensor,
    rgbs: Tensor,
    deltas: Tensor,
    weights_sum: Tensor,
    depth: Tensor,
    image: Tensor,
    T_thresh: float = 1e-2,
) -> tuple[()]:
    """Adds the samples of `march_rays` to the pixels, in place.

    A ray that has ended becomes -1 in `rays_alive`, and the others advance in `rays_t`.

    Args:
        n_alive: the number of rays that have not ended.
        n_step: the slots of each.
        rays_alive: int32 `[n_alive]`: their numbers.
        rays_t: `[N]`: each ray's t so far.
        sigmas: the densities, `[M]`.
        rgbs: the colours, `[M, 3]`.
        deltas: `[M, 2]`, from marching.
        weights_sum: the opacities so far, `[N]`.
        depth: the depths so far, `[N]`.
        image: the colours so far, `[N, 3]`.
        T_thresh: a ray ends once its transmittance is below this.
    """
    samples = sample_arguments(sigmas, rgbs, deltas, n_alive * n_step)
    alive = leading("rays_alive", rays_alive, n_alive)
    ops.torch_ngp_composite(*samples, T_thresh, n_step, weights_sum, depth, image, alive, rays_t)
    return ()
