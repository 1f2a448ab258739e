"""Probe a host for its GPUs, its addresses and the ports that are taken."""

import re
from collections import Counter
from dataclasses import dataclass

from launcher.providers.hosts.ssh_access import HostShell, run_host_script
from launcher.remote.ssh.config import Endpoint
from launcher.telemetry.gpu_list import list_gpus


@dataclass(frozen=True, kw_only=True)
class Machine:
    endpoint: Endpoint
    boot: str
    """Equal for hosts that are one machine."""
    login: tuple[str, ...]
    """Equal for hosts that are one login under two names."""
    addresses: list[str]
    """Its own IPv4 addresses, beginning with the one at which SSH arrived."""
    ssh_address: str
    """The address at which SSH arrived."""
    interfaces: dict[str, str]
    """For each IPv4 and IPv6 address, the name of its interface. Empty names if it has no tool that tells."""
    taken_ports: set[int]
    gpus: list[str]
    gpu_problem: str | None
    """Why there are no GPUs, although a tool for them is installed."""

    @property
    def type(self) -> str:
        return " + ".join(f"{count} x {name}" for name, count in Counter(self.gpus).items()) or "no GPU"


def probe_machine(shell: HostShell) -> Machine:
    answer = run_host_script(shell, "probe")
    boot = "".join(answer["boot"])
    address, _, port = "".join(answer["server"]).partition(" ")
    interfaces = {own: interface for own, _, interface in (line.partition(" ") for line in answer["address"])}
    gpus, gpu_problem = list_gpus(shell)
    return Machine(
        endpoint=shell.endpoint,
        boot=boot,
        login=(boot, "".join(answer["home"]), port),
        addresses=[own for own in dict.fromkeys([address, *interfaces]) if re.fullmatch(r"[\d.]+", own)],
        ssh_address=address,
        interfaces=interfaces,
        taken_ports={int(number) for number in answer["port"] if number.isdecimal()},
        gpus=[gpu.name or "GPU" for gpu in gpus],
        gpu_problem=gpu_problem,
    )
