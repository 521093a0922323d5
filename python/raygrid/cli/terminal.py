"""What the commands print goes through here, so names stay text and printing cannot fail."""

import errno
import os
import sys
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

# Controls, line breaks, and the surrogates that stand for bytes that are not UTF-8.
_ESCAPED_CATEGORIES = "Cc", "Cs", "Zl", "Zp"
_REORDERING = "LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"


def escaped(text: str) -> str:
    r"""One line that a terminal only shows: ESC becomes `\x1b`, and a newline `\n`."""

    def shown(character: str) -> str:
        acts = unicodedata.category(character) in _ESCAPED_CATEGORIES
        acts |= unicodedata.bidirectional(character) in _REORDERING
        return ascii(character)[1:-1] if acts else character

    return "".join(map(shown, text))


def say(line: str) -> None:
    print(escaped(line), flush=True)


def complain(line: str) -> None:
    print(escaped(line), file=sys.stderr, flush=True)


class _Stream:
    """Drops what is written once the real stream has failed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.failure: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        with self._surviving():
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with self._surviving():
            self._stream.flush()

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = self.failure or error
            # Or Python would fail again as it flushes the stream at exit.
            with suppress(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def surviving_streams() -> Iterator[None]:
    """Lets work go on after a pipe breaks or a terminal closes. Output that is lost in another way,
    as to a full disk, is an error once the work is done."""
    with open(os.devnull, "w") as nowhere:
        out, err = _Stream(sys.stdout or nowhere), _Stream(sys.stderr or nowhere)
        with redirect_stdout(cast(TextIO, out)), redirect_stderr(cast(TextIO, err)):
            yield
            out.flush()
    if out.failure is not None and out.failure.errno not in (errno.EPIPE, errno.EIO):
        raise OSError(out.failure.errno, out.failure.strerror, "standard output")
