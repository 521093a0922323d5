"""Photos as cameras and editors save them, and their masks."""

import shutil
import sys

import numpy as np
import pillow_heif
import pytest
import torch
from capture_files import (
    FORMATS,
    NAMES,
    assert_cameras,
    pattern,
    save_turned,
    tagged,
    write_capture,
    write_transforms,
)
from PIL import Image
from step_oracle import flat, last_rays

from raygrid import nerf
from raygrid._core.extras import MissingExtraError
from raygrid.nerf.data.bounds import fit_space
from raygrid.nerf.data.photos import MASKED_PIXEL, read_mask, read_photo
from raygrid.nerf.data.pictures import decode
from raygrid.nerf.runs.scoring import score_field

pytestmark = pytest.mark.filterwarnings("error::raygrid.nerf.CaptureWarning")
UPRIGHT = np.asarray(pattern())
LEFT_HALF = np.tile(np.arange(16) < 8, (12, 1))


def first_frame(folder, **options):
    return nerf.load_capture(folder, **options).frames[0]


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_a_quarter_turn_is_applied_if_the_stated_size_calls_for_it(tmp_path, kind, orientation):
    images = write_capture(tmp_path, kind) / "images"
    save_turned(pattern(), images / "a.png", orientation)
    pattern().save(images / "b.png", exif=tagged(orientation))
    capture = nerf.load_capture(tmp_path)
    assert_cameras(capture)
    assert all(np.array_equal(read_photo(frame), UPRIGHT) for frame in capture.frames)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    ("orientation", "form"), [(2, "PNG"), (3, "PNG"), (3, "TIFF"), (6, "TIFF")]
)
def test_poses_are_those_of_the_stored_pixels(tmp_path, kind, orientation, form):
    pattern().save(write_capture(tmp_path, kind) / "images/a.png", form, exif=tagged(orientation))
    assert np.array_equal(read_photo(first_frame(tmp_path)), UPRIGHT)


def test_a_quarter_turn_is_not_applied_if_no_size_is_stated(tmp_path):
    pattern().save(write_capture(tmp_path, "transforms") / "images/a.png", exif=tagged(6))
    write_transforms(tmp_path, w=None, h=None)
    frame = first_frame(tmp_path)
    assert (np.array_equal(read_photo(frame), UPRIGHT), frame.turns) == (True, 1)


@pytest.mark.parametrize("turned", [True, False])
def test_other_photos_settle_whether_tags_apply(tmp_path, turned):
    images = write_capture(tmp_path, "transforms") / "images"
    for name, orientation in (("a.png", 3), ("b.png", 6)):
        if turned:
            save_turned(pattern(), images / name, orientation)
        else:
            pattern().save(images / name, exif=tagged(orientation))
    assert np.array_equal(read_photo(first_frame(tmp_path)), UPRIGHT)


@pytest.mark.parametrize(
    ("suffix", "options", "tolerance"),
    [
        (".jpg", {"quality": 98, "subsampling": 0}, 4),
        (".webp", {"lossless": True}, 0),
        (".tif", {}, 0),
        (".heic", {"quality": -1, "chroma": 444}, 4),
    ],
)
def test_each_file_format_is_turned_once(tmp_path, suffix, options, tolerance):
    pillow_heif.register_heif_opener()
    photo = write_capture(tmp_path, "transforms") / "images/a.png"
    photo.unlink()
    save_turned(pattern(), photo.with_suffix(suffix), 6, **options)
    assert (
        np.abs(read_photo(first_frame(tmp_path)).numpy() - UPRIGHT.astype(int)).max() <= tolerance
    )


def test_heic_without_its_extra_gets_the_install_command(tmp_path, monkeypatch):
    photo = write_capture(tmp_path, "transforms") / "images/a.png"
    photo.rename(photo.with_suffix(".HEIC"))
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(MissingExtraError, match=r"a\.HEIC needs .*raygrid\[colmap\]"):
        nerf.load_capture(tmp_path)


def test_heic_is_known_under_another_name(tmp_path, monkeypatch):
    photo = write_capture(tmp_path, "transforms") / "images/a.png"
    pillow_heif.from_pillow(pattern()).save(photo)
    assert_cameras(nerf.load_capture(tmp_path))
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(MissingExtraError, match=r"a\.png needs pillow_heif"):
        nerf.load_capture(tmp_path)


def test_a_tiff_with_a_damaged_tag_is_named(tmp_path):
    photo = write_capture(tmp_path, "transforms") / "images/a.png"
    pattern().save(photo, "TIFF")
    offsets_as_whole, as_fraction = b"\x11\x01\x04\0", b"\x11\x01\x05\0"
    photo.write_bytes(photo.read_bytes().replace(offsets_as_whole, as_fraction))
    with pytest.raises(nerf.CaptureError, match=r"a\.png: cannot read this photo"):
        read_photo(first_frame(tmp_path))


@pytest.mark.parametrize("exif", [b"Exif\0\0junk", tagged(9).tobytes(), tagged(0).tobytes()])
def test_a_senseless_tag_is_as_none(tmp_path, exif):
    pattern().save(write_capture(tmp_path, "transforms") / "images/a.png", exif=exif)
    assert np.array_equal(read_photo(first_frame(tmp_path)), UPRIGHT)


@pytest.mark.parametrize(
    ("image", "kind", "pixel"),
    [
        (Image.fromarray(np.full((12, 16), 100 * 257, np.uint16)), "TIFF", [100] * 3),
        (Image.fromarray(np.full((12, 16), 100 * 257, ">u2")), "TIFF", [100] * 3),
        (Image.fromarray(np.full((12, 16), 100 * 257, np.uint16)), "PPM", [100] * 3),
        (Image.new("CMYK", (16, 12), (0, 255, 255, 0)), "TIFF", [255, 0, 0]),
    ],
)
def test_depths_and_colour_models(tmp_path, image, kind, pixel):
    image.save(write_capture(tmp_path, "transforms") / "images/a.png", kind)
    assert read_photo(first_frame(tmp_path)).tolist() == [[pixel] * 16] * 12


@pytest.mark.parametrize("suffix", ["bmp", "ppm", "tif"])
def test_a_file_larger_than_the_decoders_block_is_read_whole(tmp_path, suffix):
    pixels = np.random.default_rng(0).integers(256, size=(2401, 2403, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path := tmp_path / f"a.{suffix}")
    assert np.array_equal(decode(path, "RGB"), pixels)
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(nerf.CaptureError, match="cannot read this photo"):
        decode(path, "RGB")


def with_mask(folder, mask, name="a.png", **options):
    (write_capture(folder, "transforms") / "masks").mkdir(exist_ok=True)
    mask.save(folder / "masks" / name, **options)
    write_transforms(folder, own={"a.png": {"mask_path": f"masks\\{name}"}})
    return folder


@pytest.mark.parametrize(
    ("mask", "name"),
    [
        (Image.fromarray(LEFT_HALF), "a.png"),
        (Image.fromarray(LEFT_HALF.astype(np.uint8)), "a.png"),
        (Image.fromarray(LEFT_HALF.astype(np.uint16)), "a.png"),
        (Image.fromarray(LEFT_HALF).convert("RGB"), "a.jpg"),
        (Image.fromarray(LEFT_HALF).convert("P"), "a.png"),
        (Image.fromarray(np.uint8(np.stack([LEFT_HALF | True, LEFT_HALF], -1)) * 255), "a.png"),
        (Image.fromarray(LEFT_HALF[::2, ::2]), "a.png"),
        (Image.fromarray(LEFT_HALF).resize((32, 24)), "a.png"),
    ],
)
def test_kinds_of_mask(tmp_path, mask, name):
    assert np.array_equal(read_mask(first_frame(with_mask(tmp_path, mask, name))), LEFT_HALF)


@pytest.mark.parametrize("kind", FORMATS[1:])
@pytest.mark.parametrize("name", ["masks/a.png.png", "masks/a.png", "masks_2/A.PNG"])
def test_masks_are_found_beside_the_photos(tmp_path, kind, name):
    (write_capture(tmp_path, kind) / name).parent.mkdir()
    Image.fromarray(LEFT_HALF).save(tmp_path / name)
    masked, *others = nerf.load_capture(tmp_path).frames
    assert np.array_equal(read_mask(masked), LEFT_HALF)
    assert [frame.mask for frame in others] == [None, None]


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    "name",
    [
        "a.png.mask.png",
        "a.mask.png",
        "a_mask.png",
        ".mask/a.png",
        "_mask/a.jpg",
        "dynamic_mask_a.png",
    ],
)
def test_masks_among_the_photos_are_used_and_are_not_photos(tmp_path, kind, name):
    (path := write_capture(tmp_path, kind) / "images" / name).parent.mkdir(exist_ok=True)
    Image.fromarray(~LEFT_HALF if "dynamic" in name else LEFT_HALF).save(path, "PNG")
    capture = nerf.load_capture(tmp_path)
    assert np.array_equal(read_mask(capture.frames[0]), LEFT_HALF)
    assert ([frame.mask for frame in capture.frames[1:]], capture.skipped) == ([None, None], ())


@pytest.mark.parametrize("zoom", [1, 4])
def test_only_a_fisheyes_circle_counts(tmp_path, zoom):
    with_mask(tmp_path, Image.fromarray(LEFT_HALF))
    keys = {"w": 16 * zoom, "h": 12 * zoom, "fisheye_crop_radius": 5.2 * zoom}
    write_transforms(tmp_path, own={"a.png": {"mask_path": "masks/a.png"}}, **keys)
    masked, plain, _ = nerf.load_capture(tmp_path).frames
    circle = read_mask(plain).numpy()
    assert circle.sum(1).tolist() == [0, 2, 6, 8, 8, 10, 10, 8, 8, 6, 2, 0]
    assert np.array_equal(read_mask(masked), circle & LEFT_HALF)
    assert np.array_equal((nerf.PhotoSet([plain])[0].numpy() != MASKED_PIXEL).any(2), circle)


@pytest.mark.parametrize(("key", "level"), [("white_transparent", 255), ("black_transparent", 0)])
def test_instant_ngps_transparent_colours(tmp_path, key, level):
    photo = Image.new("RGB", (16, 12), (255, 0, 0))
    photo.paste((level,) * 3, (7, 0, 16, 12))
    photo.save(write_capture(tmp_path, "transforms") / "images/a.png")
    write_transforms(tmp_path, **{key: True})
    row = read_photo(first_frame(tmp_path, downscale=2))[0]
    assert row[:, 3].tolist() == [255, 255, 255, 128, 0, 0, 0, 0]
    assert row[3].tolist() == [255, 0, 0, 128]
    write_transforms(tmp_path, **{key: False})
    assert not first_frame(tmp_path).has_alpha


def test_instant_ngps_picture_of_alpha(tmp_path):
    images = write_capture(tmp_path, "transforms") / "images"
    Image.fromarray(np.uint8(LEFT_HALF) * 188).save(images / "a.png.alpha.png")
    assert np.array_equal(read_photo(first_frame(tmp_path)), np.dstack([UPRIGHT, LEFT_HALF * 128]))


@pytest.mark.parametrize("form", ["upright", "stored", "tagged"])
def test_a_mask_is_turned_with_its_photo(tmp_path, form):
    stored = Image.fromarray(np.rot90(LEFT_HALF))
    mask = Image.fromarray(LEFT_HALF) if form == "upright" else stored
    with_mask(tmp_path, mask, exif=tagged(6 if form == "tagged" else 1))
    save_turned(pattern(), tmp_path / "images/a.png", 6)
    assert np.array_equal(read_mask(first_frame(tmp_path)), LEFT_HALF)


def test_a_reduced_pixel_counts_only_if_all_of_it_does(tmp_path):
    mask = np.ones((12, 16), bool)
    mask[5, 9] = False
    frame = first_frame(with_mask(tmp_path, Image.fromarray(mask)), downscale=4)
    assert (~read_mask(frame)).nonzero().tolist() == [[1, 2]]


def test_bad_masks_are_named(tmp_path):
    with_mask(tmp_path, Image.new("L", (12, 16)))
    with pytest.raises(nerf.CaptureError, match=r"masks/a\.png: this mask is 12x16"):
        nerf.load_capture(tmp_path)
    with_mask(tmp_path, Image.new("L", (16, 12)))
    with pytest.raises(nerf.CaptureError, match="hide every pixel"):
        nerf.PhotoSet([first_frame(tmp_path)])
    shutil.rmtree(tmp_path / "masks")
    with pytest.raises(
        nerf.CaptureError, match=r'frame 0 .*"mask_path", masks\\a\.png, is missing'
    ):
        nerf.load_capture(tmp_path)


def test_only_masked_pixels_are_left_out_of_a_step(tmp_path, device):
    with_mask(tmp_path, Image.fromarray(LEFT_HALF))
    Image.new("RGBA", (16, 12), MASKED_PIXEL).save(tmp_path / "images/b.png")
    photos = nerf.PhotoSet(nerf.load_capture(tmp_path).frames)
    trainer = nerf.Trainer(photos, device, nerf.Settings(sample_budget=8192))
    trainer.work.sample_capacity = 2**19  # Room for every ray, at a GPU's finer steps too.
    trainer.state["ray_count"].fill_(300)
    dropped = trainer.train(steps=1).dropped_rays
    rays = last_rays(trainer)
    kept, photo = rays["kept"] == 1, rays["photo"]
    assert kept[photo != 0].all()
    assert 0.3 < kept[photo == 0].float().mean() < 0.7
    assert (dropped, rays["samples"][~kept].sum()) == ((~kept).sum(), 0)
    assert (rays["pixel"][kept & (photo == 0), 0] < 8).all()


def test_what_masks_hide_changes_neither_the_field_nor_the_score(tmp_path, deterministic):
    results = []
    for colour in ("red", "blue"):
        folder = write_capture(tmp_path / colour, "LLFF")
        (folder / "masks").mkdir()
        for name in NAMES:
            Image.fromarray(LEFT_HALF).save(folder / "masks" / name)
            photo = pattern()
            photo.paste(colour, (8, 0, 16, 12))
            photo.save(folder / "images" / name)
        capture = nerf.load_capture(folder)
        photos = nerf.PhotoSet(capture.train)
        assert fit_space(photos).contracted
        trainer = nerf.Trainer(photos, "cpu", nerf.Settings(sample_budget=2048))
        trainer.train(steps=4)
        results.append((flat(trainer.field), score_field(trainer.field, capture.test)["psnr"]))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    render = trainer.field.render(capture.test[0].camera).colour.numpy()
    assert results[0][1] == pytest.approx(
        -10 * np.log10(((render - UPRIGHT / 255)[:, :8] ** 2).mean())
    )
