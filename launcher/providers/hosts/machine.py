"""What a host has: its GPUs, its addresses and the ports that are taken."""

import re
from collections import Counter
from dataclasses import dataclass

from launcher.providers.hosts.ssh_access import Answer, ask
from launcher.remote.shell import Shell

GPU_NAMES = {
    "nvidia-smi": r"(?!WARNING|No devices)(.+)",
    "rocm-smi": r"card\d+,([^,]*)",
    "amd-smi": r"MARKET_NAME: *(.*)",
}
"""For each tool, in the order of preference, the line that it prints for a GPU."""
TIMED_OUT = ("124", "137")


@dataclass(frozen=True, kw_only=True)
class Machine:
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
    """If there are no GPUs although a tool for them is installed."""

    @property
    def type(self) -> str:
        return " + ".join(f"{count} x {name}" for name, count in Counter(self.gpus).items()) or "no GPU"


def examine(shell: Shell) -> Machine:
    answer = ask(shell, "examine")
    boot, home, server = ("".join(answer[word]) for word in ("boot", "home", "server"))
    address, _, port = server.partition(" ")
    interfaces = {own: interface for own, _, interface in (line.partition(" ") for line in answer["address"])}
    gpus, gpu_problem = _find_gpus(answer)
    return Machine(
        boot=boot,
        login=(boot, home, port),
        addresses=[own for own in dict.fromkeys([address, *interfaces]) if re.fullmatch(r"[\d.]+", own)],
        ssh_address=address,
        interfaces=interfaces,
        taken_ports={int(each) for each in answer["port"] if each.isdecimal()},
        gpus=gpus,
        gpu_problem=gpu_problem,
    )


def _find_gpus(answer: Answer) -> tuple[list[str], str | None]:
    problems = []
    for tool, pattern in GPU_NAMES.items():
        for exit_code in answer[f"{tool}-exit"]:
            lines = list(filter(None, answer[tool]))
            names = [found[1] or "GPU" for line in lines if (found := re.match(pattern, line))]
            if names and exit_code == "0":
                return names, None
            said = "no answer in time" if exit_code in TIMED_OUT else " ".join(lines[:2])[:200].rstrip(".")
            problems.append(f"{tool}: {said or f'no output, exit code {exit_code}'}")
    return [], "; ".join(problems) or None
