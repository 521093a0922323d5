"""A checkpoint's container: a safetensors file with a description, a version and a checksum."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from raygrid.nerf.runtime.errors import CheckpointError
from raygrid.nerf.runtime.files import replacing

FORMAT = "raygrid-field"
FORMAT_VERSION = 2


def checksum(metadata: dict[str, str], tensors: dict[str, Tensor]) -> str:
    """SHA-256 of every other metadata entry, and of every tensor's name, shape and bytes."""
    entries = sorted((key, value) for key, value in metadata.items() if key != "checksum")
    shapes = [(name, str(t.dtype), list(t.shape)) for name, t in sorted(tensors.items())]
    digest = hashlib.sha256(json.dumps([entries, shapes]).encode())
    for _, tensor in sorted(tensors.items()):
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_tensor_file(path: Path, description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    # Copies share no memory, which safetensors would refuse.
    tensors = {name: torch.empty(t.shape, dtype=t.dtype).copy_(t) for name, t in tensors.items()}
    metadata = {"format": FORMAT, "format_version": str(FORMAT_VERSION)}
    metadata |= {k: v if isinstance(v, str) else json.dumps(v) for k, v in description.items()}
    metadata["checksum"] = checksum(metadata, tensors)
    try:
        with replacing(path) as partial:
            save_file(tensors, partial, metadata)
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path}: cannot write the checkpoint: {error}") from error


def read_tensor_file(path: Path) -> tuple[int, dict[str, str], dict[str, Tensor]]:
    """The format version, the metadata and the tensors."""
    if not path.is_file():
        raise CheckpointError(f"{path}: no such checkpoint")
    try:
        # safetensors reports every failure to open a file as its absence.
        with path.open("rb") as opened, safe_open(_utf8_path(path, opened.fileno()), "pt") as file:
            metadata = file.metadata() or {}
            version = _version(path, metadata)
            # A copy is aligned, and outlives the file's replacement.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise CheckpointError(f"{path}: cannot read it: {error.strerror or error}") from None
    except SafetensorError as error:
        raise CheckpointError(f"{path}: truncated, damaged or not a checkpoint: {error}") from None
    if version > 1 and metadata.get("checksum") != checksum(metadata, tensors):
        raise CheckpointError(f"{path}: the checkpoint is damaged: its checksum does not match")
    return version, metadata, tensors


def parse_entry(text: str) -> Any:
    """JSON with finite numbers, in whose objects lists become tuples."""

    def finite(number: str) -> float:
        if not math.isfinite(float(number)):
            raise ValueError(f"its description holds {number[:40]}")
        return float(number)

    def with_tuples(values: dict[str, Any]) -> dict[str, Any]:
        return {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()}

    def whole(number: str) -> int | float:
        return int(number) if abs(int(number)) < 2**63 else finite(number)

    numbers: dict[str, Any] = {"parse_constant": finite, "parse_float": finite, "parse_int": whole}
    return json.loads(text, object_hook=with_tuples, **numbers)


def _utf8_path(path: Path, descriptor: int) -> str:
    """safetensors writes to any path, but opens only those that are UTF-8."""
    is_utf8 = str(path) == str(path).encode(errors="replace").decode()
    return str(path) if is_utf8 else f"/dev/fd/{descriptor}"


def _version(path: Path, metadata: dict[str, str]) -> int:
    if metadata.get("format") != FORMAT:
        raise CheckpointError(f"{path}: not a raygrid checkpoint")
    version = metadata.get("format_version", "")
    if not version.isdecimal() or len(version) > 9 or int(version) < 1:
        raise CheckpointError(f"{path}: the checkpoint is damaged: it has no format version")
    if int(version) > FORMAT_VERSION:
        raise CheckpointError(
            f"{path}: the checkpoint has format version {version}, and this raygrid reads "
            f"{FORMAT_VERSION}: upgrade raygrid"
        )
    return int(version)


def require_tensor(name: str, tensor: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    if (tensor.dtype, tensor.shape) != (dtype, shape):
        raise ValueError(f"{name} is not {dtype} of shape {list(shape)}")
    if tensor.is_floating_point() and not tensor.isfinite().all():
        raise ValueError(f"{name} has a number that is not finite")
    return tensor
