"""The choice of a CUDA compiler and of architectures, on machines made of stand-in programs."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from raygrid.nerf.runtime.cuda_support import kernel_obstacle

ROOT = Path(__file__).parents[2]
CMAKE = shutil.which("cmake", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
pytestmark = pytest.mark.skipif(CMAKE is None, reason="no CMake")

CODES = {
    "11.8": "35 61 70 75 80 86 87 89 90",
    "12.4": "50 61 70 75 80 86 87 89 90",
    "12.8": "50 61 70 75 80 86 87 89 90 100 101 120",
    "13.2": "75 80 86 87 88 89 90 100 110 103 120 121",
}
# Cuda.cmake, up to the point where CMake would run the compiler that it chose.
CONFIGURE = """
cmake_minimum_required(VERSION 3.25)
macro(enable_language)
  message(STATUS "chose|${CMAKE_CUDA_COMPILER}|${CMAKE_CUDA_ARCHITECTURES}")
  return()
endmacro()
include("${ROOT}/cmake/Cuda.cmake")
"""


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


class Machine:
    def __init__(self, folder):
        self.folder = folder

    def add_nvcc(self, place, release, compiles="true"):
        """`compiles` is a shell condition on nvcc's arguments."""
        write_program(
            self.folder / place / "bin/nvcc",
            f"""case "$1" in
              --version) echo 'Cuda compilation tools, release {release}, V0' ;;
              --list-gpu-code) printf 'sm_%s\\n' {CODES[release]} ;;
              *) {compiles} || {{ echo 'error: unsupported GNU version' >&2; exit 1; }} ;;
            esac""",
        )

    def add_cards(self, cards, driver="580.65.06"):
        write_program(
            self.folder / "path/bin/nvidia-smi",
            f"""case "$1" in
              *=driver_version) echo {driver} ;;
              *) printf '%s\\n' {cards} ;;
            esac""",
        )

    def configure(self, cuda="AUTO"):
        (self.folder / "configure.cmake").write_text(CONFIGURE)
        defines = (
            f"-DROOT={ROOT}",
            f"-DRAYGRID_CUDA={cuda}",
            f"-DPython_EXECUTABLE={sys.executable}",
        )
        command = [CMAKE, *defines, "-P", "configure.cmake"]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True)

    def choice(self):
        """The compiler's place, and the architectures."""
        done = self.configure()
        assert done.returncode == 0, done.stderr
        _, nvcc, architectures = done.stdout.splitlines()[-1].split("|")
        return nvcc.removeprefix(f"{self.folder}/").removesuffix("/bin/nvcc"), architectures


@pytest.fixture
def machine(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("CUDA", "RAYGRID_", "OPTIX_")):
            monkeypatch.delenv(name)
    (tmp_path / "path/bin").mkdir(parents=True)
    (tmp_path / "path/bin/cmake").symlink_to(CMAKE)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(tmp_path / "path/bin"))
    # Only the stand-in for PyPI's compiler is found, even if this Python has the real one.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif 'sys.path' in sys.orig_argv[-1]:\n"
        f"    sys.path[:] = [{str(tmp_path / 'site')!r}]\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return Machine(tmp_path)


def fetches_a_compiler(settings=None):
    pytest.importorskip("scikit_build_core")
    backend = runpy.run_path(str(ROOT / "cmake/build_backend.py"))
    return any("nvcc" in name for name in backend["compiler_requirements"](settings))


PYPI = "site/nvidia/cu13"


@pytest.mark.parametrize(
    ("in_home", "on_path", "chosen"),
    [
        (["12.4"], ["13.2"], "home"),
        (["11.8"], ["12.8"], "path"),
        (None, ["13.2"], "path"),
        (["12.4", "false"], ["12.8"], "path"),
        (None, None, PYPI),
        (["11.8"], ["12.4", "false"], PYPI),
    ],
)
def test_the_first_nvcc_that_works_is_used_or_else_one_is_fetched(
    machine, in_home, on_path, chosen
):
    for place, nvcc in (("home", in_home), ("path", on_path), (PYPI, ["13.2"])):
        if nvcc:
            machine.add_nvcc(place, *nvcc)
    assert machine.choice()[0] == chosen
    assert fetches_a_compiler() == (chosen == PYPI)


def test_nothing_is_fetched_for_the_cpu_or_a_named_compiler(machine):
    assert fetches_a_compiler()
    assert not fetches_a_compiler({"cmake.define.RAYGRID_CUDA": "OFF"})
    assert not fetches_a_compiler({"cmake.define.CMAKE_CUDA_COMPILER": "/opt/nvcc"})


@pytest.mark.parametrize(
    ("cards", "release", "architectures"),
    [
        ("8.9", "13.2", "89"),
        ("9.0 8.6 9.0", "13.2", "86;90"),
        ("8.9 6.1", "13.2", "89"),
        ("7.0 7.5", "12.4", "75"),
        ("'[N/A]' 12.0", "13.2", "120"),
        ("12.0", "12.4", "90-virtual"),
        ("12.1", "12.8", "120"),
        ("8.6 13.0", "13.2", "86;121-virtual"),
        ("6.1", "13.2", "75-real;80-real;90;120-real"),
        ("7.0", "12.4", "75-real;80-real;90"),
        ("", "12.8", "75-real;80-real;90;120-real"),
    ],
)
def test_architectures_suit_the_cards_and_the_compiler(machine, cards, release, architectures):
    machine.add_nvcc("home", release)
    machine.add_cards(cards)
    assert machine.choice() == ("home", architectures)


@pytest.mark.parametrize("release", ["12.4", "13.2"])
def test_a_build_with_no_card_runs_on_rtx_cards_with_driver_580(machine, release):
    machine.add_nvcc("home", release)
    architectures = machine.choice()[1].replace(";", " ")
    toolkit = tuple(map(int, release.split(".")))
    for card in (75, 80, 86, 89, 90, 120):
        assert kernel_obstacle(card, (13, 0), toolkit, architectures) is None


@pytest.mark.parametrize(("driver", "chosen"), [("550.54.14", "path"), ("580.65.06", "home")])
def test_an_old_driver_gets_a_compiler_whose_code_it_runs(machine, driver, chosen):
    machine.add_nvcc("home", "13.2")
    machine.add_nvcc("path", "12.4")
    machine.add_cards("8.6", driver)
    assert machine.choice() == (chosen, "86")


def test_named_architectures_are_kept_and_choose_the_compiler(machine, monkeypatch):
    machine.add_nvcc("home", "12.4")
    machine.add_nvcc(PYPI, "13.2")
    machine.add_cards("8.6")
    monkeypatch.setenv("CUDAARCHS", "80-real;120")
    assert machine.choice() == (PYPI, "80-real;120")
    assert fetches_a_compiler()
    monkeypatch.setenv("CUDAARCHS", "35")
    done = machine.configure()
    assert done.returncode == 1
    assert "cannot compile for sm_35" in done.stderr


def test_the_trial_uses_the_host_compiler_that_is_named(machine, monkeypatch):
    machine.add_nvcc("home", "12.4", compiles='[ "$1 $2" = "-ccbin g++-12" ]')
    machine.add_nvcc(PYPI, "13.2")
    assert machine.choice()[0] == PYPI
    monkeypatch.setenv("CUDAHOSTCXX", "g++-12")
    assert machine.choice()[0] == "home"


def test_a_named_compiler_decides_the_architectures(machine, monkeypatch):
    machine.add_nvcc("home", "13.2")
    machine.add_nvcc("named", "12.4")
    machine.add_cards("12.0")
    monkeypatch.setenv("CUDACXX", f"{machine.folder}/named/bin/nvcc -lineinfo")
    assert machine.choice()[1] == "90-virtual"


@pytest.mark.parametrize(("cuda", "status"), [("AUTO", 0), ("ON", 1)])
def test_with_no_working_compiler_the_reason_is_given(machine, cuda, status):
    machine.add_nvcc("home", "12.4", compiles="false")
    done = machine.configure(cuda)
    assert (done.returncode, done.stdout) == (status, "")
    assert "unsupported GNU version" in done.stderr


def test_setup_builds_what_can_run_and_again_when_a_card_appears(machine):
    tree = machine.folder / "tree"
    for name in ("cmake", "scripts"):
        shutil.copytree(ROOT / name, tree / name)
    for name in ("CMakeLists.txt", "pyproject.toml", "include", "src", "bindings"):
        (tree / name).touch()
    build = 'case "$*" in *--editable*) echo "build ${RAYGRID_CUDA:-AUTO}" ;; esac'
    write_program(tree / ".venv/bin/python", build)

    def setup(**settings):
        path = f"{os.environ['PATH']}:{os.defpath}"
        environment = {**os.environ, "PATH": path, "PYTHON": "sh", "CXX": "sh", **settings}
        return subprocess.check_output([tree / "scripts/setup"], env=environment, text=True).strip()

    machine.add_cards("6.1")
    assert setup() == "build OFF"
    assert setup() == ""
    assert setup(CUDAARCHS="90") == "build AUTO"
    assert setup(RAYGRID_CUDA="ON") == "build ON"
    assert setup() == "build OFF"
    machine.add_cards("6.1 8.9")
    assert setup() == "build AUTO"
    assert setup() == ""
