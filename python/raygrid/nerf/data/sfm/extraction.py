"""A program that runs COLMAP's SIFT on staged photos, for `programs.running`.

    python extraction.py SCRATCH THREADS

Each line of its input is a JSON object with `names`, and COLMAP's `sift` options. It writes their
features to `batch.db`, since COLMAP uses threads only on its way to a database, and prints their
count.
"""

import json
import sys
from pathlib import Path

import pycolmap


def main(scratch: Path, threads: int) -> None:
    """Serves requests until its input ends.

    Args:
        scratch: the folder of staged photos.
        threads: how many to use.
    """
    pycolmap.logging.minloglevel = 3
    reader, mode = pycolmap.ImageReaderOptions(), pycolmap.CameraMode.PER_IMAGE
    if any((scratch / "masks").iterdir()):
        reader.mask_path = scratch / "masks"
    for request in map(json.loads, sys.stdin):
        options = pycolmap.FeatureExtractionOptions(num_threads=threads, sift=request["sift"])
        names = request["names"]
        pycolmap.extract_features(
            scratch / "batch.db", scratch / "images", names, mode, reader, options
        )
        print(len(names), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
