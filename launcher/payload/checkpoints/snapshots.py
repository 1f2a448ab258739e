"""Take snapshots of a checkpoint folder while a job writes to it. No snapshot holds a half-written file."""

import os
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Dict, Iterable, List, Set

from .folder import Folder, Found, scan, sha256_of, version
from .merging import FOREVER, Files, Index, Snapshot, latest_common, writers_in
from .stores import Store

SETTLE_SECONDS = 1
"""A file that was written to more recently may not be whole."""
KEEPS_CHANGING_SECONDS = 60
"""A file that changes for longer, such as a log, no longer holds up the others."""
MOST_SNAPSHOTS = 3
"""Besides those that go with those of the other nodes."""


class Recorder:
    def __init__(self, folder: Folder, store: Store, attempt: int, nodes: List[str]) -> None:
        self._folder = folder
        self._store = store
        self._attempt = attempt
        self._nodes = nodes
        self._index = (store.own_index() or Index([], {}, [], False))._replace(has_ended=False)
        self._others: Dict[str, Index] = {}
        self._changing_since: Dict[str, float] = {}
        store.write_index(self._index)

    def look(self, settle_seconds: float = SETTLE_SECONDS) -> bool:
        """Record what the folder holds now. Return whether that was all of it."""
        folder, began, earlier = self._folder, time.time(), self._latest_files()
        listed = scan(folder.path)
        files = folder.deleted(listed.files)
        for name, found in listed.files.items():
            known = [entry for entry in (folder.baseline.get(name), earlier.get(name)) if found.is_still(entry)]
            files[name] = known[0] if known and known[0] else folder.written(found)
        if any(entry.writer == folder.node for entry in files.values()):
            self._announce_writing()
        own = {name: found for name, found in listed.files.items() if files[name].writer == folder.node}
        due = {name: found for name, found in own.items() if not (found.link or self._has(files[name].content))}
        with ExitStack() as stack:
            # Held open, a file stays one version even if it is replaced meanwhile.
            sources: Dict[str, IO[bytes]] = {}
            for name in due:
                with suppress(FileNotFoundError):
                    sources[name] = stack.enter_context((folder.path / name).open("rb"))
            changing = self._changing(due, sources, settle_seconds)
            for name in changing:
                del files[name]
                if name in earlier and self._is_safe(name, earlier):
                    if began - self._changing_since[name] < KEEPS_CHANGING_SECONDS:
                        return False  # Its old version would be mixed with the new ones of other files.
                    files[name] = earlier[name]
            whole = {name: source for name, source in sources.items() if name not in changing}
            places = self._store_files(whole, files, due)
        times = [found.details.st_ctime for name, found in listed.files.items() if name not in changing]
        self._add(Snapshot(self._attempt, max([listed.folders_changed, *times]), began, files), places)
        return not changing

    def end(self, is_whole: bool) -> None:
        """Say that the tasks have ended. If the last look saw the whole folder, that is how it stays."""
        snapshots = list(self._index.snapshots)
        if is_whole:
            snapshots[-1] = snapshots[-1]._replace(until=FOREVER)
        self._write(self._index._replace(snapshots=snapshots, has_ended=True))

    def _has(self, content: str) -> bool:
        return content in self._index.places

    def _is_safe(self, name: str, files: Files) -> bool:
        return files[name].writer != self._folder.node or self._has(files[name].content)

    def _latest_files(self) -> Files:
        latest = self._index.snapshots[-1:]
        return latest[0].files if latest and latest[0].attempt == self._attempt else self._folder.baseline

    def _announce_writing(self) -> None:
        if self._folder.node not in self._index.writers:
            self._write(self._index._replace(writers=[*self._index.writers, self._folder.node]))

    def _changing(self, due: Dict[str, Found], sources: Dict[str, IO[bytes]], settle_seconds: float) -> Set[str]:
        youngest = max((found.details.st_mtime for found in due.values()), default=0)
        time.sleep(min(max(youngest + settle_seconds - time.time(), 0), settle_seconds))
        writing = open_for_writing(self._folder.path) if due else set()
        changing = {
            name
            for name, found in due.items()
            if name not in sources or not is_unchanged(sources[name], found) or found.details.st_ino in writing
        }
        self._changing_since = {name: self._changing_since.get(name, time.time()) for name in changing}
        return changing

    def _store_files(self, sources: Dict[str, IO[bytes]], files: Files, found: Dict[str, Found]) -> Dict[str, str]:
        size = sum(files[name].size for name in sources)
        if sources and not self._store.has_room(size, size):
            raise OSError(f"there is no room on this disk for a copy of {size / 1e6:,.0f} MB")
        places = dict(self._index.places)
        taken = set(places.values())
        for name, source in sources.items():
            content = files[name].content or sha256_of(source)
            files[name] = files[name]._replace(content=content)
            if content not in places:
                source.seek(0)
                places[content] = self._store.put(name, content, source, taken)
            if not is_unchanged(source, found[name]):
                raise OSError(f"{name} changed while it was copied")
        return places

    def _add(self, snapshot: Snapshot, places: Dict[str, str]) -> None:
        snapshots, writers = list(self._index.snapshots), self._index.writers
        if snapshots and (snapshots[-1].attempt, snapshots[-1].files) == (snapshot.attempt, snapshot.files):
            snapshots[-1] = snapshots[-1]._replace(until=max(snapshot.until, snapshots[-1].until))
        else:
            if snapshots:  # Its last moment may have been FOREVER.
                snapshots[-1] = snapshots[-1]._replace(until=min(snapshots[-1].until, snapshot.since))
                snapshot = snapshot._replace(since=max(snapshot.since, snapshots[-1].since + 1e-6))
            snapshots.append(snapshot)
            if self._folder.node in writers:
                writers = sorted(writers_in([self._index, *self._ask_others()]))
                snapshots = self._still_needed(snapshots, set(writers))
            else:  # Its snapshot only shows until when it had written nothing.
                snapshots = [snapshot]
        contents = {entry.content for kept in snapshots for entry in kept.files.values()}
        places = {content: place for content, place in places.items() if content in contents}
        self._write(Index(snapshots, places, writers, False))

    def _ask_others(self) -> Iterable[Index]:
        for node in self._nodes:
            with suppress(OSError):
                index = self._store.safe_index(node)
                if index:
                    self._others[node] = index
        return self._others.values()

    def _still_needed(self, snapshots: List[Snapshot], writers: Set[str]) -> List[Snapshot]:
        """Keep those that go with the other writers' and with all nodes', and the latest."""
        commons = [latest_common(self._others, nodes).get(self._folder.node) for nodes in (writers, set(self._nodes))]
        moments = [common[:2] for common in commons if common]
        later = [snapshot for snapshot in snapshots if all(snapshot[:2] > moment for moment in moments)]
        return [snapshot for snapshot in snapshots if snapshot[:2] in moments] + later[-MOST_SNAPSHOTS:]

    def _write(self, index: Index) -> None:
        self._store.write_index(index)
        self._index = index


def is_unchanged(source: IO[bytes], found: Found) -> bool:
    return version(os.fstat(source.fileno())) == version(found.details)


def open_for_writing(folder: Path) -> Set[int]:
    """Return the inodes in the folder that some process is writing. Only Linux tells."""
    inodes, prefix = set(), os.path.realpath(folder) + "/"
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            for descriptor in (process / "fd").iterdir():
                with suppress(OSError):
                    if descriptor.lstat().st_mode & 0o200 and os.path.realpath(descriptor).startswith(prefix):
                        inodes.add(descriptor.stat().st_ino)
    return inodes
