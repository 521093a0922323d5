"""Starts and stops viser's server."""

import io
import ipaddress
import socket
import warnings
from contextlib import redirect_stdout
from typing import Any

from raygrid._core.checks import check_range
from raygrid._core.extras import import_extra
from raygrid.nerf.runtime.errors import RaygridError
from raygrid.nerf.viewer.origins import refusing_other_sites

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 8080


def start_server(host: str, port: int | None) -> tuple[Any, str]:
    """The server and its address. With no port, it takes the first free one from 8080."""
    viser = import_extra("viser", "view", "the viewer")
    if port is not None:
        check_range("port", port, 0, 65535)
    if not host.strip():
        raise ValueError(f"the host is empty; give {LOOPBACK}, or 0.0.0.0 for every interface")
    # viser would try other ports without a word, and wait for ever on a host that it cannot bind.
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, port or 0), family=family) as probe:
            address = probe.getsockname()[0]
    except OSError as error:
        cause = str(error.strerror or error).partition(" (while")[0]
        place = host if port is None else f"{host}, port {port}"
        raise RaygridError(f"cannot serve the viewer on {place}: {cause}") from None
    bound = ipaddress.ip_address(address)
    if not bound.is_loopback:
        warnings.warn(f"anyone who can reach {host} can see the field", stacklevel=3)
    own_name = host if bound.is_loopback else None
    with redirect_stdout(io.StringIO()), refusing_other_sites(own_name) as guarded:
        server = viser.ViserServer(address, DEFAULT_PORT if port is None else port, verbose=False)
    if not guarded:
        stop_server(server)
        raise RaygridError("this viser cannot be kept from other web sites; install viser 1.1")
    # Or any page that reached the socket could ask viser to publish it through a relay.
    server.request_share_url = lambda *_, **__: None
    server.gui.configure_theme(show_logo=False, show_share_button=False)
    name = (
        "localhost" if bound.is_unspecified else f"[{address}]" if bound.version == 6 else address
    )
    return server, f"http://{name}:{server.get_port()}"


def stop_server(server: Any) -> None:
    with redirect_stdout(io.StringIO()):
        server.stop()
