"""The rules. Their thresholds are wide, because a healthy job must get no finding; docs/telemetry.md lists them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any

from launcher.telemetry.usage import GpuUsage, TaskUsage, Usage
from launcher.types import Finding, plural, split_name

FEWEST_SAMPLES = 4
"""Fewer say nothing about a mean."""
NEAR_LIMIT = 0.85
STARVED_PERCENT = 70
SLOW_LINK_SHARE, FEWEST_QUEUE_SAMPLES = 0.6, 8


@dataclass(frozen=True, kw_only=True)
class Watched:
    """A node during the timed steps."""

    name: str
    usage: Usage
    address: str | None = None
    hardware: Mapping[str, Any] = field(default_factory=dict)

    @property
    def utilisation(self) -> float | None:
        sampled = [gpu for gpu in self.usage.gpus if gpu.samples >= FEWEST_SAMPLES]
        known = [gpu.utilisation for gpu in sampled if gpu.utilisation is not None]
        return fmean(known) if known else None

    def tasks(self, role: str) -> dict[str, TaskUsage]:
        sampled = {name: task for name, task in self.usage.tasks.items() if task.samples >= FEWEST_SAMPLES}
        return {name: task for name, task in sampled.items() if split_name(name)[0] == role}


def bottlenecks(nodes: Sequence[Watched], rates: Mapping[str, float]) -> list[Finding]:
    """`rates` are the workers' own. Causes come before their symptoms, and each subject is named once for a kind."""
    found = [*_ps_limits(nodes), *_slow_links(nodes), *_slow_workers(nodes, rates)]
    found += _starved_gpus(nodes, is_explained=bool(found))
    return list({(each.kind, each.subject): each for each in found}.values())


def gpu_trouble(node: str, gpus: Sequence[GpuUsage], threshold: float) -> Iterator[Finding]:
    for gpu in gpus:
        name = f"GPU {gpu.number}{f' of {node}' * bool(node)}"
        if (gpu.peak_temperature or 0) >= threshold:
            heat = f"{gpu.peak_temperature:g} °C, against a --thermal_threshold of {threshold:g}"
            yield Finding("hot_gpu", node, f"{name} reached {heat}. Check its cooling.")
        # Most cards run at their power cap whenever they are busy.
        is_slowed = bool(gpu.clock_mhz and gpu.max_clock_mhz and gpu.clock_mhz < gpu.max_clock_mhz / 2)
        reasons = {why: share for why, share in gpu.throttling.items() if why != "power cap" or is_slowed}
        if shown := [f"{why} in {share:.0%}" for why, share in reasons.items() if share >= 0.1]:
            clock = (
                f", at {gpu.clock_mhz:.0f} of {gpu.max_clock_mhz:.0f} MHz"
                if gpu.clock_mhz and gpu.max_clock_mhz
                else ""
            )
            evidence = f"{' and '.join(shown)} of {plural(gpu.samples, 'sample')}{clock}"
            yield Finding("throttled_gpu", node, f"{name} was throttled by {evidence}.")


def nan_loss(task: str, losses: Iterable[tuple[int, float]]) -> Iterator[Finding]:
    if broken := next(((step, loss) for step, loss in losses if not math.isfinite(loss)), None):
        whose = f" of {task}" if task else ""
        message = (
            f"The loss{whose} was {broken[1]} at step {broken[0]}, so the model was not learning and the rate may "
            "not be that of real training. Lower the learning rate."
        )
        yield Finding("nan_loss", task, message)


def _slow_workers(nodes: Sequence[Watched], rates: Mapping[str, float]) -> Iterator[Finding]:
    """In lockstep all have one rate. The straggler is the one that is never idle, while the others wait for it."""
    workers = {name: (node, task) for node in nodes for name, task in node.tasks("worker").items()}
    loads = {
        name: (task.running + task.waiting) / node.hardware.get("cores", 1) for name, (node, task) in workers.items()
    }
    waits = {name: task.waiting for name, (_, task) in workers.items()}
    gpus = {node.name: busy for node in nodes if (busy := node.utilisation) is not None}

    def straggler(name: str, evidence: str) -> Finding:
        return Finding("straggler", name, f"{name} is a straggler: {evidence}.")

    for name, rate, others in _against_the_rest(rates):
        if rate < 0.75 * others:
            yield straggler(name, f"it did {rate:g} images/sec, against {others:g} for the other workers")
    for name, busy, others in _against_the_rest(gpus):
        if busy >= 100 * NEAR_LIMIT and busy - others >= 20:
            yield straggler(name, f"its GPUs were busy {busy:.0f}% of the time, the other workers' {others:.0f}%")
    for name, load, others in _against_the_rest({} if gpus else loads):
        if load >= 0.6 and load >= 2.5 * others:
            yield straggler(name, f"its threads asked for {load:.0%} of its cores, the other workers' for {others:.0%}")
    for name, waiting, others in _against_the_rest(waits):
        if waiting >= 0.5 and waiting >= 3 * others and waiting >= workers[name][1].running:
            evidence = (
                f"its threads waited {waiting:.1f} s for a core in each second, the other workers' {others:.1f} s"
            )
            yield straggler(name, f"{evidence}. Something else is using its CPU, or it has a quota")
    for name, (_, task) in workers.items():
        if task.stopped >= 0.25:
            yield straggler(name, f"a signal had it stopped in {task.stopped:.0%} of {task.samples} samples")


def _against_the_rest(values: Mapping[str, float]) -> Iterator[tuple[str, float, float]]:
    """Each value with the median of the others."""
    for name, value in values.items() if len(values) > 1 else ():
        yield name, value, median(each for other, each in values.items() if other != name)


def _ps_limits(nodes: Sequence[Watched]) -> Iterator[Finding]:
    remedy = "Raise --num_ps, or choose a larger --ps_type."
    machines = [node.hardware.get("machine") for node in nodes]
    for node in nodes:
        usage, cores = node.usage, node.hardware.get("cores", 1)
        is_alone = split_name(node.name)[0] == "ps" and machines.count(node.hardware.get("machine")) == 1
        for name, task in node.tasks("ps").items():
            if task.running >= NEAR_LIMIT * cores or (is_alone and (usage.cpu_percent or 0) >= 90):
                machine = f"its machine was {usage.cpu_percent or 0:.0f}% busy"
                evidence = f"it used {task.running:.1f} of {plural(cores, 'core')}, and {machine}"
                yield Finding("ps_cpu", name, f"{name} is at its CPU limit: {evidence}. {remedy}")
            gbit, baseline = (
                max(usage.sent_mbit or 0, usage.received_mbit or 0) / 1000,
                node.hardware.get("baseline_gbit"),
            )
            evidence = f"it moved {gbit:.2f} Gbit/s, and its type sustains {baseline or 0:g}"
            if baseline and gbit > 1.1 * baseline:
                outlook = "A longer job slows down once the allowance is spent."
                yield Finding("ps_burst", name, f"{name} is living on burst bandwidth: {evidence}. {outlook} {remedy}")
            elif baseline and gbit >= NEAR_LIMIT * baseline:
                yield Finding("ps_network", name, f"{name} is at its network limit: {evidence}. {remedy}")


def _slow_links(nodes: Sequence[Watched]) -> Iterator[Finding]:
    """Needs no figure for a link's capacity: data that waits in the sender, for a receiver that is ready, shows it."""
    sampled = [node for node in nodes if node.usage.queue_samples >= FEWEST_QUEUE_SAMPLES]

    def backlog(sender: Watched, receiver: Watched) -> float:
        return max(sender.usage.unsent.get(str(receiver.address), 0) - receiver.usage.unread, 0)

    def slow_peers(node: Watched, peers: Sequence[Watched]) -> dict[str, float]:
        shares = {peer.name: min(backlog(node, peer) + backlog(peer, node), 1) for peer in peers}
        return {name: share for name, share in shares.items() if share >= SLOW_LINK_SHARE}

    servers, workers = ([node for node in sampled if node.tasks(role)] for role in ("ps", "worker"))
    for node in servers or workers:
        peers = [each for each in workers if each is not node]
        if not (slow := slow_peers(node, peers)):
            continue
        mbit = max(node.usage.sent_mbit or 0, node.usage.received_mbit or 0)
        evidence = f"data to or from it was queued in {fmean(slow.values()):.0%} of the samples, at {mbit:,.0f} Mbit/s"
        if not servers:
            yield Finding("slow_link", node.name, f"The link of {node.name} is at its limit: {evidence}.")
        elif len(slow) > len(peers) / 2:
            remedy = "Raise --num_ps, or give it a faster link."
            for name in node.tasks("ps"):
                yield Finding("ps_network", name, f"{name} is at its network limit: {evidence}. {remedy}")
        else:
            for name, share in slow.items():
                evidence = f"data between it and {node.name} was queued in {share:.0%} of the samples"
                yield Finding("slow_link", name, f"The link of {name} is slower than other workers': {evidence}.")


def _starved_gpus(nodes: Sequence[Watched], *, is_explained: bool) -> Iterator[Finding]:
    starved = {node.name: busy for node in nodes if (busy := node.utilisation) is not None and busy < STARVED_PERCENT}
    if not starved:
        return
    name = min(starved, key=starved.__getitem__)
    cpu = max(node.usage.cpu_percent or 0 for node in nodes if node.name in starved)
    why = "Raise --batch_size, or look at the input pipeline and the network."
    if is_explained:
        why = "They wait for the above."
    elif cpu >= 100 * NEAR_LIMIT:
        why = f"The CPU was {cpu:.0f}% busy, so it cannot feed them. Choose a type with more cores for each GPU."
    where = f"{name}{f' and {len(starved) - 1} more' * (len(starved) > 1)}"
    message = f"The GPUs of {where} are starved: they were busy {fmean(starved.values()):.0f}% of the time. {why}"
    yield Finding("starved_gpus", name, message)
