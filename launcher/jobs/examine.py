"""A look at a node's Python, through payload/probe.py."""

import json
import shlex
from typing import Any

from launcher.core import Failure, plural
from launcher.errors import JobFailed
from launcher.planning.plans import Plan, task_environment
from launcher.remote.lease import Lease
from launcher.remote.shell import Completed
from launcher.waiting import in_parallel


def examine_python(plan: Plan, lease: Lease) -> dict[str, Any]:
    """What the probe found. Raises unless Python runs, and TensorFlow sees the GPUs that the job needs."""
    node = lease.folder.shell.node
    gpus = sum(slot.gpus for slot in plan.workload.slots if slot.node == node.name)
    # The memo lies above the job folders, so that a node's GPUs are checked once and not for every job.
    arguments = shlex.join([f"{lease.path}/probe.py", str(gpus), f"{lease.path}/../../gpus-seen"])
    script = task_environment(plan).script(f'exec "$job_python" {arguments}', {})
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
    found: dict[str, Any] = json.loads(done.stdout.rpartition(b"launcher-probe ")[2].splitlines()[0])
    if found["gpus"] < gpus:
        message = (
            f"TensorFlow sees {found['gpus']} of the {plural(gpus, 'GPU')} that {node.name} ({node.type}) should "
            f"have, and would silently measure the CPU: {found['gpu_problem']}.\n"
            f"Mend the environment of {found['python']}, or measure the CPU on purpose with --device=cpu."
        )
        raise JobFailed(Failure("fatal_environment_error", node.name, message, lines))
    return found
