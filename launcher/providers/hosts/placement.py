"""Decide which node goes on which host, and tell the user what to know about that choice."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from itertools import chain, cycle

from launcher.events import Alert, Event, Note
from launcher.providers.base import ProviderPlan, node_names
from launcher.providers.hosts.inventory import HostedNode, new_node_id
from launcher.providers.hosts.preflight import ProbedHosts, check_hosts, duplicates
from launcher.providers.hosts.ssh_access import HostConnector
from launcher.providers.hosts.task_ports import LOOPBACK, peer_addresses
from launcher.remote.ssh.config import Destination
from launcher.settings.declaration import changed_settings
from launcher.settings.groups import Settings
from launcher.types import Node, Slot, plural, split_name

FOR_EC2 = ("ssh_from", "private_ip", "host_keys")


@dataclass(frozen=True, kw_only=True)
class HostsPlan(ProviderPlan):
    wanted: list[HostedNode]
    """The job's nodes, in the slots' order."""


def plan_nodes(settings: Settings, connector: HostConnector, probed: ProbedHosts, slots: Sequence[Slot]) -> HostsPlan:
    names = node_names(slots)
    hosts = _assign_hosts(names, probed.listed)
    check_hosts(settings, probed, hosts, lead=names[0])
    machines = {host: probed.machines[host] for host in hosts.values()}
    addresses, alerts = peer_addresses(connector, machines)
    if any(slot.listens for slot in slots) and len({machine.boot for machine in machines.values()}) == 1:
        addresses = dict.fromkeys(machines, LOOPBACK)  # No other machine has to reach the servers.
    wanted = [_node_on(settings, probed, name, hosts[name], addresses[hosts[name]]) for name in names]
    ids = {hosted.node.id for hosted in wanted}
    return HostsPlan(
        slots=slots,
        wanted=wanted,
        reused=[hosted.node for hosted in wanted if hosted.node.id in probed.inventory.nodes],
        spare=[own.node for own in probed.own_nodes if own.node.id not in ids],
        remarks=[*_remarks(settings, probed, hosts, max(slot.gpus for slot in slots)), *alerts],
    )


def _assign_hosts(names: Sequence[str], hosts: Sequence[Destination]) -> dict[str, Destination]:
    """Give the workers the hosts in order. Other nodes take the rest, and then join the workers in turn."""
    workers = sorted((name for name in names if split_name(name)[0] == "worker"), key=split_name)
    others = [name for name in names if name not in workers]
    return dict(zip(workers + others, chain(hosts, cycle(hosts[: len(workers)])), strict=False))


def _node_on(settings: Settings, probed: ProbedHosts, name: str, host: Destination, address: str) -> HostedNode:
    run = settings.run
    machine = probed.machines[host]
    node = Node(
        id=new_node_id(run.run, run.owner, name, machine.login),
        provider="hosts",
        run=run.run,
        owner=run.owner,
        name=name,
        state="running",
        type=machine.type,
        launched=datetime.now(timezone.utc),
        public_address=machine.endpoint.address,
        private_address=address,
    )
    if existing := probed.existing(name, host):
        node = replace(node, id=existing.node.id, job=existing.node.job)
        # A name that moves back to an earlier host has to become the newest of its nodes again.
        if existing.node.launched == max(own.node.launched for own in probed.own_nodes if own.node.name == name):
            node = replace(node, launched=existing.node.launched)
    return HostedNode(node, host, probed.inventory.snapshots[host].machine)


def _remarks(settings: Settings, probed: ProbedHosts, hosts: Mapping[str, Destination], gpus: int) -> Iterator[Event]:
    used = list(dict.fromkeys(hosts.values()))
    for host in used:
        names = ", ".join(name for name in hosts if hosts[name] == host)
        yield Note(f"  {host} ({probed.machines[host].type}): {names}")
    if unused := [host for host in probed.listed if host not in used]:
        names = ", ".join(f"{host} (unreachable)" if host in probed.errors else str(host) for host in unused)
        yield Note(f"Not used: {names}. To use {plural(len(unused), 'more host')}, raise --num_workers.")
    if ignored := [name for name in changed_settings(settings.access) if name in FOR_EC2]:
        yield Note(f"Ignored, because they are for EC2: {', '.join(ignored)}")
    if gpus and len({machine.type for machine in probed.workers.values()}) > 1:
        kinds = "; ".join(f"{host}: {machine.type}" for host, machine in probed.workers.items())
        yield Alert(
            f"The workers' GPUs differ ({kinds}). "
            f"Each uses {plural(gpus, 'GPU')}, and in synchronous training the slowest sets the pace."
        )
    for group in duplicates(used, lambda host: probed.machines[host].boot):
        yield Alert(f"{group} are one machine. Their tasks share its cores and GPUs.")
    for host in used:
        busy = {hosted.node.run for hosted in probed.inventory.snapshots[host].nodes if hosted.is_leased}
        for other in sorted(filter(None, busy - {settings.run.run})):
            yield Alert(f"Run {other} has a job on {host} now. The two will slow each other down.")
