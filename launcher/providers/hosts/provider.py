"""The Provider for machines that the user already has."""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from pathlib import Path

from launcher.concurrency import Interrupt, in_parallel
from launcher.errors import CloudError, LauncherError, NodeError, NodeLost, Problems, SettingsError, command_hint
from launcher.events import Alert, Listener, Phase
from launcher.providers.base import UNREACHABLE, Acquired, Provider, ProviderPlan, TaskNetwork, reporting_created
from launcher.providers.hosts import inventory, task_ports
from launcher.providers.hosts.host_list import listed_hosts
from launcher.providers.hosts.inventory import ANSWER_SECONDS, HostedNode
from launcher.providers.hosts.preflight import HostsPlan, ProbedHosts, probe_hosts, raise_if_passphrase_needed
from launcher.providers.hosts.ssh_access import HostConnector, HostShell, refuse_ssm
from launcher.remote.job_folder import JobFolder, cancel_jobs
from launcher.remote.shell import NoShell, Shell
from launcher.remote.ssh.config import Destination
from launcher.settings.groups import Settings
from launcher.settings.volumes import check_machine_volumes
from launcher.state.locations import Location, forget_location, saved_locations
from launcher.types import Node, Slot

MOST_HOSTS_NAMED = 4
RELEASE_SECONDS = 60


class HostsProvider(Provider):
    def __init__(self, settings: Settings, report: Listener, interrupt: Interrupt, began: datetime) -> None:
        super().__init__(settings, report, interrupt, began)
        self._connector = HostConnector(settings.access, settings.job.start_timeout, report)
        self._seen: dict[str, HostedNode] = {}
        """Every node that this provider has seen, by id, since a Node does not say which host it is on."""
        self._probed: ProbedHosts | None = None

    def location(self) -> Location:
        access = self._settings.access
        settings = {
            "provider": "hosts",
            "owner": self.owner,
            "hosts": [f"ssh://{host}" for host in self._searched(self.run)],  # This form is never taken for a file.
            "jump_host": access.jump_host,
            "proxy_command": access.proxy_command,
            "ssh_key_path": access.ssh_key_path and str(Path(access.ssh_key_path).expanduser().absolute()),
        }
        names = ", ".join(map(str, self._listed[:MOST_HOSTS_NAMED])) or "your own machines, of which --hosts names none"
        if len(self._listed) > MOST_HOSTS_NAMED:
            names += f" and {len(self._listed) - MOST_HOSTS_NAMED} more"
        route = (*self._listed, access.jump_host, access.proxy_command, access.ssh_key_path)
        return Location(description=f"on {names}", settings=settings, route=route)

    def gpus_per_worker(self) -> int:
        return self._probe().gpus_per_worker()

    def plan(self, slots: Sequence[Slot]) -> HostsPlan:
        check_machine_volumes(self._settings, ["host"], "--provider=hosts")
        probed = self._probe()
        plan = probed.plan(self._connector, slots)
        addresses = {hosted.host: str(hosted.node.private_address) for hosted in plan.wanted}
        alerts = task_ports.check_ports(slots, probed.machines, addresses, self._settings.run.allow_open_ports)
        return replace(plan, remarks=[*plan.remarks, *alerts])

    def acquire(self, plan: ProviderPlan, job: str | None, kept: Sequence[Node]) -> Acquired:
        if kept and (losses := self.losses(kept)):
            raise next(iter(losses.values()))
        if not isinstance(plan, HostsPlan):  # A job that was taken over has only its slots.
            plan = self._probe().plan(self._connector, plan.slots)
        wanted = plan.wanted
        self._seen.update({hosted.node.id: hosted for hosted in wanted})
        old_ids = {node.id for node in [*plan.reused, *kept]}
        created: list[Node] = []

        def register(shell: HostShell) -> None:
            for hosted in wanted:
                if hosted.host == shell.host:
                    inventory.register(shell, hosted)
                    if hosted.node.id not in old_ids:
                        created.append(hosted.node)

        with reporting_created(created.copy):
            _, errors = self._connector.run_on((hosted.host for hosted in wanted), register, ANSWER_SECONDS)
            Problems(errors.values()).raise_all()
        return Acquired([hosted.node for hosted in wanted], created)

    def wake(self, nodes: Sequence[Node]) -> list[Node]:
        """Return the nodes, or raise if one of the job's cannot be reached: a takeover would count it as lost."""
        cancel = command_hint("cancel", self.run)
        advice = f"If it is gone for good, this stops the rest and fetches its logs: {cancel}"
        if names := ", ".join(node.name for node in nodes if node.state == UNREACHABLE):
            raise NodeError(f"Unreachable: {names}. The job is left as it is; try again later.\n{advice}")
        if nodes and (missing := self._missing_node(nodes[0])):
            raise NodeError(
                f"The job's {missing}, was not found {self.location()}. "
                f"The job is left as it is; name all its machines with --hosts.\n{advice}"
            )
        for node in nodes:
            with suppress(SettingsError):  # A read-only home must not block `terminate`.
                inventory.remember(self._seen[node.id])
        return list(nodes)

    def nodes(self, *, run: str | None = None, key_name: str | None = None) -> list[Node]:
        """Return the nodes. If a host does not answer, warn once and list its nodes from this computer's copies."""
        if key_name:
            return []
        failed_before = set(self._connector.failures)
        found = inventory.take_inventory(self._connector, self._searched(run))
        nodes = [hosted.node for hosted in found.nodes.values() if run in (None, hosted.node.run)]
        if run and not (self._seen or self._probed):  # The run is still being looked for, so no job is disturbed.
            raise_if_passphrase_needed(found.errors.values())
            if not (nodes or any(saved["provider"] == "hosts" for saved in saved_locations(run, Problems()))):
                Problems(found.errors.values()).raise_all()  # "No such run" would be a guess.
        self._seen.update(found.nodes)
        for message in dict.fromkeys(str(error) for host, error in found.errors.items() if host not in failed_before):
            self._report(Alert(message))
        return nodes

    def release(self, nodes: Sequence[Node]) -> None:
        """Stop our processes and remove our folders. An unreachable node is forgotten, or its run could never end."""
        hosts = {node.id: host for node in nodes if (host := self._host_of(node))}
        nodes = [node for node in nodes if node.id in hosts]
        _, errors = self._connector.run_on(hosts.values(), HostShell.connect, ANSWER_SECONDS)
        problems = Problems()

        def clear(shell: Shell) -> None:
            with problems.noted():
                cancel_jobs([shell])
                inventory.remove(shell)

        with ExitStack() as stack:
            shells = [
                stack.enter_context(closing(self._connector.shell(node, hosts[node.id], Interrupt())))
                for node in nodes
                if hosts[node.id] not in errors
            ]
            try:
                with suppress(LauncherError):  # Together first, so that no supervisor retries. `clear` reports errors.
                    in_parallel(cancel_jobs, [shells], timeout=RELEASE_SECONDS)
                in_parallel(clear, shells, timeout=RELEASE_SECONDS)
            except TimeoutError:
                problems.append(NodeError(f"A host stopped answering. {self.how_to_end(nodes)}"))
        if unreachable := [node for node in nodes if hosts[node.id] in errors]:
            problems.append(self._abandon(unreachable))
        problems.raise_all(CloudError)

    def shell(self, node: Node, gpus: int = 0) -> Shell:
        if not (host := self._host_of(node)):
            return NoShell(node, NodeLost(f"{node.name} is gone."))
        return self._connector.shell(node, host, self._interrupt)

    def task_network(self, plan: ProviderPlan) -> AbstractContextManager[TaskNetwork]:
        def is_port_free(port: int) -> bool:
            # A takeover probes the hosts only if it has to acquire nodes.
            return not (self._probed and any(port in machine.taken_ports for machine in self._probed.machines.values()))

        confines = not self._settings.run.allow_open_ports
        return nullcontext(TaskNetwork(confines_servers=confines, is_port_free=is_port_free))

    @cached_property
    def _listed(self) -> list[Destination]:
        return listed_hosts(self._settings)

    def _searched(self, run: str | None) -> list[Destination]:
        """Return the listed hosts and those where an earlier launch put the run, so that a new list hides no node."""
        earlier = [hosted.host for hosted in inventory.remembered() if hosted.node.run == run]
        return list(dict.fromkeys(self._listed + earlier))

    def _probe(self) -> ProbedHosts:
        """Probe the hosts once, although both `gpus_per_worker` and `plan` need the answer."""
        if not self._probed:
            refuse_ssm(self._settings.access)
            self._report(Phase("Looking at the hosts"))
            self._probed = probe_hosts(self._settings, self._connector, self._listed, self._searched(self.run))
            self._seen.update(self._probed.inventory.nodes)
        return self._probed

    def _host_of(self, node: Node) -> Destination | None:
        """Return a node's host, also if another provider object found the node, or None if it has been released."""
        if node.id not in self._seen:
            self._seen = {hosted.node.id: hosted for hosted in inventory.remembered()} | self._seen
        return self._seen[node.id].host if node.id in self._seen else None

    def _missing_node(self, lead: Node) -> str | None:
        """Describe a node of the job that is running on `lead`, if no searched host has that node."""
        with closing(self.shell(lead)) as shell, suppress(ValueError, KeyError, TypeError):
            record, outcome = JobFolder(shell, "").describe()
            job = json.loads(record)
            for node in job["nodes"]:
                if job["status"] == "running" and not outcome and node["id"] not in self._seen:
                    return f"{node['name']}, at {node['public_address']}"
        return None

    def _abandon(self, nodes: Sequence[Node]) -> NodeError:
        """Forget unreachable nodes, and return the error that tells how to clear them later."""
        run = str(nodes[0].run)
        location = self.location()
        for node in nodes:
            inventory.forget(node)
        if not any(hosted.node.run == run for hosted in inventory.remembered()):
            forget_location(run, location)
        hosts = ",".join(dict.fromkeys(str(self._seen[node.id].host) for node in nodes))
        route = ("jump_host", "proxy_command", "ssh_key_path")
        flags = [f"--{name}={value}" for name in route if (value := location.settings[name])]
        terminate = command_hint("terminate", f"--run={run}", f"--hosts={hosts}", *flags, f"--owner={nodes[0].owner}")
        return NodeError(
            f"{hosts} could not be reached, so the folders and any tasks of {', '.join(node.name for node in nodes)} "
            f"are still there. This computer has now forgotten them.\nTo clear them later: {terminate}"
        )
