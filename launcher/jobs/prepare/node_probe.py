"""Probe a node: its hardware with payload/hardware.py, and its Python with the workload's probe."""

import ast
import json
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from launcher.errors import JobFailed
from launcher.telemetry.gpu_queries import LIST_GPUS, read_listing
from launcher.telemetry.gpu_tools import GPU_VARIABLES, Gpu, chosen_gpus, parse_gpus
from launcher.telemetry.samples import hardware
from launcher.types import Failure, plural
from launcher.workloads.base import NodeFacts, Preparation

# This keeps the first COUNT of the GPUs that the job's environment allows, for the workload's probe and the tasks.
LIMIT_GPUS = """
[ -n "${{CUDA_VISIBLE_DEVICES+set}}${{HIP_VISIBLE_DEVICES+set}}" ] || export CUDA_VISIBLE_DEVICES={numbers}
for name in {variables}; do
  allowed=$(printenv "$name") || continue
  allowed=$(echo "$allowed" | cut -d, -f 1-{count})
  export "$name=$allowed"
  echo "launcher-$name $allowed"
done"""
PCI_DEVICES = "/sys/bus/pci/devices"
# A working driver may come without its tools, so only a card of NVIDIA or AMD that has no device file proves a fault.
CHECK_DRIVER = """
if grep -qsE '0x(10de|1002)' {pci_devices}/*/vendor && [ ! -e /dev/nvidiactl ] && [ ! -e /dev/kfd ]; then
  echo launcher-no-driver
fi
echo launcher-listing
{list_gpus} || :"""


@dataclass(frozen=True, kw_only=True)
class NodeProbe:
    node: str
    kind: str
    address: str
    folder: str
    gpus: int
    preparation: Preparation
    in_environment: Callable[[str], str] = lambda command: command
    """Returns shell text that runs a command where the workload's Python is."""

    @property
    def script(self) -> str:
        """The shell script to run on the node. It needs $job_python."""
        folder = shlex.quote(self.folder)
        describe = f". {folder}/hardware.sh && describe_hardware {folder} {'gpus' if self.gpus else ''}"
        commands = ['echo "launcher-home $HOME"', describe]
        if self.gpus:
            numbers = ",".join(map(str, range(self.gpus)))
            commands.append(LIMIT_GPUS.format(count=self.gpus, numbers=numbers, variables=" ".join(GPU_VARIABLES)))
        if probe := self.preparation.probe:
            # The cache lies above the job folders, so that a node's GPUs are checked once and not for every job.
            program = [f"{self.folder}/{probe.program}", str(self.gpus), f"{self.folder}/../../gpus-seen"]
            commands.append(self.in_environment(f'exec "$job_python" {shlex.join([*program, *probe.arguments])}'))
        elif self.gpus:
            commands.append(CHECK_DRIVER.format(pci_devices=shlex.quote(PCI_DEVICES), list_gpus=LIST_GPUS))
        return "\n".join(commands)

    def facts(self, exit_code: int, stdout: bytes, stderr: str) -> NodeFacts:
        """Read the script's output. Raise JobFailed if the workload's probe failed or saw too few GPUs."""
        lines = tuple(line[:400] for line in stderr.splitlines() if line.strip())[-8:]
        if exit_code:
            message = (
                f"The Python environment of {self.node} does not work. "
                "Fix it, or choose another with --activate or --python."
            )
            raise JobFailed(Failure("fatal_environment_error", self.node, message, lines))
        stdout, _, listing = stdout.partition(b"launcher-listing\n")
        self._check_driver(listing, is_missing=b"launcher-no-driver" in stdout)
        reported = dict(re.findall(r"launcher-(home|hardware|probe|\w+_DEVICES) (.*)", stdout.decode(errors="replace")))
        gpu_variables = {name: reported[name] for name in GPU_VARIABLES if name in reported}
        described = ast.literal_eval(reported.get("hardware") or "{}")
        self._check_choice(gpu_variables, parse_gpus(described.get("gpus")))
        found: dict[str, Any] = {"python": "python", "versions": {}}
        if probe := self.preparation.probe:
            found = json.loads(reported["probe"])
            if found["gpus"] < self.gpus:
                message = (
                    f"{probe.framework} sees {found['gpus']} of the {plural(self.gpus, 'GPU')} that {self.node} "
                    f"({self.kind}) should have, and would silently measure the CPU: {found['gpu_problem']}.\n"
                    f"Fix the environment of {found['python']}, or measure the CPU on purpose with --device=cpu."
                )
                raise JobFailed(Failure("fatal_environment_error", self.node, message, lines))
        machine = hardware(described, self.gpus) if described else {}
        versions = {**found["versions"], "benchmark": found.get("commit") or self.preparation.revision}
        return NodeFacts(
            address=self.address,
            home=reported["home"],
            folder=self.folder,
            python=found["python"],
            plain_python=described.get("python"),
            versions={name: value for name, value in {**versions, "driver": machine.get("driver")}.items() if value},
            hardware=machine,
            gpu_variables=gpu_variables,
        )

    def _check_driver(self, listing: bytes, *, is_missing: bool) -> None:
        """Raise JobFailed if the GPUs have no working driver, without which most programs take the CPU."""
        listed, problem = read_listing(listing)
        if problem or (is_missing and not listed):
            why = f"cannot list its GPUs ({problem})" if problem else "has a GPU but no driver that the job can reach"
            fix = "Choose the GPUs' --runtime_class" if self.kind == "pod" and not problem else "Fix its driver"
            message = (
                f"{self.node} ({self.kind}) {why}, so the job might silently run on the CPU.\n"
                f"{fix}, or use the CPU on purpose with --device=cpu."
            )
            raise JobFailed(Failure("fatal_environment_error", self.node, message))

    def _check_choice(self, gpu_variables: Mapping[str, str], listed: Sequence[Gpu]) -> None:
        """Raise JobFailed if the node lacks or hides GPUs that the job would count as its own."""
        if not (choice := chosen_gpus(gpu_variables)):
            return
        if lacking := _lacking(choice.gpus, listed):
            numbers = ", ".join(str(gpu.number) for gpu in listed)
            message = (
                f"The job is to use {lacking} of {self.node}, which lists only {numbers}.\n"
                f"Check {choice.variable} and --num_gpus, or replace the node if a GPU has failed."
            )
            raise JobFailed(Failure("fatal_environment_error", self.node, message))
        if len(choice.gpus) < self.gpus:
            fewer = f"--num_gpus={len(choice.gpus)}" if choice.gpus else "--device=cpu"
            message = (
                f"On {self.node}, {choice.variable} is '{gpu_variables[choice.variable]}', which leaves the job "
                f"{len(choice.gpus)} of the {plural(self.gpus, 'GPU')} that it should have.\n"
                f"Unset it in the node's environment or in --activate, or pass {fewer}."
            )
            raise JobFailed(Failure("fatal_environment_error", self.node, message))


def _lacking(chosen: Sequence[str], listed: Sequence[Gpu]) -> str | None:
    """Name what is chosen and not listed. The list shows nothing if it is empty, or if it hides MIG slices."""
    if not listed or any(gpu.is_split for gpu in listed):
        return None
    for name in chosen:
        if name.isdecimal() and int(name) > max(gpu.number for gpu in listed):
            return f"GPU {name}"
        if name.startswith("GPU-") and all(gpu.uuid and not gpu.uuid.startswith(name) for gpu in listed):
            return name
    return plural(len(chosen), "GPU") if len(chosen) > len(listed) else None
