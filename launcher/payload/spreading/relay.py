"""Receives one upload, from the launcher or from another node. While it arrives, places it and passes it on.

Each line of the input is an order in JSON, and each line of the output is an answer. See remote/upload_relay.py.
The buffer's files have no names and the key is never stored, so nothing is left however this process ends.
"""

import hashlib
import json
import os
import random
import shutil
import socket
import ssl
import struct
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from typing import IO, Any, Callable, Dict, Iterator, List, NoReturn

BLOCK = 256 * 1024
LENGTH = struct.Struct("!I")
"""It comes before each block between nodes. An empty block says that the sender is alive, and waits too."""
CONNECT_SECONDS = 2
SILENT_PEER_SECONDS = 10
SPARE_BYTES = 2**30
"""The relay gives up when less than this is free, as a setup may be filling the disk meanwhile."""
LOCAL_DISK = "/var/tmp"
"""It is tried before the upload's own folder, which may be shared between nodes or have a quota."""


class Buffer:
    """The upload as far as it has arrived, in parts that each have a checksum and a file.

    It has two readers: the command that places it, and the next node. A part that both have read is dropped, which is
    mostly before it reaches the disk.
    """

    def __init__(self, size: int, part_size: int, checksums: List[str], folder: str) -> None:
        self.size = size
        self.received = 0
        self._part_size = part_size
        self._checksums = checksums
        self._sha256 = hashlib.sha256()
        self._parts: Dict[int, IO[bytes]] = {}
        self._verified = self._released = self._placed = self._passed_on = 0
        self._changed = threading.Condition()
        self._folder = next((place for place in (LOCAL_DISK, folder) if self._fits(place)), folder)
        self.check_room()

    def check_room(self) -> None:
        if not self._fits(self._folder):
            raise OSError("the disk has no room for a second copy")

    def append(self, data: bytes) -> None:
        while data:
            room = self._part_size - self.received % self._part_size
            self._append_to_part(data[:room])
            data = data[room:]

    def release(self) -> None:
        """Let all that has been verified so far be placed."""
        with self._changed:
            if self._released < self._verified:
                self._released = self._verified
                self._changed.notify_all()

    def blocks_to_place(self) -> Iterator[bytes]:
        while self._placed < self.size:
            with self._changed:
                self._changed.wait_for(lambda: self._placed < self._released)
            block = self._read(self._placed, self._released)
            self._placed += len(block)
            self._drop_read_parts()
            yield block

    def blocks_to_pass_on(self) -> Iterator[bytes]:
        """Yield all of it as it arrives, and an empty block for each second in which nothing does."""
        while self._passed_on < self.size:
            with self._changed:
                has_more = self._changed.wait_for(lambda: self._passed_on < self.received, timeout=1)
            block = self._read(self._passed_on, self.received) if has_more else b""
            self._passed_on += len(block)
            self._drop_read_parts()
            yield block

    def _append_to_part(self, data: bytes) -> None:
        index, offset = divmod(self.received, self._part_size)
        if offset == 0:
            self._sha256 = hashlib.sha256()
            with self._changed:
                self._parts[index] = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
        if os.pwrite(self._parts[index].fileno(), data, offset) != len(data):
            raise OSError("the disk is full")
        self._sha256.update(data)
        end = self.received + len(data)
        if end % self._part_size == 0 or end == self.size:
            if self._sha256.hexdigest() != self._checksums[index]:
                raise ValueError("what arrived differs from the file on this computer")
            self._verified = end
        with self._changed:
            self.received = end
            self._changed.notify_all()

    def _read(self, start: int, end: int) -> bytes:
        index, offset = divmod(start, self._part_size)
        return os.pread(self._parts[index].fileno(), min(BLOCK, end - start), offset)

    def _drop_read_parts(self) -> None:
        with self._changed:
            first_needed = min(self._placed, self._passed_on) // self._part_size
            for index in [index for index in self._parts if index < first_needed]:
                self._parts.pop(index).close()

    def _fits(self, folder: str) -> bool:
        to_be_written = 2 * self.size - self.received - self._placed
        return os.access(folder, os.W_OK) and shutil.disk_usage(folder).free >= to_be_written + SPARE_BYTES


class Relay:
    def __init__(self, buffer: Buffer, command: str, certificate: str, key: str, patience: float) -> None:
        self._buffer = buffer
        self._command = command
        self._as_server = tls_context(ssl.PROTOCOL_TLS_SERVER, certificate, key)
        self._as_client = tls_context(ssl.PROTOCOL_TLS_CLIENT, certificate, key)
        self._patience = patience
        self._last_heard = time.monotonic()
        self._next_node = threading.Lock()
        self._is_placed = threading.Event()

    def obey(self, orders: IO[bytes]) -> None:
        """Carry out orders until they end. Long ones get a thread, so that the end is noticed at once."""
        self._in_background(self._watch)
        self._in_background(self._place)
        for line in orders:
            # Any order does this, and "stay" does nothing else. So a relay that has lost the launcher stops writing
            # files, which the launcher may be sending again over a new connection.
            self._last_heard = time.monotonic()
            self._buffer.release()
            verb, *arguments = json.loads(line)
            if verb == "listen":
                self._listen(*arguments)
            elif verb == "fetch":
                self._in_background(self._fetch, *arguments)
            elif verb == "append":
                self._buffer.append(orders.read(*arguments))
            elif verb == "finish":
                self._in_background(self._finish)

    def _in_background(self, work: Callable[..., None], *arguments: Any) -> None:
        def run() -> None:
            try:
                work(*arguments)
            except Exception as error:
                end(error)

        threading.Thread(target=run, daemon=True).start()

    def _watch(self) -> None:
        # The input does not end when the launcher's computer is cut off.
        while time.monotonic() - self._last_heard < self._patience:
            self._buffer.check_room()
            time.sleep(0.2)
        end("the launcher has gone silent")

    def _listen(self, address: str, lowest_port: int, highest_port: int) -> None:
        server = socket.socket()
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        for _ in range(20):
            with suppress(OSError):
                server.bind((address, random.randint(lowest_port, highest_port)))
                break
        else:
            raise OSError(f"no port can be opened at {address}")
        server.listen()
        self._in_background(self._accept, server)
        answer(server.getsockname()[1])

    def _accept(self, server: socket.socket) -> None:
        while True:
            self._in_background(self._serve, server.accept()[0])

    def _serve(self, link: socket.socket) -> None:
        link.settimeout(SILENT_PEER_SECONDS)
        with suppress(OSError), link, self._as_server.wrap_socket(link, server_side=True) as peer:
            peer.settimeout(None)  # It has shown the key, and may have a slow disk.
            if self._next_node.acquire(blocking=False):  # The buffer can be passed on only once.
                for block in self._buffer.blocks_to_pass_on():
                    peer.sendall(LENGTH.pack(len(block)) + block)

    def _fetch(self, address: str, port: int) -> None:
        """Take as much as that node gives. Answer with how much that was, and why it was not all."""
        problem = None
        try:
            with socket.create_connection((address, port), CONNECT_SECONDS) as link:
                link.settimeout(SILENT_PEER_SECONDS)
                with self._as_client.wrap_socket(link) as peer, peer.makefile("rb") as source:
                    while self._buffer.received < self._buffer.size:
                        (count,) = LENGTH.unpack(read_exactly(source, LENGTH.size))
                        self._buffer.append(read_exactly(source, count))
        except OSError as error:
            problem = error.strerror or str(error)
        answer([self._buffer.received, problem])

    def _place(self) -> None:
        """Run the command. When this process ends, the command's input does too, as if its connection had broken."""
        process = subprocess.Popen(["sh", "-c", self._command], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
        assert process.stdin
        with suppress(BrokenPipeError), process.stdin:  # tar need not read the padding.
            for block in self._buffer.blocks_to_place():
                process.stdin.write(block)
        if process.wait() != 0:
            raise OSError("the files could not be put in place")
        self._is_placed.set()

    def _finish(self) -> None:
        if self._buffer.received < self._buffer.size:
            raise ValueError("the file on this computer has shrunk")
        self._is_placed.wait()
        answer("placed")


def tls_context(side: Any, certificate: str, key: str) -> ssl.SSLContext:
    """Return a context that shows this certificate, and accepts only a peer that shows the same."""
    context = ssl.SSLContext(side)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=certificate)
    with as_path(certificate) as certificate_path, as_path(key) as key_path:
        context.load_cert_chain(certificate_path, key_path)
    return context


@contextmanager
def as_path(text: str) -> Iterator[str]:
    """Give a short text a path that is on no disk, as `ssl` reads keys only from paths."""
    source, sink = os.pipe()
    os.write(sink, text.encode())
    os.close(sink)
    yield f"/dev/fd/{source}"
    os.close(source)


def read_exactly(source: IO[bytes], count: int) -> bytes:
    data = source.read(count)
    if len(data) < count:
        raise ConnectionError("the connection ended early")
    return data


def answer(value: object) -> None:
    print(json.dumps(value), flush=True)


def end(why: object) -> NoReturn:
    """End the process from any thread."""
    with suppress(OSError):
        os.write(2, os.fsencode(f"\n{why}\n"))
    os._exit(1)


def main() -> None:
    try:
        given = json.loads(sys.stdin.buffer.readline())
        Relay(Buffer(**given["buffer"]), **given["relay"]).obey(sys.stdin.buffer)
    except Exception as error:
        end(error)
    end("the input has ended")


if __name__ == "__main__":
    main()
