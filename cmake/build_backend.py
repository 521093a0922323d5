"""scikit-build-core's backend, which also asks for NVIDIA's compiler where the machine has none.

Run as a program, it prints those extra requirements.
"""

import os
import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

from scikit_build_core import build

Settings = dict[str, str | list[str]] | None
_CMAKE_FALSE = ("0", "OFF", "NO", "N", "FALSE")


def _is_new_enough(nvcc: Path) -> bool:
    try:
        text = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    except OSError:
        return False
    release = re.search(r"release (\d+)\.(\d+)", text)
    return release is not None and (int(release[1]), int(release[2])) >= (12, 1)


def _has_nvcc() -> bool:
    """Looks where Nvcc.cmake does."""
    if os.environ.get("CUDACXX"):
        return True
    homes = [os.environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    folders = [*(Path(home, "bin") for home in homes or ["/usr/local/cuda"]), *os.get_exec_path()]
    return any(_is_new_enough(Path(folder, "nvcc").absolute()) for folder in folders)


def _toolkit_version() -> str:
    """torch may pin the same package, and the two share one folder."""
    for requirement in metadata.requires("torch") or []:
        pin = re.match(r"cuda-toolkit[^=;]*==\s*((\d+)[\d.*]*)", requirement)
        # Before 13, PyPI has no whole compiler.
        if pin and int(pin[2]) >= 13:
            return pin[1]
    return "13.0.*"


def compiler_requirements(settings: Settings = None) -> list[str]:
    settings = settings or {}
    wanted = settings.get("cmake.define.RAYGRID_CUDA", os.environ.get("RAYGRID_CUDA", "AUTO"))
    published = platform.system() == "Linux" and platform.machine() in ("x86_64", "aarch64")
    named = "cmake.define.CMAKE_CUDA_COMPILER" in settings
    if str(wanted).upper() in _CMAKE_FALSE or not published or named or _has_nvcc():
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
