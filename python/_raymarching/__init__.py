"""Stands in for torch-ngp's compiled marcher. Results go into the caller's tensors."""

from torch import Tensor

from raygrid import pack_bits
from raygrid._core.native import ops
from raygrid.compat.torch_ngp import raymarching
from raygrid.compat.torch_ngp.extension import extension_function, fill, leading, no_such_function

__getattr__ = no_such_function


@extension_function
def near_far_from_aabb(
    rays_o: Tensor,
    rays_d: Tensor,
    aabb: Tensor,
    N: int,
    min_near: float,
    nears: Tensor,
    fars: Tensor,
) -> None:
    rays = leading("rays_o", rays_o, N), leading("rays_d", rays_d, N)
    entries, exits = raymarching.near_far_from_aabb(*rays, aabb, min_near)
    fill("nears", nears, entries)
    fill("fars", fars, exits)


@extension_function
def sph_from_ray(rays_o: Tensor, rays_d: Tensor, radius: float, N: int, coords: Tensor) -> None:
    rays = leading("rays_o", rays_o, N), leading("rays_d", rays_d, N)
    fill("coords", coords, raymarching.sph_from_ray(*rays, radius))


@extension_function
def morton3D(coords: Tensor, N: int, indices: Tensor) -> None:
    fill("indices", indices, raymarching.morton3D(leading("coords", coords, N)))


@extension_function
def morton3D_invert(indices: Tensor, N: int, coords: Tensor) -> None:
    fill("coords", coords, raymarching.morton3D_invert(leading("indices", indices, N)))


@extension_function
def packbits(grid: Tensor, n_bytes: int, thresh: float, bitfield: Tensor) -> None:
    fill("bitfield", bitfield, pack_bits(leading("grid", grid.flatten(), 8 * n_bytes), thresh))


@extension_function
def march_rays_train(
    rays_o: Tensor,
    rays_d: Tensor,
    bitfield: Tensor,
    bound: float,
    dt_gamma: float,
    max_steps: int,
    N: int,
    C: int,
    H: int,
    M: int,
    nears: Tensor,
    fars: Tensor,
    xyzs: Tensor,
    dirs: Tensor,
    deltas: Tensor,
    rays: Tensor,
    counter: Tensor,
    noises: Tensor,
) -> None:
    raymarching.check_counter(counter)
    ops.torch_ngp_march_train(
        *raymarching.ray_arguments(leading("rays_o", rays_o, N), rays_d, nears, fars, noises),
        *(bitfield.flatten(), bound, dt_gamma, max_steps, C, H),
        *(leading("xyzs, dirs or deltas", slots, M) for slots in (xyzs, dirs, deltas)),
        rays,
        counter,
    )


@extension_function
def composite_rays_train_forward(
    sigmas: Tensor,
    rgbs: Tensor,
    deltas: Tensor,
    rays: Tensor,
    M: int,
    N: int,
    T_thresh: float,
    weights_sum: Tensor,
    depth: Tensor,
    image: Tensor,
) -> None:
    samples = raymarching.sample_arguments(sigmas, rgbs, deltas, M)
    spans = leading("rays", rays, N)
    ops.torch_ngp_composite_train(*samples, T_thresh, spans, weights_sum, depth, image)


@extension_function
def composite_rays_train_backward(
    grad_weights_sum: Tensor,
    grad_image: Tensor,
    sigmas: Tensor,
    rgbs: Tensor,
    deltas: Tensor,
    rays: Tensor,
    weights_sum: Tensor,
    image: Tensor,
    M: int,
    N: int,
    T_thresh: float,
    grad_sigmas: Tensor,
    grad_rgbs: Tensor,
) -> None:
    ops.torch_ngp_composite_backward(
        *raymarching.sample_arguments(sigmas, rgbs, deltas, M),
        *(T_thresh, leading("rays", rays, N)),
        *(weights_sum, None, image),
        *(grad_weights_sum, None, grad_image),
        *(grad_sigmas.view(-1), grad_rgbs),
    )


@extension_function
def march_rays(
    n_alive: int,
    n_step: int,
    rays_alive: Tensor,
    rays_t: Tensor,
    rays_o: Tensor,
    rays_d: Tensor,
    bound: float,
    dt_gamma: float,
    max_steps: int,
    C: int,
    H: int,
    bitfield: Tensor,
    nears: Tensor,
    fars: Tensor,
    xyzs: Tensor,
    dirs: Tensor,
    deltas: Tensor,
    noises: Tensor,
) -> None:
    ops.torch_ngp_march(
        *raymarching.ray_arguments(
            rays_o, rays_d, rays_t, fars, leading("noises", noises, n_alive)
        ),
        *(bitfield.flatten(), bound, dt_gamma, max_steps, C, H),
        *(xyzs, dirs, deltas, leading("rays_alive", rays_alive, n_alive), n_step),
    )


@extension_function
def composite_rays(
    n_alive: int,
    n_step: int,
    T_thresh: float,
    rays_alive: Tensor,
    rays_t: Tensor,
    sigmas: Tensor,
    rgbs: Tensor,
    deltas: Tensor,
    weights_sum: Tensor,
    depth: Tensor,
    image: Tensor,
) -> None:
    samples, pixels = (sigmas, rgbs, deltas), (weights_sum, depth, image)
    raymarching.composite_rays(n_alive, n_step, rays_alive, rays_t, *samples, *pixels, T_thresh)
