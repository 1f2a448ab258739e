"""An `sh` that stays open on a node, so that a command takes one round trip and no new session."""

import os
import re
import secrets
import shlex
from abc import abstractmethod
from contextlib import suppress
from functools import lru_cache
from typing import IO, Protocol

from launcher.remote.shell import CHUNK, Completed, Shell, Sink, Stream
from launcher.types import Node

COMMAND = "exec sh 3>&1"
LARGEST_INPUT = 128 * 1024
"""Input travels as shell text, which a node reads slowly."""
_PLAIN = set(range(32, 127)) - set(b"%\\'-") | {ord("\n")}
_ESCAPES = [chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in range(256)]


class ReusableStream(Stream, Protocol):
    @property
    def is_open(self) -> bool: ...


class StandbyShell(Shell):
    """A Shell that keeps an idle `sh` for its next short command."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._idle: list[ReusableStream] = []

    @abstractmethod
    def stream(self, command: str, errors: Sink | None = None) -> ReusableStream: ...

    def _run(self, command: str, stdin: bytes | IO[bytes], sink: Sink) -> Completed:
        if not isinstance(stdin, bytes) or len(stdin) > LARGEST_INPUT:
            return super()._run(command, stdin, sink)
        stream = self._take_idle() or self.stream(COMMAND)
        done = None
        try:
            done = run(stream, command, stdin, sink)
        finally:
            if done and not self._idle:
                self._idle.append(stream)
            else:
                stream.close()
        return done

    def _take_idle(self) -> ReusableStream | None:
        with suppress(IndexError):
            if (stream := self._idle.pop()).is_open:
                return stream
        return None


def run(sh: Stream, command: str, stdin: bytes, sink: Sink) -> Completed:
    """Run a command in `sh`, a stream of COMMAND. A request that a broken link cuts short does nothing there."""
    mark = secrets.token_hex(12)
    # printf is built in, so the input stands on no command line.
    source = f"printf '{printf_format(stdin)}' |" if stdin else "</dev/null"
    request = f"errors=$(exec 2>&1 >&3 3>&-; {source} eval {shlex.quote(command)})"
    sh.write(os.fsencode(f'{request}; printf %s "{mark}$? ${{errors}}{mark}"\n'))
    answer = b""
    end = mark.encode()
    while answer.count(end) < 2:
        if not (data := sh.read()):
            exit_code, stderr = sh.wait()
            return Completed(exit_code or 1, b"", stderr)
        answer += data
        # What may be the start of the mark is held back.
        if (size := answer.find(end) if end in answer else len(answer) - len(end)) > 0:
            sink(answer[:size])
            answer = answer[size:]
    code, _, errors = answer.split(end)[1].partition(b" ")
    return Completed(int(code), b"", errors[-CHUNK:].decode(errors="replace"))


@lru_cache(4)  # Many nodes get the same.
def printf_format(data: bytes) -> str:
    # A tar archive is full of NULs, which have a shorter form where no digit follows.
    return re.sub(r"\\000(?!\d)", r"\\0", data.decode("latin-1").translate(_ESCAPES))
