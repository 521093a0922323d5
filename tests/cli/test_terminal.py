"""What the commands print, and how they stop."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from commands import invoke, refusal, succeed
from known_fields import TRAINED

from raygrid import nerf
from raygrid.cli.flags import with_flags
from raygrid.cli.terminal import escaped

NAME, SHOWN = "a\x1b]0;b\x07\nc\u202e\x9b", r"a\x1b]0;b\x07\nc\u202e\x9b"
TINY = "--steps", 2, "--downscale", 4, "--device", "cpu"


def test_names_stay_text(small_capture, tmp_path):
    capture = shutil.copytree(small_capture, tmp_path / "capture")
    poses = json.loads((capture / "transforms.json").read_text())
    poses["frames"][1]["file_path"] = f"{NAME}.png"
    (capture / "images/001.png").unlink()
    (capture / "transforms.json").write_text(json.dumps(poses))
    inspected = succeed("inspect", capture)
    trained = succeed("train", capture, "--out", tmp_path / NAME, *TINY)
    assert "Training on 20 of 24 photos (3 held out, 1 skipped)\n" in trained.stdout
    missing = refusal("eval", tmp_path / "no" / NAME)
    for text in (inspected.stdout, inspected.stderr, trained.stdout, trained.stderr, missing):
        assert SHOWN in text
        assert text.replace("\n", "").isprintable()
    assert r"\x07" in invoke("info", NAME).stderr


def test_ordinary_names_are_left_as_they_are():
    name = "café 写真 👩‍👧 a\\b\u00a0[bold]"
    assert escaped(name) == name


@pytest.mark.parametrize(
    ("message", "reworded"),
    [
        (
            "a: there; pass `overwrite=True`, or go on with `resume=True`",
            "a: there; pass --overwrite",
        ),
        ("saved; go on with `resume=True`", "saved"),
        ("too old; pass `device='cpu'`", "too old; pass --device cpu"),
        ("sample_budget must be positive", "--samples must be positive"),
        ("a; `device`: no such file", "a; `device`: no such file"),
        ("`device`: there; pass `overwrite=True`", "`device`: there; pass --overwrite"),
    ],
)
def test_keywords_become_the_commands_flags(message, reworded):
    assert with_flags(message, ["overwrite", "device", "samples"]) == reworded


def test_running_out_of_memory_names_the_cause(small_capture, tmp_path, monkeypatch):
    huge = "render", TRAINED, "--width", 65536, "--height", 65536, "--out", tmp_path
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 2**20, "SC_PAGE_SIZE": 4096}.get)
    assert "pictures of 65536 x 65536 pixels; try a smaller --width" in refusal(*huge)
    fine = "export", TRAINED, "--resolution", 1024, "--bounds", -1, -1, -1, 1, 1, 1
    line = refusal(*fine, "--out", tmp_path / "a.ply")
    assert line.endswith("for 1024 x 1024 x 1024 voxels; try a lower --resolution")
    monkeypatch.undo()
    monkeypatch.setattr("raygrid.nerf.runs.training.Trainer", lambda *_, **__: torch.empty(2**58))
    line = refusal("train", small_capture, "--out", tmp_path, "--samples", 2**24, *TINY)
    assert line.endswith("for 16777216 samples a step; try a lower --samples, or another --device")
    settings = nerf.Settings(config=nerf.FieldConfig(log2_table_size=28))
    with pytest.raises(nerf.RaygridError, match=r"hash table of 2\^28 rows; .*`log2_table_size`"):
        nerf.train(small_capture, tmp_path, settings=settings)


@pytest.mark.slow
def test_a_closed_terminal_and_a_broken_pipe_do_not_end_a_run(small_capture, tmp_path):
    (reader, pipe), (screen, terminal) = os.pipe(), os.openpty()
    os.close(reader)
    os.close(screen)
    words = "train", small_capture, "--out", tmp_path, *TINY
    command = [sys.executable, "-m", "raygrid", *map(str, words)]
    status = subprocess.run(command, stdout=terminal, stderr=pipe).returncode
    os.close(pipe)
    os.close(terminal)
    assert (status, json.loads((tmp_path / "metrics.json").read_text())["steps"]) == (0, 2)


STUCK = """
import hashlib
import raygrid.cli
from raygrid import nerf

def stuck(*_, **__):
    print(flush=True)
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)  # Native code that never looks for signals.

nerf.extract_mesh = stuck
raygrid.cli.main()
"""


@pytest.mark.slow
def test_ctrl_c_ends_a_command_inside_a_native_call_and_leaves_nothing(tmp_path):
    command = [sys.executable, "-c", STUCK, "export", TRAINED, "--out", tmp_path / "new/a.ply"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            assert os.listdir(tmp_path / "new")
            process.send_signal(signal.SIGINT)
            complaint = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert (process.returncode, complaint, os.listdir(tmp_path)) == (130, b"interrupted\n", [])
