"""A Shell on this computer."""

import fcntl
import os
import select
import struct
import subprocess
import tempfile
import termios
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from launcher.errors import NodeLost
from launcher.remote.shell import CHUNK, Shell, Sink, Size, Stream, Terminal, shell_exit_code
from launcher.types import Node


class ProcessShell(Shell):
    def __init__(self, node: Node, home: Path, env: Mapping[str, str] | None = None) -> None:
        super().__init__(node)
        self._home = home
        self._env = env

    def connect(self) -> None:
        if not self._home.is_dir():
            raise NodeLost(f"{self.node.name} is gone: its folder {self._home} was removed.")

    def stream(self, command: str, errors: Sink | None = None) -> Stream:
        self.connect()
        return _ProcessStream(command, self._home, self._env, errors)

    def terminal(self, kind: str, size: Size) -> Terminal:
        self.connect()
        return _ProcessTerminal(self._home, {**(self._env or os.environ), "TERM": kind}, size)


class _ProcessStream:
    def __init__(self, command: str, folder: Path, env: Mapping[str, str] | None, errors: Sink | None) -> None:
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        # A session of its own keeps the terminal's Ctrl-C away: the launcher decides what stops.
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", command],
            cwd=folder,
            env=env,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if errors else self._stderr,
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self._stdin, self._stdout = self._process.stdin, self._process.stdout
        self._reading = threading.Lock()
        self._relay = threading.Thread(target=_relay, args=[self._process.stderr, errors], daemon=True)
        if errors:
            self._relay.start()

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
        if self._relay.is_alive():
            self._relay.join()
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


def _relay(pipe: IO[bytes], sink: Sink) -> None:
    with pipe:
        while data := pipe.read(CHUNK):
            sink(data)


class _ProcessTerminal:
    def __init__(self, folder: Path, env: Mapping[str, str], size: Size) -> None:
        ours, theirs = os.openpty()
        self._pty = os.fdopen(ours, "r+b", buffering=0)
        self.resize(size)
        try:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", 'exec "${SHELL:-sh}"'],
                cwd=folder,
                env=env,
                stdin=theirs,
                stdout=theirs,
                stderr=theirs,
                start_new_session=True,
                preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),  # For Ctrl-C and job control.
            )
        finally:
            os.close(theirs)

    def read(self) -> bytes:
        # What the shell leaves in the background keeps the pty open.
        while not select.select([self._pty], [], [], 0.2)[0]:
            if self._process.poll() is not None:
                return b""
        with suppress(OSError):  # Linux reports the end as an error.
            return self._pty.read(CHUNK)
        return b""

    def write(self, data: bytes) -> None:
        with suppress(OSError, ValueError):
            while data:
                data = data[self._pty.write(data) :]

    def resize(self, size: Size) -> None:
        with suppress(OSError, ValueError):
            fcntl.ioctl(self._pty, termios.TIOCSWINSZ, struct.pack("4H", size.lines, size.columns, 0, 0))

    def close_input(self) -> None:
        """A terminal's input ends only when it hangs up."""

    def wait(self) -> tuple[int, str]:
        return shell_exit_code(self._process.wait()), ""

    def close(self) -> None:
        self._pty.close()
