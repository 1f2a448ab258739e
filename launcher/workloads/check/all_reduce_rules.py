"""Judge the all-reduce across the workers, and whether it went over EFA."""

import re
from collections.abc import Sequence
from statistics import median_high

from launcher.remote.shell import shell_exit_code
from launcher.telemetry.fabric import NO_EFA
from launcher.types import Finding, plural, split_name
from launcher.workloads.check.device_rules import ENOUGH_SECONDS, NO_FRAMEWORK
from launcher.workloads.check.log import CheckLog
from launcher.workloads.check.outcome import Outcome, listed, rounded
from launcher.workloads.logs import describe_exit

WIRE_GB_PER_SEC = {r"\bA100\b": 50, r"\b(H[12]00|B200)\b": 400}
"""The EFA bandwidth of EC2's types with eight of these GPUs. Published bus bandwidths reach 0.9 of it or more."""
SLOW_SHARE = 0.4
MOST_NODES_COMPARED = 16
"""Among more, 1 GiB is too little to fill the wire."""
LAST_SECONDS = 5
"""An error this late may come from a peer that began a little earlier, and whose time is up."""
EFA_ADVICE = (
    "NCCL needs libfabric and the aws-ofi-nccl plugin on LD_LIBRARY_PATH. Use one of AWS's Deep Learning images, or "
    "install both with AWS's EFA installer. To see what NCCL finds, add --env=NCCL_DEBUG=INFO and read the logs."
)


def judge_all_reduce(outcome: Outcome) -> None:
    workers = [log for log in outcome.logs if split_name(log.node)[0] == "worker"]
    if timed := [record for log in workers for record in log.find("all_reduce")]:
        slowest = max(timed, key=lambda record: record["seconds"])
        ranks, size = slowest["ranks"], slowest["bytes"]
        bandwidth = rounded(size / slowest["seconds"] / 1e9 * 2 * (ranks - 1) / ranks)
        outcome.all_reduce = {"backend": slowest["backend"], "ranks": ranks, "bytes": size}
        outcome.all_reduce |= {"bus_gb_per_sec": bandwidth, "uses_efa": None}
    else:
        _explain_absence(outcome, workers)
    with_efa = [log for log in workers if log.last("node").get("efa_interfaces")]
    if len(with_efa) < 2:
        outcome.skip("EFA", "it takes two workers that have it")
    elif not outcome.all_reduce or outcome.all_reduce["backend"] != "nccl":
        outcome.skip("EFA", "only PyTorch's all-reduce on GPUs shows whether it is used")
    else:
        outcome.all_reduce["uses_efa"] = _judge_efa(outcome, with_efa)
        if outcome.all_reduce["uses_efa"] and not outcome.states:
            _judge_bandwidth(outcome, workers, outcome.all_reduce["bus_gb_per_sec"])


def _explain_absence(outcome: Outcome, workers: Sequence[CheckLog]) -> None:
    reasons = [record["why"] for log in workers for record in log.find("no_all_reduce")]
    errors = [record for log in workers for record in log.find("device_error")]
    if len(workers) == 1 and (workers[0].last("node").get("gpus") or 1) == 1:
        why = "there is only one device"
    elif not any(log.last("node").get("framework") for log in workers):
        why = NO_FRAMEWORK
    elif outcome.states:
        why = f"it needs {listed(outcome.states)}"
    elif reasons:
        why = reasons[0]
    elif not all(all(outcome.figures[log.node]["matmul_tflops"]) for log in workers):
        why = "it needs every device to multiply matrices first"
    elif trouble := _first_trouble(workers):
        # An error may be only the echo of another rank's, so no node is blamed.
        node, what = trouble
        message = f"The all-reduce {what} on {node}, although every node's own tests passed."
        if len(workers) > 1:
            message += " The cause may be any node, or a firewall between them."
        outcome.findings.append(Finding("all_reduce_failed", node, message))
        outcome.has_cluster_fault = True
        return
    elif errors and errors[0]["step"] == "join" and errors[0]["seconds_left"] > LAST_SECONDS:
        why = f"the ranks could not meet ({errors[0]['error']})"
    elif _is_nccl_starting(workers):
        why = (
            f"NCCL had not connected its ranks after {_shared_seconds(workers):.0f} s. A first start can take longer, "
            "so check again. If it never connects, look for a firewall, and add --env=NCCL_DEBUG=INFO"
        )
    else:
        why = "it did not finish within the check's time"
    outcome.skip("The all-reduce", why)


def _first_trouble(workers: Sequence[CheckLog]) -> tuple[str, str] | None:
    """Return a node, and how the all-reduce went wrong there. A lack of time is no trouble."""
    for log in workers:
        for ended in log.find("device_exit"):
            if code := ended["exit_code"]:
                return log.node, f"lost a rank, which {describe_exit(shell_exit_code(code))},"
    shared = _shared_seconds(workers)
    for log in workers:
        for error in log.find("device_error", step="all_reduce"):
            # Later, the cause is a peer that was stopped when its own time was up.
            if log.last("all_reduce_begun")["seconds_left"] - error["seconds_left"] < shared - 1:
                return log.node, f"failed ({error['error']})"
    return (workers[0].node, "hangs") if shared >= ENOUGH_SECONDS and not _is_nccl_starting(workers) else None


def _shared_seconds(workers: Sequence[CheckLog]) -> float:
    """Return how long the all-reduce had until the first node's time was up."""
    return float(min(log.last("all_reduce_begun").get("seconds_left", 0) for log in workers))


def _is_nccl_starting(workers: Sequence[CheckLog]) -> bool:
    has_begun_on_gpus = bool(workers[0].last("node").get("gpus")) and _shared_seconds(workers) > 0
    return has_begun_on_gpus and not any(log.find("all_reduce_connected") for log in workers)


def _judge_efa(outcome: Outcome, workers: Sequence[CheckLog]) -> bool | None:
    """Return whether the EFA devices' own counters show the all-reduce, or None if they cannot be read."""
    records = {log.node: log.last("efa") for log in workers}
    if any(not record or None in (*record["before"], *record["after"]) for record in records.values()):
        outcome.skip("EFA", "its driver has no counters")
        return None
    usual = median_high(len(record["after"]) for record in records.values())
    for node, record in records.items():
        if len(record["after"]) < usual:
            message = f"{node} has {plural(len(record['after']), 'EFA device')}, and its peers have {usual}."
            outcome.blame(node, "missing_efa", message)
    unused = [node for node, record in records.items() if sum(record["after"]) - sum(record["before"]) < 2**16]
    if unused and not outcome.states:
        seen = "their EFA devices carried nothing" if usual else "they have no EFA device, so its driver is missing"
        message = f"The all-reduce did not use EFA on {listed(unused)}: {seen}. {EFA_ADVICE}"
        outcome.findings += [Finding(NO_EFA, node, message) for node in unused]
        outcome.has_cluster_fault = True
    return not unused


def _judge_bandwidth(outcome: Outcome, workers: Sequence[CheckLog], bandwidth: float) -> None:
    """A slow all-reduce among healthy nodes is worth a finding, but fails no check."""
    first = workers[0]
    wire = next((speed for name, speed in WIRE_GB_PER_SEC.items() if re.search(name, first.last("gpus")["listing"])), 0)
    if first.last("node")["gpus"] == 8 and len(workers) <= MOST_NODES_COMPARED and bandwidth < SLOW_SHARE * wire:
        message = (
            f"The all-reduce has {bandwidth:.3g} GB/s of bus bandwidth, and the network of such nodes carries {wire}. "
            "No single node is known to be at fault. Check the placement group, and NCCL's and libfabric's variables."
        )
        outcome.findings.append(Finding("slow_all_reduce", first.node, message))
