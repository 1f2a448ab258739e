"""Send a file or folder to nodes: only what changed here, and never over the only copy of what a job wrote there."""

import posixpath
import secrets
import tarfile
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from launcher.errors import NodeError
from launcher.events import Alert, Note
from launcher.jobs.transfer.spreading import Spreader
from launcher.planning.inputs import file_digest
from launcher.planning.transfers import Upload
from launcher.planning.upload_contents import UploadContents, explained_upload_errors, some_names
from launcher.remote import files
from launcher.remote.files import FOLDER, LINK, PathState
from launcher.remote.shell import Shell
from launcher.remote.upload_memos import Memo, digest, is_as_sent
from launcher.types import plural

States = Mapping[str, PathState]
"""What is at each path, by its name in the upload."""


@dataclass
class UploadSteps:
    """What an upload does on one node, by name."""

    send: list[str] = field(default_factory=list)
    remove: list[str] = field(default_factory=list)
    """An upload made these, and they are in the way."""
    set_aside: list[str] = field(default_factory=list)
    """These are in the way too, but may be the only copy."""
    keep: set[str] = field(default_factory=set)
    """These changed on the node and not here."""


class Uploader:
    """Sends one upload to many nodes. Nodes that lack the same files share an archive in `scratch`.

    `nodes` is how many will be sent it. They pass large files on to each other, until all have them or until `close`.
    """

    def __init__(self, upload: Upload, scratch: Path, others: Sequence[Upload] = (), nodes: int = 1) -> None:
        self.source, self.target, self._is_data = upload
        self._sent: set[str] = set()
        self._kept: set[str] = set()
        self._set_aside: set[str] = set()
        self._suffix = f".node-{secrets.token_hex(3)}"
        self._scratch = scratch
        self._spreader = Spreader(nodes)
        self._lock = threading.Lock()
        self._is_folder = self.source.is_dir()
        self._contents = contents = UploadContents(upload, others)
        with explained_upload_errors(self.source):
            self.files = {name: _state_of(path) for name, path in contents.files.items()}
        links = {name: PathState(f"{LINK}:{text}") for name, text in contents.links.items()}
        self._entries = self.files | links | dict.fromkeys(contents.empty_folders, PathState(FOLDER))

    def send(self, shell: Shell) -> None:
        target = self._locate(shell)
        wanted = self._entries if self._is_folder else {target.name: self._entries[self.source.name]}
        memo = Memo(shell, target.folder, [str(self.source), self.target])
        earlier = {} if target.is_new else memo.read()
        left_out = {*self._contents.ignored, *self._contents.secrets}
        # What is only left out still exists here, and on a shared disk it may be the very same file.
        spared = {name: entry for name, entry in earlier.items() if left_out & {name, *_parents(name)}}
        _remove_unchanged(shell, target.folder, {name: earlier[name] for name in earlier.keys() - {*wanted, *spared}})
        found = {} if target.is_new else files.stat_paths(shell, target.folder, _with_parents(wanted))
        changes = self._compare(wanted, earlier, found, memo)

        if earlier.keys() & changes.send:
            # If the transfer breaks, what it leaves must not pass for a job's work and stay for good.
            memo.write({name: earlier[name] for name in earlier.keys() - set(changes.send)})
        if changes.remove:
            files.remove(shell, target.folder, changes.remove)
        if changes.set_aside:
            files.add_suffix(shell, target.folder, changes.set_aside, self._suffix)
        if changes.send:
            self._transfer(shell, target, changes.send)
        if changes.send or {**spared, **wanted} != earlier:
            memo.write({**spared, **wanted})
        with self._lock:
            self._kept.update(changes.keep)
            self._set_aside.update(changes.set_aside)
        self._spreader.finish(shell.node)

    def close(self) -> None:
        self._spreader.close()

    def outcome(self) -> Iterator[Note | Alert]:
        """Say what was done, on all nodes together."""
        ignored = f"; {len(self._contents.ignored)} ignored by git" if self._contents.ignored else ""
        yield Note(f"{self.source}: sent {len(self._sent)} of {plural(len(self.files), 'file')}{ignored}")
        if detours := self._spreader.detours:
            name = min(detours)
            yield Note(
                f"{self.source}: sent separately to {plural(len(detours), 'node')}, which is slower than passing it "
                f"from node to node. On {name}: {detours[name]}"
            )
        if self._kept:
            yield Alert(
                f"{self.source}: not sent, because they changed on a node and not here: "
                f"{some_names(sorted(self._kept))}. To send yours again, delete them there."
            )
        if self._set_aside:
            names = some_names([name + self._suffix for name in sorted(self._set_aside)])
            yield Alert(f"{self.source}: your files replaced others on a node, which are kept there as: {names}")

    def _locate(self, shell: Shell) -> files.RemoteTarget:
        target = files.locate(shell, self.target, "" if self._is_folder else self.source.name)
        if not (self._is_folder and target.name):
            return target
        obstacle = files.stat_paths(shell, target.folder, [target.name])[target.name]
        if not Memo(shell, target.folder, []).is_uploaded(target.name, obstacle):
            raise NodeError(
                f"Cannot upload the folder {self.source}: {target.folder}/{target.name} on {shell.node.name} is a file "
                "or a broken link. Remove it there, or choose another REMOTE."
            )
        files.remove(shell, target.folder, [target.name])
        return files.locate(shell, self.target, "")

    def _compare(self, wanted: States, earlier: States, found: States, memo: Memo) -> UploadSteps:
        """Compare what is here now, what was sent last time, and what the node has."""
        edited = [name for name in wanted if name not in earlier or earlier[name].content != wanted[name].content]
        changed_here = _with_parents(edited)
        changes = UploadSteps()
        cleared: set[str] = set()
        for name in sorted(_with_parents(wanted)):  # A folder comes before what is in it.
            parents = _parents(name)
            if changes.keep.intersection(parents):
                continue
            ours = wanted.get(name, PathState(FOLDER))
            theirs = None if cleared.intersection(parents) else found.get(name)
            if theirs is None:
                pass
            elif theirs.content == ours.content:
                if theirs.is_executable == ours.is_executable or earlier.get(name) == ours:
                    continue
            elif theirs.content != FOLDER and self._may_replace(name, theirs, earlier, memo):
                if theirs.is_link or ours.content == FOLDER:  # A file gives way to a file in one step.
                    changes.remove.append(name)
                cleared.add(name)
            elif theirs.is_folder and ours.content == FOLDER:
                continue  # Someone linked the folder to another disk, and the files belong there.
            elif name in changed_here or self._is_data:
                changes.set_aside.append(name)
                cleared.add(name)
            else:
                changes.keep.add(name)
                continue
            if name in wanted:
                changes.send.append(name)
        return changes

    def _may_replace(self, name: str, theirs: PathState, earlier: States, memo: Memo) -> bool:
        if name in earlier and is_as_sent(theirs, earlier[name].content):
            return True
        return (self._is_data and not theirs.is_link) or memo.is_uploaded(name, theirs)

    def _transfer(self, shell: Shell, target: files.RemoteTarget, names: Sequence[str]) -> None:
        with explained_upload_errors(self.source):
            if self._is_folder:
                archive = self._archive(names)
                if not self._spreader.deliver(shell, archive, target.folder, files.unpack_command(target.folder)):
                    files.unpack(shell, target.folder, lambda: archive.open("rb"))
                self._sent.update(self.files.keys() & names)
            else:
                path = posixpath.join(target.folder, target.name)
                if not self._spreader.deliver(shell, self.source, target.folder, files.put_command(path, self.source)):
                    files.put_local_file(shell, path, self.source)
                self._sent.add(self.source.name)

    def _archive(self, names: Sequence[str]) -> Path:
        path = self._scratch / digest([str(self.source), *names])
        with self._lock:
            if not path.exists():
                draft = path.with_suffix(".draft")
                pack(draft, self.source, names, self._contents.links)
                draft.replace(path)
        return path


def pack(archive: Path, folder: Path, names: Iterable[str], links: Mapping[str, str]) -> None:
    """Write a tar archive of these names in the folder. Only those in `links` stay links."""
    with tarfile.open(archive, "w", dereference=True) as tar:
        for name in names:
            if name in links:
                link = tarfile.TarInfo(name)
                link.type, link.linkname = tarfile.SYMTYPE, links[name]
                tar.addfile(link)
            else:
                tar.add(folder / name, name, recursive=False)


def _remove_unchanged(shell: Shell, folder: str, gone: States) -> None:
    """Remove what an earlier upload sent and has gone here, unless it was changed on the node."""
    found = files.stat_paths(shell, folder, gone) if gone else {}
    if unchanged := [name for name, entry in found.items() if is_as_sent(entry, gone[name].content)]:
        files.remove(shell, folder, unchanged)


def _parents(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[:count]) for count in range(1, len(parts))]


def _with_parents(names: Iterable[str]) -> set[str]:
    return {part for name in names for part in (name, *_parents(name))}


def _state_of(path: Path) -> PathState:
    return PathState(file_digest(path), bool(path.stat().st_mode & 0o100))
