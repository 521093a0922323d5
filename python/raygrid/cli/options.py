"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer
from PIL import ImageColor

CapturePath = Annotated[
    Path, typer.Argument(metavar="CAPTURE", help="A folder of photos, a file of poses, or a video.")
]
RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, or its checkpoint.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Seconds = Annotated[float | None, typer.Option(help="Train for this long in all.")]
Steps = Annotated[int | None, typer.Option(help="Train for this many steps in all.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier result.")]
Background = Annotated[str, typer.Option(help="A colour's name, or #rrggbb.")]
Host = Annotated[str, typer.Option(help="The viewer's address; 0.0.0.0 lets other machines in.")]
Port = Annotated[int | None, typer.Option(help="The viewer's port; else the first free from 8080.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def parse_colour(text: str) -> list[float]:
    try:
        channels = ImageColor.getrgb(text)
    except ValueError:
        channels = None
    if channels is None or len(channels) != 3 or max(channels) > 255:
        raise ValueError(f"--background must be a colour's name or #rrggbb, not {text}")
    return [channel / 255 for channel in channels]
