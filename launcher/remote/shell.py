"""The Shell seam: run a command on one node. Files and tasks are built on it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from io import BytesIO
from typing import IO, NamedTuple, Protocol, TypeVar

import tenacity

from launcher.concurrency import retrying
from launcher.errors import NodeError, command_hint
from launcher.types import Node

CHUNK = 1024 * 1024
Value = TypeVar("Value")
Sink = Callable[[bytes], object]


class ConnectionDropped(NodeError):
    """The link broke during a command. The next command connects again."""


class Stream(Protocol):
    """A running command. Every method but `close` may raise ConnectionDropped."""

    def read(self) -> bytes:
        """Return the next bytes of standard output, or none at its end."""

    def write(self, data: bytes) -> None: ...

    def close_input(self) -> None: ...

    def wait(self) -> tuple[int, str]:
        """Return the exit code and standard error. Call it once the output has been read."""

    def close(self) -> None:
        """Leave the command, which sees the end of its input. Any thread may call this."""


class Size(NamedTuple):
    columns: int
    lines: int


class Terminal(Stream, Protocol):
    """An interactive shell on a pty. Closing it hangs up."""

    def resize(self, size: Size) -> None: ...


@dataclass(frozen=True)
class Completed:
    exit_code: int
    stdout: bytes
    stderr: str


class Shell(ABC):
    """Runs commands on one node. They start in its home folder."""

    def __init__(self, node: Node) -> None:
        self.node = node

    @property
    def stable_address(self) -> str | None:
        """The node's address that stays the same from job to job, and tells apart machines that share a home."""
        return self.node.private_address

    @abstractmethod
    def connect(self) -> None:
        """Return once the node takes commands, or raise NodeError."""

    @abstractmethod
    def stream(self, command: str, errors: Sink | None = None) -> Stream:
        """Start a command. Given `errors`, another thread sends standard error there, and `wait` returns none."""

    @abstractmethod
    def terminal(self, kind: str, size: Size) -> Terminal:
        """Start the user's shell on a terminal whose TERM is `kind`."""

    def close(self) -> None:  # noqa: B027
        """Close the connection, if there is one."""

    def run(self, command: str, stdin: bytes | IO[bytes] = b"", sink: Sink | None = None) -> Completed:
        """Run a command that reads all its input before it prints much. Given a `sink`, its output goes there."""
        output: list[bytes] = []
        return replace(self._run(command, stdin, sink or output.append), stdout=b"".join(output))

    def _run(self, command: str, stdin: bytes | IO[bytes], sink: Sink) -> Completed:
        source = BytesIO(stdin) if isinstance(stdin, bytes) else stdin
        with closing(self.stream(command)) as stream:
            while data := source.read(CHUNK):
                stream.write(data)
            stream.close_input()
            for data in iter(stream.read, b""):
                sink(data)
            exit_code, stderr = stream.wait()
        return Completed(exit_code, b"", stderr)

    def check(self, doing: str, command: str, stdin: bytes | Callable[[], IO[bytes]] = b"") -> bytes:
        """Return the output of a command that must succeed, and that is safe to repeat if the link breaks."""

        def run() -> Completed:
            with nullcontext(stdin) if isinstance(stdin, bytes) else stdin() as source:
                return self.run(command, source)

        done = despite_drops(run)
        if done.exit_code:
            raise self.failed(doing, done.exit_code, done.stderr)
        return done.stdout

    def failed(self, doing: str, exit_code: int, stderr: str) -> NodeError:
        cause = "\n".join(stderr.strip().splitlines()[-5:]) or f"exit code {exit_code}"
        if "No space left on device" in stderr or "Disk quota exceeded" in stderr:
            cause += f"\n{full_disk_advice([self.node])}"
        return NodeError(f"Could not {doing} on {self.node.name}: {cause}")


class NoShell(Shell):
    """The Shell of a node that is known to be gone. Every use raises `why`."""

    def __init__(self, node: Node, why: NodeError) -> None:
        super().__init__(node)
        self._why = why

    def connect(self) -> None:
        raise self._why

    def stream(self, command: str, errors: Sink | None = None) -> Stream:
        raise self._why

    def terminal(self, kind: str, size: Size) -> Terminal:
        raise self._why


def stand_in_node(node_id: str, name: str, provider: str) -> Node:
    """Return a Node for a Shell whose work belongs to no run."""
    now = datetime.now(timezone.utc)
    return Node(id=node_id, name=name, provider=provider, run=None, owner=None, state="running", type="", launched=now)


def full_disk_advice(nodes: Sequence[Node]) -> str:
    names = ", ".join(node.name for node in nodes)
    look = command_hint("ssh", str(nodes[0].run), nodes[0].name, "--", "df -h . && du -sh ./*")
    return (
        f"The disk of {names} is full, or was while the job ran. To see what fills it: {look}\n"
        "Remove files in the same way or with --command, or give new nodes a larger disk (--disk_gb on EC2)."
    )


def shell_exit_code(exit_code: int) -> int:
    """Return an exit code as a shell gives it: 128 + N for death by signal N, which Python gives as -N."""
    return exit_code if exit_code >= 0 else 128 - exit_code


def read_answer(stream: Stream) -> bytes:
    """Return the line with which a command answers each line of input, or nothing if the command has ended."""
    answer = b""
    while not answer.endswith(b"\n"):
        if not (data := stream.read()):
            return b""
        answer += data
    return answer


def despite_drops(work: Callable[[], Value], *, tries: int | None = 4) -> Value:
    """Repeat `work` when the link breaks. Connecting again has its own deadline."""
    stop = tenacity.stop_after_attempt(tries) if tries else tenacity.stop_never
    repeat = retrying(0, None, longest_pause=1, retry=tenacity.retry_if_exception_type(ConnectionDropped), stop=stop)
    value: Value = repeat(work)
    return value
