"""A Shell on this computer."""

import subprocess
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from launcher.core import Node
from launcher.errors import NodeLost
from launcher.remote.shell import CHUNK, Shell, Stream


class ProcessShell(Shell):
    def __init__(self, node: Node, home: Path, env: Mapping[str, str] | None = None) -> None:
        super().__init__(node)
        self._home = home
        self._env = env

    def connect(self) -> None:
        if not self._home.is_dir():
            raise NodeLost(f"{self.node.name} is gone: its folder {self._home} was removed.")

    def stream(self, command: str) -> Stream:
        self.connect()
        return _ProcessStream(command, self._home, self._env)

    def close(self) -> None:
        """There is no connection to close."""


class _ProcessStream:
    def __init__(self, command: str, folder: Path, env: Mapping[str, str] | None) -> None:
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        # A session of its own keeps the terminal's Ctrl-C away: the launcher decides what stops.
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", command],
            cwd=folder,
            env=env,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self._stdin, self._stdout = self._process.stdin, self._process.stdout
        self._reading = threading.Lock()

    def read(self) -> bytes:
        with self._reading:
            return b"" if self._stdout.closed else self._stdout.read(CHUNK)

    def write(self, data: bytes) -> None:
        with suppress(BrokenPipeError, ValueError):  # The exit code will say why it stopped reading.
            while data:
                data = data[self._stdin.write(data) :]

    def close_input(self) -> None:
        self._stdin.close()

    def wait(self) -> tuple[int, str]:
        exit_code = self._process.wait()
        with self._reading:
            if self._stderr.closed:
                return exit_code, ""
            self._stderr.seek(0)
            return exit_code, self._stderr.read().decode(errors="replace")

    def close(self) -> None:
        self._stdin.close()
        with self._reading:
            self._stdout.close()
            self._stderr.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
