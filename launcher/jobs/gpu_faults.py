"""After a failed attempt, tell a faulty GPU from a program's error, by the job's log and the kernel's."""

import re
import shlex
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from launcher.concurrency import Interrupted, in_parallel
from launcher.errors import JobFailed, LauncherError
from launcher.jobs.fleet import Fleet
from launcher.payload.xids import READ_KERNEL_LOG, Xid, bus_address, parse_xids
from launcher.remote.shell import Shell
from launcher.state.result import Hardware
from launcher.telemetry.gpu_queries import RUN_QUERIES
from launcher.types import Failure, Node

READ_SECONDS = 60
CLOCK_DRIFT_SECONDS = 600
"""An Xid may seem to be this far in the future. Beyond that, the node's uptime is not the kernel's, but a sandbox's."""
LIST_BUSES = shlex.join(["sh", "-c", RUN_QUERIES, "gpus", "nvidia-smi --query-gpu=pci.bus_id,uuid --format=csv"])
MAY_BE_THE_GPU = re.compile(r"CUDA|CUBLAS|CUDNN|NCCL|nccl|illegal memory access")
MOST_XIDS_QUOTED = 3


class GpuFault(JobFailed):
    nodes: Sequence[Node] = ()
    """Those with a faulty GPU. There are none if no log tells which it was."""


def with_gpu_evidence(
    error: LauncherError, fleet: Fleet, hardware: Mapping[str, Hardware], period: tuple[float, float]
) -> LauncherError:
    """Return a GpuFault if a GPU has failed in the attempt's `period`, or else the error with what the kernels say."""
    failure = error.failure
    logs = _read_kernel_logs(fleet, hardware, period)
    broken = {node: [xid for xid in xids or [] if xid.is_hardware] for node, xids in logs.items()}
    broken = {node: xids for node, xids in broken.items() if xids}
    if not (broken or failure.kind == "gpu_fault"):
        return JobFailed(_with_xids(failure, logs)) if isinstance(error, JobFailed) else error
    nodes = list(dict.fromkeys([*broken, *_named_by_job_log(failure, fleet)]))
    if broken:
        task = next(slot.name for slot in fleet.plan.workload.slots if slot.node == nodes[0].name)
        faults = [f"{node.name} has a faulty GPU: its kernel logged {_codes(xids)}." for node, xids in broken.items()]
        message = "\n".join([*faults, f"The job saw this: {failure.message}"])
        failure = Failure("gpu_fault", task, message, (*failure.lines, *_quoted(broken)))
    fault = GpuFault(failure)
    fault.nodes = nodes
    return fault


def _read_kernel_logs(
    fleet: Fleet, hardware: Mapping[str, Hardware], period: tuple[float, float]
) -> dict[Node, list[Xid] | None]:
    """Return the Xids of the job's GPUs on each node that has any GPUs, or None for a log that cannot be read."""
    with_gpus = {slot.node for slot in fleet.plan.workload.slots if slot.gpus}
    shells = [shell for shell in fleet.running_shells() if shell.node.name in with_gpus]
    logs: dict[Node, list[Xid] | None] = {shell.node: None for shell in shells}

    def read(shell: Shell) -> None:
        used = [str(gpu["uuid"]) for gpu in hardware.get(shell.node.name, {}).get("gpus", []) if gpu.get("uuid")]
        logs[shell.node] = _own_xids(shell, used, period, in_container=fleet.plan.settings.node_kind == "container")

    with suppress(LauncherError, Interrupted, TimeoutError):
        in_parallel(read, shells, timeout=READ_SECONDS)
    return dict(logs)  # A copy, because a late node may still answer.


def _own_xids(
    shell: Shell, used: Collection[str], period: tuple[float, float], *, in_container: bool
) -> list[Xid] | None:
    printed = shell.check("read the kernel's log", shlex.join(["sh", "-c", READ_KERNEL_LOG]))
    xids = parse_xids(printed.decode(errors="replace"))
    now, (began, ended) = time.time(), period
    if xids is None or any(xid.age < -CLOCK_DRIFT_SECONDS for xid in xids):
        return None
    if not (recent := [xid for xid in xids if began <= now - xid.age <= ended]):
        return []
    listing = shell.check("list the GPUs", LIST_BUSES).decode(errors="replace")
    listed = {bus_address(bus): uuid for bus, uuid in re.findall(r"([\dA-Fa-f:]+\.\d), (GPU-[\w-]+)", listing)}
    return [xid for xid in recent if is_on_own_gpu(xid, used, listed, in_container=in_container)]


def is_on_own_gpu(xid: Xid, used: Collection[str], listed: Mapping[str, str], *, in_container: bool) -> bool:
    """Return whether the Xid is from one of the GPUs whose UUIDs are `used`. `listed` has those that answer, by bus."""
    if not used:  # They are not known. A container lists only its own, but sees the whole machine's log.
        return xid.bus in listed or not in_container
    if uuid := listed.get(xid.bus) or xid.uuid:
        return uuid in used
    return not set(used) <= set(listed.values())  # It has left the bus, so it is the job's if the job misses one.


def _named_by_job_log(failure: Failure, fleet: Fleet) -> list[Node]:
    """Return the node of the rank that reported a faulty GPU, if that is certain."""
    if failure.kind != "gpu_fault":
        return []
    slots = fleet.plan.workload.slots
    if any(slot.name.startswith("worker/") and slot.kind == "service" for slot in slots):
        # One task has the output of all nodes' ranks. It may name a host as 10.0.0.5, or as EC2's ip-10-0-0-5.
        named = [".".join(parts) for parts in re.findall(r"(\d+)[.-](\d+)[.-](\d+)[.-](\d+)", failure.message)]
        return [node for node in fleet.nodes if node.private_address in named]
    return [node for node in fleet.nodes for slot in slots if (slot.name, slot.node) == (failure.task, node.name)]


def _with_xids(failure: Failure, logs: Mapping[Node, list[Xid] | None]) -> Failure:
    """Add what the kernels' logs show of a failure for which they blame no GPU."""
    found = {node: xids for node, xids in logs.items() if xids}
    notes = [
        f"The kernel of {node.name} logged {_codes(xids)}, which is no sign of a faulty GPU."
        for node, xids in list(found.items())[:1]
    ]
    unread = [node.name for node, xids in logs.items() if xids is None]
    if unread and MAY_BE_THE_GPU.search(str(failure)):
        nodes = unread[0] if len(unread) == 1 else f"{unread[0]} and {len(unread) - 1} more"
        notes.append(
            f"The kernel's log of {nodes} cannot be read, so a faulty GPU is not ruled out. "
            "Look for an Xid in `sudo dmesg` on the machine."
        )
    return replace(failure, message="\n".join([failure.message, *notes]), lines=(*failure.lines, *_quoted(found)))


def _codes(xids: Sequence[Xid]) -> str:
    return " and ".join(dict.fromkeys(f"Xid {xid.code}" for xid in xids))


def _quoted(logs: Mapping[Node, Sequence[Xid]]) -> list[str]:
    return [f"{node.name}: {xid.line}" for node, xids in logs.items() for xid in xids][:MOST_XIDS_QUOTED]
