"""scikit-build-core's backend, which also asks for NVIDIA's compiler if none on the machine works.

Run as a program, it prints those extra requirements.
"""

import os
import platform
import re
import shutil
import subprocess
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

from scikit_build_core import build

Settings = dict[str, str | list[str]] | None
_CMAKE_FALSE = ("0", "OFF", "NO", "N", "FALSE")
_DEFINE = "cmake.define."


def _has_working_nvcc(settings: Settings) -> bool:
    """Runs the build's own search. Without CMake the answer is no, which only costs a download."""
    folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    cmake = shutil.which("cmake", path=folders)
    if cmake is None:
        return False
    defines = [
        f"-D{name.removeprefix(_DEFINE)}={value}"
        for name, value in (settings or {}).items()
        if name.startswith(_DEFINE)
    ]
    command = [cmake, *defines, "-P", str(Path(__file__).resolve().with_name("Nvcc.cmake"))]
    with tempfile.TemporaryDirectory() as scratch:
        found = subprocess.run(command, cwd=scratch, stdout=subprocess.PIPE, text=True).stdout
    return bool(found.strip())


def _toolkit_version() -> str:
    """torch may pin the same package, and the two share one folder."""
    for requirement in metadata.requires("torch") or []:
        pin = re.match(r"cuda-toolkit[^=;]*==\s*((\d+)[\d.*]*)", requirement)
        # Before 13, PyPI has no whole compiler.
        if pin and int(pin[2]) >= 13:
            return pin[1]
    return "13.0.*"


def compiler_requirements(settings: Settings = None) -> list[str]:
    """NVIDIA's compiler on PyPI, if a build with these config settings needs it."""
    wanted = (settings or {}).get(f"{_DEFINE}RAYGRID_CUDA", os.environ.get("RAYGRID_CUDA", "AUTO"))
    published = platform.system() == "Linux" and platform.machine() in ("x86_64", "aarch64")
    if str(wanted).upper() in _CMAKE_FALSE or not published or _has_working_nvcc(settings):
        return []
    return [f"cuda-toolkit[nvcc,cudart,cccl]=={_toolkit_version()}"]


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    usual = build.get_requires_for_build_wheel(config_settings)
    return [*usual, *compiler_requirements(config_settings)]


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    usual = build.get_requires_for_build_editable(config_settings)
    return [*usual, *compiler_requirements(config_settings)]


def __getattr__(name: str) -> Any:
    return getattr(build, name)


if __name__ == "__main__":
    print(*compiler_requirements())
