"""Join this terminal to a shell on a node, or to commands that run on nodes."""

import os
import signal
import sys
import termios
import threading
import tty
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress

from launcher.concurrency import in_parallel
from launcher.display.text import printable
from launcher.errors import SettingsError
from launcher.remote.shell import CHUNK, Shell, Size
from launcher.remote.user_command import UserCommand, feed
from launcher.state.lines import LineSplitter

STDIN, STDOUT, STDERR = range(3)
_WRITING = threading.Lock()


def pass_through(command: UserCommand) -> int:
    return command.run(read_input(), lambda data: _write(STDOUT, data), lambda data: _write(STDERR, data))


def prefix_lines(command: UserCommand) -> int:
    """Run the command, and write whole lines that start with its node's name."""

    def show(descriptor: int, lines: list[str]) -> None:
        text = "".join(f"{command.shell.node.name} | {line}\n" for line in lines)
        if os.isatty(descriptor):
            text = printable(text)
        with _WRITING:
            _write(descriptor, text.encode(sys.stdout.encoding, "backslashreplace"))

    out, err = LineSplitter(), LineSplitter()
    try:
        return command.run((), lambda data: show(STDOUT, out.feed(data)), lambda data: show(STDERR, err.feed(data)))
    finally:
        show(STDERR, err.finish())
        show(STDOUT, out.finish())


def interact(shell: Shell) -> int:
    def size() -> Size:
        return Size(*os.get_terminal_size(STDOUT))

    def show() -> int:
        for data in iter(terminal.read, b""):
            _write(STDOUT, data)
        return terminal.wait()[0]

    handlers = {
        signal.SIGWINCH: lambda *_: threading.Thread(target=lambda: terminal.resize(size()), daemon=True).start(),
        signal.SIGTERM: signal.default_int_handler,  # So that the terminal is restored.
    }
    with ExitStack() as stack:
        terminal = stack.enter_context(closing(shell.terminal(os.environ.get("TERM") or "dumb", size())))
        for number, handler in handlers.items():
            stack.callback(signal.signal, number, signal.signal(number, handler))
        stack.callback(termios.tcsetattr, STDIN, termios.TCSADRAIN, termios.tcgetattr(STDIN))
        tty.setraw(STDIN, termios.TCSADRAIN)  # Keeps what was typed ahead.
        threading.Thread(target=feed, args=[terminal, read_input()], daemon=True).start()
        # Off the main thread, which has to stay awake for signals.
        return in_parallel(lambda _: show(), [terminal])[0]


def read_input() -> Iterator[bytes]:
    """Yield standard input. It avoids sys.stdin, whose lock a waiting thread would hold when Python exits."""
    with suppress(OSError):
        while data := os.read(STDIN, CHUNK):
            yield data


def _write(descriptor: int, data: bytes) -> None:
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    except BrokenPipeError:
        if descriptor == STDOUT:
            raise
    except OSError as error:
        if descriptor == STDOUT:
            raise SettingsError(f"Cannot write the command's output: {error.strerror}.") from error
