"""Which nodes exist. Each is a folder on its host; this computer keeps a copy for when the host does not answer."""

import hashlib
import json
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from launcher.errors import SettingsError
from launcher.providers.hosts.ssh_access import ask
from launcher.remote import files
from launcher.remote.job_folder import node_folder
from launcher.remote.shell import Shell
from launcher.remote.ssh.config import Destination
from launcher.settings.groups import RUN_NAME
from launcher.state.home import FORMAT, check_format, launcher_home, read_document, write_document
from launcher.types import Node

STORED = ("id", "run", "owner", "name", "type", "public_address", "private_address")
PATTERNS = {"id": r"host-[0-9a-f]{12}", "run": RUN_NAME, "name": r"\w+/\d+"}
"""These become paths."""


class HostedNode(NamedTuple):
    node: Node
    host: Destination
    machine: str
    """Tells its host from others that share the home folder."""
    is_leased: bool = False


class HostSnapshot(NamedTuple):
    """What one host says."""

    machine: str
    residents: list[HostedNode]


def new_id(run: str, owner: str, name: str, login: tuple[str, ...]) -> str:
    """Derived, not random, so that two launches at once make the same node and then meet at its lease."""
    return f"host-{hashlib.sha256(repr([run, owner, name, *login]).encode()).hexdigest()[:12]}"


def take_census(shell: Shell, known_here: Mapping[str, HostedNode]) -> HostSnapshot:
    """Ask a host for its nodes. Those `known_here`, by id, count even if it was renamed or their file is damaged."""
    answer = ask(shell, "nodes", str(PurePosixPath(node_folder(shell.node)).parent))
    machine, residents = "".join(answer["machine"]), []
    for line in answer["node"]:
        folder, job, leased, text = [*line.split(" ", 3), "", "", ""][:4]  # The last is missing if the file is empty.
        found = known_here.get(folder)
        with suppress(KeyError, TypeError, ValueError):
            check_format(document := json.loads(text), f"A node on {shell.node.name}")
            found = _parse(document)
        if found and found.node.id == folder and (found.machine == machine or folder in known_here):
            node = replace(found.node, job=job if re.fullmatch(r"\w[\w-]*", job) else None)
            residents.append(found._replace(node=node, is_leased=leased != "-"))
    return HostSnapshot(machine, residents)


def register(shell: Shell, resident: HostedNode) -> None:
    content = json.dumps({"format": FORMAT, **_document(resident)}).encode()
    files.put(shell, f"{node_folder(resident.node)}/node.json", files.File(content))
    remember(resident)


def remove(shell: Shell) -> None:
    shell.check("remove the node's folder", shlex.join(["rm", "-rf", node_folder(shell.node)]))


def remember(resident: HostedNode) -> None:
    write_document(_path(resident.node), _document(resident))


def forget(node: Node) -> None:
    with suppress(OSError):  # A read-only home must not block `status`, and the host has the original.
        _path(node).unlink(missing_ok=True)


def remembered() -> list[HostedNode]:
    residents = []
    for path in sorted(launcher_home().glob("hosts/host-*.json")):
        with suppress(SettingsError, KeyError, TypeError, ValueError):  # Its host has the original.
            residents.append(_parse(read_document(path) or {}))
    return residents


def _path(node: Node) -> Path:
    return launcher_home() / "hosts" / f"{node.id}.json"


def _document(resident: HostedNode) -> dict[str, Any]:
    node = resident.node
    details = {"launched": node.launched.isoformat(), "host": str(resident.host), "machine": resident.machine}
    return {**{name: getattr(node, name) for name in STORED}, **details}


def _parse(document: dict[str, Any]) -> HostedNode:
    host = Destination.parse(document["host"])
    if not (host and all(re.fullmatch(pattern, document[name]) for name, pattern in PATTERNS.items())):
        raise ValueError("a name is not valid")
    launched = datetime.fromisoformat(document["launched"])
    node = Node(**{name: document[name] for name in STORED}, provider="hosts", state="running", launched=launched)
    return HostedNode(node, host, document["machine"])
