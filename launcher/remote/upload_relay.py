"""The launcher's end of payload/spreading/relay.py, which receives an upload on one node and passes it on."""

import hashlib
import json
import math
import shlex
import threading
from contextlib import suppress
from datetime import datetime
from functools import cache
from importlib.resources import files as package_files
from pathlib import Path
from typing import Any, NamedTuple

from launcher.errors import NodeError
from launcher.remote.shell import CHUNK, Shell, read_answer

BLOCK = 128 * 1024
SMALLEST_PART = 2 * CHUNK
MOST_PARTS = 128
"""A relay may have a file open for each."""
RENEW_SECONDS = 2
PATIENCE_SECONDS = 45
"""A relay ends when its input does, or when it has heard nothing for this long."""


class RelayFailed(NodeError):
    """The relay could not start or has ended. The message is only the reason."""


class Credentials(NamedTuple):
    """All relays of one file share these, in PEM. With them they know each other, and encrypt what they pass on."""

    certificate: str
    key: str


class Manifest(NamedTuple):
    """What a relay checks a file by. Each part has a SHA-256."""

    size: int
    part_size: int
    checksums: list[str]


class Peer(NamedTuple):
    address: str
    port: int

    def __str__(self) -> str:
        return f"{self.address}:{self.port}"


class Relay:
    """Runs until it is closed. Any thread may close it."""

    def __init__(self, shell: Shell, credentials: Credentials, manifest: Manifest, folder: str, command: str) -> None:
        """`command` runs on the node with the file as its input, and writes into `folder`."""
        self._node = shell.node
        self._size = manifest.size
        self._writing = threading.Lock()
        self._closed = threading.Event()
        self._stream = shell.stream(_command())
        relay = {"command": command, "patience": PATIENCE_SECONDS, **credentials._asdict()}
        self._write({"buffer": {"folder": folder, **manifest._asdict()}, "relay": relay})
        threading.Thread(target=self._renew, daemon=True).start()

    def listen(self, ports: range) -> Peer:
        """Offer the upload to one other relay, at one of these ports."""
        address = str(self._node.private_address)
        return Peer(address, self._ask("listen", address, ports[0], ports[-1]))

    def fetch(self, peer: Peer) -> tuple[int, str | None]:
        """Have it take the upload from another relay. Return how many bytes it got, and why if that is not all."""
        received, problem = self._ask("fetch", *peer)
        return received, problem

    def feed(self, source: Path, offset: int) -> None:
        """Send it the upload from this computer, from that byte on."""
        with source.open("rb") as file:
            file.seek(offset)
            while not self._closed.is_set() and (data := file.read(min(BLOCK, self._size - file.tell()))):
                self._write(["append", len(data)], data)

    def finish(self) -> None:
        """Return once the command has had all of the file, and has succeeded."""
        self._ask("finish")

    def close(self) -> None:
        self._closed.set()
        self._stream.close()

    def _renew(self) -> None:
        with suppress(NodeError):  # The next answer says so.
            while not self._closed.wait(RENEW_SECONDS):
                self._write(["stay"])

    def _write(self, order: object, data: bytes = b"") -> None:
        with self._writing:
            self._stream.write(json.dumps(order).encode() + b"\n" + data)

    def _ask(self, *order: object) -> Any:
        self._write(order)
        if not (answer := read_answer(self._stream)):
            exit_code, stderr = self._stream.wait()
            raise RelayFailed(stderr.strip().rpartition("\n")[2] or f"it ended with exit code {exit_code}")
        with suppress(ValueError):
            return json.loads(answer)
        raise RelayFailed(f"python3 printed {answer[:80]!r}")


def manifest_of(source: Path) -> Manifest:
    size = source.stat().st_size
    part_size = max(SMALLEST_PART, math.ceil(size / MOST_PARTS / CHUNK) * CHUNK)
    checksums = []
    with source.open("rb") as file:
        for _ in range(0, size, part_size):
            sha256 = hashlib.sha256()
            for _ in range(part_size // CHUNK):
                sha256.update(file.read(CHUNK))
            checksums.append(sha256.hexdigest())
    return Manifest(size, part_size, checksums)


def new_credentials() -> Credentials:
    # These take long to import, and most launches need none.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "launcher upload")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        # A node's clock may be wrong, and the key is forgotten after the upload anyway.
        not_valid_before=datetime(1970, 1, 1),
        not_valid_after=datetime(9999, 1, 1),
    ).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return Credentials(certificate.public_bytes(pem).decode(), private.decode())


@cache
def _command() -> str:
    program = package_files("launcher").joinpath("payload/spreading/relay.py").read_text()
    # With -I, no file in the user's home can pass for a module.
    return f"exec python3 -I -S -c {shlex.quote(program)}"
