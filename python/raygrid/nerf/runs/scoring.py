"""Scores a field against photos that it was not trained on."""

import statistics
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from raygrid.nerf.data.photos import Frame, over_background, read_mask, read_photo
from raygrid.nerf.model.base import WHITE, Render, Renderer
from raygrid.nerf.render.depth import shade_depth
from raygrid.nerf.runtime.outputs import Output
from raygrid.nerf.runtime.pictures import encode_png
from raygrid.nerf.runtime.ranks import Ranks

PICTURE_NAMES = r"[0-9]{3,}_.*_(render|photo|depth)\.png"
PREDICTED = "predicted from the training views"
_BYTES_A_PIXEL = 2
_Scored = tuple[dict[str, Any], dict[str, bytes]]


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


def picture_bytes(frames: Sequence[Frame]) -> int:
    """Roughly what these views' pictures take."""
    return _BYTES_A_PIXEL * sum(frame.camera.width * frame.camera.height for frame in frames)


def score_field(
    field: Renderer,
    frames: Sequence[Frame],
    background: Sequence[float] = WHITE,
    pictures: Output | None = None,
    ranks: Ranks | None = None,
    names: Sequence[str] = (),
) -> dict[str, Any]:
    """The mean over views of PSNR and SSIM, in sRGB, with photo and render on one background.

    With `pictures`, each view's render, photo and depth are written there. With
    `ranks`, each takes a share of the views, and all get all the scores. `names` label them.
    """
    if len(background) != 3 or not all(0 <= channel <= 1 for channel in background):
        raise ValueError(f"background must be three numbers from 0 to 1, not {background}")

    def score(index: int, render: Render) -> _Scored:
        frame, files = frames[index], {}
        photo = over_background(read_photo(frame), background)
        if pictures is not None:
            stem = pictures.shortened(f"{index:03d}_{frame.path.stem}", "_render.png")
            depth = shade_depth(render.depth, render.opacity)
            layers = {"render": render.colour, "photo": photo, "depth": depth}
            files = {f"{stem}_{kind}.png": encode_png(layer) for kind, layer in layers.items()}
        colour, mask = render.colour, read_mask(frame)
        scored = colour, photo
        if mask is not None and mask.any():
            scored, colour = (colour[mask], photo[mask]), colour.where(mask[..., None], photo)
        name = names[index] if names else frame.path.name
        return {"photo": name, "psnr": psnr(*scored), "ssim": ssim(colour, photo)}, files

    def finish_one() -> None:
        scores, files = pending.popleft().result()
        own.append(scores)
        if pictures is not None:
            for name, content in files.items():
                pictures.write(name, content)

    ranks, workers = ranks or Ranks(field.device), min(torch.get_num_threads(), 8)
    own: list[dict[str, Any]] = []
    pending: deque[Future[_Scored]] = deque()
    # Only this thread gets Ctrl-C. It renders and writes, so the workers need not be waited for.
    pool = ThreadPoolExecutor(workers)
    try:
        with ranks.failing_together(), torch.no_grad():
            for index in ranks.share(range(len(frames))):
                render = field.render(frames[index].camera, background, out_device="cpu")
                pending.append(pool.submit(score, index, render))
                if len(pending) > workers:
                    finish_one()
            while pending:
                finish_one()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    views = ranks.unshare(own)
    means = {key: statistics.fmean(view[key] for view in views) for key in ("psnr", "ssim")}
    return {**means, "background": list(background), "views": views}
