"""How a node talks to its peers. There is no coordinator, because any node may be the bad one."""

from __future__ import annotations

import errno
import hmac
import json
import queue
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from . import streams
from .records import emit

STREAMS = 4
"""EC2 gives one TCP stream only 5 Gbit/s."""
ANSWER_SECONDS = 3
TURN_SECONDS = 8
LONGEST_MESSAGE = 64 * 1024
FAILURES = (OSError, ValueError, KeyError, TypeError, queue.Empty)
"""What a peer that is gone, or a stranger on the port, can cause."""


def listen(address: str) -> socket.socket:
    """Listen on HOST:PORT, and so only on the interface at which the nodes meet."""
    host, _, port = address.rpartition(":")
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, int(port)))
    except OSError as error:
        if error.errno != errno.EADDRNOTAVAIL:
            raise
        listener.bind(("", int(port)))  # The peers reach this host through NAT.
    listener.listen(1024)
    return listener


class Peers:
    """This node's server, and its requests to the others. A node takes part in one measurement at a time."""

    def __init__(self, addresses: Sequence[str], index: int, token: str) -> None:
        self.index = index
        self.turn = threading.Lock()
        self.gauges: dict[str, Callable[[], float]] = {}
        self.status: dict[str, Any] = {"stage": 0, "best": {}}
        """What the peers may ask for. `best` has the best reading so far of each gauge, and of `send` and `receive`."""
        self.slowest_links: dict[int, float] = {}
        self._addresses = addresses
        self._token = token
        self._arrived: queue.Queue[socket.socket] = queue.Queue()

    def serve(self) -> None:
        def accept() -> None:
            while True:
                with suppress(ConnectionError):
                    threading.Thread(target=self._answer, args=[listener.accept()[0]], daemon=True).start()

        listener = listen(self._addresses[self.index])
        threading.Thread(target=accept, daemon=True).start()

    def note(self, name: str, reading: float) -> None:
        self.status["best"] = {**self.status["best"], name: max(reading, self.status["best"].get(name, 0))}

    def status_of(self, peer: int) -> dict[str, Any]:
        with self._request(peer, do="status") as connection:
            return dict(_read(connection))

    def test_link(self, peer: int) -> None:
        """Measure both directions, one after the other."""
        for sends in (True, False):
            with suppress(*FAILURES), self._turn_with(peer, do="link", sends=not sends) as control:
                connections = [self._request(peer, do="stream") for _ in range(STREAMS)]
                gbit, busy = self._transfer(peer, control, connections, sends)
                sender, receiver = (self.index, peer) if sends else (peer, self.index)
                emit("link", sender=sender, receiver=receiver, gbit=gbit, busy=busy)

    def side_by_side(self, peer: int, gauge: str) -> tuple[float, float]:
        """Read a gauge here and there at the same moment, so that whatever they share disturbs both alike."""
        with self._turn_with(peer, do="gauge", gauge=gauge) as control:
            return self.gauges[gauge](), float(_read(control))

    def _request(self, peer: int, **request: object) -> socket.socket:
        host, _, port = self._addresses[peer].rpartition(":")
        connection = socket.create_connection((host, int(port)), ANSWER_SECONDS)
        _write(connection, {"token": self._token, "peer": self.index, **request})
        return connection

    @contextmanager
    def _turn_with(self, peer: int, **request: object) -> Iterator[socket.socket]:
        """Wait until both nodes are free. The one with the lower index is taken first, so there is no deadlock."""
        with ExitStack() as stack:
            if self.index < peer:
                stack.enter_context(self.turn)
            control = stack.enter_context(self._request(peer, **request))
            control.settimeout(TURN_SECONDS)
            _read(control)
            if self.index > peer:
                stack.enter_context(self.turn)
            _write(control, "begin")
            yield control

    def _answer(self, connection: socket.socket) -> None:
        with connection, suppress(*FAILURES):
            connection.settimeout(TURN_SECONDS)
            request = _read(connection)
            if not hmac.compare_digest(request["token"], self._token):
                return
            if request["do"] == "status":
                _write(connection, dict(self.status))
            elif request["do"] == "stream":
                self._arrived.put(connection.dup())
            else:
                with self.turn:
                    self._take_part(request, connection)

    def _take_part(self, request: dict[str, Any], control: socket.socket) -> None:
        arrived = self._arrived = queue.Queue()
        _write(control, "ready")
        _read(control)
        if request["do"] == "gauge":
            _write(control, self.gauges[request["gauge"]]())
        else:
            connections = [arrived.get(timeout=TURN_SECONDS) for _ in range(STREAMS)]
            self._transfer(request["peer"], control, connections, request["sends"])

    def _transfer(
        self, peer: int, control: socket.socket, connections: Sequence[socket.socket], sends: bool
    ) -> tuple[float, float]:
        """Return the Gbit/s, and for what share of the time a stream's two ends together needed a core."""
        with ThreadPoolExecutor(STREAMS) as pool:
            own = list(pool.map(streams.send if sends else streams.receive, connections))
        _write(control, own)
        ends = (own, _read(control))
        gbit = sum(stream["gbit"] for end in ends for stream in end)
        self.note("send" if sends else "receive", gbit)
        self.slowest_links[peer] = min(gbit, self.slowest_links.get(peer, gbit))
        return gbit, sum(max(stream["busy"] for stream in end) for end in ends)


def _write(connection: socket.socket, message: object) -> None:
    data = json.dumps(message).encode()
    connection.sendall(len(data).to_bytes(4, "big") + data)


def _read(connection: socket.socket) -> Any:
    size = int.from_bytes(_read_exactly(connection, 4), "big")
    return json.loads(_read_exactly(connection, min(size, LONGEST_MESSAGE)))


def _read_exactly(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        part = connection.recv(size - len(data))
        if not part:
            raise ConnectionError("the connection was closed")
        data += part
    return data
