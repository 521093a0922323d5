"""Keeps other web sites away from the viewer.

A browser lets any page open a WebSocket to any address, and only tells the server which page it is.
"""

import ipaddress
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

_starting = threading.Lock()


def is_own_page(host: str, origin: str | None, name: str | None) -> bool:
    """Whether a request comes from the viewer's own page, or from no page at all.

    Args:
        host: the Host header, which is the address as the browser knows it. Through a forwarded
            port, that is not the one that the server listens on.
        origin: the Origin header.
        name: the one name, beside localhost, by which the server may be reached. None allows any.
    """
    try:
        hostname = urlsplit(f"//{host}").hostname or ""
        if origin is not None and urlsplit(origin).netloc.lower() != host.lower():
            return False
    except ValueError:
        return False
    # A site can point its own name at this machine (DNS rebinding), but cannot do so with a number.
    with suppress(ValueError):
        ipaddress.ip_address(hostname)
        return True
    return (
        name is None or hostname in ("localhost", name.lower()) or hostname.endswith(".localhost")
    )


@contextmanager
def refusing_other_sites(name: str | None) -> Iterator[list[object]]:
    """A viser server that starts in the body checks each request with `is_own_page`.

    viser has no setting for this, so its call to `websockets` is intercepted. The list that is
    yielded stays empty if that call never came.
    """
    from websockets.asyncio import server  # noqa: PLC0415  It comes with viser, which is optional.

    guarded: list[object] = []

    def serve(*arguments: Any, process_request: Callable[..., Any], **options: Any) -> Any:
        def check(connection: Any, request: Any) -> Any:
            host, origin = (",".join(request.headers.get_all(key)) for key in ("Host", "Origin"))
            if not is_own_page(host, origin or None, name):
                refusal = "Only the viewer's own page may connect. Open it as localhost.\n"
                return connection.respond(HTTPStatus.FORBIDDEN, refusal)
            return process_request(connection, request)

        guarded.append(check)
        return unguarded(*arguments, process_request=check, **options)

    with _starting:
        unguarded = server.serve
        vars(server)["serve"] = serve
        try:
            yield guarded
        finally:
            vars(server)["serve"] = unguarded
