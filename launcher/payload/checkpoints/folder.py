"""A node's own checkpoint folder: what is in it, and what has changed since it was last shared."""

import hashlib
import json
import os
import stat
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Deque, Dict, NamedTuple, Optional, Tuple

from .merging import CHECKPOINTS, LINK, SYNC, VOLUMES, Entry, Files, parse_files

CHUNK = 2**20
CHUNKS_AHEAD = 4
THREADS = 8


class Found(NamedTuple):
    details: os.stat_result
    link: Optional[str]

    def is_still(self, entry: Optional[Entry]) -> bool:
        if not (entry and entry.content):
            return False
        return entry.link == self.link and (bool(self.link) or version(self.details) == (entry.size, entry.mtime_ns))


class Scan(NamedTuple):
    files: Dict[str, Found]
    folders_changed: float
    """When a name was last added or removed."""


def version(details: os.stat_result) -> Tuple[int, int]:
    return details.st_size, details.st_mtime_ns


def sha256_of(source: IO[bytes], copy: Optional[IO[bytes]] = None) -> str:
    """Read a stream to its end, and also write it to `copy` if there is one."""
    digest = hashlib.sha256()
    with ThreadPoolExecutor(1) as hasher:  # Hashing takes as long as copying, so they go on side by side.
        hashing: Deque[Any] = deque()
        for data in iter(lambda: source.read(CHUNK), b""):
            hashing.append(hasher.submit(digest.update, data))
            if copy:
                copy.write(data)
            if len(hashing) > CHUNKS_AHEAD:
                hashing.popleft().result()
    return digest.hexdigest()


def write_json(path: Path, document: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_text(json.dumps(document))
    draft.replace(path)


def unlink(path: Path) -> None:
    with suppress(FileNotFoundError):
        path.unlink()


def leads_to_volume(path: Path, job_folder: Path) -> bool:
    """Return whether this is a link to something on a shared volume."""
    if not (path.is_symlink() and (job_folder / VOLUMES).exists()):
        return False
    target = Path(os.path.realpath(path))
    volumes = (Path(os.path.realpath(line)) for line in (job_folder / VOLUMES).read_text().splitlines())
    return any(volume == target or volume in target.parents for volume in volumes)


def scan(root: Path) -> Scan:
    """List a folder. A link that stays inside it, such as `latest`, or leads to a shared volume, is a link.

    Any other is followed.
    """
    if leads_to_volume(root, root.parent):
        return Scan({}, 0)
    files, times, real_root = {}, [0.0], Path(os.path.realpath(root))

    def visit(folder: Path, above: Tuple[Path, ...]) -> None:
        times.append(folder.stat().st_ctime)
        for path in folder.iterdir():
            name = str(path.relative_to(root))
            with suppress(FileNotFoundError):
                target = Path(os.path.realpath(path)) if path.is_symlink() else above[-1] / path.name
                if path.is_symlink() and (real_root == target or real_root in target.parents):
                    files[name] = Found(path.lstat(), os.path.relpath(target, real_root / Path(name).parent))
                elif leads_to_volume(path, root.parent):
                    files[name] = Found(path.lstat(), str(target))
                elif path.is_file():
                    files[name] = Found(path.stat(), None)
                elif path.is_dir() and target not in above:
                    visit(path, (*above, target))

    with suppress(FileNotFoundError, NotADirectoryError):
        visit(root, (real_root,))
    return Scan(files, max(times))


class Folder:
    """`baseline` is what the folder held when it was last shared, and `private` each node's own versions then.

    `shared_for` is the attempt that was to begin with them.
    """

    def __init__(self, job_folder: Path, node: str) -> None:
        self.node = node
        self.job_folder = job_folder
        self.path = job_folder / CHECKPOINTS
        self.baseline_path = job_folder / SYNC / "baseline.json"
        self.generation = self.shared_for = 0
        self.baseline: Files = {}
        self.private: Dict[str, Any] = {}
        if self.baseline_path.exists():
            document = json.loads(self.baseline_path.read_text())
            self.generation, self.baseline = document["generation"], parse_files(document["files"])
            self.private, self.shared_for = document["private"], document["shared_for"]

    def is_new(self) -> bool:
        """Return whether the node has had no part in the job yet."""
        return not (self.path.exists() or (self.job_folder / "began").exists())

    def written(self, found: Found, sha256: str = "") -> Entry:
        size, mtime_ns = version(found.details)
        content = LINK + found.link if found.link else sha256
        return Entry(content, size, mtime_ns, stat.S_IMODE(found.details.st_mode), self.node, self.generation)

    def deleted(self, found: Dict[str, Found]) -> Files:
        """Mark what has gone, so that the other nodes' copies do not bring it back."""
        mark = Entry("", 0, 0, 0, self.node, self.generation)
        return {name: mark if entry.content else entry for name, entry in self.baseline.items() if name not in found}

    def entries(self, hashed: Files) -> Files:
        """Return what a folder holds that nothing writes to. Files that are as in `hashed` are not read again."""
        listed = scan(self.path).files

        def entry_of(name: str) -> Entry:
            found = listed[name]
            if found.is_still(self.baseline.get(name)):
                return self.baseline[name]
            if found.link:
                return self.written(found)
            if found.is_still(hashed.get(name)):
                return self.written(found, hashed[name].content)
            with (self.path / name).open("rb") as source:
                return self.written(found, sha256_of(source))

        with ThreadPoolExecutor(THREADS) as pool:
            return {**self.deleted(listed), **dict(pool.map(lambda name: (name, entry_of(name)), listed))}
