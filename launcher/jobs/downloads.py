"""Bring home what a job made. Each node's copy is kept in the job's folder, under downloads/<node>/."""

import posixpath
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from launcher.core import is_s3
from launcher.errors import NodeLost, StorageError, command_hint
from launcher.events import Alert
from launcher.planning.plans import Plan
from launcher.records.home import explained_file_errors
from launcher.records.job_record import JobRecord
from launcher.records.result import Result
from launcher.remote import files
from launcher.remote.job_folder import JobFolder
from launcher.remote.shell import Shell
from launcher.waiting import in_parallel
from launcher.workloads.base import CHECKPOINTS

OWN_CHECKPOINTS = f"<{CHECKPOINTS}>"
"""Stands for the first node's checkpoints among a result's pending downloads."""


def wanted_downloads(plan: Plan) -> dict[str, list[str]]:
    wanted = {node: [each.remote for each in plan.transfers.downloads] for node in plan.nodes}
    if plan.settings.job.output and not is_s3(plan.settings.job.output):
        wanted[plan.nodes[0]].append(OWN_CHECKPOINTS)
    return {node: paths for node, paths in wanted.items() if paths}


def with_downloads(record: JobRecord, result: Result, shells: Sequence[Shell]) -> Result:
    """Fetch what these nodes have pending of a job that has ended."""
    pending, ids = dict(result.pending_downloads), {node["id"] for node in result.nodes}
    found: dict[str, list[Path]] = {}

    def fetch(shell: Shell) -> None:
        node = shell.node.name
        with suppress(NodeLost), explained_file_errors():
            for remote in pending[node]:
                if remote == OWN_CHECKPOINTS:
                    files.fetch(shell, f"{JobFolder(shell, record.job).path}/{CHECKPOINTS}", record.folder)
                else:
                    place = _kept_at(record, node, remote)
                    files.fetch(shell, remote, place if posixpath.basename(remote) == "." else place.parent)
            found[node] = [path for remote in pending.pop(node) for path in _matches(record, node, remote)]

    holders = [shell for shell in shells if shell.node.id in ids and shell.node.name in pending]
    in_parallel(fetch, holders if result.status != "running" else [])
    paths = [str(path) for node in result.pending_downloads for path in found.get(node, [])]
    return replace(result, downloads=[*result.downloads, *paths], pending_downloads=pending)


def hand_over(plan: Plan, record: JobRecord, result: Result) -> list[str]:
    """Copy the first node's copy of each download to its LOCAL. Returns all downloads, those first."""
    placed = []
    for remote, local in plan.transfers.downloads:
        paths = next(iter(_copies(record, result, remote)), [])
        for path in paths if local else ():
            is_pattern = posixpath.basename(remote) not in (path.name, ".")
            target = Path(str(local))
            if is_pattern or (path.is_file() and (target.is_dir() or str(local).endswith("/"))):
                target /= path.name
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copytree(path, target, dirs_exist_ok=True) if path.is_dir() else shutil.copy(path, target)
                placed.append(str(target))
            except OSError as error:
                plan.provider.report(Alert(f"Could not copy {path} to {target}: {error}."))
    return list(dict.fromkeys([*placed, *result.downloads]))


def check_downloads(plan: Plan, record: JobRecord, result: Result) -> None:
    """A job that succeeded without making what was asked for may have put it elsewhere."""
    missing = [_as_given(each.remote) for each in plan.transfers.downloads if not _copies(record, result, each.remote)]
    text = f"No node has a file to download at {', '.join(missing)}."
    if missing and result.status == "succeeded":
        raise StorageError(
            f"{text}\nLook for it with {command_hint('ssh', record.run)}, "
            "and fetch it with another job: --command=true --download=PATH"
        )
    if missing:
        plan.provider.report(Alert(text))


def _copies(record: JobRecord, result: Result, remote: str) -> list[list[Path]]:
    """For each node that had any, the files or folders that matched."""
    return [paths for node in result.nodes if (paths := _matches(record, node["name"], remote))]


def _matches(record: JobRecord, node: str, remote: str) -> list[Path]:
    place = _kept_at(record, node, remote)
    return [place] if place.exists() else sorted(place.parent.glob(place.name))


def _kept_at(record: JobRecord, node: str, remote: str) -> Path:
    path = posixpath.normpath(f"/{_as_given(remote).removeprefix('~')}").lstrip("/")  # This drops every `..`.
    return record.folder / "downloads" / node / path


def _as_given(remote: str) -> str:
    return remote.partition("/./")[2] or remote
