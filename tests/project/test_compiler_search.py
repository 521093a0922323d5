"""The build backend fetches a compiler exactly when CMake finds none on the machine."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CMAKE = Path(__file__).parents[2] / "cmake"


def stand_in(toolkit: Path, release: str | None) -> None:
    (toolkit / "bin").mkdir(parents=True)
    if release is not None:
        nvcc = toolkit / "bin/nvcc"
        nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V0'\n")
        nvcc.chmod(0o755)


@pytest.mark.parametrize(
    ("in_home", "on_path", "chosen"),
    [
        ("12.1", "13.0", "home"),
        ("11.8", "12.10", "path"),
        (None, "13.0", "path"),
        (None, None, "site/nvidia/cu13"),
        ("unknown", "12.0", "site/nvidia/cu13"),
    ],
)
def test_both_searches_agree(tmp_path, monkeypatch, in_home, on_path, chosen):
    pytest.importorskip("scikit_build_core")
    folders = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    cmake = shutil.which("cmake", path=folders) or pytest.skip("no CMake")
    stand_in(tmp_path / "home", in_home)
    stand_in(tmp_path / "path", on_path)
    stand_in(tmp_path / "site/nvidia/cu13", "13.0")
    for name in ("CUDACXX", "CUDA_PATH", "RAYGRID_CUDA"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(tmp_path / "path/bin"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))

    script = tmp_path / "search.cmake"
    script.write_text(f'include("{CMAKE}/Nvcc.cmake")\nmessage("${{RAYGRID_NVCC}}")\n')
    command = [cmake, f"-DPython_EXECUTABLE={sys.executable}", "-P", str(script)]
    found = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert found.strip() == str(tmp_path / chosen / "bin/nvcc")

    requirements = runpy.run_path(str(CMAKE / "build_backend.py"))["compiler_requirements"]
    assert any("nvcc" in name for name in requirements()) == chosen.startswith("site")
    assert requirements({"cmake.define.RAYGRID_CUDA": "OFF"}) == []
