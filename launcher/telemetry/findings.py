"""The rules of docs/telemetry.md. Their thresholds are wide, because a healthy job must get no finding."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean

from launcher.state.result import GpuUsage
from launcher.telemetry.gpu_tools import ANY_LIMIT
from launcher.telemetry.links import slow_links
from launcher.telemetry.nodes import NEAR_LIMIT, SampledNode, against_the_rest, is_crowded, machines
from launcher.telemetry.ranks import Lag, sampled_ranks, slowest_rank, stack_noise
from launcher.types import Finding, plural, split_name

STARVED_PERCENT = 70
SLOW_INPUT_SHARE = 0.15
DIVERGED_LOSS = 1e4
"""The cross-entropy of a model that only guesses is about 10."""
LOSS_KINDS = ("nan_loss", "diverged_loss")
INPUT_REMEDY = "Give the loader more workers or prefetching, or put the data on a faster disk."


def bottlenecks(nodes: Sequence[SampledNode], rates: Mapping[str, float], crowds: Mapping[str, int]) -> list[Finding]:
    """Return causes before their symptoms, and each subject once for a kind.

    `rates` are the workers' own, and `crowds` has the number of workers on each machine.
    """
    found = [*_shared_cores(nodes, crowds), *_busy_servers(nodes), *slow_links(nodes)]
    lag = slowest_rank(nodes)
    found += [*_slow_workers(nodes, rates, lag), *_slow_ranks(nodes, lag)]
    found += _starved_gpus(nodes, is_explained=bool(found))
    return list({(finding.kind, finding.subject): finding for finding in found}.values())


def hot_or_throttled(node: str, gpus: Sequence[GpuUsage], threshold: float) -> Iterator[Finding]:
    for gpu in gpus:
        name = f"GPU {gpu['number']} of {node}" if node else f"GPU {gpu['number']}"
        if (gpu["peak_temperature"] or 0) >= threshold:
            heat = f"{gpu['peak_temperature']:g} °C, against a --thermal_threshold of {threshold:g}"
            yield Finding("hot_gpu", node, f"{name} reached {heat}. Check its cooling.")
        clock, max_clock = gpu.get("clock_mhz"), gpu.get("max_clock_mhz")
        # Most cards run at their power cap whenever they are busy.
        is_slowed = clock and max_clock and clock < max_clock / 2
        harmless = () if is_slowed else ("power cap", ANY_LIMIT)
        reasons = {why: share for why, share in gpu.get("throttling", {}).items() if why not in harmless}
        if shown := [f"{why} in {share:.0%}" for why, share in reasons.items() if share >= 0.1]:
            evidence = f"{' and '.join(shown)} of {plural(gpu['samples'], 'sample')}"
            if clock and max_clock:
                evidence += f", at {clock:.0f} of {max_clock:.0f} MHz"
            yield Finding("throttled_gpu", node, f"{name} was throttled by {evidence}.")


def bad_loss(task: str, losses: Iterable[tuple[int, float]]) -> Iterator[Finding]:
    """Name the first loss that is not finite, or else the last one if it is far too large."""
    steps = list(losses)
    broken = [("nan_loss", step, loss) for step, loss in steps if not math.isfinite(loss)]
    broken += [("diverged_loss", step, loss) for step, loss in steps[-1:] if loss >= DIVERGED_LOSS]
    for kind, step, loss in broken[:1]:
        whose = f" of {task}" if task else ""
        message = (
            f"The loss{whose} was {loss:.2g} at step {step}, so the model was not learning and the rate may "
            "not be that of real training. Lower the learning rate."
        )
        yield Finding(kind, task, message)


def _gpu_utilisation(nodes: Sequence[SampledNode]) -> dict[str, float]:
    return {node.name: node.gpu_percent for node in nodes if node.gpu_percent is not None}


def _shared_cores(nodes: Sequence[SampledNode], crowds: Mapping[str, int]) -> Iterator[Finding]:
    for machine in filter(is_crowded, machines(nodes)):
        workers = {name: task for node in machine for name, task in node.tasks("worker").items()}
        waiting = fmean(task["waiting"] / (task["running"] + task["waiting"] or 1) for task in workers.values())
        message = (
            f"{crowds[machine[0].machine]} workers share {plural(machine[0].cores, 'core')} on one machine, which was "
            f"{machine[0].cpu_percent:.0f}% busy. Their threads waited for a core {waiting:.0%} of the time that "
            "they had work. Give each worker cores of its own."
        )
        yield Finding("shared_cores", next(iter(workers)), message)


def _slow_ranks(nodes: Sequence[SampledNode], lag: Lag | None) -> Iterator[Finding]:
    ranks = [rank for rank in sampled_ranks(nodes) if rank.stacks]
    if lag and lag.is_input:
        yield Finding("slow_input", lag.task, f"The input of {lag.task} is slow: {lag.evidence}. {INPUT_REMEDY}")
        ranks = [rank for rank in ranks if rank.task != lag.task]
    elif lag:
        yield _straggler(lag.task, lag.evidence)
    if ranks:
        share = fmean(rank.input for rank in ranks)
        if share >= SLOW_INPUT_SHARE + stack_noise(sum(rank.stacks for rank in ranks)):
            who = "the workers" if len(ranks) > 1 else ranks[0].task
            message = f"The input is slow: {who} waited for it {share:.0%} of the time. {INPUT_REMEDY}"
            yield Finding("slow_input", max(ranks, key=lambda rank: rank.input).task, message)


def _slow_workers(nodes: Sequence[SampledNode], rates: Mapping[str, float], lag: Lag | None) -> Iterator[Finding]:
    """Name the stragglers that need no stacks. In lockstep all have one rate, but a straggler is never idle."""
    for name, rate, others in against_the_rest(rates):
        if rate < 0.75 * others:
            yield _straggler(name, f"it did {rate:g} images/sec, against {others:g} for the other workers")
    gpus = _gpu_utilisation(nodes)
    # A GPU that waits in NCCL looks busy, so there the busy ones are the innocent ones.
    if any(node.tasks("ps") for node in nodes):
        for name, busy, others in against_the_rest(gpus):
            if busy >= 100 * NEAR_LIMIT and busy - others >= 20:
                yield _straggler(name, f"its GPUs were busy {busy:.0f}% of the time, the other workers' {others:.0f}%")
    if gpus or lag:
        return
    loads = {
        name: (task["running"] + task["waiting"]) / node.cores
        for node in nodes
        for name, task in node.tasks("worker").items()
    }
    for name, load, others in against_the_rest(loads):
        if load >= 0.6 and load >= 2.5 * others:
            yield _straggler(name, f"its threads asked for {load:.0%} of its cores, the others' for {others:.0%}")


def _straggler(name: str, evidence: str) -> Finding:
    return Finding("straggler", name, f"{name} is a straggler: {evidence}.")


def _busy_servers(nodes: Sequence[SampledNode]) -> Iterator[Finding]:
    remedy = "Raise --num_ps, or choose a larger --ps_type."
    for machine in machines(nodes):
        for node in machine:
            is_alone = split_name(node.name)[0] == "ps" and len(machine) == 1
            for name, task in node.tasks("ps").items():
                if task["running"] >= NEAR_LIMIT * node.cores or (is_alone and node.cpu_percent >= 90):
                    used = f"it used {task['running']:.1f} of {plural(node.cores, 'core')}"
                    evidence = f"{used}, and its machine was {node.cpu_percent:.0f}% busy"
                    yield Finding("ps_cpu", name, f"{name} is at its CPU limit: {evidence}. {remedy}")


def _starved_gpus(nodes: Sequence[SampledNode], *, is_explained: bool) -> Iterator[Finding]:
    starved = {name: busy for name, busy in _gpu_utilisation(nodes).items() if busy < STARVED_PERCENT}
    if not starved:
        return
    name = min(starved, key=starved.__getitem__)
    cpu = max(node.cpu_percent for node in nodes if node.name in starved)
    why = "Raise --batch_size, or look at the input pipeline and the network."
    if is_explained:
        why = "They wait for the above."
    elif cpu >= 100 * NEAR_LIMIT:
        why = f"The CPU was {cpu:.0f}% busy, so it cannot feed them. Choose a type with more cores for each GPU."
    where = f"{name} and {len(starved) - 1} more" if len(starved) > 1 else name
    message = f"The GPUs of {where} are starved: they were busy {fmean(starved.values()):.0f}% of the time. {why}"
    yield Finding("starved_gpus", name, message)
