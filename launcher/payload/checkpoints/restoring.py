"""Give a node the whole checkpoint folder. It is built beside the old one, and then takes its place at once."""

import os
import random
import secrets
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, ContextManager, Dict, List

from .folder import THREADS, Folder, leads_to_volume, scan, unlink, version, write_json
from .merging import CHECKPOINTS, SPARES, SYNC, UNHASHED, Entry, Files
from .stores import Peers, receive

RETRY_SECONDS = 30
Sources = Dict[str, List[List[str]]]
"""By content, the nodes that have it with its path there. The node of an s3:// URL is empty."""


def build_draft(
    folder: Folder,
    files: Files,
    private: Dict[str, Files],
    sources: Sources,
    generation: int,
    attempt: int,
    peers: Peers,
) -> None:
    draft = folder.job_folder / SYNC / "draft"
    remove(draft)
    (draft / CHECKPOINTS).mkdir(parents=True)
    present = {name: entry for name, entry in files.items() if entry.content}
    at_hand = {
        name for name in present if [folder.node, f"{CHECKPOINTS}/{name}"] in sources.get(files[name].content, [])
    }
    size = sum(entry.size for name, entry in present.items() if name not in at_hand)
    free = shutil.disk_usage(str(draft)).free
    if size > free:
        sys.exit(
            f"it needs {size / 1e9:.1f} GB for the checkpoints of all nodes, and has {free / 1e9:.1f} GB free. "
            "Launch new nodes with a larger --disk_gb, and --resume."
        )

    def place(name: str) -> Entry:
        entry, path = files[name], draft / CHECKPOINTS / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if entry.link:
            path.symlink_to(entry.link)
            return entry
        if name in at_hand:
            with suppress(OSError):  # Behind a link to another disk, it is copied.
                os.link(os.path.realpath(folder.path / name), str(path))
        if not path.exists():
            entry = entry._replace(content=download(name, entry, sources[entry.content], path, folder, peers))
            path.chmod(entry.mode)
            os.utime(str(path), ns=(entry.mtime_ns, entry.mtime_ns))
        return entry._replace(size=path.stat().st_size, mtime_ns=path.stat().st_mtime_ns)

    with ThreadPoolExecutor(THREADS) as pool:
        placed = dict(pool.map(lambda name: (name, place(name)), present))
    (draft / "spares").mkdir()
    for name, entry in private.get(peers.neighbour(folder.node, -1), {}).items():
        if not entry.content.startswith(UNHASHED):
            download(name, entry, sources[entry.content], draft / "spares" / entry.content, folder, peers)
    baseline = {"generation": generation, "shared_for": attempt, "files": {**files, **placed}, "private": private}
    write_json(draft / "baseline.json", {"format": 1, **baseline})


def download(name: str, entry: Entry, sources: List[List[str]], path: Path, folder: Folder, peers: Peers) -> str:
    """Copy a file from any of its sources, and return its SHA-256."""
    deadline = time.monotonic() + RETRY_SECONDS
    while True:
        for node, place in sorted(sources, key=lambda source: (source[0] != folder.node, random.random())):
            try:
                with open_source(node, place, folder, peers) as source:
                    content = receive(source, path)
                if content == entry.content or entry.content.startswith(UNHASHED):
                    return content
                problem = "its checksum is wrong"
            except OSError as error:
                problem = str(error)
        if time.monotonic() > deadline:
            where = "{} at {}:{}".format(node, *peers.addresses[node]) if node else place
            sys.exit(f"{name} could not be copied from {where}: {problem}")
        time.sleep(0.05)  # The other node's server may be starting.


def open_source(node: str, place: str, folder: Folder, peers: Peers) -> ContextManager[IO[bytes]]:
    if not node:
        from .bucket import open_object

        return open_object(place)
    return (folder.job_folder / place).open("rb") if node == folder.node else peers.open(node, place)


def commit(folder: Folder, request: Dict[str, Any]) -> None:
    """Put the draft in place. `set_aside` gives a path in the job's folder to each old file that must be kept."""
    draft = folder.job_folder / SYNC / "draft"
    if not (draft / "baseline.json").exists():  # The answer to an earlier call was lost.
        return
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for name, place in request["set_aside"].items():
        (folder.job_folder / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(str(folder.path / name), str(folder.job_folder / place))
    if leads_to_volume(folder.path, folder.job_folder):
        pass  # All nodes see the files there already.
    elif folder.path.is_symlink() and folder.path.is_dir():
        refill(folder.path, draft / CHECKPOINTS)
    else:
        with suppress(FileNotFoundError):
            folder.path.rename(draft / "replaced")
        (draft / CHECKPOINTS).rename(folder.path)
    remove(folder.job_folder / SPARES)
    (draft / "spares").rename(folder.job_folder / SPARES)
    (draft / "baseline.json").replace(folder.baseline_path)
    remove(draft)


def refill(path: Path, draft: Path) -> None:
    """Make a folder match the draft file by file. The job linked it, and may write to it by its real name."""
    old, new = scan(path).files, scan(draft).files
    for name in old.keys() - new.keys():
        unlink(path / name)
    for name, found in new.items():
        if name not in old or (old[name].link, version(old[name].details)) != (found.link, version(found.details)):
            copy = (path / name).with_name(f".launcher.{secrets.token_hex(8)}")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(str(draft / name), str(copy), follow_symlinks=False)
            copy.replace(path / name)


def remove(path: Path) -> None:
    shutil.rmtree(str(path), ignore_errors=True)
