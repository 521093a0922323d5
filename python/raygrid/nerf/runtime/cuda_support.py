"""Whether this build's kernels can run on a card and its driver, and what to do if not."""

import ctypes
import re

import torch

from raygrid._core.native import ops

Version = tuple[int, int]
OLDEST_CARD = 75
_FIRST_DRIVERS = {12: 525, 13: 580}


def _version(number: int) -> Version | None:
    return (number // 1000, number % 1000 // 10) if number else None


def dotted(version: Version | None) -> str:
    return f"{version[0]}.{version[1]}" if version else "none"


def toolkit_version() -> Version | None:
    """The CUDA that raygrid was built with."""
    return _version(ops.build_info()[2])


def driver_version() -> Version | None:
    """The newest CUDA that the driver supports."""
    number = ctypes.c_int(0)
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    except OSError:
        return None
    return _version(number.value)


def _old_driver(driver: Version, needed: int, subject: str) -> str:
    newer = f" to {_FIRST_DRIVERS[needed]} or later" if needed in _FIRST_DRIVERS else ""
    return (
        f"the NVIDIA driver supports CUDA {dotted(driver)}, but {subject} was built for CUDA "
        f"{needed}; update the driver{newer}"
    )


def torch_obstacle(driver: Version | None, torch_cuda: str | None) -> str | None:
    """Why PyTorch finds no device on a machine that has a driver, if its build explains that."""
    if driver is None:
        return None
    if torch_cuda is None:
        return "this PyTorch was built without CUDA; install one that has it"
    needed = int(torch_cuda.split(".")[0])
    if driver[0] >= needed:
        return None
    other = f", or install a PyTorch for CUDA {driver[0]}" if driver[0] >= 12 else ""
    return _old_driver(driver, needed, "PyTorch") + other


def kernel_obstacle(
    card: int, driver: Version | None, toolkit: Version | None, architectures: str
) -> str | None:
    """`card` is 90 for sm_90, and `architectures` are CMake's, as in "75-virtual 90"."""
    if card < OLDEST_CARD:
        return (
            f"the card is sm_{card}, and raygrid needs sm_{OLDEST_CARD} (Turing) or later; use a "
            "newer card, or pass `device='cpu'`"
        )
    if toolkit is None:
        return "raygrid was built without nvcc; reinstall it with RAYGRID_CUDA=ON"
    if driver and driver[0] < toolkit[0]:
        other = f", or reinstall raygrid with the nvcc of CUDA {dotted(driver)}"
        return _old_driver(driver, toolkit[0], "raygrid") + (other if driver >= (12, 1) else "")
    built = [(int(n), kind) for n, kind in re.findall(r"(\d+)[af]?(-\w+)?", architectures)]
    # Names such as "native" do not say which cards they stood for.
    if not built or any(n // 10 == card // 10 and n <= card and k != "-virtual" for n, k in built):
        return None
    rebuild = f"reinstall raygrid with CUDAARCHS={card}"
    if not any(n <= card and kind != "-real" for n, kind in built):
        return f"the card is sm_{card}, but the kernels were built for {architectures}; {rebuild}"
    if driver and driver < toolkit:
        return (
            f"the build has only PTX for sm_{card}, from CUDA {dotted(toolkit)}, and the driver "
            f"supports CUDA {dotted(driver)}; update the driver, or {rebuild}"
        )
    return None


def cuda_obstacle(index: int | None = None) -> str | None:
    """What keeps raygrid from a card, by default the current one. None if there is no card."""
    if not torch.cuda.is_available():
        return torch_obstacle(driver_version(), torch.version.cuda)
    major, minor = torch.cuda.get_device_capability(index)
    architectures = ops.build_info()[0]
    return kernel_obstacle(10 * major + minor, driver_version(), toolkit_version(), architectures)
