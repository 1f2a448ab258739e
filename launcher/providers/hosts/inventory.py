"""The nodes on a list of hosts, some of which may not answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from launcher.errors import LauncherError
from launcher.providers.base import UNREACHABLE
from launcher.providers.hosts import node_folders
from launcher.providers.hosts.node_folders import HostedNode, HostSnapshot
from launcher.providers.hosts.ssh_access import HostConnector
from launcher.remote.shell import Shell
from launcher.remote.ssh.config import Destination

CENSUS_SECONDS = 30


@dataclass(frozen=True)
class Inventory:
    residents: dict[str, HostedNode]
    """By id, each with the host through which this computer reaches it."""
    censuses: dict[Destination, HostSnapshot]
    errors: dict[Destination, LauncherError]


def call_roll(reach: HostConnector, hosts: Sequence[Destination]) -> Inventory:
    """Also forgets the nodes that turn out to be gone."""
    # Read first, so that a node which another launch registers meanwhile is not taken for gone.
    known = {each.node.id: each for each in node_folders.remembered() if each.host in hosts}

    def take_census(host: Destination, shell: Shell) -> HostSnapshot:
        return node_folders.take_census(shell, {node_id: copy for node_id, copy in known.items() if copy.host == host})

    censuses, errors = reach.visit(hosts, take_census, CENSUS_SECONDS)
    residents: dict[str, HostedNode] = {}
    for host in filter(censuses.__contains__, hosts):
        for found in censuses[host].residents:
            if found.node.id not in residents or found.host == host:  # Two hosts may be one machine.
                residents[found.node.id] = found._replace(host=host)
    for node_id, each in known.items():
        if node_id not in residents and each.host in errors:
            reason = str(errors[each.host]).splitlines()[0]
            residents[node_id] = each._replace(node=replace(each.node, state=UNREACHABLE, reason=reason))
        elif node_id not in residents:
            node_folders.forget(each.node)
    return Inventory(residents, censuses, errors)
