"""Take snapshots of a checkpoint folder while a job writes to it, so that its checkpoints outlive the node.

No snapshot holds a half-written file.
"""

import os
import resource
import threading
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO, Callable, Dict, Iterable, List, Optional, Set

from .folder import Folder, Found, scan, sha256_of, version
from .merging import FOREVER, NO_INDEX, Files, Index, Snapshot, latest_common, writers_in
from .stores import Store

LOOK_SECONDS = 2
TICK_SECONDS = 0.2
SETTLE_SECONDS = 1
"""A file that was written to more recently may not be whole."""
KEEPS_CHANGING_SECONDS = 60
"""A file that changes for longer, such as a log, no longer holds up the others."""
MOST_SNAPSHOTS = 3
"""Besides those that go with those of the other nodes."""


class Recorder:
    """Takes one node's snapshots in one attempt."""

    def __init__(self, folder: Folder, store: Store, attempt: int, nodes: List[str]) -> None:
        self.folder = folder
        self.store = store
        self.nodes = nodes
        self._attempt = attempt
        self._has_started = False
        self._others: Dict[str, Index] = {}
        self._changing_since: Dict[str, float] = {}

    def start(self) -> None:
        """Take up the node's stored index, unless that is done already."""
        if not self._has_started:
            self._write((self.store.own_index() or NO_INDEX)._replace(has_ended=False, nodes=self.nodes))
            self._has_started = True

    def look(self, settle_seconds: float = SETTLE_SECONDS) -> bool:
        """Record what the folder holds now. Return whether that was all of it."""
        self.start()
        folder, began = self.folder, time.time()
        snapshots = self._index.snapshots
        earlier = snapshots[-1].files if snapshots and snapshots[-1].attempt == self._attempt else folder.baseline
        listed = scan(folder.path)
        files = folder.deleted(listed.files)
        for name, found in listed.files.items():
            known = [entry for entry in (folder.baseline.get(name), earlier.get(name)) if found.is_still(entry)]
            files[name] = known[0] if known and known[0] else folder.written(found)
        if folder.node not in self._index.writers and any(entry.writer == folder.node for entry in files.values()):
            self._write(self._index._replace(writers=[*self._index.writers, folder.node]))
        own = {name: found for name, found in listed.files.items() if files[name].writer == folder.node}
        stored = self._index.places
        due = {name: found for name, found in own.items() if not (found.link or files[name].content in stored)}
        with ExitStack() as stack:
            # Held open, a file stays one version even if it is replaced meanwhile.
            sources: Dict[str, IO[bytes]] = {}
            for name in due:
                with suppress(FileNotFoundError):
                    sources[name] = stack.enter_context((folder.path / name).open("rb"))
            changing = self._changing(due, sources, settle_seconds)
            for name in changing:
                del files[name]
                if name in earlier and (earlier[name].writer != folder.node or earlier[name].content in stored):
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

    def _changing(self, due: Dict[str, Found], sources: Dict[str, IO[bytes]], settle_seconds: float) -> Set[str]:
        youngest = max((found.details.st_mtime for found in due.values()), default=0)
        time.sleep(min(max(youngest + settle_seconds - time.time(), 0), settle_seconds))
        writing = open_for_writing(self.folder.path) if due else set()
        changing = {
            name
            for name, found in due.items()
            if name not in sources or not is_unchanged(sources[name], found) or found.details.st_ino in writing
        }
        self._changing_since = {name: self._changing_since.get(name, time.time()) for name in changing}
        return changing

    def _store_files(self, sources: Dict[str, IO[bytes]], files: Files, found: Dict[str, Found]) -> Dict[str, str]:
        size = sum(files[name].size for name in sources)
        if sources and not self.store.has_room(size):
            raise OSError(f"there is no room on this disk for a copy of {size / 1e6:,.0f} MB")
        places = dict(self._index.places)
        taken = set(places.values())
        for name, source in sources.items():
            content = files[name].content or sha256_of(source)
            files[name] = files[name]._replace(content=content)
            if content not in places:
                source.seek(0)
                places[content] = self.store.put(name, content, source, taken)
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
            if self.folder.node in writers:
                writers = sorted(writers_in([self._index, *self._ask_others()]))
                snapshots = self._still_needed(snapshots, set(writers))
            else:  # Its snapshot only shows until when it had written nothing.
                snapshots = [snapshot]
        contents = {entry.content for kept in snapshots for entry in kept.files.values()}
        places = {content: place for content, place in places.items() if content in contents}
        self._write(Index(snapshots, places, writers, False, self.nodes))

    def _ask_others(self) -> Iterable[Index]:
        for node in self.nodes:
            with suppress(OSError):
                index = self.store.safe_index(node)
                if index:
                    self._others[node] = index
        return self._others.values()

    def _still_needed(self, snapshots: List[Snapshot], writers: Set[str]) -> List[Snapshot]:
        """Keep those that go with the other writers' and with all nodes', and the latest."""
        commons = [latest_common(self._others, nodes).get(self.folder.node) for nodes in (writers, set(self.nodes))]
        moments = [common[:2] for common in commons if common]
        later = [snapshot for snapshot in snapshots if all(snapshot[:2] > moment for moment in moments)]
        return [snapshot for snapshot in snapshots if snapshot[:2] in moments] + later[-MOST_SNAPSHOTS:]

    def _write(self, index: Index) -> None:
        self.store.write_index(index)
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


class Sidecar:
    """Snapshots the folder while the node's tasks run. `tasks` are their folders."""

    def __init__(self, recorder: Recorder, tasks: List[Path]) -> None:
        self._recorder = recorder
        self._tasks = tasks
        self._last_error = ""
        self._is_done = threading.Event()

    def run(self, shared_work: Optional[Callable[[], None]], on_whole: Callable[[], None]) -> None:
        """Return when the tasks have ended. `shared_work` for other nodes is repeated until theirs have ended too."""
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with suppress(ValueError, OSError):  # Each file of a save is held open.
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        helper = threading.Thread(target=self._repeat, args=[shared_work], daemon=True)
        if shared_work:
            helper.start()
        while not self._have_tasks_ended():
            self._try(self._recorder.look)
            # All nodes look at the same moments, so that even a save which is soon replaced is seen by all.
            moment = (time.time() // LOOK_SECONDS + 1) * LOOK_SECONDS
            while time.time() < moment and not self._have_tasks_ended():
                time.sleep(max(min(moment - time.time(), TICK_SECONDS), 0))
        while not self._try(partial(self._end, on_whole)):
            time.sleep(LOOK_SECONDS)
        if shared_work:
            while not all(map(self._has_ended, self._recorder.nodes)):
                time.sleep(self._recorder.store.poll_seconds)
            self._is_done.set()
            helper.join()

    def _have_tasks_ended(self) -> bool:
        return all((task / "exit").exists() for task in self._tasks)

    def _end(self, on_whole: Callable[[], None]) -> None:
        self._recorder.start()
        is_whole = False
        if not self._may_be_cut_short():
            with suppress(OSError):  # The launcher fetches what is not stored.
                is_whole = self._recorder.look(0)
        self._recorder.end(is_whole)
        if is_whole:
            on_whole()

    def _may_be_cut_short(self) -> bool:
        """Return whether a task failed just as something was written."""
        failures = [task / "exit" for task in self._tasks if (task / "exit").read_text().strip() != "0"]
        times = [found.details.st_mtime for found in scan(self._recorder.folder.path).files.values()]
        return any(max(times, default=0) > failure.stat().st_mtime - SETTLE_SECONDS for failure in failures)

    def _has_ended(self, node: str) -> bool:
        try:
            index = self._recorder.store.safe_index(node)
        except OSError:
            return True
        return bool(index and index.has_ended)

    def _repeat(self, shared_work: Callable[[], None]) -> None:
        is_last = False
        while not is_last:
            is_last = self._is_done.wait(self._recorder.store.poll_seconds)
            self._try(shared_work)

    def _try(self, work: Callable[[], object]) -> bool:
        try:
            work()
        except OSError as error:
            if str(error) != self._last_error and not isinstance(error, (ConnectionRefusedError, FileNotFoundError)):
                print(f"The latest checkpoint is not copied yet: {error}", flush=True)
            self._last_error = str(error)
            return False
        return True
