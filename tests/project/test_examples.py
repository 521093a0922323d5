import re
import runpy
from pathlib import Path

import pytest
import trimesh
from PIL import Image

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "side"),
    [("fit_image", "--batch 2048", 256), ("nerf_from_parts", "--batch 128 --size 24", 24)],
)
def test_example_learns_and_draws(device, name, options, side, tmp_path, capsys):
    main, out = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"], tmp_path / "picture.png"

    def psnr_after(steps):
        main([*options.split(), "--steps", str(steps), "--device", device, "--out", str(out)])
        return float(re.search(r"PSNR (\S+) dB", capsys.readouterr().out)[1])

    assert psnr_after(100) > max(psnr_after(0) + 6, 18)
    with Image.open(out) as picture:
        assert picture.size == (side, side)


def test_fit_image_reads_a_given_picture(tmp_path):
    Image.new("RGB", (12, 7), (200, 40, 90)).save(tmp_path / "given.png")
    main = runpy.run_path(str(EXAMPLES / "fit_image.py"))["main"]
    options = ["--steps", "150", "--batch", "256", "--out", str(tmp_path / "out.png")]
    main([str(tmp_path / "given.png"), *options])
    with Image.open(tmp_path / "out.png") as picture:
        assert picture.size == (12, 7)
        assert picture.getpixel((5, 3)) == pytest.approx((200, 40, 90), abs=8)


@pytest.fixture
def figure_from(device, tmp_path, capsys, monkeypatch):
    """Runs an example, and gives the first number that it prints."""
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, *options):
        main, out = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"], tmp_path / "picture.png"
        main([*map(str, options), "--device", device, "--out", str(out)])
        with Image.open(out) as picture:
            assert len(set(picture.tobytes())) > 20
        return float(re.search(r"[\d.]+", capsys.readouterr().out)[0])

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fit_mesh", "learn_sdf"])
def test_mesh_example_learns(figure_from, name, tmp_path):
    trimesh.creation.capsule().export(tmp_path / "given.ply")
    assert (
        figure_from(name, tmp_path / "given.ply", "--steps", 50)
        < figure_from(name, "--steps", 1) / 4
    )


def test_reflections_reach_the_side_streets_of_a_town(figure_from):
    # The two streets that the mast sees are a fifth of the open ground.
    assert 25 < figure_from("coverage_map", "--rays", 100_000, "--size", 60) < 100


def test_the_extra_loss_example_trains(small_capture, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["extra_loss.py", str(small_capture), str(tmp_path), "40"])
    runpy.run_path(str(EXAMPLES / "extra_loss.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[0]) > 14
