"""Matches a listing to its photos' headers: their real sizes, their orientation and their masks."""

from dataclasses import replace
from pathlib import Path

from raygrid.nerf.data.formats.listing import MAX_COORDINATE, REPEATED, Listing, Shot, Skipped
from raygrid.nerf.data.photos import Frame, Mask
from raygrid.nerf.data.pictures import Header, read_header
from raygrid.nerf.runtime.errors import CaptureError

Size = tuple[float, float]

_QUARTER_TURNS = {3: 2, 4: 2, 5: 1, 6: 1, 7: 3, 8: 3}


def make_frames(listing: Listing) -> tuple[dict[str, list[Frame]], list[Skipped]]:
    """Each split's frames, sorted by path, and all that was skipped.

    Args:
        listing: what the capture lists.
    """
    headers = {shot.photo: read_header(shot.photo) for shot in listing.shots}
    upright = _are_upright(listing, headers)
    splits: dict[str, dict[Path, Frame]] = {}
    skipped = list(listing.skipped)
    for shot in listing.shots:
        try:
            frame = _make_frame(shot, headers[shot.photo], upright)
        except ValueError as error:
            raise CaptureError(f"{shot.place}: {error}") from None
        first = splits.setdefault(shot.split, {}).setdefault(shot.photo, frame)
        if not first.camera.camera_to_world.equal(frame.camera.camera_to_world):
            skipped.append(Skipped(shot.photo.name, REPEATED))
    return {k: sorted(v.values(), key=lambda f: str(f.path)) for k, v in splits.items()}, skipped


def same_shape(size: Size, stated: Size) -> bool:
    """Whether two sizes have the same proportions, up to the rounding of each side.

    Args:
        size: a width and a height.
        stated: another.
    """
    x, y = size[0] / stated[0], size[1] / stated[1]
    return abs(x - y) <= max(x, 1) * (1 / stated[0] + 1 / stated[1])


def _turn_by_shape(header: Header, stated: Size | None) -> bool | None:
    """Whether a picture must be turned to have the stated shape, if just one way gives it."""
    if stated is None:
        return None
    turned = same_shape(header.size(header.orientation), stated)
    return None if turned == same_shape(header.stored_size, stated) else turned


def _are_upright(listing: Listing, headers: dict[Path, Header]) -> bool:
    """Whether EXIF orientation applies to the photos whose own shape does not tell."""
    tagged = [shot for shot in listing.shots if headers[shot.photo].orientation != 1]
    verdicts = [_turn_by_shape(headers[shot.photo], shot.stated_size) for shot in tagged]
    if len(evidence := set(verdicts) - {None}) == 1:
        return True in evidence
    return listing.upright


def _make_frame(shot: Shot, header: Header, upright: bool) -> Frame:
    verdict = _turn_by_shape(header, shot.stated_size)
    orientation = header.orientation if (upright if verdict is None else verdict) else 1
    size = header.size(orientation)
    if shot.stated_size and not same_shape(size, shot.stated_size):
        stated = "x".join(f"{side:g}" for side in shot.stated_size)
        raise ValueError(f"the photo is {size[0]}x{size[1]}, which is not the shape of {stated}")
    camera = shot.camera(*size)
    if camera.camera_to_world.abs().max() > MAX_COORDINATE:
        raise ValueError(f"the pose has a number beyond the limit of {MAX_COORDINATE:g}")
    mask = shot.mask and fit_mask(shot.mask, header, orientation)
    turns = _QUARTER_TURNS.get(header.orientation, 0) if orientation == 1 else 0
    radius = shot.crop_radius and shot.crop_radius / (shot.stated_size or size)[0]
    matte = shot.cutout and shot.cutout.matte
    if matte and not same_shape(read_header(matte).stored_size, header.stored_size):
        raise ValueError(f"its alpha, {matte.name}, is not the shape of the photo")
    return Frame(
        shot.photo,
        camera,
        header.has_alpha or shot.cutout is not None,
        orientation,
        mask,
        shot.depth_range,
        turns,
        cutout=shot.cutout,
        crop_radius=radius,
        image_id=shot.image_id,
        depth=shot.depth,
    )


def fit_mask(mask: Mask, photo: Header, orientation: int) -> Mask:
    """The mask, turned to lie on a photo that is itself turned by `orientation`.

    Args:
        mask: the mask as it was found.
        photo: the photo's header.
        orientation: the EXIF orientation that is applied to the photo.
    """
    header, size = read_header(mask.path), photo.size(orientation)
    own = header.orientation if orientation == photo.orientation else 1
    for turn in (own, orientation):
        if same_shape(header.size(turn), size):
            return replace(mask, orientation=turn)
    sizes = "{}x{}, which is not the shape of the photo's {}x{}".format(*header.stored_size, *size)
    raise CaptureError(f"{mask.path}: this mask is {sizes}")
