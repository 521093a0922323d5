"""RAYGRID_REQUIRE_GPU, tried on a small suite under the real conftest.py."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

TESTS = Path(__file__).parents[1]
WITH_A_CARD = """
import pytest
import torch

torch.cuda.is_available = lambda: True

@pytest.fixture(scope="module")
def peer():
    pytest.skip("no peer")

@pytest.mark.cuda
def test_runs(): ...

@pytest.mark.cuda
@pytest.mark.skipif(True, reason="marked")
def test_marked(): ...

@pytest.mark.cuda
def test_fixture(peer): ...

def test_body(device):
    pytest.importorskip("no_such_module")
"""
WITHOUT_A_CARD = """
import pytest
import torch

def test_takes_the_card_away():
    torch.cuda.is_available = lambda: False

@pytest.mark.cuda
def test_no_card(): ...
"""


def outcomes(folder: Path, required: str) -> tuple[int, dict[str, str]]:
    shutil.copy(TESTS / "conftest.py", folder)
    (folder / "pytest.ini").write_text(
        f"[pytest]\nmarkers = cuda\npythonpath = '{TESTS}/support'\n"
    )
    (folder / "test_a.py").write_text(WITH_A_CARD)
    (folder / "test_b.py").write_text(WITHOUT_A_CARD)
    (folder / "test_file.py").write_text("import pytest\npytest.importorskip('no_such_module')\n")
    flags = ["--continue-on-collection-errors", "--junit-xml=report.xml"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *flags],
        cwd=folder,
        env={**os.environ, "RAYGRID_REQUIRE_GPU": required},
    )
    cases = ElementTree.parse(folder / "report.xml").iter("testcase")
    return done.returncode, {c.attrib["name"]: c[0].tag if len(c) else "passed" for c in cases}


@pytest.mark.slow
@pytest.mark.parametrize("required", ["1", ""])
def test_every_kind_of_skip_fails_only_when_a_gpu_is_required(tmp_path, required):
    status, found = outcomes(tmp_path, required)
    before_running = ("test_marked", "test_fixture", "test_no_card", "test_file")
    assert found == {
        **dict.fromkeys(before_running, "error" if required else "skipped"),
        "test_body[cuda]": "failure" if required else "skipped",
        "test_body[cpu]": "skipped",
        "test_runs": "passed",
        "test_takes_the_card_away": "passed",
    }
    assert status == (1 if required else 0)
