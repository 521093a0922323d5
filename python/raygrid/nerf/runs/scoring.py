"""Scores a field against photos that it was not trained on."""

import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from raygrid.nerf.data.photos import Frame, over_background, read_mask, read_photo
from raygrid.nerf.model.field import WHITE, RadianceField
from raygrid.nerf.render.depth import shade_depth
from raygrid.nerf.runtime.files import save_picture
from raygrid.nerf.runtime.ranks import Ranks


def psnr(render: Tensor, photo: Tensor) -> float:
    """In dB, for values in [0, 1]. Equal pictures give 100."""
    return float(-10 * (render - photo).square().mean().clamp_min(1e-10).log10())


def ssim(render: Tensor, photo: Tensor) -> float:
    """With Wang et al.'s 11-pixel Gaussian window, or a smaller one for a smaller picture."""
    from skimage.metrics import structural_similarity  # noqa: PLC0415  Slow to import.

    window = min(11, (min(render.shape[:2]) - 1) | 1)
    similarity = structural_similarity(
        render.cpu().numpy(),
        photo.cpu().numpy(),
        win_size=window,
        data_range=1.0,
        channel_axis=2,
        gaussian_weights=True,
        use_sample_covariance=False,
    )
    return float(similarity)


def score_field(
    field: RadianceField,
    frames: Sequence[Frame],
    background: Sequence[float] = WHITE,
    pictures: Path | None = None,
    ranks: Ranks | None = None,
) -> dict[str, Any]:
    """The mean over views of PSNR and SSIM, in sRGB, with photo and render on one background.

    With `pictures`, each view's render, photo and depth are written to that folder. With
    `ranks`, each takes a share of the views, and all get all the scores.
    """
    if len(background) != 3 or not all(0 <= channel <= 1 for channel in background):
        raise ValueError(f"background must be three numbers from 0 to 1, not {background}")

    def score(index: int) -> dict[str, Any]:
        frame = frames[index]
        photo = over_background(read_photo(frame), background)
        render = field.render(frame.camera, background, out_device="cpu")
        if pictures is not None:
            stem = f"{index:03d}_{frame.path.stem}"
            save_picture(pictures / f"{stem}_render.png", render.colour)
            save_picture(pictures / f"{stem}_photo.png", photo)
            save_picture(pictures / f"{stem}_depth.png", shade_depth(render.depth, render.opacity))
        colour, mask = render.colour, read_mask(frame)
        scored = colour, photo
        if mask is not None and mask.any():
            scored, colour = (colour[mask], photo[mask]), colour.where(mask[..., None], photo)
        scores = {"psnr": psnr(*scored), "ssim": ssim(colour, photo)}
        return {"photo": str(frame.path), **scores}

    ranks = ranks or Ranks(field.device)
    pool = ThreadPoolExecutor(min(torch.get_num_threads(), 8))
    try:
        with ranks.failing_together():
            own = list(pool.map(score, ranks.share(range(len(frames)))))
    finally:
        pool.shutdown(cancel_futures=True)
    views = ranks.unshare(own)
    means = {key: statistics.fmean(view[key] for view in views) for key in ("psnr", "ssim")}
    return {**means, "background": list(background), "views": views}
