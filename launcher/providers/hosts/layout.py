"""Which node goes on which host, and what the user should know about that choice."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, cycle

from launcher.errors import SettingsError
from launcher.events import Alert
from launcher.providers.hosts.machine import Machine
from launcher.remote.ssh.config import Destination
from launcher.settings.groups import TaskSettings
from launcher.types import plural, split_name


def lay_out(names: Sequence[str], hosts: Sequence[Destination]) -> dict[str, Destination]:
    """Workers take the hosts in order. Other nodes take the rest, and then join the workers in turn."""
    workers = sorted((name for name in names if split_name(name)[0] == "worker"), key=split_name)
    others = [name for name in names if name not in workers]
    return dict(zip([*workers, *others], chain(hosts, cycle(hosts[: len(workers)])), strict=False))


def alike(hosts: Iterable[Destination], key: Callable[[Destination], Hashable]) -> list[str]:
    """Each group of hosts that have the same key, as text."""
    groups = defaultdict(list)
    for host in hosts:
        groups[key(host)].append(str(host))
    return [" and ".join(group) for group in groups.values() if len(group) > 1]


def listed_twice(group: str) -> SettingsError:
    return SettingsError(f"A host is listed twice, as {group}. List it once: its one worker uses all its GPUs.")


def gpu_problems(workers: Mapping[Destination, Machine], benchmark: TaskSettings) -> Iterator[SettingsError]:
    """A job must never fall back to the CPUs unasked."""
    if benchmark.device == "cpu":
        return
    for host, machine in workers.items():
        if machine.gpu_problem:
            yield SettingsError(
                f"The GPUs of {host} cannot be listed ({machine.gpu_problem}).\n"
                "Mend its driver, or measure the CPUs on purpose with --device=cpu."
            )
    without = ", ".join(str(host) for host, machine in workers.items() if not (machine.gpus or machine.gpu_problem))
    if without and (benchmark.device == "gpu" or any(machine.gpus for machine in workers.values())):
        yield SettingsError(
            f"No GPU was found on {without}: there is no nvidia-smi, rocm-smi or amd-smi.\n"
            "Workers take the first hosts, so list those with GPUs first, or measure the CPUs with --device=cpu."
        )


def unevenness(workers: Mapping[Destination, Machine], gpus_used: int) -> Iterator[Alert]:
    if gpus_used and len({machine.type for machine in workers.values()}) > 1:
        kinds = "; ".join(f"{host}: {machine.type}" for host, machine in workers.items())
        yield Alert(
            f"The workers' GPUs differ ({kinds}). "
            f"Each uses {plural(gpus_used, 'GPU')}, and in synchronous training the slowest sets the pace."
        )
