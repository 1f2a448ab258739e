"""Keep track of nodes. Each is a folder on its host; this computer has a copy for when the host does not answer."""

import hashlib
import json
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from launcher.errors import LauncherError, SettingsError
from launcher.providers.base import UNREACHABLE
from launcher.providers.hosts.ssh_access import HostConnector, HostShell, run_host_script
from launcher.remote import files
from launcher.remote.job_folder import node_folder
from launcher.remote.shell import Shell
from launcher.remote.ssh.config import Destination
from launcher.settings.groups import RUN_NAME
from launcher.state.home import FORMAT, check_format, launcher_home, read_document, write_document
from launcher.types import Node

ANSWER_SECONDS = 30
STORED = ("id", "run", "owner", "name", "type", "public_address", "private_address")
PATTERNS = {"id": r"host-[0-9a-f]{12}", "run": RUN_NAME, "name": r"\w+/\d+"}
"""These fields become paths, so they are checked."""


class HostedNode(NamedTuple):
    node: Node
    host: Destination
    machine: str
    """Tells its host from others that share the home folder."""
    is_leased: bool = False


class HostSnapshot(NamedTuple):
    """One host's answer."""

    machine: str
    nodes: list[HostedNode]


class Inventory(NamedTuple):
    nodes: dict[str, HostedNode]
    """By id, each with the host through which this computer reaches it."""
    snapshots: dict[Destination, HostSnapshot]
    errors: dict[Destination, LauncherError]


def new_node_id(run: str, owner: str, name: str, login: tuple[str, ...]) -> str:
    """Derive an id, so that two launches at once make the same node and then meet at its lease."""
    return f"host-{hashlib.sha256(repr([run, owner, name, *login]).encode()).hexdigest()[:12]}"


def take_inventory(connector: HostConnector, hosts: Sequence[Destination]) -> Inventory:
    """Ask the hosts for their nodes, and forget the nodes that turn out to be gone."""
    # Read first, so that a node which another launch registers meanwhile is not taken for gone.
    copies = [copy for copy in remembered() if copy.host in hosts]
    snapshots, errors = connector.run_on(hosts, lambda shell: _take_snapshot(shell, copies), ANSWER_SECONDS)
    nodes: dict[str, HostedNode] = {}
    for host, snapshot in snapshots.items():
        for found in snapshot.nodes:
            if found.node.id not in nodes or found.host == host:  # Two hosts may be one machine.
                nodes[found.node.id] = found._replace(host=host)
    for copy in copies:
        if copy.node.id not in nodes and copy.host in errors:
            reason = str(errors[copy.host]).splitlines()[0]
            nodes[copy.node.id] = copy._replace(node=replace(copy.node, state=UNREACHABLE, reason=reason))
        elif copy.node.id not in nodes:
            forget(copy.node)
    return Inventory(nodes, snapshots, errors)


def _take_snapshot(shell: HostShell, copies: Sequence[HostedNode]) -> HostSnapshot:
    """Ask a host for its nodes. One that has a copy counts even if the host was renamed or its file is damaged."""
    known = {copy.node.id: copy for copy in copies if copy.host == shell.host}
    answer = run_host_script(shell, "nodes", str(PurePosixPath(node_folder(shell.node)).parent))
    machine = "".join(answer["machine"])
    nodes = []
    for line in answer["node"]:
        folder, job, leased, text = [*line.split(" ", 3), "", "", ""][:4]  # The last is missing if the file is empty.
        found = known.get(folder)
        with suppress(KeyError, TypeError, ValueError):
            check_format(document := json.loads(text), f"A node on {shell.node.name}")
            found = _parse(document)
        if found and found.node.id == folder and (found.machine == machine or folder in known):
            node = replace(found.node, job=job if re.fullmatch(r"\w[\w-]*", job) else None)
            nodes.append(found._replace(node=node, is_leased=leased != "-"))
    return HostSnapshot(machine, nodes)


def register(shell: Shell, hosted: HostedNode) -> None:
    content = json.dumps({"format": FORMAT, **_document(hosted)}).encode()
    files.put(shell, f"{node_folder(hosted.node)}/node.json", files.File(content))
    remember(hosted)


def remove(shell: Shell) -> None:
    shell.check("remove the node's folder", shlex.join(["rm", "-rf", node_folder(shell.node)]))
    forget(shell.node)


def remember(hosted: HostedNode) -> None:
    write_document(_path(hosted.node), _document(hosted))


def forget(node: Node) -> None:
    with suppress(OSError):  # A read-only home must not block `status`, and the host has the original.
        _path(node).unlink(missing_ok=True)


def remembered() -> list[HostedNode]:
    copies = []
    for path in sorted(launcher_home().glob("hosts/host-*.json")):
        with suppress(SettingsError, KeyError, TypeError, ValueError):  # Its host has the original.
            copies.append(_parse(read_document(path) or {}))
    return copies


def _path(node: Node) -> Path:
    return launcher_home() / "hosts" / f"{node.id}.json"


def _document(hosted: HostedNode) -> dict[str, Any]:
    node = hosted.node
    details = {"launched": node.launched.isoformat(), "host": str(hosted.host), "machine": hosted.machine}
    return {**{name: getattr(node, name) for name in STORED}, **details}


def _parse(document: dict[str, Any]) -> HostedNode:
    host = Destination.parse(document["host"])
    if not (host and all(re.fullmatch(pattern, document[name]) for name, pattern in PATTERNS.items())):
        raise ValueError("a name is not valid")
    launched = datetime.fromisoformat(document["launched"])
    node = Node(**{name: document[name] for name in STORED}, provider="hosts", state="running", launched=launched)
    return HostedNode(node, host, document["machine"])
