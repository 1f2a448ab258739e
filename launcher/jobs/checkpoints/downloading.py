"""Download the checkpoints of all nodes into the job's folder as one set. Each content is downloaded once."""

import os
import posixpath
import re
import shlex
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from launcher.concurrency import in_parallel
from launcher.errors import StorageError
from launcher.events import Alert, Event, Note
from launcher.jobs.checkpoints import program
from launcher.jobs.checkpoints.choosing import Holdings, choose
from launcher.jobs.transfer.unfetched import BEGAN
from launcher.payload.checkpoints.folder import Folder, sha256_of
from launcher.payload.checkpoints.merging import (
    ALL_SENT,
    BY_NODE,
    CHECKPOINTS,
    SET_ASIDE,
    SYNC,
    Entry,
    lay_out,
    origin_of,
)
from launcher.remote import files
from launcher.remote.job_folder import JobFolder
from launcher.remote.shell import Shell
from launcher.state.home import read_document, write_document
from launcher.state.job_record import JobRecord
from launcher.state.result import JobResult
from launcher.types import is_s3

SENT, NONE, NEW, PLAIN = "sent", "none", "new", "plain"
"""A node has sent all to S3, has no checkpoints, has run no task, or has a folder that was never shared."""
SENT_OWN = "sent-own"
"""A node has sent the files that it wrote. It also has other nodes' files, which only they send."""
EARLIER = "earlier"
"""In SET_ASIDE, the files of an earlier download."""


class CheckpointDownload:
    """Nodes may be reached one by one, so the parts stay in a hidden folder until the last has come."""

    def __init__(self, record: JobRecord, result: JobResult) -> None:
        self._record = record
        self._result = result
        self._parts = record.folder / ".checkpoint-parts"

    def fetch(self, shells: Sequence[Shell], awaited: Collection[str]) -> None:
        """Fetch what these nodes have. `awaited` names them and the others whose checkpoints are still missing."""
        folders = {shell.node.name: JobFolder(shell, self._record.job) for shell in shells}
        states = dict(zip(folders, in_parallel(self._state, folders.values()), strict=True))
        is_all = folders.keys() >= set(awaited)
        in_parallel(self._fetch_set_aside, [folders[node] for node in folders if states[node].endswith("+")])
        states = {node: state.rstrip("+") for node, state in states.items()}
        kinds = set(states.values())
        if kinds - {NEW} == {SENT} or (is_all and kinds <= {SENT, SENT_OWN}):
            write_document(self._parts / "in-s3.json", {})
        elif kinds - {NONE, NEW} or not is_all or self._parts.exists():
            in_parallel(lambda node: self._describe(folders[node], states[node]), folders)
            self._merge(folders, awaited, is_whole=is_all and not (self._parts / "in-s3.json").exists())
        if is_all:
            shutil.rmtree(self._parts, ignore_errors=True)

    def fetch_set_aside(self, shells: Sequence[Shell]) -> None:
        """Fetch only the files that are no part of the checkpoint folder any more."""
        folders = [JobFolder(shell, self._record.job) for shell in shells]
        in_parallel(self._fetch_set_aside, [folder for folder in folders if self._state(folder).endswith("+")])

    def _state(self, folder: JobFolder) -> str:
        script = f"""cd {shlex.quote(folder.path)} || exit
            if [ -f {ALL_SENT} ] && [ -f {SYNC}/baseline.json ]; then printf {SENT_OWN}
            elif [ -f {ALL_SENT} ]; then printf {SENT}
            elif [ -s {SYNC}/python ] && ls -d {CHECKPOINTS} {SYNC}/copies/*/*/[0-9a-f]* 2>/dev/null | grep -q .; then
              printf shared
            elif [ -d {CHECKPOINTS} ]; then printf {PLAIN}
            elif [ -e {BEGAN} ]; then printf {NONE}
            else printf {NEW}; fi
            [ ! -d {SET_ASIDE} ] || printf +"""
        return folder.shell.check("look for checkpoints", script).decode()

    def _fetch_set_aside(self, folder: JobFolder) -> None:
        target = self._record.folder / SET_ASIDE / folder.shell.node.name
        files.fetch(folder.shell, f"{folder.path}/{SET_ASIDE}/.", target)

    def _describe(self, folder: JobFolder, state: str) -> None:
        node = folder.shell.node.name
        nothing = {"files": {}, "baseline": {}, "generation": 0, "indexes": {}, "is_new": state == NEW}
        if state == PLAIN:
            copy = self._parts / "plain" / node
            files.fetch(folder.shell, f"{folder.path}/{CHECKPOINTS}", copy)
            entries = Folder(copy, node).entries({})
            self._keep((copy / CHECKPOINTS / name, entry.content) for name, entry in entries.items())
            answer = {**nothing, "files": entries}
        else:  # A node without Python gives no answer.
            answer = self._call(folder, "list the checkpoints", "describe", {}) or nothing
        write_document(self._parts / "nodes" / f"{node}.json", answer)

    def _merge(self, folders: Mapping[str, JobFolder], awaited: Collection[str], *, is_whole: bool) -> None:
        answers = {f"{path.parent.name}/{path.stem}": path for path in self._parts.glob("nodes/*/*.json")}
        holdings = {node: Holdings.parse(node, read_document(path) or {}) for node, path in answers.items()}
        choice = choose(holdings, awaited, self._result.attempts)
        paths = lay_out(choice.merged)
        lacks_a_node = not is_whole or any(held.is_new for held in holdings.values())
        if is_s3(self._result.output) and lacks_a_node:  # S3 may have a later set, which this must not replace.
            paths = {f"{SET_ASIDE}/last/{path}": entry for path, entry in paths.items()}
        folders_by_node = {node: held.files for node, held in holdings.items()}
        for node, held in [*folders_by_node.items(), *choice.lost.items()]:
            for name, entry in choice.left_out(node, held).items():
                paths[f"{SET_ASIDE}/{node}/last/{name}"] = entry
        wanted: dict[str, dict[str, str]] = {}
        for content in {entry.content for entry in paths.values() if entry.is_file}:
            if not self._stored(content).exists():
                sources = [source for source in choice.sources[content] if source[0] in folders]
                if not sources:
                    raise StorageError("Some checkpoint files are only on a node that cannot be reached.")
                wanted.setdefault(sources[0][0], {})[content] = sources[0][1]
        in_parallel(lambda node: self._download(folders[node], wanted[node]), wanted)
        self._lay_out(paths)

    def _download(self, folder: JobFolder, places: Mapping[str, str]) -> None:
        self._call(folder, "gather the checkpoints", "offer", {"files": places})
        inbox = self._parts / "inbox" / folder.shell.node.name
        files.fetch(folder.shell, f"{folder.path}/{SYNC}/outbox/.", inbox)
        for content, place in places.items():
            with (inbox / content).open("rb") as copy:
                if sha256_of(copy) != content:
                    raise StorageError(f"{place} on {folder.shell.node.name} changed while it was downloaded.")
        self._keep((inbox / content, content) for content in places)

    def _keep(self, copies: Iterable[tuple[Path, str]]) -> None:
        for path, content in copies:
            self._stored(content).parent.mkdir(exist_ok=True)
            path.replace(self._stored(content))

    def _stored(self, content: str) -> Path:
        if not re.fullmatch(r"[0-9a-f]{64}", content):
            raise StorageError(f"A node's list of checkpoints is damaged: {content!r} is no checksum.")
        return self._parts / "files" / content

    def _lay_out(self, paths: Mapping[str, Entry]) -> None:
        """Build the folders beside their place, so that nobody finds half of a set there."""
        draft = self._parts / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        linked = set()
        for path in paths:
            (draft / path).parent.mkdir(parents=True, exist_ok=True)
        for path, entry in paths.items():
            if entry.is_file:
                # Two names for one file would share its time.
                (shutil.copyfile if entry.content in linked else os.link)(self._stored(entry.content), draft / path)
                linked.add(entry.content)
                (draft / path).chmod(entry.mode & 0o755 | 0o600)
                os.utime(draft / path, ns=(entry.mtime_ns, entry.mtime_ns))
            elif entry.link and not path.startswith(SET_ASIDE) and _stays_inside(origin_of(path)[1], entry.link):
                (draft / path).symlink_to(entry.link)
        for name in (CHECKPOINTS, BY_NODE):
            if (self._record.folder / name).exists():
                self._set_aside_unknown(self._record.folder / name)
                (self._record.folder / name).rename(draft / f"replaced-{name}")
            if (draft / name).exists():
                (draft / name).rename(self._record.folder / name)
        if (draft / SET_ASIDE).exists():
            shutil.copytree(draft / SET_ASIDE, self._record.folder / SET_ASIDE, dirs_exist_ok=True)

    def _set_aside_unknown(self, folder: Path) -> None:
        """Keep the files of an earlier download that no node has any more."""
        for path in [path for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]:
            with path.open("rb") as copy:
                is_known = self._stored(sha256_of(copy)).exists()
            if not is_known:
                place = self._record.folder / SET_ASIDE / EARLIER / path.relative_to(self._record.folder)
                place.parent.mkdir(parents=True, exist_ok=True)
                path.replace(place)

    def _call(self, folder: JobFolder, doing: str, verb: str, request: Mapping[str, Any]) -> Any:
        path = shlex.quote(folder.path)
        request = {**request, "node": folder.shell.node.name}
        call = program.command(f'"$(cat {path}/{SYNC}/python)" -I -S', path, verb, request)
        # Under a name of its own, or a `cancel` that is still stopping the job would end it too.
        runner = JobFolder(folder.shell, f"{folder.job}-flush")
        return program.run(runner, doing, f"[ -s {path}/{SYNC}/python ] || exit 0\n{call}")


def describe_folders(record: JobRecord, output: str | None) -> Iterator[Event]:
    """Tell the user where the downloaded checkpoints are."""
    if (record.folder / CHECKPOINTS).exists() and not output:
        yield Note(f"The checkpoints are in {record.folder / CHECKPOINTS}")
    if (record.folder / BY_NODE).exists():
        yield Note(f"Nodes wrote different bytes under one name. The other versions are in {record.folder / BY_NODE}")
    set_aside = [path.name for path in record.folder.glob(f"{SET_ASIDE}/*")]
    if set_aside == [EARLIER]:
        yield Note(f"Checkpoint files that the job has since replaced are in {record.folder / SET_ASIDE / EARLIER}")
    elif set_aside:
        yield Alert(f"Checkpoint files that lack a lost node's part are in {record.folder / SET_ASIDE}")


def _stays_inside(name: str, target: str) -> bool:
    """A node chooses its links, so it gets no way out of the folder."""
    resolved = posixpath.normpath(posixpath.join(posixpath.dirname(name), target))
    return target == posixpath.normpath(target) and resolved.split("/")[0] not in ("", "..")
