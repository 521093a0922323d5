"""scripts/figures, on the real manual and on a small tree of its own."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGE = """
Not this: python benchmarks/prose.py

```sh
pip install something
cat benchmarks/missing
cat benchmarks/title lego/photo \\
  bunny.obj
echo benchmarks/operators --peer some/folder --last
```
"""


def figures(root: Path, *arguments: str, **settings: str) -> subprocess.CompletedProcess[str]:
    environment = {**os.environ, "RAYGRID_TORCH_NGP_BUILD": "", "RAYGRID_DATA": "data", **settings}
    command = [str(root / "scripts/figures"), *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.fixture
def tree(tmp_path):
    files = {
        "docs/page.md": PAGE,
        "benchmarks/title": "title\n",
        "data/captures/lego/photo": "photo\n",
        "data/meshes/bunny.obj": "mesh\n",
        "scripts/setup": "#!/bin/sh\n",
        ".venv/bin/python": "#!/bin/sh\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    shutil.copy(ROOT / "scripts/figures", tmp_path / "scripts")
    return tmp_path


def test_every_benchmark_is_run():
    programs = [p for p in ROOT.glob("benchmarks/*.py") if "__main__" in p.read_text("utf-8")]
    listed = figures(ROOT, "--list").stdout
    assert programs
    assert not [path.name for path in programs if f" benchmarks/{path.name}" not in listed]


def test_a_failure_is_named_and_the_rest_still_run(tree):
    done = figures(tree)
    assert done.returncode == 1
    assert done.stderr.endswith("these failed:\n  cat benchmarks/missing\n")
    kept = (tree / "build/figures/figures.txt").read_text().splitlines()
    printed = [line for line in kept if not line.startswith("$")]
    assert printed == ["title", "photo", "mesh", "benchmarks/operators --last"]


def test_one_command_with_a_peer(tree):
    done = figures(tree, "operators", RAYGRID_TORCH_NGP_BUILD="data")
    assert done.returncode == 0
    assert done.stdout.splitlines()[1:] == [f"benchmarks/operators --peer {tree / 'data'} --last"]
    assert "no benchmark command" in figures(tree, "unheard of").stderr
    assert "RAYGRID_DATA must" in figures(tree, RAYGRID_DATA="").stderr
