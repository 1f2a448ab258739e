"""From the listed hosts to the nodes of a job, with every check that can come before a change."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone

from launcher.concurrency import in_parallel
from launcher.errors import PassphraseNeeded, Problems, SettingsError, command_hint
from launcher.events import Alert, Event, Note
from launcher.providers.base import ProviderPlan, node_names
from launcher.providers.hosts import exposure, layout, node_folders
from launcher.providers.hosts.addresses import peer_addresses
from launcher.providers.hosts.inventory import call_roll
from launcher.providers.hosts.machine import examine
from launcher.providers.hosts.node_folders import HostedNode
from launcher.providers.hosts.ssh_access import HostConnector
from launcher.remote.ssh.config import Destination
from launcher.settings.declaration import changed_settings
from launcher.settings.groups import Settings
from launcher.types import Node, Slot, plural

EXAMINE_SECONDS = 90
FOR_EC2 = ("ssh_from", "private_ip", "host_keys")


@dataclass(frozen=True)
class HostAssignment:
    wanted: list[HostedNode]
    """In the slots' order."""
    provider_plan: ProviderPlan


class HostsPreflight:
    """Creating one looks at the `listed` hosts, and for the run's nodes at all those `searched`."""

    def __init__(
        self, settings: Settings, reach: HostConnector, listed: Sequence[Destination], searched: Sequence[Destination]
    ) -> None:
        self._settings = settings
        self._reach = reach
        self._listed = listed
        self._check_list()
        self.roll = call_roll(reach, searched)
        self.machines, errors = reach.visit(listed, lambda _, shell: examine(shell), EXAMINE_SECONDS)
        self._errors = {**errors, **self.roll.errors}
        workers = listed[: settings.run.num_workers]
        self._workers = {host: self.machines[host] for host in workers if host in self.machines}
        ours = (settings.run.run, settings.run.owner)
        self._own = [each for each in self.roll.residents.values() if (each.node.run, each.node.owner) == ours]

    def gpus_per_worker(self) -> int:
        """If a worker's host is at fault, a figure that lets `seat` be the one to say so."""
        counts = [len(machine.gpus) for machine in self._workers.values()]
        is_at_fault = not counts or any(layout.gpu_problems(self._workers, self._settings.task))
        return self._settings.task.num_gpus or 1 if is_at_fault else min(counts)

    def placement(self, slots: Sequence[Slot]) -> HostAssignment:
        names = node_names(slots)
        hosts = layout.lay_out(names, self._listed)
        used = list(dict.fromkeys(hosts.values()))
        problems = Problems(self._errors[host] for host in used if host in self._errors)
        for error in problems:
            if isinstance(error, PassphraseNeeded):  # Alone, so that the command line asks for it.
                raise error
        machines = {host: self.machines[host] for host in used if host not in self._errors}
        problems += map(layout.listed_twice, layout.alike(machines, lambda host: machines[host].login))
        problems += layout.gpu_problems(self._workers, self._settings.task)
        with problems.noted():
            self._check_lead(names[0], hosts[names[0]])
        problems.raise_all()

        remarks = list(self._remarks(slots, hosts))
        addresses = peer_addresses(self._reach, machines, remarks.append)
        if any(slot.listens for slot in slots) and len({machine.boot for machine in machines.values()}) == 1:
            addresses = dict.fromkeys(machines, exposure.LOOPBACK)  # No other machine has to reach the servers.
        wanted = [self._resident(name, hosts[name], addresses[hosts[name]]) for name in names]
        ids = {each.node.id for each in wanted}
        reused = [each.node for each in wanted if each.node.id in self.roll.residents]
        spare = [each.node for each in self._own if each.node.id not in ids]
        return HostAssignment(wanted, ProviderPlan(slots=slots, reused=reused, spare=spare, remarks=remarks))

    def check_ports(self, slots: Sequence[Slot], seating: HostAssignment) -> list[Event]:
        """Refuse a job whose ports would be open to the internet. Return what the user should know about them."""
        addresses = {resident.host: str(resident.node.private_address) for resident in seating.wanted}
        if any(slot.listens for slot in slots):
            return self._check_servers(addresses)
        if not any(slot.may_listen for slot in slots) or self._settings.run.allow_open_ports:
            return []
        if not (exposed := self._exposed(dict.fromkeys(addresses))):
            return []
        if len(slots) > 1:
            raise exposure.refusal(exposed, is_confined=False)
        where = exposure.describe(exposed)
        return [Alert(f"Any port that the command opens, as torchrun does, may answer on a public address: {where}.")]

    def _check_servers(self, addresses: Mapping[Destination, str]) -> list[Event]:
        advice = f"Keep {exposure.PORTS} closed to all but the hosts themselves."
        if self._settings.run.allow_open_ports:
            return [Alert(f"TensorFlow's servers will listen on every interface and take orders from anyone. {advice}")]
        if set(addresses.values()) == {exposure.LOOPBACK}:
            return []
        problems = Problems()
        for host, address in addresses.items():
            with problems.noted():
                exposure.check_can_be_confined(host, self.machines[host], address)
        problems.raise_all()
        if exposed := self._exposed(addresses):
            raise exposure.refusal(exposed, is_confined=True)
        names = ", ".join(
            dict.fromkeys(self.machines[host].interfaces.get(own) or own for host, own in addresses.items())
        )
        return [Alert(f"TensorFlow's servers will answer only on {names}, but take orders from anyone there. {advice}")]

    def _exposed(self, tied_to: Mapping[Destination, str | None]) -> dict[Destination, list[str]]:
        def look(host: Destination) -> list[str]:
            return exposure.public_addresses(self.machines[host], self._reach.endpoint(host), tied_to[host])

        return {host: public for host, public in zip(tied_to, in_parallel(look, tied_to), strict=True) if public}

    def _check_list(self) -> None:
        listed, workers = self._listed, self._settings.run.num_workers
        if not listed:
            raise SettingsError("Name the machines, as in --hosts=a,user@b:2222 or --hosts=FILE.")

        def socket_of(host: Destination) -> tuple[object, ...]:
            endpoint = self._reach.endpoint(host)
            return endpoint.address.lower(), endpoint.port, endpoint.hops

        problems = Problems(map(layout.listed_twice, layout.alike(listed, socket_of)))
        if len(listed) < workers:
            problems.append(
                SettingsError(
                    f"Each of the {workers} workers needs a host of its own, but --hosts has {len(listed)}.\n"
                    "List more, or lower --num_workers."
                )
            )
        problems.raise_all()

    def _check_lead(self, name: str, host: Destination) -> None:
        """The first node's lease decides whether the run is free, so that node must not move."""
        leads = [each for each in self._own if each.node.name == name]
        if leads and host not in self._errors and not self._existing(name, host):
            run = self._settings.run.run
            raise SettingsError(
                f"Run {run} has its {name} on {leads[0].host}, not on {host}.\n"
                f"List that host first, pick another name with --run, or end the run: "
                f"{command_hint('terminate', f'--run={run}')}"
            )

    def _existing(self, name: str, host: Destination) -> HostedNode | None:
        there = {each.node.id for each in self.roll.censuses[host].residents}
        return next((each for each in self._own if each.node.name == name and each.node.id in there), None)

    def _resident(self, name: str, host: Destination, address: str) -> HostedNode:
        run, machine = self._settings.run, self.roll.censuses[host].machine
        node = Node(
            id=node_folders.new_id(run.run, run.owner, name, self.machines[host].login),
            provider="hosts",
            run=run.run,
            owner=run.owner,
            name=name,
            state="running",
            type=self.machines[host].type,
            launched=datetime.now(timezone.utc),
            public_address=self._reach.endpoint(host).address,
            private_address=address,
        )
        if existing := self._existing(name, host):
            # A name that moves back to an earlier host has to be the newest of its nodes again.
            is_newest = all(
                each.node.launched <= existing.node.launched for each in self._own if each.node.name == name
            )
            launched = existing.node.launched if is_newest else node.launched
            node = replace(node, id=existing.node.id, job=existing.node.job, launched=launched)
        return HostedNode(node, host, machine)

    def _remarks(self, slots: Sequence[Slot], hosts: dict[str, Destination]) -> Iterator[Event]:
        used = list(dict.fromkeys(hosts.values()))
        for host in used:
            names = ", ".join(name for name in hosts if hosts[name] == host)
            yield Note(f"  {host} ({self.machines[host].type}): {names}")
        if unused := [host for host in self._listed if host not in used]:
            names = ", ".join(f"{host}{' (out of reach)' * (host in self._errors)}" for host in unused)
            yield Note(f"Not used: {names}. To use {plural(len(unused), 'more host')}, raise --num_workers.")
        if ignored := [name for name in changed_settings(self._settings.access) if name in FOR_EC2]:
            yield Note(f"Ignored, because they are for EC2: {', '.join(ignored)}")
        yield from layout.unevenness(self._workers, max(slot.gpus for slot in slots))
        for group in layout.alike(used, lambda host: self.machines[host].boot):
            yield Alert(f"{group} are one machine. Their tasks share its cores and GPUs.")
        for host in used:
            busy = {each.node.run for each in self.roll.censuses[host].residents if each.is_leased}
            for other in sorted(filter(None, busy - {self._settings.run.run})):
                yield Alert(f"Run {other} has a job on {host} now. The two will slow each other down.")
