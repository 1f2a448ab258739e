"""Where snapshots outlive their node when there is no S3: on the node itself, and on the next one.

Each node serves its checkpoints over HTTP, read-only, to whoever has the job's token.
"""

import hmac
import json
import os
import shutil
import threading
from abc import ABC, abstractmethod
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler
from pathlib import Path, PurePosixPath
from socketserver import ThreadingTCPServer
from typing import IO, Any, Dict, Iterable, Iterator, List, NamedTuple, Optional
from urllib.parse import quote, unquote

from .folder import sha256_of, unlink, write_json
from .merging import CHECKPOINTS, NO_INDEX, SYNC, Files, Index, node_order, parse_index

SILENT_SECONDS = 20
SPARE_BYTES = 2**28


class Server(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128


class Peers(NamedTuple):
    addresses: Dict[str, List[Any]]
    """Each node's host and port."""
    token: str

    def neighbour(self, node: str, step: int) -> str:
        """Return the node `step` places on in the ring, where each keeps the snapshots of the one before it."""
        ring = sorted(self.addresses, key=node_order)
        return ring[(ring.index(node) + step) % len(ring)]

    def serve(self, node: str, job_folder: Path) -> None:
        """Start this node's server, which runs for as long as the process does."""
        token = self.token.encode()

        class Handler(BaseHTTPRequestHandler):
            timeout = SILENT_SECONDS

            def do_GET(self) -> None:
                parts = PurePosixPath(unquote(self.path[1:], errors="surrogateescape")).parts
                is_shared = parts[:1] in [(CHECKPOINTS,), (SYNC,)] and ".." not in parts
                if not (is_shared and hmac.compare_digest(self.headers.get("Authorization", "").encode(), token)):
                    return self.send_error(403)
                if not job_folder.joinpath(*parts).is_file():
                    return self.send_error(404)
                with suppress(OSError), job_folder.joinpath(*parts).open("rb") as source:
                    self.send_response(200)
                    self.send_header("Content-Length", str(os.fstat(source.fileno()).st_size))
                    self.end_headers()
                    self.connection.sendfile(source)
                return None

            def log_message(self, *_: Any) -> None:
                """Keep requests out of the log."""

        host, port = self.addresses[node]
        threading.Thread(target=Server((host, port), Handler).serve_forever, daemon=True).start()

    @contextmanager
    def open(self, node: str, path: str) -> Iterator[IO[bytes]]:
        """Read a file of that node's job folder. Every error is raised as OSError."""
        host, port = self.addresses[node]
        try:
            with closing(HTTPConnection(host, port, timeout=SILENT_SECONDS)) as connection:
                connection.request("GET", "/" + quote(os.fsencode(path)), headers={"Authorization": self.token})
                response = connection.getresponse()
                if response.status != 200:
                    raise FileNotFoundError(f"{node} answered {response.status} for {path}")
                yield response
        except HTTPException as error:
            raise ConnectionError(repr(error)) from error


class Store(ABC):
    """Holds one node's snapshots. Every error is raised as OSError."""

    poll_seconds = 0.5

    @abstractmethod
    def own_index(self) -> Optional[Index]: ...

    @abstractmethod
    def safe_index(self, node: str) -> Optional[Index]:
        """Return what would be left of that node's snapshots if it were lost now."""

    @abstractmethod
    def put(self, name: str, content: str, source: IO[bytes], taken: Iterable[str]) -> str:
        """Store a file in a place that is not `taken`, and return the place."""

    @abstractmethod
    def write_index(self, index: Index) -> None:
        """Replace the index, and remove the files that it does not name."""

    def has_room(self, size: int) -> bool:
        """Return whether `size` more bytes would leave the job room for two more saves of that size."""
        return True


def index_path(node: str) -> str:
    return f"{SYNC}/copies/{node}/index.json"


def indexes_on_disk(job_folder: Path) -> Dict[str, Index]:
    paths = job_folder.glob(index_path("*/*"))
    return {"/".join(path.parts[-3:-1]): parse_index(json.loads(path.read_text())) for path in paths}


def receive(source: IO[bytes], path: Path) -> str:
    """Write a stream to a file, and return its SHA-256."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as copy:
        return sha256_of(source, copy)


class DiskStore(Store):
    """The snapshots of `node`, on this node's disk. Links would not do, as programs overwrite files in place."""

    def __init__(self, job_folder: Path, node: str, peers: Peers) -> None:
        self._job_folder = job_folder
        self._node = node
        self._peers = peers
        self._index_path = job_folder / index_path(node)

    def own_index(self) -> Optional[Index]:
        return indexes_on_disk(self._job_folder).get(self._node)

    def safe_index(self, node: str) -> Optional[Index]:
        with suppress(FileNotFoundError), self._peers.open(self._peers.neighbour(node, 1), index_path(node)) as source:
            return parse_index(json.load(source))
        return None

    def put(self, name: str, content: str, source: IO[bytes], taken: Iterable[str]) -> str:
        draft = self._index_path.with_name("draft")
        try:
            if receive(source, draft) != content:
                raise OSError(f"{name} changed while it was copied")
            draft.replace(draft.with_name(content))
            return f"{SYNC}/copies/{self._node}/{content}"
        finally:
            unlink(draft)

    def write_index(self, index: Index) -> None:
        write_json(self._index_path, index)
        for path in self._index_path.parent.iterdir():
            if path != self._index_path and path.name not in index.places:
                path.unlink()

    def has_room(self, size: int) -> bool:
        return shutil.disk_usage(str(self._job_folder)).free > 3 * size + SPARE_BYTES

    def mirror(self, shared: Files) -> None:
        """Catch up with the node whose snapshots these are. `shared` is what this node's own folder began with."""
        with self._peers.open(self._node, index_path(self._node)) as source:
            wanted = parse_index(json.load(source))
        held = self.own_index()
        if not held or held.writers != wanted.writers:  # That it writes at all must not wait for the files.
            held = (held or NO_INDEX)._replace(writers=wanted.writers)
            self.write_index(held)
        if not wanted.snapshots:  # A replacement is about to store the same files as the node that was lost.
            wanted = wanted._replace(places=held.places)
        sizes = {entry.content: entry.size for snapshot in wanted.snapshots for entry in snapshot.files.values()}
        missing = [content for content in wanted.places if content not in held.places]
        size = sum(sizes[content] for content in missing)
        if not self.has_room(size):
            self.write_index(held._replace(has_ended=wanted.has_ended))
            raise OSError(f"there is no room on this disk for {size / 1e6:,.0f} MB from {self._node}")
        names = {entry.content: name for name, entry in shared.items()}
        for content in missing:
            if not (content in names and self._take_own(names[content], content)):
                with self._peers.open(self._node, wanted.places[content]) as source:
                    self.put(content, content, source, ())
        if wanted != held:
            self.write_index(wanted)

    def _take_own(self, name: str, content: str) -> bool:
        """Store a file of this node's folder, and return whether it still had that content."""
        with suppress(OSError), (self._job_folder / CHECKPOINTS / name).open("rb") as source:
            self.put(name, content, source, ())
            return True
        return False
