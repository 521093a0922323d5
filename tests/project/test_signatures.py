"""Programs written against the public interface keep working."""

import json

import pytest
from signatures import STORED, breaks, current, parameters


def test_the_stored_interface_still_holds():
    stored, now = json.loads(STORED.read_text("utf-8")), current()
    assert {"raygrid.Scene.intersect", "raygrid train"} <= set(stored)
    assert not [name for name in stored if name not in now]
    assert not [f"{name}: {why}" for name in stored for why in breaks(stored[name], now[name])]


@pytest.mark.parametrize(
    ("changed", "reasons"),
    [
        (lambda a, b=1, d=3, *, e=4, c=2, **more: 0, []),
        (lambda a=0, b=1, c=2: 0, []),
        (lambda *args, **kwargs: 0, []),
        (lambda a, b=1: 0, ["c is gone"]),
        (lambda a, d=3, b=1, *, c=2: 0, ["b has moved"]),
        (lambda a, *, b=1, c=2: 0, ["b has moved"]),
        (lambda a, b=5, *, c: 0, ["b has lost its default", "c has lost its default"]),
        (lambda a, b=1, *, c=2, d: 0, ["d is new and has no default"]),
    ],
)
def test_what_counts_as_a_break(changed, reasons):
    assert list(breaks(parameters(lambda a, b=1, *, c=2: 0), parameters(changed))) == reasons
