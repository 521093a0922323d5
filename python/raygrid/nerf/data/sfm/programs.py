"""Runs COLMAP's long calls in another process, which Ctrl-C can end at any moment.

The programs lie beside this file and import only pycolmap, so they start quickly. Each ends when
its standard input does, and so does not outlive its parent for long.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class Program:
    """A running program.

    Args:
        process: its process, with pipes for its input and output.
        log: the file that gets its errors.
    """

    def __init__(self, process: "subprocess.Popen[bytes]", log: Path) -> None:
        self._process, self._log = process, log

    def send(self, line: str) -> None:
        """Writes to its input. If it has died, `counts` then ends.

        Args:
            line: the text, without a line end.
        """
        with suppress(BrokenPipeError):
            if self._process.stdin:
                self._process.stdin.write(f"{line}\n".encode())

    def counts(self) -> Iterator[int]:
        """The numbers that it prints, as they come."""
        return (int(line) for line in self._process.stdout or () if line.strip().isdigit())

    def failure(self) -> str:
        """Waits for it to end, and gives its last error, or nothing if it succeeded."""
        if (status := self._process.wait()) == 0:
            return ""
        lines = self._log.read_text(errors="replace").strip().splitlines()
        return lines[-1] if lines else f"its process ended with status {status}"


@contextmanager
def running(name: str, scratch: Path, *arguments: object) -> Iterator[Program]:
    """Starts a program, and ends it on leaving.

    Args:
        name: its file's name.
        scratch: the folder of COLMAP's working files, which is its first argument.
        *arguments: the others.
    """
    command = [sys.executable, *map(str, (Path(__file__).with_name(name), scratch, *arguments))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    log, pipe = scratch / "errors.log", subprocess.PIPE
    with log.open("wb") as errors:
        process = subprocess.Popen(
            command, bufsize=0, stdin=pipe, stdout=pipe, stderr=errors, env=environment
        )
    with process:
        try:
            yield Program(process, log)
        finally:
            process.kill()
            process.wait()
