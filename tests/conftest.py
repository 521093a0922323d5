import os
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from mesh_helpers import Backend

from raygrid import nerf

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


def forbid_skip(report):
    if os.environ.get("RAYGRID_REQUIRE_GPU") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        report.outcome = "failed"
        report.longrepr = f"RAYGRID_REQUIRE_GPU forbids this skip: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    return forbid_skip(report) if item.get_closest_marker("cuda") else report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    # A file that is skipped whole never shows whether it has GPU tests.
    return forbid_skip((yield))


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session")
def captures():
    """The folder of real captures: lego, fox and others."""
    if not os.environ.get("RAYGRID_DATA"):
        pytest.skip("RAYGRID_DATA is not set")
    return Path(os.path.abspath(os.environ["RAYGRID_DATA"])) / "captures"


@pytest.fixture(scope="session")
def small_capture(tmp_path_factory):
    """Shared between tests: copy it before changing it."""
    return nerf.make_demo_capture(tmp_path_factory.mktemp("capture"), views=24, size=48)


@pytest.fixture(scope="session")
def meshes(captures):
    return captures.with_name("meshes")


@pytest.fixture(
    scope="session",
    params=["cpu", *(pytest.param(name, marks=pytest.mark.cuda) for name in ("cuda", "optix"))],
)
def on(request):
    """A backend of the mesh queries."""
    return Backend(request.param)
