"""The Provider for machines that the user already has."""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from pathlib import Path

from launcher.concurrency import Interrupt, in_parallel
from launcher.errors import (
    CloudError,
    LauncherError,
    NodeError,
    NodeLost,
    PassphraseNeeded,
    Problems,
    SettingsError,
    command_hint,
)
from launcher.events import Alert, Listener, Phase
from launcher.providers.base import UNREACHABLE, Acquired, Provider, ProviderPlan, TaskNetwork, reporting_created
from launcher.providers.hosts import node_folders
from launcher.providers.hosts.host_list import as_setting, listed_hosts
from launcher.providers.hosts.inventory import CENSUS_SECONDS, call_roll
from launcher.providers.hosts.node_folders import HostedNode
from launcher.providers.hosts.preflight import HostAssignment, HostsPreflight
from launcher.providers.hosts.ssh_access import HostConnector
from launcher.remote.job_folder import JobFolder, cancel_jobs
from launcher.remote.shell import NoShell, Shell
from launcher.remote.ssh.config import Destination
from launcher.settings.groups import Settings
from launcher.state.locations import Location, forget_location, saved_locations
from launcher.types import Node, Slot

MOST_HOSTS_NAMED = 4
RELEASE_SECONDS = 60


class HostsProvider(Provider):
    def __init__(self, settings: Settings, report: Listener, interrupt: Interrupt, began: datetime) -> None:
        super().__init__(settings, report, interrupt, began)
        self._reach = HostConnector(settings.access, settings.job.start_timeout, report)
        self._residents: dict[str, HostedNode] = {}
        self._seating: HostAssignment | None = None
        self._has_listed = False
        self._told: set[Destination] = set()

    def _describe_hosts(self) -> str:
        if not self._listed:
            return "on your own machines, of which --hosts names none"
        more = len(self._listed) - MOST_HOSTS_NAMED
        return f"on {', '.join(map(str, self._listed[:MOST_HOSTS_NAMED]))}{f' and {more} more' * (more > 0)}"

    def location(self) -> Location:
        access = self._settings.access
        settings = {
            "provider": "hosts",
            "owner": self.owner,
            "hosts": [as_setting(host) for host in self._searched(self.run)],
            "jump_host": access.jump_host,
            "ssh_key_path": access.ssh_key_path and str(Path(access.ssh_key_path).expanduser().absolute()),
        }
        route = (*self._listed, access.jump_host, access.ssh_key_path)
        return Location(description=self._describe_hosts(), settings=settings, route=route)

    def gpus_per_worker(self) -> int:
        return self._checks.gpus_per_worker()

    def plan(self, slots: Sequence[Slot]) -> ProviderPlan:
        seating = self._placement(slots)
        return replace(
            seating.provider_plan,
            remarks=[*seating.provider_plan.remarks, *self._checks.check_ports(slots, seating)],
        )

    def acquire(self, plan: ProviderPlan, job: str | None, kept: Sequence[Node]) -> Acquired:
        slots = plan.slots
        for loss in self.losses(kept).values() if kept else ():
            raise loss
        seating = self._seating or self._placement(slots)
        wanted, reused = seating.wanted, seating.provider_plan.reused
        created: list[Node] = []

        def register(host: Destination, shell: Shell) -> None:
            for each in (each for each in wanted if each.host == host):
                node_folders.register(shell, each)
                if each.node not in (*reused, *kept):
                    created.append(each.node)

        with reporting_created(created.copy):
            _, errors = self._reach.visit((each.host for each in wanted), register, CENSUS_SECONDS)
            Problems(errors.values()).raise_all()
        return Acquired([each.node for each in wanted], created)

    def wake(self, nodes: Sequence[Node]) -> list[Node]:
        """A job must not be taken over with a part out of sight, because that part would count as lost."""
        run = self.run
        way_out = f"If it is gone for good, this stops the rest and fetches its logs: {command_hint('cancel', run)}"
        if names := ", ".join(node.name for node in nodes if node.state == UNREACHABLE):
            raise NodeError(f"Out of reach: {names}. The job is left as it is; try again later.\n{way_out}")
        for node in nodes[:1]:
            with closing(self.shell(node)) as shell, suppress(ValueError, KeyError, TypeError):
                job = json.loads(JobFolder(shell, "").describe())
                for each in job["nodes"] if job["status"] == "running" else ():
                    if each["id"] not in self._residents:
                        raise NodeError(
                            f"The job's {each['name']}, at {each['public_address']}, was not found {self.location()}. "
                            f"The job is left as it is; name all its machines with --hosts.\n{way_out}"
                        )
        for node in nodes:
            with suppress(SettingsError):  # A read-only home must not block `terminate`.
                node_folders.remember(self._residents[node.id])
        return list(nodes)

    def nodes(self, *, run: str | None = None, key_name: str | None = None) -> list[Node]:
        """A host that cannot be asked is warned of, and its nodes are listed from memory."""
        roll = call_roll(self._reach, [] if key_name else self._searched(run))
        self._residents.update(roll.residents)
        nodes = [each.node for each in roll.residents.values() if run in (None, each.node.run)]
        if run and not self._has_listed:
            for error in roll.errors.values():
                if isinstance(error, PassphraseNeeded):
                    raise error
            if not (nodes or any(place["provider"] == "hosts" for place in saved_locations(run, Problems()))):
                Problems(roll.errors.values()).raise_all()  # "No such run" would be a guess.
        self._has_listed = True
        for message in dict.fromkeys(str(error) for host, error in roll.errors.items() if host not in self._told):
            self._report(Alert(message))
        self._told.update(roll.errors)
        return nodes

    def release(self, nodes: Sequence[Node]) -> None:
        """Stop our processes and remove our folders. A node out of reach is forgotten, or its run could never end."""
        hosts = {node.id: host for node in nodes if (host := self._host_of(node))}
        nodes = [node for node in nodes if node.id in hosts]
        _, errors = self._reach.visit(hosts.values(), lambda _, shell: shell.connect(), CENSUS_SECONDS)
        problems = Problems()

        def clear(shell: Shell) -> None:
            with problems.noted():
                cancel_jobs([shell])
                node_folders.remove(shell)
                node_folders.forget(shell.node)

        with ExitStack() as stack:
            shells = [
                stack.enter_context(closing(self._reach.shell(node, hosts[node.id], Interrupt())))
                for node in nodes
                if hosts[node.id] not in errors
            ]
            try:
                with suppress(LauncherError):  # Together first, so that no supervisor retries. `clear` tells of errors.
                    in_parallel(cancel_jobs, [shells], timeout=RELEASE_SECONDS)
                in_parallel(clear, shells, timeout=RELEASE_SECONDS)
            except TimeoutError:
                problems.append(NodeError(f"A host stopped answering. {self.how_to_end(nodes)}"))
        if stranded := [node for node in nodes if hosts[node.id] in errors]:
            problems.append(self._abandon(stranded))
        problems.raise_all(CloudError)

    def shell(self, node: Node, gpus: int = 0) -> Shell:
        if not (host := self._host_of(node)):
            return NoShell(node, NodeLost(f"{node.name} is gone."))
        return self._reach.shell(node, host, self._interrupt)

    def task_network(self, plan: ProviderPlan) -> AbstractContextManager[TaskNetwork]:
        confines = not self._settings.run.allow_open_ports
        return nullcontext(TaskNetwork(confines_servers=confines, is_port_free=self._is_port_free))

    def _is_port_free(self, port: int) -> bool:
        """As it was at the start of the launch."""
        return not (self._seating and any(port in each.taken_ports for each in self._checks.machines.values()))

    @cached_property
    def _listed(self) -> list[Destination]:
        return listed_hosts(self._settings)

    @cached_property
    def _checks(self) -> HostsPreflight:
        self._report(Phase("Looking at the hosts"))
        self._has_listed = True
        checks = HostsPreflight(self._settings, self._reach, self._listed, self._searched(self.run))
        self._told.update(checks.roll.errors)
        return checks

    def _placement(self, slots: Sequence[Slot]) -> HostAssignment:
        self._seating = self._checks.placement(slots)
        self._residents.update(self._checks.roll.residents)
        self._residents.update((resident.node.id, resident) for resident in self._seating.wanted)
        return self._seating

    def _host_of(self, node: Node) -> Destination | None:
        """Also of a node that another provider object found. None if it has been released since."""
        if node.id not in self._residents:
            self._residents = {**{each.node.id: each for each in node_folders.remembered()}, **self._residents}
        return self._residents[node.id].host if node.id in self._residents else None

    def _searched(self, run: str | None) -> list[Destination]:
        """Also where an earlier launch put the run, so that a new list hides no node."""
        earlier = (each.host for each in node_folders.remembered() if each.node.run == run)
        return list(dict.fromkeys([*self._listed, *earlier]))

    def _abandon(self, nodes: Sequence[Node]) -> NodeError:
        run, place = str(nodes[0].run), self.location()
        for node in nodes:
            node_folders.forget(node)
        if not any(each.node.run == run for each in node_folders.remembered()):
            forget_location(run, place)
        hosts = ",".join(dict.fromkeys(str(self._residents[node.id].host) for node in nodes))
        flags = [f"--{name}={place.settings[name]}" for name in ("jump_host", "ssh_key_path") if place.settings[name]]
        flags.append(f"--owner={nodes[0].owner}")
        return NodeError(
            f"{hosts} could not be reached, so the folders and any tasks of {', '.join(node.name for node in nodes)} "
            "are still there. This computer has now forgotten them.\n"
            f"To clear them later: {command_hint('terminate', f'--run={run}', f'--hosts={hosts}', *flags)}"
        )
