"""Download what a job made, with or without its supervisor. Each node's copy is kept under downloads/<node>/."""

import filecmp
import posixpath
import secrets
import shlex
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import Path

from launcher.concurrency import in_parallel
from launcher.errors import NodeLost, Problems, StorageError
from launcher.jobs.checkpoints.downloading import CheckpointDownload
from launcher.jobs.transfer.unfetched import BEGAN, OWN_CHECKPOINTS
from launcher.jobs.transfer.volume_output import send_record
from launcher.jobs.volumes import handles, mount_again
from launcher.planning.plans import Plan
from launcher.planning.volume_paths import path_on_volume
from launcher.remote import files
from launcher.remote.job_folder import JobFolder
from launcher.remote.shell import Shell
from launcher.settings.volumes import SHARED_KINDS, Volume
from launcher.state.home import explained_file_errors, read_document, write_document
from launcher.state.job_record import JobRecord
from launcher.state.result import JobResult
from launcher.types import Node
from launcher.workloads.base import TABLES

OWN_TABLES = f"<{TABLES}>"


def wanted_downloads(plan: Plan) -> dict[str, list[str]]:
    remotes = list(dict.fromkeys(remote for remote, _ in plan.transfers.downloads))
    wanted = {node: [remote for remote in remotes if handles(plan, node, remote)] for node in plan.nodes}
    if not path_on_volume(plan.settings.job.output):
        for node in plan.checkpoint_nodes:
            wanted[node].append(OWN_CHECKPOINTS)
    if plan.workload.preparation().leaves_tables:
        wanted[plan.nodes[0]].append(OWN_TABLES)
    return {node: paths for node, paths in wanted.items() if paths}


def shown(remote: str) -> str:
    return remote.replace("/./", "/")


def jobs_with_downloads_on(run: str, nodes: Sequence[Node]) -> list[JobResult]:
    """Return the jobs that have yet to download from these nodes some path that a later job could write to."""
    ids, jobs = {node.id for node in nodes}, []
    for _, result in JobRecord.history(run):
        names = [node["name"] for node in result.nodes if node["id"] in ids]
        if {path for name in names for path in result.pending_downloads.get(name, [])} - {OWN_CHECKPOINTS, OWN_TABLES}:
            jobs.append(result)
    return jobs


class Downloads:
    """A job's downloads on this computer, as its downloads.json lists them."""

    def __init__(self, record: JobRecord, remotes: Iterable[str] = ()) -> None:
        self._record = record
        stored = read_document(record.folder / "downloads.json") or {}
        self.places: dict[str, str] = stored.get("places") or _places(remotes)
        """Where each is kept, below a node's folder."""
        self.written: dict[str, dict[str, list[str]]] = stored.get("written", {})
        """By remote path and node, the files that the job wrote, from the folder that the path is in."""
        self.placed: list[str] = stored.get("placed", [])
        """The REMOTE:LOCAL pairs that are done, so that a later fetch does not write to LOCAL again."""

    def save(self) -> None:
        if self.places:
            document = {"places": self.places, "written": self.written, "placed": self.placed}
            write_document(self._record.folder / "downloads.json", document)

    def fetch(self, shell: Shell, remote: str, since: str, *, only_written: bool) -> None:
        node, folder = shell.node.name, self.folder(shell.node.name, remote)
        changes = files.changes(shell, remote, since)
        for name in changes.folders:
            (folder / name).mkdir(parents=True, exist_ok=True)
        files.fetch(shell, remote, folder)
        self.written.setdefault(remote, {})[node] = changes.files
        if only_written:
            written = {folder / name for name in changes.files}
            for match in self.matches(node, remote):
                for path in [match, *match.rglob("*")]:
                    if path.is_file() and path not in written:
                        path.unlink()

    def folder(self, node: str, remote: str) -> Path:
        """Return the folder here that stands for the one which `remote` is in."""
        place = self._place(node, remote)
        return place if posixpath.basename(remote) == "." else place.parent

    def matches(self, node: str, remote: str) -> list[Path]:
        place = self._place(node, remote)
        if place.exists():
            return [place]
        return sorted(path for path in place.parent.glob("*") if fnmatchcase(path.name, place.name))

    def _place(self, node: str, remote: str) -> Path:
        return self._record.folder / "downloads" / node / self.places[remote]


def fetch_downloads(record: JobRecord, result: JobResult, shells: Sequence[Shell], problems: Problems) -> JobResult:
    """Fetch what these nodes have pending of a job that has ended. What fails stays pending, and stops nothing else."""
    if result.status == "running":
        return result
    ids = {node["id"] for node in result.nodes}
    own = [shell for shell in shells if shell.node.id in ids]
    if holders := [shell for shell in own if shell.node.name in result.pending_downloads]:
        result = _fetch_pending(record, result, holders, problems)
    if own and (output := path_on_volume(result.output)):
        with problems.noted(), suppress(NodeLost), explained_file_errors():
            record.write(result)
            send_record(record, output, own)
    return result


def _fetch_pending(record: JobRecord, result: JobResult, holders: Sequence[Shell], problems: Problems) -> JobResult:
    pending = {node: list(paths) for node, paths in result.pending_downloads.items()}
    wanted = dict.fromkeys(remote for paths in pending.values() for remote in paths)
    remotes = [remote for remote in wanted if remote not in (OWN_CHECKPOINTS, OWN_TABLES)]
    downloads = Downloads(record, remotes)

    def fetch_all(shell: Shell) -> None:
        for remote in [remote for remote in pending[shell.node.name] if remote != OWN_CHECKPOINTS]:
            with problems.noted(), suppress(NodeLost), explained_file_errors():
                if remote == OWN_TABLES:
                    files.fetch(shell, f"{JobFolder(shell, record.job).path}/{TABLES}/*.csv", record.folder)
                else:  # The cells of a sweep share their nodes, so an older file is another cell's.
                    mount_again(shell, remote)
                    since = _mark_of_beginning(record, result, shell, remote)
                    downloads.fetch(shell, remote, since, only_written=bool(result.cell))
                pending[shell.node.name].remove(remote)

    in_parallel(fetch_all, holders)
    awaited = [node for node, paths in pending.items() if OWN_CHECKPOINTS in paths]
    if checkpoint_holders := [shell for shell in holders if shell.node.name in awaited]:
        with problems.noted(), suppress(NodeLost), explained_file_errors():
            CheckpointDownload(record, result).fetch(checkpoint_holders, awaited)
            for shell in checkpoint_holders:
                pending[shell.node.name].remove(OWN_CHECKPOINTS)

    result = replace(result, pending_downloads={node: paths for node, paths in pending.items() if paths})
    kept, missing = [], list(result.missing_downloads)
    for remote in remotes:
        fetched = [node["name"] for node in result.nodes if remote not in pending.get(node["name"], [])]
        found = [str(path) for node in fetched for path in downloads.matches(node, remote)]
        kept += found
        if not found and len(fetched) == len(result.nodes) and result.status == "succeeded":
            missing.append(remote)
    placed = _write_local_copies(record, result, downloads, problems) if result.status == "succeeded" else []
    with problems.noted():
        downloads.save()
    paths = list(dict.fromkeys([*placed, *result.downloads, *kept]))
    return replace(result, downloads=paths, missing_downloads=missing)


def _mark_of_beginning(record: JobRecord, result: JobResult, shell: Shell, remote: str) -> str:
    """Return a file on the node that is older than all that the job wrote at `remote`."""
    mark = f"{JobFolder(shell, record.job).path}/{BEGAN}"
    volumes = map(Volume.parse, (record.read_launch() or {}).get("volume", []))
    if result.attempts > 1 and any(volume.kind in SHARED_KINDS and volume.holds(remote) for volume in volumes):
        # The job may have written there before this node replaced another.
        mark, started = f"{mark}-elsewhere", datetime.fromisoformat(str(result.started)).timestamp()
        shell.check("note when the job began", f"touch -d @{started:.0f} {shlex.quote(mark)}")
    return mark


def _write_local_copies(record: JobRecord, result: JobResult, downloads: Downloads, problems: Problems) -> list[str]:
    """Copy the files that the job wrote to each LOCAL. Only this computer's own record can name one, never a node's."""
    placed: list[str] = []
    for text in (record.read_launch() or {}).get("download", []):
        remote, _, local = text.partition(":")
        node = _first_writer(result, downloads, remote) if local and text not in downloads.placed else None
        if not node:
            continue
        folder = downloads.folder(node, remote)
        written = [folder / name for name in downloads.written[remote][node]]
        for match in downloads.matches(node, remote):
            target = Path(local)
            is_pattern = posixpath.basename(remote) not in (match.name, ".")
            if is_pattern or (match.is_file() and (target.is_dir() or local.endswith("/"))):
                target /= match.name
            own = [path for path in written if path.is_relative_to(match) and path.is_file()]
            own = [path for path in own if not _is_in_git_folder(target / path.relative_to(match))]
            try:
                if match.is_dir():
                    target.mkdir(parents=True, exist_ok=True)
                edits = [_place_file(path, target / path.relative_to(match), record, result) for path in own]
            except OSError as error:
                problems.append(StorageError(f"Could not copy {match} to {target}: {error}."))
                continue
            if own or match.is_dir():
                placed += map(str, [target, *filter(None, edits)])
        downloads.placed.append(text)
    return placed


def _place_file(source: Path, target: Path, record: JobRecord, result: JobResult) -> Path | None:
    """Replace `target` at once. A file that was edited since the job began stays beside it, and is returned.

    An older one moves into the job's folder, under `replaced/`.
    """
    target = target.resolve()
    edit = None
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.exists() and not target.is_file():
        raise IsADirectoryError(f"{target} is not a plain file")
    if target.exists() and filecmp.cmp(source, target, shallow=False):
        return None
    draft = target.with_name(f".launcher.{secrets.token_hex(8)}")
    try:
        shutil.copy(source, draft)
        if target.exists():
            if target.stat().st_ctime >= datetime.fromisoformat(str(result.started)).timestamp():
                edit = kept = _unused(target.with_name(f"{target.name}.local-{record.job}"))
            else:
                kept = _unused(record.folder / "replaced" / target.relative_to(target.anchor))
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(target, kept)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    return edit


def _unused(path: Path) -> Path:
    return path.with_name(f"{path.name}-{secrets.token_hex(2)}") if path.exists() else path


def _is_in_git_folder(path: Path) -> bool:
    """Return whether the path is in a `.git` folder, which a `git init` on the node must not replace."""
    return any(folder.name == ".git" and folder.exists() for folder in [path, *path.parents])


def _first_writer(result: JobResult, downloads: Downloads, remote: str) -> str | None:
    """Return the first node that wrote the path, or None while an earlier node has not been asked."""
    fetched = downloads.written.get(remote, {})
    for node in (node["name"] for node in result.nodes):
        if remote in result.pending_downloads.get(node, []):
            return None
        if fetched.get(node):
            return str(node)
    return next((node for node in fetched if downloads.matches(node, remote)), None)


def _places(remotes: Iterable[str]) -> dict[str, str]:
    """Return where to keep each download. Paths that would collide, as `m.txt` and `../m.txt` do, get a prefix."""
    parts = {}
    for remote in remotes:
        given = posixpath.normpath(remote.partition("/./")[2] or remote)
        path = posixpath.normpath(f"/{given.removeprefix('~')}").lstrip("/")  # This drops every `..`.
        start = {"/": "_root", "~": "_home"}.get(given[0], "")
        parts[remote] = (posixpath.join(start, *["_parent"] * given.split("/").count("..")), path)
    places = {}
    for remote, (start, path) in parts.items():
        collides = any(start != other_start and _overlap(path, other) for other_start, other in parts.values())
        places[remote] = posixpath.join(start, path) if collides else path
    return places


def _overlap(first: str, second: str) -> bool:
    pairs = zip(filter(None, first.split("/")), filter(None, second.split("/")), strict=False)
    return all(one == other or set(one + other) & set("*?[") for one, other in pairs)
