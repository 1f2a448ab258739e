"""Where snapshots outlive their node when there is no S3: on the node itself, and on the next one."""

import hashlib
import json
import shutil
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import IO, Dict, Iterable, Optional

from .folder import CHUNK, write_json
from .merging import SYNC, Index, node_order, parse_index
from .peers import Peers

SPARE_BYTES = 2**28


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

    def has_room(self, size: int, next_save: int) -> bool:
        """Return whether `size` more bytes would leave the job room for its own saves."""
        return True


def index_path(node: str) -> str:
    return f"{SYNC}/copies/{node}/index.json"


def indexes_on_disk(job_folder: Path) -> Dict[str, Index]:
    paths = job_folder.glob(index_path("*/*"))
    return {"/".join(path.parts[-3:-1]): parse_index(json.loads(path.read_text())) for path in paths}


def receive(source: IO[bytes], path: Path) -> str:
    """Write a stream to a file, and return its SHA-256."""
    digest = hashlib.sha256()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as target:
        for data in iter(lambda: source.read(CHUNK), b""):
            digest.update(data)
            target.write(data)
    return digest.hexdigest()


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
        with suppress(FileNotFoundError), self._peers.open(neighbour(node, self._peers, 1), index_path(node)) as source:
            return parse_index(json.loads(source.read()))
        return None

    def put(self, name: str, content: str, source: IO[bytes], taken: Iterable[str]) -> str:
        draft = self._index_path.with_name("draft")
        try:
            if receive(source, draft) != content:
                raise OSError(f"{name} changed while it was copied")
            draft.replace(draft.with_name(content))
            return f"{SYNC}/copies/{self._node}/{content}"
        finally:
            with suppress(FileNotFoundError):
                draft.unlink()

    def write_index(self, index: Index) -> None:
        write_json(self._index_path, index)
        for path in self._index_path.parent.iterdir():
            if path != self._index_path and path.name not in index.places:
                path.unlink()

    def has_room(self, size: int, next_save: int) -> bool:
        return shutil.disk_usage(str(self._job_folder)).free > size + 2 * next_save + SPARE_BYTES

    def mirror(self) -> None:
        """Catch up with the node whose snapshots these are."""
        with self._peers.open(self._node, index_path(self._node)) as source:
            wanted = parse_index(json.loads(source.read()))
        held = self.own_index()
        if not held or held.writers != wanted.writers:  # That it writes at all must not wait for the files.
            held = (held or Index([], {}, [], False))._replace(writers=wanted.writers)
            self.write_index(held)
        sizes = {entry.content: entry.size for snapshot in wanted.snapshots for entry in snapshot.files.values()}
        missing = [content for content in wanted.places if content not in held.places]
        size = sum(sizes[content] for content in missing)
        if not self.has_room(size, size):
            self.write_index(held._replace(has_ended=wanted.has_ended))
            raise OSError(f"there is no room on this disk for {size / 1e6:,.0f} MB from {self._node}")
        for content in missing:
            with self._peers.open(self._node, wanted.places[content]) as source:
                self.put(content, content, source, ())
        if wanted != held:
            self.write_index(wanted)


def neighbour(node: str, peers: Peers, step: int) -> str:
    """Return the node `step` places on in the ring, where each keeps the snapshots of the one before it."""
    ring = sorted(peers.nodes, key=node_order)
    return ring[(ring.index(node) + step) % len(ring)]
