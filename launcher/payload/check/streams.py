"""The two ends of a bandwidth test. Each also says how busy it was, which tells a slow link from a slow CPU."""

from __future__ import annotations

import socket
import time
from contextlib import suppress

from .gauges import busy_seconds

WARM_UP_SECONDS = 0.1
TIMED_SECONDS = 0.3
FIRST_BYTE_SECONDS = 2
BUFFER_BYTES = 2**20


def send(stream: socket.socket) -> dict[str, float]:
    """Send until the other end closes the stream."""
    data, began, busy = bytes(BUFFER_BYTES), time.monotonic(), busy_seconds()
    with stream, suppress(OSError):
        stream.settimeout(FIRST_BYTE_SECONDS)
        while time.monotonic() - began < FIRST_BYTE_SECONDS:
            stream.send(data)
    return {"gbit": 0, "busy": (busy_seconds() - busy) / (time.monotonic() - began)}


def receive(stream: socket.socket) -> dict[str, float]:
    buffer = bytearray(BUFFER_BYTES)
    with stream:
        with suppress(OSError):
            stream.settimeout(FIRST_BYTE_SECONDS)
            stream.recv(1)
        _drain(stream, buffer, WARM_UP_SECONDS)
        began, busy = time.monotonic(), busy_seconds()
        received = _drain(stream, buffer, TIMED_SECONDS)
        seconds = time.monotonic() - began
        return {"gbit": received * 8e-9 / seconds, "busy": (busy_seconds() - busy) / seconds}


def _drain(stream: socket.socket, buffer: bytearray, seconds: float) -> int:
    received, until = 0, time.monotonic() + seconds
    with suppress(socket.timeout):
        while time.monotonic() < until:
            stream.settimeout(max(until - time.monotonic(), 0.001))
            count = stream.recv_into(buffer)
            if not count:
                raise ConnectionError("the sender stopped early")
            received += count
    return received
