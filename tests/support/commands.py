"""Runs the `raygrid` command in this process."""

import numpy as np
from PIL import Image
from typer.testing import CliRunner

from raygrid.cli import app


def invoke(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def succeed(*words):
    result = invoke(*words)
    assert result.exit_code == 0, result.stderr
    return result


def refusal(*words):
    """The one line that a command fails with."""
    result = invoke(*words)
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    return line


def pixels(path):
    with Image.open(path) as image:
        return np.asarray(image) / 255
