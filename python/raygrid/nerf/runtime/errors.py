"""Failures that the user can mend. Each message names the file and the cause."""


class RaygridError(Exception):
    pass


class CaptureError(RaygridError):
    pass


class CheckpointError(RaygridError):
    pass


class CaptureWarning(UserWarning):
    pass
