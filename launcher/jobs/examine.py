"""A look at a node: its hardware through payload/sampler.py, and its Python through payload/probe.py."""

import json
import re
import shlex
from dataclasses import replace
from typing import Any

from launcher.core import Failure, plural
from launcher.errors import JobFailed
from launcher.planning.plans import Plan, task_environment
from launcher.records.telemetry import hardware
from launcher.remote.lease import Lease
from launcher.remote.shell import Completed
from launcher.waiting import in_parallel
from launcher.workloads.base import NodeFacts, Preparation


def examine(plan: Plan, preparation: Preparation, lease: Lease) -> NodeFacts:
    """If the workload needs Python, raises unless that runs and TensorFlow sees the GPUs that the job needs."""
    node = lease.folder.shell.node
    gpus = sum(slot.gpus for slot in plan.workload.slots if slot.node == node.name)
    sampler = f"-I -S {shlex.quote(f'{lease.path}/sampler.py')} 2>/dev/null"
    commands = [f'"$job_python" {sampler} || python3 {sampler} || :']
    if preparation.needs_python:
        # The memo lies above the job folders, so that a node's GPUs are checked once and not for every job.
        arguments = [f"{lease.path}/probe.py", str(gpus), f"{lease.path}/../../gpus-seen"]
        arguments += [preparation.mending.folder] if preparation.mending else []
        commands.append(f'exec "$job_python" {shlex.join(arguments)}')
    environment = replace(task_environment(plan), may_be_missing=not preparation.needs_python)
    script = f'echo "launcher-home $HOME"\n{environment.script("; ".join(commands), {})}'
    try:
        (done,) = in_parallel(lease.folder.run, [script], timeout=plan.settings.job.start_timeout)
    except TimeoutError:
        done = Completed(1, b"", f"It gave no answer within {plan.settings.job.start_timeout:g} s (--start_timeout).")
    lines = tuple(line[:400] for line in done.stderr.splitlines() if line.strip())[-8:]
    if done.exit_code:
        message = (
            f"The Python environment of {node.name} does not work. "
            "Mend it, or choose another with --activate or --python."
        )
        raise JobFailed(Failure("fatal_environment_error", node.name, message, lines))
    said = dict(re.findall(r"launcher-(home|hardware|probe) (.*)", done.stdout.decode(errors="replace")))
    found: dict[str, Any] = {"python": "python", "versions": {}}
    if preparation.needs_python:
        found = json.loads(said["probe"])
        if found["gpus"] < gpus:
            message = (
                f"TensorFlow sees {found['gpus']} of the {plural(gpus, 'GPU')} that {node.name} ({node.type}) should "
                f"have, and would silently measure the CPU: {found['gpu_problem']}.\n"
                f"Mend the environment of {found['python']}, or measure the CPU on purpose with --device=cpu."
            )
            raise JobFailed(Failure("fatal_environment_error", node.name, message, lines))
    described = json.loads(said.get("hardware", "{}"))
    machine = hardware(described, gpus) if described else {}
    if baseline := plan.offer.baseline_gbit.get(node.type):
        machine["baseline_gbit"] = baseline
    versions = {**found["versions"], "benchmark": found.get("commit") or preparation.revision}
    return NodeFacts(
        address=str(node.private_address),
        home=said["home"],
        folder=lease.path,
        python=found["python"],
        plain_python=described.get("python"),
        versions={name: value for name, value in {**versions, "driver": machine.get("driver")}.items() if value},
        hardware=machine,
    )
