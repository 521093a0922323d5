"""The examples in the manual and in the docstrings run."""

import doctest
import importlib
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import raygrid
from raygrid import nerf
from raygrid.compat import torch_ngp
from raygrid.nerf.training.trainer import Budget

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "docs" / f"{page}.md" for page in ("operators", "mesh", "attention")]
PACKAGE = ROOT / "python/raygrid"
WITH_EXAMPLES = sorted(
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
    for path in PACKAGE.rglob("*.py")
    if ">>>" in path.read_text("utf-8")
)


def run_examples(page, **names):
    """Runs a page's Python blocks in order, and returns the names that they leave."""
    text = page.read_text("utf-8")
    blocks = list(re.finditer(r"^```python\n(.*?)^```$", text, re.DOTALL | re.MULTILINE))
    assert blocks
    for block in blocks:
        # Blank lines make a traceback point at the manual's own line.
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(source, str(page), "exec"), names)
    return names


@pytest.fixture
def brief_training(small_capture, tmp_path, monkeypatch):
    """A small capture wherever the examples look for one, and two steps whatever the budget."""
    monkeypatch.chdir(tmp_path)
    for folder in ("capture", "path/to/capture"):
        shutil.copytree(small_capture, folder)
    monkeypatch.setattr(nerf, "make_demo_capture", partial(nerf.make_demo_capture, size=32))
    run = nerf.Trainer.run
    monkeypatch.setattr(nerf.Trainer, "run", lambda self, _: run(self, Budget(None, 2)))


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.stem)
def test_the_manuals_examples_run_in_order(page):
    run_examples(page)


@pytest.mark.slow
def test_the_readmes_examples_run(brief_training):
    names = run_examples(ROOT / "README.md")
    assert names["colour"].shape == (48, 48, 3)
    assert names["colours"].shape == names["hits"].position.shape == (64, 3)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["training", "multi-gpu"])
def test_the_examples_that_train_run(page, brief_training):
    run_examples(ROOT / f"docs/{page}.md")


def test_the_examples_that_load_other_libraries_weights_run():
    encoder = torch_ngp.GridEncoder(desired_resolution=2048)
    nn.init.normal_(encoder.embeddings)
    layers = nn.Linear(32, 64, bias=False), nn.Linear(64, 16, bias=False)
    x = torch.rand(8, 3) * 2 - 1
    names = run_examples(
        ROOT / "docs/torch-ngp.md",
        raygrid=raygrid,
        nn=nn,
        x=x,
        bound=1,
        state={"encoder.embeddings": encoder.embeddings},
        model=SimpleNamespace(sigma_net=layers),
        config={"n_levels": 1, "base_resolution": 4},
        encoding=SimpleNamespace(params=torch.zeros(4**3 * 2)),
    )
    features = encoder(x)
    torch.testing.assert_close(names["features"], features)
    torch.testing.assert_close(names["mlp"](features), layers[1](layers[0](features).relu()))


def test_the_manual_names_every_public_operator():
    text = "".join(page.read_text("utf-8") for page in MANUAL).replace("`raygrid.", "`")
    results = {"Composited", "RenderedRays"}
    assert not [name for name in set(raygrid.__all__) - results if f"`{name}" not in text]


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_docstring_examples(name):
    results = doctest.testmod(importlib.import_module(f"raygrid.{name}"), verbose=False)
    assert results.attempted > 0
    assert results.failed == 0


@pytest.mark.slow
def test_the_command_line_does_not_import_the_compiler():
    """Importing it would add seconds to every command."""
    program = "import sys, raygrid.cli; assert 'torch._dynamo' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_training_from_python_does_not_import_the_terminal_display():
    """Importing it would put off the first step by about a tenth of a second."""
    program = "import sys, raygrid.nerf; assert 'rich' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
