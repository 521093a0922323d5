"""What an extra loss sees of a training step."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from raygrid.nerf.model.base import Field
from raygrid.rendering.samples import Samples


@dataclass(frozen=True)
class Batch:
    """A step's N rays and S samples, in the capture's world and units. The next step reuses the
    tensors' memory, so clone what you keep.

    Args:
        field: the field that is being trained. Its `density` and `query` have gradients too.
        step: the steps taken before this one.
        origins: [N, 3].
        directions: [N, 3], of unit length, or zero for a masked pixel.
        photo: int64 [N]: each ray's place in the list of training photos.
        pixel: int64 [N, 2]: its column and row there.
        target: [N, 3]: that pixel, over a random background.
        kept: bool [N]: false for a ray that is masked or did not fit the step, and has no samples.
        samples: the rays' `Samples`, up to where each turns opaque. On a GPU, spare slots of zero
            length and zero weight may follow them.
        density: [S], with gradients, as all that follows has.
        weights: [S]: each sample's share of its ray.
        colour: [N, 3]: the rendered pixel, with its photo's exposure, vignetting and background.
        opacity: [N].
        depth: [N]: the distance along the ray, times the opacity.
    """

    field: Field
    step: int
    origins: Tensor
    directions: Tensor
    photo: Tensor
    pixel: Tensor
    target: Tensor
    kept: Tensor
    samples: Samples
    density: Tensor
    weights: Tensor
    colour: Tensor
    opacity: Tensor
    depth: Tensor


ExtraLoss = Callable[[Batch], Tensor]
"""Gives one number, which is added to the mean over rays of the built-in loss."""
