"""Failures that the user can mend.

A message names the file and the cause. Any advice comes last, after "; ", with its alternatives
joined by ", or " and its keywords in backticks: "already exists; pass `overwrite=True`". The
command line turns those keywords into its flags.
"""


class RaygridError(Exception):
    """A fault in a file, a device or memory."""


class CaptureError(RaygridError):
    """A capture that cannot be used."""


class CheckpointError(RaygridError):
    """A checkpoint that cannot be read or written."""


class CaptureWarning(UserWarning):
    """A part of a capture that is left out."""
