"""Probe the listed hosts, and refuse a list or a machine that cannot serve the job. Nothing on them is changed."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from launcher.errors import LauncherError, PassphraseNeeded, Problems, SettingsError, command_hint
from launcher.providers.hosts.inventory import HostedNode, Inventory, take_inventory
from launcher.providers.hosts.machine import Machine, probe_machine
from launcher.providers.hosts.ssh_access import HostConnector
from launcher.remote.ssh.config import Destination
from launcher.settings.groups import Settings

PROBE_SECONDS = 90


@dataclass(frozen=True, kw_only=True)
class ProbedHosts:
    listed: Sequence[Destination]
    machines: dict[Destination, Machine]
    """The listed hosts that answered."""
    workers: dict[Destination, Machine]
    """Those among them that the workers take."""
    errors: dict[Destination, LauncherError]
    inventory: Inventory
    own_nodes: list[HostedNode]
    """The nodes that the run has already."""

    def existing(self, name: str, host: Destination) -> HostedNode | None:
        """Return the run's node of that name on that host, if it has one."""
        there = {hosted.node.id for hosted in self.inventory.snapshots[host].nodes}
        return next((own for own in self.own_nodes if own.node.name == name and own.node.id in there), None)


def probe_hosts(
    settings: Settings, connector: HostConnector, listed: Sequence[Destination], searched: Sequence[Destination]
) -> ProbedHosts:
    """Probe the `listed` hosts, and look for the run's nodes on the `searched` ones."""
    run = settings.run
    _check_list(connector, listed, run.num_workers)
    inventory = take_inventory(connector, searched)
    machines, errors = connector.run_on(listed, probe_machine, PROBE_SECONDS)
    return ProbedHosts(
        listed=listed,
        machines=machines,
        workers={host: machines[host] for host in listed[: run.num_workers] if host in machines},
        errors=errors | inventory.errors,
        inventory=inventory,
        own_nodes=[own for own in inventory.nodes.values() if (own.node.run, own.node.owner) == (run.run, run.owner)],
    )


def gpus_per_worker(settings: Settings, probed: ProbedHosts) -> int:
    """Return the smallest count. If a host is at fault, return a figure that lets `check_hosts` report the fault."""
    if not probed.workers or _gpu_problems(probed.workers, settings.task.device):
        return settings.task.num_gpus or 1
    return min(len(machine.gpus) for machine in probed.workers.values())


def check_hosts(settings: Settings, probed: ProbedHosts, hosts: Mapping[str, Destination], lead: str) -> None:
    """Raise all problems with putting these nodes, by name, on these hosts. `lead` is the job's first node."""
    used = list(dict.fromkeys(hosts.values()))
    problems = Problems(probed.errors[host] for host in used if host in probed.errors)
    raise_if_passphrase_needed(problems)
    answering = [host for host in used if host not in probed.errors]
    problems += _listed_twice(answering, lambda host: probed.machines[host].login)
    problems += _gpu_problems(probed.workers, settings.task.device)
    # The first node's lease decides whether the run is free, so that node must not move.
    earlier = [own.host for own in probed.own_nodes if own.node.name == lead]
    if earlier and hosts[lead] in answering and not probed.existing(lead, hosts[lead]):
        moved = f"Run {settings.run.run} has its {lead} on {earlier[0]}, not on {hosts[lead]}."
        terminate = command_hint("terminate", f"--run={settings.run.run}")
        advice = f"List that host first, pick another name with --run, or end the run: {terminate}"
        problems.append(SettingsError(f"{moved}\n{advice}"))
    problems.raise_all()


def raise_if_passphrase_needed(errors: Iterable[LauncherError]) -> None:
    """Raise that error alone, so that the command line can ask for the passphrase."""
    for error in errors:
        if isinstance(error, PassphraseNeeded):
            raise error


def duplicates(hosts: Iterable[Destination], key: Callable[[Destination], Hashable]) -> list[str]:
    """Return each group of hosts that have the same key, as text."""
    groups = defaultdict(list)
    for host in hosts:
        groups[key(host)].append(str(host))
    return [" and ".join(group) for group in groups.values() if len(group) > 1]


def _listed_twice(hosts: Iterable[Destination], key: Callable[[Destination], Hashable]) -> Problems:
    return Problems(
        SettingsError(f"A host is listed twice, as {group}. List it once: its one worker uses all its GPUs.")
        for group in duplicates(hosts, key)
    )


def _check_list(connector: HostConnector, listed: Sequence[Destination], workers: int) -> None:
    if not listed:
        raise SettingsError("Name the machines, as in --hosts=a,user@b:2222 or --hosts=FILE.")

    def socket_of(host: Destination) -> Hashable:
        endpoint = connector.endpoint(host)
        return endpoint.address.lower(), endpoint.port, endpoint.hops

    problems = _listed_twice(listed, socket_of)
    if len(listed) < workers:
        too_few = f"Each of the {workers} workers needs a host of its own, but --hosts has {len(listed)}."
        problems.append(SettingsError(f"{too_few}\nList more, or lower --num_workers."))
    problems.raise_all()


def _gpu_problems(workers: Mapping[Destination, Machine], device: str | None) -> list[SettingsError]:
    """Return why the job would fall back to the CPUs without being asked to."""
    if device == "cpu":
        return []
    problems = [
        f"The GPUs of {host} cannot be listed ({machine.gpu_problem}).\n"
        "Fix its driver, or measure the CPUs on purpose with --device=cpu."
        for host, machine in workers.items()
        if machine.gpu_problem
    ]
    without = ", ".join(str(host) for host, machine in workers.items() if not (machine.gpus or machine.gpu_problem))
    if without and (device == "gpu" or any(machine.gpus for machine in workers.values())):
        problems.append(
            f"No GPU was found on {without}: there is no nvidia-smi, rocm-smi or amd-smi.\n"
            "Workers take the first hosts, so list those with GPUs first, or measure the CPUs with --device=cpu."
        )
    return [SettingsError(problem) for problem in problems]
