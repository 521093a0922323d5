"""Only the viewer's own page gets the scene. Every connection here is to a viewer on loopback."""

import socket

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from raygrid import nerf
from raygrid.nerf.viewer.origins import is_own_page


@pytest.fixture(scope="module")
def port():
    with nerf.Viewer(port=0) as viewer:
        yield int(viewer.url.rpartition(":")[2])


def handshake(port, host, origin):
    """The status for a browser that knows the viewer as `host`."""
    with socket.create_connection(("127.0.0.1", port)) as tunnel:
        try:
            with connect(f"ws://{host}", sock=tunnel, origin=origin) as connection:
                return connection.response.status_code
        except InvalidStatus as refusal:
            return refusal.response.status_code


@pytest.mark.parametrize("host", ["127.0.0.1:{}", "localhost:{}", "localhost:9999", "[::1]:9999"])
def test_its_own_page_connects_also_through_a_forwarded_port(port, host):
    host = host.format(port)
    assert handshake(port, host, f"http://{host}") == 101


@pytest.mark.parametrize(
    ("host", "origin"),
    [
        ("127.0.0.1:{}", "https://other.example"),
        ("127.0.0.1:{}", "null"),
        ("127.0.0.1:{}", "http://127.0.0.1:1"),
        ("localhost:{}", "http://localhost.other.example:{}"),
        ("rebound.example:{}", "http://rebound.example:{}"),
    ],
)
def test_another_site_is_refused(port, host, origin):
    assert handshake(port, host.format(port), origin.format(port)) == 403


def test_a_viewer_that_is_open_to_the_network_has_any_name_but_only_its_own_page():
    assert is_own_page("lab.example:8080", "http://lab.example:8080", None)
    assert not is_own_page("lab.example:8080", "http://other.example:8080", None)
