"""Probe a node: its hardware with payload/sampler.py, and its Python with the workload's probe."""

import json
import re
import shlex
from dataclasses import dataclass
from typing import Any

from launcher.errors import JobFailed
from launcher.telemetry.samples import hardware
from launcher.types import Failure, plural
from launcher.workloads.base import NodeFacts, Preparation


@dataclass(frozen=True, kw_only=True)
class NodeProbe:
    node: str
    kind: str
    address: str
    folder: str
    gpus: int
    preparation: Preparation

    @property
    def script(self) -> str:
        """The shell script to run on the node. It needs $job_python."""
        sampler = f"-I -S {shlex.quote(f'{self.folder}/sampler.py')} 2>/dev/null"
        commands = ['echo "launcher-home $HOME"', f'"$job_python" {sampler} || python3 {sampler} || :']
        if probe := self.preparation.probe:
            # The cache lies above the job folders, so that a node's GPUs are checked once and not for every job.
            program = [f"{self.folder}/{probe.program}", str(self.gpus), f"{self.folder}/../../gpus-seen"]
            commands.append(f'exec "$job_python" {shlex.join([*program, *probe.arguments])}')
        return "; ".join(commands)

    def facts(self, exit_code: int, stdout: bytes, stderr: str) -> NodeFacts:
        """Read the script's output. Raise JobFailed if the workload's probe failed or saw too few GPUs."""
        lines = tuple(line[:400] for line in stderr.splitlines() if line.strip())[-8:]
        if exit_code:
            message = (
                f"The Python environment of {self.node} does not work. "
                "Fix it, or choose another with --activate or --python."
            )
            raise JobFailed(Failure("fatal_environment_error", self.node, message, lines))
        reported = dict(re.findall(r"launcher-(home|hardware|probe) (.*)", stdout.decode(errors="replace")))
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
        described = json.loads(reported.get("hardware", "{}"))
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
        )
