"""Bring home what a job made, with or without its supervisor. Each node's copy is kept under downloads/<node>/."""

import posixpath
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from launcher.errors import NodeLost, Problems, StorageError
from launcher.planning.plans import Plan
from launcher.records.home import explained_file_errors
from launcher.records.job_record import JobRecord
from launcher.records.result import Result
from launcher.remote import files
from launcher.remote.job_folder import JobFolder
from launcher.remote.shell import Shell
from launcher.waiting import in_parallel
from launcher.workloads.base import CHECKPOINTS, TABLES

OWN_CHECKPOINTS = f"<{CHECKPOINTS}>"
"""Stands for the first node's checkpoints among a result's pending downloads."""
OWN_TABLES = f"<{TABLES}>"


def wanted_downloads(plan: Plan) -> dict[str, list[str]]:
    wanted = {node: [each.remote for each in plan.transfers.downloads] for node in plan.nodes}
    if plan.settings.job.output:
        wanted[plan.nodes[0]].append(OWN_CHECKPOINTS)
    if plan.workload.preparation().leaves_tables:
        wanted[plan.nodes[0]].append(OWN_TABLES)
    return {node: paths for node, paths in wanted.items() if paths}


def fetch_downloads(record: JobRecord, result: Result, shells: Sequence[Shell], problems: Problems) -> Result:
    """Fetch what these nodes have pending of a job that has ended. What fails stays pending, and stops nothing else."""
    pending = {node: list(paths) for node, paths in result.pending_downloads.items()}
    ids = {node["id"] for node in result.nodes}
    holders = [shell for shell in shells if shell.node.id in ids and shell.node.name in pending]
    if result.status == "running" or not holders:
        return result

    def fetch_all(shell: Shell) -> None:
        for remote in result.pending_downloads[shell.node.name]:
            with problems.noted(), suppress(NodeLost), explained_file_errors():
                _fetch(record, shell, remote)
                pending[shell.node.name].remove(remote)

    in_parallel(fetch_all, holders)
    remotes = dict.fromkeys(remote for paths in result.pending_downloads.values() for remote in paths)
    result = replace(result, pending_downloads={node: paths for node, paths in pending.items() if paths})
    kept = [str(path) for remote in remotes for paths in copies(record, result, remote) for path in paths]
    placed = _hand_over(record, result, problems)
    return replace(result, downloads=list(dict.fromkeys([*placed, *result.downloads, *kept])))


def copies(record: JobRecord, result: Result, remote: str) -> list[list[Path]]:
    """For each node that had any, the files or folders that matched."""
    return [paths for node in result.nodes if (paths := _matches(record, node["name"], remote))]


def _fetch(record: JobRecord, shell: Shell, remote: str) -> None:
    folder = JobFolder(shell, record.job).path
    if remote == OWN_TABLES:
        files.fetch(shell, f"{folder}/{TABLES}/*.csv", record.folder)
    elif remote != OWN_CHECKPOINTS:
        place = _kept_at(record, shell.node.name, remote)
        files.fetch(shell, remote, place if posixpath.basename(remote) == "." else place.parent)
    elif not shell.check("look for checkpoints", f"[ ! -f {shlex.quote(folder)}/pushed-all ] || echo sent"):
        files.fetch(shell, f"{folder}/{CHECKPOINTS}", record.folder)


def _hand_over(record: JobRecord, result: Result, problems: Problems) -> list[str]:
    """Copy each download to its LOCAL. Only this computer's own record can name one, never a node's."""
    placed = []
    for text in (record.read_launch() or {}).get("download", []):
        remote, _, local = text.partition(":")
        for path in _first_copy(record, result, remote) if local else ():
            target = Path(local)
            is_pattern = posixpath.basename(remote) not in (path.name, ".")
            if is_pattern or (path.is_file() and (target.is_dir() or local.endswith("/"))):
                target /= path.name
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copytree(path, target, dirs_exist_ok=True) if path.is_dir() else shutil.copy(path, target)
                placed.append(str(target))
            except OSError as error:
                problems.append(StorageError(f"Could not copy {path} to {target}: {error}."))
    return placed


def _first_copy(record: JobRecord, result: Result, remote: str) -> list[Path]:
    """Nothing while an earlier node may have one: another rank's file must not pass for its."""
    for node in result.nodes:
        if remote in result.pending_downloads.get(node["name"], []):
            break
        if paths := _matches(record, node["name"], remote):
            return paths
    return []


def _matches(record: JobRecord, node: str, remote: str) -> list[Path]:
    place = _kept_at(record, node, remote)
    if place.exists():
        return [place]
    return sorted(path for path in place.parent.glob("*") if fnmatchcase(path.name, place.name))


def _kept_at(record: JobRecord, node: str, remote: str) -> Path:
    given = remote.partition("/./")[2] or remote
    path = posixpath.normpath(f"/{given.removeprefix('~')}").lstrip("/")  # This drops every `..`.
    return record.folder / "downloads" / node / path
