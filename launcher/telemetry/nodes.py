"""A job's nodes during its timed steps, and which of them share a machine."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, median, median_low
from typing import NamedTuple

from launcher.state.result import Hardware, JobResult, NodeUsage, TaskUsage
from launcher.types import split_name

FEWEST_SAMPLES = 4
"""Fewer say nothing about a mean."""
NEAR_LIMIT = 0.85


class SampledNode(NamedTuple):
    """A node during the timed steps."""

    name: str
    address: str | None
    hardware: Hardware
    usage: NodeUsage
    compute: float | None = None
    """The share of a step that it needs without communication, if the workload has timed that."""

    @property
    def machine(self) -> str:
        return self.hardware.get("machine", self.name)

    @property
    def cores(self) -> int:
        return self.hardware.get("cores") or 1

    @property
    def cpu_percent(self) -> float:
        return self.usage["cpu_percent"] or 0

    @property
    def mbit(self) -> float:
        return max(self.usage["sent_mbit"] or 0, self.usage["received_mbit"] or 0)

    @property
    def gpu_percent(self) -> float | None:
        """How busy its GPUs were, if there are enough readings."""
        readings = [gpu["utilisation"] for gpu in self.usage["gpus"] if gpu["samples"] >= FEWEST_SAMPLES]
        known = [percent for percent in readings if percent is not None]
        return fmean(known) if known else None

    def tasks(self, role: str) -> dict[str, TaskUsage]:
        sampled = {name: task for name, task in self.usage["tasks"].items() if task["samples"] >= FEWEST_SAMPLES}
        return {name: task for name, task in sampled.items() if split_name(name)[0] == role}


def timed_nodes(result: JobResult) -> list[SampledNode]:
    """Return the nodes that were sampled during the job's timed steps."""
    addresses = {node["name"]: node.get("private_address") for node in result.nodes}
    step = result.step_time
    compute = {name: ms / step["step_ms"] for name, ms in step["compute_ms_by_task"].items()} if step else {}
    return [
        SampledNode(name, addresses.get(name), result.hardware.get(name, {}), usage, compute.get(name))
        for name, usage in result.telemetry.items()
        if usage.get("is_timed")
    ]


def machines(nodes: Sequence[SampledNode]) -> list[list[SampledNode]]:
    """Put together the nodes that share a machine, as pods and local nodes may."""
    by_machine = defaultdict(list)
    for node in nodes:
        by_machine[node.machine].append(node)
    return list(by_machine.values())


def workers_by_machine(result: JobResult) -> Counter[str]:
    """Count all the job's workers, also those that have too few samples to be judged."""
    nodes = (task.node for task in result.tasks if split_name(task.name)[0] == "worker")
    return Counter(result.hardware.get(node, {}).get("machine", node) for node in nodes)


def is_crowded(machine: Sequence[SampledNode]) -> bool:
    """Return whether the job's own workers keep each other from a machine's cores. One starved worker is not that."""
    workers = [task for node in machine for task in node.tasks("worker").values()]
    servers = [task for node in machine for task in node.tasks("ps").values()]
    if len(workers) < 2:
        return False
    typical = median_low(task["running"] + task["waiting"] for task in workers)
    demand = len(workers) * typical + sum(task["running"] + task["waiting"] for task in servers)
    waiting = median_low(task["waiting"] for task in workers)
    is_saturated = machine[0].cpu_percent >= 100 * NEAR_LIMIT and demand >= machine[0].cores
    return is_saturated and waiting >= 0.2 * typical


def against_the_rest(values: Mapping[str, float]) -> Iterator[tuple[str, float, float]]:
    """Yield each name and value with the median of the others."""
    if len(values) > 1:
        for name, value in values.items():
            yield name, value, median(values[other] for other in values if other != name)
