"""A user's command on one node. Unlike a task, it does not outlive the launcher."""

import secrets
import shlex
import threading
from collections.abc import Iterable
from contextlib import closing, suppress

from launcher.concurrency import Interrupt
from launcher.errors import NodeError
from launcher.remote import files
from launcher.remote.shell import Shell, Sink, Stream, shell_exit_code


class UserCommand:
    def __init__(self, shell: Shell, command: str) -> None:
        self.shell = shell
        self._command = command
        self._stopped = Interrupt()
        self._guard: Stream | None = None

    def run(self, stdin: Iterable[bytes], output: Sink, errors: Sink | None) -> int:
        """Return the exit code. Without `errors`, standard error is part of the output."""
        token = secrets.token_hex(8)
        guarding = shlex.join(["exec", "sh", "-c", files.script("command_guard.sh"), "guard", token])
        lines = [
            f"export LAUNCHER_COMMAND_TOKEN={token}; launcher_command={shlex.quote(self._command)}",
            "" if errors else "exec 2>&1",
            files.script("user_command.sh"),
        ]
        # The guard is closed first, because it is what ends the command.
        with (
            closing(self.shell.stream("\n".join(lines), errors)) as stream,
            closing(self.shell.stream(guarding)) as guard,
        ):
            self._guard = guard
            if (answer := stream.read()) != b"\n":
                raise self.shell.failed("start the command", 1, answer.decode(errors="replace"))
            self._stopped.check()
            stream.write(b"\n")
            threading.Thread(target=feed, args=[stream, stdin], daemon=True).start()
            for data in iter(stream.read, b""):
                output(data)
            exit_code, _ = stream.wait()
            guard.write(b"\n")  # What a finished command left in the background is meant to stay.
            with suppress(NodeError):
                guard.read()
            self._guard = None
        return shell_exit_code(exit_code)

    def stop(self) -> None:
        """End the command and all that it started, and wait for that. Call it from another thread than `run`."""
        self._stopped.set()
        if guard := self._guard:
            with suppress(NodeError):
                guard.close_input()
                guard.read()


def feed(stream: Stream, chunks: Iterable[bytes]) -> None:
    with suppress(NodeError):  # Reading tells of a broken link.
        for data in chunks:
            stream.write(data)
        stream.close_input()
